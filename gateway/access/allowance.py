"""What a key has used of its limits. It is kept by the key's name, so a reload or a rotation resets nothing."""

import math
import time
from collections import deque
from datetime import UTC, datetime, timedelta
from typing import Self

from gateway.config.schema import Budget, Key
from gateway.core.errors import ApiError


class Allowance:
    __slots__ = ("_spend", "_starts", "active")

    def __init__(self) -> None:
        self.active = 0
        self._starts: deque[float] = deque()  # of the last minute's requests
        self._spend: dict[str, float] = {}  # by UTC day

    def admit(self, key: Key, headers: dict[str, str]) -> Self:
        """Count a request in, or raise a 429. It counts until the `with` block of the result ends."""
        is_busy = key.max_concurrency is not None and self.active >= key.max_concurrency
        if limit := key.requests_per_minute:
            now, starts = time.monotonic(), self._starts
            while starts and starts[0] <= now - 60:
                starts.popleft()
            is_too_fast = len(starts) >= limit
            if not (is_too_fast or is_busy):
                starts.append(now)
            headers["x-ratelimit-limit-requests"] = str(limit)
            headers["x-ratelimit-remaining-requests"] = str(max(limit - len(starts), 0))
            headers["x-ratelimit-reset-requests"] = f"{math.ceil(starts[-1] - now + 60) if starts else 0}s"
            if is_too_fast:
                message = f"This key may make {limit} requests a minute"
                raise ApiError(429, message, "rate_limit_exceeded", retry_after=starts[-limit] + 60 - now)
        if is_busy:
            message = f"This key may have {key.max_concurrency} requests in flight"
            raise ApiError(429, message, "concurrency_limit_exceeded", retry_after=1)
        self.active += 1
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.active -= 1

    def spend(self, day: str, cost: float) -> None:
        self._spend[day] = self._spend.get(day, 0) + cost

    def budget_error(self, budget: Budget) -> ApiError | None:
        """The error for a budget that is spent."""
        now = datetime.now(UTC)
        today = now.replace(hour=0, minute=0, second=0, microsecond=0)
        next_month = (today.replace(day=1) + timedelta(days=31)).replace(day=1)
        periods = (
            ("monthly", budget.month, f"{now:%Y-%m}", next_month),
            ("daily", budget.day, f"{now:%Y-%m-%d}", today + timedelta(days=1)),
        )
        for period, limit, prefix, end in periods:
            if limit is not None and sum(cost for day, cost in self._spend.items() if day.startswith(prefix)) >= limit:
                message = f"This key has spent its {period} budget of {limit:g}"
                return ApiError(429, message, "budget_exceeded", retry_after=(end - now).total_seconds())
        return None
