"""Finds the reply to an identical request, for the cache."""

from typing import NamedTuple

from gateway.audit.ownership import Owner
from gateway.db.connection import Connection

_LATEST = "(SELECT max(request) FROM reply WHERE cache_digest = :{})"
_FIND = """
    SELECT id, cache_digest, json, (SELECT changes FROM attempt WHERE request = seq ORDER BY number DESC LIMIT 1)
    FROM reply JOIN request ON seq = reply.request
    WHERE reply.request IN ({latest}) AND outcome = 'ok' AND started_at >= :since AND {is_owned}
    ORDER BY reply.request DESC LIMIT 1
"""


class CachedReply(NamedTuple):
    request_id: str
    digest: bytes
    json: str
    changes: str  # as in `attempts`


def find_reply(db: Connection, owner: Owner, digests: list[bytes], since: str) -> CachedReply | None:
    """The latest with one of these digests."""
    named = {f"digest{place}": digest for place, digest in enumerate(digests)}
    is_owned, values = owner.condition()
    query = _FIND.format(latest=", ".join(map(_LATEST.format, named)), is_owned=is_owned)
    return next(map(CachedReply._make, db.rows(query, since=since, **named, **values)), None)
