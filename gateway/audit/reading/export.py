"""Reads finished requests in the order of their ends: for `gateway export`, and for `gateway logs --follow`."""

import base64
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

import msgspec

from gateway.audit.events import EVENT_ID
from gateway.audit.reading.end_order import End, Position, end_order
from gateway.audit.reading.filters import Filters, matching, matching_among
from gateway.audit.reading.requests import (
    InvalidCursor,
    Summary,
    attempts_of,
    findings_of,
    summaries,
    summaries_in_batches,
    tool_calls_of,
    with_arguments,
)
from gateway.audit.record import COLUMNS, without_content
from gateway.core.errors import UserError
from gateway.core.jsonio import Json, loads
from gateway.db.connection import Connection, StoreUnavailable

T = TypeVar("T")

_BATCH_ENDS = 200
_BATCH_CHARACTERS = 4 * 2**20  # of content; one request may pass it
_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 5  # with a silent server, while following
_REMEMBERED = 1000  # requests that were followed, whose end may come again as a correction
_CONTENT = ("response_text", "request_json", "response_json")
_FLAGS = ("stream", "usage_estimated", "private", "request_masked", "reply_masked")
# The tables' errors are the gateway's own words. The views add the upstream's, which can quote the prompt.
_WITHOUT_CONTENT = f"SELECT seq, {', '.join(COLUMNS)} FROM request WHERE seq IN :seqs"
_OWN_ERRORS = "SELECT request, number, error FROM attempt WHERE request IN :seqs"
_EVENTS = """
    SELECT {id}, at, node, kind, detail FROM event
    WHERE {id} > :after AND kind <> 'rules' AND at >= :since AND at < :until ORDER BY 1 LIMIT :limit
"""


def followed(db: Connection, filters: Filters, limit: int | None) -> Iterator[list[Summary]]:
    """Without end: first those of the newest `limit` requests that have ended, and then each request as it ends."""
    order = end_order(db)
    with db.snapshot():
        position = order.now()
        newest = matching(db, filters, limit)
        ended = db.numbers("SELECT seq FROM request WHERE seq IN :seqs AND outcome <> 'running'", seqs=newest)
    recent_ids: deque[str] = deque(maxlen=_REMEMBERED)  # a promoted replica gives a `seq` again
    for page in summaries_in_batches(db, ended):
        recent_ids.extend(row["id"] for row in page)
        yield page

    def read_on() -> tuple[list[tuple[End, Position]], list[Summary]]:
        ends = order.after(position, _BATCH_ENDS)
        return ends, summaries(db, matching_among(db, filters, [end.seq for end, _ in ends])) if ends else []

    while True:
        ends, page = _outlasting_outages(db, position, read_on)
        if page := [row for row in page if row["id"] not in recent_ids]:
            recent_ids.extend(row["id"] for row in page)
            yield page
        if ends:
            position = ends[-1][1]
        else:
            db.pause(_POLL_SECONDS)


def exported(
    db: Connection, filters: Filters, after: str | None, has_bodies: bool, follows: bool
) -> Iterator[list[Json]]:
    """The lines of `gateway export`. May raise `InvalidCursor`."""
    order = end_order(db)
    with db.snapshot():
        position = order.beginning() if after is None else _position_of(after)
        if position.engine != order.engine:
            raise InvalidCursor(f"is from a log in {position.engine}, and this one is in {order.engine}")
        if after is not None and not order.knows(position):
            raise InvalidCursor("is from another log, or this one has been restored from a backup")

    def read_on() -> tuple[list[Json], Position] | None:
        with db.snapshot(by_index=True):
            ends = order.after(position, _BATCH_ENDS)
            return _read(db, ends, filters, has_bodies) if ends else None

    while True:
        if batch := _outlasting_outages(db, position, read_on) if follows else read_on():
            lines, position = batch
            if lines:
                yield lines
        elif follows:
            db.pause(_POLL_SECONDS)
        else:
            return


def exported_events(db: Connection, filters: Filters) -> Iterator[list[Json]]:
    """The lines of `gateway export --events`: the rows of the view, in the order in which they were added."""
    query, after = _EVENTS.format(id=db.spell(EVENT_ID)), 0
    period = {"since": filters.since or "1970-01-01", "until": filters.until or "9999-01-01"}
    while rows := db.rows(query, **period, after=after, limit=_BATCH_ENDS):
        yield [
            {"at": iso_time(at), "node": node, "kind": kind, "detail": loads(text)} for _, at, node, kind, text in rows
        ]
        after = rows[-1][0]


def _outlasting_outages(db: Connection, position: Position, read: Callable[[], T]) -> T:
    """Read in one snapshot, again and again until the database answers."""
    db.patience, has_reconnected = _PATIENCE_SECONDS, False
    while True:
        try:
            with db.snapshot(by_index=True):
                if has_reconnected and not end_order(db).is_same_log(position):
                    raise UserError(f"{db.database} is now another log, or has been restored from a dump.")
                return read()
        except StoreUnavailable as error:
            db.reconnect_after(error)
            db.patience, has_reconnected = 2 * db.patience, True  # it may only have been slow


def _read(
    db: Connection, ends: list[tuple[End, Position]], filters: Filters, has_bodies: bool
) -> tuple[list[Json], Position]:
    """The lines for as many of these ends as make a batch, and the position after the last."""
    seqs = matching_among(db, filters, [end.seq for end, _ in ends])
    requests = {request.pop("seq"): request for request in db.objects(_WITHOUT_CONTENT, seqs=seqs)}
    own_errors = {(seq, number): error for seq, number, error in db.rows(_OWN_ERRORS, seqs=seqs)}
    attempts, findings = attempts_of(db, seqs), findings_of(db, seqs)
    calls = tool_calls_of(db, seqs)
    lines, size = [], 0
    for end, position in ends:
        if request := requests.get(end.seq):
            id = request["id"]
            if has_bodies:
                (request,) = db.objects("SELECT * FROM requests WHERE id = :id", id=id)
            else:
                for attempt in attempts[id]:
                    attempt["error"] = own_errors[end.seq, attempt["number"]]
            line = _line(request, attempts[id], findings[id], has_bodies)
            lines.append(line | {"tool_calls": with_arguments(calls[id], request), "cursor": _cursor_of(position)})
            size += sum(len(request.get(name) or "") for name in _CONTENT)
            if size > _BATCH_CHARACTERS:
                break
    return lines, position


def _line(request: Json, attempts: list[Json], findings: list[Json], has_bodies: bool) -> Json:
    line = _typed({name: request[name] for name in (*COLUMNS, *(_CONTENT if has_bodies else ()))})
    line["attempts"] = list(map(_typed, attempts))
    for attempt in line["attempts"]:
        attempt["billed"] = attempt["billed"] and loads(attempt["billed"])
        if changes := attempt["changes"]:
            attempt["changes"] = loads(changes if has_bodies else without_content(changes))
    return line | {"findings": findings}


def _typed(row: Json) -> Json:
    flags = {name: bool(row[name]) for name in _FLAGS if row.get(name) is not None}
    return row | flags | {"started_at": iso_time(row["started_at"])}


def iso_time(moment: str) -> str:
    return moment.replace(" ", "T") + "Z"


def _cursor_of(position: Position) -> str:
    packed = msgspec.msgpack.encode(position)
    return base64.urlsafe_b64encode(packed + _checksum(packed)).decode().rstrip("=")


def _position_of(cursor: str) -> Position:
    try:
        whole = base64.urlsafe_b64decode(cursor + "==")
        if whole[-4:] == _checksum(whole[:-4]):
            return msgspec.msgpack.decode(whole[:-4], type=Position)
    except (ValueError, msgspec.DecodeError):
        pass
    raise InvalidCursor("is not the whole `cursor` of an exported line")


def _checksum(packed: bytes) -> bytes:
    return zlib.crc32(packed).to_bytes(4)
