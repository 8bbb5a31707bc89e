"""Deletes what is older than `keep_days` and `keep_bodies_days`."""

import time
from typing import TYPE_CHECKING

from gateway.audit.record import timestamp
from gateway.audit.sqlite.database import is_migrated
from gateway.audit.sqlite.deletion import IN_BATCH, Deleter
from gateway.audit.sqlite.key_activity import note_key_use
from gateway.audit.sqlite.user_spend import delete_past_months
from gateway.audit.sqlite.wal import empty_wal
from gateway.audit.store import Pruned

if TYPE_CHECKING:
    from gateway.config.schema import Audit

_DAY = 86400
_UNNOTED_REQUESTS = 20_000  # few enough for `key_activity` to read each time
_ENDED_BEFORE = "SELECT seq FROM request WHERE started_at < ? AND outcome != 'running'"
_ORPHANED_ENDINGS = """
    SELECT id FROM ending WHERE request NOT IN (SELECT seq FROM request) AND id < (SELECT max(id) FROM ending)
"""


def tidy(deleter: Deleter) -> None:
    if is_migrated(deleter.connection):
        delete_past_months(deleter)
        note_key_use(deleter, _UNNOTED_REQUESTS)


def prune(deleter: Deleter, audit: "Audit", node: str, is_thorough: bool = True) -> Pruned:
    """`is_thorough` also finishes what an interrupted run left, which takes a pass over all bodies."""
    deleter.notary()  # without the key, nothing may change
    connection = deleter.connection
    counts = {"requests": 0, "bodies": 0}
    event = None

    def record(kind: str, count: int) -> None:
        """In the deleting transaction, so that the event is true wherever the run stops."""
        nonlocal event
        counts[kind] += count
        detail = {**counts, "keep_days": audit.keep_days, "keep_bodies_days": audit.keep_bodies_days}
        if event is None:
            event = deleter.add_event(node, "prune", detail)
        else:
            deleter.update_event(event, detail)

    if audit.keep_days is not None:
        expired = deleter.ids(_ENDED_BEFORE, _cutoff(audit.keep_days))
        if expired and is_migrated(connection):
            note_key_use(deleter)  # or an idle key would seem never to have been used
        for batch in deleter.batches(expired):
            with deleter.transaction():
                connection.execute("UPDATE pruned SET seq = max(seq, coalesce((SELECT max(seq) FROM request), 0))")
                deleter.delete_content(batch, "deleted")
                connection.execute(f"DELETE FROM attempt WHERE request {IN_BATCH}", (batch,))
                if is_migrated(connection):
                    connection.execute(f"DELETE FROM finding WHERE request {IN_BATCH}", (batch,))
                record("requests", connection.execute(f"DELETE FROM request WHERE seq {IN_BATCH}", (batch,)).rowcount)
        if expired and is_migrated(connection):
            _delete_endings(deleter)
        if expired and (notary := deleter.notary()):
            notary.trim()
    if audit.keep_bodies_days is not None:
        with_body = f"{_ENDED_BEFORE} AND EXISTS (SELECT 1 FROM body WHERE request = seq)"
        for batch in deleter.batches(deleter.ids(with_body, _cutoff(audit.keep_bodies_days))):
            with deleter.transaction():
                record("bodies", deleter.delete_content(batch, "pruned"))
    if is_thorough or event is not None:
        deleter.sweep_pieces()
        deleter.release_space()
        empty_wal(deleter, timeout=0)
    return Pruned(**counts)


def _delete_endings(deleter: Deleter) -> None:
    """Of requests that have gone."""
    for batch in deleter.batches(deleter.ids(_ORPHANED_ENDINGS), size_of_value="0"):
        with deleter.transaction():
            deleter.connection.execute(f"DELETE FROM ending WHERE id {IN_BATCH}", (batch,))


def _cutoff(days: float) -> str:
    return timestamp(max(0, time.time() - days * _DAY))
