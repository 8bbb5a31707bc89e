"""The ids of a response and of its items. Whoever has the key and one of them can read the response."""

import re
import secrets
import time
from hashlib import sha256
from typing import NamedTuple, cast

from gateway.dialects.blocks import BlockKind

_TIME_DIGITS = 8
_TOKEN = "[0-9a-f]{40}"
_RESPONSE_ID = re.compile(f"resp_({_TOKEN})")
_ITEM_ID = re.compile(f"(?:msg|rs|fc|ctc)_({_TOKEN})([txrc])(0|[1-9][0-9]{{0,9}})")
_LETTERS = {"text": "t", "refusal": "x", "reasoning": "r", "tool": "c"}
_KINDS = {letter: kind for kind, letter in _LETTERS.items()}


class ItemPlace(NamedTuple):
    """Where an item is in the logged reply, which has one text of each kind however a stream divided it."""

    token: str
    kind: BlockKind
    start: int  # how many characters of its kind came before it, or how many tool calls


def new_token() -> str:
    """What all of a response's ids share: the time in seconds, then 128 secret bits."""
    return f"{int(time.time()):0{_TIME_DIGITS}x}{secrets.token_hex(16)}"


def created_at(token: str) -> int:
    return int(token[:_TIME_DIGITS], 16)


def digest_of(token: str) -> bytes:
    """What the log keeps. It starts with the time, so that its index grows at one end."""
    return bytes.fromhex(token[:_TIME_DIGITS]) + sha256(token.encode()).digest()[:20]


def token_in(response_id: str) -> str | None:
    match = _RESPONSE_ID.fullmatch(response_id)
    return match[1] if match else None


def item_id(prefix: str, place: ItemPlace) -> str:
    return f"{prefix}_{place.token}{_LETTERS[place.kind]}{place.start}"


def place_of(item_id: str) -> ItemPlace | None:
    match = _ITEM_ID.fullmatch(item_id)
    return ItemPlace(match[1], cast(BlockKind, _KINDS[match[2]]), int(match[3])) if match else None
