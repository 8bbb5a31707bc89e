"""Bloom filters of short runs of bytes, which say where a text cannot be.

Each filter stands for a slot: about 10 kB of folded text. A segment stores its filters turned on their side, as one
row for each bit, so a search reads a few short rows however many slots there are. Stored indexes depend on every
number here: a migration that changes one must empty `search_segment`.
"""

import re
import struct
from hashlib import sha256
from itertools import repeat
from zlib import crc32

SLOT_BYTES = 10_000
SHORTEST_BYTES = 3
LONGEST_BYTES = 64  # of a search, only so much is looked up. The parts of a long text overlap by as much
ROWS_PER_BLOCK = 512  # stored together, as a row of the table `search_shelf`
SCRAMBLES = 256
_BITS = 2**16
_SCRAMBLE = bytes(sorted(range(256), key=lambda byte: sha256(bytes([byte])).digest()))
_AROUND_SPACE = re.compile(rb" (?=...(?<=(.......)))", re.DOTALL)  # a space, with three bytes on each side


def as_bytes(folded: str) -> bytes:
    return folded.encode(errors="surrogatepass")


def filter_of(text: bytes, segment: int) -> bytearray:
    """A byte for each bit. It has every bit that the filter of any part of `text` has.

    Each segment scrambles the bytes in its own way. Otherwise, a rare word that shared its bits with common ones would
    seem to be everywhere.
    """
    bits = bytearray(_BITS)
    turn = segment % SCRAMBLES
    scrambled = text.translate(_SCRAMBLE[turn:] + _SCRAMBLE[:turn])
    fours: set[int] = set()
    for start in range(min(4, len(text))):
        fours.update(struct.unpack_from(f"<{(len(text) - start) // 4}I", scrambled, start))
    threes = {four & 0xFFFFFF for four in fours}
    if len(text) >= SHORTEST_BYTES:
        threes.add(int.from_bytes(scrambled[-3:], "little"))
    # Remainders by different primes serve as independent hashes.
    for run in threes:
        bits[run % 65521] = bits[run % 65479] = bits[run % 65393] = 1
        bits[run % 65353] = bits[run % 65267] = bits[run % 65171] = 1
    for run in fours:
        bits[run % 65497] = bits[run % 65423] = bits[run % 65309] = 1
    for bit in _bits_between_words(text, turn):
        bits[bit] = 1
    return bits


def _bits_between_words(text: bytes, seed: int) -> tuple[int, ...]:
    """These tell a phrase from its words: both halves of a checksum of the six bytes around each space."""
    surroundings = bytearray().join(set(_AROUND_SPACE.findall(text)))
    del surroundings[3::7]
    count = len(surroundings) // 6
    checksums = map(crc32, struct.Struct("6s" * count).unpack(surroundings), repeat(seed))
    return struct.unpack(f"<{2 * count}H", struct.pack(f"<{count}I", *checksums))


def rows_for(needle: str, segment: int) -> list[int]:
    """The bits that a slot has if it holds this folded text."""
    return [found.start() for found in re.finditer(b"\x01", filter_of(as_bytes(needle)[:LONGEST_BYTES], segment))]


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
