"""A gateway's lease: its row in `run`, which a heartbeat renews by the database's clock.

- A process has one `id` for life. Whatever must die with it refers to `run (id)` with ON DELETE CASCADE.
- The lease is held for exactly as long as the row exists. So a statement that grants something needs no check but
  that foreign key; `write_batch` raises LEASE_LOST instead.
- Every gateway's heartbeat ends the runs that have not been renewed for 10 seconds. One transaction deletes the row,
  and with it what refers to it, marks the run's requests `interrupted`, and adds their cost to `spend`. That happens
  within 12 seconds of a death. A clean stop does the same at once.
- After the database was away, runs that have not been renewed since are spared for 15 seconds.
- A gateway that finds its row gone, as after being frozen, inserts it again with the same id. What referred to it
  stays gone, so `on_regained` is called, for its owners to put back what running requests still hold. It is
  also called where that may have happened unseen, so putting back must be harmless where nothing was lost.
- `is_held` is this process's own, cautious view: while it is true, nobody can have ended the run. Where it is false,
  await `renew` before starting anything.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from gateway.config.postgres_url import PostgresUrl
from gateway.db.connection import StoreError
from gateway.db.postgres.async_connection import AsyncConnection, store_errors

log = logging.getLogger(__name__)

LEASE_LOST = "GW001"  # a SQLSTATE
_TRUSTED_SECONDS = 9  # a little less than lease_length() in the database
_HEARTBEAT_SECONDS = 2
_RETRY_SECONDS = 0.5
_ANSWER_SECONDS = 4


class Lease:
    def __init__(self, url: PostgresUrl, node: str) -> None:
        self.id = secrets.randbits(63)  # a sequence could give a number twice after a replica's promotion
        self.on_regained: list[Callable[[], None]] = []
        self.failure: StoreError | None = None  # why the latest renewal failed
        self.on_failure: list[Callable[[], None]] = []  # called whenever a heartbeat fails
        self._node = node
        self._connection = AsyncConnection(url)  # its own, so that no long commit delays a heartbeat
        self._turn = asyncio.Lock()
        self._trusted_until = 0.0
        self._heartbeat: asyncio.Task[None] | None = None

    @property
    def is_held(self) -> bool:
        return time.monotonic() < self._trusted_until

    async def begin(self) -> int:
        """Take the lease and keep it. Returns how many requests dead gateways had left running."""
        await self.renew()
        interrupted = await self._end_dead_runs()
        self._heartbeat = asyncio.create_task(self._keep())
        return interrupted

    async def renew(self) -> None:
        """Raises `StoreError` unless the lease is held afterwards."""
        sent_at = time.monotonic()
        try:
            had_row = await self._call("SELECT renew_run($1, $2)", self.id, self._node)
        except StoreError as error:
            self.failure = error
            raise
        # After a failure, the database may have crashed, or the lost answer may have been the one that said so.
        is_regained = self._heartbeat is not None and (not had_row or self.failure is not None)
        self._trusted_until, self.failure = sent_at + _TRUSTED_SECONDS, None
        if is_regained:
            if not had_row:
                log.warning("The other gateways had taken this one for dead. It holds its lease again")
            for notify in self.on_regained:
                notify()

    async def end(self) -> None:
        if self._heartbeat:
            self._heartbeat.cancel()
            await asyncio.wait([self._heartbeat])
        self._trusted_until = 0
        with suppress(StoreError):  # the lease then runs out
            await self._call("SELECT end_run($1)", self.id)
        self._connection.close()

    async def _keep(self) -> None:
        pause: float = _HEARTBEAT_SECONDS
        while True:
            await asyncio.sleep(pause)
            try:
                await self.renew()
            except StoreError:
                pause = _RETRY_SECONDS
                for notify in self.on_failure:
                    notify()
                continue
            pause = _HEARTBEAT_SECONDS
            try:
                if interrupted := await self._end_dead_runs():
                    log.warning("Another gateway has died, which interrupted %d requests", interrupted)
            except StoreError as error:
                log.warning("The look for dead gateways failed, and will be tried again: %s", error)

    async def _end_dead_runs(self) -> int:
        interrupted = 0
        while (count := await self._call("SELECT end_a_dead_run()")) is not None:
            interrupted += count
        return interrupted

    async def _call(self, query: str, *values: object) -> int | None:
        async with self._turn:
            with store_errors():
                answer: int | None = (await self._connection.fetch_row(query, *values, seconds=_ANSWER_SECONDS))[0]
        return answer
