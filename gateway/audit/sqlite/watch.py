"""Watches the log's files and disk, and warns of trouble before commits fail."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from gateway.audit.sqlite.writing import SqliteStore
from gateway.audit.store import Condition

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 0.25
_LOW_DISK_BYTES = 2**30
_LOW_DISK_SHARE = 0.2  # for a disk so small that the figure above would always apply
_LARGE_WAL_BYTES = 128 * 2**20
_MARGIN = 1.1  # how much better a figure must get before its warning ends


class Watch:
    def __init__(self, store: SqliteStore) -> None:
        self.condition = store.inspect()
        self.warnings: set[str] = set()
        self.on_unwritable: list[Callable[[], None]] = []
        self._store = store
        self._thread = ThreadPoolExecutor(1, "audit-watch")  # the others may all be waiting for a lock
        self._task = asyncio.create_task(self._run())

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        self._thread.shutdown()

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            self.condition = await asyncio.get_running_loop().run_in_executor(self._thread, self._store.inspect)
            self._warn(self.condition)
            if self.condition.displacement or self.condition.is_full:
                for notify in self.on_unwritable:
                    notify()

    def _warn(self, condition: Condition) -> None:
        low = min(_LOW_DISK_BYTES, condition.disk_bytes * _LOW_DISK_SHARE)
        if self._begins("disk_low", condition.free_bytes < low * (_MARGIN if "disk_low" in self.warnings else 1)):
            log.warning(
                "The audit log's disk is nearly full: %.1f MB are free. Free some space, or run `gateway prune`",
                condition.free_bytes / 1e6,
            )
        if self._begins("wal_large", condition.wal_bytes > _LARGE_WAL_BYTES):
            log.warning(
                "The audit log's write-ahead log has grown to %.0f MB. It cannot shrink while a program keeps a read"
                " open on the database",
                condition.wal_bytes / 1e6,
            )

    def _begins(self, warning: str, applies: bool) -> bool:
        is_new = applies and warning not in self.warnings
        if applies:
            self.warnings.add(warning)
        else:
            self.warnings.discard(warning)
        return is_new
