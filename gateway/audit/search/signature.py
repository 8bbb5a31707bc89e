"""Bloom filters of short runs of bytes, which say where a text cannot be.

Each filter stands for a slot: about 12 kB of folded text. A segment stores its filters turned on their side, as one
row for each bit, so a search reads a few short rows however many slots there are. Stored indexes depend on every
number here: a migration that changes one must empty `search_segment`.
"""

import re
import struct
from hashlib import sha256
from zlib import crc32

SLOT_BYTES = 12_000
SHORTEST_BYTES = 3
LONGEST_BYTES = 64  # of a search, only so much is looked up. The parts of a long text overlap by as much
SHELF_ROWS = 512  # stored together
_BITS = 2**16
# Letters have neighbouring codes, whose remainders would crowd together.
_SCRAMBLE = bytes(sorted(range(256), key=lambda byte: sha256(bytes([byte])).digest()))
_AROUND_SPACE = re.compile(rb" (?<=(...) )(?=(...))", re.DOTALL)


def as_bytes(folded: str) -> bytes:
    return folded.encode(errors="surrogatepass")


def filter_of(text: bytes) -> bytearray:
    """A byte for each bit. It has every bit that the filter of any part of `text` has."""
    bits = bytearray(_BITS)
    scrambled = text.translate(_SCRAMBLE)
    fours: set[int] = set()
    for start in range(min(4, len(text))):
        fours.update(struct.unpack_from(f"<{(len(text) - start) // 4}I", scrambled, start))
    threes = {four & 0xFFFFFF for four in fours}
    if len(text) >= SHORTEST_BYTES:
        threes.add(int.from_bytes(scrambled[-3:], "little"))
    # Remainders by different primes serve as independent hashes.
    for run in threes:
        bits[run % 65521] = bits[run % 65479] = bits[run % 65393] = bits[run % 65267] = 1
    for run in fours:
        bits[run % 65497] = bits[run % 65423] = bits[run % 65309] = 1
    # These tell a phrase from its words.
    for run in map(crc32, map(b"".join, _AROUND_SPACE.findall(text))):
        bits[run % _BITS] = bits[run // _BITS] = 1
    return bits


def rows_for(needle: str) -> list[int]:
    """The bits that a slot has if it holds this folded text. None for one that is too short."""
    return [found.start() for found in re.finditer(b"\x01", filter_of(as_bytes(needle)[:LONGEST_BYTES]))]


class Filters:
    """Those of one segment."""

    def __init__(self) -> None:
        self._count = 0
        self._planes: list[int] = []  # each holds eight filters, one in each bit of its bytes

    def add(self, text: bytes) -> None:
        if self._count % 8 == 0:
            self._planes.append(0)
        self._planes[-1] |= int.from_bytes(filter_of(text), "little") << self._count % 8
        self._count += 1

    def shelves(self) -> list[bytes]:
        """Each is SHELF_ROWS rows of equal width. Bit n of a row, read as a little-endian number, is slot n's."""
        width = len(self._planes)
        rows = bytearray(_BITS * width)
        for number, plane in enumerate(self._planes):
            rows[number::width] = plane.to_bytes(_BITS, "little")
        size = SHELF_ROWS * width
        return [bytes(rows[number * size : (number + 1) * size]) for number in range(_BITS // SHELF_ROWS)]
