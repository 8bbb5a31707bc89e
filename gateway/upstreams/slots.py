"""An upstream's slots, and its line of waiting requests."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gateway.upstreams.line import Line

_FOR_EVER = 1e9  # seconds


@dataclass(slots=True, eq=False)
class Slot:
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
        self.line: Line[Waiter] = Line()

    @property
    def limit(self) -> int | None:
        """How many requests the upstream takes at once, as things stand."""
        return self.max_active

    @property
    def waiting(self) -> int:
        return len(self.line)

    @property
    def must_ask(self) -> bool:
        """Whether other gateways share the slots, so that only `ask` can tell whether one is free."""
        return False

    async def ask(self, model: str) -> Slot | None:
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
        self.hand_out()

    def hand_out(self) -> None:
        """Give what is free to those whose turn it is."""
        while (waiter := self.line.first()) and self.has_room(waiter.model):
            waiter.offer(self.take)

    def note_timeout(self, model: str) -> None:
        """A request has waited here in vain."""


class Waiter:
    """A request that stands in the lines of several upstreams, and takes the first slot that one of them offers.

    Its clock runs while other requests are in its way, and stands still while its own model is being loaded.
    """

    def __init__(
        self, client: str, model: str, wanted: Sequence[Slots], seconds: float = _FOR_EVER, user: str | None = None
    ) -> None:
        self.client = client
        self.user = user
        self.model = model
        self.waited = 0.0
        self.has_timed_out = False
        self._wanted = wanted
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._result: asyncio.Future[Slot | None] = self._loop.create_future()
        self._lines: list[Line[Waiter]] = []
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

    def join(self, *other_lines: "Line[Waiter]") -> None:
        """Stand in line. The upstreams then say why the request has to wait, and may begin to load its model."""
        self._lines = [*other_lines, *(slots.line for slots in self._wanted)]
        for line in self._lines:
            line.add(self)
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
        if self.is_waiting:  # a cancelled request is still in line until its task runs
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
                slots.note_timeout(self.model)

    def _leave(self, was_served: bool) -> None:
        lines, self._lines = self._lines, []
        for line in lines:
            line.remove(self, was_served)
        self._set_clock()

    def _set_clock(self) -> None:
        should_run = bool(self._lines) and not self._loading_at
        if should_run and self._timer is None:
            self._runs_since = self._loop.time()
            self._timer = self._loop.call_later(self._seconds - self.waited, self.time_out)
        elif self._timer is not None and not should_run:
            self.waited += self._loop.time() - self._runs_since
            self._timer.cancel()
            self._timer = None
