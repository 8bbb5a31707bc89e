"""A period of the log in numbers, for the dashboard's charts.

Totals are exact: each bucket is one pass over the time index, with no sort. Percentiles and rankings need a sort, which
takes seconds for a million rows, so in a busy period they come from a sample. `exact` ranks every request.
"""

import math
import random
import sqlite3
import time
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from gateway.audit.queries import GROUPS, rows_of, snapshot
from gateway.audit.record import timestamp
from gateway.core.jsonio import Json, dumps, loads

SAMPLE_ABOVE = 50_000
_SAMPLE_SIZE = 10_000
_RANKED_BY = ("key", "model", "upstream")
_SUMS = {
    "requests": "count(*)",
    # Testing for 'ok' first spares nearly every row the longer test.
    "rejected": "count(*) FILTER (WHERE outcome != 'ok' AND outcome = 'rejected')",
    "failed": "count(*) FILTER (WHERE outcome != 'ok' AND outcome IN ('failed', 'truncated', 'interrupted'))",
    "prompt_tokens": "total(prompt_tokens)",
    "completion_tokens": "total(completion_tokens)",
    "cost": "total(cost)",
    "with_cost": "count(cost)",
}
_SELECT_SUMS = ", ".join(f"{sql} AS {name}" for name, sql in _SUMS.items())
_IN_PERIOD = "started_at >= :since AND started_at < :until"


class Overview(NamedTuple):
    buckets: list[Json]  # the sums, `p50` and `p95` of the time to first token, and `since` and `until`
    total: Json  # the same for the whole period
    rankings: dict[str, list[Json]]  # by key, model and upstream: `name` and the sums, the busiest first
    sample_size: int | None  # how many requests the estimates rest on, where there are any


def overview(connection: sqlite3.Connection, seconds: int, step: int, exact: bool = False) -> Overview:
    """The last `seconds`, in buckets that end at multiples of `step`. The first and the last are partial."""
    start = time.time() - seconds
    first_edge = (int(start) // step + 1) * step
    edges = [timestamp(edge) for edge in (start, *range(first_edge, first_edge + seconds + 1, step))]
    period: Json = {"since": edges[0], "until": edges[-1]}
    with snapshot(connection):
        buckets = [{"since": since, "until": until} for since, until in pairwise(edges)]
        for bucket in buckets:
            bucket |= rows_of(connection, f"SELECT {_SELECT_SUMS} FROM request WHERE {_IN_PERIOD}", bucket)[0]
        total = period | _added(buckets)
        source = everything = f"request WHERE {_IN_PERIOD}"
        sample = _sample(connection, period) if total["requests"] > SAMPLE_ABOVE else None
        if sample:
            period["sample"] = dumps(sample).decode()
            source = f"request NOT INDEXED WHERE seq IN (SELECT value FROM json_each(:sample)) AND {_IN_PERIOD}"
        names = ", ".join(f'{GROUPS[by]} AS "{by}"' for by in _RANKED_BY)
        ranked = everything if exact else source
        groups = rows_of(connection, f"SELECT {names}, {_SELECT_SUMS} FROM {ranked} GROUP BY 1, 2, 3", period)
        waits = connection.execute(
            "SELECT (strftime('%s', substr(started_at, 1, 19)) - :origin) / :step, json_group_array(first_token_ms)"
            f" FROM {source} AND first_token_ms IS NOT NULL GROUP BY 1",
            period | {"origin": first_edge - step, "step": step},
        ).fetchall()
    waits_by_bucket = {index: sorted(loads(values)) for index, values in waits}
    for index, bucket in enumerate(buckets):
        bucket |= _percentiles(waits_by_bucket.get(index, []))
    total |= _percentiles(sorted([value for values in waits_by_bucket.values() for value in values]))
    counted = sum(group["requests"] for group in groups)
    rankings = {by: _ranking(groups, by, total["requests"] / (counted or 1)) for by in _RANKED_BY}
    return Overview(buckets, total, rankings, len(sample) if sample else None)


def _sample(connection: sqlite3.Connection, period: Json) -> list[int]:
    """One row from each stretch of the period. A fixed stride could fall in step with a client's rhythm."""
    end = f"SELECT seq FROM request WHERE {_IN_PERIOD} ORDER BY started_at {{}} LIMIT 1"
    first, last = sorted(connection.execute(end.format(order), period).fetchone()[0] for order in ("ASC", "DESC"))
    stride, chance = max((last - first) // _SAMPLE_SIZE, 1), random.Random(0).random
    return [seq + int(chance() * stride) for seq in range(first, last + 1, stride)]


def _percentiles(ordered: list[float]) -> Json:
    return {f"p{rank}": ordered[math.ceil(len(ordered) * rank / 100) - 1] if ordered else None for rank in (50, 95)}


def _ranking(groups: list[Json], by: str, scale: float) -> list[Json]:
    members = defaultdict(list)
    for group in groups:
        members[group[by]].append(group)
    rows = [{"name": name} | _added(own, scale) for name, own in members.items()]
    return sorted(rows, key=lambda row: -row["requests"])


def _added(rows: list[Json], scale: float = 1) -> Json:
    return {name: sum([row[name] for row in rows]) * scale for name in _SUMS}
