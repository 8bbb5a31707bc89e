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
class Trouble:
    failures: int = 0
    rests_until: float = 0  # 0 while it is not resting
    is_probed: bool = False


class Health:
    def __init__(self) -> None:
        self.is_down = False  # by its health route
        self.last_failure = 0.0
        self._troubles: dict[Scope, Trouble] = {}

    @property
    def state(self) -> str:
        """`up`, `down`, `resting`, or `degraded` where only some models rest."""
        if self.is_down:
            return "down"
        resting = [len(scope) for scope, trouble in self._troubles.items() if trouble.rests_until]
        return "resting" if 0 in resting else "degraded" if 1 in resting else "up"

    def is_resting(self, model: str, client: str) -> bool:
        if self.is_down or not self._troubles:
            return self.is_down
        now = time.monotonic()
        return any(trouble.is_probed or trouble.rests_until > now for trouble in self._around(model, client))

    def claim_probe(self, model: str, client: str) -> list[Trouble]:
        """Keep other requests away while this one finds out. The caller clears `is_probed` when it knows."""
        if not self._troubles:
            return []
        claimed = [trouble for trouble in self._around(model, client) if trouble.rests_until and not trouble.is_probed]
        for trouble in claimed:
            trouble.is_probed = True
        return claimed

    def answered(self, model: str, client: str, is_whole: bool) -> bool:
        """Note content, or a whole answer, and say whether that ended a rest. Only a whole one clears the count."""
        was_resting, self.is_down = self.is_down, False
        for scope in ((), (model,), (model, client)) if self._troubles else ():
            if trouble := self._troubles.get(scope):
                was_resting |= trouble.rests_until > 0
                trouble.rests_until, trouble.is_probed = 0, False
                if is_whole:
                    del self._troubles[scope]
        return was_resting

    def failed(self, fault: Fault, model: str, client: str, cooldown: float) -> bool:
        """Note a failed request, and say whether something now rests."""
        if fault not in _SCOPE_LENGTH:
            return False
        scope = (model, client)[: _SCOPE_LENGTH[fault]]
        self.last_failure = now = time.monotonic()
        trouble = self._trouble(scope)
        trouble.failures += 1
        if len(scope) == 2 and self._is_shared(model, client, trouble):
            trouble = self._trouble((model,))
            trouble.failures = max(trouble.failures, FAILURES_TO_REST)
        if trouble.failures < FAILURES_TO_REST:
            return False
        trouble.rests_until = max(trouble.rests_until, now + cooldown)
        return True

    def rest(self, seconds: float) -> None:
        self.last_failure = time.monotonic()
        self._trouble(()).rests_until = self.last_failure + seconds

    def came_back(self) -> None:
        self.is_down = False
        self._troubles.clear()

    def _is_shared(self, model: str, client: str, trouble: Trouble) -> bool:
        if (whole_model := self._troubles.get((model,))) and whole_model.is_probed:
            return True
        recently = time.monotonic() - 60
        return trouble.failures >= FAILURES_TO_REST and any(
            len(scope) == 2 and scope[0] == model and scope[1] != client and other.rests_until > max(recently, 0)
            for scope, other in self._troubles.items()
        )

    def _around(self, model: str, client: str) -> list[Trouble]:
        return [self._troubles[scope] for scope in ((), (model,), (model, client)) if scope in self._troubles]

    def _trouble(self, scope: Scope) -> Trouble:
        if scope not in self._troubles and len(self._troubles) >= _MAX_SCOPES:
            del self._troubles[next(filter(None, self._troubles))]
        return self._troubles.setdefault(scope, Trouble())
