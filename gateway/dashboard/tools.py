"""The page of the tools that each key or team uses."""

from aiohttp import web

from gateway.audit.reading.filters import Filters
from gateway.audit.reading.times import parse_time
from gateway.audit.reading.tools import BACKLOG_NOTICE, backlog, tool_use
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.dashboard.visit import Visit
from gateway.db.connection import Connection
from gateway.keys.viewer import Viewer

_CHOICES = {"by": ("key", "team"), "period": ("1h", "24h", "7d", "30d")}
_DEFAULTS = {"by": "key", "period": "7d"}
_MAX_ROWS = 1000


async def show(visit: Visit) -> web.Response:
    return await visit.page("tools.html", page)


def page(db: Connection, viewer: Viewer, query: dict[str, str]) -> Json:
    """It has only names, which are not content."""
    chosen = {name: query.get(name, default) for name, default in _DEFAULTS.items()}
    for name, value in chosen.items():
        if value not in _CHOICES[name]:
            raise ApiError(400, f"'{name}' must be one of {', '.join(_CHOICES[name])}.")
    rows = tool_use(db, viewer.narrowed(Filters(since=parse_time(chosen["period"]))), chosen["by"], _MAX_ROWS + 1)
    by_owner: dict[str | None, list[Json]] = {}
    for row in rows[:_MAX_ROWS]:
        by_owner.setdefault(row["owner"], []).append(row)
    return {
        "chosen": chosen,
        "choices": _CHOICES,
        "by_owner": by_owner,
        "limit": _MAX_ROWS if len(rows) > _MAX_ROWS else None,
        "notice": BACKLOG_NOTICE if backlog(db) else None,
    }
