"""What a committer needs to tell which conversation a request belongs to.

A client may name the conversation in a header. Otherwise the request joins that of the earlier request which it
continues: one of the same key and end user that sent the same last message. The best evidence wins:

1. It sent the same history, and got the answer that is now quoted.
2. It got that answer. This allows for clients that trim the history or rewrite the system text.
3. It sent the same history, which already had an answer. Many people open with the same words.

Where several conversations have equal evidence, none is joined by it. A client that marks its last message for a prompt
cache sent that earlier message with the mark, too.
"""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any, NamedTuple

from gateway.core.call import text_of
from gateway.core.jsonio import dumps

# A thread is a part of a session, so it comes first.
_HEADERS = (
    "x-conversation-id", "x-claude-code-session-id", "thread-id", "session-id", "session_id", "conversation_id",
    "x-session-id", "x-session-affinity", "x-openwebui-chat-id",
)  # fmt: skip
_QUOTED_CHARACTERS = 100
_MESSAGES_SEARCHED = 200  # from each end of the history, for an assistant's


class EarlierTurn(NamedTuple):
    """A request that the history suggests was made."""

    length: int  # it sent this many of the messages
    quote: str  # what its reply's JSON holds, without spaces and escaped line breaks; empty where nothing is known
    marked_digest: str | None  # of its last message with a cache mark, in hexadecimal, if this request's has one
    follows_answer: bool


def named_conversation(headers: Mapping[str, str]) -> str | None:
    for header in filter(headers.__contains__, _HEADERS):
        if name := conversation_named(headers[header]):
            return name
    return None


def conversation_named(name: str) -> str | None:
    return name.strip().replace("~", "%7E") or None  # so that no client can send another's `qualified` name


def qualified(name: str, key_name: str | None, end_user: str | None) -> str:
    """The conversation's id where another key or end user was first to use its name. It stays once theirs is gone."""
    return f"{name}~{sha256(dumps([key_name, end_user])).hexdigest()[:12]}"


def earlier_turns(messages: list[Any]) -> list[EarlierTurn]:
    """Likeliest first: the last two turns, and the first, which is all that is left where the middle was edited."""
    latest = _answers(messages, range(len(messages) - 1, 0, -1), count=2)
    first = _answers(messages, range(1, latest[-1]), count=1) if latest else []
    positions = latest + first
    return [
        EarlierTurn(
            position,
            _quote(messages[position]),
            _marked_digest(messages[position - 1], like=messages[-1]),
            follows_answer=position != positions[-1],
        )
        for position in positions
    ]


def _answers(messages: list[Any], positions: range, count: int) -> list[int]:
    """The positions at which an assistant starts to speak."""
    found = []
    for position in positions[:_MESSAGES_SEARCHED]:
        if _is_assistant(messages[position]) and not _is_assistant(messages[position - 1]):
            found.append(position)
            if len(found) == count:
                break
    return found


def _is_assistant(message: Any) -> bool:
    return type(message) is dict and message.get("role") == "assistant"


def _marked_digest(message: Any, like: Any) -> str | None:
    if type(message) is not dict or type(like) is not dict:
        return None
    if "cache_control" in like:
        return sha256(dumps(message | {"cache_control": like["cache_control"]})).hexdigest()
    if type(like.get("content")) is not list:
        return None
    content = message.get("content")
    match like["content"], [{"type": "text", "text": content}] if type(content) is str else content:
        case [*_, {"cache_control": mark}], [*parts, dict(last)]:
            return sha256(dumps(message | {"content": [*parts, last | {"cache_control": mark}]})).hexdigest()
    return None


def _quote(answer: dict[str, Any]) -> str:
    """A whole answer keeps its closing quotation mark, or `No` would be found in `Nobody knows`."""
    match answer.get("tool_calls"), answer.get("function_call"):
        case ([{"id": str(said)}, *_], _) | (_, {"name": str(said)}):
            pass
        case _:
            said = text_of(answer)
    quote = dumps(said[:_QUOTED_CHARACTERS]).decode()[1:-1].replace("\\n", "").replace(" ", "")
    return f'{quote}"' if quote and len(said) <= _QUOTED_CHARACTERS else quote
