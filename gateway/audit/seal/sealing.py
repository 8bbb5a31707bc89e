"""Adds finished rows whose tags are true to the chain. Any gateway may do so, one at a time."""

import logging
import math
import time

from gateway.audit.seal.adoption import Adopter
from gateway.audit.seal.chain import Chain
from gateway.audit.seal.format import SealKey
from gateway.audit.seal.judging import history_of, judge
from gateway.audit.seal.store import Entry, SealStore, StoredEvent

log = logging.getLogger(__name__)

_BATCH_ROWS = 250


def is_authentic(store: SealStore, key: SealKey, event: StoredEvent) -> bool:
    """For an event that has no link. A copy of another one has a true tag too."""
    digest = event.row.digest
    if key.has_signed(event.tag, "event", digest):
        return not store.has_linked_event(digest)
    return key.has_signed(event.tag, "earlier event", event.id, digest)


class Sealer:
    def __init__(self, store: SealStore, key: SealKey) -> None:
        self._store = store
        self._key = key

    def catch_up(self, seconds: float = math.inf) -> bool:
        """False where the time ran out first."""
        deadline = time.monotonic() + seconds
        adopter = Adopter(self._store, self._key)
        while time.monotonic() < deadline:
            if self._seal_some():
                continue
            adoption = Chain.require(self._store, self._key).state.adoption
            if adoption is None or not adopter.step(adoption):
                return True
        return False

    def _seal_some(self) -> bool:
        """Returns whether more may be waiting."""
        store = self._store
        if not (store.waiting("request", 1) or store.waiting("event", 1)):
            return False
        with store.writing():
            chain = Chain.require(store, self._key)
            seqs, ids = store.waiting("request", _BATCH_ROWS), store.waiting("event", _BATCH_ROWS)
            chain.append(self._request_entries(seqs) + self._event_entries(ids))
            store.drop_tags("request", seqs)
            store.drop_tags("event", ids)
        return _BATCH_ROWS in (len(seqs), len(ids))

    def _request_entries(self, seqs: list[int]) -> list[Entry]:
        """Content is not read: the link has the writer's commitment to it, against which `verify` finds any change."""
        entries, senders = [], {}
        history = history_of(self._store, "request", seqs)
        for request in self._store.requests(seqs):
            verdict, proof = judge(self._key, request, history[request.seq]), request.proof
            if verdict.problem:
                log.error("NOT SEALED: the request %r %s", request.id, verdict.problem)
            elif verdict.is_waiting and verdict.facts and proof:
                if verdict.sender:
                    senders[request.seq] = verdict.sender
                digest = verdict.facts.digest(verdict.sender or proof.sender, proof.content)
                entries.append(Entry("request", request.seq, request.id, proof.version, digest))
        self._store.replace_senders(senders)
        return entries

    def _event_entries(self, ids: list[int]) -> list[Entry]:
        entries = []
        history = history_of(self._store, "event", ids)
        tags = set()
        for event in self._store.events(ids):
            if history[event.id] or event.tag in tags or not is_authentic(self._store, self._key, event):
                log.error("NOT SEALED: the event %r was added or changed without the key", event.row.name)
            else:
                tags.add(event.tag)
                entries.append(Entry("event", event.id, event.row.name, 0, event.row.digest))
        return entries
