"""A period of the log in numbers, for the dashboard's charts.

Sums are exact, and come from one pass over the time index. Each bucket is grouped by itself, so sorts are small.
PostgreSQL works percentiles out itself. With SQLite every value has to be sorted here, so in a busy period they come
from a sample, unless `exact` is asked for.
"""

import math
import random
import time
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from gateway.audit.ownership import EVERYTHING, Scope
from gateway.audit.reading.filters import Filters
from gateway.audit.reading.usage import (
    IS_SHARED,
    TOTALS,
    columns_of,
    gaps_before_totals_were_kept,
    kept_totals,
    selection_of,
    shares,
)
from gateway.audit.record import timestamp
from gateway.core.jsonio import Json, loads
from gateway.db.connection import Connection

SAMPLE_ABOVE = 50_000
_SAMPLE_SIZE = 10_000
_DAY = 86400
_RANKED_BY = ("key", "team", "model", "upstream")
_SUMS = {name: TOTALS[name] for name in ("requests", "rejected", "failed", "without_cost")} | {
    # An upstream can report any count, and SQLite's sum of integers fails where it overflows.
    "prompt_tokens": "coalesce(sum(CAST(prompt_tokens AS DOUBLE PRECISION)), 0)",
    "completion_tokens": "coalesce(sum(CAST(completion_tokens AS DOUBLE PRECISION)), 0)",
    "cost": "coalesce(sum(cost), 0)",
    "with_cost": "count(cost)",
}
_IN_PERIOD = "started_at >= :since AND started_at < :until"
_GROUPS = f"""
    SELECT {columns_of(_RANKED_BY)}, {selection_of(_SUMS)} FROM request WHERE {_IN_PERIOD} AND {{}} GROUP BY 1, 2, 3, 4
"""
_PERCENTILES = f"""
    SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY first_token_ms) AS p50,
        percentile_disc(0.95) WITHIN GROUP (ORDER BY first_token_ms) AS p95
    FROM request WHERE {_IN_PERIOD} AND {{}}
"""


class Overview(NamedTuple):
    buckets: list[Json]  # the sums, `p50` and `p95` of the time to first token, and `since` and `until`
    total: Json  # the same for the whole period
    rankings: dict[str, list[Json]]  # by key, team (if any), model and upstream: `name` and the sums, busiest first
    sample_size: int | None  # how many requests the percentiles rest on, where they are estimates
    whole_from: str | None  # retention has deleted requests of the period, up to this time


def overview(db: Connection, seconds: int, step: int, exact: bool = False, scope: Scope = EVERYTHING) -> Overview:
    """The last `seconds`, in buckets that end at multiples of `step`. The first and the last are partial."""
    start = int(time.time()) - seconds
    first_edge = (start // step + 1) * step
    edges = [timestamp(edge) for edge in (start, *range(first_edge, first_edge + seconds + 1, step))]
    period: Json = {"since": edges[0], "until": edges[-1]}
    buckets: list[Json] = [{"since": since, "until": until} for since, until in pairwise(edges)]
    sums_by_name: dict[str, dict[str | None, Json]] = {by: {} for by in _RANKED_BY}
    sample = None
    where, values = scope.condition()
    with db.snapshot():
        kept, gaps = _kept_by_day(db, Filters(**period, scope=scope), has_daily_buckets=step == _DAY)
        for bucket in buckets:
            groups = db.objects(_GROUPS.format(where), **bucket, **values)
            bucket |= _count(groups + kept[bucket["since"][:10]], sums_by_name)
        moved = _count(_moves_between_upstreams(db, where, period | values), sums_by_name)
        total = period | _added([*buckets, moved])
        if db.engine == "postgres":
            for stretch in (*buckets, total):
                stretch |= db.objects(_PERCENTILES.format(where), **stretch, **values)[0]
        else:
            is_sampled = total["requests"] > SAMPLE_ABOVE and scope.is_all and not exact
            sample = _sample(db, period) if is_sampled else None
            _add_percentiles(buckets, total, _waits_by_bucket(db, period, scope, sample, first_edge - step, step))
    rankings = {by: _ranking(sums) for by, sums in sums_by_name.items()}
    if not any(row["name"] for row in rankings["team"]):
        del rankings["team"]
    whole_from = max((gap for gap in gaps if gap >= edges[0]), default=None)
    return Overview(buckets, total, rankings, len(sample) if sample else None, whole_from)


def _kept_by_day(db: Connection, filters: Filters, has_daily_buckets: bool) -> tuple[dict[str, list[Json]], list[str]]:
    """The groups that retention kept, and the times up to which it has left gaps."""
    kept, gaps = defaultdict(list), list(gaps_before_totals_were_kept(db))
    for row, last, is_within in kept_totals(db, filters):
        if is_within and has_daily_buckets and filters.scope.owner is None:
            kept[row["day"]].append(_as_group(row))
        else:
            gaps.append(last)
    return kept, gaps


def _moves_between_upstreams(db: Connection, where: str, values: Json) -> list[Json]:
    """Groups that take a shared cost from the request's last upstream, and give it to those that bill it."""
    taken = [
        group | dict.fromkeys(_SUMS, 0) | {"cost": -group["cost"], "with_cost": -group["with_cost"]}
        for group in db.objects(_GROUPS.format(f"{where} AND {IS_SHARED}"), **values)
    ]
    return [*taken, *map(_as_group, shares(db, _RANKED_BY, f"{_IN_PERIOD} AND {where}", values))]


def _as_group(totals: Json) -> Json:
    return totals | {"cost": totals["cost"] or 0, "with_cost": int(totals["cost"] is not None)}


def _sample(db: Connection, period: Json) -> list[int]:
    """One row from each stretch of the period. A fixed stride could fall in step with a client's rhythm."""
    end = f"SELECT seq FROM request WHERE {_IN_PERIOD} ORDER BY started_at {{}} LIMIT 1"
    first, last = sorted(db.value(end.format(direction), **period) for direction in ("ASC", "DESC"))
    stride, chance = max((last - first) // _SAMPLE_SIZE, 1), random.Random(0).random
    return [seq + int(chance() * stride) for seq in range(first, last + 1, stride)]


def _waits_by_bucket(
    db: Connection, period: Json, scope: Scope, sample: list[int] | None, origin: int, step: int
) -> dict[int, list[float]]:
    """The times to first token, in order."""
    where, values = scope.condition()
    query = f"""
        SELECT (strftime('%s', substr(started_at, 1, 19)) - :origin) / :step, json_group_array(first_token_ms)
        FROM request {"NOT INDEXED WHERE seq IN :sample AND" if sample else "WHERE"} {_IN_PERIOD}
            AND {where} AND first_token_ms IS NOT NULL GROUP BY 1
    """
    rows = db.rows(query, **period, **values, sample=sample, origin=origin, step=step)
    return {index: sorted(loads(values)) for index, values in rows}


def _add_percentiles(buckets: list[Json], total: Json, waits_by_bucket: dict[int, list[float]]) -> None:
    for index, bucket in enumerate(buckets):
        bucket |= _percentiles(waits_by_bucket.get(index, []))
    total |= _percentiles(sorted([value for values in waits_by_bucket.values() for value in values]))


def _percentiles(ordered: list[float]) -> Json:
    return {f"p{rank}": ordered[math.ceil(len(ordered) * rank / 100) - 1] if ordered else None for rank in (50, 95)}


def _count(groups: list[Json], sums_by_name: dict[str, dict[str | None, Json]]) -> Json:
    """Add the groups to each ranking, and return their sums."""
    for by, sums in sums_by_name.items():
        members = defaultdict(list)
        for group in groups:
            members[group[by]].append(group)
        for name, own in members.items():
            sums[name] = _added([sums[name], *own] if name in sums else own)
    return _added(groups)


def _ranking(sums: dict[str | None, Json]) -> list[Json]:
    rows = [{"name": name} | own for name, own in sums.items()]
    return sorted(rows, key=lambda row: (-row["requests"], row["name"] is not None, row["name"]))


def _added(rows: list[Json]) -> Json:
    return {name: sum([row[name] for row in rows]) for name in _SUMS}
