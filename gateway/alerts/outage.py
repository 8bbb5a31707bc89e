"""`log_unwritable`, which the gateways cannot agree on through the log."""

import math

from gateway.alerts.faults import calm_for
from gateway.alerts.messages import Alert
from gateway.audit.record import timestamp
from gateway.core.jsonio import Json

KIND = "log_unwritable"
_TURN_SECONDS = 600


class Outage:
    """The oldest gateway tells of it. Since that one may have died too, the others take turns if it lasts."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._began_at: float | None = None
        self._seen_at = self._ended_at = -math.inf
        self._calm = 0.0
        self._told: Json | None = None

    def follow(self, seen: Json | None, older_gateways: int, now: float) -> Alert | None:
        """`seen` is the alert's detail while the log cannot be written. Returns what there is to say."""
        if seen:
            self._seen_at = now
            if self._began_at is None:
                self._began_at, self._calm = now, calm_for(KIND, self._calm, now - self._ended_at)
            if not self._told and now - self._began_at >= older_gateways * _TURN_SECONDS:
                self._told = seen
                return Alert(KIND, timestamp(), self._node, seen)
        elif self._began_at is not None and now - self._seen_at > self._calm:
            told, self._told, self._began_at, self._ended_at = self._told, None, None, now
            if told:
                return Alert(KIND, timestamp(), self._node, told | {"over": True})
        return None
