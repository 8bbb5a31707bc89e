"""A deadline that is cheap to postpone."""

import asyncio
from collections.abc import Callable


class Alarm:
    """Calls `ring` at `due`. Assigning a later `due` costs no timer, which matters when every token does it."""

    __slots__ = ("_handle", "_loop", "_ring", "_wakes_at", "due")

    def __init__(self, loop: asyncio.AbstractEventLoop, ring: Callable[[], None]) -> None:
        self._loop = loop
        self._ring: Callable[[], None] | None = ring
        self._handle: asyncio.TimerHandle | None = None
        self._wakes_at = self.due = 0.0

    def set(self, due: float) -> None:
        self.due = due
        if self._handle is None or due < self._wakes_at:
            if self._handle is not None:
                self._handle.cancel()
            self._wakes_at = due
            self._handle = self._loop.call_at(due, self._wake) if self._ring else None

    def close(self) -> None:
        self._ring = None  # also breaks the cycle with its owner
        if self._handle is not None:
            self._handle.cancel()
            self._handle = None

    def _wake(self) -> None:
        self._handle = None
        if self.due > self._wakes_at:
            self.set(self.due)
        elif self._ring:
            self._ring()
