"""Applies `keep_days` and `keep_bodies_days`, on demand and in the background."""

import asyncio
import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from gateway.audit.database import add_event
from gateway.audit.deletion import IN_BATCH, Deleter, Stopped
from gateway.audit.record import timestamp
from gateway.audit.runs import close_dead_runs
from gateway.config.schema import Audit
from gateway.core.errors import UserError
from gateway.core.jsonio import dumps

log = logging.getLogger(__name__)

_DAY = 86400
_TICK_SECONDS = 0.5
_CHECK_SECONDS = 30  # between looks for dead gateways, and before another try after a failure
_ENDED_BEFORE = "SELECT seq FROM request WHERE started_at < ? AND outcome != 'running'"


class Pruned(NamedTuple):
    requests: int  # deleted whole
    bodies: int  # of requests that remain


def prune(deleter: Deleter, audit: Audit, node: str, is_thorough: bool = True) -> Pruned:
    """`is_thorough` also finishes what an interrupted run left, which takes a pass over all bodies."""
    connection = deleter.connection
    counts = {"requests": 0, "bodies": 0}
    event = None

    def record(kind: str, count: int) -> None:
        """In the deleting transaction, so that the event is true wherever the run stops."""
        nonlocal event
        counts[kind] += count
        detail = {**counts, "keep_days": audit.keep_days, "keep_bodies_days": audit.keep_bodies_days}
        if event is None:
            add_event(connection, node, "prune", detail)
            event = deleter.value("SELECT last_insert_rowid()")
        else:
            connection.execute("UPDATE event SET detail = ? WHERE rowid = ?", (dumps(detail).decode(), event))

    if audit.keep_days is not None:
        for batch in deleter.batches(deleter.ids(_ENDED_BEFORE, _cutoff(audit.keep_days))):
            with deleter.turn():
                connection.execute("UPDATE pruned SET seq = max(seq, coalesce((SELECT max(seq) FROM request), 0))")
                deleter.delete_content(batch)
                connection.execute(f"DELETE FROM attempt WHERE request {IN_BATCH}", (batch,))
                record("requests", connection.execute(f"DELETE FROM request WHERE seq {IN_BATCH}", (batch,)).rowcount)
    if audit.keep_bodies_days is not None:
        with_body = f"{_ENDED_BEFORE} AND EXISTS (SELECT 1 FROM body WHERE request = seq)"
        for batch in deleter.batches(deleter.ids(with_body, _cutoff(audit.keep_bodies_days))):
            with deleter.turn():
                record("bodies", deleter.delete_content(batch))
    if is_thorough or event is not None:
        deleter.sweep_pieces()
        deleter.release_space()
        deleter.empty_wal(patience=0)
    return Pruned(**counts)


async def run_retention(audit: Callable[[], Audit], node: str) -> None:
    """Runs until cancelled. `audit` gives the settings in force, so that a reload takes effect."""
    database = audit().database
    stop = threading.Event()
    applied = None
    next_prune, next_check = 0.0, time.monotonic() + _CHECK_SECONDS
    was_complete = False
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        settings, now = audit(), time.monotonic()
        interval = _interval(settings)
        must_prune = interval is not None and (now >= next_prune or settings != applied)
        if not must_prune and now < next_check:
            continue
        work = asyncio.create_task(
            asyncio.to_thread(_tidy, database, settings if must_prune else None, node, not was_complete, stop)
        )
        try:
            succeeded = await asyncio.shield(work)
        except asyncio.CancelledError:
            stop.set()
            await work
            raise
        next_check = time.monotonic() + _CHECK_SECONDS
        if must_prune and interval is not None:
            applied, was_complete = settings, succeeded
            next_prune = time.monotonic() + (interval if succeeded else min(interval, _CHECK_SECONDS))


def _tidy(database: Path, retention: Audit | None, node: str, is_thorough: bool, stop: threading.Event) -> bool:
    try:
        with closing(Deleter(database, stop)) as deleter:
            close_dead_runs(deleter.connection, database)
            if retention and any(pruned := prune(deleter, retention, node, is_thorough)):
                log.info("Retention deleted %d requests, and the content of %d more", *pruned)
    except (Stopped, sqlite3.Error, UserError, OSError) as error:
        if not stop.is_set():
            log.warning("The audit log could not be tidied, which will be tried again: %s", error)
        return False
    except Exception:
        log.exception("Tidying the audit log failed, and will be tried again")
        return False
    return True


def _interval(audit: Audit) -> float | None:
    days = [days for days in (audit.keep_days, audit.keep_bodies_days) if days is not None]
    return min(max(min(days) * _DAY / 10, 1), 3600) if days else None


def _cutoff(days: float) -> str:
    return timestamp(max(0, time.time() - days * _DAY))
