"""The log's background chores: `keep_days` and `keep_bodies_days`, the requests of dead gateways, and the index."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable

from gateway.audit.opening import open_upkeep
from gateway.audit.search.chore import run_indexing
from gateway.audit.store import Spend, StoreError, Upkeep
from gateway.config.schema import Audit
from gateway.core.errors import UserError

log = logging.getLogger(__name__)

_DAY = 86400
_TICK_SECONDS = 0.5
_CHECK_SECONDS = 30  # between looks for dead gateways, and before another try after a failure


async def run_retention(
    audit: Callable[[], Audit], node: str, on_spend: Callable[[Spend], None] = lambda spend: None
) -> None:
    """Runs until cancelled. `audit` gives the settings in force, so that a reload takes effect.

    `on_spend` is told what the requests of a dead gateway were charged.
    """
    stop = threading.Event()
    upkeep = open_upkeep(audit().database, stop, audit().seal_key)
    opened = upkeep.identity()

    def is_same_log() -> bool:
        """A file that has taken the log's place is not this gateway's to change."""
        return upkeep.identity() == opened

    async with asyncio.TaskGroup() as chores:
        chores.create_task(run_indexing(audit().database, is_same_log))
        chores.create_task(_keep_up(upkeep, is_same_log, stop, audit, node, on_spend))


async def _keep_up(
    upkeep: Upkeep,
    is_same_log: Callable[[], bool],
    stop: threading.Event,
    audit: Callable[[], Audit],
    node: str,
    on_spend: Callable[[Spend], None],
) -> None:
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
        if not is_same_log():
            continue
        spend: list[Spend] = []
        retention = settings if must_prune else None
        work = asyncio.create_task(asyncio.to_thread(_run_once, upkeep, retention, node, not was_complete, stop, spend))
        try:
            succeeded = await asyncio.shield(work)
        except asyncio.CancelledError:
            stop.set()
            await work
            raise
        for each in spend:
            on_spend(each)
        next_check = time.monotonic() + _CHECK_SECONDS
        if must_prune and interval is not None:
            applied, was_complete = settings, succeeded
            next_prune = time.monotonic() + (interval if succeeded else min(interval, _CHECK_SECONDS))


def _run_once(
    upkeep: Upkeep, retention: Audit | None, node: str, is_thorough: bool, stop: threading.Event, spend: list[Spend]
) -> bool:
    """Adds to `spend`, also where the pruning then fails."""
    try:
        if retention:
            upkeep.make_room()
        spend += upkeep.close_dead_runs()
        upkeep.tidy()
        if retention and any(pruned := upkeep.prune(retention, node, is_thorough)):
            log.info("Retention deleted %d requests, and the content of %d more", *pruned)
    except (StoreError, UserError, OSError) as error:
        if not stop.is_set():
            log.warning("Upkeep of the audit log failed, and will be tried again: %s", error)
        return False
    except Exception:
        log.exception("Upkeep of the audit log failed, and will be tried again")
        return False
    return True


def _interval(audit: Audit) -> float | None:
    days = [days for days in (audit.keep_days, audit.keep_bodies_days) if days is not None]
    return min(max(min(days) * _DAY / 10, 1), 3600) if days else None
