"""What has lately been seen of an upstream, for the operator. Routing never acts on it."""

import math
import time
from collections import deque
from typing import NamedTuple

MAX_FAILURES = 100  # that are remembered for the dashboard
FRESH_SECONDS = 30  # for how long an answer or a check says anything about the present


class Incident(NamedTuple):
    at: float
    message: str  # the gateway's own wording, which follows the upstream's name
    is_unreachable: bool = False


class Observations:
    """Times are monotonic."""

    def __init__(self) -> None:
        self.answered_at = -math.inf
        self.streams = 0  # that are in the middle of their answers
        self.failures: deque[Incident] = deque(maxlen=MAX_FAILURES)  # of attempts, oldest first
        self.checked_at = -math.inf
        self.recovered_at = -math.inf  # when a check last passed after one that had failed
        self.failed_check: Incident | None = None  # while its checks fail: since when, and how the latest did

    def failing_check(self, now: float) -> Incident | None:
        """Unless that is old news, or a request has been answered since."""
        return self.failed_check if self.checked_at > max(self.answered_at, now - FRESH_SECONDS) else None

    @property
    def is_reachable_again(self) -> bool:
        """Its last request could not connect, and a later check could."""
        last = self.failures[-1]
        return last.is_unreachable and self.checked_at > last.at and self.failed_check is None

    def failures_after(self, moment: float) -> list[Incident]:
        return [failure for failure in self.failures if failure.at > moment]

    def note_failure(self, message: str, is_unreachable: bool) -> None:
        self.failures.append(Incident(time.monotonic(), message, is_unreachable))

    def note_check(self, problem: str | None) -> None:
        now, earlier = time.monotonic(), self.failed_check
        if earlier and problem is None:
            self.recovered_at = now
        since = earlier.at if earlier and self.answered_at < self.checked_at else now
        self.checked_at, self.failed_check = now, None if problem is None else Incident(since, problem)
