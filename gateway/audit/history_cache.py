"""Encodes and hashes a list of messages. Comparing is ten times cheaper, so a history that is resent is remembered."""

from collections import OrderedDict
from hashlib import sha256
from operator import methodcaller
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gateway.core.encoded_messages import changed_places, snapshots_of
from gateway.core.jsonio import dumps

_MIN_MESSAGES = 4
_MAX_STARTS = 10_000
_MAX_BYTES = 10 * 2**20  # of all histories together, if they are plain ASCII; others can take several times as much
_MAX_BYTES_OF_ONE = _MAX_BYTES // 4
_BYTES_PER_MESSAGE = 400  # that Python spends beside its text
_digest_of = methodcaller("digest")


class Encoded(Struct, frozen=True):
    """Each list has one entry for each item. None of them may be changed."""

    encodings: list[bytes]
    digests: list[bytes]
    snapshots: list[Any] | None = None  # of a conversation that is long enough to be remembered


def encode_each(items: list[Any]) -> Encoded:
    encodings = list(map(dumps, items))
    return Encoded(encodings, list(map(_digest_of, map(sha256, encodings))))


class HistoryCache:
    def __init__(self) -> None:
        self._by_start: OrderedDict[int, tuple[Encoded, int]] = OrderedDict()  # the least recently sent first
        self._bytes = 0
        self._starts: set[int] = set()  # a history that is sent only once is not worth its memory

    def encode(self, items: list[Any]) -> Encoded:
        if len(items) < _MIN_MESSAGES or type(items[0]) is not dict:
            return encode_each(items)
        start = hash(tuple(map(_ends_of_text, items[:_MIN_MESSAGES])))
        last, size = self._by_start.pop(start, (None, 0))
        self._bytes -= size
        encoded = _updated(last, items) if last else replace(encode_each(items), snapshots=snapshots_of(items))
        if start in self._starts:
            self._remember(start, encoded)
        elif len(self._starts) < _MAX_STARTS:
            self._starts.add(start)
        else:
            self._starts = {start}
        return encoded

    def _remember(self, start: int, encoded: Encoded) -> None:
        size = 2 * sum(map(len, encoded.encodings)) + _BYTES_PER_MESSAGE * len(encoded.encodings)
        if size <= _MAX_BYTES_OF_ONE:
            self._by_start[start] = encoded, size
            self._bytes += size
            while self._bytes > _MAX_BYTES:
                self._bytes -= self._by_start.popitem(last=False)[1][1]


def _ends_of_text(message: Any) -> str:
    """It only chooses the history to compare with, so conversations may share it."""
    content = message.get("content") if type(message) is dict else None
    return content[:32] + content[-32:] if type(content) is str else ""


def _updated(last: Encoded, items: list[Any]) -> Encoded:
    """`last`, with each place encoded anew where `items` differs or goes on."""
    assert last.snapshots is not None
    places = [*changed_places(items, last.snapshots), *range(len(last.snapshots), len(items))]
    changed = [items[place] for place in places]
    new = encode_each(changed)

    def merged(old: list[Any], replacements: list[Any]) -> list[Any]:
        values = old[: len(items)] + [None] * (len(items) - len(old))
        for place, value in zip(places, replacements, strict=True):
            values[place] = value
        return values

    snapshots = merged(last.snapshots, snapshots_of(changed))
    return Encoded(merged(last.encodings, new.encodings), merged(last.digests, new.digests), snapshots)
