"""Finds the requests that contain a text, newest first.

The index only says where to look. Every result is checked against the log itself, and whatever the index does not
cover is read. A search must see one state of the database throughout.
"""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Protocol

from gateway.audit.search.folding import fold
from gateway.audit.search.signature import rows_for
from gateway.audit.search.source import LAST_SEQ, Segment, SlotId, Source, batches, gaps, read_documents
from gateway.audit.search.texts import OWN_KINDS, Kind, clue_of, says

_FEW_REQUESTS = 2000  # reading these costs no more than asking the index
_MOST_ROWS = 24
_FIRST_STEP, _LONGEST_STEP = 64, 2048  # in requests or slots; a search for common text ends after a short one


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
        segments, rows = await self._source.segments(), rows_for(self._needle)
        newest = await self._scope.between(0, LAST_SEQ, _FEW_REQUESTS + 1)
        if not segments or not rows or len(newest) <= _FEW_REQUESTS:
            async for found in self._scan(0, LAST_SEQ):
                yield found
            return
        lookup = _Lookup(self, self._source, segments, rows)
        covered_to = newest[0]
        for first, last in [*reversed(gaps(segments)), (-1, -1)]:
            async for candidates in lookup.down_to(last + 1, covered_to):
                yield await self._scope.among(candidates)
            async for found in self._scan(first, min(last, covered_to)):
                yield found
            covered_to = min(covered_to, first - 1)

    async def pieces_with_text(self, pieces: set[int]) -> set[int]:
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
            for some in batches(requests, 256):
                layouts = await self._source.layouts(some)
                pieces = await self.pieces_with_text(set().union(*(layout.pieces for layout in layouts.values())))
                found.update(request for request, layout in layouts.items() if not pieces.isdisjoint(layout.pieces))
            found |= await self.requests_with_own_text([request for request in requests if request not in found])
            yield sorted(found, reverse=True)
            last, step = requests[-1] - 1, min(2 * step, _LONGEST_STEP)

    async def _with_text(self, kind: Kind, ids: Sequence[int]) -> set[int]:
        def check(documents: list[tuple[int, str]]) -> list[int]:
            return [id for id, stored in documents if says(kind, stored, self._needle)]

        found: set[int] = set()
        async for documents in read_documents(self._source, kind, ids, self._clue):
            found.update(await self._source.compute(partial(check, documents)))
        return found


class _Lookup:
    """Goes through the slots that may hold the text, in the order of the newest request that each reaches."""

    def __init__(self, search: _Search, source: Source, segments: list[Segment], rows: list[int]) -> None:
        self._search = search
        self._source = source
        self._segments = segments
        self._rows = rows
        self._slots: list[tuple[int, int, int]] | None = None  # still to be read, the furthest reach last
        self._step = _FIRST_STEP // 8
        self._followed: set[int] = set()  # pieces whose holders are known
        self._found: set[int] = set()
        self._suspects: set[int] = set()  # requests whose own text is still to be read

    async def down_to(self, first: int, last: int) -> AsyncIterator[list[int]]:
        """The requests in this indexed stretch that contain the text. Each call takes an older stretch."""
        while first <= last:
            slots = self._slots = await self._start() if self._slots is None else self._slots
            if slots and slots[-1][0] >= last:
                await self._read([(segment, number) for _, segment, number in slots[-self._step :]])
                del slots[-self._step :]
                self._step = min(2 * self._step, _LONGEST_STEP // 8)
                continue
            known_from = max(first, slots[-1][0] + 1 if slots else 0)
            suspects = sorted(request for request in self._suspects - self._found if known_from <= request <= last)
            self._found |= await self._search.requests_with_own_text(suspects)
            found = sorted((request for request in self._found if known_from <= request <= last), reverse=True)
            for some in batches(found, _LONGEST_STEP):
                yield list(some)
            last = known_from - 1
            self._found = {request for request in self._found if request <= last}
            self._suspects = {request for request in self._suspects if request <= last}

    async def _start(self) -> list[tuple[int, int, int]]:
        self._suspects.update(await self._source.unsettled_requests())
        await self._follow(await self._source.homeless_pieces())
        masks = {segment.id: -1 for segment in self._segments}
        for row in self._rows[:_MOST_ROWS]:
            rows = await self._source.rows(list(masks), row)
            masks = {id: mask for id, bits in rows if (mask := masks[id] & int.from_bytes(bits, "little"))}
        slots = await self._source.compute(
            lambda: [(id, bit) for id, mask in masks.items() for bit in range(mask.bit_length()) if mask >> bit & 1]
        )
        reaches = []
        for some in batches(slots, 10_000):
            reaches += await self._source.reaches(some)
        return sorted(reaches)

    async def _read(self, slots: list[SlotId]) -> None:
        pieces, requests = await self._source.slot_contents(slots)
        self._suspects.update(requests)
        await self._follow(pieces)

    async def _follow(self, pieces: list[int]) -> None:
        if matching := await self._search.pieces_with_text(set(pieces) - self._followed):
            self._followed |= matching
            self._found.update(await self._source.holders(sorted(matching)))
