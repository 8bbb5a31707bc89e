"""Server-sent events: a bounded decoder for bytes cut anywhere, and the encoder."""

from typing import Any, NamedTuple

from gateway.core.errors import too_large
from gateway.core.jsonio import dumps

DONE = b"data: [DONE]\n\n"
_BOM = b"\xef\xbb\xbf"


class SseEvent(NamedTuple):
    name: str
    data: bytes
    id: str | None


class SseDecoder:
    """Cuts a stream into frames, the raw bytes of each event. Only CR and LF end a line: model text can hold U+2028."""

    __slots__ = ("_after_cr", "_max_bytes", "_unfinished")

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._unfinished = bytearray()
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        if self._after_cr or b"\r" in data:
            data = self._with_plain_newlines(data)
        unfinished = self._unfinished
        if unfinished:
            if b"\n\n" not in unfinished[-1:] + data:
                self._keep(data)
                return []
            data = b"".join((unfinished, data))
            unfinished.clear()
        frames = data.split(b"\n\n")
        if rest := frames.pop():
            self._keep(rest)
        return frames

    def flush(self) -> bytes:
        """What was left when the stream ended: an event without its blank line, or part of one."""
        rest = bytes(self._unfinished)
        self._unfinished.clear()
        return rest

    def _keep(self, data: bytes) -> None:
        self._unfinished += data
        if len(self._unfinished) > self._max_bytes:
            raise too_large("an event")

    def _with_plain_newlines(self, data: bytes) -> bytes:
        if not data:
            return data
        ends_a_crlf = self._after_cr and data.startswith(b"\n")
        self._after_cr = data.endswith(b"\r")
        return (data[1:] if ends_a_crlf else data).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def parse_event(frame: bytes) -> SseEvent | None:
    """The event in a frame, or None where it holds only comments."""
    if frame.startswith(b"data: ") and b"\n" not in frame:
        return SseEvent("", frame[6:], None)
    name, event_id, lines = "", None, []
    for line in frame.removeprefix(_BOM).split(b"\n"):
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"data":
            lines.append(value)
        elif field == b"event":
            name = value.decode(errors="replace")
        elif field == b"id":
            event_id = value.decode(errors="replace")
    return SseEvent(name, b"\n".join(lines), event_id) if lines or name else None


def encode_event(data: Any, name: str | None = None) -> bytes:
    if name:
        return b"event: %b\ndata: %b\n\n" % (name.encode(), dumps(data))
    return b"data: %b\n\n" % dumps(data)
