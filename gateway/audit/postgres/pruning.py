"""Deletes what is older than `keep_days` and `keep_bodies_days`."""

import time
from datetime import datetime
from typing import TYPE_CHECKING

from gateway.audit.postgres.deletion import Deleter
from gateway.audit.postgres.values import first_day, moment
from gateway.audit.record import timestamp
from gateway.audit.store import Pruned

if TYPE_CHECKING:
    from gateway.config.schema import Audit

_DAY = 86400
_ENDED_BEFORE = "SELECT seq FROM request WHERE started_at < $1 AND outcome <> 'running'"
# Without this, an idle key would seem never to have been used.
_NOTE_KEY_USE = """
    INSERT INTO key_use
    SELECT key_name, max(started_at) FROM request
    WHERE seq = ANY ($1) AND key_name IS NOT NULL AND coalesce(status, 0) <> 401 GROUP BY 1
    ON CONFLICT (key_name) DO UPDATE SET at = greatest(key_use.at, excluded.at)
"""
_PAST_MONTHS = """
    DELETE FROM spend WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM spend WHERE user_digest <> '' AND day < $1 LIMIT 1000 FOR UPDATE SKIP LOCKED
    ))
"""


def tidy(deleter: Deleter) -> None:
    while deleter.delete(_PAST_MONTHS, first_day(timestamp()[:7])):
        pass


def prune(deleter: Deleter, audit: "Audit", node: str, is_thorough: bool) -> Pruned:
    """`is_thorough` also finishes what an interrupted run left, which takes a pass over all bodies."""
    deleter.notary()  # without the key, nothing may change
    counts = {"requests": 0, "bodies": 0}
    event = None

    def record(kind: str, count: int) -> None:
        """In the deleting transaction, so that the event is true wherever the run stops."""
        nonlocal event
        counts[kind] += count
        detail = {**counts, "keep_days": audit.keep_days, "keep_bodies_days": audit.keep_bodies_days}
        if event is not None:
            deleter.update_event(event, detail)
        elif count:  # otherwise another gateway was quicker
            event = deleter.add_event(node, "prune", detail)

    if audit.keep_days is not None:
        for batch in deleter.batches(deleter.ids(_ENDED_BEFORE, _cutoff(audit.keep_days))):
            with deleter.transaction():
                deleter.session.execute(_NOTE_KEY_USE, batch)
                deleter.delete_content(batch, "deleted")
                deleter.delete("DELETE FROM attempt WHERE request = ANY ($1)", batch)
                deleter.delete("DELETE FROM finding WHERE request = ANY ($1)", batch)
                record("requests", deleter.delete("DELETE FROM request WHERE seq = ANY ($1)", batch))
        if counts["requests"] and (notary := deleter.notary()):
            notary.trim()
    if audit.keep_bodies_days is not None:
        with_body = f"{_ENDED_BEFORE} AND EXISTS (SELECT FROM body WHERE request = seq)"
        for batch in deleter.batches(deleter.ids(with_body, _cutoff(audit.keep_bodies_days))):
            with deleter.transaction():
                record("bodies", deleter.delete_content(batch, "pruned"))
    if is_thorough or event is not None:
        deleter.sweep_pieces()
    return Pruned(**counts)


def _cutoff(days: float) -> datetime:
    return moment(timestamp(max(0, time.time() - days * _DAY)))
