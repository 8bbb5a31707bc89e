"""Deletes what is older than `keep_days` and `keep_bodies_days`."""

import math
import time
from pathlib import Path
from typing import NamedTuple

from gateway.audit.events import Author
from gateway.audit.record import timestamp
from gateway.audit.seal.removals import trim
from gateway.audit.upkeep import earlier_tool_calls
from gateway.audit.upkeep.batch_files import prune_batches
from gateway.audit.upkeep.deletion import Deleter, delete_upgrade_copies, free_space
from gateway.audit.upkeep.kept_totals import KeptTotals
from gateway.audit.upkeep.tidying import NOTE_KEY_USE
from gateway.config.schema import Audit
from gateway.db.connection import Connection, batches
from gateway.db.sqlite.wal import Patience

_DAY = 86400
PATIENCE = Patience(in_all=2, under_lock=0.01)  # requests come first, since there is always a next run
_ENDINGS_PER_TRANSACTION = 500
_ENDED_BEFORE = "SELECT seq FROM request WHERE started_at < :cutoff AND outcome <> 'running'"
_REPLAYS_WITHOUT_ORIGINAL = """
    SELECT seq FROM request AS replay WHERE replay_of IS NOT NULL AND outcome <> 'running'
        AND EXISTS (SELECT 1 FROM body WHERE body.request = replay.seq)
        AND NOT EXISTS (SELECT 1 FROM request JOIN body ON body.request = request.seq WHERE id = replay.replay_of)
"""
_ORPHANED_ENDINGS = """
    SELECT id FROM ending WHERE request NOT IN (SELECT seq FROM request) AND id < (SELECT max(id) FROM ending)
"""


class Pruned(NamedTuple):
    requests: int  # deleted whole
    bodies: int  # of requests that remain
    copies: list[Path]  # that upgrades had made
    is_complete: bool  # otherwise scraps are left on disk


def prune(db: Connection, audit: Audit, node: str, seal_key: str | None = None, is_thorough: bool = True) -> Pruned:
    """`is_thorough` also finishes what an interrupted run left, which takes a pass over the whole log."""
    deleter = Deleter(db, node, seal_key)
    counts = {"requests": 0, "bodies": 0}

    def count(kind: str, more: int) -> None:
        """In the deleting transaction, so that the event is true wherever the run stops."""
        if more:  # otherwise another gateway was quicker
            counts[kind] += more
            settings = {"keep_days": audit.keep_days, "keep_bodies_days": audit.keep_bodies_days}
            deleter.note_event("prune", counts | settings)

    if audit.keep_days is not None and (expired := db.numbers(_ENDED_BEFORE, cutoff=_cutoff(audit.keep_days))):
        kept = KeptTotals(db, node, seal_key)
        for batch in deleter.batches_of_requests(expired):
            with db.transaction():
                kept.add(batch)
                deleter.delete_content(batch, "deleted")
                count("requests", _delete_requests(db, batch))
        if counts["requests"] and db.engine == "sqlite":
            _delete_endings(db)
        if counts["requests"] and (chain := deleter.chain()):
            trim(chain)
    if audit.keep_bodies_days is not None:
        with_body = f"{_ENDED_BEFORE} AND EXISTS (SELECT 1 FROM body WHERE request = seq)"
        for batch in deleter.batches_of_requests(db.numbers(with_body, cutoff=_cutoff(audit.keep_bodies_days))):
            earlier_tool_calls.add_rows(db, seal_key, batch)
            with db.transaction():
                count("bodies", deleter.delete_content(batch, "pruned"))
    for batch in deleter.batches_of_requests(db.numbers(_REPLAYS_WITHOUT_ORIGINAL)):
        with db.transaction():
            count("bodies", deleter.delete_content(batch, "pruned"))
    copies = delete_upgrade_copies(db, made_before=time.time() - audit.content_days * _DAY)
    rows_before = _cutoff(math.inf if audit.keep_days is None else audit.keep_days)
    files = prune_batches(db, Author(node, seal_key), _cutoff(audit.content_days), rows_before)
    is_complete = True
    if is_thorough or files or any(counts.values()):
        deleter.sweep_pieces()
        is_complete = free_space(db, PATIENCE)
    return Pruned(**counts, copies=copies, is_complete=is_complete)


def _delete_requests(db: Connection, seqs: list[int]) -> int:
    if db.engine == "sqlite":  # which has no sequence to keep a number from being used twice
        db.execute("UPDATE pruned SET seq = max(seq, coalesce((SELECT max(seq) FROM request), 0))")
    db.execute(NOTE_KEY_USE.format("seq IN :seqs"), seqs=seqs)  # or an idle key would seem never to have been used
    db.execute("DELETE FROM attempt WHERE request IN :seqs", seqs=seqs)
    db.execute("DELETE FROM tool_call WHERE request IN :seqs", seqs=seqs)
    db.execute("DELETE FROM finding WHERE request IN :seqs", seqs=seqs)
    return db.execute("DELETE FROM request WHERE seq IN :seqs", seqs=seqs)


def _delete_endings(db: Connection) -> None:
    for some in batches(db.numbers(_ORPHANED_ENDINGS), _ENDINGS_PER_TRANSACTION):
        with db.transaction():
            db.execute("DELETE FROM ending WHERE id IN :ids", ids=some)


def _cutoff(days: float) -> str:
    return timestamp(max(0, time.time() - days * _DAY))
