"""What the commands and the dashboard ask of a SQLite log.

SQLite has one writer at a time, so here `seq` order is commit order. Cursors and `follow` rely on that.
"""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gateway.audit.export import exported
from gateway.audit.readers import parsed_detail, seq_of
from gateway.audit.search.matches import Match
from gateway.audit.sqlite.connection import (
    BlockingConnection,
    Connection,
    fetch_numbers,
    fetch_objects,
    open_for_command,
    snapshot,
)
from gateway.audit.sqlite.ends import SqliteEnds
from gateway.audit.sqlite.filters import GROUPED_BY, condition, matching
from gateway.audit.sqlite.key_activity import key_activity
from gateway.audit.sqlite.overview import overview
from gateway.audit.sqlite.routed import routed
from gateway.audit.sqlite.rows import TOTALS, summaries
from gateway.audit.sqlite.search import matches
from gateway.audit.sqlite.spend import spend_of
from gateway.audit.sqlite.turns import conversations, recent_users, turn_number, turns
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
from gateway.core.account import Account
from gateway.core.jsonio import Json

_BATCH_ROWS = 200
_POLL_SECONDS = 0.2


class SqliteReader:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def page(self, filters: Filters, limit: int, before: str | None = None) -> Page:
        async with snapshot(self._connection):
            found = await matching(self._connection, filters, limit + 1, None if before is None else seq_of(before))
            listed = found[::-1][:limit]
            return Page(await summaries(self._connection, listed), str(listed[-1]) if len(found) > limit else None)

    async def tail(self, filters: Filters, limit: int | None) -> Tail:
        found = await matching(self._connection, filters, None if limit is None else limit + 1)
        has_older = limit is not None and len(found) > limit
        return Tail(self._batches(found[1:] if has_older else found), has_older)

    async def follow(self, filters: Filters, limit: int | None) -> AsyncIterator[list[Summary]]:
        connection = self._connection
        async with snapshot(connection):
            running = await matching(connection, Filters(outcome="running"))
            watched = sorted({*await matching(connection, filters, limit), *running})
            ((newest,),) = await connection.fetch("SELECT coalesce(max(seq), 0) FROM request")
        while True:
            async with snapshot(connection):
                new = await fetch_numbers(connection, "SELECT seq FROM request WHERE seq > ?", (newest,))
                newest = max(new, default=newest)
                watched, ended = await self._running_and_ended(watched + new, filters)
            async for batch in self._batches(ended):
                yield batch
            await connection.sleep(_POLL_SECONDS)

    def export(self, filters: Filters, after: str | None, has_bodies: bool, follows: bool) -> AsyncIterator[list[Json]]:
        return exported(SqliteEnds(self._connection), filters, after, has_bodies, follows)

    async def detail(self, request_id: str) -> Detail | None:
        async def rows(query: str) -> list[Json]:
            return await fetch_objects(self._connection, query, (request_id,))

        async with snapshot(self._connection):
            found = await rows("SELECT * FROM requests WHERE id = ?")
            if not found:
                return None
            messages = await rows(
                "SELECT position, role, text, json FROM messages WHERE request_id = ? ORDER BY position"
            )
            attempts = await rows("SELECT * FROM attempts WHERE request_id = ? ORDER BY number")
            findings = await rows("SELECT * FROM findings WHERE request_id = ?")
        return await self._connection.compute(lambda: parsed_detail(found[0], messages, attempts, findings))

    async def matches(self, request_ids: Sequence[str], text: str) -> dict[str, Match]:
        return await matches(self._connection, request_ids, text)

    async def content(self, request_id: str, column: ContentColumn) -> bytes | None:
        query = f"SELECT CAST({column} AS BLOB) FROM requests WHERE id = ?"
        found = await self._connection.fetch(query, (request_id,))
        return (found[0][0] or b"") if found else None

    async def conversations(self, filters: Filters, limit: int, before: str | None = None) -> Page:
        return await conversations(self._connection, filters, limit, None if before is None else seq_of(before))

    async def turns(self, conversation_id: str, first: int, limit: int) -> Turns | None:
        return await turns(self._connection, conversation_id, first, limit)

    async def turn_number(self, request_id: str) -> int | None:
        return await turn_number(self._connection, request_id)

    async def recent_users(self, limit: int) -> list[str]:
        return await recent_users(self._connection, limit)

    async def totals(self, filters: Filters, *by: str) -> list[Json]:
        columns = ", ".join(f'{GROUPED_BY[name]} AS "{name}"' for name in by)
        groups = [str(number) for number in range(1, len(by) + 1)]
        order = groups if by[-1] in PERIODS else [*groups[:-1], "sum(cost) DESC, requests DESC", groups[-1]]
        grouping = f"GROUP BY {', '.join(groups)} ORDER BY {', '.join(order)}"
        async with snapshot(self._connection):
            where, values = await condition(self._connection, filters)
            query = f"SELECT {columns}, {TOTALS} FROM request WHERE {where} {grouping}"
            return await fetch_objects(self._connection, query, values)

    async def overview(self, seconds: int, step: int, exact: bool = False) -> Overview:
        return await overview(self._connection, seconds, step, exact)

    async def routed(self, apart: Sequence[str] = ()) -> list[Routed]:
        return await routed(self._connection, apart)

    async def spend_of(self, account: Account, since_day: str) -> list[tuple[str, float]]:
        return await spend_of(self._connection, account, since_day)

    async def key_activity(self) -> dict[str, KeyActivity]:
        return await key_activity(self._connection)

    async def _running_and_ended(self, seqs: list[int], filters: Filters) -> tuple[list[int], list[int]]:
        """Of these requests, those that still run, and those that have ended and pass the filters."""
        scope = f"IN ({', '.join(map(str, seqs))})"
        where, values = await condition(self._connection, filters, scope)
        rows = await self._connection.fetch(
            "SELECT seq, outcome = 'running' FROM request NOT INDEXED"
            f" WHERE seq {scope} AND (outcome = 'running' OR {where}) ORDER BY seq",
            values,
        )
        return [seq for seq, is_running in rows if is_running], [seq for seq, is_running in rows if not is_running]

    async def _batches(self, seqs: list[int]) -> AsyncIterator[list[Summary]]:
        for start in range(0, len(seqs), _BATCH_ROWS):
            yield await summaries(self._connection, seqs[start : start + _BATCH_ROWS])


@contextmanager
def open_blocking_reader(database: Path) -> Iterator[SqliteReader]:
    with open_for_command(database) as connection:
        yield SqliteReader(BlockingConnection(connection))
