"""Finds the requests that pass a set of filters."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from gateway.audit.postgres.search import PostgresSource
from gateway.audit.postgres.session import Session, snapshot
from gateway.audit.postgres.values import moment, storable
from gateway.audit.record import LABEL_LENGTH
from gateway.audit.search.finding import find
from gateway.audit.store import ANY_FAILURE, FAILURES, Filters

# A row is given its upstream only when the request ends.
LAST_UPSTREAM = """coalesce(request.upstream, (
    SELECT attempt.upstream FROM attempt WHERE attempt.request = seq ORDER BY number DESC LIMIT 1
))"""
_NAMED = {
    "key": "key_name",
    "team": "team",
    "model": "model",
    "upstream": LAST_UPSTREAM,
    "user": "end_user",
    "conversation": "conversation_id",
}
_TESTS = {name: f"{column} = {{0}}" for name, column in _NAMED.items()} | {
    "outcome": f"(outcome = {{0}} OR {{0}} = '{ANY_FAILURE}' AND outcome IN {FAILURES})",
    "tried": "EXISTS (SELECT FROM attempt WHERE attempt.request = seq AND attempt.upstream = {0})",
    "guard": "seq IN (SELECT request FROM finding WHERE guard = {0})",
}
GROUPED_BY = _NAMED | {
    "model": "nullif(model, '')",
    "month": "to_char(started_at AT TIME ZONE 'UTC', 'YYYY-MM')",
    "day": "to_char(started_at AT TIME ZONE 'UTC', 'YYYY-MM-DD')",
    "hour": "to_char(started_at AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:00')",
}
_LARGEST = 2**63 - 1


class Parameters(list[Any]):
    def add(self, value: Any) -> str:
        """The placeholder for a value."""
        self.append(value)
        return f"${len(self)}"


async def matching(
    session: Session, filters: Filters, limit: int | None = None, before: int | None = None
) -> list[int]:
    """The `seq` of the newest requests that pass the filters, oldest first."""
    parameters = Parameters([_LARGEST if before is None else before])
    passing = _Passing(session, f"seq < $1 AND {_without_text(filters, parameters)}", parameters)
    if filters.text:
        return await _search(session, passing, filters.text, limit)
    return (await passing.between(0, _LARGEST, _LARGEST if limit is None else min(limit, _LARGEST)))[::-1]


async def condition(session: Session, filters: Filters, parameters: Parameters, scope: str | None = None) -> str:
    """SQL that holds for a `request` that passes the filters.

    `scope` is SQL that uses all of `parameters` so far. Only requests for which it holds will be tested, which spares
    searching the rest.
    """
    if not filters.text:
        return _without_text(filters, parameters)
    own = Parameters()
    where = _without_text(filters, own)
    if scope:  # listed first, so that no plan reads the table in the order of `seq`
        ((few,),) = await session.fetch(f"SELECT ARRAY(SELECT seq FROM request WHERE {scope})", *parameters)
        where += f" AND seq = ANY ({own.add(few)})"
    passing = _Passing(session, where, own)
    return f"seq = ANY ({parameters.add(await _search(session, passing, filters.text, None))}::bigint[])"


def _without_text(filters: Filters, parameters: Parameters) -> str:
    wanted = filters._replace(user=filters.user and filters.user[:LABEL_LENGTH])._asdict()
    conditions = [test.format(parameters.add(storable(wanted[name]))) for name, test in _TESTS.items() if wanted[name]]
    conditions += [f"{GROUPED_BY[name]} IS NULL" for name in filters.without]
    if filters.since:
        conditions.append(f"started_at >= {parameters.add(moment(filters.since))}")
    if filters.until:
        conditions.append(f"started_at < {parameters.add(moment(filters.until))}")
    return " AND ".join(conditions) or "true"


class _Passing:
    """The requests for which a condition holds, newest first."""

    def __init__(self, session: Session, where: str, parameters: Parameters) -> None:
        self._session = session
        self._where, self._parameters = where, parameters

    async def between(self, first: int, last: int, limit: int) -> list[int]:
        return await self._fetch("BETWEEN {} AND {} ORDER BY seq DESC LIMIT {}", first, last, limit)

    async def among(self, requests: Sequence[int]) -> list[int]:
        return await self._fetch("= ANY ({}) ORDER BY seq DESC", requests)

    async def _fetch(self, ending: str, *values: Any) -> list[int]:
        parameters = Parameters(self._parameters)
        query = f"SELECT seq FROM request WHERE {self._where} AND seq {ending.format(*map(parameters.add, values))}"
        ((found,),) = await self._session.fetch(f"SELECT ARRAY({query})", *parameters)
        return list(found)


async def _search(session: Session, passing: _Passing, text: str, limit: int | None) -> list[int]:
    async with nullcontext() if session.in_transaction else snapshot(session):
        return await find(PostgresSource(session), passing, text, limit)
