"""Lists requests, and reads one whole."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from gateway.audit.layout import layouts
from gateway.audit.ownership import EVERYTHING, Scope
from gateway.audit.reading.filters import LAST_UPSTREAM, Filters, matching
from gateway.audit.record import COLUMNS, without_content
from gateway.audit.tool_calls import arguments_at
from gateway.core.jsonio import Json, loads_or_none
from gateway.db.connection import Connection, batches

# A request's COLUMNS, and `preview`, which is how its last message starts.
Summary = Json
ContentColumn = Literal["request_json", "response_json"]

_BATCH_ROWS = 200
_RECENT_REQUESTS = 50_000  # in which `recent_users` looks
_PREVIEW_CHARACTERS = 200
_SUMMARY = ", ".join(f"{LAST_UPSTREAM} AS upstream" if name == "upstream" else f"requests.{name}" for name in COLUMNS)
_SUMMARIES = f"SELECT seq, {_SUMMARY} FROM request CROSS JOIN requests WHERE seq IN :seqs AND requests.id = request.id"
_OF_REQUESTS = "request_id IN (SELECT id FROM request WHERE seq IN :seqs)"
# The view has no column by which to keep their order.
_FINDINGS = """
    SELECT id AS request_id, guard, detector, action, position FROM request JOIN finding ON finding.request = seq
    WHERE seq IN :seqs ORDER BY number
"""
_TOOL_CALLS = """
    SELECT id AS request_id, name, source, server, call_id, path FROM request JOIN tool_call ON tool_call.request = seq
    WHERE seq IN :seqs ORDER BY number
"""
_RECENT_USERS = """
    SELECT end_user FROM (SELECT seq, key_name, team, end_user FROM request ORDER BY seq DESC LIMIT :requests) AS recent
    WHERE end_user IS NOT NULL AND {} GROUP BY end_user ORDER BY max(seq) DESC LIMIT :limit
"""


class InvalidCursor(ValueError):
    """The text is not a cursor of this log. The message says what is wrong."""


class Page(NamedTuple):
    rows: list[Json]  # newest first
    cursor: str | None  # opaque: pass it as `before` for the next, older page; None on the last


class Detail(NamedTuple):
    request: Json  # a row of the `requests` view, whole
    messages: list[Json]  # `position`, `role`, `text`, and `json`, which is parsed
    reply: Json | None  # `response_json`, parsed
    attempts: list[Json]  # rows of the `attempts` view
    findings: list[Json]  # rows of the `findings` view
    tool_calls: list[Json]  # rows of the `tool_calls` view


def request_page(db: Connection, filters: Filters, limit: int, before: str | None = None) -> Page:
    """The newest requests, or those that follow a cursor."""
    with db.snapshot():
        found = matching(db, filters, limit + 1, None if before is None else seq_of(before))
        listed = found[::-1][:limit]
        return Page(summaries(db, listed), str(listed[-1]) if len(found) > limit else None)


def seq_of(cursor: str) -> int:
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
        raise InvalidCursor("a whole number")
    return int(cursor)


def summaries(db: Connection, seqs: Sequence[int]) -> list[Summary]:
    """In the order given."""
    with db.snapshot(by_index=True):
        found = {row.pop("seq"): row for row in db.objects(_SUMMARIES, seqs=seqs)}
        previews = _previews(db, seqs)
    return [found[seq] | {"preview": previews.get(seq)} for seq in seqs if seq in found]


def summaries_in_batches(db: Connection, seqs: Sequence[int]) -> Iterator[list[Summary]]:
    return (summaries(db, some) for some in batches(seqs, _BATCH_ROWS))


def request_detail(db: Connection, request_id: str) -> Detail | None:
    with db.snapshot(by_index=True):
        seq = db.value("SELECT seq FROM request WHERE id = :id", id=request_id)
        if seq is None:
            return None
        (request,) = db.objects("SELECT * FROM requests WHERE id = :id", id=request_id)
        query = "SELECT position, role, text, json FROM messages WHERE request_id = :id ORDER BY position"
        messages = db.objects(query, id=request_id)
        attempts, findings = attempts_of(db, [seq])[request_id], findings_of(db, [seq])[request_id]
        calls = tool_calls_of(db, [seq])[request_id]
    for message in messages:
        message["json"] = loads_or_none(message["json"])
    return Detail(
        request,
        messages,
        loads_or_none(request["response_json"] or "null"),
        attempts,
        findings,
        with_arguments(calls, request),
    )


def request_row(db: Connection, request_id: str) -> Json | None:
    """Its COLUMNS, without content: a table's errors are the gateway's own words, where a view adds the upstream's."""
    return next(iter(db.objects(f"SELECT {', '.join(COLUMNS)} FROM request WHERE id = :id", id=request_id)), None)


def detail_without_content(db: Connection, row: Json) -> Detail:
    """For a `request_row`."""
    seq = db.value("SELECT seq FROM request WHERE id = :id", id=row["id"])
    attempts, findings = attempts_of(db, [seq])[row["id"]], findings_of(db, [seq])[row["id"]]
    own_errors = dict(db.rows("SELECT number, error FROM attempt WHERE request = :seq", seq=seq))
    for attempt in attempts:
        attempt["error"] = own_errors.get(attempt["number"])
        attempt["changes"] = attempt["changes"] and without_content(attempt["changes"])
    request = row | {"request_json": None, "response_json": None}
    return Detail(request, [], None, attempts, findings, with_arguments(tool_calls_of(db, [seq])[row["id"]], request))


def strip_content(db: Connection, summaries: list[Summary]) -> None:
    failed = [summary["id"] for summary in summaries if summary["error"]]
    own_errors = dict(db.rows("SELECT id, error FROM request WHERE id IN :ids", ids=failed)) if failed else {}
    for summary in summaries:
        summary |= {"preview": None, "error": own_errors.get(summary["id"])}


def request_content(db: Connection, request_id: str, column: ContentColumn) -> bytes | None:
    """The JSON as it is stored. Empty if it was not kept, and None if there is no such request."""
    found = db.rows(f"SELECT utf8({column}) FROM requests WHERE id = :id", id=request_id)
    return (found[0][0] or b"") if found else None


def attempts_of(db: Connection, seqs: Sequence[int]) -> dict[str, list[Json]]:
    """By the request's id, as is `findings_of`."""
    return _by_request(db.objects(f"SELECT * FROM attempts WHERE {_OF_REQUESTS} ORDER BY number", seqs=seqs))


def findings_of(db: Connection, seqs: Sequence[int]) -> dict[str, list[Json]]:
    return _by_request(db.objects(_FINDINGS, seqs=seqs))


def tool_calls_of(db: Connection, seqs: Sequence[int]) -> dict[str, list[Json]]:
    """For `with_arguments`."""
    return _by_request(db.objects(_TOOL_CALLS, seqs=seqs))


def with_arguments(calls: list[Json], request: Json) -> list[Json]:
    """As the view has them, which would parse the reply again for each call. They come from the request's content."""
    column = "request_json" if calls and calls[0]["source"] == "mcp" else "response_json"
    content = loads_or_none(request.get(column) or "null") if calls else None
    for call in calls:
        call["arguments"] = arguments_at(call.pop("path"), content)
    return calls


def recent_users(db: Connection, limit: int, scope: Scope = EVERYTHING) -> list[str]:
    """The end users of the newest requests, latest first."""
    where, values = scope.condition()
    return [name for (name,) in db.rows(_RECENT_USERS.format(where), **values, requests=_RECENT_REQUESTS, limit=limit)]


def users_since(db: Connection, day: str, scope: Scope) -> list[str]:
    where, values = scope.condition()
    query = f"SELECT DISTINCT end_user FROM request WHERE started_at >= :day AND end_user IS NOT NULL AND {where}"
    return [name for (name,) in db.rows(query, day=day, **values)]


def _by_request(rows: list[Json]) -> dict[str, list[Json]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row["request_id"]].append(row)
    return grouped


def _previews(db: Connection, seqs: Sequence[int]) -> dict[int, str | None]:
    """Claude Code puts reminders in front of what was typed and a system message after it. Those are passed over."""
    endings = {seq: layout.messages[-2:] for seq, layout in layouts(db, seqs).items() if layout.messages}
    roles, texts = _starts(db, [ending[-1] for ending in endings.values()])
    shown = {seq: ending[0] if roles.get(ending[-1]) == "system" else ending[-1] for seq, ending in endings.items()}
    texts |= _starts(db, [id for id in shown.values() if id not in texts])[1]
    for id, start in texts.items():
        if start and start.startswith("<system-reminder>"):
            whole = db.value("SELECT text FROM distinct_messages WHERE message_id = :id", id=id)
            texts[id] = whole.rpartition("</system-reminder>")[2][:_PREVIEW_CHARACTERS]
    return {seq: texts.get(id) for seq, id in shown.items()}


def _starts(db: Connection, ids: list[int]) -> tuple[dict[int, str | None], dict[int, str | None]]:
    """The role of each message, and how its text starts."""
    query = "SELECT message_id, role, substr(text, 1, :length) FROM distinct_messages WHERE message_id IN :ids"
    rows = db.rows(query, ids=ids, length=_PREVIEW_CHARACTERS)
    return {id: role for id, role, _ in rows}, {id: text for id, _, text in rows}
