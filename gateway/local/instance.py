"""A launched server, from the decision to load it until its memory is free again."""

import asyncio
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, Protocol, TypeVar

from gateway.core.errors import Fault, Repair, UpstreamError


class Server(Protocol):
    async def start(self) -> int | None:
        """Return its number of slots, if it has one, once it takes requests. Raises `UpstreamError`."""

    async def wait(self) -> None:
        """Return once it has ended by itself."""

    async def stop(self) -> None:
        """Return once it has gone, whatever state it was in."""


S = TypeVar("S", bound=Server)


class Instance(Generic[S]):
    """Its `state` goes from `loading` over `loaded` and `stopping` to `unloaded`, and each step calls `on_change`."""

    def __init__(
        self, key: Hashable, server: S, after: Iterable["Instance[S]"], on_change: Callable[["Instance[S]"], None]
    ) -> None:
        """The server starts once the instances in `after` have gone."""
        self.key = key
        self.server = server
        self.state = "loading"
        self.slots: int | None = None
        self.users = 0
        self.last_used = time.monotonic()
        self.error: Exception | None = None  # why it did not load
        self.gone = asyncio.Event()
        self._on_change = on_change
        self._settled = asyncio.Event()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._life = asyncio.create_task(self._live(list(after)))

    async def loaded(self) -> S:
        await self._settled.wait()
        if self.error:
            raise self.error
        if self.state != "loaded":  # nothing has been sent, so another attempt is free, and gets a new server
            raise UpstreamError(Fault.STALE, "lost its model's server", repair=Repair("new_server"))
        return self.server

    def stop_when_idle_for(self, ttl: float) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if ttl and self.state == "loaded" and not self.users:
            self._idle_timer = asyncio.get_running_loop().call_later(self.last_used + ttl - time.monotonic(), self.stop)

    def stop(self) -> None:
        if self.state in ("loading", "loaded"):
            # A task cancelled before its first step would skip its `finally`.
            asyncio.get_running_loop().call_soon(self._life.cancel)
            self._enter("stopping")

    async def _live(self, after: list["Instance[S]"]) -> None:
        try:
            for earlier in after:
                await earlier.gone.wait()
            self.slots = await self.server.start()
            if self.state == "loading":
                self.last_used = time.monotonic()
                self._enter("loaded")
                await self.server.wait()
        except Exception as error:
            self.error = error
        finally:
            if self.state != "stopping":
                self._enter("stopping")
            # A task of its own, which a late `stop` cannot cut short.
            self._departure = asyncio.create_task(self._depart())

    async def _depart(self) -> None:
        try:
            await self.server.stop()
        finally:
            self.gone.set()
            self._enter("unloaded")

    def _enter(self, state: str) -> None:
        self.state = state
        self._settled.set()
        self._on_change(self)
