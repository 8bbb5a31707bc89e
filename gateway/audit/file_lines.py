"""The lines of batches' files, which deletion and the seal reach whether or not that feature is loaded."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from gateway.audit.events import Author
from gateway.audit.seal.format import SealKey, plain, sha256
from gateway.db.connection import Connection, batches

SIZES = "SELECT number, coalesce(length(data), 0) FROM file_line WHERE file = :file"
_ROWS_PER_TRANSACTION = 500
_BYTES_PER_TRANSACTION = 2**20


class Line(NamedTuple):
    file: str
    number: int
    custom_id: str | None
    end_user: str | None
    request_id: str | None
    is_masked: bool
    data: bytes | None
    part: int = 0
    tag: bytes | None = None

    def tag_under(self, key: SealKey) -> bytes:
        """For a whole line. Erasure replaces the tag, so nothing is left by which to confirm a guess."""
        return key.sign(*self._signed())

    def is_signed_by(self, key: SealKey) -> bool:
        return key.has_signed(self.tag, *self._signed())

    def _signed(self) -> list[object]:
        facts = self.file, self.number, self.custom_id, self.end_user, self.request_id, self.is_masked
        return ["line", *map(plain, facts), None if self.data is None else sha256(self.data)]

    def written_by(self, author: Author) -> "Line":
        return self._replace(tag=self.tag_under(SealKey(author.seal_key)) if author.seal_key else None)


def read_lines(db: Connection, file: str, numbers: list[int]) -> list[Line]:
    query = "SELECT * FROM file_line WHERE file = :file AND number IN :numbers ORDER BY number, part"
    rows = (Line(*row) for row in db.rows(query, file=file, numbers=numbers))
    return [_joined(list(parts)) for _, parts in groupby(rows, key=lambda line: line.number)]


def all_lines(db: Connection, file: str) -> Iterator[list[Line]]:
    """A portion at a time."""
    after = 0
    while numbers := next_portion(db, file, after):
        yield read_lines(db, file, numbers)
        after = numbers[-1]


def replace_lines(db: Connection, file: str, numbers: list[int], lines: Sequence[Line]) -> None:
    """Within a transaction. These lines, of one part each, take the place of all that has these numbers."""
    db.execute("DELETE FROM file_line WHERE file = :file AND number IN :numbers", file=file, numbers=numbers)
    db.insert("file_line", lines)


def next_portion(db: Connection, file: str, after: int = 0) -> list[int]:
    query = f"{SIZES} AND number > :after ORDER BY number LIMIT {_ROWS_PER_TRANSACTION}"
    return next(in_portions(db.many_rows(2, query, file=file, after=after)), [])


def in_portions(sizes: Iterable[Iterable[int]]) -> Iterator[list[int]]:
    """From lines' numbers and sizes, the numbers in order, as many at a time as suit one short transaction."""
    for some in batches(sorted(map(tuple, sizes)), _ROWS_PER_TRANSACTION):
        portions = (total // _BYTES_PER_TRANSACTION for total in accumulate(size for _, size in some))
        for _, lines in groupby(zip(portions, some, strict=True), key=lambda pair: pair[0]):
            yield [number for _, (number, _) in lines]


def _joined(parts: list[Line]) -> Line:
    """An erasure during its upload reaches only the first parts."""
    first = parts[0]
    data = None if first.data is None else b"".join(part.data or b"" for part in parts)
    return first._replace(data=data, is_masked=bool(first.is_masked))
