"""Finds the requests that pass a set of filters."""

from typing import Any

from gateway.audit.record import LABEL_LENGTH
from gateway.audit.sqlite.connection import Connection, fetch_numbers
from gateway.audit.sqlite.search import text_condition
from gateway.audit.store import ANY_FAILURE, FAILURES, Filters

GROUPED_BY = {
    "key": "key_name",
    "team": "team",
    "model": "model",
    "upstream": "upstream",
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
    "upstream": "upstream = :upstream",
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
_FEW_REQUESTS = 100_000


async def matching(
    connection: Connection, filters: Filters, limit: int | None = None, before: int | None = None
) -> list[int]:
    """The `seq` of the newest requests that pass the filters, oldest first."""
    first, last = 0, _LARGEST if before is None else before - 1
    scope = None
    if filters.since or filters.until:
        # The index narrows the range. The table is then read in its own order, which needs neither seeks nor a sort.
        period, values = await condition(connection, Filters(since=filters.since, until=filters.until))
        ((low, high),) = await connection.fetch(f"SELECT min(seq), max(seq) FROM request WHERE {period}", values)
        if low is None:
            return []
        first, last = low, min(last, high)
        if last - first < _FEW_REQUESTS:
            scope = f"BETWEEN {first} AND {last}"
    where, values = await condition(connection, filters, scope)
    return await fetch_numbers(
        connection,
        f"SELECT seq FROM request NOT INDEXED WHERE seq BETWEEN :first AND :last AND {where}"
        " ORDER BY seq DESC LIMIT :limit",
        {**values, "first": first, "last": last, "limit": _LARGEST if limit is None else min(limit, _LARGEST)},
    )


async def condition(connection: Connection, filters: Filters, scope: str | None = None) -> tuple[str, dict[str, Any]]:
    """SQL that holds for a `request` that passes the filters, and its values. For `scope`, see `text_condition`."""
    values = {name: getattr(filters, name) for name in _TESTS if getattr(filters, name)}
    if filters.user:
        values["user"] = filters.user[:LABEL_LENGTH]
    conditions = [_TESTS[name] for name in values] + [f"{GROUPED_BY[name]} IS NULL" for name in filters.without]
    if filters.text:
        has_text, more = await text_condition(connection, filters.text, scope)
        conditions.append(has_text)
        values.update(more)
    return " AND ".join(conditions) or "1", values
