"""Bounds the content kept of requests that no upstream got. They cost a client nothing, so no limit slows them."""

import time
from collections import Counter
from collections.abc import Callable

from gateway.core.jsonio import Json

_BYTES_PER_KEY = 4 * 2**20
_PERIOD_SECONDS = 3600


class RefusalQuota:
    def __init__(self, add_event: Callable[[str, Json], None]) -> None:
        self._add_event = add_event
        self._period_end = 0.0
        self._kept: Counter[str | None] = Counter()
        self._reported: set[str | None] = set()

    def take(self, key_name: str | None, size: int) -> bool:
        """Whether this many more bytes may be kept."""
        if (now := time.monotonic()) >= self._period_end:
            self._period_end = now + _PERIOD_SECONDS
            self._kept.clear()
            self._reported.clear()
        if self._kept[key_name] + size <= _BYTES_PER_KEY:
            self._kept[key_name] += size
            return True
        if key_name not in self._reported:
            self._reported.add(key_name)
            self._add_event("content_dropped", {"key": key_name})
        return False
