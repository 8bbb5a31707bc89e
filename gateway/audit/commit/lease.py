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
- The heartbeat also ends the sessions that have stalled with a lock, and learns of the database's restarts.
- It carries the gateway's status to `node_status`, for the dashboard and the alerts.
- Its connection is the one on which the gateway hears notifications, and runs errands.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gateway.config.postgres_url import PostgresUrl
from gateway.core.jsonio import Json, dumps, loads
from gateway.db.connection import StoreError
from gateway.db.postgres.async_connection import AsyncConnection
from gateway.db.postgres.connection import store_errors

log = logging.getLogger(__name__)

LEASE_LOST = "GW001"  # a SQLSTATE
_TRUSTED_SECONDS = 9  # a little less than lease_length() in the database
_HEARTBEAT_SECONDS = 2
_RETRY_SECONDS = 0.5
_ANSWER_SECONDS = 4
_RENEW = "CALL committed(json_build_array(renew_run($1, $2), latest_restart()))"
_REPORT = "CALL committed(report_status($1, $2, $3))"


class Lease:
    def __init__(self, url: PostgresUrl, node: str) -> None:
        self.id = secrets.randbits(63)  # a sequence could give a number twice after a replica's promotion
        self.on_regained: list[Callable[[], None]] = []
        self.failure: StoreError | None = None  # why the latest renewal failed
        self.on_failure: list[Callable[[], None]] = []  # called whenever a heartbeat fails
        self.restart = 0  # the number of the database's latest
        self.connection = AsyncConnection(url, ("gateways", f"gateway_{self.id}"))  # no long commit delays it
        self._is_due = asyncio.Event()  # the heartbeat, before its time
        self.connection.on_lost = self._is_due.set
        self._session = 0  # of the connection, at the latest renewal
        self._node = node
        self._status: Callable[[], Json] | None = None
        self._turn = asyncio.Lock()
        self._trusted_until = 0.0
        self._heartbeat: asyncio.Task[None] | None = None

    @property
    def is_held(self) -> bool:
        return time.monotonic() < self._trusted_until

    async def begin(self) -> int:
        """Take the lease and keep it. Returns how many requests dead gateways had left running."""
        await self.renew()
        await self._end_stalled_sessions()  # there may be no other gateway to do it
        interrupted = await self._end_dead_runs()
        self._heartbeat = asyncio.create_task(self._keep())
        return interrupted

    def report(self, status: Callable[[], Json]) -> None:
        """From now on, with each heartbeat."""
        self._status = status
        self._is_due.set()

    async def renew(self) -> None:
        """Raises `StoreError` unless the lease is held afterwards."""
        sent_at = time.monotonic()
        try:
            had_row, restart = loads(await self.call(_RENEW, self.id, self._node))
        except StoreError as error:
            self.failure = error
            raise
        # After a failure, the lost answer may have been the one that said that the row had gone.
        is_same_session = (restart, self.connection.sessions) == (self.restart, self._session)
        is_regained = self._heartbeat is not None and not (had_row and is_same_session and self.failure is None)
        self.restart, self._session = restart, self.connection.sessions
        self._trusted_until, self.failure = sent_at + _TRUSTED_SECONDS, None
        if is_regained:
            if not had_row:
                log.warning("The other gateways had taken this one for dead. It holds its lease again")
            for notify in self.on_regained:
                notify()

    async def call(self, query: str, *values: object) -> Any:
        """The first column of a short statement. Raises `StoreError`."""
        async with self._turn:
            with store_errors():
                return next(iter(await self.connection.fetch_row(query, *values, seconds=_ANSWER_SECONDS)), None)

    async def end(self) -> None:
        if self._heartbeat:
            self._heartbeat.cancel()
            await asyncio.wait([self._heartbeat])
        self._trusted_until = 0
        with suppress(StoreError):  # the lease then runs out
            await self.call(_REPORT, self.id, self._node, None)
            await self.call("CALL committed(end_run($1))", self.id)
        self.connection.close()

    async def _keep(self) -> None:
        pause: float = _HEARTBEAT_SECONDS
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._is_due.wait()
            self._is_due.clear()
            try:
                await self.renew()
            except StoreError:
                pause = _RETRY_SECONDS
                for notify in self.on_failure:
                    notify()
                continue
            pause = _HEARTBEAT_SECONDS
            try:
                await self._end_stalled_sessions()
                if interrupted := await self._end_dead_runs():
                    log.warning("Another gateway has died, which interrupted %d requests", interrupted)
                if self._status:
                    await self.call(_REPORT, self.id, self._node, dumps(self._status()).decode())
            except StoreError as error:
                log.warning("The look for dead gateways failed, and will be tried again: %s", error)

    async def _end_stalled_sessions(self) -> None:
        if stalled := await self.call("SELECT end_stalled_sessions()"):
            log.warning("Ended %d database sessions that had stalled while holding a lock", stalled)

    async def _end_dead_runs(self) -> int:
        interrupted = 0
        while (count := await self.call("CALL committed(end_a_dead_run())")) is not None:
            interrupted += count
        return interrupted
