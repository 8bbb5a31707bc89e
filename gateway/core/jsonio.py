"""JSON in one place. msgspec is used because it keeps integers of any size exact, such as a large `seed`."""

import gc
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

Json = dict[str, Any]

loads: Callable[[bytes | bytearray | str], Any] = msgspec.json.Decoder().decode
dumps: Callable[[Any], bytes] = msgspec.json.Encoder().encode
verbatim = msgspec.Raw  # JSON that `dumps` copies as it is


# Everything that `loads` raises for bytes it cannot read.
UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)
_SAFE_DEPTH = 256  # more than the log keeps, and far from Python's limit on recursion
_SLICE_BYTES = 2**17
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b"[{,:"))


def loads_or_none(data: bytes | bytearray | str, max_depth: int = _SAFE_DEPTH) -> Any:
    """None unless it is JSON, and shallow enough for whatever then goes through it by recursion."""
    try:
        value = loads(data)
    except UNREADABLE:
        return None
    return None if len(data) > 2 * max_depth and is_deeper_than(value, max_depth) else value


def as_text(value: Any) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else dumps(value).decode()


def is_deeper_than(value: Any, levels: int) -> bool:
    """Whether `value` nests more than `levels` objects or arrays."""
    level = [value]
    for _ in range(levels):
        level = gc.get_referents(*level)  # the values in these objects and arrays, at the speed of C
        if not level:
            return False
    return any(type(item) in (dict, list) for item in level)


def count_marks(text: bytes | bytearray) -> int:
    """How many characters could begin a value, including those inside strings: a quick upper bound."""
    return len(text.translate(None, _ALL_BUT_MARKS))


def count_values(text: bytes | bytearray) -> Iterator[int]:
    """Counts without parsing, which can take thirty times a text's size in memory.

    Each count is for the next slice of the text, so that the caller can pause or stop. Object keys count as values,
    and so does the inside of an empty array or object.
    """
    is_in_string, escape = False, b""
    for start in range(0, len(text), _SLICE_BYTES):
        piece = (escape + text[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.replace(b'\\"', b"").split(b'"')
        marks = count_marks(b"".join(runs[is_in_string::2]))
        # Only in broken JSON can strings outnumber the marks. Counting them lets the caller give up on that too.
        yield max(marks, len(runs) // 2 - 2)
        is_in_string ^= len(runs) % 2 == 0
