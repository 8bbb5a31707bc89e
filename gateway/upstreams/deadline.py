"""The time that an attempt is given."""

import asyncio
from types import TracebackType

from gateway.config.schema import Timeouts
from gateway.core.alarm import Alarm
from gateway.core.errors import Fault, UpstreamError


class Deadline:
    """An attempt's `timeouts.first_token`, `idle` and `total`. Adapters need none of their own.

    It is a `with` block that is cancelled when time is up, and then raises a timeout.
    """

    __slots__ = (
        "_alarm",
        "_ends_at",
        "_has_content",
        "_is_paused",
        "_is_stream",
        "_loop",
        "_missed",
        "_task",
        "_timeouts",
    )

    def __init__(self, timeouts: Timeouts, is_stream: bool) -> None:
        self._timeouts = timeouts
        self._is_stream = is_stream
        self._has_content = self._is_paused = False
        self._missed: UpstreamError | None = None

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._loop = task, task.get_loop()
        self._alarm = Alarm(self._loop, self._expire)
        self.restart()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._alarm.close()
        if self._missed and isinstance(error, asyncio.CancelledError) and self._task.uncancel() == 0:
            raise self._missed from None

    def restart(self) -> None:
        now, timeouts = self._loop.time(), self._timeouts
        self._ends_at = now + timeouts.total
        self._alarm.set(min(now + timeouts.first_token, self._ends_at) if self._is_stream else self._ends_at)

    def allow(self, seconds: float) -> None:
        """Replace all the deadlines with this one."""
        self._ends_at = self._loop.time() + seconds
        self._alarm.set(self._ends_at)

    def pause(self) -> None:
        """While the client is written to. A slow client is no fault of the upstream, so only `total` runs on."""
        self._has_content = self._is_paused = True

    def expect_next_chunk(self) -> None:
        self._is_paused = False
        due = self._loop.time() + self._timeouts.idle
        if self._alarm.due <= due < self._ends_at:
            self._alarm.due = due
        else:
            self._alarm.set(min(due, self._ends_at))

    def note_work(self) -> None:
        """The upstream shows that it is at work on its answer, though it has nothing to send."""
        if self._is_stream:
            wait = self._timeouts.idle if self._has_content else self._timeouts.first_token
            self._alarm.set(min(self._loop.time() + wait, self._ends_at))

    def preempt(self) -> None:
        self._interrupt(Fault.PREEMPTED, "was needed for a request that waited")

    def _expire(self) -> None:
        if self._alarm.due >= self._ends_at:
            self._interrupt(Fault.TIMEOUT, "did not finish in time (timeouts.total)")
        elif self._is_paused:
            self._alarm.set(min(self._loop.time() + self._timeouts.idle, self._ends_at))
        elif self._has_content:
            self._interrupt(Fault.TIMEOUT, "stalled (timeouts.idle)")
        else:
            self._interrupt(Fault.TIMEOUT, "sent no token in time (timeouts.first_token)")

    def _interrupt(self, fault: Fault, message: str) -> None:
        if self._missed is None:
            self._missed = UpstreamError(fault, message)
            self._task.cancel()
