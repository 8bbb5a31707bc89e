"""Which guards apply to a request, and which of them decides its fate."""

from collections.abc import Iterable
from typing import NamedTuple

from gateway.config.schema import Guard

PATTERN = "pattern"  # in a finding, the detector of any of a guard's own patterns
_MASKED_BY_DEFAULT = ("secrets", "card")


class Hit(NamedTuple):
    guard: str
    detector: str


def guards_for(guards: Iterable[Guard], key: str | None, team: str | None) -> list[Guard]:
    return [
        guard
        for guard in guards
        if (guard.keys is None and guard.teams is None) or key in (guard.keys or ()) or team in (guard.teams or ())
    ]


def masked_by(guard: Guard) -> list[Hit]:
    """Those of its hits that the log does not keep."""
    if guard.mask is None:
        return [Hit(guard.name, detector) for detector in guard.detect if detector in _MASKED_BY_DEFAULT]
    return [Hit(guard.name, detector) for detector in (*guard.detect, PATTERN)] if guard.mask else []


def strictest(guards: list[Guard]) -> Guard | None:
    """The first that blocks, or else the first that keeps private."""
    return next((guard for action in ("block", "keep_private") for guard in guards if guard.action == action), None)
