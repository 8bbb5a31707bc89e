"""Decides which models are loaded. It knows nothing of engines, only of servers that start, end and stop."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Container, Hashable
from contextlib import asynccontextmanager, suppress
from typing import Generic, Protocol, TypeVar

from gateway.core.errors import Fault, QueueTimeout, UpstreamError
from gateway.local.patience import Patience


class Server(Protocol):
    async def start(self) -> None:
        """Return once it takes requests, or raise `UpstreamError`."""

    async def wait(self) -> None:
        """Return once it has ended by itself."""

    async def stop(self) -> None:
        """Return once it has gone, whatever state it was in."""


S = TypeVar("S", bound=Server)


class _Tenant(Generic[S]):
    """A server, from its start until its memory is free again."""

    life: asyncio.Task[None]
    departure: asyncio.Task[None]

    def __init__(self, server: S) -> None:
        self.server = server
        self.state = "loading"
        self.settled = asyncio.Event()
        self.gone = asyncio.Event()
        self.error: Exception = UpstreamError(Fault.LAUNCH, "was stopped while it loaded the model")
        self.users = 0
        self.last_used = time.monotonic()
        self.idle_timer: asyncio.TimerHandle | None = None

    def dismiss(self) -> None:
        if self.state != "stopping":
            self.state = "stopping"
            # A task cancelled before its first step would skip its `finally`.
            asyncio.get_running_loop().call_soon(self.life.cancel)


class Supervisor(Generic[S]):
    """Requests are admitted in order of arrival, so a busy model cannot keep another out."""

    def __init__(self, max_loaded: int, ttl: float) -> None:
        self._max_loaded = max_loaded
        self._ttl = ttl
        self._tenants: dict[Hashable, _Tenant[S]] = {}
        self._waiting: dict[asyncio.Future[_Tenant[S]], tuple[Hashable, Callable[[], S], Patience]] = {}
        self._turned_away: set[Hashable] = set()  # since a request was last admitted
        self._claims: dict[Hashable, asyncio.Task[None]] = {}

    def configure(self, max_loaded: int, ttl: float) -> None:
        self._max_loaded, self._ttl = max_loaded, ttl
        for tenant in self._tenants.values():
            self._time_idleness(tenant)
        self._schedule()

    def state(self, key: Hashable) -> str:
        tenant = self._tenants.get(key)
        return tenant.state if tenant else "unloaded"

    @asynccontextmanager
    async def lease(self, key: Hashable, build: Callable[[], S], patience: Patience) -> AsyncIterator[S]:
        """The running server for `key`, which stays until the block ends."""
        turn: asyncio.Future[_Tenant[S]] = asyncio.get_running_loop().create_future()
        self._waiting[turn] = key, build, patience
        try:
            try:
                async with patience.waiting():
                    self._schedule()
                    tenant = await turn
            except QueueTimeout:
                self._turn_away(key, build)
                raise
            self._turned_away.discard(key)
            await tenant.settled.wait()
            if tenant.state != "loaded":
                raise tenant.error
            yield tenant.server
        finally:
            if self._waiting.pop(turn, None) is None:
                self._release(turn.result())
            self._schedule()

    async def close(self, keep: Container[Hashable] = ()) -> None:
        """Stop every server but those in `keep`. No lease on one may be open."""
        claims = [self._claims.pop(key) for key in list(self._claims) if key not in keep]
        for claim in claims:
            claim.cancel()
        await asyncio.gather(*claims, return_exceptions=True)
        unwanted = [tenant for key, tenant in self._tenants.items() if key not in keep]
        for tenant in unwanted:
            tenant.dismiss()
        for tenant in unwanted:
            await tenant.gone.wait()

    def _turn_away(self, key: Hashable, build: Callable[[], S]) -> None:
        """Requests that give up would never outlast a busy model. One stray request is not worth a swap; two are."""
        if key in self._turned_away and (key not in self._claims or self._claims[key].done()):
            self._claims[key] = asyncio.create_task(self._claim(key, build))
        self._turned_away.add(key)

    async def _claim(self, key: Hashable, build: Callable[[], S]) -> None:
        """Wait in line as a request that never gives up, and leave once the model is loaded."""
        with suppress(UpstreamError):  # the server has logged it
            async with self.lease(key, build, Patience(math.inf)):
                pass

    def _schedule(self) -> None:
        # Worked out afresh each time, so that a model is spared once nobody waits for its place.
        leaving: dict[Hashable, _Tenant[S]] = {}  # by the key that gets its place
        for surplus in sorted(self._tenants.values(), key=_readiness_to_leave)[: -self._max_loaded]:
            leaving[surplus] = surplus  # `max_loaded` was lowered, so nobody does
            if not surplus.users:
                surplus.dismiss()
        for turn, (key, build, patience) in list(self._waiting.items()):
            if turn.cancelled():
                continue
            tenant = self._tenants.get(key)
            if tenant is None and len(self._tenants) < self._max_loaded:
                tenant = self._tenants[key] = _Tenant(build())
                tenant.life = asyncio.create_task(self._live(key, tenant))
            if tenant is None:
                others = (other for other in self._tenants.values() if other not in leaving.values())
                if key not in leaving and (other := min(others, key=_readiness_to_leave, default=None)):
                    leaving[key] = other
                    if not other.users:
                        other.dismiss()
                # Waiting for a server to exit is part of the load.
                patience.set_queued(key not in leaving or leaving[key].state != "stopping")
            elif tenant.state == "loading" or (tenant.state == "loaded" and tenant not in leaving.values()):
                del self._waiting[turn]
                tenant.users += 1
                self._touch(tenant)
                turn.set_result(tenant)
            else:
                patience.set_queued(tenant in leaving.values())

    def _release(self, tenant: _Tenant[S]) -> None:
        tenant.users -= 1
        if not tenant.users:
            self._touch(tenant)

    def _touch(self, tenant: _Tenant[S]) -> None:
        tenant.last_used = time.monotonic()
        self._time_idleness(tenant)

    def _time_idleness(self, tenant: _Tenant[S]) -> None:
        if tenant.idle_timer:
            tenant.idle_timer.cancel()
        if self._ttl and tenant.state == "loaded" and not tenant.users:
            left = tenant.last_used + self._ttl - time.monotonic()
            tenant.idle_timer = asyncio.get_running_loop().call_later(left, tenant.dismiss)

    async def _live(self, key: Hashable, tenant: _Tenant[S]) -> None:
        try:
            await tenant.server.start()
            if tenant.state == "loading":
                tenant.state = "loaded"
                tenant.settled.set()
                self._touch(tenant)
                await tenant.server.wait()
        except Exception as error:
            tenant.error = error
        finally:
            tenant.state = "stopping"
            tenant.settled.set()
            self._touch(tenant)
            # A task of its own, which a late dismissal cannot cut short.
            tenant.departure = asyncio.create_task(self._depart(key, tenant))

    async def _depart(self, key: Hashable, tenant: _Tenant[S]) -> None:
        try:
            await tenant.server.stop()
        finally:
            del self._tenants[key]
            tenant.gone.set()
            self._schedule()


def _readiness_to_leave(tenant: _Tenant[S]) -> tuple[bool, bool, float]:
    return tenant.state != "stopping", tenant.users > 0, tenant.last_used
