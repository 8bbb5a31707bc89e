"""JSON of many megabytes, in slices. One call of `loads` or `dumps` would hold up every thread until it returned."""

from collections.abc import Iterator
from io import BytesIO
from time import monotonic, sleep
from typing import Any

from msgspec import Raw
from msgspec.json import decode

from gateway.core.jsonio import UNREADABLE, dumps, loads

HUGE_BYTES = 4 * 2**20  # anything smaller is quick enough in one call
_SLICE_LENGTH = 2**18
_LONGEST_CHARACTER = len(r"\ud83d\ude00")
_MAX_LEVELS = 10  # each is one more pass, and no dialect has its texts deeper
_STRETCH_SECONDS = 0.02
_PAUSE_SECONDS = 0.01


class ThreadPacer:
    """Beside a busy thread, the event loop has to wait for its turn after every system call. So the thread pauses."""

    def __init__(self) -> None:
        self._ends_at = monotonic() + _STRETCH_SECONDS

    def sleep_if_due(self) -> None:
        if monotonic() > self._ends_at:
            self.sleep()

    def sleep(self) -> None:
        sleep(_PAUSE_SECONDS)
        self._ends_at = monotonic() + _STRETCH_SECONDS


def loads_in_slices(data: bytes | bytearray | memoryview) -> Any:
    """As `loads`, for a thread."""
    return _load(decode(data, type=Raw), _MAX_LEVELS, ThreadPacer())


def dumps_in_slices(value: Any, pacer: ThreadPacer) -> bytes:
    """As `dumps`, for a thread."""
    data = BytesIO()  # which, unlike a join, ends without a copy
    for part in json_slices(value):
        data.write(part)
        pacer.sleep_if_due()
    return data.getvalue()


def json_slices(value: Any) -> Iterator[bytes]:
    """Joined, they are what `dumps` gives."""
    if type(value) is dict and value:
        for place, (name, item) in enumerate(value.items()):
            yield (b"," if place else b"{") + dumps({name: 0})[1:-2]
            yield from json_slices(item)
        yield b"}"
    elif type(value) is list and value:
        for place, item in enumerate(value):
            yield b"," if place else b"["
            yield from json_slices(item)
        yield b"]"
    elif type(value) is str and len(value) > _SLICE_LENGTH:
        yield b'"'
        for start in range(0, len(value), _SLICE_LENGTH):
            yield dumps(value[start : start + _SLICE_LENGTH])[1:-1]
        yield b'"'
    else:
        yield dumps(value)


def _load(raw: Raw, levels: int, pacer: ThreadPacer) -> Any:
    pacer.sleep_if_due()
    match memoryview(raw)[:1] if len(raw) > _SLICE_LENGTH and levels else None:
        case b"{":
            return {name: _load(each, levels - 1, pacer) for name, each in decode(raw, type=dict[str, Raw]).items()}
        case b"[":
            return [_load(each, levels - 1, pacer) for each in decode(raw, type=list[Raw])]
        case b'"':
            return _load_text(memoryview(raw)[1:-1], pacer)
    return decode(raw)


def _load_text(escaped: memoryview, pacer: ThreadPacer) -> str:
    parts = []
    while escaped:
        part, escaped = _load_slice(escaped)
        parts.append(part)
        pacer.sleep_if_due()
    pacer.sleep()  # one emoji makes the text four bytes a character, and this join the longest step of all
    return "".join(parts)


def _load_slice(escaped: memoryview) -> tuple[str, memoryview]:
    """Also gives the rest. A slice that ends within a character is unreadable, so the end moves on until it is not."""
    end = _SLICE_LENGTH
    while True:
        try:
            return loads(b'"' + escaped[:end] + b'"'), escaped[end:]
        except UNREADABLE:
            if (end := end + 1) == _SLICE_LENGTH + _LONGEST_CHARACTER:
                raise
