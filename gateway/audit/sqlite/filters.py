"""Finds the requests that pass a set of filters."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from gateway.audit.record import LABEL_LENGTH
from gateway.audit.search.finding import find
from gateway.audit.sqlite.connection import Connection, fetch_numbers, snapshot
from gateway.audit.sqlite.search import SqliteSource
from gateway.audit.store import ANY_FAILURE, FAILURES, Filters
from gateway.core.jsonio import dumps

# A row is given its upstream only when the request ends.
LAST_UPSTREAM = """coalesce(request.upstream, (
    SELECT attempt.upstream FROM attempt WHERE attempt.request = seq ORDER BY number DESC LIMIT 1
))"""
GROUPED_BY = {
    "key": "key_name",
    "team": "team",
    "model": "nullif(model, '')",
    "upstream": LAST_UPSTREAM,
    "user": "end_user",
    "conversation": "conversation_id",
    "month": "substr(started_at, 1, 7)",
    "day": "substr(started_at, 1, 10)",
    "hour": "substr(started_at, 1, 13) || ':00'",
}
_TESTS = {
    "key": "key_name = :key",
    "team": "team = :team",
    "model": "model = :model",
    "upstream": f"{LAST_UPSTREAM} = :upstream",
    "outcome": f"(outcome = :outcome OR :outcome = '{ANY_FAILURE}' AND outcome IN {FAILURES})",
    "user": "end_user = :user",
    "since": "started_at >= :since",
    "until": "started_at < :until",
    "conversation": """seq IN (
        SELECT seq FROM request WHERE conversation_id = :conversation AND conversation_id != id
        UNION ALL SELECT seq FROM request WHERE conversation_id = id AND id = :conversation
    )""",
    "tried": "EXISTS (SELECT 1 FROM attempt WHERE attempt.request = seq AND attempt.upstream = :tried)",
    "guard": "seq IN (SELECT request FROM finding WHERE guard = :guard)",
}
_LARGEST = 2**63 - 1


async def matching(
    connection: Connection, filters: Filters, limit: int | None = None, before: int | None = None
) -> list[int]:
    """The `seq` of the newest requests that pass the filters, oldest first."""
    return await _matching(connection, filters, limit, _LARGEST if before is None else before - 1)


async def condition(connection: Connection, filters: Filters, scope: str | None = None) -> tuple[str, dict[str, Any]]:
    """SQL that holds for a `request` that passes the filters, and its values.

    `scope`, such as "BETWEEN 1 AND 9", says that only these requests will be tested, which spares searching the rest.
    """
    if not filters.text:
        return _without_text(filters)
    found = await _matching(connection, filters, None, _LARGEST, scope)
    return "seq IN (SELECT value FROM json_each(:found))", {"found": dumps(found).decode()}


async def _matching(
    connection: Connection, filters: Filters, limit: int | None, last: int, scope: str | None = None
) -> list[int]:
    first = 0
    if not scope and (filters.since or filters.until):
        # The index narrows the range. The table is then read in its own order, which needs neither seeks nor a sort.
        period, values = _without_text(Filters(since=filters.since, until=filters.until))
        ((low, high),) = await connection.fetch(f"SELECT min(seq), max(seq) FROM request WHERE {period}", values)
        if low is None:
            return []
        first, last = low, min(last, high)
    where, values = _without_text(filters)
    passing = _Passing(connection, f"seq {scope} AND {where}" if scope else where, values, first, last)
    if not filters.text:
        return (await passing.between(first, last, _LARGEST if limit is None else min(limit, _LARGEST)))[::-1]
    async with nullcontext() if connection.in_transaction else snapshot(connection):
        return await find(SqliteSource(connection), passing, filters.text, limit)


def _without_text(filters: Filters) -> tuple[str, dict[str, Any]]:
    values = {name: getattr(filters, name) for name in _TESTS if getattr(filters, name)}
    if filters.user:
        values["user"] = filters.user[:LABEL_LENGTH]
    conditions = [_TESTS[name] for name in values] + [f"{GROUPED_BY[name]} IS NULL" for name in filters.without]
    return " AND ".join(conditions) or "1", values


class _Passing:
    """The requests from `first` to `last` for which a condition holds, newest first."""

    def __init__(self, connection: Connection, where: str, values: dict[str, Any], first: int, last: int) -> None:
        self._connection = connection
        self._where, self._values = where, values
        self._first, self._last = first, last

    async def between(self, first: int, last: int, limit: int) -> list[int]:
        bounds = {"first": max(first, self._first), "last": min(last, self._last), "limit": limit}
        return await self._fetch("BETWEEN :first AND :last", bounds)

    async def among(self, requests: Sequence[int]) -> list[int]:
        wanted = [request for request in requests if self._first <= request <= self._last]
        return await self._fetch("IN (SELECT value FROM json_each(:ids))", {"ids": dumps(wanted).decode(), "limit": -1})

    async def _fetch(self, test: str, values: dict[str, Any]) -> list[int]:
        query = f"SELECT seq FROM request NOT INDEXED WHERE {self._where} AND seq {test} ORDER BY seq DESC LIMIT :limit"
        return (await fetch_numbers(self._connection, query, self._values | values))[::-1]
