"""A stored response holds the turns that it went on from, and continuing it would send them upstream again."""

import re

from gateway.audit.ownership import Owner
from gateway.audit.reading.responses import digest_of, request_json
from gateway.audit.record import provider_id_digest
from gateway.db.connection import Connection, batches

_MARKS_PER_TRANSACTION = 500
_STORED = """
    SELECT seq, key_name, end_user, response_digest FROM request WHERE seq IN :seqs AND response_digest IS NOT NULL
"""
_PROVIDER_IDS = "SELECT digest FROM provider_id WHERE request IN :seqs"
_LATER = """
    SELECT seq, response_digest FROM request
    WHERE seq > :first AND {owned} AND response_digest IS NOT NULL ORDER BY seq
"""
_UNMARKED = """
    SELECT seq FROM request WHERE content_missing = 'erased' AND response_digest IS NOT NULL AND holds_erased IS NULL
"""
_ID = re.compile(r'"(?:id|previous_response_id)": ?"([^"]+)"')
_OWN_ID = re.compile(r"[a-z]+_([0-9a-f]{40})(?:[a-z][0-9]+)?")  # of a response or its item, around the token


def end_later_responses(db: Connection, erased: list[int]) -> list[int]:
    """Marks and returns those that refer to one of these requests, however indirectly, while these have content."""
    stored = db.rows(_STORED, seqs=erased)
    digests = {digest for *_, digest in stored}
    digests.update(digest for (digest,) in db.rows(_PROVIDER_IDS, seqs=erased))
    first_of_owner = {Owner.of(key_name, user): seq for seq, key_name, user, _ in sorted(stored, reverse=True)}
    holders = []
    for owner, first in first_of_owner.items():
        owned, values = owner.condition()
        for seq, digest in db.rows(_LATER.format(owned=owned), first=first, **values):
            if digest not in digests and not digests.isdisjoint(_referred_to(request_json(db, seq) or "")):
                digests.add(digest)
                holders.append(seq)
    # They are marked too, and last, which says that this has been done for them.
    for some in batches([*holders, *(seq for seq, *_ in stored)], _MARKS_PER_TRANSACTION):
        with db.transaction():
            db.execute("UPDATE request SET holds_erased = true WHERE seq IN :seqs", seqs=some)
    return holders


def catch_up(db: Connection) -> None:
    """For the erasures of a version that marked nothing."""
    if erased := db.numbers(_UNMARKED):
        end_later_responses(db, erased)


def _referred_to(sent: str) -> list[bytes]:
    return [digest_of(own[1]) if (own := _OWN_ID.fullmatch(id)) else provider_id_digest(id) for id in _ID.findall(sent)]
