"""Upstreams' slots, and the requests that wait for them. Clients take turns, so a batch job cannot starve a person."""

import asyncio
from dataclasses import dataclass, field
from itertools import chain, zip_longest

from gateway.core.errors import ApiError

Lines = dict[str, dict["_Waiter", None]]  # by client, in the order of their turns; each line oldest first


@dataclass(slots=True, eq=False)
class Slots:
    limit: int | None = None
    active: int = 0
    lines: Lines = field(default_factory=dict)

    @property
    def has_room(self) -> bool:
        return self.limit is None or self.active < self.limit

    @property
    def waiting(self) -> int:
        return sum(map(len, self.lines.values()))


@dataclass(slots=True, eq=False)
class _Waiter:
    client: str
    wanted: list[Slots]
    result: asyncio.Future[Slots | ApiError | None]


class Queue:
    def __init__(self) -> None:
        self._lines: Lines = {}
        self._waiters: dict[_Waiter, None] = {}

    def __len__(self) -> int:
        return len(self._waiters)

    async def wait(self, client: str, wanted: list[Slots], seconds: float, max_queue: int) -> Slots | None:
        """Take a slot of any of `wanted`. None means that time ran out, or that the caller should look again."""
        if len(self._waiters) >= max_queue:
            self._make_room(client)
        loop = asyncio.get_running_loop()
        waiter = _Waiter(client, wanted, loop.create_future())
        self._waiters[waiter] = None
        for lines in (self._lines, *(slots.lines for slots in wanted)):
            lines.setdefault(client, {})[waiter] = None
        timer = loop.call_later(seconds, self._dismiss, waiter, None)
        try:
            result = await waiter.result
        except asyncio.CancelledError:
            self._dismiss(waiter, None)
            if not waiter.result.cancelled() and isinstance(granted := waiter.result.result(), Slots):
                self.release(granted)
            raise
        finally:
            timer.cancel()
        if isinstance(result, ApiError):
            raise result
        return result

    def release(self, slots: Slots) -> None:
        slots.active -= 1
        if slots.lines:
            self.hand_out(slots)

    def hand_out(self, slots: Slots) -> None:
        while slots.lines and slots.has_room:
            client = next(iter(slots.lines))
            slots.lines[client] = line = slots.lines.pop(client)  # to the back of the turns
            self._lines[client] = self._lines.pop(client)
            if self._dismiss(next(iter(line)), slots):
                slots.active += 1

    def wake_all(self) -> None:
        """Have every waiter look again, in the order of their turns: health or the configuration has changed."""
        for waiter in list(chain.from_iterable(zip_longest(*self._lines.values()))):
            if waiter:
                self._dismiss(waiter, None)

    def _make_room(self, client: str) -> None:
        """In a full queue, the client with the longest line gives up its newest place to one with a shorter line."""
        full = ApiError(429, "Too many requests are waiting for an upstream", "queue_full", retry_after=1)
        longest = max(self._lines.values(), key=len, default={})
        own = len(self._lines.get(client, ()))
        holds_every_place = len(self._lines) == 1 and own == 0
        if len(longest) <= own + 1 and not holds_every_place:
            raise full
        self._dismiss(next(reversed(longest)), full)

    def _dismiss(self, waiter: _Waiter, result: Slots | ApiError | None) -> bool:
        """Take a waiter out of every line, and say whether it was still there to hear the result."""
        if self._waiters.pop(waiter, False) is None:
            for lines in (self._lines, *(slots.lines for slots in waiter.wanted)):
                del lines[waiter.client][waiter]
                if not lines[waiter.client]:
                    del lines[waiter.client]
        if waiter.result.done():
            return False
        waiter.result.set_result(result)
        return True
