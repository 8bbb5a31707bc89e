"""Rests what keeps failing, at the narrowest scope that the evidence supports.

A refused connection is the whole upstream's fault, and a 503 one model's. A 500 or a timeout can be caused by the
request itself, so it rests a model only for that client, until a second client has had the same.
"""

import time
from dataclasses import dataclass

from gateway.core.errors import Fault

FAILURES_TO_REST = 3
_MAX_SCOPES = 1000  # clients can invent model names

Scope = tuple[str, ...]  # (), (model,) or (model, client)

_SCOPE_LENGTH = {
    Fault.CONNECT: 0,
    Fault.UNAUTHORIZED: 0,
    Fault.RESET: 1,
    Fault.UNAVAILABLE: 1,
    Fault.RATE_LIMITED: 1,
    Fault.SERVER_ERROR: 2,
    Fault.TIMEOUT: 2,
    Fault.FORBIDDEN: 2,
    Fault.BAD_REPLY: 2,
}


@dataclass(slots=True)
class FailureStreak:
    failures: int = 0
    rests_until: float = 0  # 0 while it is not resting
    is_probed: bool = False

    def rests_at(self, now: float) -> bool:
        return self.is_probed or self.rests_until > now


class Health:
    def __init__(self) -> None:
        self.is_down = False  # by its health route
        self.last_failure = 0.0
        self._streaks: dict[Scope, FailureStreak] = {}

    @property
    def state(self) -> str:
        """`up`, `down`, `resting`, or `degraded` where only some models rest."""
        if self.is_down:
            return "down"
        now = time.monotonic()
        resting = [len(scope) for scope, streak in self._streaks.items() if streak.rests_at(now)]
        return "resting" if 0 in resting else "degraded" if 1 in resting else "up"

    def is_resting(self, model: str, client: str) -> bool:
        if self.is_down or not self._streaks:
            return self.is_down
        now = time.monotonic()
        return any(streak.rests_at(now) for streak in self._around(model, client))

    def claim_probe(self, model: str, client: str) -> list[FailureStreak]:
        """Keep other requests away while this one finds out. The caller clears `is_probed` when it knows."""
        if not self._streaks:
            return []
        claimed = [streak for streak in self._around(model, client) if streak.rests_until and not streak.is_probed]
        for streak in claimed:
            streak.is_probed = True
        return claimed

    def answered(self, model: str, client: str, is_whole: bool) -> bool:
        """Note content, or a whole answer, and say whether that ended a rest. Only a whole one clears the count."""
        was_resting, self.is_down = self.is_down, False
        for scope in ((), (model,), (model, client)) if self._streaks else ():
            if streak := self._streaks.get(scope):
                was_resting |= streak.rests_until > 0
                streak.rests_until, streak.is_probed = 0, False
                if is_whole:
                    del self._streaks[scope]
        return was_resting

    def failed(self, fault: Fault, model: str, client: str, cooldown: float) -> bool:
        """Note a failed request, and say whether something now rests."""
        if fault not in _SCOPE_LENGTH:
            return False
        scope = (model, client)[: _SCOPE_LENGTH[fault]]
        self.last_failure = now = time.monotonic()
        streak = self._streak(scope)
        streak.failures += 1
        if len(scope) == 2 and self._is_shared(model, client, streak):
            streak = self._streak((model,))
            streak.failures = max(streak.failures, FAILURES_TO_REST)
        if streak.failures < FAILURES_TO_REST:
            return False
        streak.rests_until = max(streak.rests_until, now + cooldown)
        return True

    def rest(self, model: str, seconds: float) -> None:
        self.last_failure = time.monotonic()
        self._streak((model,)).rests_until = self.last_failure + seconds

    def came_back(self) -> None:
        self.is_down = False
        self._streaks.clear()

    def _is_shared(self, model: str, client: str, streak: FailureStreak) -> bool:
        if (whole_model := self._streaks.get((model,))) and whole_model.is_probed:
            return True
        recently = time.monotonic() - 60
        return streak.failures >= FAILURES_TO_REST and any(
            len(scope) == 2 and scope[0] == model and scope[1] != client and other.rests_until > max(recently, 0)
            for scope, other in self._streaks.items()
        )

    def _around(self, model: str, client: str) -> list[FailureStreak]:
        return [self._streaks[scope] for scope in ((), (model,), (model, client)) if scope in self._streaks]

    def _streak(self, scope: Scope) -> FailureStreak:
        if scope not in self._streaks and len(self._streaks) >= _MAX_SCOPES:
            del self._streaks[next(filter(None, self._streaks))]
        return self._streaks.setdefault(scope, FailureStreak())
