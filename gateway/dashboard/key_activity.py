"""What a key's page shows of the log: its budgets, usage, latest requests and history. None of it is content."""

import asyncio
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial

from gateway.audit.reading.filters import Filters
from gateway.audit.reading.requests import request_page, strip_content
from gateway.audit.reading.times import parse_time
from gateway.audit.reading.usage import report
from gateway.config.schema import Key
from gateway.core.account import Account
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.dashboard.key_form import as_yaml
from gateway.dashboard.visit import Visit
from gateway.db.connection import Connection
from gateway.keys.store import key_history
from gateway.keys.viewer import Viewer
from gateway.limits.budgets import budget_uses

_PERIOD = "30d"
_REQUESTS = 10
_CHANGES = 100
_SECONDS = 5


async def activity_of(visit: Visit, key: Key) -> Json | None:
    """None where the log is slow, which must not keep anyone from revoking the key."""
    try:
        async with asyncio.timeout(_SECONDS):
            return await visit.read(partial(_activity, visit.viewer, key))
    except (TimeoutError, ApiError):
        return None


def _activity(viewer: Viewer, key: Key, db: Connection) -> Json:
    filters = viewer.narrowed(Filters(key=key.name, since=parse_time(_PERIOD)))
    requests = request_page(db, filters, _REQUESTS).rows
    strip_content(db, requests)
    uses = budget_uses(db, {Account("key", key.name): key}, datetime.now(UTC))
    events = key_history(db, key.name, _CHANGES)
    return {
        "period": _PERIOD,
        "budgets": [use for use in uses if not use.account.user],
        "usage": report(db, filters, ["model"]),
        "requests": requests,
        "history": [event | {"changes": _changes(event)} for event in _visible(events, viewer)],
        "has_older_history": len(events) == _CHANGES,
    }


def _visible(events: list[Json], viewer: Viewer) -> Iterator[Json]:
    """A team's admin sees the key's history only since it came to their team."""
    for event in events:
        if "team" in event.get("was", {}) and not viewer.rows.has_team(event["was"]["team"]):
            return
        yield event
        if event["action"] == "add" and not viewer.rows.is_all:
            return


def _changes(event: Json) -> list[tuple[str, str | None]]:
    """Each rule as it was set, and what it was before."""

    def told(rule: str, value: object) -> str:
        return f"{rule}: none" if value is None else as_yaml({rule: value})

    was = event.get("was")
    return [
        (told(rule, value), was and told(rule, was.get(rule)).partition(": ")[2])
        for rule, value in event.get("rules", {}).items()
    ]
