"""Finds the requests that contain a text, newest first.

The index only says where to look. Every result is checked against the log itself, and whatever the index does not
cover is read. A search must see one state of the database throughout.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Protocol

from gateway.audit.search.folding import fold
from gateway.audit.search.signature import SCRAMBLES, SHORTEST_BYTES, as_bytes, rows_for
from gateway.audit.search.source import LAST_SEQ, Segment, Source, batches, read_documents
from gateway.audit.search.texts import OWN_KINDS, Kind, clue_of, says

_FEW_REQUESTS = 2000  # reading these costs no more than asking the index
_MOST_ROWS = 24
_FIRST_STEP, _LONGEST_STEP = 64, 2048  # of a scan, in requests. One for common text ends after a short step
_SLOTS_PER_READ = 128
_MOST_REMEMBERED = 200_000
_LAYOUTS_PER_READ = 64  # each can list 20,000 pieces


class Scope(Protocol):
    """The requests that pass a search's other filters. Both methods return them newest first."""

    async def between(self, first: int, last: int, limit: int) -> list[int]: ...

    async def among(self, requests: Sequence[int]) -> list[int]: ...


async def find(source: Source, scope: Scope, text: str, limit: int | None = None) -> list[int]:
    """The `seq` of the newest requests in `scope` that contain `text`, oldest first."""
    found: list[int] = []
    async for more in _Search(source, scope, fold(text)).results():
        found += more
        if limit is not None and len(found) >= limit:
            break
    return found[:limit][::-1]


class _Search:
    def __init__(self, source: Source, scope: Scope, needle: str) -> None:
        self._source = source
        self._scope = scope
        self._needle = needle
        self._clue = clue_of(needle)
        self._read_pieces: set[int] = set()
        self._matching_pieces: set[int] = set()

    async def results(self) -> AsyncIterator[list[int]]:
        segments = await self._source.segments()
        newest = await self._scope.between(0, LAST_SEQ, _FEW_REQUESTS + 1)
        if not segments or len(as_bytes(self._needle)) < SHORTEST_BYTES or len(newest) <= _FEW_REQUESTS:
            async for found in self._scan(0, LAST_SEQ):
                yield found
            return
        lookup = _Lookup(self, self._source, segments, self._needle)
        last = newest[0]
        for segment in reversed(segments):
            if segment.state == "whole" and segment.first_request <= last:
                async for found in self._scan(segment.last_request + 1, last):
                    yield found
                if candidates := await lookup.requests_in(segment):
                    yield await self._scope.among(candidates)
                older = await self._scope.between(0, segment.first_request - 1, 1)
                last = older[0] if older else -1
        async for found in self._scan(0, last):
            yield found

    async def pieces_with_text(self, pieces: set[int]) -> set[int]:
        if len(self._read_pieces) > _MOST_REMEMBERED:
            self._read_pieces, self._matching_pieces = set(), set()
        unread = pieces - self._read_pieces
        self._matching_pieces |= await self._with_text("piece", sorted(unread))
        self._read_pieces |= unread
        return pieces & self._matching_pieces

    async def requests_with_own_text(self, requests: Sequence[int]) -> set[int]:
        found: set[int] = set()
        for kind in OWN_KINDS:
            found |= await self._with_text(kind, [request for request in requests if request not in found])
        return found

    async def _scan(self, first: int, last: int) -> AsyncIterator[list[int]]:
        step = _FIRST_STEP
        while first <= last and (requests := await self._scope.between(first, last, step)):
            found: set[int] = set()
            for some in batches(requests, _LAYOUTS_PER_READ):
                layouts = await self._source.layouts(some)
                pieces = await self.pieces_with_text(set().union(*(layout.pieces for layout in layouts.values())))
                found.update(request for request, layout in layouts.items() if not pieces.isdisjoint(layout.pieces))
            found |= await self.requests_with_own_text([request for request in requests if request not in found])
            yield sorted(found, reverse=True)
            last, step = requests[-1] - 1, min(2 * step, _LONGEST_STEP)

    async def _with_text(self, kind: Kind, ids: Sequence[int]) -> set[int]:
        def check(documents: list[tuple[int, str]]) -> list[int]:
            return [id for id, stored in documents if says(stored, self._needle)]

        found: set[int] = set()
        async for documents in read_documents(self._source, kind, ids, self._clue):
            found.update(await self._source.compute(partial(check, documents)))
        return found


class _Lookup:
    """Reads the slots that may hold the text, as far as the search has come."""

    def __init__(self, search: _Search, source: Source, segments: list[Segment], needle: str) -> None:
        self._search = search
        self._source = source
        self._segments = segments
        self._needle = needle
        self._slots: list[tuple[int, int, int]] | None = None  # still to be read, in the order of their reach
        self._followed: set[int] = set()
        self._pieces: dict[int, list[int]] = defaultdict(list)  # that have the text, by the segments that hold them
        self._suspects: set[int] = set()  # requests whose own text is still to be read

    async def requests_in(self, segment: Segment) -> list[int]:
        """Those that contain the text. Each call takes an older segment."""
        if self._slots is None:
            self._slots = await self._start(segment.last_request)
        reaching = bisect_left(self._slots, (segment.first_request,))
        for some in batches(self._slots[reaching:], _SLOTS_PER_READ):
            pieces, requests = await self._source.slot_contents([(id, number) for _, id, number in some])
            self._suspects.update(requests)
            await self._follow(pieces)
        del self._slots[reaching:]
        pieces = self._pieces.pop(segment.id, [])
        found = set(await self._source.holders(segment.id, pieces) if pieces else ())
        passed = {request for request in self._suspects if request >= segment.first_request}
        self._suspects -= passed
        suspects = sorted(request for request in passed - found if request <= segment.last_request)
        return list(found | await self._search.requests_with_own_text(suspects))

    async def _start(self, last: int) -> list[tuple[int, int, int]]:
        self._suspects.update(await self._source.unsettled_requests())
        await self._follow(await self._source.homeless_pieces())
        masks = await self._masks()
        slots = await self._source.compute(
            lambda: [(id, bit) for id, mask in masks.items() for bit in range(mask.bit_length()) if mask >> bit & 1]
        )
        reaches = []
        for some in batches(slots, 10_000):
            reaches += await self._source.reaches(some, last)
        return await self._source.compute(lambda: sorted(reaches))

    async def _masks(self) -> dict[int, int]:
        """By segment, a bit for each slot that may hold the text."""
        masks = {segment.id: -1 for segment in self._segments}
        scrambles = {id % SCRAMBLES for id in masks}
        wanted = await self._source.compute(lambda: {each: rows_for(self._needle, each) for each in scrambles})
        for turn in range(_MOST_ROWS):
            asked = [(id, rows[turn]) for id in masks if turn < len(rows := wanted[id % SCRAMBLES])]
            for id, bits in await self._source.rows(asked) if asked else ():
                masks[id] &= int.from_bytes(bits, "little")
            masks = {id: mask for id, mask in masks.items() if mask}
        return masks

    async def _follow(self, pieces: list[int]) -> None:
        if matching := await self._search.pieces_with_text(set(pieces) - self._followed):
            self._followed |= matching
            for piece, segment in await self._source.uses(sorted(matching)):
                self._pieces[segment].append(piece)
