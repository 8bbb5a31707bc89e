"""What the rest of the gateway knows of the database: its interfaces, and the values that cross them.

A gateway writes through a `Committer`. The commands and the dashboard read through `ReadableStore`. `Upkeep` is the
operator's work on a log, which needs no gateway. opening.py opens them.
"""

from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, get_args

from gateway.audit.record import LABEL_LENGTH, Record
from gateway.core.account import Account
from gateway.core.errors import Outcome
from gateway.core.jsonio import Json

if TYPE_CHECKING:
    from gateway.audit.search.matches import Match
    from gateway.config.schema import Audit

OUTCOMES = get_args(Outcome)
FAILURES = ("failed", "truncated", "interrupted")
ANY_FAILURE = "error"  # as a filter's `outcome`
LACKABLE = ("key", "team", "model", "upstream", "user")
PERIODS = ("month", "day", "hour")
GROUPS = (*LACKABLE, "conversation", *PERIODS)
TOTALS = (
    "requests", "ok", "rejected", "failed", "prompt_tokens", "completion_tokens", "cached_tokens", "cost",
    "without_cost",
)  # fmt: skip
# The `requests` view without its three columns of content.
COLUMNS = (
    "id", "started_at", "node", "key_name", "end_user", "client_ip", "user_agent", "client_request_id", "endpoint",
    "model", "stream", "status", "outcome", "error", "upstream", "upstream_model", "finish_reason", "prompt_tokens",
    "completion_tokens", "cached_tokens", "usage_estimated", "cost", "queue_ms", "first_token_ms", "duration_ms",
    "team", "conversation_id", "waited_for", "content_missing",
)  # fmt: skip

# A request's COLUMNS, and `preview`, which is how its last message starts. Claude Code puts reminders in front of what
# was typed and a system message after it, and those are passed over.
Summary = Json
# Its `id`, TOTALS, `started_at` and `last_at`; the `preview` of its first request; and LATEST of its latest.
# Clients ask for a title before the answer, so the second request counts as first if only it is streamed or has tools.
Conversation = Json
LATEST = ("key_name", "team", "end_user", "model", "upstream", "outcome")
ContentColumn = Literal["request_json", "response_json"]


class StoreError(Exception):
    """The database did not do what was asked. The message is the database's own."""


class StoreUnavailable(StoreError):
    """The database is at fault (locked, full, unreadable), as opposed to one value that it was given."""


class CommitInDoubt(StoreUnavailable):
    """The answer to a commit was lost. The store keeps the events, and the records must be written again."""


class InvalidCursor(ValueError):
    """The text is not a cursor of this store. The message says what one must be."""


# Writing


class Event(NamedTuple):
    at: str
    kind: str
    detail: Json


class Spend(NamedTuple):
    day: str
    account: Account
    cost: float


class Condition(NamedTuple):
    displacement: str | None = None  # how the log was deleted, moved or replaced; nothing can be written after that
    is_full: bool = False
    free_bytes: int = 0
    disk_bytes: int = 0
    wal_bytes: int = 0


class Committer(Protocol):
    """One gateway's hold on the log. It takes one commit at a time, and never holds up the event loop."""

    interrupted_at_start: int  # requests that dead gateways had left running

    @property
    def condition(self) -> Condition | None:
        """Of the log's files, where they are on this machine."""

    @property
    def troubles(self) -> list[str]:
        """A word for each thing that is wrong although commits may succeed."""

    def watch(self, expect_failure: Callable[[], None]) -> None:
        """Have this called whenever the next commit is likely to fail."""

    async def spend_since(self, day: str) -> Iterable[Spend]:
        """What each account spent on each day, with users last and oldest first. Use it up before a commit."""

    def commit_at_once(self, records: Sequence[Record], events: Sequence[Event]) -> bool:
        """Commit if that takes no waiting, and say whether it was done."""

    async def commit(self, records: Sequence[Record], events: Sequence[Event], is_failing: bool) -> None:
        """Commit all or nothing. `is_failing` says that the last try failed, so this one should give up sooner."""

    async def close(self, is_complete: bool) -> None:
        """`is_complete` says that no row was left running, so that nobody need look for any."""


# Reading


class Filters(NamedTuple):
    """Names match exactly. `since` (included) and `until` (not included) are times from `parse_time`."""

    key: str | None = None
    model: str | None = None
    upstream: str | None = None
    outcome: str | None = None
    user: str | None = None
    since: str | None = None
    until: str | None = None
    text: str | None = None
    team: str | None = None
    conversation: str | None = None
    tried: str | None = None  # an upstream of any attempt, where `upstream` is the last
    guard: str | None = None  # one that found something
    without: tuple[str, ...] = ()  # of LACKABLE: those that the request lacks


class Page(NamedTuple):
    rows: list[Summary]  # newest first
    cursor: str | None  # opaque: pass it as `before` for the next, older page; None on the last


class Tail(NamedTuple):
    batches: AsyncIterator[list[Summary]]  # oldest first
    has_older: bool  # the limit left some out


class Detail(NamedTuple):
    request: Json  # a row of the `requests` view, whole
    messages: list[Json]  # `position`, `role`, `text`, and `json`, which is parsed
    reply: Json | None  # `response_json`, parsed
    attempts: list[Json]  # rows of the `attempts` view
    findings: list[Json]  # rows of the `findings` view


class StoredTurn(NamedTuple):
    request: Summary
    history: list[int] | None  # the messages that it sent, as keys of `Turns.messages`; None if they are not kept
    reply: str | None  # `response_json`
    attempts: list[Json]
    findings: list[Json]


class Turns(NamedTuple):
    """A stretch of a conversation as it is stored, oldest first. dialogue.py makes it readable."""

    conversation: Conversation
    first: int  # the number of the first of `listed`, from 1
    listed: list[StoredTurn]
    earlier: list[StoredTurn]  # some that came just before, to compare with
    messages: dict[int, str]  # the JSON of each distinct message, but for the largest where they are too much


class Overview(NamedTuple):
    buckets: list[Json]  # the sums, `p50` and `p95` of the time to first token, and `since` and `until`
    total: Json  # the same for the whole period
    rankings: dict[str, list[Json]]  # by key, team (if any), model and upstream: `name` and the sums, busiest first
    sample_size: int | None  # how many requests the percentiles rest on, where they are estimates


class Destination(NamedTuple):
    upstream: str
    model: str
    is_private: bool


class Routed(NamedTuple):
    """Requests that asked for the same, under the same rules, and fared alike."""

    rules: str | None  # the JSON of the `rules` event that was in force
    key: str | None
    team: str | None
    model: str
    also: list[str]  # the request's own `models`
    destination: Destination | None  # where they ended
    was_refused: bool
    requests: int
    latest_id: str
    held_by: tuple[str, str] | None = None  # the action and name of the guard that blocked them or kept them private


class KeyActivity(NamedTuple):
    last_used: str | None = None  # when its latest request started, leaving out those refused with 401
    spent_today: float = 0
    spent_this_month: float = 0


class ReadableStore(Protocol):
    """No read stays open between calls or between batches, so a slow consumer never holds the gateway up."""

    async def page(self, filters: Filters, limit: int, before: str | None = None) -> Page:
        """The newest requests, or those that follow a cursor. May raise `InvalidCursor`."""

    async def tail(self, filters: Filters, limit: int | None) -> Tail:
        """The newest `limit` requests, or all of them."""

    def follow(self, filters: Filters, limit: int | None) -> AsyncIterator[list[Summary]]:
        """Starts as `tail` does, and never ends. Each request comes once, when it has ended."""

    def export(self, filters: Filters, after: str | None, has_bodies: bool, follows: bool) -> AsyncIterator[list[Json]]:
        """Finished requests as the lines of `gateway export`. May raise `InvalidCursor`, which says what is wrong."""

    async def detail(self, request_id: str) -> Detail | None:
        """None if there is no such request."""

    async def matches(self, request_ids: Sequence[str], text: str) -> dict[str, "Match"]:
        """Where each of these requests has the text that a filter found in it, by the request's id."""

    async def content(self, request_id: str, column: ContentColumn) -> bytes | None:
        """The JSON as it is stored. Empty if it was not kept, and None if there is no such request."""

    async def conversations(self, filters: Filters, limit: int, before: str | None = None) -> Page:
        """Each `Conversation` that has a request which passes the filters, by the latest such request.

        Its totals are those of all its requests, and `request_id` is that latest one's. May raise `InvalidCursor`.
        """

    async def turns(self, conversation_id: str, first: int, limit: int) -> Turns | None:
        """Its requests from number `first` on, counted from 1. None if there is no such conversation."""

    async def turn_number(self, request_id: str) -> int | None:
        """A request's number in its conversation. None if it is in none."""

    async def recent_users(self, limit: int) -> list[str]:
        """The end users of the newest requests, latest first."""

    async def totals(self, filters: Filters, *by: str) -> list[Json]:
        """TOTALS for each combination of values of `by`, which are among GROUPS, under those names.

        `failed` counts FAILURES. Rows are in the order of their values, but the last of `by` goes costliest first
        unless it is a period.
        """

    async def overview(self, seconds: int, step: int, exact: bool = False) -> Overview:
        """The last `seconds`, in buckets that end at multiples of `step`. The first and the last are partial.

        In a busy period, percentiles may come from a sample, unless `exact`. Sums never do.
        """

    async def routed(self, apart: Sequence[str] = ()) -> list[Routed]:
        """Every request that came as far as the routing rules. Each id in `apart` is a group of its own."""

    async def spend_of(self, account: Account, since_day: str) -> list[tuple[str, float]]:
        """Each day on which the account spent anything, and how much, oldest first."""

    async def key_activity(self) -> dict[str, KeyActivity]:
        """By the key's name. A key that was never used is left out."""


# Upkeep


class Subject(NamedTuple):
    kind: Literal["key", "user", "request"]
    name: str

    @property
    def as_logged(self) -> str:
        return self.name[:LABEL_LENGTH] if self.kind == "user" else self.name


class Erased(NamedTuple):
    requests: int
    messages_erased: int
    messages_kept: int  # because other requests hold them too
    is_complete: bool  # otherwise no query finds the text, but a reader has kept its bytes on disk
    not_erased: list[str]  # where the text may still be


class Pruned(NamedTuple):
    requests: int  # deleted whole
    bodies: int  # of requests that remain


class QueryResult(NamedTuple):
    columns: list[str]
    rows: Iterator[Sequence[Any]]


class Table(NamedTuple):
    """One of a SQLite log's own tables."""

    name: str
    size: int  # in rows
    batches: Iterator[list[Json]]


class Copied(NamedTuple):
    rows: dict[str, int]  # by table
    is_new: bool  # otherwise an earlier run had finished


class Upkeep(Protocol):
    """Its methods block, and may run beside a gateway. None of them creates or migrates a log."""

    def identity(self) -> Hashable:
        """It changes when another log takes this one's place."""

    def size(self) -> int:
        """In bytes."""

    def check_files(self) -> None:
        """Refuse a restored copy that writing would corrupt. Not for a process that has the log open."""

    def check_key(self) -> bool:
        """Returns whether the log is sealed. Raises `UserError` if it is, and this was not opened with its key."""

    def make_room(self) -> None:
        """On a full disk, give up the space that was set aside for deleting."""

    def close_dead_runs(self) -> list[Spend]:
        """Mark what dead gateways left `running` as `interrupted`, and return what it was charged."""

    def tidy(self) -> None:
        """What is due whatever the settings: delete users' spend of past months, and keep `key_activity` quick."""

    def prune(self, audit: "Audit", node: str, is_thorough: bool = True) -> Pruned:
        """Apply retention. `is_thorough` also finishes what an interrupted run left, which takes longer."""

    def count(self, subject: Subject) -> int:
        """How many requests `erase` would reach."""

    def erase(self, subject: Subject, node: str, timeout: float) -> Erased:
        """Waits up to `timeout` seconds for readers. Not for a process that has the log open in another way."""

    def backup(self, target: Path) -> None:
        """Write a consistent copy, which appears whole or not at all."""

    def query(self, sql: str) -> AbstractContextManager[QueryResult]:
        """Run the operator's own SQL, which may read anything and write nothing."""


# Opening. A log that is missing, or not this version's to use, is a `UserError`.
