"""Finds requests as they end, although rows commit out of order.

A row names the transaction that ended it. Each look takes those that its snapshot sees and the one before did not.
"""

from collections.abc import AsyncIterator

from gateway.audit.postgres.filters import Parameters, condition, matching
from gateway.audit.postgres.session import Session, snapshot
from gateway.audit.store import Filters

_POLL_SECONDS = 0.2
_SNAPSHOT = "SELECT pg_current_snapshot()::text"
# Rows that were restored from another server's dump can name transactions that are yet to come here.
_LAST_RESTORED = (
    "SELECT coalesce(max(seq + 0), 0) FROM request WHERE ended_in >= pg_snapshot_xmax(pg_current_snapshot())"
)
_ENDED_SINCE = """
    (ended_in >= pg_snapshot_xmax($1::text::pg_snapshot)
        OR ended_in = ANY (ARRAY(SELECT pg_snapshot_xip($1::text::pg_snapshot))))
    AND seq > $2
"""


async def ended_requests(session: Session, filters: Filters, limit: int | None) -> AsyncIterator[list[int]]:
    """Lists of `seq`, without end: first of the newest `limit` requests, those that have ended."""
    async with snapshot(session):
        ((seen,),) = await session.fetch(_SNAPSHOT)
        ((last_restored,),) = await session.fetch(_LAST_RESTORED)
        running = set(await matching(session, Filters(outcome="running")))
        ended = [seq for seq in await matching(session, filters, limit) if seq not in running]
    while True:
        yield ended
        await session.sleep(_POLL_SECONDS)
        async with snapshot(session):
            parameters = Parameters([seen, last_restored])
            where = await condition(session, filters, parameters, scope=_ENDED_SINCE)
            # Materialized, so that no plan reads the table in the order of `seq`, or searches text in all of it.
            query = f"WITH request AS MATERIALIZED (SELECT * FROM request WHERE {_ENDED_SINCE})"
            rows = await session.fetch(f"{query} SELECT seq FROM request WHERE {where} ORDER BY seq", *parameters)
            ((seen,),) = await session.fetch(_SNAPSHOT)
        ended = [seq for (seq,) in rows]
