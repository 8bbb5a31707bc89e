"""The upstreams' panel: what is known of each, and since when."""

import time
from typing import NamedTuple

from aiohttp import web

from gateway.core.jsonio import Json
from gateway.dashboard.rendering import render
from gateway.dashboard.visit import Visit, html
from gateway.pipeline.state import Gateway
from gateway.routing.backend import Backend
from gateway.routing.health import FAILURES_TO_REST, MAX_FAILURES, Incident

FRESH_SECONDS = 30  # for how long an answer or a check says anything about the present
_FAILURE_MINUTES = 5


class Verdict(NamedTuple):
    state: str
    reason: str


async def show(visit: Visit) -> web.Response:
    visit.viewer.require_all_rows()
    for backend in visit.gateway.router.backends.values():
        backend.check_if_quiet()
    return html(render("live.html", {"live": panel(visit.gateway)}))


def panel(gateway: Gateway) -> Json:
    """A copy of the routing state, taken on the event loop."""
    now = time.monotonic()
    return {
        "upstreams": [describe(backend, now) for backend in gateway.router.backends.values()],
        "active": len(gateway.running),
        "queued": len(gateway.router.queue),
        "audit_failure": gateway.writer.failure,
    }


def describe(backend: Backend, now: float) -> Json:
    upstream, failures = backend.upstream, backend.observed.failures
    recent = len(_failures_after(backend, now - _FAILURE_MINUTES * 60))
    return _verdict(backend, now)._asdict() | {
        "name": upstream.name,
        "type": upstream.type,
        "private": upstream.private,
        "enabled": upstream.enabled,
        "failures": f"{_counted(recent)} in {_FAILURE_MINUTES} min" if recent else None,
        "last_error": f"{_ago(failures[-1].at, now)}: it {failures[-1].message}" if failures else None,
        "active": backend.slots.active,
        "limit": backend.slots.limit,
        "waiting": backend.slots.waiting,
        "local_models": backend.adapter.model_states(),
        "models": [*upstream.models, *(upstream.allow or ())],
    }


def _verdict(backend: Backend, now: float) -> Verdict:
    """The worst thing that is still known to be so."""
    observed, resting = backend.observed, backend.health.state
    answered = f"answered {_ago(observed.answered_at, now)}" if observed.answered_at > 0 else ""
    has_answered = now - observed.answered_at < FRESH_SECONDS
    is_checked = now - observed.checked_at < FRESH_SECONDS
    if (check := observed.failed_check) and is_checked and observed.checked_at > observed.answered_at:
        return Verdict("down", f"for {_span(now - check.at)}: it {check.message}")

    in_a_row = _failures_after(backend, observed.answered_at)
    streak = f"{_counted(len(in_a_row))} in a row" if len(in_a_row) > 1 else "its last request failed"
    if resting == "resting":
        return Verdict("resting", streak)
    if in_a_row and not (has_answered and len(in_a_row) < FAILURES_TO_REST):
        last = in_a_row[-1]
        if last.is_unreachable and observed.checked_at > last.at and is_checked and not check:
            return Verdict("no recent traffic", "it can be reached again")
        if now - last.at < _FAILURE_MINUTES * 60:
            return Verdict("failing", f"for {_span(now - in_a_row[0].at)}: {streak}")
        return Verdict("no recent traffic", streak)
    if resting == "degraded":
        return Verdict("degraded", "some of its models rest")
    if has_answered:
        is_shaky = len(_failures_after(backend, now - FRESH_SECONDS)) >= FAILURES_TO_REST
        return Verdict("degraded", f"{answered}, between failures") if is_shaky else Verdict("up", answered)
    if backend.is_watched and is_checked and not check:
        return Verdict("up", "passes its health check")
    if backend.slots.active:
        return Verdict("no answer yet", answered)
    return Verdict("no recent traffic", answered)


def _failures_after(backend: Backend, moment: float) -> list[Incident]:
    return [failure for failure in backend.observed.failures if failure.at > moment]


def _counted(failures: int) -> str:
    return f"{failures}{'+' if failures == MAX_FAILURES else ''} {'failure' if failures == 1 else 'failures'}"


def _ago(moment: float, now: float) -> str:
    return "just now" if now - moment < 2 else f"{_span(now - moment)} ago"


def _span(seconds: float) -> str:
    for size, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds:.0f} s"
