"""What search reads of the log and its index. migrations/0005_search.sql describes the index's tables.

Requests are named by `seq`.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Literal, NamedTuple

from gateway.audit.search.signature import ROWS_PER_BLOCK
from gateway.audit.search.texts import Kind, Stored
from gateway.core.jsonio import dumps, loads
from gateway.db.connection import LARGEST, ByEngine, Connection, batches

LAST_SEQ = LARGEST - 1
_DOCUMENTS_PER_READ = 250
_SMALL_BYTES = 32_000

SlotId = tuple[int, int]  # its segment, and its number there

_WITH_DETAIL = """error || coalesce(
    (SELECT ': ' || text FROM error_detail AS detail WHERE detail.request = {} AND detail.attempt = {}), ''
)"""
_DOCUMENTS: dict[Kind, str] = {
    "piece": "SELECT id, json FROM piece WHERE id IN :ids",
    "reply": "SELECT request, json FROM reply WHERE request IN :ids",
    "rest": "SELECT request, rest FROM body WHERE request IN :ids",
    "error": f"""
        SELECT seq, {_WITH_DETAIL.format("seq", 0)} FROM request WHERE seq IN :ids AND error IS NOT NULL
        UNION ALL SELECT request, {_WITH_DETAIL.format("attempt.request", "number")} FROM attempt
        WHERE request IN :ids AND error IS NOT NULL
    """,
    "id": """
        SELECT seq, id FROM request WHERE seq IN :ids
        UNION ALL SELECT seq, client_request_id FROM request WHERE seq IN :ids AND client_request_id IS NOT NULL
        UNION ALL SELECT request, upstream_request_id FROM attempt WHERE request IN :ids
    """,
}
_PLAIN_KINDS = ("error", "id")  # the others are stored as JSON
# With a bare parameter after LIKE, SQLite would compile the statement again for each use.
_HAS_CLUE = ByEngine(sqlite="text LIKE +:clue", postgres='text COLLATE "C" ILIKE :clue')
_FILTERED = r"""
    WITH document (id, text) AS ({documents})
    SELECT id, CASE WHEN octet_length(text) <= :most_bytes THEN text END FROM document
    WHERE {has_clue} OR length(text) <> octet_length(text) OR strpos(text, '\u') > 0
"""
_AS_BYTES = "WITH document (id, text) AS ({}) SELECT id, utf8(text) FROM document"
_WIDTH = f"(length(bits) / {ROWS_PER_BLOCK})"
_ROW = f"substr(bits, CAST(place % {ROWS_PER_BLOCK} AS INTEGER) * {_WIDTH} + 1, {_WIDTH})"
_ROWS = f"""
    SELECT segment, {{hexadecimal}} FROM each(:wanted, wanted, place) AS asked CROSS JOIN search_shelf
    WHERE segment = wanted AND number = place / {ROWS_PER_BLOCK}
"""
_HEXADECIMAL_ROW = ByEngine(sqlite=f"hex({_ROW})", postgres=f"encode({_ROW}, 'hex')")
_IN_SLOTS = "FROM each(:slots, wanted, place) AS asked CROSS JOIN {} WHERE segment = wanted AND {} = place"
_SLOTS, _PIECES_IN_SLOTS = _IN_SLOTS.format("search_slot", "number"), _IN_SLOTS.format("search_piece", "slot")


class Segment(NamedTuple):
    id: int
    first_request: int
    last_request: int
    state: Literal["building", "whole", "stale"]


def segments(db: Connection) -> list[Segment]:
    """In the order of their requests."""
    rows = db.many_rows(4, "SELECT id, first_request, last_request, state FROM search_segment")
    return sorted(map(Segment._make, rows), key=lambda segment: segment.first_request)


def gaps(segments: Sequence[Segment]) -> list[tuple[int, int]]:
    """The first and last `seq` of each stretch that no whole segment covers, oldest first. The last has no end."""
    whole = [segment for segment in segments if segment.state == "whole"]
    firsts = [0, *(segment.last_request + 1 for segment in whole)]
    lasts = [*(segment.first_request - 1 for segment in whole), LAST_SEQ]
    return [(first, last) for first, last in zip(firsts, lasts, strict=True) if first <= last]


def drop_stale_segments(db: Connection) -> None:
    """Delete the parts of the index that cover anything that was deleted."""
    for segment in segments(db):
        if segment.state == "stale":
            with db.transaction("index"):
                db.execute("DELETE FROM search_segment WHERE id = :id", id=segment.id)


def documents(db: Connection, kind: Kind, ids: Sequence[int], clue: str | None = "") -> Iterator[tuple[int, Stored]]:
    """The JSON of pieces, or of requests, which may have several. It may leave out what `clue_of` rules out.

    It reads a few megabytes at a time, or a single large document.
    """
    query = _FILTERED.format(documents=_DOCUMENTS[kind], has_clue=db.spell(_HAS_CLUE))
    # As bytes, since decoding a huge text would hold up every thread.
    whole = _DOCUMENTS[kind] if kind in _PLAIN_KINDS else _AS_BYTES.format(_DOCUMENTS[kind])
    pattern = None if clue is None else f"%{clue}%"
    for some in batches(ids, _DOCUMENTS_PER_READ):
        rows = db.many_rows(2, query, ids=some, clue=pattern, most_bytes=_SMALL_BYTES)
        large = (row for id, text in rows if text is None for row in db.rows(whole, ids=[id]))
        for id, text in chain(rows, large):
            if text is not None:
                yield id, dumps(text).decode() if kind in _PLAIN_KINDS else text


def filter_rows(db: Connection, wanted: Sequence[tuple[int, int]]) -> list[tuple[int, bytes]]:
    """For each segment and number, the segment and that row of its Bloom filters."""
    rows = db.many_rows(2, _ROWS.format(hexadecimal=db.spell(_HEXADECIMAL_ROW)), wanted=wanted)
    return [(segment, bytes.fromhex(bits)) for segment, bits in rows]


def reaches(db: Connection, slots: Sequence[SlotId], last: int) -> list[tuple[int, ...]]:
    """The reach, segment and number of each slot that reaches back to request `last` or further."""
    query = f"SELECT reach, segment, number {_SLOTS} AND reach_back <= :last"
    return list(map(tuple, db.many_rows(3, query, slots=slots, last=last)))


def slot_contents(db: Connection, slots: Sequence[SlotId]) -> tuple[list[int], list[int]]:
    """The pieces, and the requests, that have text in these slots."""
    requests = _joined(db, f"SELECT to_json(requests) {_SLOTS}", slots=slots)
    return db.numbers(f"SELECT piece {_PIECES_IN_SLOTS}", slots=slots), requests


def orphaned_pieces(db: Connection) -> list[int]:
    """Those that indexed requests hold, but whose text went with another segment."""
    return db.numbers("SELECT piece FROM search_piece WHERE segment = 0")


def unsettled_requests(db: Connection) -> list[int]:
    """Those that may have gained a reply or an error since they were indexed."""
    return db.numbers("SELECT request FROM search_unsettled")


def uses(db: Connection, pieces: Sequence[int]) -> Sequence[Sequence[int]]:
    """Each of these pieces with each segment whose requests hold it."""
    return db.many_rows(2, "SELECT piece, segment FROM search_use WHERE piece IN :pieces", pieces=pieces)


def holders(db: Connection, segment: Segment, pieces: Sequence[int]) -> set[int]:
    """The segment's requests that hold any of these pieces."""
    query = "SELECT to_json(requests) FROM search_use WHERE segment = :segment AND piece IN :pieces"
    return {segment.first_request + offset for offset in set(_joined(db, query, segment=segment.id, pieces=pieces))}


def _joined(db: Connection, query: str, **values: object) -> list[int]:
    return list(chain.from_iterable(loads(numbers) for (numbers,) in db.many_rows(1, query, **values)))
