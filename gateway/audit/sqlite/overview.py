"""A period of the log in numbers, for the dashboard's charts.

Sums are exact, and come from one pass over the time index. Each bucket is grouped by itself, so sorts are small.
Percentiles need every value in order, so in a busy period they come from a sample, unless `exact` is asked for.
"""

import math
import random
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from gateway.audit.record import timestamp
from gateway.audit.sqlite.connection import Connection, fetch_objects, snapshot
from gateway.audit.sqlite.filters import GROUPED_BY
from gateway.audit.store import Overview
from gateway.core.jsonio import Json, dumps, loads

SAMPLE_ABOVE = 50_000
_SAMPLE_SIZE = 10_000
_RANKED_BY = ("key", "team", "model", "upstream")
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
_NAMES = ", ".join(f'{GROUPED_BY[by]} AS "{by}"' for by in _RANKED_BY)
_GROUPS = f"SELECT {_NAMES}, {_SELECT_SUMS} FROM request WHERE {_IN_PERIOD} GROUP BY 1, 2, 3, 4"


async def overview(connection: Connection, seconds: int, step: int, exact: bool) -> Overview:
    start = int(time.time()) - seconds
    first_edge = (start // step + 1) * step
    edges = [timestamp(edge) for edge in (start, *range(first_edge, first_edge + seconds + 1, step))]
    period: Json = {"since": edges[0], "until": edges[-1]}
    buckets: list[Json] = [{"since": since, "until": until} for since, until in pairwise(edges)]
    sums_by_name: dict[str, dict[str | None, Json]] = {by: {} for by in _RANKED_BY}
    async with snapshot(connection):
        for bucket in buckets:
            groups = await fetch_objects(connection, _GROUPS, bucket)
            await connection.compute(partial(_count, groups, bucket, sums_by_name))
        total = period | _added(buckets)
        source = f"request WHERE {_IN_PERIOD}"
        sample = await _sample(connection, period) if total["requests"] > SAMPLE_ABOVE and not exact else None
        if sample:
            period["sample"] = dumps(sample).decode()
            source = f"request NOT INDEXED WHERE seq IN (SELECT value FROM json_each(:sample)) AND {_IN_PERIOD}"
        waits = await connection.fetch(
            "SELECT (strftime('%s', substr(started_at, 1, 19)) - :origin) / :step, json_group_array(first_token_ms)"
            f" FROM {source} AND first_token_ms IS NOT NULL GROUP BY 1",
            period | {"origin": first_edge - step, "step": step},
        )
    await connection.compute(lambda: _add_percentiles(buckets, total, waits))
    rankings = await connection.compute(lambda: {by: _ranking(sums) for by, sums in sums_by_name.items()})
    if not any(row["name"] for row in rankings["team"]):
        del rankings["team"]
    return Overview(buckets, total, rankings, len(sample) if sample else None)


async def _sample(connection: Connection, period: Json) -> list[int]:
    """One row from each stretch of the period. A fixed stride could fall in step with a client's rhythm."""
    end = f"SELECT seq FROM request WHERE {_IN_PERIOD} ORDER BY started_at {{}} LIMIT 1"
    (ends,) = await connection.fetch(f"SELECT ({end.format('ASC')}), ({end.format('DESC')})", period)
    first, last = sorted(ends)
    stride, chance = max((last - first) // _SAMPLE_SIZE, 1), random.Random(0).random
    return [seq + int(chance() * stride) for seq in range(first, last + 1, stride)]


def _add_percentiles(buckets: list[Json], total: Json, waits: Iterable[Sequence[Any]]) -> None:
    """`waits` pairs a bucket's index with a JSON list of its times to first token."""
    waits_by_bucket = {index: sorted(loads(values)) for index, values in waits}
    for index, bucket in enumerate(buckets):
        bucket |= _percentiles(waits_by_bucket.get(index, []))
    total |= _percentiles(sorted([value for values in waits_by_bucket.values() for value in values]))


def _percentiles(ordered: list[float]) -> Json:
    return {f"p{rank}": ordered[math.ceil(len(ordered) * rank / 100) - 1] if ordered else None for rank in (50, 95)}


def _count(groups: list[Json], bucket: Json, sums_by_name: dict[str, dict[str | None, Json]]) -> None:
    """Add one bucket's groups to it, and to each ranking."""
    bucket |= _added(groups)
    for by, sums in sums_by_name.items():
        members = defaultdict(list)
        for group in groups:
            members[group[by]].append(group)
        for name, own in members.items():
            sums[name] = _added([sums[name], *own] if name in sums else own)


def _ranking(sums: dict[str | None, Json]) -> list[Json]:
    rows = [{"name": name} | own for name, own in sums.items()]
    return sorted(rows, key=lambda row: (-row["requests"], row["name"] is not None, row["name"]))


def _added(rows: list[Json]) -> Json:
    return {name: sum([row[name] for row in rows]) for name in _SUMS}
