"""For chat templates that take one system message, at the start, and then turns that alternate.

Claude Code sends system messages in mid-conversation, and Codex several user messages in a row. Their APIs allow
both, and their users can change neither.
"""

import re
from collections.abc import Iterator
from itertools import chain, groupby

from gateway.core.errors import Repair, UpstreamError
from gateway.core.jsonio import Json
from gateway.upstreams.exchange import Exchange

_REPAIR = "messages.role"
_COMPLAINT = re.compile(
    r"system message must be at the beginning|roles must alternate|unexpected role 'system'", re.IGNORECASE
)


def repair_for_turns(exchange: Exchange, refusal: UpstreamError) -> Repair | None:
    """The messages in another arrangement, if that would answer the refusal."""
    if not (exchange.call.is_translated and _COMPLAINT.search(refusal.detail or "")):
        return None
    return None if _alternating(exchange.body["messages"]) == exchange.body["messages"] else Repair(_REPAIR)


def apply_repair_for_turns(exchange: Exchange) -> None:
    if _REPAIR in exchange.repairs:
        exchange.body["messages"] = _alternating(exchange.body["messages"])
        exchange.dropped.append(_REPAIR)


def _alternating(messages: list[Json]) -> list[Json]:
    turns: list[Json] = []
    for role, run in groupby(_with_system_first(messages), key=lambda message: message["role"]):
        alike = list(run)
        turns += [_joined(alike)] if role in ("system", "user") else alike
    return turns


def _with_system_first(messages: list[Json]) -> Iterator[Json]:
    has_begun = False
    for message in messages:
        has_begun |= message["role"] != "system"
        yield message | {"role": "user"} if has_begun and message["role"] == "system" else message


def _joined(messages: list[Json]) -> Json:
    contents = [message.get("content") or "" for message in messages]
    if all(type(content) is str for content in contents):
        return messages[0] | {"content": "\n\n".join(contents)}
    lists = ([{"type": "text", "text": content}] if type(content) is str else content for content in contents)
    return messages[0] | {"content": list(chain.from_iterable(lists))}
