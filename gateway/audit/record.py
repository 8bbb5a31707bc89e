"""What is known about one request. It feeds the audit log, the metrics and the process log."""

import functools
import random
import time
from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec import Struct, field

from gateway.audit.body import Body
from gateway.core.account import Account
from gateway.core.errors import Outcome
from gateway.core.jsonio import dumps, loads

if TYPE_CHECKING:
    from gateway.audit.seal.proving import Notes

INTERRUPTION = "The gateway stopped before the request ended"  # the `error` that a dead gateway's requests are given
LABEL_LENGTH = 256  # of a client's text that has a column of its own, such as `end_user`

# Why a request has no content: `bodies: false`; refused before it was kept; `erase`; retention.
ContentMissing = Literal["not_kept", "refused", "erased", "pruned"]


@functools.lru_cache(maxsize=4)
def _whole_second(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(second))


def timestamp(seconds: float | None = None) -> str:
    """A time as the log writes it: UTC text that compares correctly with SQLite's `datetime()`."""
    second, micros = divmod(int((time.time() if seconds is None else seconds) * 1e6), 1_000_000)
    return f"{_whole_second(second)}.{micros:06}"


def new_request_id() -> str:
    """Ordered by time, so that its index only ever grows at one end. It is no secret."""
    return f"req_{time.time_ns() // 1000:014x}{random.getrandbits(40):010x}"


def without_content(changes: str) -> str:
    """An attempt's `changes` with `messages.NAME` as `messages.*`, since a name inside a parameter is content."""
    names = [f"{name.partition('.')[0]}.*" if "." in name else name for name in loads(changes)]
    return dumps(list(dict.fromkeys(names))).decode()


def milliseconds_since(clock: float) -> float:
    return int((time.monotonic() - clock) * 1e5) / 100


class Finding(NamedTuple):
    """What a guard found. It never holds the matched text."""

    guard: str
    detector: str
    action: str
    position: int | None  # the message's; None elsewhere in the request


class AttemptRecord(Struct, eq=False):
    upstream: str
    upstream_model: str
    private: bool
    started_at: str = field(default_factory=timestamp)
    clock: float = field(default_factory=time.monotonic)
    upstream_request_id: str | None = None
    duration_ms: float | None = None
    status: int | None = None
    outcome: Outcome = "running"
    error_code: str | None = None
    error: str | None = None
    error_detail: str | None = None
    changes: str = "[]"  # a JSON list: what was changed in the request so that the upstream would take it
    resumed_at: int | None = None
    # While it runs, these two are an estimate for the prompt, which is what counts if the gateway dies.
    prompt_tokens: int | None = None
    cost: float | None = None


class Record(Struct, eq=False):
    endpoint: str
    id: str = field(default_factory=new_request_id)
    started_at: str = field(default_factory=timestamp)
    clock: float = field(default_factory=time.monotonic)
    key_name: str | None = None
    team: str | None = None
    end_user: str | None = None
    user_budgets: tuple[Account, ...] = ()  # the user's accounts that the cost is added to, beside the key and team
    client_ip: str | None = None
    user_agent: str | None = None
    client_request_id: str | None = None
    conversation_name: str | None = None  # from the client's header; the store works out `conversation_id`
    trace_context: tuple[str, str | None] | None = None  # the headers `traceparent` and `tracestate`; not stored
    response_digest: bytes | None = None  # of the secret by which a client can refer to this request's answer
    model: str | None = None
    stream: bool = False
    status: int | None = None
    outcome: Outcome = "running"
    error: str | None = None
    error_detail: str | None = None
    upstream: str | None = None
    upstream_model: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    usage_estimated: bool | None = None
    cost: float | None = None
    queue_ms: float | None = None
    waited_for: str | None = None  # the upstreams in whose queue it last stood
    first_token_ms: float | None = None
    duration_ms: float | None = None
    attempts: list[AttemptRecord] = field(default_factory=list)
    findings: tuple[Finding, ...] = ()
    # Content, let go of once it is written.
    body: Body | None = None
    reply_json: bytes | None = None
    content_missing: ContentMissing = "refused"  # in case there is no body
    # The store's notes: the row's number once it exists, and how far the record has got.
    seq: int | None = None
    keeps_content: bool = False
    is_settled: bool = False
    is_in_doubt: bool = False  # a commit's answer was lost, so the row may exist although `seq` is None
    is_lost: bool = False
    seal_notes: "Notes | None" = None
