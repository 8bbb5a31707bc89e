"""Earlier responses as a part of a new request, from what the log has of them."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from gateway.core.jsonio import Json
from gateway.dialects.blocks import Block, BlockKind, blocks_of
from gateway.dialects.chat_request import SYSTEM_SEPARATOR
from gateway.dialects.responses.ids import ItemPlace


def without_instructions(messages: list[Json], instructions: str) -> list[Json]:
    """`instructions` hold for one request only. They were the start of its first message."""
    if not instructions:
        return messages
    rest = messages[0]["content"].removeprefix(instructions).removeprefix(SYSTEM_SEPARATOR)
    return [{"role": "system", "content": rest}, *messages[1:]] if rest else messages[1:]


def usable_blocks(reply: Json | None, is_whole: bool) -> list[Block]:
    """No client runs a tool from an answer that broke off, and servers refuse a call that has no result."""
    blocks = blocks_of(reply) if reply else []
    return blocks if is_whole else [block for block in blocks if block.kind != "tool"]


def as_input(block: Block) -> Json:
    """A tool keeps the name and the arguments that the upstream gave it, whichever kind the client knows it as."""
    if block.kind == "tool":
        return {"type": "function_call", "call_id": block.call_id, "name": block.name, "arguments": block.text}
    if block.kind == "reasoning":
        return {"type": "reasoning", "content": block.text}
    return {"role": "assistant", "content": block.text}


def items_at(places: set[ItemPlace], blocks: list[Block]) -> Iterator[tuple[ItemPlace, Json]]:
    """Those that one reply has. A text runs up to the next of its kind that is asked for, or to its end."""
    calls = [block for block in blocks if block.kind == "tool"]
    texts: dict[BlockKind, str] = {block.kind: block.text for block in blocks if block.kind != "tool"}
    of_kind = defaultdict(list)
    for place in sorted(places):
        if place.kind == "tool" and place.start < len(calls):
            yield place, as_input(calls[place.start])
        elif place.start < len(texts.get(place.kind, "")):
            of_kind[place.kind].append(place)
    for kind, found in of_kind.items():
        spans = pairwise([*(place.start for place in found), len(texts[kind])])
        for place, (start, end) in zip(found, spans, strict=True):
            yield place, as_input(Block(kind, [texts[kind][start:end]]))
