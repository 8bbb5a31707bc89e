"""Puts erasure and retention on the chain, and keeps the chain as short as the log."""

from collections.abc import Sequence

from gateway.audit.seal import Removal
from gateway.audit.seal.chain import Chain, Head
from gateway.audit.seal.format import SealKey, digest_of
from gateway.audit.seal.judging import judge, latest
from gateway.audit.seal.tables import Entry, Link, SealTables

KEPT_LINKS = 10_000  # however little the log holds, so that a recent head can be checked
_BATCH_ROWS = 500


def seal_removal(chain: Chain, seqs: Sequence[int], kind: Removal) -> None:
    """In the deleting transaction, before it changes anything.

    A request that is not authentic gets no link, so `verify` goes on naming it. Otherwise, to be rid of one, it would
    be enough to give it an old date, or the name of a user who is about to be erased.
    """
    history = chain.tables.history("request", seqs)
    chain.append(
        Entry(kind, request.seq, request.id, 0, digest_of(request.content_missing or kind))
        for request in chain.tables.requests(seqs)
        if not judge(chain.key, request, history[request.seq]).problem
    )


def trim(chain: Chain) -> None:
    """Delete the start of the chain, up to the first link of a request that is still there, or the first flaw."""
    while _trim_some(chain.tables, chain.key, chain.head.number - KEPT_LINKS):
        pass


def _trim_some(tables: SealTables, key: SealKey, last: int) -> bool:
    with tables.writing():
        chain = Chain.require(tables, key)
        base = chain.base
        links = _intact_start(key, base, tables.links(base.number, max(0, min(_BATCH_ROWS, last - base.number))))
        seqs = sorted({link.entry.target for link in links if link.entry.kind != "event"})
        remaining = {request.seq for request in tables.requests(seqs)}
        requests = tables.history("request", seqs)
        events = tables.history("event", [link.entry.target for link in links if link.entry.kind == "event"])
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
        tables.delete_links(base.number)
        chain.state.base = str(base)
        chain.append(carried)
    return True


def _intact_start(key: SealKey, base: Head, links: list[Link]) -> list[Link]:
    for place, link in enumerate(links):
        if not base.is_followed_by(link, key):
            return links[:place]
        base = Head(link.number, link.mac)
    return links
