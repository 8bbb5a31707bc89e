"""An event loop whose clock stands still while the gateway is not running, whether it is blocked or suspended.

Every timeout goes by the loop's clock, so none can blame an upstream for time in which nobody was listening to it.
What must follow real time, such as a rate limit or a row's duration, reads `time.monotonic` instead.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context
from time import monotonic
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import SelectorEventLoop as BaseLoop
else:
    try:
        from uvloop import Loop as BaseLoop
    except ImportError:
        from asyncio import SelectorEventLoop as BaseLoop

_BEAT_SECONDS = 0.1
_MAX_SECONDS_PER_BEAT = 0.15  # so this is the most that a stall of any length can count for
_TIMER_PRECISION_SECONDS = 0.002


class _StallFreeClock(BaseLoop):
    """The clock cannot run far past its last heartbeat. This alone is enough for asyncio's own loop."""

    def __init__(self) -> None:
        self._stalled_seconds = 0.0
        self._stops_at = monotonic()
        super().__init__()
        self.call_soon(self._beat)

    def time(self) -> float:
        now = monotonic()
        return (now if now < self._stops_at else self._stops_at) - self._stalled_seconds

    def _beat(self) -> None:
        now = monotonic()
        self._stalled_seconds += max(now - self._stops_at, 0)
        self._stops_at = now + _MAX_SECONDS_PER_BEAT
        self.call_later(_BEAT_SECONDS, self._beat)


class _StallFreeTimers(_StallFreeClock):
    """uvloop's timers do not ask `time`, so each is checked against it when it fires. Its `call_at` comes here too."""

    def call_later(self, delay: float, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        return _Timer(self, delay, callback, args, context)


class _Timer:
    __slots__ = ("_due", "_handle")

    def __init__(
        self, loop: BaseLoop, delay: float, callback: Callable[..., object], args: Any, context: Context | None
    ) -> None:
        self._due = loop.time() + delay
        self._handle = BaseLoop.call_later(loop, delay, self._fire, loop, callback, args, context=context)

    def when(self) -> float:
        return self._due

    def cancel(self) -> None:
        self._handle.cancel()

    def cancelled(self) -> bool:
        return self._handle.cancelled()

    def _fire(self, loop: BaseLoop, callback: Callable[..., object], args: Any) -> None:
        left = self._due - loop.time()
        if left > _TIMER_PRECISION_SECONDS:
            self._handle = BaseLoop.call_later(loop, left, self._fire, loop, callback, args)
        else:
            self._handle.cancel()  # which breaks the cycle with it
            callback(*args)


def new_event_loop() -> asyncio.AbstractEventLoop:
    return _StallFreeClock() if BaseLoop is asyncio.SelectorEventLoop else _StallFreeTimers()
