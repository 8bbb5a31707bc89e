"""Seals in the background, and writes the chain's head to the process log."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from gateway.audit.opening import open_seal_store
from gateway.audit.seal.chain import Chain, Head
from gateway.audit.seal.format import SealKey
from gateway.audit.seal.sealing import Sealer
from gateway.audit.seal.store import SealStore
from gateway.audit.store import StoreError
from gateway.config.database import Database
from gateway.core.errors import UserError

log = logging.getLogger(__name__)

_TICK_SECONDS = 1
_ROUND_SECONDS = 1  # at most, so that a stop does not wait for a long backlog
_LAST_ROUND_SECONDS = 5
_PATIENCE_SECONDS = 10  # past a round's time, for a database that is locked or does not answer
_HEAD_SECONDS = 60


class SealChore:
    """A connection, and the one thread that uses it."""

    def __init__(self, database: Database, secret: str, is_writable: Callable[[], bool]) -> None:
        self._database = database
        self._key = SealKey(secret)
        self._is_writable = is_writable
        self._thread = ThreadPoolExecutor(1, "seal")
        self._closing = ExitStack()
        self._stop = threading.Event()
        self._store: SealStore | None = None
        self._chain: Chain | None = None  # as last seen
        self._logged: Head | None = None
        self._logged_at = -math.inf
        self._failure: str | None = None
        self._is_cancelled = False

    async def seal(self, seconds: float = _ROUND_SECONDS) -> bool:
        """False where more is waiting."""
        if not self._is_writable():
            return True
        self._stop.clear()
        timer = asyncio.get_running_loop().call_later(seconds + _PATIENCE_SECONDS, self._stop.set)
        try:
            return await asyncio.wrap_future(self._thread.submit(self._try_round, seconds))
        finally:
            timer.cancel()

    async def run(self) -> None:
        """Runs until cancelled."""
        try:
            while True:
                if await self.seal():
                    await asyncio.sleep(_TICK_SECONDS)
        finally:
            self._is_cancelled = True
            self._stop.set()
            await self._disconnect()
            self._is_cancelled = False

    async def finish(self) -> None:
        """Once the gateway has written its last row."""
        self._logged, self._logged_at = None, -math.inf
        await self.seal(_LAST_ROUND_SECONDS)
        await self._disconnect()
        self._thread.shutdown()

    async def _disconnect(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._close_store))

    def _close_store(self) -> None:
        self._store = None
        self._closing.close()

    def _try_round(self, seconds: float) -> bool:
        try:
            with ExitStack() as after_failure:
                after_failure.push(self._closing)
                is_done = self._round(seconds)
                after_failure.pop_all()
        except Exception as error:
            if self._failure != str(error) and not self._is_cancelled:
                is_expected = isinstance(error, StoreError | UserError | OSError)
                log.error("Sealing the audit log failed, and will be tried again: %s", error, exc_info=not is_expected)
            self._failure = str(error)
            self._store = None
            return True
        self._failure = None
        return is_done

    def _round(self, seconds: float) -> bool:
        if self._store is None:
            self._store = self._closing.enter_context(open_seal_store(self._database, stop=self._stop))
        store = self._store
        self._follow(Chain.require(store, self._key))
        is_done = Sealer(store, self._key).catch_up(seconds)
        self._chain = chain = Chain.require(store, self._key)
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
