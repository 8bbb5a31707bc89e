"""The page of one request."""

from datetime import datetime
from functools import partial
from urllib.parse import quote

from aiohttp import web

from gateway.audit.reading.conversations import turn_number
from gateway.audit.reading.requests import (
    ContentColumn,
    Detail,
    detail_without_content,
    request_content,
    request_detail,
    request_row,
)
from gateway.audit.readings import readers_of
from gateway.audit.record import timestamp
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json, loads_or_none
from gateway.dashboard.excerpts import settings, shown
from gateway.dashboard.visit import Visit, whole_number
from gateway.db.connection import Connection
from gateway.keys.viewer import Viewer
from gateway.transcripts.messages import changes_of
from gateway.transcripts.request import (
    fields_in_messages,
    masked_parts,
    read_messages,
    read_replies,
    tools_called,
    unlisted_system,
    untranslated,
)

_MESSAGES_PER_PAGE = 40
_MAX_REPLIES = 16
_MAX_UNTRANSLATED = 100
_FILES: dict[str, ContentColumn] = {"request.json": "request_json", "response.json": "response_json"}


async def show(visit: Visit) -> web.Response:
    return await visit.page("request.html", page)


async def download(visit: Visit) -> web.Response:
    request_id, file = visit.query["id"], visit.query["file"]
    if file not in _FILES:
        raise ApiError(404, "There is no such page.")

    def stored_json(db: Connection) -> bytes:
        visit.viewer.require_content("download", _row(db, visit.viewer, request_id))
        if not (content := request_content(db, request_id, _FILES[file])):
            raise ApiError(404, "The log does not hold this content.")
        return content

    headers = {"Content-Disposition": f"attachment; filename={quote(request_id, safe='')}-{file}"}
    body = await visit.read(stored_json)
    return web.Response(body=body, content_type="application/json", charset="utf-8", headers=headers)


def page(db: Connection, viewer: Viewer, query: dict[str, str]) -> Json:
    with db.snapshot(by_index=True):
        row = _row(db, viewer, query["id"])
        is_read = viewer.reads("request", row)
        detail = (is_read and request_detail(db, row["id"])) or detail_without_content(db, row)
    end = _last_shown(len(detail.messages), whole_number(query, "upto"), whole_number(query, "message"))
    values = _values(detail, end, query.get("text", ""))
    values["readers"] = readers_of(db, "id = :id", {"id": row["id"]}) if is_read else []
    return values | {"is_withheld": not is_read, "turn": turn_number(db, row["id"]) if is_read else None}


def _row(db: Connection, viewer: Viewer, request_id: str) -> Json:
    """Another's request looks the same as none."""
    row = request_row(db, request_id)
    if row is None or not viewer.rows.has(row):
        raise ApiError(404, "The log has no request with that id. It may have been pruned.")
    return row


def _last_shown(count: int, upto: int | None, wanted: int | None) -> int:
    """The end of a conversation is what is new in this request, so the page opens there unless a message is wanted."""
    if wanted and wanted <= count - _MESSAGES_PER_PAGE:
        return max(wanted + _MESSAGES_PER_PAGE // 2, _MESSAGES_PER_PAGE)
    return min(upto or count, count)


def _values(detail: Detail, end: int, wanted: str) -> Json:
    """`wanted` is the text of the search that led here."""
    request, messages = detail.request, [message["json"] for message in detail.messages]
    count, start = len(messages), max(end - _MESSAGES_PER_PAGE, 0)
    sent = loads_or_none(request["request_json"] or "null")
    others = untranslated(request["endpoint"], sent, messages) if messages else []
    show = partial(shown, wanted=wanted)
    return {
        "request": request,
        "wanted": wanted,
        "findings": detail.findings,
        "tools": tools_called(detail),
        "masked": masked_parts(detail.request),
        "settings": settings(sent, fields_in_messages(detail), wanted),
        "system": [] if start else list(map(show, unlisted_system(request["endpoint"], sent, messages))),
        "messages": list(map(show, read_messages(detail, sent, start, end))),
        "replies": list(map(show, read_replies(detail)[:_MAX_REPLIES])) if end == count else [],
        "untranslated": list(map(show, others[-_MAX_UNTRANSLATED:])),
        "untranslated_count": len(others),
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
