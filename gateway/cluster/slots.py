"""Upstreams' slots, counted across gateways by the upstream's name.

A gateway tells the database how many it holds and how many it wants, and keeps its own queue. The database gives free
slots to the highest priority that waits, within it to the gateways in turn, and notifies one whose turn has come.
"""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from gateway.audit.commit.lease import Lease
from gateway.cluster.channel import Channel, unreachable
from gateway.config.postgres_url import PostgresUrl
from gateway.core.call import Priority
from gateway.core.jsonio import Json
from gateway.db.connection import StoreError
from gateway.upstreams.slots import Slot, Slots


class _Share(NamedTuple):
    held: int
    waiting: list[int]  # by priority
    preemptible: int  # of those held


_NO_SHARE = _Share(0, [0 for _ in Priority], 0)


class _Ask(NamedTuple):
    model: str
    priority: Priority
    answer: asyncio.Future[Slot | None]


class SlotChannel(Channel):
    statement = "CALL committed(update_slots($1, $2, $3, $4))"
    subject = "Slots"

    def __init__(self, url: PostgresUrl, lease: Lease, serves_alone: Callable[[], bool]) -> None:
        """`serves_alone` says whether requests go on while the database is away. Slots are then counted here."""
        super().__init__(url, lease)
        self.serves_alone = serves_alone
        self._upstreams: dict[str, SharedSlots] = {}
        lease.on_failure.append(self.note_turn)  # or those who wait would not learn that nobody can notify them

    def slots_of(self, upstream: str) -> "SharedSlots":
        """The same for a name throughout, since requests can outlast their upstream's removal from the file."""
        if upstream not in self._upstreams:
            self._upstreams[upstream] = SharedSlots(self)
        return self._upstreams[upstream]

    def note_turn(self) -> None:
        """The database says that a slot may be free for this gateway."""
        for slots in self._upstreams.values():
            slots.note_turn()

    def compose(self, is_reclaim: bool) -> list[Json] | None:
        reports = ((name, slots.report(is_reclaim)) for name, slots in self._upstreams.items())
        message = [{"upstream": name} | report for name, report in reports if report]
        return message if message or is_reclaim else None

    def receive(self, answer: Any) -> None:
        for name, (given, waiting, to_preempt) in answer.items():
            self._upstreams[name].receive(given, waiting, to_preempt)

    def fail(self, error: StoreError) -> None:
        for slots in self._upstreams.values():
            slots.fail()


class SharedSlots(Slots):
    """`active` and `waiting` are this gateway's own. Without a limit, the database is never asked."""

    def __init__(self, channel: SlotChannel) -> None:
        self._max_active: int | None = None
        super().__init__()
        self._channel = channel
        self._asks: list[_Ask] = []
        self._asks_sent = 0
        self._told: _Share | None = None  # as the database has it
        self._is_report_due = False  # although this gateway's share is as it was

    @property
    def max_active(self) -> int | None:
        return self._max_active

    @max_active.setter
    def max_active(self, limit: int | None) -> None:
        has_changed, self._max_active = limit != self._max_active, limit
        if has_changed and (self.active or self.queue):  # the old limit would bind the others for as long as they last
            self._report_soon()

    @property
    def must_ask(self) -> bool:
        return self._max_active is not None and not (self._channel.is_down and self._channel.serves_alone())

    def has_room(self, model: str) -> bool:
        return not self.must_ask and super().has_room(model)

    async def ask(self, model: str, priority: Priority = Priority.NORMAL) -> Slot | None:
        if any(self.queue.lengths[: priority + 1]):
            return None  # others were here first
        answer: asyncio.Future[Slot | None] = asyncio.get_running_loop().create_future()
        self._asks.append(_Ask(model, priority, answer))
        self._channel.send_soon()
        try:
            return await answer
        except asyncio.CancelledError:
            if not answer.cancelled() and not answer.exception() and (slot := answer.result()):
                slot.release()
            raise

    def hand_out(self) -> None:
        super().hand_out()
        if self._has_news():
            self._channel.send_soon()

    def note_turn(self) -> None:
        if self.queue or self._preemptible:
            self._report_soon()

    def report(self, is_reclaim: bool) -> Json | None:
        if not (self._asks or self._is_report_due or self._has_news() or (is_reclaim and self._told)):
            return None
        self._told = self._share()
        self._asks_sent, self._is_report_due = len(self._asks), False
        asking = [sum(ask.priority is priority for ask in self._asks) for priority in Priority]
        return self._told._asdict() | {"max_active": self.max_active, "asking": asking}

    def receive(self, given: int, waiting: list[int], to_preempt: int) -> None:
        """What nobody wants any more goes back in the next round."""
        assert self._told is not None
        to_preempt -= self._told.held - self.active  # those that were released meanwhile will do
        while self._preemptible and len(self._preempted) < to_preempt:
            self._preempt(next(reversed(self._preemptible)))
        self._told = self._told._replace(held=self._told.held + given, waiting=waiting)
        active_at_most = self.active + given
        asks, self._asks = self._asks[: self._asks_sent], self._asks[self._asks_sent :]
        for priority in Priority:
            while self.active < active_at_most and (waiter := self.queue.first()) and waiter.priority is priority:
                waiter.offer(self.take)
            for ask in asks:
                if ask.priority is priority and not ask.answer.done():
                    ask.answer.set_result(self.take(ask.model) if self.active < active_at_most else None)
        self.hand_out()

    def fail(self) -> None:
        asks, self._asks = self._asks, []
        for _, _, answer in asks:
            if answer.done():
                continue
            if self._channel.serves_alone():
                answer.set_result(None)
            else:
                answer.set_exception(unreachable())
        for waiter in self.queue.in_turn() if self.must_ask else ():
            waiter.dismiss()  # it asks again, and is refused
        self.hand_out()

    def _report_soon(self) -> None:
        self._is_report_due = True
        self._channel.send_soon()

    def _preempt_for_waiters(self) -> None:
        if not self.must_ask:  # otherwise the database says when, since it knows of all that wait
            super()._preempt_for_waiters()

    def _share(self) -> _Share:
        if self._max_active is None:
            return _NO_SHARE
        return _Share(self.active, self.queue.lengths.copy(), len(self._preemptible) + len(self._preempted))

    def _has_news(self) -> bool:
        return self._share() != (self._told or _NO_SHARE)
