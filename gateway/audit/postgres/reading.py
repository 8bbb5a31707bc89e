"""What the commands and the dashboard ask of a PostgreSQL log."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

from gateway.audit.export import exported
from gateway.audit.postgres.ends import PostgresEnds
from gateway.audit.postgres.filters import GROUPED_BY, Parameters, condition, matching
from gateway.audit.postgres.following import ended_requests
from gateway.audit.postgres.key_activity import key_activity
from gateway.audit.postgres.overview import overview
from gateway.audit.postgres.routed import routed
from gateway.audit.postgres.rows import TOTALS, summaries
from gateway.audit.postgres.search import matches
from gateway.audit.postgres.session import Session, open_blocking_session, open_session, snapshot
from gateway.audit.postgres.turns import conversations, recent_users, turn_number, turns
from gateway.audit.postgres.values import first_day, objects, storable
from gateway.audit.readers import parsed_detail, seq_of
from gateway.audit.search.matches import Match
from gateway.audit.store import (
    PERIODS,
    ContentColumn,
    Detail,
    Filters,
    KeyActivity,
    Overview,
    Page,
    Routed,
    Summary,
    Tail,
    Turns,
)
from gateway.config.postgres_url import PostgresUrl
from gateway.core.account import Account
from gateway.core.jsonio import Json

_BATCH_ROWS = 200
_SPEND_OF = """
    SELECT day::text, cost FROM spend WHERE owner = $1 AND name = $2 AND user_digest = $3 AND day >= $4 ORDER BY day
"""


class PostgresReader:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def page(self, filters: Filters, limit: int, before: str | None = None) -> Page:
        before_seq = None if before is None else seq_of(before)
        async with snapshot(self._session):
            found = await matching(self._session, filters, limit + 1, before_seq)
            listed = found[::-1][:limit]
            return Page(await summaries(self._session, listed), str(listed[-1]) if len(found) > limit else None)

    async def tail(self, filters: Filters, limit: int | None) -> Tail:
        found = await matching(self._session, filters, None if limit is None else limit + 1)
        has_older = limit is not None and len(found) > limit
        return Tail(self._batches(found[1:] if has_older else found), has_older)

    async def follow(self, filters: Filters, limit: int | None) -> AsyncIterator[list[Summary]]:
        async for ended in ended_requests(self._session, filters, limit):
            async for batch in self._batches(ended):
                yield batch

    def export(self, filters: Filters, after: str | None, has_bodies: bool, follows: bool) -> AsyncIterator[list[Json]]:
        return exported(PostgresEnds(self._session), filters, after, has_bodies, follows)

    async def detail(self, request_id: str) -> Detail | None:
        async def rows(query: str) -> list[Json]:
            return objects(await self._session.fetch(query, storable(request_id)))

        async with snapshot(self._session):
            found = await rows("SELECT * FROM requests WHERE id = $1")
            if not found:
                return None
            messages = await rows(
                "SELECT position, role, text, json FROM messages WHERE request_id = $1 ORDER BY position"
            )
            attempts = await rows("SELECT * FROM attempts WHERE request_id = $1 ORDER BY number")
            findings = await rows("SELECT * FROM findings WHERE request_id = $1")
        return await self._session.compute(lambda: parsed_detail(found[0], messages, attempts, findings))

    async def matches(self, request_ids: Sequence[str], text: str) -> dict[str, Match]:
        return await matches(self._session, request_ids, text)

    async def content(self, request_id: str, column: ContentColumn) -> bytes | None:
        query = f"SELECT convert_to({column}::text, 'UTF8') FROM requests WHERE id = $1"
        found = await self._session.fetch(query, storable(request_id))
        return (found[0][0] or b"") if found else None

    async def conversations(self, filters: Filters, limit: int, before: str | None = None) -> Page:
        return await conversations(self._session, filters, limit, None if before is None else seq_of(before))

    async def turns(self, conversation_id: str, first: int, limit: int) -> Turns | None:
        return await turns(self._session, conversation_id, first, limit)

    async def turn_number(self, request_id: str) -> int | None:
        return await turn_number(self._session, request_id)

    async def recent_users(self, limit: int) -> list[str]:
        return await recent_users(self._session, limit)

    async def totals(self, filters: Filters, *by: str) -> list[Json]:
        columns = ", ".join(f'{GROUPED_BY[name]} COLLATE "C" AS "{name}"' for name in by)
        groups = [str(number) for number in range(1, len(by) + 1)]
        order = [f"{number} NULLS FIRST" for number in groups]
        if by[-1] not in PERIODS:
            order.insert(-1, "sum(cost) DESC NULLS LAST, requests DESC")
        grouping = f"GROUP BY {', '.join(groups)} ORDER BY {', '.join(order)}"
        async with snapshot(self._session):
            parameters = Parameters()
            where = await condition(self._session, filters, parameters)
            query = f"SELECT {columns}, {TOTALS} FROM request WHERE {where} {grouping}"
            return objects(await self._session.fetch(query, *parameters))

    async def overview(self, seconds: int, step: int, exact: bool = False) -> Overview:
        return await overview(self._session, seconds, step)

    async def routed(self, apart: Sequence[str] = ()) -> list[Routed]:
        return await routed(self._session, apart)

    async def spend_of(self, account: Account, since_day: str) -> list[tuple[str, float]]:
        rows = await self._session.fetch(_SPEND_OF, *map(storable, account), first_day(since_day))
        return [(day, cost) for day, cost in rows]

    async def key_activity(self) -> dict[str, KeyActivity]:
        return await key_activity(self._session)

    async def _batches(self, seqs: list[int]) -> AsyncIterator[list[Summary]]:
        for start in range(0, len(seqs), _BATCH_ROWS):
            yield await summaries(self._session, seqs[start : start + _BATCH_ROWS])


@asynccontextmanager
async def open_reader(url: PostgresUrl) -> AsyncIterator[PostgresReader]:
    async with open_session(url) as session:
        yield PostgresReader(session)


@contextmanager
def open_blocking_reader(url: PostgresUrl) -> Iterator[PostgresReader]:
    with open_blocking_session(url) as session:
        yield PostgresReader(session)
