"""The failure rules of docs/guides/routing.md, as pure functions of how a request's attempts have failed."""

import asyncio
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, assert_never

from gateway.config.schema import Routing
from gateway.core.errors import ApiError, Fault, UpstreamError
from gateway.routing.policy import Target
from gateway.routing.splice import Delivered

_MAX_PAUSE_SECONDS = 5
_FIRST_BACKOFF_SECONDS = 0.2
_MAX_RESUMPTIONS = 3
# A cut, a stall, a garbled event, a crash or a server's error. The others say that something is wrong with the request.
_BREAKS = (
    Fault.RESET, Fault.TIMEOUT, Fault.BAD_REPLY, Fault.LAUNCH, Fault.SERVER_ERROR, Fault.UNAVAILABLE,
    Fault.RATE_LIMITED,
)  # fmt: skip


class Failure(NamedTuple):
    """The result of an attempt that gave no whole answer."""

    target: Target
    error: UpstreamError
    is_committed: bool = False  # content has reached the client
    was_last_resort: bool = False  # the upstream was resting, but no other was left
    delivered: Delivered | None = None  # that content, where another attempt could go on from it
    cleanups: Sequence[asyncio.Task[Any]] = ()  # for the next attempt to wait for


class Step(Enum):
    REPAIR = auto()  # the same upstream again, with the error's repair if it has one; this uses no retry
    RETRY = auto()  # the same upstream again, after a pause
    NEXT = auto()
    NEXT_PRIVATE = auto()  # from now on only private upstreams, and none of this one's type
    RESUME = auto()  # the client's stream goes on with another attempt
    GIVE_UP = auto()


class Decision(NamedTuple):
    step: Step
    is_done_here: bool = False  # this upstream is not asked again
    backoff: float = 0  # before a retry; the relay takes off a random part
    counts_for_health: bool = False
    rest: float = 0  # how long the upstream has asked to be left alone


History = Sequence[tuple[Failure, Decision]]


def decide(failure: Failure, history: History, routing: Routing) -> Decision:
    """What follows a failure, given the request's earlier ones."""
    error = failure.error
    if error.repair and not failure.is_committed and error.repair.name not in repairs_for(failure.target, history):
        return Decision(Step.REPAIR)

    tries = 1 + sum(
        past.target == failure.target and decision.step in (Step.RETRY, Step.RESUME) for past, decision in history
    )
    rest = 0.0
    match error.fault:
        case Fault.RESET | Fault.RATE_LIMITED | Fault.UNAVAILABLE | Fault.SERVER_ERROR:
            if error.retry_after and error.retry_after > _MAX_PAUSE_SECONDS:
                step, rest = Step.NEXT, error.retry_after
            else:
                step = Step.RETRY if error.repeatable and tries <= routing.retries else Step.NEXT
        case Fault.STALE | Fault.CONNECT | Fault.TIMEOUT | Fault.BAD_REPLY | Fault.LAUNCH | Fault.DIVERGED:
            step = Step.NEXT
        case Fault.UNAUTHORIZED | Fault.FORBIDDEN | Fault.NOT_FOUND | Fault.CONTEXT | Fault.UNSUPPORTED:
            step = Step.NEXT
        case Fault.BAD_REQUEST:
            # It may be about this server's own rules, but a guess is no reason to send a prompt outside.
            step = Step.GIVE_UP if error.is_verdict else Step.NEXT_PRIVATE
        case Fault.PREEMPTED:
            return Decision(Step.GIVE_UP if failure.is_committed else Step.REPAIR)
        case Fault.OVERLOADED:
            step = Step.GIVE_UP
        case _:
            assert_never(error.fault)
    is_done_here = step is not Step.RETRY

    resumptions = sum(decision.step is Step.RESUME for _, decision in history)
    if failure.is_committed:
        is_break = error.fault in _BREAKS and error.resumable and not error.is_verdict
        can_resume = failure.delivered and is_break and routing.resume != "never"
        step = Step.RESUME if can_resume and resumptions < _MAX_RESUMPTIONS else Step.GIVE_UP
        is_done_here = bool(rest) or not error.repeatable or tries > routing.retries
    elif resumptions and (error.fault is Fault.DIVERGED or error.is_verdict):
        step = Step.GIVE_UP
    elif resumptions and error.fault is Fault.BAD_REQUEST:  # it refuses the continuation, which is not the client's
        step = Step.NEXT

    backoff = min(_FIRST_BACKOFF_SECONDS * 2.0 ** min(tries - 1, 10), _MAX_PAUSE_SECONDS) if step is Step.RETRY else 0
    # A request counts once against an upstream's health, however often it is retried.
    return Decision(step, is_done_here, backoff, counts_for_health=tries == 1, rest=rest)


def repairs_for(target: Target, history: History) -> dict[str, Any]:
    return dict(
        failure.error.repair
        for failure, decision in history
        if failure.target == target and decision.step is Step.REPAIR and failure.error.repair
    )


def breaks_in(history: History) -> list[Failure]:
    """The failures that came after content had reached the client."""
    return [failure for failure, _ in history if failure.is_committed]


def first_refusal_in(history: History) -> Failure | None:
    """The refusal that the client gets if none of the private upstreams that were asked after it answers."""
    return next((failure for failure, decision in history if decision.step is Step.NEXT_PRIVATE), None)


def error_on_giving_up(failure: Failure) -> ApiError:
    error, name = failure.error, failure.target.upstream
    if failure.is_committed:
        status, code = (504, "upstream_timeout") if error.fault is Fault.TIMEOUT else (502, "upstream_error")
        message = f"The answer is incomplete: upstream '{name}' {error.message}"
        return ApiError(status, message, code, detail=error.detail, outcome="truncated", verbatim=error.verbatim)
    if error.fault is Fault.OVERLOADED:
        message = f"The gateway is overloaded: upstream '{name}' {error.message}"
        return ApiError(503, message, "overloaded", retry_after=1, outcome="failed")
    status = error.status if error.status and 400 <= error.status < 500 and error.status != 422 else 400
    message = f"Upstream '{name}' refused the request"
    return ApiError(
        status, message, error.code, param=error.param, detail=error.detail, outcome="failed", verbatim=error.verbatim
    )


def error_when_none_is_left(model: str, history: History) -> ApiError | None:
    """The error for a request that no upstream answered, or None where none has failed it."""
    errors = _last_errors(history)
    if not errors:
        return None
    # An upstream that lacks the route or the model says nothing about the request, so the others' failures decide.
    errors = {target: error for target, error in errors.items() if not error.lacks_route} or errors
    telling = {target: error for target, error in errors.items() if error.fault is not Fault.NOT_FOUND}
    target, last = next(reversed((telling or errors).items()))
    faults = {error.fault for error in telling.values()}
    retry_after, param = None, None
    if not telling:
        status, code, lead = 404, "model_not_found", f"No upstream has the model '{model}'"
        param = "model"
    elif faults == {Fault.CONTEXT}:
        status, code, lead = 400, "context_length_exceeded", "The request is too long for the model's context"
    elif faults <= {Fault.UNSUPPORTED, Fault.CONTEXT}:
        status, code, lead = 400, "unsupported_feature", "No upstream can honour this request"
    elif last.fault is Fault.RATE_LIMITED:
        status, code, lead = 429, "rate_limit_exceeded", "No upstream gave an answer, and the last is rate limited"
        retry_after = last.retry_after or 1
    elif last.fault is Fault.TIMEOUT or (last.fault is Fault.CONNECT and last.code == "timeout"):
        status, code, lead = 504, "upstream_timeout", "No upstream answered in time"
    else:
        status, code, lead = 502, "upstream_error", "No upstream gave an answer"
    # What an upstream says of the gateway's credentials can hold a part of them.
    detail = None if last.fault is Fault.UNAUTHORIZED else last.detail
    message = f"{lead}. Upstream '{target.upstream}' {last.message}"
    return ApiError(
        status,
        message,
        code,
        param=param,
        detail=detail,
        retry_after=retry_after,
        outcome="failed",
        verbatim=last.verbatim,
    )


def _last_errors(history: History) -> dict[Target, UpstreamError]:
    """The last error at each target, the latest last."""
    errors: dict[Target, UpstreamError] = {}
    for failure, decision in history:
        if decision.step is not Step.REPAIR:
            errors.pop(failure.target, None)
            # A resting upstream was expected to fail, so it must not hide what a healthy one said.
            if not (failure.was_last_resort and errors):
                errors[failure.target] = failure.error
    return errors
