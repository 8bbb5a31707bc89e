"""Turns stored messages into blocks of plain text. Refused requests are stored too, so any shape can arrive."""

from typing import Any, NamedTuple

from gateway.core.jsonio import Json, dumps

_MAX_CHARACTERS = 20_000  # of one message; the stored JSON is a link away
_MAX_BLOCKS = 100
_MAX_REPLIES = 16
_MAX_LABEL = 200
_CONVERSATION_FIELDS = ("messages", "input", "prompt", "system", "instructions")


class Block(NamedTuple):
    kind: str  # text, reasoning, refusal, call or attachment
    text: str
    label: str = ""
    call_id: str = ""
    omitted: int = 0  # characters


class Turn(NamedTuple):
    role: str
    note: str
    blocks: list[Block]
    omitted_blocks: int


def turn(message: Any) -> Turn:
    if not isinstance(message, dict):
        message = {"role": "unreadable", "content": _text(message)}
    blocks = []
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        blocks.append(Block("reasoning", _text(reasoning), "Reasoning"))
    content = message.get("content")
    blocks += [_part(part) for part in (content if isinstance(content, list) else [content]) if part not in (None, "")]
    if message.get("refusal"):
        blocks.append(Block("refusal", _text(message["refusal"]), "Refusal"))
    calls = message.get("tool_calls")
    blocks += map(_call, calls if isinstance(calls, list) else ())
    if message.get("function_call"):
        blocks.append(_call({"function": message["function_call"]}))
    note = f"result of {_label(message['tool_call_id'])}" if message.get("tool_call_id") else ""
    note = note or _label(message.get("name"))
    role = _label(message.get("role")) or "no role"
    return Turn(role, note, _clipped(blocks[:_MAX_BLOCKS]), max(len(blocks) - _MAX_BLOCKS, 0))


def replies(reply: Any) -> list[Turn]:
    """Each choice of a reply. One without choices, such as a list of embeddings, is shown as it is stored."""
    if reply is None:
        return []
    choices = reply.get("choices") if isinstance(reply, dict) else None
    if not isinstance(choices, list):
        return [turn({"role": "assistant", "content": _text(reply)})]
    return [
        turn(choice.get("message") or {"role": "assistant", "content": choice.get("text")})
        for choice in choices[:_MAX_REPLIES]
        if isinstance(choice, dict)
    ]


def settings(sent: Any, has_messages: bool) -> list[Block]:
    """The request's fields, apart from those that the conversation shows."""
    if sent is None:
        return []
    fields: Json = sent if isinstance(sent, dict) else {"body": sent}
    names = [name for name in fields if not (has_messages and name in _CONVERSATION_FIELDS)][:_MAX_BLOCKS]
    return [_clipped([Block("text", _text(fields[name]), _label(name))], 2000)[0] for name in names]


def _part(part: Any) -> Block:
    if not isinstance(part, dict):
        return Block("text", _text(part))
    if isinstance(part.get("text"), str):
        return Block("text", part["text"])
    kind = _label(part.get("type"))
    source = part.get(kind, part)
    url = source.get("url") if isinstance(source, dict) else source
    if isinstance(url, str) and not url.startswith("data:"):
        return Block("attachment", url, kind)
    media_type = f"{url[5:60].split(';')[0]}, " if isinstance(url, str) else ""
    return Block("attachment", f"{media_type}{len(dumps(source)):,} bytes as sent", kind)


def _call(call: Any) -> Block:
    function = (call.get("function") or call.get("custom")) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return Block("call", _text(call))
    arguments = _text(function.get("arguments", function.get("input", "")))
    return Block("call", arguments, _label(function.get("name")), _label(call.get("id")))


def _clipped(blocks: list[Block], room: int = _MAX_CHARACTERS) -> list[Block]:
    """Long blocks share the room, and each keeps at least its start."""
    clipped = []
    for block in blocks:
        text = block.text[: max(room, _MAX_LABEL)]
        room -= len(text)
        clipped.append(block._replace(text=text, omitted=len(block.text) - len(text)))
    return clipped


def _label(value: Any) -> str:
    return "" if value is None else _text(value)[:_MAX_LABEL]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value).decode()
