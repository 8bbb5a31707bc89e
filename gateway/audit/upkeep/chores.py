"""What a serving gateway does to its log in the background: dead gateways' requests, retention, and the index."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pkgutil import resolve_name

from gateway.audit.end_users import disabled_digests
from gateway.audit.runs import close_dead_runs
from gateway.audit.spend import Spend
from gateway.audit.upkeep.tidying import tidy
from gateway.config.schema import Audit
from gateway.core.errors import UserError
from gateway.db.connection import Connection, StoreError
from gateway.db.pool import Pool

log = logging.getLogger(__name__)

_DAY = 86400
_TICK_SECONDS = 0.5
_CHECK_SECONDS = 30  # between looks for dead gateways, and before another try after a failure
_QUIET_CHECK_SECONDS = 1
_QUIET_CHECKS = 2  # in a row, before indexing begins
_REST_SECONDS = 10  # between looks at an index that was up to date
_INDEX_RETRY_SECONDS = 60
_BUSY_SHARE = 0.6  # of a core, above which requests leave no time for indexing
_WATCH_SECONDS = 2
_ANSWER_SECONDS = 5
_BATCH_WORK = """
    SELECT EXISTS (SELECT 1 FROM batch WHERE ended_at IS NULL),
        EXISTS (SELECT 1 FROM batch_file WHERE expires_at <= :now)
"""


async def run_chores(pool: Pool, audit: Callable[[], Audit], node: str, on_spend: Callable[[Spend], None]) -> None:
    """Runs until cancelled. `audit` gives the settings in force, so that a reload takes effect.

    `on_spend` is told what the requests of a dead gateway were charged.
    """
    async with asyncio.TaskGroup() as chores:
        chores.create_task(_keep_indexed(pool, audit))
        chores.create_task(_add_earlier_tool_calls(pool, audit().seal_key))
        chores.create_task(_keep_up(pool, audit, node, on_spend))


async def _keep_up(pool: Pool, audit: Callable[[], Audit], node: str, on_spend: Callable[[Spend], None]) -> None:
    applied, was_complete = None, False
    next_prune, next_check = 0.0, time.monotonic() + _CHECK_SECONDS

    async def look_after(retention: Audit | None) -> None:
        nonlocal was_complete
        if retention:
            await pool.chore(lambda db: db.make_room())
        for spend in (await pool.chore(close_dead_runs)).spend:
            on_spend(spend)
        await pool.chore(tidy)
        if retention:
            is_thorough, was_complete = not was_complete, False  # which it stays if this fails
            was_complete = await pool.chore(_prune, retention, node, is_thorough)

    await _succeeds(pool.chore(_follow_up_erasures), "Responses that hold an erased turn could not be looked for")
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        settings, now = audit(), time.monotonic()
        interval = _pruning_interval(settings)
        must_prune = interval is not None and (now >= next_prune or settings != applied)
        if (not must_prune and now < next_check) or pool.is_displaced:
            continue
        failure = "Upkeep of the audit log failed, and will be tried again"
        succeeded = await _succeeds(look_after(settings if must_prune else None), failure)
        next_check = time.monotonic() + _CHECK_SECONDS
        if must_prune and interval is not None:
            applied = settings
            next_prune = time.monotonic() + (interval if succeeded else min(interval, _CHECK_SECONDS))


def _follow_up_erasures(db: Connection) -> None:
    if db.value("SELECT EXISTS (SELECT 1 FROM event WHERE kind = 'erase')"):
        resolve_name("gateway.audit.upkeep.later_responses:catch_up")(db)


def _pruning_interval(audit: Audit) -> float | None:
    return min(max(audit.content_days * _DAY / 10, 1), 3600) if audit.content_days < math.inf else None


def _prune(db: Connection, audit: Audit, node: str, is_thorough: bool) -> bool:
    """Deleting is loaded only where retention is set. Returns whether nothing is left to finish."""
    pruned = resolve_name("gateway.audit.upkeep.retention:prune")(db, audit, node, audit.seal_key, is_thorough)
    if pruned.requests or pruned.bodies:
        log.info("Retention deleted %d requests, and the content of %d more", pruned.requests, pruned.bodies)
    for copy in pruned.copies:
        log.info("Retention deleted %s, a copy made before an upgrade", copy)
    if not pruned.is_complete:
        log.warning("Retention will clear its scraps later: another program holds a read open, or auto_vacuum is off")
    return bool(pruned.is_complete)


async def watch_log(
    pool: Pool,
    on_disabled: Callable[[frozenset[str]], None],
    on_unfinished: Callable[[], None],
    on_expired: Callable[[], None],
) -> None:
    """For disabled users, unfinished batches and expired files. Until there are any, this look is all they cost."""

    def look(db: Connection) -> tuple[frozenset[str], tuple[int, ...]]:
        return disabled_digests(db), db.rows(_BATCH_WORK, now=int(time.time()))[0]

    while True:
        with suppress(StoreError, TimeoutError):  # the other chores report it
            async with asyncio.timeout(_ANSWER_SECONDS):
                disabled, (has_unfinished, has_expired) = await pool.read(look)
            on_disabled(disabled)
            if has_unfinished:
                on_unfinished()
            if has_expired:
                on_expired()
        await asyncio.sleep(_WATCH_SECONDS)


async def _add_earlier_tool_calls(pool: Pool, seal_key: str | None) -> None:
    """After an upgrade. It works only for a part of the time, so that requests go on."""
    is_done = False

    def step(db: Connection) -> None:
        nonlocal is_done
        is_done = db.value("SELECT count(*) FROM tool_call_backlog") == 0
        if not is_done:
            resolve_name("gateway.audit.upkeep.earlier_tool_calls:catch_up")(db, seal_key, _TICK_SECONDS / 2)

    while not (is_done or pool.is_displaced):
        await asyncio.sleep(_TICK_SECONDS)
        if not await _succeeds(pool.chore(step), "Listing older requests' tool calls failed, and will be tried again"):
            await asyncio.sleep(_CHECK_SECONDS)


async def _keep_indexed(pool: Pool, audit: Callable[[], Audit]) -> None:
    failure = "Indexing the audit log failed, and will be tried again. Searches still work"

    def is_unwanted() -> bool:
        return pool.is_displaced or not audit().search_index

    while True:
        await _until_quiet()
        succeeded = is_unwanted() or await _succeeds(pool.chore(_index, is_unwanted), failure)
        await asyncio.sleep(_REST_SECONDS if succeeded else _INDEX_RETRY_SECONDS)


def _index(db: Connection, is_unwanted: Callable[[], bool]) -> None:
    """It is loaded only now, so that the start does not wait for it."""
    resolve_name("gateway.audit.search.building:catch_up_while_idle")(db, _BUSY_SHARE, is_unwanted)


async def _until_quiet() -> None:
    quiet_checks = 0
    while quiet_checks < _QUIET_CHECKS:
        began, used = time.monotonic(), time.process_time()
        await asyncio.sleep(_QUIET_CHECK_SECONDS)
        is_quiet = time.process_time() - used < _BUSY_SHARE * (time.monotonic() - began)
        quiet_checks = quiet_checks + 1 if is_quiet else 0


async def _succeeds(work: Awaitable[object], failure: str) -> bool:
    try:
        await work
    except (StoreError, UserError, OSError) as error:
        log.warning("%s: %s", failure, error)
        return False
    except Exception:
        log.exception(failure)
        return False
    return True
