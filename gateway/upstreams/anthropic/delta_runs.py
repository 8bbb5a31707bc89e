"""Reads many events in a row at once, where each only adds to the same text."""

import re
from itertools import takewhile
from operator import attrgetter, itemgetter, methodcaller
from typing import NamedTuple

import msgspec

from gateway.core.jsonio import UNREADABLE, Json

_FRAME_START = b"event: content_block_delta\ndata: "
_HEAD = re.compile(
    re.escape(_FRAME_START)
    + rb'\{"type":"content_block_delta","index":(\d{1,9}),"delta":\{"type":"(text|thinking)_delta","\2":'
)
_MAX_FRAMES = 128  # so that one which cannot be read makes little work
_data_of = itemgetter(slice(len(_FRAME_START), None))


class _Delta(msgspec.Struct, forbid_unknown_fields=True):
    type: str
    text: str = ""
    thinking: str = ""


class _Event(msgspec.Struct, forbid_unknown_fields=True):
    type: str
    index: int
    delta: _Delta


_decode = msgspec.json.Decoder(list[_Event]).decode


class DeltaRun(NamedTuple):
    length: int  # in frames
    event: Json  # one that says what they all do

    @classmethod
    def at(cls, frames: list[bytes], start: int) -> "DeltaRun | None":
        head = _HEAD.match(frames[start]) if start + 1 < len(frames) else None
        if head is None:
            return None
        alike = list(takewhile(methodcaller("startswith", head[0]), frames[start : start + _MAX_FRAMES]))
        try:
            # Each begins an event and no string spans a line break, so the counts agree only if each is one event.
            events = _decode(b"[%b]" % b",\n".join(map(_data_of, alike)))
        except UNREADABLE:
            return None
        if len(events) != len(alike):
            return None
        field = head[2].decode()
        delta = {"type": f"{field}_delta", field: "".join(map(attrgetter(f"delta.{field}"), events))}
        return cls(len(events), {"type": "content_block_delta", "index": int(head[1]), "delta": delta})
