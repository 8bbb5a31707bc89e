"""Seals in the background, and writes the chain's head to the process log."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from gateway.audit.seal.chain import Chain, Head
from gateway.audit.seal.format import SealKey
from gateway.audit.seal.sealing import Sealer
from gateway.audit.seal.tables import SealTables
from gateway.core.errors import UserError
from gateway.db.connection import Connection, StoreError
from gateway.db.pool import Pool

log = logging.getLogger(__name__)

_TICK_SECONDS = 1
_ROUND_SECONDS = 1  # at most, so that a stop does not wait for a long backlog
_LAST_ROUND_SECONDS = 5
_PATIENCE_SECONDS = 10  # past a round's time, for a database that is locked or does not answer
_HEAD_SECONDS = 60


class SealChore:
    def __init__(self, pool: Pool, secret: str, is_writable: Callable[[], bool]) -> None:
        self._pool = pool
        self._key = SealKey(secret)
        self._is_writable = is_writable
        self._chain: Chain | None = None  # as last seen
        self._logged: Head | None = None
        self._logged_at = -math.inf
        self._failure: str | None = None

    async def seal(self, seconds: float = _ROUND_SECONDS) -> bool:
        """False where more is waiting."""
        if not self._is_writable() or self._pool.is_displaced:
            return True
        try:
            async with asyncio.timeout(seconds + _PATIENCE_SECONDS):
                is_done = await self._pool.write(self._round, seconds)
        except Exception as error:
            failure = "the database did not answer in time" if isinstance(error, TimeoutError) else str(error)
            if failure != self._failure:
                is_expected = isinstance(error, StoreError | UserError | OSError)
                log.error(
                    "Sealing the audit log failed, and will be tried again: %s", failure, exc_info=not is_expected
                )
            self._failure = failure
            return True
        self._failure = None
        return is_done

    async def run(self) -> None:
        """Runs until cancelled."""
        while True:
            if await self.seal():
                await asyncio.sleep(_TICK_SECONDS)

    async def finish(self) -> None:
        """Once the gateway has written its last row."""
        self._logged, self._logged_at = None, -math.inf
        await self.seal(_LAST_ROUND_SECONDS)

    def _round(self, db: Connection, seconds: float) -> bool:
        tables = SealTables(db)
        self._follow(Chain.require(tables, self._key))
        is_done = Sealer(tables, self._key).catch_up(seconds)
        self._chain = chain = Chain.require(tables, self._key)
        if chain.head != self._logged and time.monotonic() > self._logged_at + _HEAD_SECONDS:
            log.info("The seal's head is %s", chain.head)
            self._logged, self._logged_at = chain.head, time.monotonic()
        return is_done

    def _follow(self, chain: Chain) -> None:
        """An older state has a true MAC too. One from the switch-on would have any row taken in."""
        if self._chain is None:
            return
        if chain.state.adoption and not self._chain.state.adoption:
            raise UserError("the seal was set back to its beginning")
        if chain.head.number < self._chain.head.number:
            log.error("THE SEAL WAS SET BACK: its head was %s, and is now %s", self._chain.head, chain.head)
