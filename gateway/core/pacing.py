"""Lets other requests through while a large one is worked on."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

_STRETCH_SECONDS = 0.02
# A request takes many iterations of the loop, so yielding for one would let it advance by only a step.
_PAUSE_SECONDS = 0.01
_LONG_STEPS = ThreadPoolExecutor(1, "large-request")  # more threads would only take more time from the loop
_VERY_LONG_STEPS = ThreadPoolExecutor(1, "huge-text")
_VERY_LONG_BYTES = 2**17


class Pacer:
    """One request's work on the event loop."""

    __slots__ = ("_ends_at", "is_slow")

    def __init__(self) -> None:
        self._ends_at = monotonic() + _STRETCH_SECONDS
        self.is_slow = False

    async def yield_if_due(self) -> None:
        """Pause, if the work has gone on for long."""
        if monotonic() > self._ends_at:
            await asyncio.sleep(_PAUSE_SECONDS)
            self._ends_at, self.is_slow = monotonic() + _STRETCH_SECONDS, True


async def join_with_pauses(parts: Iterable[bytes]) -> bytes:
    """For parts that take long to make."""
    data, pacer = BytesIO(), Pacer()
    for part in parts:
        data.write(part)
        await pacer.yield_if_due()
    return data.getvalue()


async def in_thread(step: Callable[..., T], *arguments: object) -> T:
    """For a long step that cannot pause. It must change nothing that the loop uses."""
    return await asyncio.get_running_loop().run_in_executor(_LONG_STEPS, step, *arguments)


async def in_thread_to_its_end(step: Callable[..., T], *arguments: object) -> T:
    """For a very long step. It may change its own request, since a cancellation waits for it."""
    running = _VERY_LONG_STEPS.submit(step, *arguments)
    try:
        return await asyncio.wrap_future(running)
    finally:
        while not (running.cancel() or running.done()):
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(_PAUSE_SECONDS)


async def in_thread_if(is_long: bool, step: Callable[..., T], *arguments: object) -> T:
    return await in_thread(step, *arguments) if is_long else step(*arguments)


async def in_thread_by_size(size: int, quick_size: int, step: Callable[..., T], *arguments: object) -> T:
    """For a step that could take seconds on a large text. It then holds up only others of its kind."""
    if size > _VERY_LONG_BYTES:
        return await asyncio.get_running_loop().run_in_executor(_VERY_LONG_STEPS, step, *arguments)
    return await in_thread_if(size > quick_size, step, *arguments)
