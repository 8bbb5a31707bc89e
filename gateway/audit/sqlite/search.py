"""Finds text in prompts and replies. A full-text index would cost every request, and outlive `erase`."""

import re
from typing import Any

from gateway.audit.search_clue import clue_of, like_pattern
from gateway.audit.sqlite.connection import Connection
from gateway.core.jsonio import loads_or_none

# What JSON says about a message, as opposed to what the message says.
_LABELS = frozenset(("role", "type", "id", "tool_call_id", "finish_reason", "native_finish_reason"))
_FEW_PIECES = 200
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


async def text_condition(connection: Connection, text: str, scope: str | None) -> tuple[str, dict[str, Any]]:
    """SQL that holds for a `request` whose messages or reply contain `text` in any letter case, and its values.

    `scope`, such as "BETWEEN 1 AND 9", says that only these requests will be tested, which spares reading every piece.
    """
    await connection.define("mentions", 3, _mentions)
    # LIKE on the stored JSON is quick and rules out nearly everything; `mentions` decides about the rest.
    clue = clue_of(text)
    values = {"clue": like_pattern(clue), "needle": text.lower()}
    has_clue = r"json LIKE :clue ESCAPE '\'"
    if not clue.isascii():
        has_clue = rf"({has_clue} OR instr(json, '\u'))"  # a reply, or JSON inside a message, may spell it so
    in_piece = f"{has_clue} AND mentions(json, '', :needle)"
    in_reply = f"EXISTS (SELECT 1 FROM reply WHERE request = seq AND {has_clue} AND mentions(json, 'choices', :needle))"

    among = f"id IN (SELECT value FROM body, json_each(messages) WHERE request {scope})" if scope else "1"
    query = f"SELECT id FROM piece WHERE {among} AND {in_piece} LIMIT {_FEW_PIECES}"
    pieces = [str(id) for (id,) in await connection.fetch(query, values)]
    if not pieces:
        return in_reply, values
    if len(pieces) < _FEW_PIECES:
        matches = f"item.value IN ({', '.join(pieces)})"
    else:  # common text, which fills a page long before the log has been read
        matches = f"EXISTS (SELECT 1 FROM piece WHERE piece.id = item.value AND {in_piece})"
    in_body = f"EXISTS (SELECT 1 FROM json_each(body.messages) AS item WHERE {matches})"
    if len(pieces) <= 5:
        in_body = "(" + " OR ".join(f"instr(body.messages, '{id}')" for id in pieces) + f") AND {in_body}"
    return f"(EXISTS (SELECT 1 FROM body WHERE request = seq AND {in_body}) OR {in_reply})", values


def _mentions(stored: str, field: str, needle: str) -> bool:
    """Looks only in `field`, where one is named and the JSON has it."""
    parsed = loads_or_none(stored)
    pending = [parsed.get(field, parsed) if field and type(parsed) is dict else parsed]
    while pending:
        value = pending.pop()
        if type(value) is dict:
            pending.extend(item for name, item in value.items() if name not in _LABELS)
        elif type(value) is list:
            pending.extend(value)
        elif type(value) is str and (
            needle in value.lower() or ("\\" in value and needle in _unescaped(value).lower())
        ):
            return True
    return False


def _unescaped(text: str) -> str:
    """A tool's arguments, and often its result, are JSON inside a string, with escapes of their own."""
    return _ESCAPES.sub(lambda found: loads_or_none(f'"{found[0]}"') or found[0], text)
