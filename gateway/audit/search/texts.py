"""What a stored document says, as opposed to its JSON: the texts that a search reads."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from gateway.audit.search.folding import fold
from gateway.core.huge_json import HUGE_BYTES, loads_in_slices
from gateway.core.jsonio import UNREADABLE, Json, dumps, loads, loads_or_none

# A piece is shared between requests. The other kinds are a request's own; `rest` is its fields that are not pieces.
Kind = Literal["piece", "reply", "error", "id", "rest"]
Stored = str | bytes  # a document's JSON
OWN_KINDS: tuple[Kind, ...] = ("reply", "error", "id", "rest")

# What JSON says about a message. Inside the objects of `_FREE_FORM`, these names are the sender's own.
_LABELS = frozenset(
    ("role", "type", "id", "tool_call_id", "finish_reason", "native_finish_reason", "model", "object")
)  # unless they hold more than a string, as a tool's parameter of such a name does
_FREE_FORM = frozenset(("input", "arguments", "metadata", "variables", "chat_template_kwargs"))
_BINARY_FIELDS = frozenset(
    ("data", "file_data", "b64_json", "result", "images", "embedding", "signature", "encrypted_content")
)
_SPECIAL = _LABELS | _BINARY_FIELDS | {"logprobs"}
_SURELY_BINARY_LENGTH = 200
_BASE64 = re.compile(r"(?:[\w+/=-]{60,}+\r?\n)*+[\w+/=-]*+\s*", re.ASCII)  # shorter lines are a list of words
_DATA_URL = re.compile(r"data:[\w.+/;=-]{0,200};base64,[A-Za-z0-9+/=]*", re.ASCII)
_MOST_NESTED = 3  # JSON in a string, in JSON in a string
_SHORT_ESCAPES = [(f"\\{letter}", loads(f'"\\{letter}"')) for letter in '"/bfnrt']
_UNICODE_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")
_SET_ASIDE = "\ud800"  # stored text has no surrogates


def texts_of(stored: Stored) -> Iterator[str]:
    """In their original spelling and order."""
    try:
        document = loads_in_slices(stored) if isinstance(stored, bytes) and len(stored) > HUGE_BYTES else loads(stored)
    except UNREADABLE:
        document = stored if isinstance(stored, str) else stored.decode(errors="replace")
    pending = [document]
    while pending:
        value = pending.pop()
        if type(value) is dict:
            pending += reversed(_contents(value))
        elif type(value) is list:
            pending += reversed(value)
        elif type(value) is str:
            yield from spellings(value)


def says(stored: Stored, needle: str) -> bool:
    """`needle` has been folded."""
    return any(needle in fold(text) for text in texts_of(stored))


def clue_of(needle: str) -> str | None:
    """What stored JSON must contain, in either case, if it is all ASCII and has no `\\u`. None if it cannot match."""
    if not needle.isascii():
        return None
    return max(re.findall("[a-z0-9]{1,100}", needle), key=len, default="")


def _contents(fields: Json) -> list[Any]:
    return [
        dumps(value).decode() if name in _FREE_FORM and type(value) is dict else value
        for name, value in fields.items()
        if name not in _SPECIAL or not _is_wordless(name, value, fields)
    ]


def _is_wordless(name: str, value: Any, fields: Json) -> bool:
    if name in _LABELS:
        return type(value) is str
    if name == "logprobs":  # the reply once more, in tokens
        return "index" in fields
    return name in _BINARY_FIELDS and _is_binary(value, fields)


def _is_binary(value: Any, fields: Json) -> bool:
    is_declared = fields.get("type") == "base64" or "format" in fields or "filename" in fields
    return all(
        type(item) is str and (is_declared or len(item) >= _SURELY_BINARY_LENGTH) and _BASE64.fullmatch(item)
        for item in (value if type(value) is list else [value])
    )


def spellings(text: str) -> list[str]:
    """A tool's arguments, and often its result, are JSON inside a string, with escapes of their own."""
    if ";base64," in text:
        text = _DATA_URL.sub(" ", text)
    readings = [text]
    while "\\" in text and len(readings) <= _MOST_NESTED:
        text = _unescaped(text)
        if text == readings[-1]:
            break
        readings.append(text)
    # A match is quoted from the first reading that has it, and outside JSON a backslash may be part of a path.
    return readings[::-1] if text.startswith(("{", "[")) else readings


def _unescaped(text: str) -> str:
    text = text.replace("\\\\", _SET_ASIDE)
    for escape, character in _SHORT_ESCAPES:
        text = text.replace(escape, character)
    if "\\u" in text:
        text = _UNICODE_ESCAPES.sub(lambda found: loads_or_none(f'"{found[0]}"') or found[0], text)
    return text.replace(_SET_ASIDE, "\\")
