"""The gateways of a cluster, as each last described itself with its heartbeat."""

from typing import NamedTuple

from gateway.core.jsonio import Json, loads
from gateway.db.connection import Connection

_NODES = """
    WITH known AS (SELECT *, run IN (SELECT id FROM run) AS is_alive FROM node_status)
    SELECT
        run, name, is_alive,
        NOT is_alive AND EXISTS (SELECT FROM known AS later WHERE name = known.name AND started_at > known.seen_at),
        date_part('epoch', now() - started_at), date_part('epoch', now() - seen_at), status
    FROM known ORDER BY name, started_at
"""


class Node(NamedTuple):
    """One that stopped in good order is forgotten at once, and one that died after a day."""

    run: int
    name: str
    is_alive: bool
    is_replaced: bool  # it died, and one of its name has started since
    age_seconds: float
    silent_seconds: float
    status: Json  # its `Gateway.status`


def read_nodes(db: Connection) -> list[Node]:
    """On PostgreSQL only."""
    return [Node._make((*row, loads(status))) for *row, status in db.rows(_NODES)]
