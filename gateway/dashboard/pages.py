"""What each page shows."""

import asyncio
from datetime import datetime
from itertools import islice

from gateway.audit.record import timestamp
from gateway.audit.store import OUTCOMES, ContentColumn, Detail, Filters, InvalidCursor, ReadableStore
from gateway.audit.times import parse_time
from gateway.audit.transcript import changes_of, read_message
from gateway.core.errors import ApiError, UserError
from gateway.core.jsonio import Json, loads_or_none
from gateway.dashboard.charts import charts
from gateway.dashboard.conversation import replies, settings, shown
from gateway.routing.catalog import named_in
from gateway.server.state import Gateway

# The seconds in the period, and in one bar.
_PERIODS = {"1h": (3600, 60), "24h": (86400, 1800), "7d": (7 * 86400, 3 * 3600), "30d": (30 * 86400, 86400)}
_REQUESTS_PER_PAGE = 50
_MESSAGES_PER_PAGE = 40
_SUGGESTED_MANAGED_KEYS = 500
_FILES: dict[str, ContentColumn] = {"request.json": "request_json", "response.json": "response_json"}
_NO_SUCH_REQUEST = "The log has no request with that id. It may have been pruned."


def live(gateway: Gateway) -> Json:
    """A copy of the routing state, taken on the event loop."""
    upstreams = [
        {
            "name": name,
            "type": backend.upstream.type,
            "private": backend.upstream.private,
            "state": backend.health.state,
            "active": backend.slots.active,
            "limit": backend.slots.limit,
            "waiting": backend.slots.waiting,
            "local_models": backend.adapter.model_states(),
            "models": [*backend.upstream.models, *(backend.upstream.allow or ())],
        }
        for name, backend in gateway.router.backends.items()
    ]
    return {
        "upstreams": upstreams,
        "active": len(gateway.running),
        "queued": len(gateway.router.queue),
        "audit_failure": gateway.writer.failure,
    }


def known_names(gateway: Gateway) -> dict[str, list[str]]:
    """Suggestions for the filters."""
    config = gateway.config
    newest_managed = islice(reversed(gateway.access.keyring.managed.by_name), _SUGGESTED_MANAGED_KEYS)
    return {
        "key": [key.name for key in config.keys or ()] + sorted(newest_managed),
        "team": [team.name for team in config.teams],
        "model": list(named_in(config)),
        "upstream": [upstream.name for upstream in config.upstreams],
    }


async def summary(reader: ReadableStore, query: dict[str, str]) -> Json:
    period = query.get("period", "24h")
    if period not in _PERIODS:
        raise ApiError(400, f"The period must be one of {', '.join(_PERIODS)}.")
    seconds, step = _PERIODS[period]
    choices: Json = {"period": period, "periods": list(_PERIODS), "is_exact": "exact" in query}
    found = await reader.overview(seconds, step, choices["is_exact"])
    return found._asdict() | choices | {"charts": charts(found.buckets, seconds)}


async def listing(reader: ReadableStore, query: dict[str, str]) -> Json:
    chosen = {name: query[name] for name in Filters._fields if name in query}
    try:
        times = {name: parse_time(chosen[name]) for name in ("since", "until") if name in chosen}
    except UserError as error:
        raise ApiError(400, str(error)) from None
    if chosen.get("outcome", "ok") not in OUTCOMES:
        raise ApiError(400, f"The outcome must be one of {', '.join(OUTCOMES)}.")
    before = query.get("before")
    wanted: Json = chosen | times
    try:
        page = await reader.page(Filters(**wanted), _REQUESTS_PER_PAGE, before)
    except InvalidCursor as error:
        raise ApiError(400, f"'before' must be {error}.") from None
    return page._asdict() | {"chosen": chosen, "before": before, "outcomes": OUTCOMES}


async def one(reader: ReadableStore, request_id: str, query: dict[str, str]) -> Json:
    detail = await reader.detail(request_id)
    if detail is None:
        raise ApiError(404, _NO_SUCH_REQUEST)
    return await asyncio.to_thread(_request_page, detail, _number(query, "upto"))


async def stored_json(reader: ReadableStore, request_id: str, file: str) -> bytes:
    content = await reader.content(request_id, _FILES[file])
    if not content:
        raise ApiError(404, _NO_SUCH_REQUEST if content is None else "The log does not hold this content.")
    return content


def _request_page(detail: Detail, upto: int | None) -> Json:
    # The end of a conversation is what is new in this request, so that is where the page opens.
    count = len(detail.messages)
    end = min(upto or count, count)
    start = max(end - _MESSAGES_PER_PAGE, 0)
    return {
        "request": detail.request,
        "settings": settings(loads_or_none(detail.request["request_json"] or "null"), has_messages=count > 0),
        "messages": [shown(read_message(message["json"])) for message in detail.messages[start:end]],
        "replies": replies(detail.reply, detail.attempts) if end == count else [],
        "paging": {"start": start, "end": end, "count": count, "size": _MESSAGES_PER_PAGE},
        "attempts": _timeline(detail),
    }


def _timeline(detail: Detail) -> list[Json]:
    """The attempts, each with its place on the request's time axis in percent."""
    request = detail.request

    def since_arrival(moment: str) -> float:
        return max((datetime.fromisoformat(moment) - datetime.fromisoformat(request["started_at"])).total_seconds(), 0)

    spans = []
    for attempt in detail.attempts:
        start = since_arrival(attempt["started_at"]) * 1000
        end = since_arrival(timestamp()) * 1000 if attempt["outcome"] == "running" else start
        spans.append((start, end if attempt["duration_ms"] is None else start + attempt["duration_ms"]))
    whole = max(request["duration_ms"] or 0, *(end for _, end in spans), 0.001)
    rows = [
        attempt | {"offset_ms": start, "x": min(start / whole * 100, 99), "width": max((end - start) / whole * 100, 1)}
        for attempt, (start, end) in zip(detail.attempts, spans, strict=True)
    ]
    for row in rows:
        row["changes"] = changes_of(row)
    if rows and request["first_token_ms"] is not None:
        began_reply = next((row for row in rows if row["outcome"] == "truncated"), rows[-1])
        began_reply["first_token_x"] = min(request["first_token_ms"] / whole * 100, 99.5)
    return rows


def _number(query: dict[str, str], name: str) -> int | None:
    text = query.get(name)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 19):
        raise ApiError(400, f"'{name}' must be a whole number.")
    return None if text is None else int(text)
