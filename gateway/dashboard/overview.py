"""What the overview shows of the log."""

import heapq
from collections.abc import Callable

from aiohttp import web

from gateway.audit.reading.overview import overview
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.dashboard.charts import charts
from gateway.dashboard.live import panel
from gateway.dashboard.rendering import brief_time
from gateway.dashboard.visit import Visit
from gateway.db.connection import Connection
from gateway.keys.viewer import Viewer

# The seconds in the period, and in one bar.
_PERIODS = {"1h": (3600, 60), "24h": (86400, 1800), "7d": (7 * 86400, 3 * 3600), "30d": (30 * 86400, 86400)}
_RANKED = 10
_ORDERS: dict[str, Callable[[Json], tuple[float, ...]]] = {
    "requests": lambda row: (row["requests"],),
    "tokens": lambda row: (row["prompt_tokens"] + row["completion_tokens"], row["requests"]),
    "cost": lambda row: (row["cost"], row["requests"]),
}


async def show(visit: Visit) -> web.Response:
    live = await panel(visit.gateway) if visit.viewer.rows.is_all else None
    return await visit.page("overview.html", summary, live=live)


def summary(db: Connection, viewer: Viewer, query: dict[str, str]) -> Json:
    period = query.get("period", "24h")
    if period not in _PERIODS:
        raise ApiError(400, f"The period must be one of {', '.join(_PERIODS)}.")
    if query.get("rank", "cost") not in _ORDERS:
        raise ApiError(400, f"The ranking must be by one of {', '.join(_ORDERS)}.")
    seconds, step = _PERIODS[period]
    found = overview(db, seconds, step, "exact" in query, viewer.rows)
    rank = query.get("rank", "cost" if found.total["cost"] else "requests")
    return found._asdict() | {
        "period": period,
        "periods": list(_PERIODS),
        "since": brief_time(found.total["since"]),
        "rank": rank,
        "chosen": {name: query[name] for name in ("period", "rank") if name in query},
        "leaders": _leaders(found.rankings, rank),
        "charts": charts(found.buckets, seconds),
    }


def _leaders(rankings: dict[str, list[Json]], rank: str) -> dict[str, list[Json]]:
    """Every team is listed, since a `viewer` may have no command with which to see the rest."""
    return {
        by: heapq.nlargest(len(rows) if by == "team" else _RANKED, rows, key=_ORDERS[rank])
        for by, rows in rankings.items()
    }
