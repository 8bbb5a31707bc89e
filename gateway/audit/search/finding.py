"""Finds the requests that contain a text, newest first.

The index only says where to look. Every result is checked against the log itself, and whatever the index does not
cover is read.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Protocol

from gateway.audit.layout import layouts
from gateway.audit.search import tables
from gateway.audit.search.folding import fold
from gateway.audit.search.signature import SHORTEST_BYTES, VARIANTS, as_bytes, rows_for
from gateway.audit.search.tables import LAST_SEQ, Segment
from gateway.audit.search.texts import OWN_KINDS, Kind, clue_of, says
from gateway.db.connection import Connection, batches

_FEW_REQUESTS = 2000  # reading these costs no more than asking the index
_MOST_ROWS = 24
_FIRST_STEP, _LONGEST_STEP = 64, 2048  # of a scan, in requests. One for common text ends after a short step
_SLOTS_PER_READ = 128
_MOST_REMEMBERED = 200_000
_LAYOUTS_PER_READ = 64  # each can list 20,000 pieces


class Scope(Protocol):
    """The requests that pass a search's other filters. Both methods return them newest first."""

    def between(self, first: int, last: int, limit: int) -> list[int]: ...

    def among(self, requests: Sequence[int]) -> list[int]: ...


def find(db: Connection, scope: Scope, text: str, limit: int | None = None) -> list[int]:
    """The `seq` of the newest requests in `scope` that contain `text`, oldest first."""
    found: list[int] = []
    with db.snapshot(by_index=True):
        for more in _Search(db, scope, fold(text)).results():
            found += more
            if limit is not None and len(found) >= limit:
                break
    return found[:limit][::-1]


class _Search:
    def __init__(self, db: Connection, scope: Scope, needle: str) -> None:
        self._db = db
        self._scope = scope
        self._needle = needle
        self._clue = clue_of(needle)
        self._read_pieces: set[int] = set()
        self._matching_pieces: set[int] = set()

    def results(self) -> Iterator[list[int]]:
        segments = tables.segments(self._db)
        newest = self._scope.between(0, LAST_SEQ, _FEW_REQUESTS + 1)
        if not segments or len(as_bytes(self._needle)) < SHORTEST_BYTES or len(newest) <= _FEW_REQUESTS:
            yield from self._scan(0, LAST_SEQ)
            return
        lookup = _Lookup(self, self._db, segments, self._needle)
        last = newest[0]
        for segment in reversed(segments):
            if segment.state == "whole" and segment.first_request <= last:
                yield from self._scan(segment.last_request + 1, last)
                if candidates := lookup.requests_in(segment):
                    yield self._scope.among(candidates)
                older = self._scope.between(0, segment.first_request - 1, 1)
                last = older[0] if older else -1
        yield from self._scan(0, last)

    def pieces_with_text(self, pieces: set[int]) -> set[int]:
        if len(self._read_pieces) > _MOST_REMEMBERED:
            self._read_pieces, self._matching_pieces = set(), set()
        unread = pieces - self._read_pieces
        self._matching_pieces |= self._with_text("piece", sorted(unread))
        self._read_pieces |= unread
        return pieces & self._matching_pieces

    def requests_with_own_text(self, requests: Sequence[int]) -> set[int]:
        found: set[int] = set()
        for kind in OWN_KINDS:
            found |= self._with_text(kind, [request for request in requests if request not in found])
        return found

    def _scan(self, first: int, last: int) -> Iterator[list[int]]:
        step = _FIRST_STEP
        while first <= last and (requests := self._scope.between(first, last, step)):
            found: set[int] = set()
            for some in batches(requests, _LAYOUTS_PER_READ):
                held = {request: layout.pieces for request, layout in layouts(self._db, some).items()}
                with_text = self.pieces_with_text(set().union(*held.values()))
                found.update(request for request, pieces in held.items() if not with_text.isdisjoint(pieces))
            found |= self.requests_with_own_text([request for request in requests if request not in found])
            yield sorted(found, reverse=True)
            last, step = requests[-1] - 1, min(2 * step, _LONGEST_STEP)

    def _with_text(self, kind: Kind, ids: Sequence[int]) -> set[int]:
        return {id for id, stored in tables.documents(self._db, kind, ids, self._clue) if says(stored, self._needle)}


class _Lookup:
    """Reads the slots that may hold the text, as far as the search has come."""

    def __init__(self, search: _Search, db: Connection, segments: list[Segment], needle: str) -> None:
        self._search = search
        self._db = db
        self._segments = segments
        self._needle = needle
        self._slots: list[tuple[int, ...]] | None = None  # still to be read, in the order of their reach
        self._followed: set[int] = set()
        self._pieces: dict[int, list[int]] = defaultdict(list)  # that have the text, by the segments that hold them
        self._suspects: set[int] = set()  # requests whose own text is still to be read

    def requests_in(self, segment: Segment) -> list[int]:
        """Those that contain the text. Each call takes an older segment."""
        if self._slots is None:
            self._slots = self._start(segment.last_request)
        reaching = bisect_left(self._slots, (segment.first_request,))
        for some in batches(self._slots[reaching:], _SLOTS_PER_READ):
            pieces, requests = tables.slot_contents(self._db, [(id, number) for _, id, number in some])
            self._suspects.update(requests)
            self._follow(pieces)
        del self._slots[reaching:]
        pieces = self._pieces.pop(segment.id, [])
        found = tables.holders(self._db, segment, pieces) if pieces else set()
        passed = {request for request in self._suspects if request >= segment.first_request}
        self._suspects -= passed
        suspects = sorted(request for request in passed - found if request <= segment.last_request)
        return list(found | self._search.requests_with_own_text(suspects))

    def _start(self, last: int) -> list[tuple[int, ...]]:
        self._suspects.update(tables.unsettled_requests(self._db))
        self._follow(tables.orphaned_pieces(self._db))
        masks = self._masks()
        slots = [(id, bit) for id, mask in masks.items() for bit in range(mask.bit_length()) if mask >> bit & 1]
        return sorted(reach for some in batches(slots, 10_000) for reach in tables.reaches(self._db, some, last))

    def _masks(self) -> dict[int, int]:
        """By segment, a bit for each slot that may hold the text."""
        masks = {segment.id: -1 for segment in self._segments}
        variants = {id % VARIANTS for id in masks}
        wanted = {each: rows_for(self._needle, each) for each in variants}
        for turn in range(_MOST_ROWS):
            asked = [(id, rows[turn]) for id in masks if turn < len(rows := wanted[id % VARIANTS])]
            for id, bits in tables.filter_rows(self._db, asked) if asked else ():
                masks[id] &= int.from_bytes(bits, "little")
            masks = {id: mask for id, mask in masks.items() if mask}
        return masks

    def _follow(self, pieces: list[int]) -> None:
        if matching := self._search.pieces_with_text(set(pieces) - self._followed):
            self._followed |= matching
            for piece, segment in tables.uses(self._db, sorted(matching)):
                self._pieces[segment].append(piece)
