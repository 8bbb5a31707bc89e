"""Who read whose content: the events of kind `read`.

Events are never deleted, so one names its reader and requests' ids, but nothing of what was looked for, or whose it is.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from typing import Literal, NamedTuple

from gateway.audit.events import add_event_now
from gateway.core.jsonio import Json, dumps, loads
from gateway.db.connection import Connection

What = Literal["request", "download", "conversation", "list", "search", "export", "sql", "backup", "copy", "replay"]

_OF_ONE_REQUEST = ("request", "download")
_MAX_NAMED = 1000
_EVENTS_PER_READ = 200
_NEWEST = """
    SELECT at, detail FROM event WHERE kind = 'read' AND at < :before AND at >= :since AND strpos(detail, :start) = 1
        AND (strpos(detail, :naming) > 0 OR strpos(detail, :any) > 0)
    ORDER BY at DESC LIMIT :limit
"""
_REPLAYS = "SELECT id, replay_of FROM request WHERE replay_of IN :ids AND replay_of IS NOT NULL"


class Reading(NamedTuple):
    by: str | None  # the key, the person or the system's user
    via: Literal["dashboard", "api", "command"]
    what: What
    requests: Sequence[str] | None  # None where it may have been any, as with a backup
    at: str = ""


def add_readings(db: Connection, readings: Sequence[Reading], node: str, seal_key: str | None) -> None:
    with db.transaction("events"):
        for by, via, what, requests, _ in readings:
            named: Json = {"request": requests[0]} if requests and what in _OF_ONE_REQUEST else {"requests": requests}
            add_event_now(db, node, seal_key, "read", {"by": by, "via": via, "what": what} | named)


def ids_of(db: Connection, seqs: Sequence[int]) -> list[str] | None:
    """For a `Reading`. None where they are too many to name."""
    if len(seqs) > _MAX_NAMED:
        return None
    return [id for (id,) in db.rows("SELECT id FROM request WHERE seq IN :seqs ORDER BY seq", seqs=seqs)]


def readings(
    db: Connection, before: str | None = None, since: str = "", by: str | None = None, id_prefix: str = ""
) -> Iterator[Reading]:
    """Newest first. `id_prefix` leaves out those that name requests, but none whose id starts with it."""
    before, since = before or "9999-01-01", since or "1970-01-01"
    start = f'{{"by":{dumps(by).decode()},' if by else "{"
    wanted = {"since": since, "start": start, "naming": f'"{id_prefix}', "any": '"requests":null'}
    while rows := db.rows(_NEWEST, **wanted, before=before, limit=_EVENTS_PER_READ):
        for at, text in rows:
            detail = loads(text)
            requests = [detail["request"]] if "request" in detail else detail["requests"]
            yield Reading(detail["by"], detail["via"], detail["what"], requests, at)
        before = rows[-1][0]


def readers_of(db: Connection, where: str, values: Json) -> list[Reading]:
    """Who was shown, or may have been, a request for which `where` holds, or a replay of it, which has its prompt.

    There is one for each reader and way of reading, latest first. It has the last time, and names only such requests.
    """
    started = dict(db.rows(f"SELECT id, started_at FROM request WHERE {where}", **values))
    if not started:
        return []
    originals = {id: id for id in started} | dict(db.rows(_REPLAYS, ids=list(started)))
    id_prefix = commonprefix(list(originals))  # noqa: RUF071  # for one request, its whole id
    latest: dict[tuple[object, ...], Reading] = {}
    shown: dict[tuple[object, ...], dict[str, None]] = defaultdict(dict)
    for reading in readings(db, since=min(started.values()), id_prefix=id_prefix):
        ids = [originals[id] for id in reading.requests or () if id in originals]
        if ids or reading.requests is None:
            way = (reading.by, reading.via, reading.what, bool(ids))
            latest.setdefault(way, reading)
            shown[way] |= dict.fromkeys(ids)
    return [reading._replace(requests=list(shown[way]) or None) for way, reading in latest.items()]
