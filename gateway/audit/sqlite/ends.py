"""The order of ends in SQLite, for gateway/audit/export.py. A mark is an id in the table `ending`.

A file of version 1 has no such table. There the mark is the request's `seq`, and is open while it runs. The migration
gives the same marks to what has ended, and higher ones to the rest, so a cursor outlasts it.
"""

from contextlib import AbstractAsyncContextManager

from gateway.audit.export import End, Look, Place, witness_of
from gateway.audit.sqlite import rows
from gateway.audit.sqlite.connection import Connection, fetch_numbers, fetch_objects, snapshot
from gateway.audit.sqlite.filters import condition
from gateway.audit.store import COLUMNS, Filters
from gateway.core.jsonio import Json

_ENDINGS = "SELECT id AS mark, request AS seq FROM ending"
_UNCORRECTED = f"""{_ENDINGS} WHERE NOT EXISTS (
    SELECT 1 FROM ending AS later WHERE later.is_correction AND later.request = ending.request AND later.id > ending.id
)"""
_ENDINGS_OF_VERSION_1 = "SELECT seq AS mark, seq FROM request WHERE outcome != 'running'"
_AFTER = """
    SELECT mark, seq, id FROM ({endings}) CROSS JOIN request USING (seq) WHERE {which} ORDER BY mark LIMIT :limit
"""
_REQUESTS = f"SELECT seq, {', '.join(f'request.{name}' for name in COLUMNS)} FROM {rows.WANTED}"
_OWN_ERRORS = f"SELECT request.id, number, attempt.error FROM {rows.WANTED} CROSS JOIN attempt ON attempt.request = seq"


class SqliteEnds:
    store = "SQLite"

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def snapshot(self) -> AbstractAsyncContextManager[None]:
        return snapshot(self._connection)

    async def start(self) -> Place:
        return Place(self.store)

    async def knows(self, place: Place) -> bool:
        mark, seq, witness = place.frontier
        is_migrated = await self._is_migrated()
        endings = _ENDINGS if is_migrated else _ENDINGS_OF_VERSION_1
        query = f"SELECT seq, id FROM ({endings}) CROSS JOIN request USING (seq) WHERE mark = ?"
        for found, request_id in await self._connection.fetch(query, (mark,)):
            return (found, witness_of(request_id)) == (seq, witness)
        highest = "SELECT coalesce(max(id), 0) FROM ending" if is_migrated else "seq"
        was_pruned = f"SELECT seq >= ?2 AND ({highest}) >= ?1 AND ?2 NOT IN (SELECT seq FROM request) FROM pruned"
        return bool((await self._connection.fetch(was_pruned, (mark, seq)))[0][0])

    async def after(self, place: Place, limit: int) -> Look:
        is_migrated = await self._is_migrated()
        pending = [mark for mark, seq in place.pending if not seq]
        (listed,) = rows.listed(pending)
        values = {"pending": listed, "frontier": place.frontier.mark, "limit": limit}
        is_pending = "IN (SELECT value FROM json_each(:pending))"
        ends = []
        for which in (f"mark {is_pending}", "mark > :frontier"):
            query = _AFTER.format(endings=_UNCORRECTED if is_migrated else _ENDINGS_OF_VERSION_1, which=which)
            ends += [End(mark, seq, witness_of(id)) for mark, seq, id in await self._connection.fetch(query, values)]
        del ends[limit:]
        if is_migrated or not ends:
            return Look(ends, [])
        passed = f"seq {is_pending} OR seq BETWEEN :frontier AND {ends[-1].mark}"
        running = f"SELECT seq FROM request WHERE outcome = 'running' AND ({passed})"
        return Look(ends, await fetch_numbers(self._connection, running, values))

    async def passing(self, seqs: list[int], filters: Filters) -> set[int]:
        scope = f"IN ({', '.join(map(str, seqs))})"
        where, values = await condition(self._connection, filters, scope)
        query = f"SELECT seq FROM request NOT INDEXED WHERE seq {scope} AND {where}"
        return set(await fetch_numbers(self._connection, query, values))

    async def without_content(self, seqs: list[int]) -> tuple[list[Json], list[Json], list[Json]]:
        connection = self._connection
        errors = {(id, number): error for id, number, error in await connection.fetch(_OWN_ERRORS, rows.listed(seqs))}
        attempts = await rows.attempts(connection, seqs)
        for attempt in attempts:
            attempt["error"] = errors[attempt["request_id"], attempt["number"]]
        requests = await fetch_objects(connection, _REQUESTS, rows.listed(seqs))
        return requests, attempts, await rows.findings(connection, seqs)

    async def with_content(self, request_id: str) -> tuple[Json, list[Json]]:
        (request,) = await fetch_objects(self._connection, "SELECT * FROM requests WHERE id = ?", (request_id,))
        query = "SELECT * FROM attempts WHERE request_id = ? ORDER BY number"
        return request, await fetch_objects(self._connection, query, (request_id,))

    async def sleep(self, seconds: float) -> None:
        await self._connection.sleep(seconds)

    async def _is_migrated(self) -> bool:
        """Asked each time, since a gateway may migrate the file while it is being followed."""
        return bool(await self._connection.fetch("SELECT 1 FROM main.sqlite_master WHERE name = 'ending'"))
