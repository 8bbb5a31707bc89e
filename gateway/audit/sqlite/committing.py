"""Commits batches of records to SQLite without holding up the event loop.

A small commit in WAL mode only copies bytes to the system's cache, which costs less than handing it to a thread, so
it runs on the event loop. Whatever can wait for the disk or for a lock runs on a thread.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from gateway.audit.record import Record
from gateway.audit.sqlite.watch import Watch
from gateway.audit.sqlite.writing import SqliteStore
from gateway.audit.store import Condition, Event, Spend

_LOCK_TIMEOUT_SECONDS = 3
_MAX_INLINE_BYTES = 4 * 2**20
_BYTES_PER_PIECE = 2048  # that take as long to write as a new piece's row and its place in the index


class SqliteCommitter:
    def __init__(self, store: SqliteStore, sync: str) -> None:
        self.interrupted_at_start = store.interrupted_at_start
        self._store = store
        self._commits_wait_for_disk = sync == "full"
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "audit")
        self._checkpoint: asyncio.Future[None] | None = None
        self._watch = Watch(store)

    @property
    def condition(self) -> Condition | None:
        return self._watch.condition

    @property
    def troubles(self) -> list[str]:
        return (["displaced"] if self._watch.condition.displacement else []) + sorted(self._watch.warnings)

    def watch(self, expect_failure: Callable[[], None]) -> None:
        self._watch.on_unwritable.append(expect_failure)

    async def spend_since(self, day: str) -> Iterable[Spend]:
        return self._store.spend_since(day)

    def commit_at_once(self, records: Sequence[Record], events: Sequence[Event]) -> bool:
        size = 0
        for record in records:
            body = record.body
            size += body.size + _BYTES_PER_PIECE * len(body.pieces) if body else len(record.reply_json or b"")
        if self._is_checkpoint_due() or self._commits_wait_for_disk or size > _MAX_INLINE_BYTES:
            return False
        try:
            self._store.write(records, events, 0)
        except Exception:
            return False  # `commit` finds out why
        return True

    async def commit(self, records: Sequence[Record], events: Sequence[Event], is_failing: bool) -> None:
        checkpoint = is_failing  # on a full disk, it frees the WAL's space for reuse
        if self._checkpoint and self._checkpoint.done():
            checkpoint, self._checkpoint = True, None

        def write() -> None:
            if checkpoint:
                self._store.checkpoint()
            self._store.write(records, events, 0 if is_failing else _LOCK_TIMEOUT_SECONDS)

        await self._loop.run_in_executor(self._thread, write)

    async def close(self, is_complete: bool) -> None:
        await self._watch.close()
        if self._checkpoint:
            await self._checkpoint
        self._store.close(is_complete)
        self._thread.shutdown()

    def _is_checkpoint_due(self) -> bool:
        """The WAL starts again only after a checkpoint that no commit overlaps. One beside them keeps that short."""
        if self._checkpoint is None and self._store.is_checkpoint_due:
            self._checkpoint = self._loop.run_in_executor(None, self._store.checkpoint)
        return self._checkpoint is not None and self._checkpoint.done()
