"""Reads finished requests in the order of their ends, from a place that a cursor can hold.

A store gives each end a *mark*, which rises, and a corrected end gets a new one. But an end can appear after one with a
higher mark, as where transactions commit out of order. So a place also holds the marks that were passed while open.
"""

import base64
import zlib
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

import msgspec

from gateway.audit.readers import by_request
from gateway.audit.record import without_content
from gateway.audit.store import COLUMNS, Filters, InvalidCursor
from gateway.core.jsonio import Json, loads

_BATCH_ENDS = 200
_BATCH_CHARACTERS = 4 * 2**20  # of content; one request may pass it
_POLL_SECONDS = 0.2
_CONTENT = ("response_text", "request_json", "response_json")
_FLAGS = ("stream", "usage_estimated", "private")
ANOTHER_LOG = "is from another log, or this one has been restored from a backup"


class End(NamedTuple):
    mark: int
    seq: int  # the request's, which orders the ends that share a mark
    witness: int = 0  # `witness_of` the request's id


class Place(NamedTuple):
    store: str
    origin: tuple[int, ...] = ()  # what else the store must remember
    frontier: End = End(0, 0)  # the highest end that was passed
    pending: tuple[tuple[int, int], ...] = ()  # lower marks that may have more, each with the last `seq` passed


class Look(NamedTuple):
    ends: list[End]  # the next after a place, in order
    open_marks: list[int]  # those whose ends are yet to appear


class Ends(Protocol):
    """A store's part. All but `sleep` is called within `snapshot`."""

    store: str

    def snapshot(self) -> AbstractAsyncContextManager[None]: ...

    async def start(self) -> Place: ...

    async def knows(self, place: Place) -> bool:
        """Whether the place is one in this log."""

    async def after(self, place: Place, limit: int) -> Look: ...

    async def passing(self, seqs: list[int], filters: Filters) -> set[int]: ...

    async def without_content(self, seqs: list[int]) -> tuple[list[Json], list[Json], list[Json]]:
        """Requests' `seq` and COLUMNS, their attempts and their findings. An `error` lacks the upstream's words."""

    async def with_content(self, request_id: str) -> tuple[Json, list[Json]]:
        """A request and its attempts, as the views have them."""

    async def sleep(self, seconds: float) -> None: ...


def witness_of(request_id: str) -> int:
    return zlib.crc32(request_id.encode())


async def exported(
    ends: Ends, filters: Filters, after: str | None, has_bodies: bool, follows: bool
) -> AsyncIterator[list[Json]]:
    async with ends.snapshot():
        place = await ends.start() if after is None else await _resumed(ends, after)
    while True:
        async with ends.snapshot():
            look = await ends.after(place, _BATCH_ENDS)
            lines, place = await _read(ends, look, place, filters, has_bodies)
        if lines:
            yield lines
        if not look.ends:
            if not follows:
                return
            await ends.sleep(_POLL_SECONDS)


async def _resumed(ends: Ends, cursor: str) -> Place:
    place = _place_of(cursor)
    if place.store != ends.store:
        raise InvalidCursor(f"is from a log in {place.store}, and this one is in {ends.store}")
    if not await ends.knows(place):
        raise InvalidCursor(ANOTHER_LOG)
    return place


async def _read(ends: Ends, look: Look, place: Place, filters: Filters, has_bodies: bool) -> tuple[list[Json], Place]:
    """The lines for as many of these ends as make a batch, and the place after the last."""
    if not look.ends:
        return [], place
    wanted = await ends.passing([end.seq for end in look.ends], filters)
    found, attempts, findings = await ends.without_content(sorted(wanted))
    requests = {request.pop("seq"): request for request in found}
    attempts_of, findings_of = by_request(attempts), by_request(findings)
    lines, size = [], 0
    for end in look.ends:
        place = _past(place, end, look.open_marks)
        if request := requests.get(end.seq):
            id = request["id"]
            request, tried = await ends.with_content(id) if has_bodies else (request, attempts_of[id])
            lines.append(_line(request, tried, findings_of[id], has_bodies) | {"cursor": _cursor_of(place)})
            size += sum(len(request.get(name) or "") for name in _CONTENT)
            if size > _BATCH_CHARACTERS:
                break
    return lines, place


def _past(place: Place, end: End, open_marks: list[int]) -> Place:
    """Ends come in order, so a lower mark that is no longer open has no more."""
    frontier = max(place.frontier, end)
    pending = {mark: 0 for mark in open_marks if mark < frontier.mark}
    pending |= {mark: seq for mark, seq in place.pending if mark > end.mark}
    if end < frontier:
        pending[end.mark] = end.seq
    return place._replace(frontier=frontier, pending=tuple(pending.items()))


def _line(request: Json, attempts: list[Json], findings: list[Json], has_bodies: bool) -> Json:
    line = _typed({name: request[name] for name in (*COLUMNS, *(_CONTENT if has_bodies else ()))})
    line["attempts"] = list(map(_typed, attempts))
    for attempt in line["attempts"]:
        if changes := attempt["changes"]:
            attempt["changes"] = loads(changes if has_bodies else without_content(changes))
    return line | {"findings": findings}


def _typed(row: Json) -> Json:
    flags = {name: bool(row[name]) for name in _FLAGS if row.get(name) is not None}
    return row | flags | {"started_at": row["started_at"].replace(" ", "T") + "Z"}


def _cursor_of(place: Place) -> str:
    packed = msgspec.msgpack.encode(place)
    return base64.urlsafe_b64encode(packed + _checksum(packed)).decode().rstrip("=")


def _place_of(cursor: str) -> Place:
    try:
        whole = base64.urlsafe_b64decode(cursor + "==")
        if whole[-4:] == _checksum(whole[:-4]):
            return msgspec.msgpack.decode(whole[:-4], type=Place)
    except (ValueError, msgspec.DecodeError):
        pass
    raise InvalidCursor("is not the whole `cursor` of an exported line")


def _checksum(packed: bytes) -> bytes:
    return zlib.crc32(packed).to_bytes(4)
