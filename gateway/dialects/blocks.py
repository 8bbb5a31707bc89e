"""An answer as blocks that follow one another, which is how Anthropic Messages and OpenAI Responses give it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from gateway.core.call_ids import ClientCallIds
from gateway.core.chunks import Chunk
from gateway.core.jsonio import Json
from gateway.dialects.base import Dialect

BlockKind = Literal["reasoning", "text", "refusal", "tool"]
_FIELDS_OF_KIND = {"reasoning": ("reasoning_content", "reasoning"), "text": ("content",), "refusal": ("refusal",)}


@dataclass(slots=True)
class Block:
    kind: BlockKind
    fragments: list[str] = field(default_factory=list)  # of the text, or of a tool call's arguments
    call_id: str = ""
    name: str = ""
    index: int = 0

    @property
    def text(self) -> str:
        return "".join(self.fragments)


def blocks_of(reply: Json, call_ids: ClientCallIds | None = None) -> list[Block]:
    message = reply["choices"][0]["message"]
    blocks = [Block(kind, [text]) for kind, text in _texts(message)]
    call_ids = call_ids or ClientCallIds()
    for call in message.get("tool_calls", ()):
        function, call_id = call.get("function", {}), call_ids.give(call["id"])
        blocks.append(Block("tool", [function.get("arguments", "")], call_id, function.get("name", "")))
    for index, block in enumerate(blocks):
        block.index = index
    return blocks


def _texts(delta: Json) -> Iterator[tuple[BlockKind, str]]:
    # Servers that give both names for reasoning give the same text in each.
    if (text := delta.get("reasoning_content") or delta.get("reasoning")) and type(text) is str:
        yield "reasoning", text
    if text := delta.get("content"):
        yield "text", text
    if (text := delta.get("refusal")) and type(text) is str:
        yield "refusal", text


class BlockDialect(Dialect):
    """Streams one block at a time.

    No chunk says that a tool call is finished, and upstreams may interleave several. So the first call stays open
    until the answer is whole, and whatever else comes after it waits. A client thus never runs a tool from an
    answer that then breaks off.
    """

    def __init__(self, request_id: str) -> None:
        super().__init__(request_id)
        self.model = ""
        self.has_started = False
        self.open_block: Block | None = None
        self.opened_blocks = 0
        self._waiting: list[Block] = []
        self._calls: dict[int, Block] = {}
        self._call_ids = ClientCallIds()
        self._events: list[bytes] = []
        self.send = self._events.append

    def start(self) -> None:
        """Send the events that come before any block."""
        raise NotImplementedError

    def open(self, block: Block) -> None:
        raise NotImplementedError

    def extend(self, block: Block, text: str) -> None:
        raise NotImplementedError

    def close(self, block: Block) -> None:
        raise NotImplementedError

    def chunks(self, chunks: list[Chunk]) -> bytes:
        for chunk in chunks:
            if not self.has_started:
                self.model = chunk.model
                self.ensure_started()
            for choice in chunk.choices():
                self.add_delta(choice["delta"])
        if not self._events and self._calls and self.open_block:
            self.extend(self.open_block, "")  # clients give up on a stream that stays silent
        return self.take_events()

    def add_delta(self, delta: Json) -> None:
        block = self.open_block
        if len(delta) == 1 and block and block.kind == "text" and (text := delta.get("content")) and not self._waiting:
            block.fragments.append(text)  # what nearly every token does
            self.extend(block, text)
            return
        for kind, text in _texts(delta):
            self._add_text(kind, text)
        for call in delta.get("tool_calls", ()):
            self._add_call(call)

    def shows_arguments(self, block: Block) -> bool:
        """Whether the client gets a tool call's arguments as they come, and not only once they are whole."""
        raise NotImplementedError

    def forget_unshown(self, said: Json) -> Json | None:
        shown = {name: value for name, value in said.items() if name != "tool_calls"}
        for block in reversed(self._waiting):
            for name in shown.keys() & _FIELDS_OF_KIND.get(block.kind, ()):
                shown[name] = shown[name].removesuffix(block.text)
        self._waiting.clear()
        self._calls = {index: block for index, block in self._calls.items() if block is self.open_block}
        for block in self._calls.values():
            if not self.shows_arguments(block):
                block.fragments.clear()
            shown["tool_calls"] = [said["tool_calls"][0] | {"function": {"name": block.name, "arguments": block.text}}]
        return shown

    def adopt(self, block: Block | None) -> None:
        """Take note of a block that the client was sent in some other way, or with None of that block's end."""
        self.has_started, self.open_block = True, block
        if block is not None:
            self.opened_blocks = block.index + 1

    def ensure_started(self) -> None:
        if not self.has_started:
            self.has_started = True
            self.start()

    def close_blocks(self) -> None:
        """Send all that waited, once the answer is whole."""
        self.ensure_started()
        for block in self._waiting:
            self._switch_to(block)
        self._switch_to(None)

    def take_events(self) -> bytes:
        events = b"".join(self._events)
        self._events.clear()
        return events

    def _add_text(self, kind: BlockKind, text: str) -> None:
        block = self._waiting[-1] if self._waiting else self.open_block
        if block is not None and block.kind == kind:
            self._add_fragment(block, text)
        elif self._calls:
            self._waiting.append(Block(kind, [text]))
        else:
            self._switch_to(Block(kind, [text]))

    def _add_call(self, call: Json) -> None:
        function = call.get("function", {})
        block = self._calls.get(call["index"])
        if block is None:
            block = Block("tool", [], self._call_ids.give(call["id"]), function.get("name", ""))
            if self._calls or not block.name:
                self._waiting.append(block)
            else:
                self._switch_to(block)
            self._calls[call["index"]] = block
        block.name = block.name or function.get("name", "")
        if arguments := function.get("arguments"):
            self._add_fragment(block, arguments)

    def _add_fragment(self, block: Block, text: str) -> None:
        block.fragments.append(text)
        if block is self.open_block:
            self.extend(block, text)

    def _switch_to(self, block: Block | None) -> None:
        if self.open_block is not None:
            self.close(self.open_block)
        self.open_block = block
        if block is not None:
            block.index = self.opened_blocks
            self.opened_blocks += 1
            self.open(block)
            if block.fragments:
                self.extend(block, block.text)
