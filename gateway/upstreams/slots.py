"""An upstream's slots, and its queue of waiting requests."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, zip_longest
from typing import TypeVar

from msgspec import Struct

from gateway.core.call import Priority

_FOR_EVER = 1e9  # seconds
K = TypeVar("K")
V = TypeVar("V")


class Slot(Struct, eq=False):
    """Room for one request."""

    slots: "Slots"
    model: str

    def release(self) -> None:
        self.slots.release(self)


class Slots:
    """One count for all models. An upstream that must load its models has a subclass that knows which it can serve."""

    def __init__(self) -> None:
        self.max_active: int | None = None
        self.active = 0
        self.queue = FairQueue()
        # The slots that lines of batches hold, oldest first, each with what makes its line give it up.
        self._preemptible: dict[Slot, Callable[[], None]] = {}
        self._preempted: set[Slot] = set()  # and not yet released

    @property
    def limit(self) -> int | None:
        """How many requests the upstream takes at once, as things stand."""
        return self.max_active

    @property
    def waiting(self) -> int:
        return len(self.queue)

    @property
    def must_ask(self) -> bool:
        """Whether other gateways share the slots, so that only `ask` can tell whether one is free."""
        return False

    async def ask(self, model: str, priority: Priority = Priority.NORMAL) -> Slot | None:
        """A slot, if one is free now. However long the answer takes, that is no time in the queue."""
        return self.take(model) if self.has_room(model) else None

    def has_room(self, model: str) -> bool:
        return self.max_active is None or self.active < self.max_active

    def take(self, model: str) -> Slot:
        """For a caller that has just seen `has_room`."""
        self.active += 1
        return Slot(self, model)

    def release(self, slot: Slot) -> None:
        self.active -= 1
        self._preempted.discard(slot)
        self.hand_out()

    @contextmanager
    def preemptible(self, slot: Slot, give_up: Callable[[], None]) -> Iterator[None]:
        """Within it, `give_up` is called if a request that is not low has to wait for the slot."""
        self._preemptible[slot] = give_up
        try:
            self.hand_out()
            yield
        finally:
            self._preemptible.pop(slot, None)

    def hand_out(self) -> None:
        """Give what is free to those whose turn it is."""
        while (waiter := self.queue.first()) and self.has_room(waiter.model):
            waiter.offer(self.take)
        if self._preemptible:
            self._preempt_for_waiters()

    def note_timeout(self, waiter: "Waiter") -> None:
        """A request has waited here in vain."""

    def _preempt_for_waiters(self) -> None:
        """One slot for each, at one of the upstreams that it waits for. The youngest line has the least to lose."""
        on_their_way = len(self._preempted)
        for waiter in self.queue.in_turn() if any(self.queue.lengths[: Priority.LOW]) else ():
            other = waiter.preempts_at
            if waiter.priority is Priority.LOW or (other and other is not self and other._preempted):
                continue
            if on_their_way:
                on_their_way -= 1
            elif slot := next((each for each in reversed(self._preemptible) if self._delays(each, waiter)), None):
                self._preempt(slot)
            else:
                continue
            waiter.preempts_at = self

    def _delays(self, slot: Slot, waiter: "Waiter") -> bool:
        return True

    def _preempt(self, slot: Slot) -> None:
        self._preempted.add(slot)
        self._preemptible.pop(slot)()


class Waiter:
    """A request that is in the queues of several upstreams, and takes the first slot that one of them offers.

    Its clock runs while other requests are in its way, and stands still while its own model is being loaded.
    """

    def __init__(
        self,
        client: str,
        model: str,
        wanted: Sequence[Slots],
        seconds: float = _FOR_EVER,
        user: str | None = None,
        priority: Priority = Priority.NORMAL,
    ) -> None:
        self.client = client
        self.user = user
        self.priority = priority
        self.model = model
        self.waited = 0.0
        self.has_timed_out = False
        self.preempts_at: Slots | None = None
        self._wanted = wanted
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._result: asyncio.Future[Slot | None] = self._loop.create_future()
        self._queues: list[FairQueue] = []
        self._loading_at: set[Slots] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._runs_since = 0.0

    @property
    def is_waiting(self) -> bool:
        return not self._result.done()

    @property
    def waits_for_load(self) -> bool:
        return bool(self._loading_at)

    @property
    def is_out_of_time(self) -> bool:
        return self.waited >= self._seconds and not self._loading_at

    def join(self, *other_queues: "FairQueue") -> None:
        """Join the queues. The upstreams then say why the request has to wait, and may begin to load its model."""
        self._queues = [*other_queues, *(slots.queue for slots in self._wanted)]
        for queue in self._queues:
            queue.add(self)
        for slots in self._wanted:
            slots.hand_out()
        self._set_clock()

    async def wait(self) -> Slot | None:
        """None means that it was dismissed, or that time ran out."""
        try:
            return await self._result
        except asyncio.CancelledError:
            if not self._result.cancelled() and (granted := self._result.result()):
                granted.release()
            raise
        finally:
            self.dismiss()
            for slots in self._wanted:
                slots.hand_out()  # others may have been held back for its sake

    def offer(self, take: Callable[[str], Slot]) -> None:
        self._leave(was_served=self.is_waiting)
        if self.is_waiting:  # a cancelled request is still queued until its task runs
            self._result.set_result(take(self.model))

    def note_cause(self, slots: Slots, is_load: bool) -> None:
        """Say whether, at this upstream, it waits for its own model or for other requests."""
        if is_load != (slots in self._loading_at):
            self._loading_at ^= {slots}
            self._set_clock()

    def dismiss(self) -> None:
        self._leave(was_served=False)
        if self.is_waiting:
            self._result.set_result(None)

    def time_out(self) -> None:
        if self.is_waiting:
            self.has_timed_out = True
            self.dismiss()
            for slots in self._wanted:
                slots.note_timeout(self)

    def _leave(self, was_served: bool) -> None:
        queues, self._queues = self._queues, []
        for queue in queues:
            queue.remove(self, was_served)
        self._set_clock()

    def _set_clock(self) -> None:
        should_run = bool(self._queues) and not self._loading_at
        if should_run and self._timer is None:
            self._runs_since = self._loop.time()
            self._timer = self._loop.call_later(self._seconds - self.waited, self.time_out)
        elif self._timer is not None and not should_run:
            self.waited += self._loop.time() - self._runs_since
            self._timer.cancel()
            self._timer = None


class FairQueue:
    """Higher priorities go first. Within one, clients take turns, and within each client's turns its users."""

    def __init__(self) -> None:
        # By priority. Clients and users are in the order of their turns, and each user's waiters oldest first.
        self._clients: list[dict[str, dict[str | None, dict[Waiter, None]]]] = [{} for _ in Priority]
        self.lengths = [0 for _ in Priority]

    def __len__(self) -> int:
        return sum(self.lengths)

    def count(self, client: str, priority: Priority) -> int:
        return sum(map(len, self._clients[priority].get(client, {}).values()))

    def add(self, waiter: Waiter) -> None:
        self._clients[waiter.priority].setdefault(waiter.client, {}).setdefault(waiter.user, {})[waiter] = None
        self.lengths[waiter.priority] += 1

    def remove(self, waiter: Waiter, was_served: bool) -> None:
        clients = self._clients[waiter.priority]
        users = clients[waiter.client]
        own = users[waiter.user]
        # Each keeps its place while its first request waits, even if a later one, for another model, is served.
        ends_users_turn = was_served and _first(own) is waiter
        ends_clients_turn = ends_users_turn and _first(users) == waiter.user
        del own[waiter]
        self.lengths[waiter.priority] -= 1
        _move_back_or_drop(users, waiter.user, ends_users_turn)
        _move_back_or_drop(clients, waiter.client, ends_clients_turn)

    def first(self) -> Waiter | None:
        for clients in self._clients:
            if clients:
                return _first(_first(_first(clients.values()).values()))
        return None

    def in_turn(self) -> list[Waiter]:
        return [
            waiter
            for clients in self._clients
            for waiter in _interleaved(_interleaved(users.values()) for users in clients.values())
        ]

    def put_first(self, is_favoured: Callable[[Waiter], bool]) -> None:
        """Move these waiters ahead of their users' other ones, and those users and clients ahead in their priority."""
        waiters = sorted(self.in_turn(), key=is_favoured, reverse=True)
        self._clients, self.lengths = [{} for _ in Priority], [0 for _ in Priority]
        for waiter in waiters:
            self.add(waiter)

    def least_entitled(self, newcomer: Waiter) -> Waiter:
        """Who leaves a queue that the newcomer has made too long.

        In the lowest priority that waits, it is the newest of whoever has the most places.
        """
        lowest = max(priority for priority in Priority if self.lengths[priority])
        is_at_stake = newcomer.priority is lowest
        counts = {client: self.count(client, lowest) for client in self._clients[lowest]}
        client = _yielding(counts, newcomer.client) if is_at_stake else _greediest(counts)
        users = self._clients[lowest][client]
        lengths = {user: len(waiters) for user, waiters in users.items()}
        user = _yielding(lengths, newcomer.user) if is_at_stake and client == newcomer.client else _greediest(lengths)
        return next(reversed(users[user]))


def _greediest(places: dict[K, int]) -> K:
    return max(places, key=places.__getitem__)


def _yielding(places: dict[K, int], newcomer: K) -> K:
    greediest = _greediest(places)
    holds_every_other_place = len(places) == 2 and places[newcomer] == 1
    return greediest if places[greediest] > places[newcomer] or holds_every_other_place else newcomer


def _first(items: Iterable[V]) -> V:
    return next(iter(items))


def _move_back_or_drop(turns: dict[K, V], name: K, ends_turn: bool) -> None:
    if not turns[name]:
        del turns[name]
    elif ends_turn:
        turns[name] = turns.pop(name)


def _interleaved(queues: Iterable[Iterable[Waiter]]) -> list[Waiter]:
    return list(filter(None, chain.from_iterable(zip_longest(*queues))))
