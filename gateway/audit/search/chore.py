"""Keeps the index up to date in the background, with the processor time that requests leave."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable

from gateway.audit.opening import open_index
from gateway.audit.store import StoreError
from gateway.config.database import Database
from gateway.core.errors import UserError

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_QUIET_TICKS = 2  # before indexing begins
_REST_SECONDS = 10  # between looks at a log that was up to date
_RETRY_SECONDS = 60
_BUSY_SHARE = 0.6  # of a core
_WINDOW_SECONDS = 0.25
_NOTICEABLE_SECONDS = 0.0001


async def run_indexing(database: Database, is_same_log: Callable[[], bool]) -> None:
    """Runs until cancelled."""
    stop = threading.Event()
    while True:
        await _until_quiet()
        rest = _REST_SECONDS
        if is_same_log():
            work = asyncio.create_task(asyncio.to_thread(_catch_up, database, is_same_log, stop))
            try:
                rest = _REST_SECONDS if await asyncio.shield(work) else _RETRY_SECONDS
            except asyncio.CancelledError:
                stop.set()
                await work
                raise
        await asyncio.sleep(rest)


async def _until_quiet() -> None:
    quiet_ticks = 0
    while quiet_ticks < _QUIET_TICKS:
        began, used = time.monotonic(), time.process_time()
        await asyncio.sleep(_TICK_SECONDS)
        is_quiet = time.process_time() - used < _BUSY_SHARE * (time.monotonic() - began)
        quiet_ticks = quiet_ticks + 1 if is_quiet else 0


def _catch_up(database: Database, is_same_log: Callable[[], bool], stop: threading.Event) -> bool:
    try:
        from gateway.audit.search.building import catch_up  # here, so that the start does not wait for it

        with open_index(database, stop) as store:
            catch_up(store, _Pace(stop, is_same_log).breathe)
    except _PutOff:
        pass
    except (StoreError, UserError, OSError) as error:
        if not stop.is_set():
            log.warning("Indexing the audit log failed, and will be tried again. Searches still work: %s", error)
        return False
    except Exception:
        log.exception("Indexing the audit log failed, and will be tried again. Searches still work")
        return False
    return True


class _PutOff(Exception):
    """Requests need the processor, or another file has taken the log's place."""


class _Pace:
    """Watches, from the indexing thread, how much the process's other threads work."""

    def __init__(self, stop: threading.Event, is_same_log: Callable[[], bool]) -> None:
        self._stop = stop
        self._is_same_log = is_same_log
        self._resumed_at = self._window_began = time.monotonic()
        self._used = self._used_before_window = self._used_by_others()

    def breathe(self) -> None:
        """Python runs one thread at a time, so while requests arrive, they get two thirds of it."""
        now, used = time.monotonic(), self._used_by_others()
        if now > self._window_began + _WINDOW_SECONDS:
            is_busy = used - self._used_before_window > _BUSY_SHARE * (now - self._window_began)
            if is_busy or not self._is_same_log():
                raise _PutOff
            self._window_began, self._used_before_window = now, used
        is_wanted = used - self._used > _NOTICEABLE_SECONDS
        if self._stop.wait(min(2 * (now - self._resumed_at), _WINDOW_SECONDS) if is_wanted else 0):
            raise StoreError("stopped")
        self._resumed_at, self._used = time.monotonic(), used

    @staticmethod
    def _used_by_others() -> float:
        return time.process_time() - time.thread_time()
