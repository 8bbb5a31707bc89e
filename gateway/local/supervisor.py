"""The slots of an upstream that loads its models: whose turn it is decides which models are in memory.

It knows nothing of engines, only of servers that start, end and stop.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

from gateway.core.call import Priority
from gateway.core.errors import Fault, Repair, UpstreamError
from gateway.upstreams.slots import Slot, Slots, Waiter

_CLAIMANT = "\0"  # the client of every claim; no key or address has this name


class Server(Protocol):
    async def start(self) -> int | None:
        """Return its number of slots, if it has one, once it takes requests. Raises `UpstreamError`."""

    async def wait(self) -> None:
        """Return once it has ended by itself."""

    async def stop(self) -> None:
        """Return once it has gone, whatever state it was in."""


S = TypeVar("S", bound=Server)


class Instance(Generic[S]):
    """A launched server, from the decision to load it until its memory is free again.

    Its `state` goes from `loading` over `loaded` and `stopping` to `unloaded`, and each step calls `on_change`.
    """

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


@dataclass(frozen=True, slots=True)
class Launchable(Generic[S]):
    """How to get a server for one model."""

    key: Hashable  # models with the same key share a server
    build: Callable[[], S]
    # Whether its program and file are at hand, and the work that gets them. No model is unloaded for it before then.
    is_prepared: Callable[[], bool]
    prepare: Callable[[], Awaitable[None]]


class Supervisor(Slots, Generic[S]):
    def __init__(self) -> None:
        super().__init__()
        self._models: dict[str, Launchable[S]] = {}
        self._max_loaded, self._ttl = 1, 0.0
        self._instances: dict[Hashable, Instance[S]] = {}  # loading or loaded
        self._stopping: set[Instance[S]] = set()
        # These take no new request, because one whose turn comes first needs their memory.
        self._draining: set[Instance[S]] = set()
        self._holdings: dict[Slot, Instance[S] | Exception] = {}
        self._known_slots: dict[Hashable, int | None] = {}  # from each model's last load
        self._preparations: dict[Hashable, asyncio.Task[None]] = {}
        self._claims: dict[Hashable, asyncio.Task[None]] = {}
        self._turned_away: set[Hashable] = set()  # since a request for it last got a slot

    def configure(self, models: dict[str, Launchable[S]], max_loaded: int, ttl: float) -> None:
        self._models, self._max_loaded, self._ttl = models, max_loaded, ttl
        for waiter in self.queue.in_turn():
            if waiter.model not in models:
                waiter.dismiss()
        for instance in self._instances.values():
            instance.stop_when_idle_for(ttl)
        self.hand_out()

    def state(self, model: str) -> str:
        key = self._models[model].key
        if instance := self._instances.get(key):
            return instance.state
        return "stopping" if any(instance.key == key for instance in self._stopping) else "unloaded"

    async def server_for(self, slot: Slot) -> S:
        """The server that a slot is on, once it has loaded."""
        holding = self._holdings[slot]
        if isinstance(holding, Exception):
            raise holding
        return await holding.loaded()

    async def close(self, keep: Container[Hashable] = ()) -> None:
        """Stop every server but those with a key in `keep`. No slot on one may be held."""
        tasks = [task for key, task in (*self._claims.items(), *self._preparations.items()) if key not in keep]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        unwanted = [instance for instance in (*self._instances.values(), *self._stopping) if instance.key not in keep]
        for instance in unwanted:
            instance.stop()
        for instance in unwanted:
            await instance.gone.wait()

    @property
    def limit(self) -> int | None:
        slots = self.max_active or sum(map(self._slots_of, self._instances.values()))
        return None if slots == math.inf else int(slots)

    @property
    def waiting(self) -> int:
        return len(self.queue) - self.queue.count(_CLAIMANT, Priority.NORMAL)

    def has_room(self, model: str) -> bool:
        if not super().has_room(model):
            return False
        launchable = self._models[model]
        if instance := self._instances.get(launchable.key):
            return instance not in self._draining and instance.users < self._slots_of(instance)
        has_memory = len(self._instances) < self._max_loaded or any(not each.users for each in self._instances.values())
        return has_memory and launchable.key not in self._preparations and launchable.is_prepared()

    def take(self, model: str) -> Slot:
        """The first request for a model holds its slot while the model loads."""
        launchable = self._models[model]
        instance = self._instances.get(launchable.key) or self._load(launchable)
        instance.users += 1
        instance.stop_when_idle_for(self._ttl)
        self._turned_away.discard(launchable.key)
        return self._take_on(instance, model)

    def release(self, slot: Slot) -> None:
        instance = self._holdings.pop(slot)
        if isinstance(instance, Instance):
            instance.users -= 1
            if slot not in self._preempted:  # or another model would now be the one that has to make room
                instance.last_used = time.monotonic()
            instance.stop_when_idle_for(self._ttl)
        super().release(slot)

    def hand_out(self) -> None:
        # Worked out afresh each time, so that a model is spared once nobody waits for its memory.
        self._draining = set(self._readiest_to_leave()[: -self._max_loaded])  # after `max_loaded` was lowered
        for surplus in [instance for instance in self._draining if not instance.users]:
            surplus.stop()
        causes: dict[Hashable, bool] = {}  # for each model that has to wait, whether that is for its own load
        for waiter in self.queue.in_turn():
            launchable = self._models[waiter.model]
            if launchable.key not in causes and waiter.is_waiting:
                if self.has_room(waiter.model):
                    waiter.offer(self.take)
                    continue
                causes[launchable.key] = self._make_way_for(launchable)
            waiter.note_cause(self, is_load=causes.get(launchable.key, False))
        if self._preemptible:
            self._preempt_for_waiters()

    def note_timeout(self, waiter: Waiter) -> None:
        """Requests that give up would never outlast a busy model. One stray request is not worth a swap; two are."""
        if waiter.priority is Priority.LOW:
            return
        key = self._models[waiter.model].key
        if key in self._turned_away and key not in self._instances and key not in self._claims:
            self._claims[key] = asyncio.create_task(self._claim(waiter.model))
            self._claims[key].add_done_callback(lambda _: self._claims.pop(key))
        self._turned_away.add(key)

    def _delays(self, slot: Slot, waiter: Waiter) -> bool:
        if waiter.waits_for_load:
            return False
        if not super().has_room(waiter.model):  # `max_concurrency` is for all the models together
            return True
        holding, wanted = self._holdings[slot], self._instances.get(self._models[waiter.model].key)
        return holding is wanted if wanted else holding in self._draining

    def _make_way_for(self, launchable: Launchable[S]) -> bool:
        """Begin what a model without a free slot needs. True if it waits for its own load, not for others."""
        key = launchable.key
        if instance := self._instances.get(key):
            return instance.state == "loading"
        if key not in self._preparations and not launchable.is_prepared():
            self._preparations[key] = asyncio.create_task(self._prepare(launchable))
        if key in self._preparations:
            return True
        if len(self._instances) >= self._max_loaded:
            staying = [instance for instance in self._readiest_to_leave() if instance not in self._draining]
            self._draining.update(staying[:1])
        return False

    def _load(self, launchable: Launchable[S]) -> Instance[S]:
        if len(self._instances) >= self._max_loaded:
            self._readiest_to_leave()[0].stop()
        instance = Instance(launchable.key, launchable.build(), self._stopping, self._on_change)
        self._instances[launchable.key] = instance
        return instance

    def _on_change(self, instance: Instance[S]) -> None:
        instance.stop_when_idle_for(self._ttl)
        if instance.state == "loaded":
            self._known_slots[instance.key] = instance.slots
            # A load is dear, so it serves all who waited for it before their clients' requests for other models.
            self.queue.put_first(lambda waiter: self._models[waiter.model].key == instance.key)
            self.hand_out()
        elif instance.state == "stopping":
            self._stopping.add(instance)
            del self._instances[instance.key]
            if instance.error:
                self._fail_waiters(instance.key, instance.error)
            asyncio.get_running_loop().call_soon(self.hand_out)  # not now: one that is under way may have stopped it
        else:
            self._stopping.discard(instance)

    async def _prepare(self, launchable: Launchable[S]) -> None:
        try:
            await launchable.prepare()
        except Exception as error:
            self._fail_waiters(launchable.key, error)
        finally:
            del self._preparations[launchable.key]
            self.hand_out()

    def _fail_waiters(self, key: Hashable, error: Exception) -> None:
        """Each gets an attempt that fails at once. Otherwise they would try the same load one after another."""
        for waiter in self.queue.in_turn():
            if self._models[waiter.model].key == key:
                waiter.offer(partial(self._take_on, error))

    async def _claim(self, model: str) -> None:
        """Queue as a request that never gives up, and leave once the model is loaded."""
        if model not in self._models:
            return
        waiter = Waiter(_CLAIMANT, model, [self])
        waiter.join()
        if slot := await waiter.wait():
            try:
                with suppress(UpstreamError):  # the server has logged it
                    await self.server_for(slot)
            finally:
                slot.release()

    def _take_on(self, holding: Instance[S] | Exception, model: str) -> Slot:
        slot = super().take(model)
        self._holdings[slot] = holding
        return slot

    def _slots_of(self, instance: Instance[S]) -> float:
        """Until a server has said how many it has, only one is certain. `max_concurrency` replaces its own count."""
        return math.inf if self.max_active else self._known_slots.get(instance.key, 1) or math.inf

    def _readiest_to_leave(self) -> list[Instance[S]]:
        """Idle ones, then those that only lines of batches use, and among equals the least recently used."""
        lines = Counter(self._holdings[slot] for slot in (*self._preemptible, *self._preempted))
        return sorted(
            self._instances.values(), key=lambda each: (each.users > lines[each], each.users > 0, each.last_used)
        )
