"""Cuts a transcript down to what a page can show. The stored JSON is a link away."""

from typing import Any, NamedTuple

from gateway.audit.transcript import Message, Part, as_text, read_choices, with_joints
from gateway.core.jsonio import Json

_MAX_CHARACTERS = 20_000  # of one message
_MAX_SETTING_CHARACTERS = 2000
_MAX_PARTS = 100
_MAX_REPLIES = 16
_MAX_LABEL = 200
_CONVERSATION_FIELDS = ("messages", "input", "prompt", "system", "instructions")
_LABELS = {"reasoning": "Reasoning", "refusal": "Refusal"}
_STYLES = {"tool_call": "call", "function_call": "call", "tool_result": "result"}


class Excerpt(NamedTuple):
    style: str  # text, reasoning, refusal, call, result, attachment, data or joint
    text: str
    label: str
    call_id: str
    omitted: int  # characters


class ShownMessage(NamedTuple):
    role: str
    note: str
    excerpts: list[Excerpt]
    omitted_parts: int


def shown(message: Message, room: int = _MAX_CHARACTERS) -> ShownMessage:
    """Long parts share the room, and each keeps at least its start."""
    excerpts = []
    for part in message.parts[:_MAX_PARTS]:
        excerpts.append(_excerpt(part, max(room, _MAX_LABEL)))
        room -= len(excerpts[-1].text)
    note = f"result of {message.result_of[:_MAX_LABEL]}" if message.result_of else message.name[:_MAX_LABEL]
    return ShownMessage(message.role[:_MAX_LABEL], note, excerpts, len(message.parts) - len(excerpts))


def replies(reply: Any, attempts: list[Json]) -> list[ShownMessage]:
    """Each choice of a reply. One without choices is shown as it is stored."""
    if reply is None:
        return []
    choices = read_choices(reply)
    if choices is None:
        choices = [Message("assistant", [Part("text", as_text(reply))])]
    return [shown(with_joints(choice, attempts)) for choice in choices[:_MAX_REPLIES]]


def settings(sent: Any, has_messages: bool) -> list[Excerpt]:
    """The request's fields, apart from those that the conversation shows."""
    if sent is None:
        return []
    fields: Json = sent if isinstance(sent, dict) else {"body": sent}
    names = [name for name in fields if not (has_messages and name in _CONVERSATION_FIELDS)][:_MAX_PARTS]
    return [_excerpt(Part("text", as_text(fields[name]), name), _MAX_SETTING_CHARACTERS) for name in names]


def _excerpt(part: Part, room: int) -> Excerpt:
    text = part.readable
    if part.size is not None:
        text = f"{part.media_type}, " if part.media_type else ""
        text += f"{part.size:,} bytes as sent"
    style, label = _STYLES.get(part.kind, part.kind), _LABELS.get(part.kind, part.name)
    return Excerpt(style, text[:room], label[:_MAX_LABEL], part.call_id[:_MAX_LABEL], max(len(text) - room, 0))
