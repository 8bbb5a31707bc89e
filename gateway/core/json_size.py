"""Counts the values in JSON without parsing it, since parsing can take thirty times a text's size in memory.

Object keys count as values, and so does the inside of an empty array or object.
"""

from collections.abc import Iterator

_SLICE_BYTES = 2**17
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b"[{,:"))


def count_marks(text: bytes | bytearray) -> int:
    """How many characters could begin a value, including those inside strings: a quick upper bound."""
    return len(text.translate(None, _ALL_BUT_MARKS))


def count_values(text: bytes | bytearray) -> Iterator[int]:
    """The count for one slice of the text after another, so that the caller can pause or stop."""
    is_in_string, escape = False, b""
    for start in range(0, len(text), _SLICE_BYTES):
        piece = (escape + text[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.replace(b'\\"', b"").split(b'"')
        marks = count_marks(b"".join(runs[is_in_string::2]))
        # Only in broken JSON can strings outnumber the marks. Counting them lets the caller give up on that too.
        yield max(marks, len(runs) // 2 - 2)
        is_in_string ^= len(runs) % 2 == 0
