"""Who read whose content: the events of kind `read`.

Events are never deleted, so one names its reader and requests' ids, but nothing of what was looked for, or whose it is.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from gateway.audit.events import Event, add_event
from gateway.audit.record import timestamp
from gateway.audit.seal import prover_of
from gateway.core.jsonio import Json, loads
from gateway.db.connection import Connection

What = Literal["request", "download", "conversation", "list", "search", "export", "sql", "backup", "copy", "replay"]

_OF_ONE_REQUEST = ("request", "download")
_MAX_NAMED = 1000
_EVENTS_PER_READ = 200
_NEWEST = """
    SELECT at, detail FROM event WHERE kind = 'read' AND at < :before AND at >= :since AND strpos(detail, :part) > 0
    ORDER BY at DESC LIMIT :limit
"""


class Reading(NamedTuple):
    by: str | None  # the key, the person or the system's user
    via: Literal["dashboard", "api", "command"]
    what: What
    requests: Sequence[str] | None  # None where it may have been any, as with a backup
    at: str = ""


def add_readings(db: Connection, readings: Sequence[Reading], node: str, seal_key: str | None) -> None:
    prover = prover_of(seal_key, node)
    with db.transaction("events"):
        for by, via, what, requests, _ in readings:
            named: Json = {"request": requests[0]} if requests and what in _OF_ONE_REQUEST else {"requests": requests}
            event = Event(timestamp(), "read", {"by": by, "via": via, "what": what} | named)
            add_event(db, node, event, prover.tag_event(event) if prover else None)


def ids_of(db: Connection, seqs: Sequence[int]) -> list[str] | None:
    """For a `Reading`. None where they are too many to name."""
    if len(seqs) > _MAX_NAMED:
        return None
    return [id for (id,) in db.rows("SELECT id FROM request WHERE seq IN :seqs ORDER BY seq", seqs=seqs)]


def readings(db: Connection, before: str | None = None, since: str | None = None, part: str = "") -> Iterator[Reading]:
    """Newest first. With `part`, only those whose JSON holds it."""
    before, since = before or "9999-01-01", since or "1970-01-01"
    while rows := db.rows(_NEWEST, before=before, since=since, part=part or "{", limit=_EVENTS_PER_READ):
        for at, text in rows:
            detail = loads(text)
            requests = [detail["request"]] if "request" in detail else detail["requests"]
            yield Reading(detail["by"], detail["via"], detail["what"], requests, at)
        before = rows[-1][0]


def readings_of_request(db: Connection, request: Json) -> Iterator[Reading]:
    return readings(db, part=f'"{request["id"]}"')


def readings_of_rows(db: Connection, where: str, values: Json, before: str | None = None) -> Iterator[Reading]:
    """Those that showed, or may have, any request for which `where` holds. Each names only those."""
    theirs = dict(db.rows(f"SELECT id, started_at FROM request WHERE {where}", **values))
    for reading in readings(db, before, min(theirs.values())) if theirs else ():
        if reading.requests is None:
            yield reading
        elif shown := [id for id in reading.requests if id in theirs]:
            yield reading._replace(requests=shown)
