"""The order of ends in PostgreSQL, for gateway/audit/export.py.

A mark is the transaction that ended or last corrected a request, and is open until that has committed. Rows that
came from elsewhere have the mark 0: those of `copy-log` name no transaction, and those of a dump can name one that is
yet to come here.
"""

from contextlib import AbstractAsyncContextManager

from gateway.audit.export import End, Look, Place, witness_of
from gateway.audit.postgres import rows
from gateway.audit.postgres.filters import Parameters, condition
from gateway.audit.postgres.session import Session, snapshot
from gateway.audit.postgres.values import objects
from gateway.audit.store import COLUMNS, Filters
from gateway.core.jsonio import Json

_NEXT_TRANSACTION = "pg_snapshot_xmax(pg_current_snapshot())"
# Replicas and `pg_upgrade` keep both this and the marks' meaning. A restored dump keeps neither.
_IDENTITY = "SELECT extract(epoch FROM applied_at) || ' ' || xmin::text FROM gateway_migration WHERE number = 1"
_LAST_RESTORED = f"""
    SELECT coalesce(max(seq + 0), 0) FROM request
    WHERE ended_in >= {_NEXT_TRANSACTION} OR corrected_in >= {_NEXT_TRANSACTION}
"""
_OPEN_MARKS = "SELECT pg_snapshot_xip(pg_current_snapshot())::text::bigint"
# In these, $1 and $2 are a mark and the last `seq` passed in it, $3 is the last restored `seq`, and $4 the limit.
_HAS_ENDED_HERE = "(seq > $3 OR xmin = coalesce(corrected_in, ended_in)::xid)"
_FROM_ELSEWHERE = f"""
    SELECT 0, seq, id FROM request
    WHERE $1::bigint = 0 AND seq > $2 AND outcome <> 'running' AND (ended_in IS NULL OR NOT {_HAS_ENDED_HERE})
    ORDER BY seq LIMIT $4
"""
_MARKED = " UNION ALL ".join(
    f"""(
        SELECT {mark}::text::bigint, seq, id FROM request
        WHERE {mark} {{0}} $1::bigint::text::xid8 AND ({mark} > $1::bigint::text::xid8 OR seq > $2)
            AND {is_latest} AND {_HAS_ENDED_HERE}
        ORDER BY request.{mark}, seq LIMIT $4
    )"""
    for mark, is_latest in (("ended_in", "corrected_in IS NULL"), ("corrected_in", "true"))
)
_REQUESTS = f"SELECT seq, {', '.join(COLUMNS)} FROM request WHERE seq = ANY ($1)"
_OWN_ERRORS = "SELECT id, number, attempt.error FROM request JOIN attempt ON attempt.request = seq WHERE seq = ANY ($1)"


class PostgresEnds:
    store = "PostgreSQL"

    def __init__(self, session: Session) -> None:
        self._session = session

    def snapshot(self) -> AbstractAsyncContextManager[None]:
        return snapshot(self._session)

    async def start(self) -> Place:
        ((last_restored,),) = await self._session.fetch(_LAST_RESTORED)
        return Place(self.store, (await self._identity(), last_restored))

    async def knows(self, place: Place) -> bool:
        mark, seq, witness = place.frontier
        ((next_mark,),) = await self._session.fetch(f"SELECT {_NEXT_TRANSACTION}::text::bigint")
        found = await self._session.fetch("SELECT id FROM request WHERE seq = $1", seq)
        is_same_request = all(witness_of(id) == witness for (id,) in found)  # unless it has been pruned
        return place.origin[0] == await self._identity() and mark < next_mark and is_same_request

    async def after(self, place: Place, limit: int) -> Look:
        open_marks = [mark for (mark,) in await self._session.fetch(_OPEN_MARKS)]
        frontier, last_restored = place.frontier[:2], place.origin[1]
        searches = [(_MARKED.format("="), start) for start in place.pending if start[0] not in open_marks]
        if place.frontier.mark == 0:
            searches.append((_FROM_ELSEWHERE, frontier))
        ends = []
        for query, start in [*searches, (_MARKED.format(">="), frontier)]:
            found = await self._session.fetch(query, *start, last_restored, limit)
            ends += [End(mark, seq, witness_of(id)) for mark, seq, id in found]
        return Look(sorted(ends)[:limit], open_marks)

    async def passing(self, seqs: list[int], filters: Filters) -> set[int]:
        parameters = Parameters([seqs])
        where = await condition(self._session, filters, parameters, scope="seq = ANY ($1)")
        few = "WITH request AS MATERIALIZED (SELECT * FROM request WHERE seq = ANY ($1))"
        found = await self._session.fetch(f"{few} SELECT seq FROM request WHERE {where}", *parameters)
        return {seq for (seq,) in found}

    async def without_content(self, seqs: list[int]) -> tuple[list[Json], list[Json], list[Json]]:
        session = self._session
        errors = {(id, number): error for id, number, error in await session.fetch(_OWN_ERRORS, seqs)}
        attempts = await rows.attempts(session, seqs)
        for attempt in attempts:
            attempt["error"] = errors[attempt["request_id"], attempt["number"]]
        return objects(await session.fetch(_REQUESTS, seqs)), attempts, await rows.findings(session, seqs)

    async def with_content(self, request_id: str) -> tuple[Json, list[Json]]:
        (request,) = objects(await self._session.fetch("SELECT * FROM requests WHERE id = $1", request_id))
        query = "SELECT * FROM attempts WHERE request_id = $1 ORDER BY number"
        return request, objects(await self._session.fetch(query, request_id))

    async def sleep(self, seconds: float) -> None:
        await self._session.sleep(seconds)

    async def _identity(self) -> int:
        ((identity,),) = await self._session.fetch(_IDENTITY)
        return witness_of(identity)
