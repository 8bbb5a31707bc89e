"""The one queue: all the requests that wait for a slot, at whichever upstream, and the limit on their number."""

import asyncio

from gateway.core.errors import ApiError
from gateway.upstreams.slots import FairQueue, Slot, Waiter


class Queue:
    def __init__(self) -> None:
        self._waiters = FairQueue()
        self._evicted: set[Waiter] = set()

    def __len__(self) -> int:
        return len(self._waiters)

    async def wait(self, waiter: Waiter, max_queue: int, max_seconds: float) -> Slot | None:
        """A slot, or None where time ran out or the caller should look again. `max_seconds` bounds loads too."""
        waiter.join(self._waiters)
        # With `max_queue: 0`, a model's first request could otherwise never wait for its download.
        is_first_download = waiter.waits_for_load and len(self._waiters) == 1
        if waiter.is_out_of_time:
            waiter.time_out()
        elif len(self._waiters) > max_queue and waiter.is_waiting and not is_first_download:
            evicted = self._waiters.least_entitled(waiter)
            self._evicted.add(evicted)
            evicted.dismiss()
        timer = asyncio.get_running_loop().call_later(max_seconds, waiter.time_out)
        try:
            slot = await waiter.wait()
            if waiter in self._evicted:
                raise ApiError(429, "Too many requests are waiting for an upstream", "queue_full", retry_after=1)
            return slot
        finally:
            timer.cancel()
            self._evicted.discard(waiter)

    def wake_all(self) -> None:
        """Have every waiter look again, in the order of their turns: health or the configuration has changed."""
        for waiter in self._waiters.in_turn():
            waiter.dismiss()
