"""What one gateway knows of an upstream, and since when, in words for the operator."""

from typing import NamedTuple

from gateway.core.jsonio import Json
from gateway.routing.backend import Backend
from gateway.routing.health import FAILURES_TO_REST
from gateway.routing.observations import FRESH_SECONDS, MAX_FAILURES

FAILURE_MINUTES = 5


class Verdict(NamedTuple):
    state: str
    reason: str


def status_of(backend: Backend, now: float) -> Json:
    upstream, observed = backend.upstream, backend.observed
    last = observed.failures[-1] if observed.failures else None
    return _verdict(backend, now)._asdict() | {
        "name": upstream.name,
        "type": upstream.type,
        "private": upstream.private,
        "enabled": upstream.enabled,
        "failures": len(observed.failures_after(now - FAILURE_MINUTES * 60)),
        "seconds_since_answer": now - observed.answered_at if observed.answered_at > 0 else None,
        "last_error": last and (now - last.at, last.message),
        "active": backend.slots.active,
        "limit": backend.slots.limit,
        "has_own_slots": backend.adapter.own_slots is not None,
        "waiting": backend.slots.waiting,
        "local_models": backend.adapter.model_states(),
        "models": [*upstream.models, *(upstream.allow or ())],
    }


def _verdict(backend: Backend, now: float) -> Verdict:
    """The worst thing that is still known to be so."""
    observed, resting = backend.observed, backend.health.state
    answered = f"answered {ago(now - observed.answered_at)}" if observed.answered_at > 0 else ""
    has_answered = now - observed.answered_at < FRESH_SECONDS
    is_checked = now - observed.checked_at < FRESH_SECONDS
    if check := observed.failing_check(now):
        return Verdict("down", f"for {span(now - check.at)}: it {check.message}")

    in_a_row = observed.failures_after(observed.answered_at)
    streak = f"{counted(len(in_a_row))} in a row" if len(in_a_row) > 1 else "its last request failed"
    if resting == "resting":
        return Verdict("resting", streak)
    if in_a_row and not (has_answered and len(in_a_row) < FAILURES_TO_REST):
        last = in_a_row[-1]
        if observed.is_reachable_again and is_checked:
            return Verdict("no recent traffic", "it can be reached again")
        if now - last.at < FAILURE_MINUTES * 60:
            return Verdict("failing", f"for {span(now - in_a_row[0].at)}: {streak}")
        return Verdict("no recent traffic", streak)
    if resting == "degraded":
        return Verdict("degraded", "some of its models rest")
    if has_answered:
        is_shaky = len(observed.failures_after(now - FRESH_SECONDS)) >= FAILURES_TO_REST
        return Verdict("degraded", f"{answered}, between failures") if is_shaky else Verdict("up", answered)
    if observed.streams:
        return Verdict("up", "is in the middle of an answer")
    if (
        backend.upstream.url
        and (backend.is_watched or backend.upstream.private)
        and is_checked
        and not observed.failed_check
    ):
        return Verdict("up", "passes its health check")
    if backend.slots.active:
        return Verdict("no answer yet", answered)
    return Verdict("no recent traffic", answered)


def counted(failures: int) -> str:
    return f"{failures}{'+' if failures >= MAX_FAILURES else ''} {'failure' if failures == 1 else 'failures'}"


def ago(seconds: float) -> str:
    return "just now" if seconds < 2 else f"{span(seconds)} ago"


def span(seconds: float) -> str:
    for size, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds:.0f} s"
