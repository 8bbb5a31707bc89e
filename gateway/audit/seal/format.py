"""What is hashed, and how. A change here that alters the digest of an existing row breaks every sealed log."""

import hashlib
import hmac
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from msgspec import msgpack

from gateway.audit import record
from gateway.audit.events import Event
from gateway.core.jsonio import Json, dumps, loads

SENDER_COLUMNS = ("end_user", "client_ip", "conversation_id")
# In alphabetical order. A null is left out, so a column can be added without changing the digests of older rows.
REQUEST_COLUMNS = tuple(sorted({"node", *record.START_COLUMNS, *record.END_COLUMNS} - set(SENDER_COLUMNS)))
ATTEMPT_COLUMNS = tuple(sorted(("number", *record.ATTEMPT_COLUMNS)))
FINDING_COLUMNS = ("action", "detector", "guard", "number", "position")
TOOL_CALL_COLUMNS = ("call_id", "name", "number", "path", "server", "source")
END_COLUMNS = frozenset(record.END_COLUMNS) - {"outcome"}  # those that are null while a request runs
_CHANGES = ATTEMPT_COLUMNS.index("changes")
SALT_BYTES = 16
# In place of `conversation_id` in a request's first write to PostgreSQL, which only then works it out.
UNKNOWN_CONVERSATION = 0

Rows = Iterable[Sequence[Any]]

encode = msgpack.encode


def sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def digest_of(*values: Any) -> bytes:
    return sha256(encode(values))


class SealKey:
    """Its `repr` does not show the secret."""

    def __init__(self, secret: str) -> None:
        self._secret = secret.encode(errors="surrogateescape")

    def sign(self, *values: Any) -> bytes:
        return hmac.digest(self._secret, encode(values), "sha256")

    def has_signed(self, mac: object, *values: Any) -> bool:
        return type(mac) is bytes and hmac.compare_digest(mac, self.sign(*values))


def plain(value: Any) -> Any:
    """A value as it is on either engine."""
    kind = type(value)
    if kind is str:
        return value.replace("\0", "\u2400")
    if kind is bool or (kind is float and value.is_integer() and abs(value) < 2**63):
        return int(value)
    return value


def named(names: Sequence[str], values: Iterable[Any]) -> Json:
    return {
        name: value if type(value) is int or (type(value) is str and "\0" not in value) else plain(value)  # for speed
        for name, value in zip(names, values, strict=True)
        if value is not None
    }


class Facts(NamedTuple):
    """What erasure leaves of a request."""

    request: Json
    attempts: list[Json]
    findings: list[Json]
    tool_calls: list[Json]

    def digest(self, sender: bytes, content: bytes) -> bytes:
        if self.tool_calls:  # last, and only if there are any, so that requests from before them keep their digests
            return digest_of(*self[:3], sender, content, self.tool_calls)
        return digest_of(*self[:3], sender, content)


def facts_of(request: Json, attempts: Rows, findings: Rows, calls: Rows) -> Facts:
    described = [named(ATTEMPT_COLUMNS, attempt) for attempt in attempts]
    for attempt in described:
        if changes := attempt.get("changes"):
            attempt["changes"] = _names(record.without_content(changes) if "." in changes else changes)
    found = [named(FINDING_COLUMNS, finding) for finding in findings]
    return Facts(request, described, found, [named(TOOL_CALL_COLUMNS, call) for call in calls])


def changes_of(attempts: Rows) -> list[list[str] | None]:
    return [None if attempt[_CHANGES] is None else _names(attempt[_CHANGES]) for attempt in attempts]


def _names(changes: str) -> list[str]:
    if changes == "[]":
        return []
    names = loads(changes)
    if type(names) is not list:
        raise ValueError("`changes` is not a list")
    return list(map(plain, names))


class Content(NamedTuple):
    body: list[Any] | None  # from `outline_of`
    reply: object  # from `reply_of`, or None
    details: dict[int, str]  # by the attempt's number


NO_CONTENT = Content(None, None, {})


def outline_of(fields: Iterable[tuple[str, bytes | list[bytes]]], messages: list[bytes], rest: bytes) -> list[Any]:
    """A body, given the digests of its pieces and of its other fields."""
    described = [[name, [sha256(b"".join(value))] if isinstance(value, list) else value] for name, value in fields]
    return [described, sha256(b"".join(messages)), rest]


def reply_of(digest: bytes, cache_digest: str | None) -> object:
    return digest if cache_digest is None else [digest, cache_digest]


def commit_to_sender(salt: bytes, sender: Iterable[Any], provider_ids: Rows) -> bytes:
    """The ids that a provider gave the sender are erased when it is, and no sooner."""
    return hmac.digest(salt, encode([*map(plain, sender), *sorted(map(tuple, provider_ids))]), "sha256")


def commit_to_content(salt: bytes, missing: str | None, content: Content, attempts: Rows) -> bytes:
    details = [(number, plain(text)) for number, text in sorted(content.details.items())]
    return hmac.digest(salt, encode((missing, content.body, content.reply, details, changes_of(attempts))), "sha256")


class Proof(NamedTuple):
    """A row of `request_proof`."""

    sender_salt: bytes | None
    content_salt: bytes | None
    sender: bytes
    content: bytes
    version: int  # rises with each write; 0 for a request from before the seal
    tag: bytes | None  # until it has joined the chain


class EventRow(NamedTuple):
    at: str
    node: str
    kind: str
    detail: str

    @classmethod
    def of(cls, node: str, event: Event) -> "EventRow":
        return cls(event.at, node, event.kind, dumps(event.detail).decode())

    @property
    def digest(self) -> bytes:
        return digest_of(*map(plain, self))

    @property
    def name(self) -> str:
        return f"{self.kind} at {self.at}"

    def tag(self, key: SealKey) -> bytes:
        return key.sign("event", self.digest)
