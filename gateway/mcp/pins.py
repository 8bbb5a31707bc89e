"""What each server was first seen to tell the model, and the changes that wait for approval. They are kept in the log.

A server may word one tool differently for each version of the protocol, so each version has a pin of its own. What is
pinned under one version passes under all.
"""

import hashlib
import json
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from gateway.audit.events import Author, add_event_now
from gateway.core.jsonio import Json
from gateway.db.connection import Connection

Kind = Literal["tool", "instructions"]
_MAX_EVENTS = 50  # for one list, since events are never deleted
_REPLACE = (
    "ON CONFLICT (server, kind, name, version) DO UPDATE SET pinned = excluded.pinned, waiting = excluded.waiting"
)
_CALLABLE = """
    SELECT name, count(waiting) = 0 FROM mcp_pin WHERE server = :server AND kind = 'tool' AND name <> '' GROUP BY name
"""


class Pin(NamedTuple):
    """A row of `mcp_pin`. The tool without a name only says that the server's tools have been listed."""

    server: str
    kind: Kind
    name: str
    version: str
    pinned: str | None  # JSON
    waiting: str | None


def canonical(definition: Any) -> str:
    return json.dumps(definition, sort_keys=True, separators=(",", ":"))


def session_secret(db: Connection, server: str) -> bytes:
    """The same at every gateway of the log."""
    query = "SELECT secret FROM mcp_secret WHERE server = :server"
    if not db.rows(query, server=server):
        with db.transaction("keys"):
            db.insert("mcp_secret", [(server, secrets.token_bytes(32))], "ON CONFLICT DO NOTHING")
    return bytes(db.value(query, server=server))


def known_tools(db: Connection, server: str) -> dict[str, bool]:
    """Whether each may be called."""
    return {name: bool(is_callable) for name, is_callable in db.rows(_CALLABLE, server=server)}


def servers(db: Connection) -> list[str]:
    return [name for (name,) in db.rows("SELECT DISTINCT server FROM mcp_pin ORDER BY 1")]


def pins_of(db: Connection, server: str, kind: Kind | None = None) -> list[Pin]:
    query = f"SELECT {', '.join(Pin._fields)} FROM mcp_pin WHERE server = :server ORDER BY kind, name, version"
    return [pin for pin in map(Pin._make, db.rows(query, server=server)) if kind in (None, pin.kind)]


def compare(db: Connection, server: str, kind: Kind, version: str, seen: Json, author: Author) -> list[Pin]:
    """Note all that the server now has of this kind, by name. Returns the pins as they then are."""
    texts = {name: canonical(definition) for name, definition in seen.items()}
    pins = pins_of(db, server, kind)
    if set(_updated(pins, server, kind, version, texts)) == set(pins):
        return pins
    with db.transaction("keys"):
        before = pins_of(db, server, kind)
        pins = list(_updated(before, server, kind, version, texts))
        gone = {pin[:4] for pin in before} - {pin[:4] for pin in pins}
        for _, _, name, _ in gone:
            where = "server = :server AND kind = :kind AND name = :name AND version = :version"
            db.execute(f"DELETE FROM mcp_pin WHERE {where}", server=server, kind=kind, name=name, version=version)
        db.insert("mcp_pin", sorted(set(pins) - set(before), key=lambda pin: pin.name), _REPLACE)
        reported = {pin.name for pin in before if pin.waiting}
        news = [pin for pin in pins if pin.waiting and pin.name not in reported]
        approved = {pin.name for pin in before if pin.pinned}
        for pin in news[:_MAX_EVENTS]:
            change = "changed" if pin.name in approved else "new"
            add_event_now(db, *author, "tool_changed", _described(pin) | {"change": change})
    return pins


def approve(db: Connection, shown: Sequence[Pin], by: str, author: Author) -> list[Pin]:
    """Only those that still wait as they were shown. Returns them."""
    with db.transaction("keys"):
        present = {pin for server in {pin.server for pin in shown} for pin in pins_of(db, server)}
        approved = [pin for pin in shown if pin in present]
        db.insert("mcp_pin", [pin._replace(pinned=pin.waiting, waiting=None) for pin in approved], _REPLACE)
        for pin in approved:
            add_event_now(db, *author, "tool_approved", _described(pin) | {"by": by})
    return approved


def _updated(pins: list[Pin], server: str, kind: Kind, version: str, texts: dict[str, str]) -> Iterator[Pin]:
    if not pins:
        yield from (Pin(server, kind, name, version, text, None) for name, text in ({"": "null"} | texts).items())
        return
    approved, own = defaultdict(set), {}
    for pin in pins:
        approved[pin.name].add(pin.pinned)
        if pin.version != version:
            yield pin
        elif pin.name in texts:
            own[pin.name] = pin.pinned
        elif pin.pinned:  # a tool that has gone keeps its pin, for when it comes back
            yield pin
    for name, text in texts.items():
        pinned, waiting = (text, None) if text in approved[name] else (own.get(name), text)
        yield Pin(server, kind, name, version, pinned, waiting)


def _described(pin: Pin) -> Json:
    digest = hashlib.sha256((pin.waiting or "").encode()).hexdigest()
    return {"server": pin.server, "tool": pin.name if pin.kind == "tool" else None, "sha256": digest}
