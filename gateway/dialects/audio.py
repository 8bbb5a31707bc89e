"""OpenAI's audio routes."""

import io
import wave
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from gateway.core.call import Call
from gateway.core.chunks import Chunk
from gateway.core.errors import ApiError, invalid
from gateway.core.fields import STRING
from gateway.core.forms import FormPart, read_form
from gateway.core.jsonio import Json, loads_or_none
from gateway.core.media import MediaBytes, describe
from gateway.core.operation import operation_for
from gateway.core.sse import encode_event
from gateway.dialects.passthrough import PassthroughDialect

_TEXT_TYPES = {"srt": "application/x-subrip", "vtt": "text/vtt"}
_COMPRESSED_BYTES_PER_SECOND = 16_000  # a guess: 128 kbit/s
_MAX_TYPED_CHARACTERS = 40  # of a field that is a number or a boolean
_WAV_HEADER_BYTES = 2**16


class Transcriptions(PassthroughDialect):
    kind = "transcription"
    text_fields = ("prompt", "filename")
    has_media = True
    _upload = memoryview(b"")
    _wants_events = False

    def decode(self, data: bytes | bytearray, content_type: str) -> Json:
        values: dict[str, list[Any]] = defaultdict(list)
        for part in read_form(data, content_type):
            values[part.name].append(self._value_of(part))
            if part.name == "file":
                self._upload = part.data
        return {name: each if len(each) > 1 or name.endswith("[]") else each[0] for name, each in values.items()}

    def _value_of(self, part: FormPart) -> Any:
        """A form has only text and files. Whatever is not text is described, so that no audio is ever logged."""
        text = _text_in(part)
        if text is None:
            return {"filename": part.filename} | describe(part.data, part.content_type)
        is_typed = operation_for(self.kind).fields.get(part.name, STRING) != STRING
        if is_typed and len(text) <= _MAX_TYPED_CHARACTERS:
            value = loads_or_none(text.lower())
            return value if type(value) in (bool, int, float) else text
        return text

    def parse(self, body: Json, callable_models: Callable[[], list[str]]) -> Call:
        for name, given in body.items():
            if name != "file" and dict in map(type, given if type(given) is list else [given]):
                raise ApiError(400, "Only 'file' can be a file; every other field must be text in UTF-8")
        if type(body.get("file")) is list:
            raise invalid("file", "must be given once")
        call = super().parse(body.copy(), callable_models)
        inner, call.upload = call.body, self._upload
        inner["file"] = inner["file"] | {"seconds": _seconds_in(self._upload)}
        self._format = inner.get("response_format")
        if inner.pop("stream", False):
            call.dropped.append("stream")
            self._wants_events = True
        return call

    def reply(self, reply: Json) -> Json | bytes:
        body = reply["body"]
        if self._wants_events:
            self.reply_type = "text/event-stream"
            delta = {"type": "transcript.text.delta", "delta": reply["text"]}
            done = (body if type(body) is dict else {}) | {"type": "transcript.text.done", "text": reply["text"]}
            return encode_event(delta) + encode_event(done)
        if type(body) is str:
            self.reply_type = f"{_TEXT_TYPES.get(self._format or '', 'text/plain')}; charset=utf-8"
            return body.encode()
        return super().reply(reply)


class Translations(Transcriptions):
    kind = "translation"


class Speech(PassthroughDialect):
    kind = "speech"
    repeated_fields = ("input",)
    text_fields = ("input", "instructions")
    has_media = streams_bytes = True

    def chunks(self, chunks: list[Chunk]) -> bytes:
        for chunk in chunks:
            assert isinstance(chunk, MediaBytes)
            self.reply_type = chunk.content_type
        return super().chunks(chunks)

    def stream_end(self, reply: Json) -> bytes:
        return b""


def _text_in(part: FormPart) -> str | None:
    if part.name == "file" or part.filename is not None:
        return None
    try:
        return str(part.data, "utf-8")
    except UnicodeDecodeError:
        return None


def _seconds_in(audio: memoryview) -> float:
    """Exact for plain WAV. Its header's own length is not used, since a recorder that streams leaves that open."""
    header = io.BytesIO(audio[:_WAV_HEADER_BYTES])
    try:
        with wave.open(header) as sound:
            bytes_per_second: int = sound.getframerate() * sound.getnchannels() * sound.getsampwidth()
            return (len(audio) - header.tell()) / bytes_per_second
    except (wave.Error, EOFError, RuntimeError, ZeroDivisionError):
        return len(audio) / _COMPRESSED_BYTES_PER_SECOND
