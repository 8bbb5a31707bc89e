"""A request's `timeouts.queue` at a launched upstream, where only a part of its wait is queueing."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gateway.core.errors import QueueTimeout


class Patience:
    """A clock that runs only while other requests are in the way."""

    def __init__(self, seconds: float) -> None:
        self.spent = 0.0
        self._seconds = seconds
        self._runs_since: float | None = None

    @asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        """A wait that ends in `QueueTimeout` once the clock has run out. It starts with the clock stopped."""
        try:
            async with asyncio.timeout(None) as self._timeout:
                try:
                    yield
                finally:
                    self.set_queued(False)
        except TimeoutError:
            raise QueueTimeout from None

    def set_queued(self, is_queued: bool) -> None:
        if is_queued == (self._runs_since is not None):
            return
        now = asyncio.get_running_loop().time()
        if self._runs_since is not None:
            self.spent += now - self._runs_since
        self._runs_since = now if is_queued else None
        if not self._timeout.expired():
            self._timeout.reschedule(now + self._seconds - self.spent if is_queued else None)
