"""What has lately been seen of an upstream, for the dashboard. Routing never reads it. Times are monotonic."""

import math
import time
from collections import deque
from typing import NamedTuple

MAX_FAILURES = 100


class Trouble(NamedTuple):
    at: float
    message: str  # the gateway's own wording, which follows the upstream's name
    is_unreachable: bool = False


class Evidence:
    def __init__(self) -> None:
        self.answered_at = -math.inf
        self.failures: deque[Trouble] = deque(maxlen=MAX_FAILURES)  # of attempts, oldest first
        self.checked_at = -math.inf
        self.failed_check: Trouble | None = None  # while its checks fail: since when, and how the latest did

    def note_failure(self, message: str, is_unreachable: bool) -> None:
        self.failures.append(Trouble(time.monotonic(), message, is_unreachable))

    def note_check(self, problem: str | None) -> None:
        now, earlier = time.monotonic(), self.failed_check
        since = earlier.at if earlier and self.answered_at < self.checked_at else now
        self.checked_at, self.failed_check = now, None if problem is None else Trouble(since, problem)
