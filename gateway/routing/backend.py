"""One upstream while the gateway runs: its adapter, health and slots. It lives through reloads, by its name."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from gateway.config.schema import Config, Model, Upstream
from gateway.core.errors import Fault, UpstreamError
from gateway.prices.price_list import PriceList
from gateway.routing.health import Health
from gateway.routing.observations import Observations
from gateway.routing.policy import Candidate, needs_prices
from gateway.routing.queue import Queue
from gateway.upstreams import adapter_class
from gateway.upstreams.base import Adapter, ProbeResult
from gateway.upstreams.connections import Connections
from gateway.upstreams.slots import Slots

log = logging.getLogger(__name__)

_WATCH_SECONDS = 5
_WATCH_SECONDS_WHILE_DOWN = 1
_MODEL_LIST_SECONDS = 30
_CHECK_SECONDS = 5
_CHECK_SECONDS_AT_A_PROVIDER = 20
# A proxy may hide the health route, or a key may not open it: requests will tell.
_HIDDEN_ROUTE = (Fault.NOT_FOUND, Fault.UNAUTHORIZED, Fault.FORBIDDEN, Fault.BAD_REQUEST)
# What a proxy answers once its server has gone.
_SIGNS_OF_ABSENCE = {404: "answers 404 to everything"} | {status: f"answered {status}" for status in (502, 503, 504)}
_NO_ANSWER = "did not answer its health check in time"


class Backend:
    def __init__(
        self, upstream: Upstream, config: Config, connections: Connections, queue: Queue, slots: Slots
    ) -> None:
        """`slots` are used unless the adapter has its own, as one that launches its models on this machine does."""
        self.upstream = upstream
        self.health = Health()
        self.observed = Observations()
        self._plain_slots = slots
        self.report = ProbeResult()
        self.credit = 0.0  # its claim to the next request of an evenly loaded pool
        self.probed = asyncio.Event()
        self._connections = connections
        self.queue = queue
        self._calls: Counter[Adapter] = Counter()
        self._watcher: asyncio.Task[None] | None = None
        self._checking: asyncio.Task[None] | None = None
        self._slow_checks = 0  # in a row
        self._listing: asyncio.Task[dict[str, int | None]] | None = None
        self._listing_expires = 0.0
        self._is_retired = False
        self._start()
        self.configure(upstream, config)

    @property
    def slots(self) -> Slots:
        return self.adapter.own_slots or self._plain_slots

    @property
    def is_watched(self) -> bool:
        return bool(self.adapter.is_self_hosted and self.upstream.url)

    @property
    def state(self) -> str:
        """As `Health.state`, and also `down` by a check that routing does not act on."""
        return "down" if self.observed.failing_check(time.monotonic()) else self.health.state

    def configure(self, upstream: Upstream, config: Config) -> None:
        previous, self.upstream = self.upstream, upstream
        self.timeouts = replace(config.timeouts, **upstream.timeouts)
        self.prices = PriceList(upstream)
        self.needs_prices = needs_prices(upstream)
        self.cooldown = config.routing.cooldown
        if _without_routing(upstream) != _without_routing(previous):
            if (upstream.type, upstream.url, upstream.api_key) != (previous.type, previous.url, previous.api_key):
                self.health, self.observed, self.report = Health(), Observations(), ProbeResult()
                self.probed.clear()
            replaced = self.adapter
            self._stop()
            self._start()
            self.adapter.take_over(replaced)
        self.slots.max_active = upstream.max_concurrency or self.report.slots

    def retire(self) -> None:
        """Stop watching. The adapter is closed once its last call has ended."""
        self._is_retired = True
        self._stop()
        self.probed.set()

    def borrow(self) -> Adapter:
        self._calls[self.adapter] += 1
        return self.adapter

    def give_back(self, adapter: Adapter) -> None:
        self._calls[adapter] -= 1
        if adapter is not self.adapter or self._is_retired:
            self._close_if_unused(adapter)

    def capability(self, name: str, model: Model) -> int | None:
        """The model's setting, else the upstream's, else what the adapter knows, else what the upstream reports."""
        known = self.adapter.capabilities_of(model)
        sources = (model.capabilities, self.upstream.capabilities, known, self.report.capabilities)
        return next((value for source in sources if (value := getattr(source, name, None)) is not None), None)

    def cannot(self, kind: str, features: set[str], model: Model) -> str | None:
        if kind not in self.adapter.kinds:
            return kind
        for feature in sorted(features):
            if self.capability(feature, model) is False:
                return feature
        return self.adapter.cannot(kind, features, model)

    async def reported_models(self) -> dict[str, int | None]:
        """The upstream's own list, remembered for a while. One that does not answer reports nothing."""
        if self._listing is None or (self._listing.done() and time.monotonic() > self._listing_expires):
            self._listing = self._connections.spawn(self._list_models())
        return await asyncio.shield(self._listing)

    def check_if_quiet(self) -> None:
        """Probe an upstream that has no watcher. Routing does not act on the result."""
        if self.is_watched or not self.upstream.enabled or (self._checking and not self._checking.done()):
            return
        pause = _CHECK_SECONDS if self.upstream.private else _CHECK_SECONDS_AT_A_PROVIDER
        now = time.monotonic()
        is_quiet = not self.observed.streams and now - self.observed.answered_at > _CHECK_SECONDS
        if is_quiet and now - self.observed.checked_at > pause:
            self._checking = asyncio.create_task(self._check())

    async def _keep_checking(self) -> None:
        await asyncio.sleep(_CHECK_SECONDS)
        while True:
            self.check_if_quiet()
            await asyncio.sleep(1)

    async def _check(self) -> None:
        problem, slow_checks, self._slow_checks = None, self._slow_checks, 0
        try:
            async with asyncio.timeout(self.timeouts.connect):
                await self.adapter.probe()
        except TimeoutError:
            problem, self._slow_checks = _NO_ANSWER, slow_checks + 1
            if not slow_checks:
                return  # a busy server may miss one
        except UpstreamError as error:
            if error.fault in _HIDDEN_ROUTE:
                problem = await self._problem_behind(error.fault)
            elif error.fault not in (Fault.RATE_LIMITED, Fault.BAD_REPLY, Fault.OVERLOADED):
                problem = error.message
        except Exception:
            log.exception("The health check of upstream '%s' failed", self.upstream.name)
        self.observed.note_check(problem)

    async def _problem_behind(self, fault: Fault) -> str | None:
        """Where the health route was refused."""
        if fault is Fault.NOT_FOUND and self.upstream.private:
            with suppress(UpstreamError, TimeoutError):
                async with asyncio.timeout(self.timeouts.connect):
                    return _SIGNS_OF_ABSENCE.get(await self.adapter.route_status())
        return None

    async def _list_models(self) -> dict[str, int | None]:
        with suppress(UpstreamError, TimeoutError):
            async with asyncio.timeout(self.timeouts.connect):
                models = await self.adapter.list_models()
            self._listing_expires = time.monotonic() + _MODEL_LIST_SECONDS
            return models
        self._listing_expires = time.monotonic() + min(self.cooldown, _MODEL_LIST_SECONDS)
        return {}

    def _start(self) -> None:
        self.adapter = adapter_class(self.upstream)(self.upstream, self._connections)
        self._listing = None
        if self.is_watched:
            self._watcher = asyncio.create_task(self._watch())
            return
        self.probed.set()
        if self.upstream.private:
            self._watcher = asyncio.create_task(self._keep_checking())

    def _stop(self) -> None:
        for task in filter(None, (self._watcher, self._checking)):
            task.cancel()
        self._close_if_unused(self.adapter)

    def _close_if_unused(self, adapter: Adapter) -> None:
        if not self._calls[adapter]:
            del self._calls[adapter]
            self._connections.spawn(adapter.close())

    async def _watch(self) -> None:
        """Reads the capabilities every time, since a restart can fall between two looks."""
        doubts = 0
        while True:
            try:
                async with asyncio.timeout(self.timeouts.connect):
                    self._note_up(await self.adapter.probe())
                self.observed.note_check(None)
                doubts = 0
            except (UpstreamError, TimeoutError) as error:
                fault = error.fault if isinstance(error, UpstreamError) else Fault.TIMEOUT
                if fault is Fault.OVERLOADED:
                    pass  # the gateway's own trouble says nothing about the upstream
                elif fault in _HIDDEN_ROUTE:
                    self._note_up(self.report)
                    self.probed.set()
                    self.observed.note_check(await self._problem_behind(fault))
                else:
                    doubts += 1
                    if fault in (Fault.CONNECT, Fault.UNAVAILABLE) or doubts > 1 or not self.probed.is_set():
                        self._note_down(getattr(error, "message", _NO_ANSWER))
            except Exception:
                log.exception("The health check of upstream '%s' failed", self.upstream.name)
            self.probed.set()
            pause = _WATCH_SECONDS_WHILE_DOWN if self.health.is_down else _WATCH_SECONDS
            await asyncio.sleep(max(min(pause, self.cooldown), 0.1))

    def _note_up(self, report: ProbeResult) -> None:
        has_changed = self.health.is_down or report != self.report
        if self.health.is_down:
            log.info("Upstream '%s' is up", self.upstream.name)
            self.health.came_back()
            self._listing = None
        self.report = report
        self.slots.max_active = self.upstream.max_concurrency or report.slots
        if has_changed:
            self.queue.wake_all()

    def _note_down(self, reason: str) -> None:
        self.observed.note_check(reason)
        if not self.health.is_down:
            log.warning("Upstream '%s' is down: it %s", self.upstream.name, reason)
            self.health.is_down = True
            self.queue.wake_all()


class Member(NamedTuple):
    """A candidate, with the running state of its upstream."""

    candidate: Candidate
    backend: Backend


def _without_routing(upstream: Upstream) -> Upstream:
    return replace(upstream, enabled=True, allow=None, deny=(), pool=None, weight=1, max_concurrency=None, timeouts={})
