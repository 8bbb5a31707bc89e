"""Finds the requests whose replies passed on ids from a provider's account."""

from collections.abc import Iterable
from typing import NamedTuple

from gateway.audit.ownership import Owner
from gateway.audit.reading.responses import owned_rows
from gateway.audit.record import provider_id_digest
from gateway.db.connection import Connection

_FIND = """
    SELECT digest, provider_id.upstream, upstream_model, response_digest
    FROM provider_id JOIN request ON seq = provider_id.request
    WHERE digest IN ({digests}) AND {owned} ORDER BY seq
"""


class Giver(NamedTuple):
    upstream: str
    upstream_model: str | None
    response_digest: bytes | None  # where the response is stored


def find_givers(db: Connection, owner: Owner, ids: Iterable[str]) -> dict[str, Giver]:
    """For each of the ids that this owner was given, the latest request that gave it."""
    by_digest = {provider_id_digest(id): id for id in ids}
    with db.snapshot(by_index=True):
        return {by_digest[digest]: Giver(*giver) for digest, *giver in owned_rows(db, _FIND, owner, list(by_digest))}
