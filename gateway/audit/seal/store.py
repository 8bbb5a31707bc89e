"""What the seal needs of a database. `open_seal_store` in opening.py opens one."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol

from gateway.audit.seal.format import REQUEST_COLUMNS, SENDER_COLUMNS, EventRow, Proof
from gateway.core.jsonio import Json

Subject = Literal["request", "event"]
Kind = Literal["request", "event", "erased", "pruned", "deleted"]
BEFORE_ALL = -(2**63)  # a row that was slipped in can have a negative number


class Entry(NamedTuple):
    """What a link says."""

    kind: Kind
    target: int  # the row's number in its table
    name: str
    version: int
    digest: bytes


class Link(NamedTuple):
    number: int
    entry: Entry
    mac: bytes


class StoredRequest(NamedTuple):
    seq: int
    columns: Sequence[Any]  # REQUEST_COLUMNS
    sender: Sequence[Any]  # SENDER_COLUMNS
    content_missing: str | None
    proof: Proof | None
    attempts: list[Sequence[Any]]  # ATTEMPT_COLUMNS
    findings: list[Sequence[Any]]  # FINDING_COLUMNS

    @property
    def id(self) -> str:
        return str(self.columns[_ID])


class StoredBody(NamedTuple):
    fields: list[tuple[str, int | list[int]]]
    messages: list[int]
    rest: bytes  # its digest


UNREADABLE_BODY = StoredBody([], [], b"")


class StoredContents(NamedTuple):
    """Each by the request's `seq`."""

    bodies: dict[int, StoredBody]
    replies: dict[int, bytes]  # their digests
    details: dict[int, dict[int, str]]


class StoredEvent(NamedTuple):
    id: int
    row: EventRow
    tag: bytes | None


class SealStore(Protocol):
    """Its methods block. Lists come in the order of their rows' numbers."""

    def writing(self) -> AbstractContextManager[None]:
        """A short transaction, during which nobody else adds to the chain, erases or prunes."""

    def snapshot(self) -> AbstractContextManager[None]: ...

    def living_runs(self) -> list[int]:
        """The gateways that are using the log."""

    def state(self) -> tuple[str, bytes] | None:
        """Its JSON and its MAC. None where the log is not sealed."""

    def put_state(self, state: str, mac: bytes) -> None: ...

    def remove_seal(self) -> None: ...

    def links(self, after: int, limit: int) -> list[Link]: ...

    def entries_about(self, subject: Subject, targets: Sequence[int]) -> list[Entry]:
        """In the chain's order."""

    def has_linked_event(self, digest: bytes) -> bool: ...

    def add_links(self, links: Sequence[Link]) -> None: ...

    def delete_links(self, up_to: int) -> None: ...

    def count(self, subject: Subject) -> int: ...

    def numbers(self, subject: Subject, after: int, limit: int) -> list[int]:
        """Of the rows in its table."""

    def targets(self, subject: Subject, after: int, limit: int) -> list[int]:
        """The distinct rows that links name."""

    def waiting(self, subject: Subject, limit: int) -> list[int]:
        """Finished rows that have a tag. Within `writing`, they then stay as they are."""

    def requests(self, seqs: Sequence[int]) -> list[StoredRequest]: ...

    def contents(self, seqs: Sequence[int]) -> StoredContents: ...

    def piece_digests(self, ids: Sequence[int]) -> dict[int, bytes]:
        """Of their text as it is now, whatever digest they are stored under."""

    def events(self, ids: Sequence[int]) -> list[StoredEvent]: ...

    def add_proofs(self, proofs: dict[int, Proof]) -> None: ...

    def replace_senders(self, senders: dict[int, bytes]) -> None: ...

    def add_event(self, node: str, kind: str, detail: Json) -> None: ...

    def add_event_tags(self, tags: dict[int, bytes]) -> None: ...

    def drop_tags(self, subject: Subject, numbers: Sequence[int]) -> None: ...


_ID = REQUEST_COLUMNS.index("id")
_SENDER_START = 1 + len(REQUEST_COLUMNS)
_SENDER_END = _SENDER_START + len(SENDER_COLUMNS)
REQUEST_ROW = ("seq", *REQUEST_COLUMNS, *SENDER_COLUMNS, "content_missing", *Proof._fields)


def stored_requests(
    requests: Sequence[Sequence[Any]], attempts: Sequence[Sequence[Any]], findings: Sequence[Sequence[Any]]
) -> list[StoredRequest]:
    """From rows of REQUEST_ROW, and rows of attempts and findings that begin with their request's `seq`."""
    found = {}
    for row in requests:
        proof = Proof(*row[_SENDER_END + 1 :])
        columns, sender, missing = row[1:_SENDER_START], row[_SENDER_START:_SENDER_END], row[_SENDER_END]
        found[row[0]] = StoredRequest(row[0], columns, sender, missing, proof if proof.sender else None, [], [])
    for row in attempts:
        if row[0] in found:
            found[row[0]].attempts.append(row[1:])
    for row in findings:
        if row[0] in found:
            found[row[0]].findings.append(row[1:])
    return list(found.values())
