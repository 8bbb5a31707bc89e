"""Builds the index. A segment has the text of some consecutive requests, and of the pieces that are new in them.

A segment is claimed before its requests are read, and stored only if the claim still stands. Any deletion from the
log voids the claim, so nothing that was erased meanwhile comes back, and no read has to stay open.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from io import BytesIO

from gateway.audit.layout import layouts, piece_sizes
from gateway.audit.record import timestamp
from gateway.audit.search import tables
from gateway.audit.search.folding import fold, folded_parts
from gateway.audit.search.signature import LONGEST_BYTES, SHORTEST_BYTES, SLOT_BYTES, BloomFilters, as_bytes
from gateway.audit.search.tables import LAST_SEQ
from gateway.audit.search.texts import OWN_KINDS, Kind, Stored, texts_of
from gateway.core.huge_json import HUGE_BYTES
from gateway.db.connection import AMPLE_BYTES, Connection, StoreError, batches

CLAIM_SECONDS = 60  # after which a gateway that has not stored its segment is taken for dead
_PATIENCE_SECONDS = 300  # with a running request, before it is indexed without its reply
_FULL_SLOTS = 120
_MOST_REQUESTS = 4000
# Until the newest requests reach one of these, reading them is quick, and a segment would be mostly empty.
_DUE_REQUESTS = 2500
_DUE_BYTES = 2_000_000
_REQUESTS_PER_READ = 32
_BYTES_PER_READ = 1_000_000  # of new pieces, unless they are a single request's
_ROWS_PER_WRITE, _BYTES_PER_WRITE = 2000, 2_000_000
_WINDOW_SECONDS = 0.25  # over which the other threads' work is measured
_NOTICEABLE_SECONDS = 0.0001

_REQUESTS = f"""
    SELECT seq, CASE outcome WHEN 'running' THEN started_at END FROM request
    WHERE seq BETWEEN :first AND :last ORDER BY seq LIMIT {_MOST_REQUESTS}
"""
_UNINDEXED_BYTES = """
    SELECT coalesce(sum(octet_length(json)), 0) FROM piece
    WHERE id > (SELECT coalesce(max(piece), 0) FROM search_piece) AND id <= :last
"""
_INDEXED = "SELECT piece FROM search_piece WHERE piece IN :ids AND segment <> 0"
_ABANDONED = "SELECT id FROM search_segment WHERE state = 'building' AND claimed_at NOT BETWEEN :since AND :until"
_VOID = "UPDATE search_segment SET state = 'stale' WHERE id = :id AND state = 'building'"
_IN_THE_WAY = "SELECT 1 FROM search_segment WHERE state <> 'whole' OR last_request >= :first AND first_request <= :last"
_CLAIM = f"""
    INSERT INTO search_segment (first_request, last_request, state, claimed_at)
    SELECT :first, :last, 'building', :now WHERE NOT EXISTS ({_IN_THE_WAY}) RETURNING id
"""
_ADVANCE = "UPDATE search_segment SET state = :state, last_request = :last WHERE id = :id AND state = 'building'"
_EXTEND_REACH = """
    UPDATE search_slot SET reach = greatest(reach, :last), reach_back = least(reach_back, :first)
    WHERE (segment, number) IN (SELECT segment, slot FROM search_piece WHERE piece IN :ids)
"""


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
    blocks: list[bytes] = field(default_factory=list)
    holders: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))  # by piece, less `first_request`
    borrowed: set[int] = field(default_factory=set)  # pieces whose text is in another segment
    adopted: set[int] = field(default_factory=set)  # pieces that were orphaned
    running: list[int] = field(default_factory=list)


class _PutOff(Exception):
    """Requests need the processor, or the work has become pointless."""


def catch_up(db: Connection, breathe: Callable[[], None] = lambda: None, is_eager: bool = False) -> None:
    """Index all that is due. `breathe` is called often, and may wait, or raise to give up.

    `is_eager` also indexes the newest requests, however few, and waits for none that is running.
    """
    while _add_segment(db, breathe, is_eager):
        breathe()


def catch_up_while_idle(db: Connection, busy_share: float, is_pointless: Callable[[], bool]) -> None:
    """With the processor time that the process's other threads leave, until they take `busy_share` of a core."""

    def used_by_others() -> float:
        return time.process_time() - time.thread_time()

    resumed_at = window_began = time.monotonic()
    used = used_before_window = used_by_others()

    def breathe() -> None:
        """Python runs one thread at a time, so while requests arrive, they get two thirds of it."""
        nonlocal resumed_at, window_began, used, used_before_window
        now, used_before, used = time.monotonic(), used, used_by_others()
        if now > window_began + _WINDOW_SECONDS:
            if used - used_before_window > busy_share * (now - window_began) or is_pointless():
                raise _PutOff
            window_began, used_before_window = now, used
        db.pause(min(2 * (now - resumed_at), _WINDOW_SECONDS) if used - used_before > _NOTICEABLE_SECONDS else 0)
        resumed_at = time.monotonic()

    with suppress(_PutOff):
        catch_up(db, breathe)


def _add_segment(db: Connection, breathe: Callable[[], None], is_eager: bool) -> bool:
    """Returns whether there may be more to do."""
    now = time.time()
    for id in db.numbers(_ABANDONED, since=timestamp(now - CLAIM_SECONDS), until=timestamp(now + CLAIM_SECONDS)):
        with db.transaction("index"):
            db.execute(_VOID, id=id)
    tables.drop_stale_segments(db)
    segments = tables.segments(db)
    for first, last in reversed(tables.gaps(segments)):
        requests = _requests(db, first, last)
        if last == LAST_SEQ and not is_eager:
            requests = _those_due(db, requests)
        if not requests:
            continue
        if (claimed := _claim(db, first, requests[-1][0])) is None:
            return False
        try:
            newest = max((segment.last_request for segment in segments), default=0)
            _store(db, _Builder(db, NewSegment(claimed, first), newest, breathe).build(requests[-1][0]))
        except BaseException:
            with suppress(StoreError):  # the claim then runs out
                db.execute(_VOID, id=claimed)
            raise
        return True
    return False


def _requests(db: Connection, first: int, last: int) -> list[tuple[int, str | None]]:
    """The oldest in this stretch: each one's `seq`, and when it started if it is still running."""
    return sorted((seq, since) for seq, since in db.many_rows(2, _REQUESTS, first=first, last=last))


def _those_due(db: Connection, requests: list[tuple[int, str | None]]) -> list[tuple[int, str | None]]:
    recently = timestamp(time.time() - _PATIENCE_SECONDS)
    waited_for = (number for number, (_, since) in enumerate(requests) if since and since > recently)
    requests = requests[: next(waited_for, None)]
    if len(requests) >= _DUE_REQUESTS:
        return requests
    newest = layouts(db, [seq for seq, _ in requests[-_REQUESTS_PER_READ:]])
    last_piece = max((piece for layout in newest.values() for piece in layout.pieces), default=0)
    return requests if db.value(_UNINDEXED_BYTES, last=last_piece) >= _DUE_BYTES else []


def _claim(db: Connection, first: int, last: int) -> int | None:
    """A new segment's id, unless another is stale, being built or in the way.

    Rows can commit out of order. But under the log's lock no write is under way, so all later ones come after `last`.
    """
    if db.free_bytes < AMPLE_BYTES or db.rows(_IN_THE_WAY, first=first, last=last):  # what is left is for requests
        return None
    with db.transaction():
        id: int | None = db.value(_CLAIM, first=first, last=last, now=timestamp())
    return id


def _store(db: Connection, segment: NewSegment) -> None:
    """In short transactions, since requests wait for each. It stops once the claim has been voided."""
    id, slots = segment.id, list(enumerate(segment.slots))

    def insert(table: str, rows: list[tuple[object, ...]], at_once: int = _ROWS_PER_WRITE) -> None:
        for some in batches(rows, at_once):
            with _under_claim(db, segment):
                db.insert(table, some)

    with suppress(_PutOff):
        blocks_at_once = 1 + _BYTES_PER_WRITE // len(segment.blocks[0])
        insert("search_shelf", [(id, number, bits) for number, bits in enumerate(segment.blocks)], blocks_at_once)
        insert("search_slot", [(id, n, slot.reach, sorted(slot.requests), slot.reach_back) for n, slot in slots])
        insert("search_piece", [(piece, id, number) for number, slot in slots for piece in sorted(slot.pieces)])
        insert("search_use", [(piece, id, requests) for piece, requests in segment.holders.items()])
        with _under_claim(db, segment, state="whole"):
            db.execute(_EXTEND_REACH, first=segment.first_request, last=segment.last_request, ids=[*segment.borrowed])
            db.execute("DELETE FROM search_piece WHERE segment = 0 AND piece IN :ids", ids=[*segment.adopted])
            db.insert("search_unsettled", [(seq,) for seq in segment.running], "ON CONFLICT DO NOTHING")


@contextmanager
def _under_claim(db: Connection, segment: NewSegment, state: str = "building") -> Iterator[None]:
    """A transaction that leaves the segment in this state, or is rolled back if the claim has been voided."""
    with db.transaction("index"):
        yield
        # Last, since whoever deletes would wait for this row while every gateway waits for them.
        if not db.execute(_ADVANCE, id=segment.id, state=state, last=segment.last_request):
            raise _PutOff


class _Builder:
    def __init__(self, db: Connection, segment: NewSegment, newest: int, breathe: Callable[[], None]) -> None:
        """`newest` is the last request in any other segment."""
        self._db = db
        self._segment = segment
        self._newest = newest
        self._breathe = breathe
        self._filters = BloomFilters(segment.id)
        self._open_text = bytearray()  # of the last slot
        self._places: dict[bytes, range] = {}  # by a text's digest, since a reply comes again as a message
        segment.slots.append(Slot())

    def build(self, last: int) -> NewSegment:
        segment = self._segment
        # Read again: under the claim, no row is still to come and every change is noted.
        pending = _requests(self._db, segment.first_request, last)
        while pending and len(segment.slots) < _FULL_SLOTS:
            count = self._add_requests([seq for seq, _ in pending[:_REQUESTS_PER_READ]])
            segment.running += [seq for seq, running_since in pending[:count] if running_since]
            segment.last_request = pending[count - 1][0]
            del pending[:count]
        self._filters.add(bytes(self._open_text))
        segment.blocks = self._filters.blocks()
        segment.adopted = segment.holders.keys() & tables.orphaned_pieces(self._db)
        for slot in segment.slots:
            held_by = (segment.first_request + segment.holders[piece][-1] for piece in slot.pieces)
            slot.reach, slot.reach_back = max([0, *slot.requests, *held_by]), segment.first_request
            if not slot.pieces.isdisjoint(segment.adopted):  # any other segment may hold them
                slot.reach, slot.reach_back = max(slot.reach, self._newest), 0
        return segment

    def _add_requests(self, requests: list[int]) -> int:
        """Returns how many it took, which is fewer where they are large."""
        db, segment = self._db, self._segment
        with db.snapshot(by_index=True):
            held = {request: set(layout.pieces) for request, layout in layouts(db, requests).items()}
            unseen = {piece for pieces in held.values() for piece in pieces if piece not in segment.holders}
            borrowed = db.numbers(_INDEXED, ids=sorted(unseen))
            new = sorted(unseen.difference(borrowed))
            size = sum(piece_sizes(db, new).values())
        if len(requests) > 1 and size > _BYTES_PER_READ:
            return self._add_requests(requests[: len(requests) // 2])
        segment.borrowed.update(borrowed)
        for request, pieces in sorted(held.items()):
            for piece in pieces:
                segment.holders[piece].append(request - segment.first_request)
        for piece, stored in tables.documents(db, "piece", new):
            for slot in self._add_document("piece", stored):
                slot.pieces.add(piece)
        for kind in OWN_KINDS:
            last, slots = None, []
            for request, stored in tables.documents(db, kind, requests):
                if stored != last:  # a client sends the same parameters each time
                    last, slots = stored, self._add_document(kind, stored)
                for slot in slots:
                    slot.requests.add(request)
        self._breathe()
        return len(requests)

    def _add_document(self, kind: Kind, stored: Stored) -> list[Slot]:
        """Returns the slots that hold its text. There is always one, by which a piece is known to be indexed."""
        numbers: set[int] = set()
        for text in texts_of(stored):
            if len(folded := self._folded(text)) >= SHORTEST_BYTES:
                digest = sha256(folded).digest()
                if digest not in self._places:
                    self._places[digest] = self._add_text(folded)
                numbers.update(self._places[digest])
        if not numbers and kind == "piece":
            numbers.add(0)
        return [self._segment.slots[number] for number in numbers]

    def _folded(self, text: str) -> bytes:
        if len(text) <= HUGE_BYTES:
            return as_bytes(fold(text))
        folded = BytesIO()
        for number, part in enumerate(folded_parts(text)):
            folded.write(as_bytes(part))
            if number % 100 == 0:
                self._breathe()
        return folded.getvalue()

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
