"""Commits batches of records to SQLite without holding up the event loop.

A small commit in WAL mode only copies bytes to the system's cache, which costs less than handing it to a thread, so
it runs on the event loop. Whatever can wait for the disk or for a lock runs on a thread.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from gateway.audit.body import HEAVY_BYTES, Body
from gateway.audit.commit import FileStatus
from gateway.audit.commit.sqlite_writes import SqliteWrites
from gateway.audit.events import Event
from gateway.audit.record import Record
from gateway.config.schema import Audit
from gateway.db.connection import StoreError

log = logging.getLogger(__name__)

_LOCK_TIMEOUT_SECONDS = 3
_GIVE_WAY_SECONDS = 0.02  # to the requests that have waited behind a long transaction, and need two commits each
_WATCH_SECONDS = 0.25
_LOW_DISK_BYTES = 2**30
_LOW_DISK_SHARE = 0.2  # for a disk so small that the figure above would always apply
_LARGE_WAL_BYTES = 128 * 2**20
_MARGIN = 1.1  # how much better a figure must get before its warning ends


async def open_committer(audit: Audit, node: str) -> "SqliteCommitter":
    assert isinstance(audit.database, Path)
    return SqliteCommitter(SqliteWrites(audit.database, audit.sync, node, audit.seal_key), audit.sync)


class SqliteCommitter:
    def __init__(self, writes: SqliteWrites, sync: str) -> None:
        self.interrupted_at_start = writes.interrupted_at_start
        self.run = writes.run
        self._writes = writes
        self._commits_wait_for_disk = sync == "full"
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "audit")
        self._checkpoint: asyncio.Future[None] | None = None
        self._storing_ahead = asyncio.Lock()
        self._step: Future[None] | None = None  # the latest of that work. It can outlast its request
        self._watch = _DiskWatch(writes)

    @property
    def file_status(self) -> FileStatus | None:
        return self._watch.status

    @property
    def troubles(self) -> list[str]:
        return (["displaced"] if self._watch.status.displacement else []) + sorted(self._watch.warnings)

    def watch(self, expect_failure: Callable[[], None]) -> None:
        self._watch.on_unwritable.append(expect_failure)

    def commit_at_once(self, records: Sequence[Record], events: Sequence[Event]) -> bool:
        if self._step and not self._step.done():
            return False
        size = 0
        for record in records:
            size += record.body.weight if record.body else len(record.reply_json or b"")
        if self._is_checkpoint_due() or self._commits_wait_for_disk or size > HEAVY_BYTES:
            return False
        try:
            self._writes.write(records, events, 0)
        except Exception:
            return False  # `commit` finds out why
        return True

    async def commit(self, records: Sequence[Record], events: Sequence[Event], is_failing: bool) -> None:
        write = partial(self._writes.write, records, events, 0 if is_failing else _LOCK_TIMEOUT_SECONDS)
        # On a full disk, a checkpoint frees the WAL's space for reuse.
        await asyncio.wrap_future(self._submit(write, checkpoint=is_failing))

    async def store_ahead(self, body: Body) -> None:
        with suppress(StoreError):  # the row's commit finds out whether it matters
            for step in self._writes.steps_ahead_of(body):
                async with self._storing_ahead:
                    if self._checkpoint:  # the one that follows it would have to copy this too, while others wait
                        await asyncio.wait([self._checkpoint])
                    self._step = self._submit(partial(self._writes.write_ahead, step, _LOCK_TIMEOUT_SECONDS))
                    await asyncio.shield(asyncio.wrap_future(self._step))  # so that the latest is the last to end
                    await asyncio.sleep(_GIVE_WAY_SECONDS)

    async def close(self, is_complete: bool) -> None:
        await self._watch.close()
        if self._checkpoint:
            await self._checkpoint
        self._thread.shutdown()
        self._writes.close(is_complete)

    def _submit(self, write: Callable[[], None], checkpoint: bool = False) -> Future[None]:
        if self._checkpoint and self._checkpoint.done():
            checkpoint, self._checkpoint = True, None

        def work() -> None:
            if checkpoint:
                self._writes.checkpoint()
            write()

        return self._thread.submit(work)

    def _is_checkpoint_due(self) -> bool:
        """The WAL starts again only after a checkpoint that no commit overlaps. One beside them keeps that short."""
        if self._checkpoint is None and self._writes.is_checkpoint_due:
            self._checkpoint = self._loop.run_in_executor(None, self._writes.checkpoint)
        return self._checkpoint is not None and self._checkpoint.done()


class _DiskWatch:
    """Warns of trouble with the log's files and disk before commits fail."""

    def __init__(self, writes: SqliteWrites) -> None:
        self.status = writes.inspect()
        self.warnings: set[str] = set()
        self.on_unwritable: list[Callable[[], None]] = []
        self._writes = writes
        self._thread = ThreadPoolExecutor(1, "audit-watch")  # the others may all be waiting for a lock
        self._task = asyncio.create_task(self._run())

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        self._thread.shutdown()

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            self.status = await asyncio.get_running_loop().run_in_executor(self._thread, self._writes.inspect)
            self._warn(self.status)
            if self.status.displacement or self.status.is_full:
                for notify in self.on_unwritable:
                    notify()

    def _warn(self, status: FileStatus) -> None:
        low = min(_LOW_DISK_BYTES, status.disk_bytes * _LOW_DISK_SHARE)
        if self._begins("disk_low", status.free_bytes < low * (_MARGIN if "disk_low" in self.warnings else 1)):
            log.warning(
                "The audit log's disk is nearly full: %.1f MB are free. Free some space, or run `gateway prune`",
                status.free_bytes / 1e6,
            )
        if self._begins("wal_large", status.wal_bytes > _LARGE_WAL_BYTES):
            log.warning(
                "The audit log's write-ahead log has grown to %.0f MB. It cannot shrink while a program keeps a read"
                " open on the database",
                status.wal_bytes / 1e6,
            )

    def _begins(self, warning: str, applies: bool) -> bool:
        is_new = applies and warning not in self.warnings
        if applies:
            self.warnings.add(warning)
        else:
            self.warnings.discard(warning)
        return is_new
