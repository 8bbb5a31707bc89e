"""What search reads from SQLite. Lists cross as one JSON value, since every row fetched contends for the GIL."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gateway.audit.search.matches import Match, find_matches
from gateway.audit.search.signature import SHELF_ROWS
from gateway.audit.search.source import Layout, Segment, SlotId
from gateway.audit.search.texts import Kind
from gateway.audit.sqlite.connection import Connection, fetch_numbers
from gateway.core.jsonio import dumps, loads

T = TypeVar("T")

_WANTED = "(SELECT value FROM json_each(:ids))"
_WITH_DETAIL = """
    {0}.error || coalesce(
        (SELECT ': ' || text FROM error_detail AS detail WHERE detail.request = seq AND detail.attempt = {1}), ''
    )
"""
_DOCUMENTS: dict[Kind, str] = {
    "piece": f"SELECT id, json FROM piece WHERE id IN {_WANTED}",
    "reply": f"SELECT request, json FROM reply WHERE request IN {_WANTED}",
    "rest": f"SELECT request, rest FROM body WHERE request IN {_WANTED}",
    "error": f"""
        SELECT seq, json_array({_WITH_DETAIL.format("request", 0)}, (
            SELECT json_group_array({_WITH_DETAIL.format("attempt", "number")}) FROM attempt WHERE request = seq
        ))
        FROM request WHERE seq IN {_WANTED}
            AND (error IS NOT NULL OR EXISTS (SELECT 1 FROM attempt WHERE request = seq AND error IS NOT NULL))
    """,
    "id": f"""
        SELECT seq, json_array(
            id, client_request_id, (SELECT json_group_array(upstream_request_id) FROM attempt WHERE request = seq)
        )
        FROM request WHERE seq IN {_WANTED}
    """,
}
_FILTERED = r"""
    WITH document (id, json) AS ({})
    SELECT json_group_array(json_array(id, iif(length(CAST(json AS BLOB)) <= :most_bytes, json || '', NULL)))
    FROM document WHERE json LIKE :clue OR length(json) != length(CAST(json AS BLOB)) OR json GLOB '*\u*'
"""
_LAYOUTS = f"""
    SELECT '[' || coalesce(group_concat('[' || request || ',' || messages || ',' || fields || ']'), '') || ']'
    FROM body WHERE request IN {_WANTED}
"""
_IN_SEGMENTS = """
    FROM json_each(:ids) AS wanted
    CROSS JOIN {0} ON segment = json_extract(wanted.value, '$[0]') AND {1} = json_extract(wanted.value, '$[1]')
"""
_WANTED_SLOTS = _IN_SEGMENTS.format("search_slot", "number")
_ROWS = f"""
    SELECT json_group_array(json_array(segment, hex(substr(
        bits, json_extract(wanted.value, '$[2]') * (length(bits) / {SHELF_ROWS}) + 1, length(bits) / {SHELF_ROWS}
    ))))
    {_IN_SEGMENTS.format("search_shelf", "number")}
"""
_HOLDERS = f"""
    SELECT DISTINCT first_request + holder.value
    FROM search_segment CROSS JOIN search_use ON segment = search_segment.id CROSS JOIN json_each(requests) AS holder
    WHERE search_segment.id = :segment AND piece IN {_WANTED}
"""


async def matches(connection: Connection, request_ids: Sequence[str], text: str) -> dict[str, Match]:
    return await find_matches(SqliteSource(connection), request_ids, text)


class SqliteSource:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def compute(self, work: Callable[[], T]) -> T:
        return await self._connection.compute(work)

    async def seqs_of(self, request_ids: Sequence[str]) -> dict[int, str]:
        query = f"SELECT json_group_array(json_array(seq, id)) FROM request WHERE id IN {_WANTED}"
        return dict(await self._json(query, request_ids))

    async def layouts(self, requests: Sequence[int]) -> dict[int, Layout]:
        ((stored,),) = await self._connection.fetch(_LAYOUTS, _listed(requests))
        return await self.compute(lambda: {request: _layout(*parts) for request, *parts in loads(stored)})

    async def documents(
        self, kind: Kind, ids: Sequence[int], clue: str | None, most_bytes: int
    ) -> list[tuple[int, str | None]]:
        pattern = None if clue is None else f"%{clue}%"
        found = await self._json(_FILTERED.format(_DOCUMENTS[kind]), ids, clue=pattern, most_bytes=most_bytes)
        return [(id, stored) for id, stored in found]

    async def segments(self) -> list[Segment]:
        query = "SELECT json_group_array(json_array(id, first_request, last_request, state)) FROM search_segment"
        return sorted((Segment(*row) for row in await self._json(query, [])), key=lambda each: each.first_request)

    async def rows(self, wanted: Sequence[tuple[int, int]]) -> list[tuple[int, bytes]]:
        found = await self._json(_ROWS, [(segment, *divmod(row, SHELF_ROWS)) for segment, row in wanted])
        return [(segment, bytes.fromhex(bits)) for segment, bits in found]

    async def reaches(self, slots: Sequence[SlotId], last: int) -> list[tuple[int, int, int]]:
        query = f"SELECT json_group_array(json_array(reach, segment, number)) {_WANTED_SLOTS} WHERE reach_back <= :last"
        return [(reach, segment, number) for reach, segment, number in await self._json(query, slots, last=last)]

    async def slot_contents(self, slots: Sequence[SlotId]) -> tuple[list[int], list[int]]:
        pieces = f"SELECT piece {_IN_SEGMENTS.format('search_piece', 'slot')}"
        requests = f"SELECT request.value {_WANTED_SLOTS} CROSS JOIN json_each(requests) AS request"
        return await self._numbers(pieces, slots), await self._numbers(requests, slots)

    async def homeless_pieces(self) -> list[int]:
        return await fetch_numbers(self._connection, "SELECT piece FROM search_piece WHERE segment = 0")

    async def unsettled_requests(self) -> list[int]:
        return await fetch_numbers(self._connection, "SELECT request FROM search_unsettled")

    async def uses(self, pieces: Sequence[int]) -> list[tuple[int, int]]:
        query = f"SELECT json_group_array(json_array(piece, segment)) FROM search_use WHERE piece IN {_WANTED}"
        return [(piece, segment) for piece, segment in await self._json(query, pieces)]

    async def holders(self, segment: int, pieces: Sequence[int]) -> list[int]:
        return await fetch_numbers(self._connection, _HOLDERS, _listed(pieces) | {"segment": segment})

    async def _numbers(self, query: str, ids: Sequence[Any]) -> list[int]:
        return await fetch_numbers(self._connection, query, _listed(ids))

    async def _json(self, query: str, ids: Sequence[Any], **values: Any) -> Any:
        ((found,),) = await self._connection.fetch(query, _listed(ids) | values)
        return loads(found)


def _listed(ids: Sequence[Any]) -> dict[str, Any]:
    return {"ids": dumps(ids).decode()}


def _layout(messages: list[int], fields: dict[str, int | list[int]]) -> Layout:
    pieces = messages.copy()
    for value in fields.values():
        if value != messages:
            pieces += value if isinstance(value, list) else [value]
    return Layout(messages, pieces)
