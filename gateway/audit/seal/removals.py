"""Puts erasure and retention on the chain, and keeps the chain as short as the log."""

from collections.abc import Sequence

from gateway.audit.seal import Removal
from gateway.audit.seal.chain import Chain, Head
from gateway.audit.seal.format import EventRow, SealKey, digest_of
from gateway.audit.seal.judging import history_of, judge, latest
from gateway.audit.seal.store import Entry, Link, SealStore

KEPT_LINKS = 10_000  # however little the log holds, so that a recent head can be checked
_BATCH_ROWS = 500


class Notary:
    """For whoever deletes from a sealed log. Raises `UserError` where the key is not the log's."""

    def __init__(self, store: SealStore, secret: str) -> None:
        self._store = store
        self._key = SealKey(secret)
        Chain.require(store, self._key)

    def note_removal(self, seqs: Sequence[int], kind: Removal) -> None:
        """In the deleting transaction, before it changes anything.

        A request that is not authentic gets no link, so `verify` goes on naming it. Otherwise, to be rid of one, it
        would be enough to give it an old date, or the name of a user who is about to be erased.
        """
        chain = Chain.require(self._store, self._key)
        history = history_of(self._store, "request", seqs)
        chain.append(
            Entry(kind, request.seq, request.id, 0, digest_of(request.content_missing or kind))
            for request in self._store.requests(seqs)
            if not judge(self._key, request, history[request.seq]).problem
        )

    def note_event(self, id: int, event: Sequence[str]) -> None:
        """In the transaction that adds or rewrites it."""
        Chain.require(self._store, self._key).append_event(id, EventRow(*event))

    def trim(self) -> None:
        """Delete the start of the chain, up to the first link of a request that is still there, or the first flaw."""
        last = Chain.require(self._store, self._key).head.number - KEPT_LINKS
        while self._trim_some(last):
            pass

    def _trim_some(self, last: int) -> bool:
        store = self._store
        with store.writing():
            chain = Chain.require(store, self._key)
            base = chain.base
            links = store.links(base.number, max(0, min(_BATCH_ROWS, last - base.number)))
            links = self._intact_start(base, links)
            seqs = sorted({link.entry.target for link in links if link.entry.kind != "event"})
            remaining = {request.seq for request in store.requests(seqs)}
            requests = history_of(store, "request", seqs)
            events = history_of(store, "event", [link.entry.target for link in links if link.entry.kind == "event"])
            carried: dict[Entry, None] = {}
            for number, entry, mac in links:
                if entry.kind != "event" and entry.target in remaining:
                    break
                # Events are never deleted, and a request that went without the key must stay missed.
                history = (events if entry.kind == "event" else requests)[entry.target]
                if entry == history[-1] and not latest(history, "deleted"):
                    carried[entry] = None
                base = Head(number, mac)
            if base == chain.base:
                return False
            store.delete_links(base.number)
            chain.state.base = str(base)
            chain.append(carried)
        return True

    def _intact_start(self, base: Head, links: list[Link]) -> list[Link]:
        for place, link in enumerate(links):
            if not base.is_followed_by(link, self._key):
                return links[:place]
            base = Head(link.number, link.mac)
        return links
