"""Keeps the database in step with something that this gateway holds, in rounds of one statement each.

Whatever gathers during a round goes in the next. A statement is a whole transaction, so a gateway that freezes holds
no lock. After any doubt (a lost answer, a lost lease, the database's restart) the next round is a *reclaim*: it says
all that the gateway holds, in place of what the database had. A reclaim begins a new epoch, and the database refuses
statements of an earlier one. So nothing leaks, and nothing needs to know whether a lost round was committed.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from typing import Any

from gateway.audit.commit.lease import LEASE_LOST, Lease
from gateway.config.postgres_url import PostgresUrl
from gateway.core.alarm import Alarm
from gateway.core.errors import ApiError
from gateway.core.jsonio import dumps, loads
from gateway.db.connection import StoreError, StoreUnavailable
from gateway.db.postgres.async_connection import AsyncConnection
from gateway.db.postgres.connection import DRIVER_ERRORS, as_store_error

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 5
_RETRY_SECONDS = 0.5


class Channel(ABC):
    statement: str  # takes the run, the epoch, whether it is a reclaim, and a message
    subject: str  # for the process log

    def __init__(self, url: PostgresUrl, lease: Lease) -> None:
        self.is_down = False
        self.rounds = 0
        self._lease = lease
        self._connection = AsyncConnection(url)
        self._loop = asyncio.get_running_loop()
        self._epoch = 0
        self._must_reclaim = True
        self._is_due = False
        self._is_closed = False
        self._is_put_off = False  # whether a round is due when the alarm rings
        self._alarm = Alarm(self._loop, self._send_what_was_put_off)
        self._task: asyncio.Task[None] | None = None
        self._connection.on_lost = self.reclaim  # which also finds out whether another connection can be had
        lease.on_regained.append(self.reclaim)

    @abstractmethod
    def compose(self, is_reclaim: bool) -> object | None:
        """The next round's message, or None for no round. It includes whatever the last one has left unanswered."""

    @abstractmethod
    def receive(self, answer: Any) -> None: ...

    @abstractmethod
    def fail(self, error: StoreError) -> None:
        """The database is out of reach. Nobody may be left waiting for it."""

    def send_soon(self) -> None:
        self._is_due = True
        if self._task is None and not self._is_closed:
            self._task = self._loop.create_task(self._run())

    def send_within(self, seconds: float) -> None:
        if not self._is_put_off:
            self._is_put_off = True
            self._alarm.set(self._loop.time() + seconds)

    def reclaim(self) -> None:
        if self._epoch:  # otherwise it has never held anything
            self._must_reclaim = True
            self.send_soon()

    def reclaim_later(self) -> None:
        """For a change that is not worth a try of its own while the database is away."""
        self._must_reclaim = True
        self.send_within(_RETRY_SECONDS)

    async def close(self) -> None:
        """After one last round, for what was waiting for the next."""
        if not self.is_down:
            self._send_what_was_put_off()
        self._is_closed = True
        self._alarm.close()
        if self._task:
            await self._task
        self._connection.close()

    def _send_what_was_put_off(self) -> None:
        if self._is_put_off:
            self._is_put_off = False
            self.send_soon()

    async def _run(self) -> None:
        try:
            while self._is_due:
                self._is_due = self._is_put_off = False
                try:
                    await self._exchange()
                except StoreError as error:
                    if not self.is_down:
                        log.error("%s cannot be shared with the other gateways: %s", self.subject, error)
                    self.is_down = True
                    self.fail(error)
                    self._is_due = False
                    self.reclaim_later()
        finally:
            self._task = None

    async def _exchange(self, is_lease_in_doubt: bool = False) -> None:
        if self.is_down and self._lease.failure:
            # No request waits for a network that is known to be down. The heartbeat finds out when it is back.
            raise StoreUnavailable(str(self._lease.failure))
        if is_lease_in_doubt or not self._lease.is_held:
            await self._lease.renew()
        is_reclaim = self._must_reclaim
        message = self.compose(is_reclaim)
        if message is None:
            return
        self._must_reclaim = False
        self._epoch += is_reclaim
        self.rounds += 1
        values = self._lease.id, self._epoch, is_reclaim, dumps(message).decode()
        try:
            (answer,) = await self._connection.fetch_row(self.statement, *values, seconds=_ANSWER_SECONDS)
        except DRIVER_ERRORS as error:
            if is_lease_in_doubt or getattr(error, "sqlstate", None) != LEASE_LOST:
                raise as_store_error(error) from None
            self._must_reclaim = True
            await self._exchange(is_lease_in_doubt=True)
            return
        if self.is_down:
            log.warning("%s are shared again", self.subject)
            self.is_down = False
        self.receive(loads(answer))


def unreachable() -> ApiError:
    return ApiError(
        503, "The database cannot be reached, so the request was not sent", "audit_unavailable", retry_after=1
    )
