"""What the commands and the dashboard ask of the log.

Each function takes a connection from `open_for_reading`, blocks, and has let go of its snapshot when it returns, so
that a slow consumer never keeps the gateway from checkpointing.
"""

import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from gateway.audit.record import LABEL_LENGTH, timestamp
from gateway.audit.search import text_condition
from gateway.core.errors import UserError
from gateway.core.jsonio import Json, dumps, loads_or_none

OUTCOMES = ("running", "ok", "rejected", "failed", "truncated", "cancelled", "interrupted")
GROUPS = {
    "key": "key_name",
    "model": "model",
    "upstream": "upstream",
    "user": "end_user",
    "day": "substr(started_at, 1, 10)",
    "hour": "substr(started_at, 1, 13) || ':00'",
}
# The `requests` view without its three columns of content.
COLUMNS = (
    "id", "started_at", "node", "key_name", "end_user", "client_ip", "user_agent", "client_request_id", "endpoint",
    "model", "stream", "status", "outcome", "error", "upstream", "upstream_model", "finish_reason", "prompt_tokens",
    "completion_tokens", "cached_tokens", "usage_estimated", "cost", "queue_ms", "first_token_ms", "duration_ms",
)  # fmt: skip
_TOTALS = {
    "requests": "count(*)",
    "ok": "count(*) FILTER (WHERE outcome = 'ok')",
    "rejected": "count(*) FILTER (WHERE outcome = 'rejected')",
    "failed": "count(*) FILTER (WHERE outcome IN ('failed', 'truncated', 'interrupted'))",
    "prompt_tokens": "coalesce(sum(prompt_tokens), 0)",
    "completion_tokens": "coalesce(sum(completion_tokens), 0)",
    "cached_tokens": "coalesce(sum(cached_tokens), 0)",
    "cost": "round(sum(cost), 12)",
    "without_cost": "count(*) - count(cost)",
}
TOTALS = tuple(_TOTALS)
_LARGEST = 2**63 - 1
_FEW_REQUESTS = 100_000
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


@dataclass(frozen=True, slots=True)
class Filters:
    """Names match exactly. `since` (included) and `until` (not included) are times from `parse_time`."""

    key: str | None = None
    model: str | None = None
    upstream: str | None = None
    outcome: str | None = None
    user: str | None = None
    since: str | None = None
    until: str | None = None
    text: str | None = None


class Page(NamedTuple):
    rows: list[Json]  # newest first: COLUMNS, `preview` (how the last message starts) and `seq` (the row's cursor)
    cursor: int | None  # pass as `before` for the next, older page; None on the last


class Detail(NamedTuple):
    request: Json  # a row of the `requests` view, whole
    messages: list[Json]  # `position`, `role`, `text`, and `json`, which is parsed
    reply: Json | None  # `response_json`, parsed
    attempts: list[Json]  # rows of the `attempts` view


def parse_time(text: str) -> str:
    """The log's form of an age (`90m`, `24h`, `7d`), of `today`, or of an ISO time, which is UTC unless it says."""
    text = text.strip()
    if age := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smhdw])", text):
        return timestamp(max(0, time.time() - float(age[1]) * _SECONDS[age[2]]))
    if text in ("today", "yesterday"):
        return timestamp((time.time() // 86400 - (text == "yesterday")) * 86400)
    try:
        moment = datetime.fromisoformat(text)
        moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        raise UserError(f"{text!r} is not a time. Try 30m, 24h, 7d, today, 2026-01-31 or '2026-01-31 14:05'.") from None
    return moment.isoformat(" ", "microseconds")


def recent_requests(
    connection: sqlite3.Connection, filters: Filters, limit: int = 50, before: int | None = None
) -> Page:
    with snapshot(connection):
        found = matching(connection, filters, limit + 1, before=before)
        return Page(summaries(connection, found[:limit]), found[limit - 1] if len(found) > limit else None)


def matching(connection: sqlite3.Connection, filters: Filters, limit: int = -1, before: int | None = None) -> list[int]:
    """The `seq` of the newest requests that pass the filters, newest first."""
    first, last = 0, _LARGEST if before is None else min(max(before, 0), _LARGEST) - 1
    scope = None
    if filters.since or filters.until:
        # The index narrows the range. The table is then read in its own order, which needs neither seeks nor a sort.
        period, values = _where(connection, Filters(since=filters.since, until=filters.until))
        low, high = connection.execute(f"SELECT min(seq), max(seq) FROM request WHERE {period}", values).fetchone()
        if low is None:
            return []
        first, last = low, min(last, high)
        if last - first < _FEW_REQUESTS:
            scope = f"BETWEEN {first} AND {last}"
    where, values = _where(connection, filters, scope)
    rows = connection.execute(
        f"SELECT seq FROM request NOT INDEXED WHERE seq BETWEEN :first AND :last AND {where}"
        " ORDER BY seq DESC LIMIT :limit",
        {**values, "first": first, "last": last, "limit": min(limit, _LARGEST)},
    )
    return [seq for (seq,) in rows]


class Follower:
    """Hands out each request once, when it has ended, starting with the last `limit` (-1 for all) in the log."""

    def __init__(self, connection: sqlite3.Connection, filters: Filters, limit: int) -> None:
        self._connection, self._filters = connection, filters
        with snapshot(connection):
            running = matching(connection, Filters(outcome="running"))
            self._waiting = sorted({*matching(connection, filters, limit), *running})
            (self._last,) = connection.execute("SELECT coalesce(max(seq), 0) FROM request").fetchone()

    def poll(self) -> list[int]:
        """The `seq` of the requests that have ended since the last call and pass the filters, oldest first."""
        connection = self._connection
        with snapshot(connection):
            new = [seq for (seq,) in connection.execute("SELECT seq FROM request WHERE seq > ?", (self._last,))]
            self._last = max(new, default=self._last)
            scope = f"IN ({', '.join(map(str, self._waiting + new))})"
            where, values = _where(connection, self._filters, scope)
            rows = connection.execute(
                "SELECT seq, outcome = 'running' FROM request NOT INDEXED"
                f" WHERE seq {scope} AND (outcome = 'running' OR {where}) ORDER BY seq",
                values,
            ).fetchall()
        self._waiting = [seq for seq, is_running in rows if is_running]
        return [seq for seq, is_running in rows if not is_running]


def summaries(connection: sqlite3.Connection, seqs: list[int]) -> list[Json]:
    """The rows of a `Page` for these requests, in the same order."""
    return rows_of(
        connection,
        rf"""
        SELECT {", ".join(f"requests.{name}" for name in COLUMNS)}, seq, (
            SELECT substr(CASE
                WHEN json_type(json) = 'text' THEN json_extract(json, '$')
                WHEN json_type(json, '$.content') = 'array' THEN (
                    SELECT part.atom FROM json_tree(piece.json, '$.content') AS part WHERE part.key = 'text'
                )
                ELSE json_extract(json, '$.content')
            END, 1, 200)
            FROM (
                -- As in the views: SQLite's JSON functions would end the text at a NUL. GLOB spares copying an image.
                SELECT iif(json GLOB '*\u0000*', replace(replace(json, '\\', '\u005c'), '\u0000', '\u2400'), json) json
                FROM body JOIN piece ON piece.id = json_extract(body.messages, '$[#-1]') WHERE body.request = seq
            ) AS piece
        ) AS preview
        FROM json_each(?) AS wanted
        CROSS JOIN request ON seq = wanted.value
        CROSS JOIN requests ON requests.id = request.id
        """,
        (dumps(seqs).decode(),),
    )


def request_detail(connection: sqlite3.Connection, request_id: str) -> Detail | None:
    with snapshot(connection):
        found = rows_of(connection, "SELECT * FROM requests WHERE id = ?", (request_id,))
        if not found:
            return None
        messages = rows_of(
            connection,
            "SELECT position, role, text, json FROM messages WHERE request_id = ? ORDER BY position",
            (request_id,),
        )
        attempts = rows_of(connection, "SELECT * FROM attempts WHERE request_id = ? ORDER BY number", (request_id,))
    for message in messages:
        message["json"] = loads_or_none(message["json"])
    return Detail(found[0], messages, loads_or_none(found[0]["response_json"] or "null"), attempts)


def totals(connection: sqlite3.Connection, filters: Filters, by: str | None = None) -> list[Json]:
    """TOTALS for each value of `by`, one of GROUPS, under that name; without `by`, one row for everything.

    `failed` counts the outcomes failed, truncated and interrupted. Times come in order, the rest costliest first.
    """
    columns = ", ".join(f"{sql} AS {name}" for name, sql in _TOTALS.items())
    with snapshot(connection):
        where, values = _where(connection, filters)
        if by is None:
            return rows_of(connection, f"SELECT {columns} FROM request WHERE {where}", values)
        order = "1" if by in ("day", "hour") else "sum(cost) DESC, requests DESC, 1"
        query = f'SELECT {GROUPS[by]} AS "{by}", {columns} FROM request WHERE {where} GROUP BY 1 ORDER BY {order}'
        return rows_of(connection, query, values)


def rows_of(connection: sqlite3.Connection, query: str, values: Any = ()) -> list[Json]:
    cursor = connection.execute(query, values)
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


@contextmanager
def snapshot(connection: sqlite3.Connection) -> Iterator[None]:
    """Several reads that see the same state. It may be nested."""
    connection.execute("SAVEPOINT snapshot")
    try:
        yield
    finally:
        if connection.in_transaction:
            connection.execute("RELEASE snapshot")


def _where(connection: sqlite3.Connection, filters: Filters, scope: str | None = None) -> tuple[str, dict[str, Any]]:
    tests = {
        "key": "key_name =",
        "model": "model =",
        "upstream": "upstream =",
        "outcome": "outcome =",
        "user": "end_user =",
        "since": "started_at >=",
        "until": "started_at <",
    }
    values = {name: getattr(filters, name) for name in tests if getattr(filters, name)}
    if filters.user:
        values["user"] = filters.user[:LABEL_LENGTH]
    conditions = [f"{tests[name]} :{name}" for name in values]
    if filters.text:
        condition, more = text_condition(connection, filters.text, scope)
        conditions.append(condition)
        values.update(more)
    return " AND ".join(conditions) or "1", values
