"""A gateway authenticates each write of a request, from its own memory of what it sends to the database."""

import os
from collections.abc import Iterable, Sequence
from copy import copy
from operator import attrgetter
from typing import Any, NamedTuple

from gateway.audit.body import Body
from gateway.audit.events import Event
from gateway.audit.record import Record
from gateway.audit.seal.format import (
    ATTEMPT_COLUMNS,
    END_COLUMNS,
    NO_CONTENT,
    REQUEST_COLUMNS,
    SALT_BYTES,
    UNKNOWN_CONVERSATION,
    Content,
    EventRow,
    Proof,
    SealKey,
    commit_to_content,
    commit_to_sender,
    facts_of,
    named,
    outline_of,
    reply_of,
    sha256,
)
from gateway.core.jsonio import Json

_AT_END = (*END_COLUMNS, "outcome")
_AT_START = tuple(name for name in REQUEST_COLUMNS if name not in (*_AT_END, "node"))
_at_start, _at_end = attrgetter(*_AT_START), attrgetter(*_AT_END)
_NUMBER = ATTEMPT_COLUMNS.index("number")
_before_number, _after_number = attrgetter(*ATTEMPT_COLUMNS[:_NUMBER]), attrgetter(*ATTEMPT_COLUMNS[_NUMBER + 1 :])


class Written(NamedTuple):
    """The parts of a request that the database keeps as they were first written."""

    columns: Json
    sender: tuple[Any, ...]
    findings: list[Sequence[Any]]
    content_missing: str | None
    content: Content
    provider_ids: Iterable[tuple[bytes, str]] = ()


class Notes:
    """What a gateway remembers of a request between its writes."""

    __slots__ = ("body", "salts", "version", "written")

    def __init__(self) -> None:
        self.salts = os.urandom(2 * SALT_BYTES)
        self.version = 0
        self.body: Body | None = None  # until a write is known to have committed
        self.written: Written | None = None


class Proven(NamedTuple):
    proof: Proof
    notes: Notes
    written: Written

    def note_committed(self) -> None:
        self.notes.written = self.written

    def note_conversation(self, conversation_id: str | None) -> None:
        """As `note_committed`, where the database has worked out the conversation. Only its first answer counts."""
        *sender, known = self.written.sender
        sender.append(conversation_id if known == UNKNOWN_CONVERSATION else known)
        self.notes.written, self.notes.body = self.written._replace(sender=tuple(sender)), None


class Prover:
    def __init__(self, secret: str, node: str) -> None:
        self._key = SealKey(secret)
        self._node = node

    def hold_still(self, record: Record) -> Record:
        """A copy, for a thread that writes and proves a record while the event loop goes on changing it."""
        record.seal_notes = record.seal_notes or Notes()
        still = copy(record)
        still.attempts = list(map(copy, record.attempts))
        return still

    def hold_body(self, record: Record) -> None:
        """A first write whose answer was lost may have stored the body, although the record has since let it go."""
        notes = record.seal_notes = record.seal_notes or Notes()
        record.body = notes.body = record.body or notes.body

    def prove(self, record: Record, conversation_id: str | int | None = UNKNOWN_CONVERSATION) -> Proven:
        """`conversation_id` counts only in the record's first write."""
        notes = record.seal_notes = record.seal_notes or Notes()
        notes.version += 1
        written = notes.written or self._first_write(record, conversation_id)
        if written.content.body is not None and record.keeps_content:
            written = written._replace(content=_with_answers(written.content, record))
        if record.provider_ids and record.outcome != "running" and not record.is_settled:
            written = written._replace(provider_ids=dict(reversed(record.provider_ids)).items())  # the first of each
        end = {"outcome": "running"} if record.outcome == "running" else named(_AT_END, _at_end(record))
        columns = written.columns | end
        attempts = [
            (*_before_number(attempt), number, *_after_number(attempt))
            for number, attempt in enumerate(record.attempts, 1)
        ]
        calls = [
            (each.call_id, each.name, number, each.path, each.server, each.source)
            for number, each in enumerate(record.tool_calls, 1)
        ]
        facts = facts_of({name: columns[name] for name in sorted(columns)}, attempts, written.findings, calls)
        sender_salt, content_salt = notes.salts[:SALT_BYTES], notes.salts[SALT_BYTES:]
        sender = commit_to_sender(sender_salt, written.sender, written.provider_ids)
        content = commit_to_content(content_salt, written.content_missing, written.content, attempts)
        tag = self._key.sign("request", notes.version, facts.digest(sender, content))
        return Proven(Proof(sender_salt, content_salt, sender, content, notes.version, tag), notes, written)

    def tag_event(self, event: Event) -> bytes:
        return EventRow.of(self._node, event).tag(self._key)

    def _first_write(self, record: Record, conversation_id: str | int | None) -> Written:
        columns = named((*_AT_START, "node"), (*_at_start(record), self._node))
        sender = record.end_user, record.client_ip, conversation_id
        findings: list[Sequence[Any]] = [
            (finding.action, finding.detector, finding.guard, number, finding.position)
            for number, finding in enumerate(record.findings, 1)
        ]
        if (body := record.body) is None:
            return Written(columns, sender, findings, record.content_missing, NO_CONTENT)
        outline = outline_of(body.fields.items(), body.messages, sha256(body.rest))
        return Written(columns, sender, findings, None, Content(outline, None, {}))


def _with_answers(content: Content, record: Record) -> Content:
    """A reply or an error's detail is never replaced once it is stored."""
    reply = content.reply
    details = {number: each.error_detail for number, each in enumerate(record.attempts, 1) if each.error_detail}
    if record.outcome != "running":
        if record.error_detail:
            details[0] = record.error_detail
        if record.reply_json and not record.is_settled:
            reply = reply or reply_of(sha256(record.reply_json), record.cache_digest)
    return Content(content.body, reply, details | content.details)
