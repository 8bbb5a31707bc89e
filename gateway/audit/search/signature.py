"""Bloom filters of short runs of bytes, which say where a text cannot be.

Each filter stands for a slot: about 10 kB of folded text. It holds every run of three bytes, the runs of four that stay
within a word and its spaces, and the joins of words, which tell a phrase from its words. A segment stores its
filters turned on their side, as one row for each bit, so a search reads a few short rows however many slots there are.

Stored indexes depend on every number here: a migration that changes one must empty `search_segment`.
"""

import functools
import re
from collections.abc import Iterable
from hashlib import shake_128
from itertools import pairwise

SLOT_BYTES = 10_000
SHORTEST_BYTES = 3
LONGEST_BYTES = 64  # of a search, only so much is looked up. The parts of a long text overlap by as much
ROWS_PER_BLOCK = 512  # stored together, as a row of the table `search_shelf`
VARIANTS = 256  # of the hash functions
_BITS = 2**16
_HASHES = 3
_LONGEST_RUN = 6

# Many runs of the same length: all their first bytes, all their second bytes, and so on.
Columns = list[bytes]


def as_bytes(folded: str) -> bytes:
    return folded.encode(errors="surrogatepass")


def filter_of(text: bytes, segment: int) -> bytes:
    """A byte for each bit. It has the `rows_for` any part of `text`."""
    pairs = set(pairwise([b"", *text.split()]))
    words = b" %b " % b" ".join({right for _, right in pairs})
    joins = _joins(pairs)
    bloom = _Filter(segment)
    bloom.add_short(_runs(words, 3))
    bloom.add_short([joins[2], b" " * len(pairs), joins[3]])
    bloom.add(_runs(words, 4))
    bloom.add(joins)
    return bloom.bits()


def rows_for(needle: str, segment: int) -> list[int]:
    """The bits that a slot has if it holds this folded text."""
    text = as_bytes(needle)[:LONGEST_BYTES]
    bloom = _Filter(segment)
    bloom.add_short(_runs(text, 3))
    for word in text.replace(b" ", b" \n ").splitlines():  # with its spaces
        bloom.add(_runs(word, 4))
    words = text.split(b" ")
    for end in (0, -1):
        if words and len(words[end]) < 3:  # it may be a part of a longer word
            del words[end]
    bloom.add(_joins(pairwise(words)))
    return [found.start() for found in re.finditer(b"\x01", bloom.bits())]


def _runs(text: bytes, length: int) -> Columns:
    count = max(0, len(text) - length + 1)
    return [text[start : start + count] for start in range(length)]


def _joins(pairs: Iterable[tuple[bytes, bytes]]) -> Columns:
    """Of each pair of words, the last three bytes of the first, and the first three of the second."""
    joined = b"".join([b"%3.3b%-3.3b" % (left[-3:], right) for left, right in pairs])
    return [joined[place::6] for place in range(6)]


@functools.lru_cache(maxsize=1)
def _tables(variant: int) -> list[list[bytes]]:
    """Random bytes, for each hash and each place in a run.

    Segments have different ones, or a rare word that shared its bits with common ones would seem to be everywhere.
    """
    noise = shake_128(bytes([variant])).digest(_HASHES * _LONGEST_RUN * 256)
    tables = [noise[start : start + 256] for start in range(0, len(noise), 256)]
    return [tables[number::_HASHES] for number in range(_HASHES)]


class _Filter:
    """A run has hashes of one byte each, and a pair of them names a bit."""

    def __init__(self, segment: int) -> None:
        self._tables = _tables(segment % VARIANTS)
        self._bits = [bytearray(256) for _ in range(256)]

    def add(self, runs: Columns) -> None:
        bits = self._bits
        for first, second in zip(self._hashes(runs, 0), self._hashes(runs, 1), strict=True):
            bits[first][second] = bits[second][first] = 1

    def add_short(self, runs: Columns) -> None:
        """With more bits, since one such run can be all that is searched for."""
        bits = self._bits
        for first, second, third in zip(*(self._hashes(runs, number) for number in range(_HASHES)), strict=True):
            bits[first][second] = bits[second][third] = bits[third][first] = 1

    def bits(self) -> bytes:
        return b"".join(self._bits)

    def _hashes(self, runs: Columns, number: int) -> bytes:
        """One for each run, by tabulation hashing. As long integers, whole columns are combined at once."""
        hashes = 0
        for column, table in zip(runs, self._tables[number], strict=False):
            hashes ^= int.from_bytes(column.translate(table))
        return hashes.to_bytes(len(runs[0]))


class BloomFilters:
    """Those of one segment."""

    def __init__(self, segment: int) -> None:
        self._segment = segment
        self._count = 0
        self._planes: list[int] = []  # each holds eight filters, one in each bit of its bytes

    def add(self, text: bytes) -> None:
        if self._count % 8 == 0:
            self._planes.append(0)
        self._planes[-1] |= int.from_bytes(filter_of(text, self._segment), "little") << self._count % 8
        self._count += 1

    def blocks(self) -> list[bytes]:
        """Each is ROWS_PER_BLOCK rows of equal width. Bit n of a row, read as a little-endian number, is slot n's."""
        width = len(self._planes)
        rows = bytearray(_BITS * width)
        for number, plane in enumerate(self._planes):
            rows[number::width] = plane.to_bytes(_BITS, "little")
        size = ROWS_PER_BLOCK * width
        return [bytes(rows[number * size : (number + 1) * size]) for number in range(_BITS // ROWS_PER_BLOCK)]
