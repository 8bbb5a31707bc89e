"""What is known about one request. It feeds the audit log, the metrics and the process log."""

import functools
import hashlib
import random
import time
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, TypeVar

from msgspec import Struct, field

from gateway.audit.body import Body
from gateway.core.account import Account
from gateway.core.errors import Outcome
from gateway.core.jsonio import dumps, loads
from gateway.core.usage import Usage

if TYPE_CHECKING:
    from gateway.audit.seal.proving import Notes
    from gateway.audit.tool_calls import ToolCall
    from gateway.config.schema import Key

INTERRUPTION = "The gateway stopped before the request ended"  # the `error` that a dead gateway's requests are given
LABEL_LENGTH = 256  # of a client's text that has a column of its own, such as `end_user`

# Why a request has no content: `bodies: false`; refused before it was kept; `erase`; retention; its first row
# went while it ran.
ContentMissing = Literal["not_kept", "refused", "erased", "pruned", "lost"]

# An attribute that is marked with one of these is a column of the same name, which both engines write and the seal
# covers. The columns of a request that are `AtEnd` are null while it runs.
T = TypeVar("T")
Column = Annotated[T, "always"]
AtStart = Annotated[T, "start"]
AtEnd = Annotated[T, "end"]

# The `requests` view without its three columns of content: what `logs` and `export` give.
COLUMNS = (
    "id", "started_at", "node", "key_name", "end_user", "client_ip", "user_agent", "client_request_id", "endpoint",
    "model", "stream", "status", "outcome", "error", "upstream", "upstream_model", "finish_reason", "prompt_tokens",
    "completion_tokens", "cached_tokens", "usage_estimated", "cost", "queue_ms", "first_token_ms", "duration_ms",
    "team", "conversation_id", "waited_for", "content_missing", "cost_source", "request_masked", "reply_masked",
    "cached_from", "batch_id", "replay_of",
)  # fmt: skip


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


def provider_id_digest(provider_id: str) -> bytes:
    return hashlib.sha256(provider_id.encode()).digest()[:20]


def milliseconds_since(clock: float) -> float:
    return int((time.monotonic() - clock) * 1e5) / 100


class Finding(NamedTuple):
    """What a guard found. It never holds the matched text."""

    guard: str
    detector: str
    action: str
    position: int | None  # the message's; None elsewhere in the request


class AttemptRecord(Struct, eq=False):
    upstream: Column[str]
    upstream_model: Column[str]
    private: Column[bool]
    started_at: Column[str] = field(default_factory=timestamp)
    clock: float = field(default_factory=time.monotonic)
    upstream_request_id: Column[str | None] = None
    duration_ms: Column[float | None] = None
    status: Column[int | None] = None
    outcome: Column[Outcome] = "running"
    error_code: Column[str | None] = None
    error: Column[str | None] = None
    error_detail: str | None = None
    changes: Column[str] = "[]"  # a JSON list: what was changed in the request so that the upstream would take it
    resumed_at: Column[int | None] = None
    # While it runs, these are an estimate for the prompt, which is what counts if the gateway dies.
    prompt_tokens: Column[int | None] = None
    cost: Column[float | None] = None
    cost_source: Column[str | None] = None
    billed: Column[str | None] = None  # a JSON list of `Counts`
    usage: Usage | None = None  # once it has ended; for traces, and not stored


class Record(Struct, eq=False):
    endpoint: AtStart[str]
    id: AtStart[str] = field(default_factory=new_request_id)
    started_at: AtStart[str] = field(default_factory=timestamp)
    clock: float = field(default_factory=time.monotonic)
    key_name: AtStart[str | None] = None
    team: AtStart[str | None] = None
    end_user: AtStart[str | None] = None
    user_budgets: tuple[Account, ...] = ()  # the user's accounts that the cost is added to, beside the key and team
    client_ip: AtStart[str | None] = None
    user_agent: AtStart[str | None] = None
    client_request_id: AtStart[str | None] = None
    conversation_name: str | None = None  # from the client's header; the committer works out `conversation_id`
    trace_context: tuple[str, str | None] | None = None  # the headers `traceparent` and `tracestate`; not stored
    response_digest: AtStart[bytes | None] = None  # of the secret by which a client can refer to this request's answer
    batch_id: AtStart[str | None] = None
    replay_of: AtStart[str | None] = None
    replayed_key: "Key | None" = None  # that request's, whose guards apply; not stored
    model: AtStart[str | None] = None
    stream: AtStart[bool] = False
    request_masked: AtStart[bool] = False  # the log's request is not all that was sent, so it cannot stand in for it
    reply_masked: AtEnd[bool] = False  # likewise
    cached_from: AtStart[str | None] = None  # the id of the request whose answer it got
    status: AtEnd[int | None] = None
    outcome: AtEnd[Outcome] = "running"
    error: AtEnd[str | None] = None
    error_detail: str | None = None
    upstream: AtEnd[str | None] = None
    upstream_model: AtEnd[str | None] = None
    finish_reason: AtEnd[str | None] = None
    prompt_tokens: AtEnd[int | None] = None
    completion_tokens: AtEnd[int | None] = None
    cached_tokens: AtEnd[int | None] = None
    usage_estimated: AtEnd[bool | None] = None
    cost: AtEnd[float | None] = None
    cost_source: AtEnd[str | None] = None
    queue_ms: AtEnd[float | None] = None
    waited_for: AtEnd[str | None] = None  # the upstreams in whose queue it last stood
    first_token_ms: AtEnd[float | None] = None
    duration_ms: AtEnd[float | None] = None
    attempts: list[AttemptRecord] = field(default_factory=list)
    findings: tuple[Finding, ...] = ()
    tool_calls: "tuple[ToolCall, ...]" = ()  # an MCP call from the start, and those in a reply at the end
    provider_ids: tuple[tuple[bytes, str], ...] = ()  # that the reply passed on: each one's digest and upstream
    # Content, let go of once it is written.
    body: Body | None = None
    reply_json: bytes | None = None
    cache_digest: str | None = None  # by which an identical request finds the reply
    content_missing: ContentMissing = "refused"  # in case there is no body
    # The committer's notes: the row's number once it exists, and how far the record has got.
    seq: int | None = None
    keeps_content: bool = False
    is_settled: bool = False
    is_in_doubt: bool = False  # a commit's answer was lost, so the row may exist although `seq` is None
    is_lost: bool = False
    is_exempt: bool = False
    seal_notes: "Notes | None" = None


def _columns(record: type[Struct], mark: str) -> tuple[str, ...]:
    marks = {name: getattr(kind, "__metadata__", ()) for name, kind in record.__annotations__.items()}
    return tuple(name for name in marks if mark in marks[name])


START_COLUMNS, END_COLUMNS = _columns(Record, "start"), _columns(Record, "end")
ATTEMPT_COLUMNS = _columns(AttemptRecord, "always")
