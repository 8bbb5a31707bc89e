"""A client's request: in the inner form (OpenAI's format, with unknown fields kept), and as it came."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from gateway.core.encoded_messages import EncodedMessages
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json, dumps
from gateway.core.operation import Operation, operation_for

_LONG_CONVERSATION = 8
_content_of, _role_of = itemgetter("content"), itemgetter("role")


class Priority(IntEnum):
    """In the order in which they are served."""

    HIGH = 0
    NORMAL = 1
    LOW = 2


class Original(NamedTuple):
    """The request as the client sent it, for an upstream that speaks the same API."""

    route: str
    body: Json
    headers: Mapping[str, str]  # only those that the dialect says belong to the request
    dropped: Sequence[str] = ()  # what has been taken out of those two
    earlier_messages: Sequence[Json] = ()  # in the inner form: the turns from the log that the body follows
    is_large: bool = False  # going through all of it would hold up other requests
    # Where the body can hold what only the gateway could read: gives the request as an upstream can.
    make_readable: "Callable[[Original], Original] | None" = None


@dataclass(slots=True)
class Call:
    kind: str  # names its operation, such as chat
    body: Json
    # Parameters of the client's dialect that the inner form cannot carry.
    dropped: list[str] = field(default_factory=list)
    # Whether the client is told which stop sequence matched. Adapters put it in the finishing choice's `stop_reason`.
    reports_stop: bool = False
    # Whether a dialect built the messages, so that the client has no say in how they are laid out.
    is_translated: bool = False
    # Whether the last message is the start of the assistant's answer, which is to be continued.
    wants_prefill: bool = False
    # Where the inner form lacks a part of the conversation: the refusal, unless the request can pass through.
    untranslatable: ApiError | None = None
    # The bytes of an upload. The body's `file` only describes them.
    upload: bytes | memoryview = b""
    # The pipeline fills in the rest.
    priority: Priority = Priority.NORMAL
    side: str | None = None  # the other model to which a split sends it first
    digest: bytes | None = None  # for the cache: what identical requests have in common
    kept_private_by: str | None = None  # the guard for which it may go only to private upstreams
    original: Original | None = None
    is_huge: bool = False  # even encoding it would hold up other requests
    encoded_messages: EncodedMessages | None = None
    operation: Operation = field(init=False)

    def __post_init__(self) -> None:
        self.operation = operation_for(self.kind)

    def encode(self, body: Json) -> bytes:
        """A body derived from this call, as JSON."""
        if self.encoded_messages and type(body.get("messages")) is list:
            body = body | {"messages": self.encoded_messages.reuse_in(body["messages"])}
        return dumps(body)

    @property
    def model(self) -> str:
        name: str = self.body["model"]
        return name

    @property
    def stream(self) -> bool:
        return self.operation.can_stream if self.body.get("stream") is True else self.operation.streams_bytes

    @property
    def wants_usage_chunk(self) -> bool:
        return bool((self.body.get("stream_options") or {}).get("include_usage"))


def text_of(message: Json | str) -> str:
    """A message's text, without its images and other parts."""
    content = message if isinstance(message, str) else message.get("content")
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if isinstance(part.get("text"), str))
    return content if isinstance(content, str) else ""


def plain_texts(messages: list[Any]) -> list[str] | None:
    """The texts of a long conversation in which each message is only a role and a text. No Python runs for any."""
    if len(messages) < _LONG_CONVERSATION:
        return None
    try:
        texts, roles = list(map(_content_of, messages)), map(_role_of, messages)
        are_strings = {str}.issuperset(map(type, chain(texts, roles)))
    except (KeyError, TypeError):
        return None
    return texts if are_strings and sum(map(len, messages)) == 2 * len(messages) else None


def stops_of(body: Json) -> list[str]:
    stop = body.get("stop") or []
    return [sequence for sequence in ([stop] if isinstance(stop, str) else stop) if sequence]
