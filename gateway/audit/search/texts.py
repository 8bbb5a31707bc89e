"""What a stored document says, as opposed to its JSON: the texts that a search reads."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from gateway.audit.search.folding import fold
from gateway.core.jsonio import UNREADABLE, Json, dumps, loads, loads_or_none

# A piece is shared between requests. The other kinds are a request's own; `rest` is its fields that are not pieces.
Kind = Literal["piece", "reply", "error", "id", "rest"]
OWN_KINDS: tuple[Kind, ...] = ("reply", "error", "id", "rest")

# What JSON says about a message. Inside the objects of `_FREE_FORM`, these names are the sender's own.
_LABELS = frozenset(
    ("role", "type", "id", "tool_call_id", "finish_reason", "native_finish_reason", "model", "object", "logprobs")
)
_FREE_FORM = frozenset(("input", "arguments", "metadata"))
_BINARY_FIELDS = frozenset(
    ("data", "file_data", "b64_json", "result", "images", "embedding", "signature", "encrypted_content")
)
_SURELY_BINARY_LENGTH = 200
_BASE64 = re.compile(r"[\w+/=\r\n-]*", re.ASCII)
_DATA_URL = re.compile(r"data:[\w.+/;=-]{0,200};base64,[A-Za-z0-9+/=]*", re.ASCII)
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


def texts_of(kind: Kind, stored: str) -> Iterator[str]:
    """In their original spelling and order."""
    try:
        document = loads(stored)
    except UNREADABLE:
        document = stored
    if kind == "reply" and type(document) is dict:
        document = document.get("choices", document)
    pending = [document]
    while pending:
        value = pending.pop()
        if type(value) is dict:
            pending += reversed(_contents(value))
        elif type(value) is list:
            pending += reversed(value)
        elif type(value) is str:
            yield from _readings(value)


def says(kind: Kind, stored: str, needle: str) -> bool:
    """`needle` has been folded."""
    return any(needle in fold(text) for text in texts_of(kind, stored))


def clue_of(needle: str) -> str | None:
    """What stored JSON must contain, in either case, if it is all ASCII and has no `\\u`. None if it cannot match."""
    if not needle.isascii():
        return None
    return max(re.findall("[a-z0-9]{1,100}", needle), key=len, default="")


def _contents(fields: Json) -> list[Any]:
    return [
        dumps(value).decode() if name in _FREE_FORM and type(value) is dict else value
        for name, value in fields.items()
        if name not in _LABELS and not (name in _BINARY_FIELDS and _is_binary(value, fields))
    ]


def _is_binary(value: Any, fields: Json) -> bool:
    is_declared = fields.get("type") == "base64" or "format" in fields or "filename" in fields
    return all(
        type(item) is str and (is_declared or len(item) >= _SURELY_BINARY_LENGTH) and _BASE64.fullmatch(item)
        for item in (value if type(value) is list else [value])
    )


def _readings(text: str) -> Iterator[str]:
    """A tool's arguments, and often its result, are JSON inside a string, with escapes of their own."""
    if ";base64," in text:
        text = _DATA_URL.sub(" ", text)
    if "\\" in text:
        unescaped = _ESCAPES.sub(lambda found: loads_or_none(f'"{found[0]}"') or found[0], text)
        if unescaped != text:
            yield unescaped  # first, since a match is quoted from the first reading that has it
    yield text
