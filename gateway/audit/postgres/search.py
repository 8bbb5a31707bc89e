"""What search reads from PostgreSQL.

Rows are looked up one by one, through LATERAL or a subquery, so that no plan depends on fresh statistics.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gateway.audit.postgres.session import Session
from gateway.audit.postgres.values import storable
from gateway.audit.search.matches import Match, find_matches
from gateway.audit.search.signature import SHELF_ROWS
from gateway.audit.search.source import Layout, Segment, SlotId
from gateway.audit.search.texts import Kind

T = TypeVar("T")

_WITH_DETAIL = """
    {0}.error || coalesce(
        (SELECT ': ' || text FROM error_detail AS detail WHERE detail.request = seq AND detail.attempt = {1}), ''
    )
"""
_DOCUMENT: dict[Kind, str] = {
    "piece": "SELECT json FROM piece WHERE id = wanted",
    "reply": "SELECT json FROM reply WHERE request = wanted",
    "rest": "SELECT rest FROM body WHERE request = wanted",
    "error": f"""
        SELECT to_json({_WITH_DETAIL.format("request", 0)} || ARRAY(
            SELECT {_WITH_DETAIL.format("attempt", "number")} FROM attempt WHERE request = seq ORDER BY number
        ))::text
        FROM request WHERE seq = wanted
    """,
    "id": """
        SELECT json_build_array(
            id, client_request_id, ARRAY(SELECT upstream_request_id FROM attempt WHERE request = seq)
        )::text
        FROM request WHERE seq = wanted
    """,
}
_FILTERED = r"""
    SELECT wanted, CASE WHEN octet_length(json) <= $3 THEN json END
    FROM unnest($1::bigint[]) AS wanted, LATERAL ({} OFFSET 0) AS document (json)
    WHERE json COLLATE "C" ILIKE $2 OR length(json) <> octet_length(json) OR strpos(json, E'\\u') > 0
"""
_LAYOUTS = """
    SELECT found.* FROM unnest($1::bigint[]) AS wanted, LATERAL (
        SELECT request, first_message, last_message, pieces FROM body WHERE request = wanted OFFSET 0
    ) AS found
"""
_ROWS = f"""
    SELECT id, substring(bits FROM place % {SHELF_ROWS} * width + 1 FOR width)
    FROM unnest($1::bigint[], $2::integer[]) AS wanted (id, place), LATERAL (
        SELECT bits, length(bits) / {SHELF_ROWS} AS width FROM search_shelf
        WHERE segment = id AND number = place / {SHELF_ROWS} OFFSET 0
    ) AS shelf
"""
_IN_SLOTS = """
    FROM unnest($1::bigint[], $2::integer[]) AS wanted (id, place),
        LATERAL (SELECT * FROM {0} WHERE segment = wanted.id AND {1} = wanted.place OFFSET 0) AS found
"""
_WANTED_SLOTS = _IN_SLOTS.format("search_slot", "number")
_USES = """
    SELECT wanted, segment FROM unnest($1::bigint[]) AS wanted,
        LATERAL (SELECT segment FROM search_use WHERE piece = wanted OFFSET 0) AS used
"""
_HOLDERS = """
    SELECT DISTINCT (SELECT first_request FROM search_segment WHERE id = $1) + unnest(requests)
    FROM search_use WHERE segment = $1 AND piece = ANY ($2)
"""


async def matches(session: Session, request_ids: Sequence[str], text: str) -> dict[str, Match]:
    return await find_matches(PostgresSource(session), request_ids, text)


class PostgresSource:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def compute(self, work: Callable[[], T]) -> T:
        return await self._session.compute(work)

    async def seqs_of(self, request_ids: Sequence[str]) -> dict[int, str]:
        query = "SELECT seq, id FROM request WHERE id = ANY ($1)"
        return {row["seq"]: row["id"] for row in await self._session.fetch(query, list(map(storable, request_ids)))}

    async def layouts(self, requests: Sequence[int]) -> dict[int, Layout]:
        rows = await self._session.fetch(_LAYOUTS, requests)
        return {request: Layout(pieces[first - 1 : last], pieces) for request, first, last, pieces in rows}

    async def documents(
        self, kind: Kind, ids: Sequence[int], clue: str | None, most_bytes: int
    ) -> list[tuple[int, str | None]]:
        pattern = None if clue is None else f"%{clue}%"
        rows = await self._session.fetch(_FILTERED.format(_DOCUMENT[kind]), ids, pattern, most_bytes)
        return [(id, stored) for id, stored in rows]

    async def segments(self) -> list[Segment]:
        query = "SELECT id, first_request, last_request, state FROM search_segment ORDER BY first_request"
        return [Segment(*row) for row in await self._session.fetch(query)]

    async def rows(self, wanted: Sequence[tuple[int, int]]) -> list[tuple[int, bytes]]:
        found = await self._session.fetch(_ROWS, *zip(*wanted, strict=True))
        return [(segment, bits) for segment, bits in found]

    async def reaches(self, slots: Sequence[SlotId], last: int) -> list[tuple[int, int, int]]:
        query = f"SELECT reach, segment, number {_WANTED_SLOTS} WHERE reach_back <= $3"
        rows = await self._session.fetch(query, *zip(*slots, strict=True), last)
        return [(reach, segment, number) for reach, segment, number in rows]

    async def slot_contents(self, slots: Sequence[SlotId]) -> tuple[list[int], list[int]]:
        wanted = list(zip(*slots, strict=True))
        pieces = await self._numbers(f"SELECT piece {_IN_SLOTS.format('search_piece', 'slot')}", *wanted)
        return pieces, await self._numbers(f"SELECT unnest(requests) {_WANTED_SLOTS}", *wanted)

    async def homeless_pieces(self) -> list[int]:
        return await self._numbers("SELECT piece FROM search_piece WHERE segment = 0")

    async def unsettled_requests(self) -> list[int]:
        return await self._numbers("SELECT request FROM search_unsettled")

    async def uses(self, pieces: Sequence[int]) -> list[tuple[int, int]]:
        return [(piece, segment) for piece, segment in await self._session.fetch(_USES, pieces)]

    async def holders(self, segment: int, pieces: Sequence[int]) -> list[int]:
        return await self._numbers(_HOLDERS, segment, pieces)

    async def _numbers(self, query: str, *values: Any) -> list[int]:
        ((found,),) = await self._session.fetch(f"SELECT ARRAY({query})", *values)
        return list(found)
