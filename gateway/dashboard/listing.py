"""The lists of requests and of conversations, and the filters that they share."""

from collections.abc import Callable
from itertools import islice
from operator import attrgetter

from aiohttp import web

from gateway.audit.ownership import Scope
from gateway.audit.reading.conversations import conversation_page
from gateway.audit.reading.filters import ANY_FAILURE, NULLABLE, OUTCOMES, Filters
from gateway.audit.reading.requests import InvalidCursor, Page, recent_users, request_page, strip_content
from gateway.audit.reading.times import parse_time
from gateway.audit.readings import What
from gateway.audit.search.matches import find_matches
from gateway.core.errors import ApiError, UserError
from gateway.core.jsonio import Json
from gateway.dashboard.rendering import brief_time
from gateway.dashboard.visit import Visit
from gateway.db.connection import Connection
from gateway.keys.viewer import Viewer
from gateway.pipeline.state import Gateway
from gateway.routing.catalog import named_in

_ROWS_PER_PAGE = 50
_SUGGESTED_MANAGED_KEYS = 500
_SUGGESTED_USERS = 200
_CHOICES = {"outcome": (*OUTCOMES, ANY_FAILURE), "having": ("first_token",), "without": tuple(NULLABLE)}


async def show_requests(visit: Visit) -> web.Response:
    return await visit.page("requests.html", requests, known=_known_names(visit.gateway, visit.viewer.rows))


async def show_conversations(visit: Visit) -> web.Response:
    return await visit.page("conversations.html", conversations, known=_known_names(visit.gateway, visit.viewer.rows))


def _known_names(gateway: Gateway, scope: Scope) -> dict[str, list[str]]:
    """Suggestions for the filters."""
    config = gateway.config
    newest_managed = islice(reversed(gateway.keyring.managed.by_name.values()), _SUGGESTED_MANAGED_KEYS)
    keys = [*(config.keys or ()), *sorted((each.key for each in newest_managed), key=attrgetter("name"))]
    return {
        "key": [key.name for key in keys if scope.has_team(key.team)],
        "team": [team.name for team in config.teams if scope.has_team(team.name)],
        "model": list(named_in(config)) if scope.is_all else [],
        "upstream": [upstream.name for upstream in config.upstreams if scope.is_all],
        "guard": [guard.name for guard in config.guards if scope.is_all],
    }


def requests(db: Connection, viewer: Viewer, query: dict[str, str]) -> Json:
    values = _listing(db, viewer, request_page, query, request_column="id")
    what: What = "search" if "text" in query else "list"
    strip_content(db, [row for row in values["rows"] if not viewer.reads(what, row)])
    return values


def conversations(db: Connection, viewer: Viewer, query: dict[str, str]) -> Json:
    values = _listing(db, viewer, conversation_page, query, request_column="request_id")
    for row in values["rows"]:
        is_found = row["request_id"] in values["matches"]
        what: What = "search" if is_found else "list"
        if not viewer.reads(what, row, row["request_id" if is_found else "opening_id"]):
            row["preview"] = None
    return values


def _listing(
    db: Connection,
    viewer: Viewer,
    read: Callable[[Connection, Filters, int, str | None], Page],
    query: dict[str, str],
    request_column: str,
) -> Json:
    """After a mistake nothing is listed, and the form stays as it was typed."""
    chosen = {name: query[name] for name in Filters._fields if name in query and name != "scope"}
    filters, mistakes = _filters(chosen)
    before = query.get("before")
    try:
        page = Page([], None) if mistakes else read(db, viewer.narrowed(filters), _ROWS_PER_PAGE, before)
    except InvalidCursor as error:
        raise ApiError(400, f"'before' must be {error}.") from None
    request_ids = [row[request_column] for row in page.rows]
    return page._asdict() | {
        "matches": find_matches(db, request_ids, filters.text) if request_ids and filters.text else {},
        "status": 400 if mistakes else 200,
        "chosen": chosen,
        "mistakes": mistakes,
        "since": filters.since and brief_time(filters.since),
        "until": filters.until and brief_time(filters.until),
        "before": before,
        "choices": _CHOICES,
        "users": recent_users(db, _SUGGESTED_USERS, viewer.rows),
    }


def _filters(chosen: dict[str, str]) -> tuple[Filters, dict[str, str]]:
    """With what is wrong, by the field's name."""
    wanted: Json = {}
    mistakes = {}
    for name, text in chosen.items():
        if name in _CHOICES and text not in _CHOICES[name]:
            mistakes[name] = f"It must be one of {', '.join(_CHOICES[name])}."
        elif name in ("since", "until"):
            try:
                wanted[name] = parse_time(text)
            except UserError as error:
                mistakes[name] = str(error)
        else:
            wanted[name] = (text,) if name == "without" else text
    filters = Filters(**wanted)
    if filters.since and filters.until and filters.until <= filters.since:
        mistakes["until"] = f"{brief_time(filters.until)} is not after {brief_time(filters.since)}. Times are in UTC."
    return filters, mistakes
