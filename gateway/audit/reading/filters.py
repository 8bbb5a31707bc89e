"""Finds the requests that pass a set of filters."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

from gateway.audit.end_users import as_end_user, sent_by
from gateway.audit.ownership import EVERYTHING, Scope
from gateway.audit.search.finding import find
from gateway.core.errors import Outcome
from gateway.core.jsonio import Json
from gateway.db.connection import LARGEST, ByEngine, Connection

OUTCOMES = get_args(Outcome)
FAILURES = ("failed", "truncated", "interrupted")
ANY_FAILURE = "error"  # as a filter's `outcome`
# A row is given its upstream only when the request ends.
LAST_UPSTREAM = """coalesce(request.upstream, (
    SELECT attempt.upstream FROM attempt WHERE attempt.request = seq ORDER BY number DESC LIMIT 1
))"""
NULLABLE = {
    "key": "key_name",
    "team": "team",
    "model": "nullif(model, '')",
    "upstream": LAST_UPSTREAM,
    "user": "end_user",
}
PERIODS = {
    "month": "substr(CAST(started_at AS TEXT), 1, 7)",
    "day": "substr(CAST(started_at AS TEXT), 1, 10)",
    "hour": "substr(CAST(started_at AS TEXT), 1, 13) || ':00'",
}
GROUPS = NULLABLE | {"upstream_model": "upstream_model", "conversation": "conversation_id", "tool": "tool"} | PERIODS
_TESTS: dict[str, str | ByEngine] = {
    "key": "key_name = :key",
    "team": "team = :team",
    "model": "model = :model",
    "upstream": f"{LAST_UPSTREAM} = :upstream",
    "outcome": f"(outcome = :outcome OR :outcome = '{ANY_FAILURE}' AND outcome IN {FAILURES})",
    "batch": "batch_id = :batch",
    "since": "started_at >= :since",
    "until": "started_at < :until",
    "conversation": ByEngine(
        # Its index leaves out the request that opens a conversation, which lends it its id.
        sqlite="""seq IN (
            SELECT seq FROM request WHERE conversation_id = :conversation AND conversation_id != id
            UNION ALL SELECT seq FROM request WHERE conversation_id = id AND id = :conversation
        )""",
        postgres="conversation_id = :conversation",
    ),
    "tried": "EXISTS (SELECT 1 FROM attempt WHERE attempt.request = seq AND attempt.upstream = :tried)",
    "having": "first_token_ms IS NOT NULL",
    "guard": "seq IN (SELECT request FROM finding WHERE guard = :guard)",
    "tool": "EXISTS (SELECT 1 FROM tool_call WHERE tool_call.request = seq AND tool_call.name = :tool)",
}


class Filters(NamedTuple):
    """Names match exactly. `since` (included) and `until` (not included) are times from `parse_time`."""

    key: str | None = None
    model: str | None = None
    upstream: str | None = None
    outcome: str | None = None
    user: str | None = None
    since: str | None = None
    until: str | None = None
    text: str | None = None
    team: str | None = None
    conversation: str | None = None
    tried: str | None = None  # an upstream of any attempt, where `upstream` is the last
    guard: str | None = None  # one that found something
    having: str | None = None  # `first_token`: a streamed answer began
    batch: str | None = None
    tool: str | None = None  # one that was called
    without: tuple[str, ...] = ()  # of NULLABLE: those that the request lacks
    scope: Scope = EVERYTHING  # what the one who asks may see


def matching(db: Connection, filters: Filters, limit: int | None = None, before: int | None = None) -> list[int]:
    """The `seq` of the newest requests that pass the filters, oldest first."""
    first, last = 0, LARGEST if before is None else before - 1
    if filters.since or filters.until:
        # The index narrows the range. The table is then read in its own order, which needs neither seeks nor a sort.
        period, values = _without_text(db, Filters(since=filters.since, until=filters.until))
        ((first, newest),) = db.rows(f"SELECT min(seq + 0), max(seq + 0) FROM request WHERE {period}", **values)
        if first is None:
            return []
        last = min(last, newest)
    candidates = _Candidates(db, *_without_text(db, filters), first, last)
    if filters.text:
        return find(db, candidates, filters.text, limit)
    return candidates.between(first, last, LARGEST if limit is None else min(limit, LARGEST))[::-1]


def matching_among(db: Connection, filters: Filters, seqs: Sequence[int]) -> list[int]:
    """Those of a few requests that pass the filters, oldest first."""
    where, values = _without_text(db, filters)
    candidates = _Candidates(db, f"seq IN :few AND {where}", values | {"few": seqs}, 0, LARGEST)
    return find(db, candidates, filters.text) if filters.text else candidates.among(seqs)[::-1]


def condition(db: Connection, filters: Filters) -> tuple[str, Json]:
    """SQL that holds for a `request` that passes the filters, and its values."""
    return ("seq IN :found", {"found": matching(db, filters)}) if filters.text else _without_text(db, filters)


def _without_text(db: Connection, filters: Filters) -> tuple[str, Json]:
    values = {name: getattr(filters, name) for name in _TESTS if getattr(filters, name)}
    tests = [db.spell(_TESTS[name]) for name in values] + [f"{NULLABLE[name]} IS NULL" for name in filters.without]
    if filters.user:
        values["user"] = as_end_user(filters.user)
        tests.append(sent_by(db, values["user"]))
    in_scope, scope_values = filters.scope.condition()
    return " AND ".join([*tests, in_scope]), values | scope_values


class _Candidates:
    """The requests from `first` to `last` for which a condition holds, newest first."""

    def __init__(self, db: Connection, where: str, values: Json, first: int, last: int) -> None:
        self._db = db
        self._query = f"SELECT seq FROM request NOT INDEXED WHERE {where} AND"
        self._values = values
        self._first, self._last = first, last

    def between(self, first: int, last: int, limit: int) -> list[int]:
        query = f"{self._query} seq BETWEEN :first AND :last ORDER BY seq DESC LIMIT :limit"
        bounds = {"first": max(first, self._first), "last": min(last, self._last), "limit": limit}
        return self._db.numbers(query, **self._values, **bounds)[::-1]

    def among(self, requests: Sequence[int]) -> list[int]:
        seqs = [request for request in requests if self._first <= request <= self._last]
        return self._db.numbers(f"{self._query} seq IN :seqs", **self._values, seqs=seqs)[::-1]
