"""Cuts a transcript down to what a page can show. The stored JSON is a link away."""

from collections.abc import Container
from itertools import islice
from typing import Any, NamedTuple

from gateway.audit.search.folding import fold, spans
from gateway.audit.search.texts import spellings
from gateway.core.jsonio import Json, as_text
from gateway.transcripts.messages import Message, Part

_MAX_CHARACTERS = 20_000  # of one message
_MAX_SETTING_CHARACTERS = 2000
_MAX_PARTS = 100
_MAX_LABEL = 200
_MAX_MARKS = 200  # in one part
_SEARCHED_CHARACTERS = 2**20  # folding holds the interpreter's lock
_LEAD_CHARACTERS = 200  # before a match that is far into a text
_LABELS = {"reasoning": "Reasoning", "refusal": "Refusal"}
_STYLES = {"tool_call": "call", "function_call": "call", "tool_result": "result", "tool_text": "text"}


class Excerpt(NamedTuple):
    style: str  # text, reasoning, refusal, call, result, attachment, data or resumption
    text: str
    label: str
    call_id: str
    remark: str
    skipped: int  # characters before `text`
    omitted: int  # and after it


class ShownMessage(NamedTuple):
    role: str
    note: str
    excerpts: list[Excerpt]
    omitted_parts: int


def shown(message: Message, room: int = _MAX_CHARACTERS, wanted: str = "") -> ShownMessage:
    """Long parts share the room, and each keeps at least its start, or the first place that has `wanted`."""
    excerpts = []
    for part in message.parts[:_MAX_PARTS]:
        excerpts.append(_excerpt(part, max(room, _MAX_LABEL), wanted))
        room -= len(excerpts[-1].text)
    note = f"result of {message.result_of[:_MAX_LABEL]}" if message.result_of else message.name[:_MAX_LABEL]
    return ShownMessage(message.role[:_MAX_LABEL], note, excerpts, len(message.parts) - len(excerpts))


def settings(sent: Any, shown_elsewhere: Container[str], wanted: str) -> list[Excerpt]:
    """The request's fields, apart from those that the conversation shows."""
    if sent is None:
        return []
    fields: Json = sent if isinstance(sent, dict) else {"body": sent}
    names = [name for name in fields if name not in shown_elsewhere][:_MAX_PARTS]
    return [_excerpt(Part("text", as_text(fields[name]), name), _MAX_SETTING_CHARACTERS, wanted) for name in names]


def marked(text: str, wanted: str) -> list[tuple[str, bool]]:
    """The text in pieces, each with whether a search for `wanted` matches it."""
    pieces, done = [], 0
    for start, end in islice(spans(text, wanted), _MAX_MARKS):
        pieces += [(text[done:start], False), (text[start:end], True)]
        done = end
    return [*pieces, (text[done:], False)]


def says(message: Message, wanted: str) -> bool:
    return any(_spelling_with(part, wanted) for part in message.parts[:_MAX_PARTS])


def _spelling_with(part: Part, wanted: str) -> str | None:
    """A search also reads through the escapes of JSON that is cut short, and finds its punctuation."""
    if not (needle := fold(wanted)):
        return None
    texts = (part.readable, *spellings(part.text))
    return next((text for text in texts if needle in fold(text[:_SEARCHED_CHARACTERS])), None)


def _window(text: str, room: int, wanted: str) -> tuple[int, int]:
    if len(text) > room:
        start, end = next(spans(text[:_SEARCHED_CHARACTERS], wanted), (0, 0))
        if end > room:
            start = max(start - _LEAD_CHARACTERS, 0)
            return start, max(start + room, end + _LEAD_CHARACTERS)
    return 0, room


def _excerpt(part: Part, room: int, wanted: str) -> Excerpt:
    text = _spelling_with(part, wanted) or part.readable
    if part.size is not None and not part.sha256:
        text = f"{part.media_type}, " if part.media_type else ""
        text += f"{part.size:,} bytes as sent"
    style, label = _STYLES.get(part.kind, part.kind), _LABELS.get(part.kind, part.name)
    remark = "(not kept)" if part.sha256 else "(not loaded)" if part.kind == "attachment" else ""
    start, end = _window(text, room, wanted)
    call_id, omitted = part.call_id[:_MAX_LABEL], max(len(text) - end, 0)
    return Excerpt(style, text[start:end], label[:_MAX_LABEL], call_id, remark, start, omitted)
