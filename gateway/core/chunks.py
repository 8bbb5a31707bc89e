"""The pieces of a streamed reply, as dialects receive them."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec

from gateway.core.choices import ChoiceForm
from gateway.core.jsonio import UNREADABLE, Json, dumps, loads_or_none
from gateway.core.sse import encode_event

_decode_strings = msgspec.json.Decoder(list[str]).decode
# OpenAI ends each chunk with random padding, so that the size of a packet does not give its token away.
_PADDING = b',"obfuscation":"'
_is_padding_to_the_end = re.compile(rb'\w*"}').fullmatch


class Chunk:
    """A piece of a stream in OpenAI's format. Dialects need only these three members."""

    __slots__ = ()

    @property
    def model(self) -> str:
        raise NotImplementedError

    def choices(self) -> Iterator[Json]:
        raise NotImplementedError

    def encode(self) -> bytes:
        """As the events of an OpenAI stream."""
        raise NotImplementedError


class ParsedChunk(Chunk):
    """One OpenAI chunk. `payload` is the JSON that it came as, while nothing in it has changed."""

    __slots__ = ("data", "payload")

    def __init__(self, data: Json, payload: bytes | None = None) -> None:
        self.data = data
        self.payload = payload

    @property
    def model(self) -> str:
        name: str = self.data["model"]
        return name

    def encode(self) -> bytes:
        return b"data: %b\n\n" % self.payload if self.payload else encode_event(self.data)

    def choices(self) -> Iterator[Json]:
        yield from self.data["choices"]


class VerbatimEvent(Chunk):
    """An event from an upstream that speaks the client's own API. Only that API's dialect is ever given one."""

    __slots__ = ("_encoded", "data")

    def __init__(self, data: Json, encoded: bytes = b"") -> None:
        """Without `encoded`, the dialect encodes it."""
        self.data = data
        self._encoded = encoded

    def encode(self) -> bytes:
        return self._encoded


class TextRun(Chunk):
    """Chunks in a row that differ only in their text."""

    __slots__ = ("_events", "_shape", "texts")

    def __init__(self, shape: "TextShape", events: bytes, texts: list[str]) -> None:
        self._shape = shape
        self._events = events
        self.texts = texts

    @property
    def model(self) -> str:
        return self._shape.model

    def encode(self) -> bytes:
        return self._events

    def choices(self) -> Iterator[Json]:
        form, field = self._shape.form, self._shape.field
        for text in self.texts:
            yield {"index": 0, **form.with_text(text, field)}


class TextShape:
    """The bytes around the text of a plain chunk, as they arrive and as they are sent on.

    Nearly every event of a stream repeats the one before, but for one JSON string. An event with the same bytes
    around a valid string is the same chunk with other text, so only that string needs parsing.
    """

    __slots__ = ("_head", "_sent_head", "_sent_tail", "_string", "_tail", "field", "form", "model")

    def __init__(
        self, form: ChoiceForm, field: str, model: str, arrived: tuple[bytes, bytes], sent: tuple[bytes, bytes]
    ) -> None:
        self.form, self.field, self.model = form, field, model
        self._head, self._tail = arrived[0] + b'"', b'"' + arrived[1]
        self._string = slice(len(arrived[0]), -len(arrived[1]))
        self._sent_head, self._sent_tail = sent

    @classmethod
    def learn(cls, form: ChoiceForm, frame: bytes, chunk: ParsedChunk) -> "TextShape | None":
        """The shape of `frame`, which became `chunk`, if it carries text and nothing else."""
        choices = chunk.data["choices"]
        # Some servers fill both `delta` and `text`, and a run would add to only one of them.
        if len(choices) != 1 or any(value for name, value in choices[0].items() if name != form.delta_field):
            return None
        carried = [(name, value) for name, value in form.delta_of(choices[0]).items() if value]
        if len(carried) != 1 or carried[0][0] not in form.text_fields or type(carried[0][1]) is not str:
            return None
        field, text = carried[0]
        arrived = _split_at_text(frame, form, field, text)
        is_as_sent = chunk.payload and frame.startswith(b"data: ")
        sent = arrived if is_as_sent else _split_at_text(chunk.encode()[:-2], form, field, text)
        if not (arrived and sent):
            return None
        if (unpadded := _without_padding(arrived)) and (sent_unpadded := _without_padding(sent)):
            return _PaddedTextShape(form, field, chunk.model, unpadded, sent_unpadded)
        return cls(form, field, chunk.model, arrived, sent)

    def match(self, frames: list[bytes], start: int) -> TextRun | None:
        """The run of frames from `start` that have this shape."""
        strings, texts = self._read(islice(frames, start, None) if start else frames)
        if not texts:
            return None
        head, tail = self._sent_head, self._sent_tail + b"\n\n"
        return TextRun(self, head + (tail + head).join(strings) + tail, texts)

    def _read(self, frames: Iterable[bytes]) -> tuple[list[bytes], list[str]]:
        """The JSON strings of the first frames, and their texts. No texts where any is not a string."""
        head, tail, string = self._head, self._tail, self._string
        strings = []
        for frame in frames:
            if not (frame.startswith(head) and frame.endswith(tail)):
                break
            strings.append(frame[string])
        try:
            # No string can span a line break, so the counts agree only if each is exactly one string.
            texts = _decode_strings(b"[%b]" % b",\n".join(strings))
        except UNREADABLE:
            return [], []
        return (strings, texts) if len(texts) == len(strings) else ([], [])


class _PaddedTextShape(TextShape):
    """The shape of what comes before the padding. Each event is sent on with its own."""

    __slots__ = ()

    def match(self, frames: list[bytes], start: int) -> TextRun | None:
        paddings = []

        def unpadded() -> Iterator[bytes]:
            for frame in islice(frames, start, None):
                front, _, padding = frame.rpartition(_PADDING)
                if not _is_padding_to_the_end(padding):
                    return
                paddings.append(padding)
                yield front

        strings, texts = self._read(unpadded())
        if not texts:
            return None
        head, tail = self._sent_head, self._sent_tail + _PADDING
        events = [head + string + tail + padding for string, padding in zip(strings, paddings, strict=False)]
        return TextRun(self, b"\n\n".join(events) + b"\n\n", texts)


def _without_padding(around_text: tuple[bytes, bytes]) -> tuple[bytes, bytes] | None:
    tail, _, padding = around_text[1].rpartition(_PADDING)
    return (around_text[0], tail) if tail and _is_padding_to_the_end(padding) else None


def _split_at_text(frame: bytes, form: ChoiceForm, field: str, text: str) -> tuple[bytes, bytes] | None:
    encoded = dumps(text)
    start = frame.find(encoded, frame.find(b'"%b":' % field.encode()) + len(field) + 3)
    if start < 0 or not frame.startswith(b"data:"):
        return None
    head, tail = frame[:start], frame[start + len(encoded) :]
    # The bytes found are the field's own only if replacing them changes the field.
    changed = loads_or_none(head[5:] + b"0" + tail)
    try:
        return (head, tail) if form.delta_of(changed["choices"][0])[field] == 0 else None
    except (TypeError, LookupError, AttributeError):
        return None
