"""Builds the index. A segment has the text of some consecutive requests, and of the pieces that are new in them.

A segment is claimed before its requests are read, and stored only if the claim still stands. Any deletion from the
log voids the claim, so nothing that was erased meanwhile comes back, and no read has to stay open.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Protocol

from gateway.audit.blocking import result
from gateway.audit.record import timestamp
from gateway.audit.search.folding import fold
from gateway.audit.search.signature import LONGEST_BYTES, SHORTEST_BYTES, SLOT_BYTES, Filters, as_bytes
from gateway.audit.search.source import LAST_SEQ, Source, gaps, read_documents
from gateway.audit.search.texts import OWN_KINDS, Kind, texts_of

CLAIM_SECONDS = 60  # after which a gateway that has not stored its segment is taken for dead
_PATIENCE_SECONDS = 300  # with a running request, before it is indexed without its reply
_FULL_SLOTS = 120
_MOST_REQUESTS = 4000
# Until the newest requests reach one of these, reading them is quick, and a segment would be mostly empty.
_DUE_REQUESTS = 2500
_DUE_BYTES = 2_000_000
_REQUESTS_PER_READ = 32
_BYTES_PER_READ = 1_000_000  # of new pieces, unless they are a single request's


@dataclass
class Slot:
    pieces: set[int] = field(default_factory=set)
    requests: set[int] = field(default_factory=set)
    reach: int = 0
    reach_back: int = 0


@dataclass
class NewSegment:
    id: int
    first_request: int
    last_request: int = 0
    slots: list[Slot] = field(default_factory=list)
    shelves: list[bytes] = field(default_factory=list)
    holders: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))  # by piece, less `first_request`
    borrowed: set[int] = field(default_factory=set)  # pieces whose text is in another segment
    rehomed: set[int] = field(default_factory=set)  # pieces that were homeless
    running: list[int] = field(default_factory=list)


class IndexStore(Protocol):
    """Its methods block."""

    @property
    def source(self) -> Source: ...

    def drop_stale(self) -> None:
        """Delete the segments that cover anything that was deleted."""

    def requests(self, first: int, last: int, limit: int) -> list[tuple[int, str | None]]:
        """The oldest in this stretch: each one's `seq`, and when it started if it is still running."""

    def unindexed_bytes(self, last_piece: int, enough: int) -> int:
        """Of the pieces after the newest indexed one, up to this one. It may stop counting at `enough`."""

    def size_of(self, pieces: Sequence[int]) -> int:
        """In bytes."""

    def indexed(self, pieces: Sequence[int]) -> list[int]:
        """Those whose text is in some segment."""

    def claim(self, first: int, last: int) -> int | None:
        """A new segment's id, unless another is stale, being built or in the way. No row up to `last` comes later."""

    def store(self, segment: NewSegment) -> None:
        """Does nothing if the claim has been voided."""

    def release(self, segment_id: int) -> None:
        """Give up a claim, if the database can be reached at once."""


def catch_up(store: IndexStore, breathe: Callable[[], None] = lambda: None, is_eager: bool = False) -> None:
    """Index all that is due. `breathe` is called often, and may wait, or raise to give up.

    `is_eager` also indexes the newest requests, however few, and waits for none that is running.
    """
    while result(_add_segment(store, breathe, is_eager)):
        breathe()


async def _add_segment(store: IndexStore, breathe: Callable[[], None], is_eager: bool) -> bool:
    """Returns whether there may be more to do."""
    store.drop_stale()
    segments = await store.source.segments()
    for first, last in reversed(gaps(segments)):
        requests = store.requests(first, last, _MOST_REQUESTS)
        if last == LAST_SEQ and not is_eager:
            requests = await _those_due(store, requests)
        if not requests:
            continue
        if (id := store.claim(first, requests[-1][0])) is None:
            return False
        try:
            newest = max((segment.last_request for segment in segments), default=0)
            store.store(await _Builder(store, NewSegment(id, first), newest, breathe).build(requests[-1][0]))
        except BaseException:
            store.release(id)
            raise
        return True
    return False


async def _those_due(store: IndexStore, requests: list[tuple[int, str | None]]) -> list[tuple[int, str | None]]:
    recently = timestamp(time.time() - _PATIENCE_SECONDS)
    waited_for = (number for number, (_, since) in enumerate(requests) if since and since > recently)
    requests = requests[: next(waited_for, None)]
    if len(requests) >= _DUE_REQUESTS:
        return requests
    layouts = await store.source.layouts([seq for seq, _ in requests[-_REQUESTS_PER_READ:]])
    last_piece = max((piece for layout in layouts.values() for piece in layout.pieces), default=0)
    return requests if store.unindexed_bytes(last_piece, _DUE_BYTES) >= _DUE_BYTES else []


class _Builder:
    def __init__(self, store: IndexStore, segment: NewSegment, newest: int, breathe: Callable[[], None]) -> None:
        """`newest` is the last request in any other segment."""
        self._store = store
        self._segment = segment
        self._newest = newest
        self._breathe = breathe
        self._filters = Filters(segment.id)
        self._open_text = bytearray()  # of the last slot
        self._places: dict[bytes, range] = {}  # by a text's digest, since a reply comes again as a message
        segment.slots.append(Slot())

    async def build(self, last: int) -> NewSegment:
        segment = self._segment
        # Read again: under the claim, no row is still to come and every change is noted.
        pending = self._store.requests(segment.first_request, last, _MOST_REQUESTS)
        while pending and len(segment.slots) < _FULL_SLOTS:
            count = await self._add_requests([seq for seq, _ in pending[:_REQUESTS_PER_READ]])
            segment.running += [seq for seq, running_since in pending[:count] if running_since]
            segment.last_request = pending[count - 1][0]
            del pending[:count]
        self._filters.add(bytes(self._open_text))
        segment.shelves = self._filters.shelves()
        segment.rehomed = segment.holders.keys() & await self._store.source.homeless_pieces()
        for slot in segment.slots:
            held_by = (segment.first_request + segment.holders[piece][-1] for piece in slot.pieces)
            slot.reach, slot.reach_back = max([0, *slot.requests, *held_by]), segment.first_request
            if not slot.pieces.isdisjoint(segment.rehomed):  # any other segment may hold them
                slot.reach, slot.reach_back = max(slot.reach, self._newest), 0
        return segment

    async def _add_requests(self, requests: list[int]) -> int:
        """Returns how many it took, which is fewer where they are large."""
        segment, source = self._segment, self._store.source
        layouts = await source.layouts(requests)
        unseen = {piece for layout in layouts.values() for piece in layout.pieces if piece not in segment.holders}
        borrowed = self._store.indexed(sorted(unseen))
        new = sorted(unseen.difference(borrowed))
        if len(requests) > 1 and self._store.size_of(new) > _BYTES_PER_READ:
            return await self._add_requests(requests[: len(requests) // 2])
        segment.borrowed.update(borrowed)
        for request, layout in sorted(layouts.items()):
            for piece in set(layout.pieces):
                segment.holders[piece].append(request - segment.first_request)
        async for documents in read_documents(source, "piece", new):
            for piece, stored in documents:
                for slot in self._add_document("piece", stored):
                    slot.pieces.add(piece)
        for kind in OWN_KINDS:
            async for documents in read_documents(source, kind, requests):
                for request, stored in documents:
                    for slot in self._add_document(kind, stored):
                        slot.requests.add(request)
        self._breathe()
        return len(requests)

    def _add_document(self, kind: Kind, stored: str) -> list[Slot]:
        """Returns the slots that hold its text. There is always one, by which a piece is known to be indexed."""
        numbers: set[int] = set()
        for text in texts_of(stored):
            if len(folded := as_bytes(fold(text))) >= SHORTEST_BYTES:
                digest = sha256(folded).digest()
                if digest not in self._places:
                    self._places[digest] = self._add_text(folded)
                numbers.update(self._places[digest])
        if not numbers and kind == "piece":
            numbers.add(0)
        return [self._segment.slots[number] for number in numbers]

    def _add_text(self, text: bytes) -> range:
        """Returns the numbers of the slots that it went into."""
        slots = self._segment.slots
        first, start = len(slots) - 1, 0
        while True:
            end = start + SLOT_BYTES - len(self._open_text)
            self._open_text += text[start : end + LONGEST_BYTES] + b"\n"
            placed = range(first, len(slots))
            if len(self._open_text) >= SLOT_BYTES:
                self._filters.add(bytes(self._open_text))
                self._open_text.clear()
                slots.append(Slot())
                self._breathe()
            if end + LONGEST_BYTES >= len(text):
                return placed
            start = end
