"""The links that open the dashboard of a gateway without keys.

A link's token counts because an event holds its digest. So it takes the right to write the log to make one, and
neither a backup nor a read-only role gives one away.
"""

import secrets
import time

from gateway.audit.record import timestamp
from gateway.config.schema import key_digest
from gateway.core.jsonio import Json, loads
from gateway.db.connection import Connection

LINK_EVENT = "dashboard_link"
_LINK_SECONDS = 12 * 3600
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def new_link(address: str) -> tuple[str, Json]:
    """For a gateway that listens at HOST:PORT. Also gives the detail of the event that makes it count."""
    host, _, port = address.rpartition(":")
    token = secrets.token_urlsafe(32)
    detail = {"digest": key_digest(token), "expires": timestamp(time.time() + _LINK_SECONDS)}
    return f"http://{_LOOPBACK.get(host, host)}:{port}/ui?token={token}", detail


def recent_links(db: Connection) -> dict[str, str]:
    """When each expires, by its token's digest."""
    query = "SELECT detail FROM event WHERE kind = :kind AND at > :since"
    details = [
        loads(detail) for (detail,) in db.rows(query, kind=LINK_EVENT, since=timestamp(time.time() - _LINK_SECONDS))
    ]
    return {detail["digest"]: detail["expires"] for detail in details}


def latest_address(db: Connection, node: str) -> str | None:
    """Where the gateway that started last listens. One on this node comes before any other."""
    query = "SELECT detail FROM event WHERE kind = 'start' ORDER BY node = :node DESC, at DESC LIMIT 1"
    address: str | None = loads(db.value(query, node=node) or "{}").get("address")
    return address
