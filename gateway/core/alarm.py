"""Deadlines that are cheap to set and to postpone. Nearly none is ever reached, so all share one timer."""

import asyncio
import functools
import math
from collections.abc import Callable

_MIN_SECONDS_BETWEEN_SWEEPS = 0.005


class Alarm:
    """Calls `ring` at `due`. A later `due` can simply be assigned, which matters when every token does it."""

    __slots__ = ("_clock", "_ring", "due")

    def __init__(self, loop: asyncio.AbstractEventLoop, ring: Callable[[], None]) -> None:
        self._clock = _clock_of(loop)
        self._ring: Callable[[], None] | None = ring

    def set(self, due: float) -> None:
        self.due, clock = due, self._clock
        if self._ring:
            clock.alarms[self] = self._ring
            if due < clock.sweeps_at:
                clock.sweep_at(due)

    def close(self) -> None:
        self._ring = None  # also breaks the cycle with its owner
        self._clock.alarms.pop(self, None)


class _AlarmClock:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.alarms: dict[Alarm, Callable[[], None]] = {}
        self.sweeps_at = math.inf
        self._loop = loop
        self._timer: asyncio.TimerHandle | None = None

    def sweep_at(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self.sweeps_at, self._timer = due, self._loop.call_at(due, self._sweep)

    def _sweep(self) -> None:
        now = max(self._loop.time(), self.sweeps_at)  # a timer can fire a moment early
        # The next sweep is set first, so that no alarm can be lost to what another does when it rings.
        earliest = min([alarm.due for alarm in self.alarms if alarm.due > now], default=None)
        self.sweeps_at = math.inf
        if earliest is not None:
            self.sweep_at(max(earliest, now + _MIN_SECONDS_BETWEEN_SWEEPS))
        for alarm in [alarm for alarm in self.alarms if alarm.due <= now]:
            if ring := self.alarms.pop(alarm, None):
                ring()


_clock_of = functools.lru_cache(maxsize=1)(_AlarmClock)
