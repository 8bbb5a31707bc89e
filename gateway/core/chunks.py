"""The pieces of a streamed reply, as dialects receive them."""

from collections.abc import Iterator
from itertools import islice

import msgspec

from gateway.core.call import Kind
from gateway.core.jsonio import UNREADABLE, Json, dumps, loads_or_none
from gateway.core.sse import encode_event

TEXT_FIELDS = ("content", "reasoning_content", "reasoning")
_decode_strings = msgspec.json.Decoder(list[str]).decode


class Chunk:
    """One OpenAI chunk. `payload` is the JSON that it came as, while nothing in it has changed."""

    __slots__ = ("data", "payload")

    def __init__(self, data: Json, payload: bytes | None = None) -> None:
        self.data = data
        self.payload = payload

    def encode(self) -> bytes:
        return b"data: %b\n\n" % self.payload if self.payload else encode_event(self.data)

    def choices(self) -> Iterator[Json]:
        yield from self.data["choices"]


class TextRun:
    """Chunks in a row that differ only in their text."""

    __slots__ = ("_shape", "_strings", "texts")

    def __init__(self, shape: "TextShape", strings: list[bytes], texts: list[str]) -> None:
        self._shape = shape
        self._strings = strings
        self.texts = texts

    def encode(self) -> bytes:
        shape = self._shape
        return b"".join((shape.sent_head, shape.sent_joint.join(self._strings), shape.sent_tail))

    def choices(self) -> Iterator[Json]:
        field = self._shape.field
        for text in self.texts:
            yield {"index": 0, "text": text} if field == "text" else {"index": 0, "delta": {field: text}}


AnyChunk = Chunk | TextRun


class TextShape:
    """The bytes around the text of a plain chunk, as they arrive and as they are sent on.

    Nearly every event of a stream repeats the one before, but for one JSON string. An event with the same bytes
    around a valid string is the same chunk with other text, so only that string needs parsing.
    """

    __slots__ = ("_head", "_string", "_tail", "field", "sent_head", "sent_joint", "sent_tail")

    def __init__(self, field: str, arrived: tuple[bytes, bytes], sent: tuple[bytes, bytes]) -> None:
        self.field = field
        self._head, self._tail = arrived[0] + b'"', b'"' + arrived[1]
        self._string = slice(len(arrived[0]), -len(arrived[1]))
        self.sent_head, self.sent_tail = sent[0], sent[1] + b"\n\n"
        self.sent_joint = self.sent_tail + self.sent_head

    @classmethod
    def learn(cls, kind: Kind, block: bytes, chunk: Chunk) -> "TextShape | None":
        """The shape of `block`, which became `chunk`, if it carries text and nothing else."""
        choices = chunk.data["choices"]
        # Some servers fill both `delta` and `text`, and a run would add to only one of them.
        holder, fields = ("delta", TEXT_FIELDS) if kind == "chat" else ("text", ("text",))
        if len(choices) != 1 or any(value for name, value in choices[0].items() if name != holder):
            return None
        said = choices[0]["delta"] if kind == "chat" else choices[0]
        carried = [(name, value) for name, value in said.items() if value]
        if len(carried) != 1 or carried[0][0] not in fields or type(carried[0][1]) is not str:
            return None
        field, text = carried[0]
        arrived = _split_at_text(block, field, text)
        is_as_sent = chunk.payload and block.startswith(b"data: ")
        sent = arrived if is_as_sent else _split_at_text(chunk.encode()[:-2], field, text)
        return cls(field, arrived, sent) if arrived and sent else None

    def match(self, blocks: list[bytes], start: int) -> TextRun | None:
        """The run of blocks from `start` that have this shape."""
        head, tail, string = self._head, self._tail, self._string
        strings = []
        for block in islice(blocks, start, None):
            if not (block.startswith(head) and block.endswith(tail)):
                break
            strings.append(block[string])
        try:
            # No string can span a line break, so the counts agree only if each is exactly one string.
            texts = _decode_strings(b"[%b]" % b",\n".join(strings))
        except UNREADABLE:
            return None
        return TextRun(self, strings, texts) if 0 < len(texts) == len(strings) else None


def _split_at_text(block: bytes, field: str, text: str) -> tuple[bytes, bytes] | None:
    encoded = dumps(text)
    start = block.find(encoded, block.find(b'"%b":' % field.encode()) + len(field) + 3)
    if start < 0 or not block.startswith(b"data:"):
        return None
    head, tail = block[:start], block[start + len(encoded) :]
    # The bytes found are the field's own only if replacing them changes the field.
    changed = loads_or_none(head[5:] + b"0" + tail)
    try:
        choice = changed["choices"][0]
        return (head, tail) if (choice if field == "text" else choice["delta"])[field] == 0 else None
    except (TypeError, LookupError, AttributeError):
        return None
