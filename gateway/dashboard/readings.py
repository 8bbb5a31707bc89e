"""The page of readings: who was shown whose content."""

from itertools import islice

from aiohttp import web

from gateway.audit.reading.times import parse_time
from gateway.audit.readings import readings
from gateway.core.errors import ApiError, UserError
from gateway.core.jsonio import Json
from gateway.dashboard.visit import Visit
from gateway.db.connection import Connection
from gateway.keys.viewer import Viewer

_ROWS_PER_PAGE = 50


async def show(visit: Visit) -> web.Response:
    visit.viewer.require_all_content()
    return await visit.page("readings.html", _page)


def _page(db: Connection, viewer: Viewer, query: dict[str, str]) -> Json:
    by, before = query.get("by"), query.get("before")
    try:
        found = list(islice(readings(db, before and parse_time(before), by=by), _ROWS_PER_PAGE + 1))
    except UserError as error:
        raise ApiError(400, str(error)) from None
    cursor = found[_ROWS_PER_PAGE - 1].at if len(found) > _ROWS_PER_PAGE else None
    return {"rows": found[:_ROWS_PER_PAGE], "by": by, "before": before, "cursor": cursor}
