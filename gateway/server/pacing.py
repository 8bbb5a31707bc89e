"""Lets other requests through between the steps of a large one."""

import asyncio
from time import monotonic

_TURN_SECONDS = 0.02
# A request takes many iterations of the loop, so yielding for one would let it advance by only a step.
_PAUSE_SECONDS = 0.01


class Turn:
    """A stretch of work on the event loop."""

    __slots__ = ("_ends_at",)

    def __init__(self) -> None:
        self._ends_at = monotonic() + _TURN_SECONDS

    async def give_way(self) -> None:
        """Pause, if the work has gone on for long."""
        if monotonic() > self._ends_at:
            await asyncio.sleep(_PAUSE_SECONDS)
            self._ends_at = monotonic() + _TURN_SECONDS
