"""The errors that cross module boundaries.

A `message` is the gateway's own wording and never quotes a prompt, so it may be logged anywhere. A `detail` is an
upstream's wording. It can quote a prompt, so it is kept and erased with the bodies.
"""

from enum import StrEnum
from typing import Any, Literal, NamedTuple, Self, TypeVar

E = TypeVar("E", bound=Exception)

# How a request or an attempt ended.
Outcome = Literal["running", "ok", "rejected", "failed", "truncated", "cancelled", "interrupted"]


class UserError(Exception):
    """An operator's mistake or a broken environment: shown as one message, without a traceback."""


class VerbatimError(NamedTuple):
    """An error in the very form that the upstream gave it, for a client that speaks the same API."""

    status: int
    body: dict[str, Any]


class ApiError(Exception):
    """What a client is told. Each dialect gives it its own shape."""

    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        *,
        param: str | None = None,
        detail: str | None = None,
        retry_after: float | None = None,
        is_final: bool = False,
        outcome: Outcome = "rejected",
        verbatim: VerbatimError | None = None,
    ) -> None:
        super().__init__(f"{message}: {detail}" if detail else message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.detail = detail
        self.retry_after = retry_after
        self.is_final = is_final  # no retry can cure it soon, whatever `retry_after` says
        self.outcome = outcome
        self.verbatim = verbatim


def forget_frames(error: E) -> E:
    """For an error that is kept: its frames would hold the request's body, in a cycle, until the next collection."""
    error.__traceback__ = error.__context__ = None
    return error


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"'{param}' {problem}", param=param)


class Fault(StrEnum):
    """Why an attempt failed: the values of `attempts.error_code`."""

    CONNECT = "connect_failed"
    STALE = "stale_connection"
    RESET = "reset"
    TIMEOUT = "timeout"
    RATE_LIMITED = "rate_limited"
    UNAVAILABLE = "unavailable"
    SERVER_ERROR = "server_error"
    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    NOT_FOUND = "not_found"
    CONTEXT = "context_length"
    BAD_REQUEST = "bad_request"
    UNSUPPORTED = "unsupported"
    BAD_REPLY = "bad_reply"
    LAUNCH = "launch_failed"
    DIVERGED = "diverged"
    PREEMPTED = "preempted"  # a line of a batch gave its slot up
    OVERLOADED = "gateway_overloaded"  # the gateway's own trouble, such as a lack of file descriptors


_FAULT_OF_STATUS = {
    401: Fault.UNAUTHORIZED,
    402: Fault.UNAUTHORIZED,
    403: Fault.FORBIDDEN,
    404: Fault.NOT_FOUND,
    408: Fault.UNAVAILABLE,
    424: Fault.SERVER_ERROR,
    429: Fault.RATE_LIMITED,
    502: Fault.UNAVAILABLE,
    503: Fault.UNAVAILABLE,
    504: Fault.UNAVAILABLE,
}


def fault_of_status(status: int) -> Fault:
    if status in _FAULT_OF_STATUS:
        return _FAULT_OF_STATUS[status]
    if status >= 500:
        return Fault.SERVER_ERROR
    return Fault.BAD_REQUEST if status >= 400 else Fault.BAD_REPLY


class Repair(NamedTuple):
    """A change that would make a failed call work. The next attempt's adapter finds it in `Exchange.repairs`."""

    name: str  # each is tried once at an upstream
    value: Any = True


class UpstreamError(Exception):
    """The one error that adapters raise. `message` follows the upstream's name: "answered 503"."""

    def __init__(
        self,
        fault: Fault,
        message: str,
        detail: str | None = None,
        *,
        status: int | None = None,
        code: str | None = None,
        param: str | None = None,
        retry_after: float | None = None,
        repeatable: bool = True,
        resumable: bool = True,
        repair: Repair | None = None,
    ) -> None:
        super().__init__(f"{message}: {detail}" if detail else message)
        self.fault = fault
        self.message = message
        self.detail = detail
        self.status = status
        self.code = code
        self.param = param
        self.retry_after = retry_after
        # False where the call may have started paid work, so that it is never sent to this upstream again.
        self.repeatable = repeatable
        self.resumable = resumable  # False where no other attempt can finish a stream that this has ended
        self.repair = repair
        self.verbatim: VerbatimError | None = None
        self.lacks_route = False  # the upstream does not offer this kind of call
        self.is_verdict = False  # of a content filter, which no other attempt may get round

    def as_reported(self) -> Self:
        """For one that came in the body of a reply with status 200."""
        self.message = "reported an error"
        return self


def unsupported(feature: str) -> UpstreamError:
    return UpstreamError(Fault.UNSUPPORTED, f"does not support {feature}")


def cut_short() -> UpstreamError:
    return UpstreamError(Fault.RESET, "ended its stream before the answer was finished")


def not_in_format(whose: str, what: str = "a reply") -> UpstreamError:
    return UpstreamError(Fault.BAD_REPLY, f"sent {what} that is not in {whose} format")


def too_large(what: str = "a reply") -> UpstreamError:
    return UpstreamError(Fault.BAD_REPLY, f"sent {what} larger than limits.max_body_mb", resumable=False)
