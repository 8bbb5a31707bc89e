"""Group commits: every request that is waiting for its row shares one transaction."""

import asyncio
import json
import logging
import time
from collections import Counter
from collections.abc import Callable

from gateway.audit.body import HEAVY_BYTES
from gateway.audit.commit import CommitInDoubt, Committer
from gateway.audit.events import Event
from gateway.audit.record import Record, timestamp
from gateway.core.jsonio import Json
from gateway.db.connection import StoreError, StoreUnavailable

log = logging.getLogger(__name__)

_LAZY_SECONDS = 0.1  # how long changes that nobody waits for may gather
_GATHERING_ITERATIONS = 6  # of the event loop
_GATHERING_SECONDS = 0.01
_RETRY_SECONDS = 0.5
_COUNT_SECONDS = 10  # how often refusals that got no row are summed up in an event
_REFUSED_BYTES_PER_KEY = 4 * 2**20
_REFUSED_PERIOD_SECONDS = 3600


class Writer:
    def __init__(self, committer: Committer) -> None:
        self.committer = committer
        self.failure: str | None = None
        self.failed_commits = 0
        self.unrecorded_total = 0
        self._loop = asyncio.get_running_loop()
        self._running: set[Record] = set()  # that may commit again at any moment
        self._dirty: dict[Record, None] = {}
        self._updates: dict[Record, None] = {}  # to rows that exist, which are cheaper in a batch of their own
        self._events: list[Event] = []
        self._waiters: list[asyncio.Future[bool]] = []
        self._unrecorded: dict[str, int] = {}
        self._oldest: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._is_flush_due = False
        self._slow_commit: asyncio.Task[None] | None = None
        self._heavy_saves: set[asyncio.Task[bool]] = set()
        self._is_closed = False
        self._is_failure_expected = False
        self.refusals = RefusalQuota(self.add_event)
        committer.watch(self._expect_failure)

    @property
    def lag_seconds(self) -> float:
        """How long the oldest unwritten change has waited."""
        return 0 if self._oldest is None else time.monotonic() - self._oldest

    @property
    def troubles(self) -> list[str]:
        """A word for each thing that is wrong with the log. They give away no path, so anyone may see them."""
        return (["unwritable"] if self.failure else []) + self.committer.troubles

    def save(self, record: Record) -> None:
        """Write the record soon. There is nothing to await, so a cancellation cannot skip it."""
        if record.outcome != "running":
            self._running.discard(record)
        elif record.body and record.body.weight > HEAVY_BYTES:
            self._heavy_saves.add(task := self._loop.create_task(self.commit(record)))
            task.add_done_callback(self._heavy_saves.discard)
            return
        if record.is_lost:
            return
        if record.seq is None and record.outcome != "running":
            self._include_updates()  # so that a refusal never shows before the end of an earlier request
        (self._dirty if record.seq is None else self._updates)[record] = None
        self._flush_later(_LAZY_SECONDS)

    async def commit(self, record: Record) -> bool:
        """Write the record now, and say whether it is safely in the log."""
        if record.body and record.body.weight > HEAVY_BYTES and not (self.failure or self._is_closed):
            await self.committer.store_ahead(record.body)
        if record.is_lost:
            return False
        self._updates.pop(record, None)
        has_company = len(self._running) > (record in self._running)
        if record.outcome == "running":
            self._running.add(record)
        if not has_company and self._commit_alone(record):
            return True
        self._dirty[record] = None
        return await self.commit_pending() and not record.is_lost

    def commit_pending(self) -> asyncio.Future[bool]:
        """Whether the next commit succeeds. It takes every event so far."""
        self._waiters.append(waiter := self._loop.create_future())
        self._flush_soon()
        return waiter

    def add_event(self, kind: str, detail: Json) -> None:
        # A path or an environment variable can hold bytes that are not UTF-8, which no store takes.
        detail = json.loads(json.dumps(detail, ensure_ascii=False).encode(errors="replace"))
        self._events.append(Event(timestamp(), kind, detail))
        self._flush_soon()

    def count_unrecorded(self, reason: str) -> None:
        if not self._unrecorded:
            self._loop.call_later(_COUNT_SECONDS, self._flush_soon)
        self._unrecorded[reason] = self._unrecorded.get(reason, 0) + 1
        self.unrecorded_total += 1

    async def close(self, is_complete: bool, is_out_of_time: Callable[[], bool] = lambda: True) -> int:
        """Keeps trying to write what is left, until time is up. Returns how many ends and events were lost."""
        self._is_closed = True
        if self._timer:
            self._timer.cancel()
        for task in self._heavy_saves:
            task.cancel()  # their requests' ends have been saved since
        if self._slow_commit:
            await self._slow_commit
        self._include_updates()
        await self._commit_slowly(*self._take(), is_failing=False)
        while self._count_unwritten() and not is_out_of_time() and "displaced" not in self.troubles:
            await asyncio.sleep(_RETRY_SECONDS)
            await self._commit_slowly(*self._take(), is_failing=True)
        await self.committer.close(is_complete and not self.failure)
        return self._count_unwritten()

    def _count_unwritten(self) -> int:
        """The `stop` event is not worth waiting for: its absence says only that the log could not be written."""
        return len(self._dirty) + len(self._unrecorded) + sum(event.kind != "stop" for event in self._events)

    def _expect_failure(self) -> None:
        """An idle gateway must find out too that it could not write."""
        if not self._is_failure_expected:
            self._is_failure_expected = True
            self._flush()

    def _commit_alone(self, record: Record) -> bool:
        """With no other request to share a commit with, there is no reason to wait."""
        if self._slow_commit or self._is_closed or self._has_work() or not self.committer.commit_at_once((record,), ()):
            return False
        if not self._updates:
            self._oldest = None
        return True

    def _flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call_soon(self._gather, _GATHERING_ITERATIONS, time.monotonic() + _GATHERING_SECONDS)

    def _gather(self, iterations: int, deadline: float) -> None:
        """Let requests that are already arriving join the commit. An idle loop iterates in microseconds."""
        if iterations and time.monotonic() < deadline:
            self._loop.call_soon(self._gather, iterations - 1, deadline)
        else:
            self._flush()

    def _flush_later(self, seconds: float) -> None:
        if self._oldest is None:
            self._oldest = time.monotonic()
        if self._timer is None and not self._is_closed:
            self._timer = self._loop.call_later(seconds, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._include_updates()
        self._flush()

    def _include_updates(self) -> None:
        self._dirty |= self._updates
        self._updates = {}

    def _flush(self) -> None:
        self._is_flush_due = False
        if self._slow_commit or self._is_closed or not self._has_work():
            return
        records, events, waiters = self._take()
        if not (self.failure or self._is_failure_expected) and self.committer.commit_at_once(records, events):
            self._succeed(waiters)
        else:
            self._slow_commit = self._loop.create_task(
                self._commit_slowly(records, events, waiters, bool(self.failure))
            )

    def _has_work(self) -> bool:
        must_try = self.failure or self._is_failure_expected
        return bool(self._dirty or self._events or self._waiters or self._unrecorded or must_try)

    def _take(self) -> tuple[list[Record], list[Event], list[asyncio.Future[bool]]]:
        batch = list(self._dirty), self._events, self._waiters
        self._dirty, self._events, self._waiters = {}, [], []
        if self._unrecorded:
            now = timestamp()
            batch[1].extend(
                Event(now, "unrecorded", {"count": n, "reason": why}) for why, n in self._unrecorded.items()
            )
            self._unrecorded = {}
        return batch

    async def _commit_slowly(
        self, records: list[Record], events: list[Event], waiters: list[asyncio.Future[bool]], is_failing: bool
    ) -> None:
        try:
            unwritable = await self._write(records, events, is_failing)
        except StoreError as error:
            self._fail(error, records, events, waiters)
        else:
            for record in unwritable:
                self._lose(record, "unwritable_value")
            self._succeed(waiters)
        self._slow_commit = None
        if self._waiters:
            self._flush_soon()
        elif self._has_work():
            self._flush_later(_RETRY_SECONDS if self.failure else _LAZY_SECONDS)

    async def _write(self, records: list[Record], events: list[Event], is_failing: bool) -> list[Record]:
        """Returns the records that hold a value which the store will not take. Raises only `StoreError`."""
        try:
            await self.committer.commit(records, events, is_failing)
        except CommitInDoubt:
            events.clear()
            for record in records:
                record.is_in_doubt = True
            raise
        except StoreUnavailable:
            raise
        except Exception as error:
            if not records:
                raise StoreUnavailable(str(error)) from error  # no value of a request is to blame
            if len(records) == 1 and not events:
                log.exception("AUDIT RECORD LOST: %s could not be written", records[0].id)
                return records
            unwritable = [bad for record in records for bad in await self._write([record], [], is_failing)]
            await self._write([], events, is_failing)
            return unwritable
        return []

    def _succeed(self, waiters: list[asyncio.Future[bool]]) -> None:
        if self.failure:
            log.warning("The audit log can be written again")
            self.failure = None
        self._is_failure_expected = False
        self._oldest = time.monotonic() if self._dirty or self._updates else None
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(True)

    def _fail(
        self, error: StoreError, records: list[Record], events: list[Event], waiters: list[asyncio.Future[bool]]
    ) -> None:
        if self.failure != str(error):
            log.critical("THE AUDIT LOG CANNOT BE WRITTEN: %s", error)
        self.failure = str(error)
        self.failed_commits += 1
        for event in events:
            if event.kind == "unrecorded":
                reason = event.detail["reason"]
                self._unrecorded[reason] = self._unrecorded.get(reason, 0) + event.detail["count"]
            else:
                self._events.append(event)
        # Rows that exist, or may, are finished later. New ones are only counted, so that memory stays bounded.
        for record in records:
            if record.seq is None and not record.is_in_doubt:
                self._lose(record, "log_unwritable")
            else:
                self._dirty[record] = None
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(False)

    def _lose(self, record: Record, reason: str) -> None:
        record.is_lost, record.body = True, None
        self._dirty.pop(record, None)
        self.count_unrecorded(reason)


class RefusalQuota:
    """Bounds the content kept of requests that no upstream got. They cost a client nothing, so no limit slows them."""

    def __init__(self, add_event: Callable[[str, Json], None]) -> None:
        self._add_event = add_event
        self._period_end = 0.0
        self._kept: Counter[tuple[str | None, str | None]] = Counter()
        self._reported: set[str | None] = set()

    def take(self, key_name: str | None, person: str | None, size: int) -> bool:
        """Whether this many more bytes may be kept. People share a key's name, but each has their own quota."""
        if (now := time.monotonic()) >= self._period_end:
            self._period_end = now + _REFUSED_PERIOD_SECONDS
            self._kept.clear()
            self._reported.clear()
        if self._kept[key_name, person] + size <= _REFUSED_BYTES_PER_KEY:
            self._kept[key_name, person] += size
            return True
        if key_name not in self._reported:
            self._reported.add(key_name)
            self._add_event("content_dropped", {"key": key_name})
        return False
