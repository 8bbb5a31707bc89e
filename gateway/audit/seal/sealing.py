"""Adds finished rows whose tags are true to the chain. Any gateway may do so, one at a time."""

import logging
import math
import time

from gateway.audit.events import Event, add_event
from gateway.audit.record import timestamp
from gateway.audit.seal.adoption import Adopter
from gateway.audit.seal.chain import Chain, Head
from gateway.audit.seal.format import SealKey
from gateway.audit.seal.judging import judge
from gateway.audit.seal.tables import Entry, SealTables, StoredEvent
from gateway.core.errors import UserError

log = logging.getLogger(__name__)

_BATCH_ROWS = 250


def is_authentic(tables: SealTables, key: SealKey, event: StoredEvent) -> bool:
    """For an event that has no link. A copy of another one has a true tag too."""
    digest = event.row.digest
    if key.has_signed(event.tag, "event", digest):
        return not tables.has_linked_event(digest)
    return key.has_signed(event.tag, "earlier event", event.id, digest)


class Sealer:
    def __init__(self, tables: SealTables, key: SealKey) -> None:
        self._tables = tables
        self._key = key

    def catch_up(self, seconds: float = math.inf) -> bool:
        """False where the time ran out first."""
        deadline = time.monotonic() + seconds
        adopter = Adopter(self._tables, self._key)
        while time.monotonic() < deadline:
            if self._seal_some():
                continue
            adoption = Chain.require(self._tables, self._key).state.adoption
            if adoption is None or not adopter.step(adoption):
                return True
        return False

    def _seal_some(self) -> bool:
        """Returns whether more may be waiting."""
        tables = self._tables
        if not (tables.waiting("request", 1) or tables.waiting("event", 1)):
            return False
        with tables.writing():
            chain = Chain.require(tables, self._key)
            seqs, ids = tables.waiting("request", _BATCH_ROWS), tables.waiting("event", _BATCH_ROWS)
            chain.append(self._request_entries(seqs) + self._event_entries(ids))
            tables.drop_tags("request", seqs)
            tables.drop_tags("event", ids)
        return _BATCH_ROWS in (len(seqs), len(ids))

    def _request_entries(self, seqs: list[int]) -> list[Entry]:
        """Content is not read: the link has the writer's commitment to it, against which `verify` finds any change."""
        entries, completed = [], {}
        history = self._tables.history("request", seqs)
        for request in self._tables.requests(seqs):
            verdict, proof = judge(self._key, request, history[request.seq]), request.proof
            if verdict.problem:
                log.error("NOT SEALED: the request %r %s", request.id, verdict.problem)
            elif verdict.is_waiting and verdict.facts and proof:
                if verdict.sender:
                    completed[request.seq] = proof._replace(sender=verdict.sender)
                digest = verdict.facts.digest(verdict.sender or proof.sender, proof.content)
                entries.append(Entry("request", request.seq, request.id, proof.version, digest))
        self._tables.put_proofs(completed)
        return entries

    def _event_entries(self, ids: list[int]) -> list[Entry]:
        entries = []
        history = self._tables.history("event", ids)
        tags = set()
        for event in self._tables.events(ids):
            if history[event.id] or event.tag in tags or not is_authentic(self._tables, self._key, event):
                log.error("NOT SEALED: the event %r was added or changed without the key", event.row.name)
            else:
                tags.add(event.tag)
                entries.append(Entry("event", event.id, event.row.name, 0, event.row.digest))
        return entries


def require_no_gateway(tables: SealTables) -> None:
    if tables.db.living_runs():
        raise UserError("Nothing was changed: a gateway is using the log. Stop it first.")


def reseal(tables: SealTables, key: SealKey, new_key: SealKey | None, node: str, problems: int) -> Head | None:
    """End the seal, and with a new key begin another: to change the key, or to accept what `verify` found.

    Returns the new head. If it is cut short, a gateway with the new key does the rest.
    """
    with tables.writing():
        require_no_gateway(tables)
        detail = {"old_head": str(Chain.require(tables, key).head), "problems": problems, "sealed": bool(new_key)}
        tables.remove_seal()
        add_event(tables.db, node, Event(timestamp(), "reseal", detail))
        if new_key is None:
            return None
        Chain.begin(tables, new_key)
    Sealer(tables, new_key).catch_up()
    return Chain.require(tables, new_key).head
