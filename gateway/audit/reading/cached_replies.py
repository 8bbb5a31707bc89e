"""Finds the replies to identical requests, for the cache."""

from gateway.core.jsonio import Json
from gateway.db.connection import Connection

_LATEST = """
    SELECT cache_digest, id, key_name, end_user, started_at, json,
        (SELECT changes FROM attempt WHERE request = seq ORDER BY number DESC LIMIT 1) AS changes
    FROM reply JOIN request ON seq = reply.request
    WHERE reply.request IN (SELECT max(request) FROM reply WHERE cache_digest IN :digests GROUP BY cache_digest)
        AND outcome = 'ok'
"""


def latest_replies(db: Connection, digests: list[str]) -> dict[str, Json]:
    """By digest."""
    return {row["cache_digest"]: row for row in db.objects(_LATEST, digests=digests)}
