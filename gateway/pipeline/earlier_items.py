"""A stored conversation as its client and its provider wrote it, for an upstream that takes Responses items."""

from gateway.audit.ownership import Owner
from gateway.audit.reading import responses
from gateway.audit.reading.responses import LoggedResponse, digest_of
from gateway.core.jsonio import Json, loads
from gateway.core.provider_state import input_items
from gateway.db.connection import Connection
from gateway.dialects.responses.references import ITEMS_WITH_TOOLS, is_reference, token_in, usable_output
from gateway.pipeline.bounds import MAX_VALUES

MAX_TURNS = 200  # each takes reads of its own
_SETTINGS = (*ITEMS_WITH_TOOLS, "configuration_update")  # which hold for one request only


def items_before(db: Connection, owner: Owner, response: LoggedResponse, max_bytes: int) -> list[Json] | None:
    """All that came before the response's output. None where only its messages can stand for that."""
    parts: list[list[Json]] = []  # the latest first
    size = values = 0
    for _ in range(MAX_TURNS):
        if (text := responses.request_json(db, response.seq)) is None:
            return None
        size, values = size + len(text), values + text.count(",")
        if size > max_bytes or values > MAX_VALUES:
            return None
        sent = loads(text)
        given = input_items(sent) if sent.get("input") else []
        if any(is_reference(item) or item.get("type") in _SETTINGS for item in given):
            return None
        parts.append(given)
        if not (token := token_in(sent.get("previous_response_id") or "")):
            return [item for part in reversed(parts) for item in part]
        if not (found := responses.find(db, owner, [digest_of(token)], None)):
            return None
        response = found[0]
        size += response.reply_bytes
        reply = responses.replies(db, [response.seq]).get(response.seq)
        if response.reply_bytes and reply is None:
            return None
        parts.append(usable_output(loads(reply or "null"), response.is_whole))
    return None
