"""All the text in any value, in windows of a bounded size, and the same with its JSON escapes undone."""

import base64
import codecs
import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from typing import Any

import msgspec

WINDOW = 2**16  # characters
LONGEST_MATCH = 4000  # windows overlap by at least this much
MAX_ESCAPE_LEVELS = 8

_BETWEEN_TEXTS = "\n\0\n"  # so that each text has lines of its own, and `\s+` does not lead from one to the next
BETWEEN_NAME_AND_VALUE = 2 * _BETWEEN_TEXTS  # in an object, where the value is a string
_CUT_RANGE = 1000
SMALLEST_CARD = 10**12  # smaller numbers are settings and token ids
_BINARY = (bytes, bytearray, memoryview, msgspec.Raw)
_DATA_URL = re.compile(r"data:([^,]{0,200});base64,", re.IGNORECASE)
_SLICE = 2**20
_LONGEST_KEY = 200  # base64 of up to this length could as well be a key or a number
_NOT_TEXT = re.compile(r"^%PDF-|[\x00-\x08\x0e-\x1a]")
_SHORT_ESCAPES = [(rf"\{letter}".encode(), json.loads(rf'"\{letter}"').encode()) for letter in 'nrtbf"/']
_UNICODE_ESCAPES = re.compile(rb"(?:\\u[0-9a-fA-F]{4})+")
_SET_ASIDE = b"\xff"  # UTF-8 never has it
_ESCAPE = re.compile(rb'\\[\\nrtbf"/]|(?:\\u[dD][89abAB][0-9a-fA-F]{2})?\\u[0-9a-fA-F]{4}')
_WIDE_SPACE = re.compile("\N{NO-BREAK SPACE}|\N{NARROW NO-BREAK SPACE}".encode())


def windows_of(value: object) -> Iterator[bytes]:
    """Short texts share a window, and a long one is spread over several. They are UTF-8."""
    waiting: list[str] = []
    size = 0
    for text in _texts(value):
        for part in (text,) if len(text) <= WINDOW else _overlapping(text):
            if waiting and size + len(part) > WINDOW:
                yield _BETWEEN_TEXTS.join(waiting).encode(errors="replace")
                waiting, size = [], 0
            waiting.append(part)
            size += len(part) + len(_BETWEEN_TEXTS)
    yield _BETWEEN_TEXTS.join(waiting).encode(errors="replace")


def readings_of(window: bytes) -> list[bytes]:
    """The text as it is, then with one more level of escapes undone each time. It need not be valid JSON."""
    readings = [window]
    while b"\\" in window and len(readings) <= MAX_ESCAPE_LEVELS:
        window = _unescaped(window)
        if len(window) == len(readings[-1]):
            break
        readings.append(window)
    return readings


def plain(text: bytes) -> bytes:
    """Numbers that were copied from a web page have no-break spaces between their groups."""
    if not text.isascii():
        for space in _WIDE_SPACE.pattern.split(b"|"):
            text = text.replace(space, b" ")
    return text


class Reading:
    """One of `readings_of`, which can say where a part of it stands in the text as it was written."""

    def __init__(self, text: bytes, source: "Reading | None" = None, changed: re.Pattern[bytes] = _ESCAPE) -> None:
        """`changed` matches what in `source` has been replaced."""
        self.text = text
        self._source = source
        self._changed = changed

    @classmethod
    def all_of(cls, text: bytes) -> list["Reading"]:
        readings: list[Reading] = []
        for each in readings_of(text):
            readings.append(cls(each, readings[-1] if readings else None))
        return readings

    def plain(self) -> "Reading":
        return self if self.text.isascii() else Reading(plain(self.text), self, _WIDE_SPACE)

    def place_of(self, start: int, end: int) -> tuple[int, int]:
        if self._source is None:
            return start, end
        places, shifts = self._shifts
        start, end = (place + shifts[bisect_right(places, place) - 1] for place in (start, end))
        return self._source.place_of(start, end)

    @cached_property
    def _shifts(self) -> tuple[list[int], list[int]]:
        """The place after each replacement, and how much further on it is in the source."""
        assert self._source
        replace: Callable[[bytes], bytes] = cache(_unescaped if self._changed is _ESCAPE else plain)
        places, shifts = [0], [0]
        for found in self._changed.finditer(self._source.text):
            shifts.append(shifts[-1] + len(found[0]) - len(replace(found[0])))
            places.append(found.end() - shifts[-1])
        return places, shifts


def _unescaped(text: bytes) -> bytes:
    text = text.replace(b"\\\\", _SET_ASIDE)
    for escape, character in _SHORT_ESCAPES:
        text = text.replace(escape, character)
    return _UNICODE_ESCAPES.sub(_characters, text).replace(_SET_ASIDE, b"\\")


def _characters(escapes: re.Match[bytes]) -> bytes:
    return bytes.fromhex(escapes[0].replace(b"\\u", b"").decode()).decode("utf-16-be", "replace").encode()


def _overlapping(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > WINDOW:
        end = _cut_before(text, start + WINDOW)
        yield text[start:end]
        start = _cut_before(text, end - LONGEST_MATCH)
    yield text[start:]


def _cut_before(text: str, limit: int) -> int:
    """Between lines or words where possible, since half a word could look like something else."""
    cuts = (text.rfind(mark, limit - _CUT_RANGE, limit) for mark in "\n ,")
    return next((cut for cut in cuts if cut >= 0), limit)


def _texts(root: object) -> Iterator[str]:
    pending: list[Any] = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            if url := attachment_in(value):
                yield url[0]
                yield from base64_texts(value[url.end() :], url[1])
            else:
                yield value
        elif isinstance(value, dict):
            if name := base64_field(value):
                yield from base64_texts(value[name], str(value.get("media_type")))
                value = value | {name: None}
            for name, item in value.items():  # a name then comes off the stack just before its value
                pending += (item, "", name) if type(item) is str else (item, name)
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, int):
            if abs(value) >= SMALLEST_CARD:
                yield str(value)
        elif isinstance(value, _BINARY):
            yield from _file_texts(memoryview(value), "")
        elif value is not None and not isinstance(value, float):
            pending.append(msgspec.to_builtins(value, builtin_types=_BINARY, enc_hook=_attributes))


def attachment_in(text: str) -> re.Match[str] | None:
    """The start of a `data:` URL. Its group is the media type."""
    return _DATA_URL.match(text)


def _attributes(value: object) -> object:
    return getattr(value, "__dict__", None) or str(value)


def base64_field(holder: dict[str, Any]) -> str | None:
    """Where a document, an image or a sound is given without a `data:` URL."""
    if type(holder.get("data")) is str and (holder.get("type") == "base64" or holder.keys() == {"data", "format"}):
        return "data"
    if type(holder.get("file_data")) is str and not _DATA_URL.match(holder["file_data"]):
        return "file_data"
    return None


def base64_texts(encoded: str, media_type: str) -> Iterator[str]:
    try:
        data = b"".join([base64.b64decode(part, validate=True) for part in _slices(encoded)])
        if len(encoded) <= _LONGEST_KEY:
            yield encoded
    except ValueError:
        yield encoded  # it may be ordinary text after all
        data = b"".join(_leniently_decoded(_slices(encoded)))
    yield from _file_texts(data, media_type)


def _slices(text: str) -> Iterator[str]:
    """No other thread runs during one call to the decoder."""
    return (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))


def _leniently_decoded(parts: Iterable[str]) -> Iterator[bytes]:
    """For base64 that is wrapped, unpadded or in the alphabet for URLs."""
    left = ""
    for part in parts:
        digits = left + re.sub(r"[^\w+/-]+", "", part, flags=re.ASCII)
        whole = len(digits) - len(digits) % 4
        yield base64.urlsafe_b64decode(digits[:whole])
        left = digits[whole:]
    if len(left) > 1:
        yield base64.urlsafe_b64decode(left + "==")


def _file_texts(data: bytes | memoryview, media_type: str) -> Iterator[str]:
    """A file counts as text if it says so, or starts like text: clients label `.env` and `.json` in many ways."""
    start = bytes(data[:512])
    decoder = codecs.getincrementaldecoder(json.detect_encoding(start))
    if media_type.lower().startswith("text/") or not _NOT_TEXT.search(_decoded(decoder("replace"), start)):
        text = _decoded(decoder("replace"), data)
        is_latin_1 = "\ufffd" in text and text.replace("\ufffd", "").isascii()
        yield str(data, "latin-1") if is_latin_1 else text


def _decoded(decoder: codecs.IncrementalDecoder, data: bytes | memoryview) -> str:
    starts = range(0, len(data), _SLICE)
    return "".join([decoder.decode(data[start : start + _SLICE]) for start in starts])
