"""Events: what happened to the gateway or its log, apart from requests. They are never deleted."""

from typing import NamedTuple

from gateway.audit.record import timestamp
from gateway.audit.seal import prover_of
from gateway.core.jsonio import Json, dumps
from gateway.db.connection import ByEngine, Connection

EVENT_ID = ByEngine(sqlite="rowid", postgres="id")


class Event(NamedTuple):
    at: str
    kind: str
    detail: Json


class Author(NamedTuple):
    """Of events."""

    node: str
    seal_key: str | None


def add_event(db: Connection, node: str, event: Event, tag: bytes | None = None) -> int:
    """Returns its id. With a `tag`, it can join a sealed log's chain."""
    insert = "INSERT INTO event (at, node, kind, detail) VALUES (:at, :node, :kind, :detail)"
    values = event._asdict() | {"node": node, "detail": dumps(event.detail).decode()}
    id: int = db.value(f"{insert} RETURNING {db.spell(EVENT_ID)}", **values)
    if tag:
        db.insert("event_tag", [(id, tag)], "ON CONFLICT (event) DO UPDATE SET tag = excluded.tag")
    return id


def add_event_now(db: Connection, node: str, seal_key: str | None, kind: str, detail: Json) -> None:
    """In the caller's transaction, and tagged where the log is sealed."""
    event, prover = Event(timestamp(), kind, detail), prover_of(seal_key, node)
    add_event(db, node, event, prover.tag_event(event) if prover else None)
