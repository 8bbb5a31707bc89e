"""Tool calls' ids, as a conversation moves between clients and upstreams that accept different ones.

The id is the one thing that every client sends back. So what an upstream must see again travels inside it, and needs
no state in the gateway.
"""

import base64
import hashlib
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from gateway.core.jsonio import Json, dumps

# What Anthropic's API and its clients accept.
PORTABLE = re.compile(r"[a-zA-Z0-9_-]+")
PACKED = "call_gw_"


class Detail(NamedTuple):
    """One of a message's `reasoning_details`, with the place of its text in the message's reasoning."""

    fields: dict[str, str | int | None]
    start: int = 0
    end: int = 0
    checksum: int = 0


class CallId(NamedTuple):
    original: str  # as the upstream gave it
    signature: str | None = None  # of the thoughts that led to the call
    details: list[Detail] | None = None  # likewise, from a router

    @property
    def is_signed(self) -> bool:
        return bool(self.signature or self.details)


def pack(call_id: str, signature: str | None = None, details: list[Detail] | None = None) -> str:
    """A `PORTABLE` id from which `unpack` gets them all back. One that needs no packing stays as it is."""
    if signature is None and not details and PORTABLE.fullmatch(call_id):
        return call_id
    packed = (call_id, signature, details) if details else (call_id, signature)
    return PACKED + base64.urlsafe_b64encode(dumps(packed)).decode().rstrip("=")


def unpack(call_id: str) -> CallId:
    if not call_id.startswith(PACKED):
        return CallId(call_id)
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(call_id.removeprefix(PACKED) + "=="), type=CallId)
    except (ValueError, msgspec.DecodeError):
        return CallId(call_id)


def fit(call_id: str, accepted: re.Pattern[str] = PORTABLE) -> str:
    """The original id if an upstream accepts it, or else nine letters and digits, which all do.

    The same id always gives the same result, so calls and results still match, and prompt caches still hit.
    """
    original = unpack(call_id).original
    if accepted.fullmatch(original):
        return original
    return base64.b32encode(hashlib.sha256(original.encode()).digest())[:9].decode()


def with_original_ids(messages: list[Json], dropped: list[str]) -> list[Json]:
    """Chat messages for an upstream that takes any id, and has no use for a signature."""
    calls = (call for message in messages for call in message.get("tool_calls") or ())
    if any(unpack(str(call.get("id"))).is_signed for call in calls):
        dropped.append("messages.thought_signature")
    return with_call_ids(messages, lambda call_id: unpack(call_id).original)


def with_call_ids(messages: list[Json], convert: Callable[[str], str]) -> list[Json]:
    """Chat messages with the id of every call and result converted. Those given are not changed."""

    def converted(holder: Json, field: str) -> Json:
        return holder | {field: convert(holder[field])} if type(holder.get(field)) is str else holder

    return [
        message | {"tool_calls": [converted(call, "id") for call in message["tool_calls"]]}
        if message.get("tool_calls")
        else converted(message, "tool_call_id")
        for message in messages
    ]


class ClientCallIds:
    """The ids for one answer's calls, each different from the others. Upstreams write anything, such as `weather:0`."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._given = set(taken)

    def give(self, upstream_id: str) -> str:
        call_id = pack(upstream_id)
        while call_id in self._given:
            call_id += f"_{len(self._given)}"
        self._given.add(call_id)
        return call_id


def upstream_call_id(client_id: str) -> str:
    """The id as the upstream wrote it, since some models read the function's name from it."""
    if not client_id.startswith(PACKED):
        return client_id
    packed = unpack(client_id)
    return client_id if packed.is_signed or not packed.original else packed.original  # adapters take a signature out
