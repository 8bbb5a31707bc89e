"""What search asks of a store. migrations/0005_search.sql describes the index's tables."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Literal, NamedTuple, Protocol, TypeVar

from gateway.audit.search.texts import Kind

T = TypeVar("T")

LAST_SEQ = 2**63 - 2
_DOCUMENTS_PER_READ = 250
_SMALL_BYTES = 32_000

SlotId = tuple[int, int]  # its segment, and its number there


class Segment(NamedTuple):
    id: int
    first_request: int
    last_request: int
    state: Literal["building", "whole", "stale"]


class Layout(NamedTuple):
    """The pieces of a request."""

    messages: list[int]
    pieces: list[int]  # all of them


class Source(Protocol):
    """Reads the log and its index. Requests are named by `seq`."""

    async def compute(self, work: Callable[[], T]) -> T:
        """Run Python code that would hold up an event loop."""

    async def seqs_of(self, request_ids: Sequence[str]) -> dict[int, str]: ...

    async def layouts(self, requests: Sequence[int]) -> dict[int, Layout]:
        """Of those that have content."""

    async def documents(
        self, kind: Kind, ids: Sequence[int], clue: str | None, most_bytes: int
    ) -> list[tuple[int, str | None]]:
        """The JSON of pieces or requests, or None where it is too long. It may leave out what `clue_of` rules out."""

    async def segments(self) -> list[Segment]:
        """In the order of their requests."""

    async def rows(self, wanted: Sequence[tuple[int, int]]) -> list[tuple[int, bytes]]:
        """For each segment and number, the segment and that row of its filters."""

    async def reaches(self, slots: Sequence[SlotId], last: int) -> list[tuple[int, int, int]]:
        """The reach, segment and number of each slot that reaches back to request `last` or further."""

    async def slot_contents(self, slots: Sequence[SlotId]) -> tuple[list[int], list[int]]:
        """The pieces, and the requests, that have text in these slots."""

    async def homeless_pieces(self) -> list[int]:
        """Those that indexed requests hold, but whose text went with another segment."""

    async def unsettled_requests(self) -> list[int]:
        """Those that may have gained a reply or an error since they were indexed."""

    async def uses(self, pieces: Sequence[int]) -> list[tuple[int, int]]:
        """Each of these pieces with each segment whose requests hold it."""

    async def holders(self, segment: int, pieces: Sequence[int]) -> list[int]:
        """The segment's requests that hold any of these pieces."""


async def read_documents(
    source: Source, kind: Kind, ids: Sequence[int], clue: str | None = ""
) -> AsyncIterator[list[tuple[int, str]]]:
    """A few megabytes at a time, or a single large document."""
    for some in batches(ids, _DOCUMENTS_PER_READ):
        rows = await source.documents(kind, some, clue, _SMALL_BYTES)
        if small := [(id, stored) for id, stored in rows if stored is not None]:
            yield small
        for large in [id for id, stored in rows if stored is None]:
            yield [(id, stored) for id, stored in await source.documents(kind, [large], "", 2**31 - 1) if stored]


def batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def gaps(segments: Sequence[Segment]) -> list[tuple[int, int]]:
    """The first and last `seq` of each stretch that no whole segment covers, oldest first. The last has no end."""
    whole = [segment for segment in segments if segment.state == "whole"]
    firsts = [0, *(segment.last_request + 1 for segment in whole)]
    lasts = [*(segment.first_request - 1 for segment in whole), LAST_SEQ]
    return [(first, last) for first, last in zip(firsts, lasts, strict=True) if first <= last]
