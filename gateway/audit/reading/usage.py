"""Totals of requests, tokens and cost, with those that retention kept of the requests that it deleted."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from gateway.audit.events import EVENT_ID
from gateway.audit.reading.filters import FAILURES, GROUPS, PERIODS, Filters, condition
from gateway.core.jsonio import Json, loads
from gateway.db.connection import Connection

# It used tokens at an upstream that someone may bill for. So it was neither refused nor free.
_UNPRICED = """
    cost IS NULL AND prompt_tokens IS NOT NULL AND EXISTS (
        SELECT 1 FROM attempt WHERE attempt.request = seq AND attempt.upstream = request.upstream AND NOT private
    )
"""
TOTALS = {
    "requests": "count(*)",
    "ok": "count(*) FILTER (WHERE outcome = 'ok')",
    # Testing for 'ok' first spares nearly every row the longer test.
    "rejected": "count(*) FILTER (WHERE outcome <> 'ok' AND outcome = 'rejected')",
    "failed": f"count(*) FILTER (WHERE outcome <> 'ok' AND outcome IN {FAILURES})",
    "prompt_tokens": "coalesce(sum(prompt_tokens), 0)",
    "completion_tokens": "coalesce(sum(completion_tokens), 0)",
    "cached_tokens": "coalesce(sum(cached_tokens), 0)",
    "cost": "sum(cost)",
    "without_cost": f"count(*) FILTER (WHERE {_UNPRICED})",
}
NO_TOTALS = dict.fromkeys(TOTALS, 0) | {"cost": None}
# Its cost may be that of several upstreams, so it is taken from its attempts. The first release priced none of those.
IS_SHARED = """cost IS NOT NULL AND seq IN (
    SELECT request FROM attempt JOIN attempt AS later USING (request)
    WHERE later.number = 2 AND attempt.cost IS NOT NULL
)"""
_SHARES = """
    SELECT {names}, sum(cost) AS cost,
        count(*) FILTER (WHERE cost IS NULL AND outcome = 'ok' AND prompt_tokens IS NOT NULL AND NOT private)
            AS without_cost
    FROM (SELECT seq, {columns} FROM {tables} WHERE {where}) AS shared JOIN attempt ON request = seq GROUP BY {numbers}
"""
# A request counts once for each tool that it called.
_WITH_TOOLS = """
    request JOIN (SELECT request AS caller, name AS tool, count(*) AS calls FROM tool_call GROUP BY 1, 2) AS used
    ON caller = seq
"""
_OF_ATTEMPT = ("upstream", "upstream_model")
# Retention keeps TOTALS for each combination of these, in events of this kind. There the seal covers them.
KEPT_BY = ("day", "key", "team", "model", "upstream", "upstream_model")
TOTALS_EVENT = "totals"
_NAME_FILTERS = ("key", "team", "model", "upstream")
_MIDNIGHT = " 00:00:00.000000"
_EARLIER_PRUNINGS = f"""
    SELECT at, detail FROM event WHERE kind = 'prune'
    AND NOT EXISTS (SELECT 1 FROM event AS kept WHERE kept.kind = '{TOTALS_EVENT}' AND kept.at <= event.at)
"""

Source = Callable[[Connection, Filters, Sequence[str]], Iterable[Json]]


class Report(NamedTuple):
    groups: list[Json]
    whole_from: str | None  # requests that began before this time are missing from it
    deleted_requests: int  # among those that it counts


class Sums:
    """TOTALS for each combination of values of `by`, which are GROUPS or columns."""

    def __init__(self, by: Sequence[str]) -> None:
        self.by = by
        self._totals = totals_for(by)
        self.groups: dict[tuple[Any, ...], Json] = {}

    def add(self, rows: Iterable[Json]) -> None:
        for row in rows:
            group = self.groups.setdefault(tuple(row[name] for name in self.by), dict.fromkeys(self._totals))
            for name in self._totals:
                if row.get(name) is not None:
                    group[name] = (group[name] or 0) + row[name]

    def rows(self) -> list[Json]:
        """In the order of their values, but the last of `by` goes costliest first unless it is a period."""

        def order(group: Json) -> list[object]:
            *outer, last = ((group[name] is not None, group[name]) for name in self.by)
            costliest = (group["cost"] is None, -(group["cost"] or 0), -group["requests"])
            return [*outer, last] if self.by[-1] in PERIODS else [*outer, costliest, last]

        rows = (dict(zip(self.by, names, strict=True)) | sums for names, sums in self.groups.items())
        return sorted(map(with_rounded_cost, rows), key=order)


def report(db: Connection, filters: Filters, by: Sequence[str], source: Source | None = None) -> Report:
    """`source` takes the place of the log's own figures for the requests that it still has."""
    sums, deleted_requests = Sums(by), 0
    with db.snapshot():
        # An upstream also bills for requests that another went on to answer.
        wider, finer = filters._replace(upstream=None), (*by, "upstream") if filters.upstream else by
        rows = (source or _as_logged)(db, wider, tuple(dict.fromkeys(finer)))
        if filters.tool and "tool" in by:
            rows = (row for row in rows if row["tool"] == filters.tool)
        sums.add(row for row in rows if not filters.upstream or row["upstream"] == filters.upstream)
        gaps = list(gaps_before_totals_were_kept(db))
        can_use_kept = _can_use_kept(filters, by)
        for row, last, is_within in kept_totals(db, filters):
            if can_use_kept and is_within:
                sums.add([row | {"month": row["day"][:7]}])
                deleted_requests += row["requests"]
            else:
                gaps.append(last)
    return Report(
        sums.rows(), max((gap for gap in gaps if gap >= (filters.since or "")), default=None), deleted_requests
    )


def kept_totals(db: Connection, filters: Filters) -> Iterator[tuple[Json, str, bool]]:
    """Each row that may hold such requests, the latest that one began, and whether all are within the period."""
    for row in _kept_rows(db, filters.since):
        first, last = row["day"] + _MIDNIGHT, min(row["through"], row["day"] + " 23:59:59.999999")
        since, until = filters.since or first, filters.until or "9999"
        if since <= last and first < until and _has_names(row, filters):
            yield row, last, since <= first and last < until


def kept_events(db: Connection, since: str | None = None) -> Iterator[list[Json]]:
    """The rows of each, oldest first."""
    is_recent = "at >= :since" if since else "true"  # an event is younger than its requests
    query = f"SELECT detail FROM event WHERE kind = '{TOTALS_EVENT}' AND {is_recent} ORDER BY {db.spell(EVENT_ID)}"
    for (detail,) in db.rows(query, since=since):
        kept = loads(detail)
        yield [dict(zip(kept["columns"], values, strict=True), through=kept["through"]) for values in kept["rows"]]


def _kept_rows(db: Connection, since: str | None) -> Iterator[Json]:
    """Those with an `id` are of one request, and count unless its gateway has written that request again since."""
    latest: dict[str, list[Json]] = {}
    for rows in kept_events(db, since):
        by_id = defaultdict(list)
        for row in rows:
            by_id[row["id"]].append(row)
        yield from by_id.pop(None, ())
        latest |= by_id
    in_log = {id for (id,) in db.rows("SELECT id FROM request WHERE id IN :ids", ids=list(latest))}
    yield from (row for id, rows in latest.items() if id not in in_log for row in rows)


def grouped(db: Connection, by: Sequence[str], where: str, values: Json) -> list[Json]:
    """A request counts for its last upstream, and each attempt's cost for its own. A group can have several rows."""
    totals = totals_for(by) | {"cost": f"sum(cost) FILTER (WHERE NOT ({IS_SHARED}))"}
    query = f"SELECT {columns_of(by)}, {selection_of(totals)} FROM {tables_for(by)} WHERE {where}"
    return db.objects(f"{query} GROUP BY {numbers_to(len(by))}", **values) + shares(db, by, where, values)


def shares(db: Connection, by: Sequence[str], where: str, values: Json) -> list[Json]:
    """What the attempts cost of the requests for which IS_SHARED holds."""
    query = _SHARES.format(
        names=", ".join(f'{"attempt" if name in _OF_ATTEMPT else "shared"}."{name}"' for name in by),
        columns=columns_of(by),
        tables=tables_for(by),
        where=f"{where} AND {IS_SHARED}",
        numbers=numbers_to(len(by)),
    )
    return [NO_TOTALS | row for row in db.objects(query, **values) if row["cost"] is not None or row["without_cost"]]


def tables_for(by: Sequence[str]) -> str:
    return _WITH_TOOLS if "tool" in by else "request"


def totals_for(by: Sequence[str]) -> dict[str, str]:
    return {"calls": "CAST(sum(calls) AS BIGINT)"} | TOTALS if "tool" in by else TOTALS


def columns_of(by: Sequence[str]) -> str:
    return ", ".join(f'{GROUPS.get(name, name)} AS "{name}"' for name in by)


def selection_of(totals: dict[str, str]) -> str:
    return ", ".join(f"{sql} AS {name}" for name, sql in totals.items())


def numbers_to(last: int) -> str:
    return ", ".join(map(str, range(1, last + 1)))


def with_rounded_cost(totals: Json) -> Json:
    """The last digits of a sum depend on its order."""
    return totals | {"cost": totals["cost"] and round(totals["cost"], 12)}


def _as_logged(db: Connection, filters: Filters, by: Sequence[str]) -> list[Json]:
    return grouped(db, by, *condition(db, filters))


def _can_use_kept(filters: Filters, by: Sequence[str]) -> bool:
    used = {name for name, value in filters._asdict().items() if value} - {"since", "until", "without", "scope"}
    return filters.scope.owner is None and {*by, *used, *filters.without} <= {*KEPT_BY, "month"}


def _has_names(row: Json, filters: Filters) -> bool:
    return (
        all(getattr(filters, name) in (None, row[name]) for name in _NAME_FILTERS)
        and not any(row.get(name) is not None for name in filters.without)
        and (filters.scope.has_team(row["team"]) or filters.scope.owner is not None)
    )


def gaps_before_totals_were_kept(db: Connection) -> Iterator[str]:
    for at, detail in db.rows(_EARLIER_PRUNINGS):
        pruned = loads(detail)
        if pruned.get("requests"):
            yield str(datetime.fromisoformat(at) - timedelta(days=pruned.get("keep_days") or 0))
