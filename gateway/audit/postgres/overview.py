"""A period of the log in numbers, for the dashboard's charts. PostgreSQL sorts quickly enough to need no sample."""

import time
from itertools import pairwise

from gateway.audit.postgres.filters import GROUPED_BY
from gateway.audit.postgres.session import Session, snapshot
from gateway.audit.postgres.values import moment
from gateway.audit.record import timestamp
from gateway.audit.store import Overview
from gateway.core.jsonio import Json

_RANKED_BY = ("key", "team", "model", "upstream")
_SUMS = {
    "requests": "count(*)",
    "rejected": "count(*) FILTER (WHERE outcome = 'rejected')",
    "failed": "count(*) FILTER (WHERE outcome IN ('failed', 'truncated', 'interrupted'))",
    "prompt_tokens": "coalesce(sum(prompt_tokens), 0)::float8",
    "completion_tokens": "coalesce(sum(completion_tokens), 0)::float8",
    "cost": "coalesce(sum(cost), 0)",
    "with_cost": "count(cost)",
}
_SELECT_SUMS = ", ".join(f"{sql} AS {name}" for name, sql in _SUMS.items())
_IN_PERIOD = "FROM request WHERE started_at >= $1 AND started_at < $2"
_BUCKETS = f"""
    SELECT width_bucket(started_at, $3::timestamptz[]) AS bucket, {_SELECT_SUMS},
        percentile_disc(0.5) WITHIN GROUP (ORDER BY first_token_ms) AS p50,
        percentile_disc(0.95) WITHIN GROUP (ORDER BY first_token_ms) AS p95
    {_IN_PERIOD} GROUP BY ROLLUP (1)
"""
_NAMES = ", ".join(f"by_{by}" for by in _RANKED_BY)
_RANKINGS = f"""
    SELECT CASE {" ".join(f"WHEN grouping(by_{by}) = 0 THEN '{by}'" for by in _RANKED_BY)} END AS ranking,
        coalesce({_NAMES}) COLLATE "C" AS name, {_SELECT_SUMS}
    FROM (SELECT *, {", ".join(f"{GROUPED_BY[by]} AS by_{by}" for by in _RANKED_BY)} {_IN_PERIOD}) AS named
    GROUP BY GROUPING SETS ({_NAMES}) ORDER BY requests DESC, name NULLS FIRST
"""
_EMPTY: Json = dict.fromkeys(_SUMS, 0) | {"p50": None, "p95": None}


async def overview(session: Session, seconds: int, step: int) -> Overview:
    start = int(time.time()) - seconds
    first_edge = (start // step + 1) * step
    edges = [timestamp(edge) for edge in (start, *range(first_edge, first_edge + seconds + 1, step))]
    moments = list(map(moment, edges))
    async with snapshot(session):
        counted = await session.fetch(_BUCKETS, moments[0], moments[-1], moments)
        groups = await session.fetch(_RANKINGS, moments[0], moments[-1])
    sums = {row["bucket"]: {name: row[name] for name in _EMPTY} for row in counted}
    buckets = [
        {"since": since, "until": until} | sums.get(number, _EMPTY)
        for number, (since, until) in enumerate(pairwise(edges), 1)
    ]
    rankings: dict[str, list[Json]] = {by: [] for by in _RANKED_BY}
    for group in groups:
        rankings[group["ranking"]].append({name: group[name] for name in ("name", *_SUMS)})
    if not any(row["name"] for row in rankings["team"]):
        del rankings["team"]
    return Overview(buckets, {"since": edges[0], "until": edges[-1]} | sums[None], rankings, None)
