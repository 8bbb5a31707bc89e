"""Stored messages as plain parts, for `gateway show` and the dashboard to render.

Refused requests are stored too, so any shape can arrive. What cannot be understood is shown as its JSON.
"""

from collections.abc import Container, Iterator
from typing import Any, Literal, NamedTuple

from gateway.core.fields import without
from gateway.core.jsonio import Json, as_text, dumps, loads, loads_or_none

_ATTACHMENTS = (
    "image_url",
    "input_audio",
    "audio_url",
    "video_url",
    "file",
    "input_image",
    "input_file",
    "audio",
    "image",
)
_TRANSLATED_ITEMS = ("message", "reasoning", "function_call", "custom_tool_call")
_TRANSLATED_PARTS = ("output_text", "refusal")
# The fields of an answer that `_parts` reads, or that only say the same in another way.
_KNOWN_FIELDS = (
    "role", "name", "content", "refusal", "tool_calls", "function_call", "reasoning", "reasoning_content",
    "reasoning_details", "thinking_blocks",
)  # fmt: skip
_BLOCK_LISTS = ("provider_blocks", "output_items", "output_events")  # of an answer that passed through
OPAQUE = ("encrypted_content", "encrypted_index", "signature")
_INDENT = "  "
_MAX_DEPTH = 8
_SHORT = 100


class Part(NamedTuple):
    kind: Literal[
        "text", "reasoning", "refusal", "tool_call", "function_call", "attachment", "data", "resumption",
        "tool_result",  # a block within a message
        "tool_text",  # the text of a tool's own message
    ]  # fmt: skip
    text: str  # for a call, its arguments; for an attachment, its address, unless it was sent inline
    name: str = ""  # of the function, of the type of an attachment or of data, or of the upstream that resumed
    call_id: str = ""
    # Of an attachment that was sent inline:
    media_type: str = ""
    size: int | None = None
    sha256: str = ""  # where the log keeps this in place of the bytes

    @property
    def readable(self) -> str:
        """The text, with a tool's JSON unescaped, and what is known of audio or an image that is not kept."""
        if self.sha256:
            facts = filter(None, (self.text, self.media_type, f"{self.size:,} bytes"))
            return f"{', '.join(facts)}\nSHA-256 {self.sha256}"
        if self.kind in ("tool_result", "tool_text"):
            return indented(self.text, unescapes=True) if _escaped_json(self.text) else self.text
        return readable_arguments(self.text) if self.kind in ("tool_call", "function_call") else self.text


class Message(NamedTuple):
    role: str
    parts: list[Part]
    name: str = ""
    result_of: str = ""  # the id of the tool call that it answers


def read_message(stored: Any) -> Message:
    if not isinstance(stored, dict):
        return Message("unreadable", [Part("text", as_text(stored))])
    role = _label(stored.get("role")) or "no role"
    parts = _parts(stored)
    if role in ("tool", "function"):
        parts = [part._replace(kind="tool_text") if part.kind == "text" else part for part in parts]
    return Message(role, parts, _label(stored.get("name")), _label(stored.get("tool_call_id")))


def read_choices(reply: Any) -> list[Message] | None:
    """Each choice of a reply. None for a reply that is not made of choices, such as a list of embeddings."""
    choices = reply.get("choices") if isinstance(reply, dict) else None
    if not isinstance(choices, list):
        return None
    # Beside the choices, a list is such as the sources of a search. Anything else there is a figure or a label.
    lists = {name: value for name, value in reply.items() if isinstance(value, list) and name != "choices"}
    return [_answer(choice, lists) for choice in choices if isinstance(choice, dict)]


def _answer(choice: Json, beside: Json) -> Message:
    """What the provider did or added comes first, whatever its type, since the text rests on it."""
    stored = choice.get("message") or {"role": "assistant", "content": choice.get("text")}
    message = read_message(stored)
    others = []
    for name, value in (beside | stored if isinstance(stored, dict) else beside).items():
        if name in _BLOCK_LISTS:
            others += [part for block in _items(value) for part in _untranslated(block)]
        elif value and name not in _KNOWN_FIELDS:
            others.append(Part("data", indented(value, OPAQUE), name))
    return message._replace(parts=others + message.parts)


def _untranslated(block: Any) -> list[Part]:
    match block:
        case {"type": "message", "content": list(parts)}:
            cited = (part.get("annotations") for part in parts if isinstance(part, dict))
            unknown = (part for part in parts if isinstance(part, dict) and part.get("type") not in _TRANSLATED_PARTS)
            return [*(Part("data", indented(each), "annotations") for each in cited if each), *map(_data, unknown)]
        case {"type": str(kind)} if kind in _TRANSLATED_ITEMS:
            return []
        case dict():
            return [_data(block)]
    return [Part("data", as_text(block))]


def _data(item: Json) -> Part:
    return Part("data", indented(without(item, "type"), OPAQUE), _label(item.get("type")))


def with_resumptions(reply: Message, attempts: list[Json]) -> Message:
    """Mark each place in the reply's text at which an attempt took up a broken stream."""
    resumed = [attempt for attempt in attempts if attempt["resumed_at"] is not None]
    # Of several attempts at one place, only the last can have added text.
    upstreams = {attempt["resumed_at"]: attempt["upstream"] for attempt in resumed}
    parts: list[Part] = []
    for part in reply.parts:
        if part.kind != "text":
            parts.append(part)
            continue
        start = 0
        for position, upstream in upstreams.items():
            if position < len(part.text):
                parts += [Part("text", part.text[start:position]), Part("resumption", "", upstream)]
                start = position
        parts.append(Part("text", part.text[start:]))
        upstreams = {}
    return reply._replace(parts=parts)


def changes_of(attempt: Json) -> list[str]:
    names: list[str] = loads(attempt["changes"] or "[]")
    return names


def _parts(message: Json) -> list[Part]:
    parts = []
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        parts.append(Part("reasoning", as_text(reasoning)))
    for item in _items(message.get("content")):
        parts += (
            _tool_result(item) if isinstance(item, dict) and item.get("type") == "tool_result" else [_content(item)]
        )
    if message.get("refusal"):
        parts.append(Part("refusal", as_text(message["refusal"])))
    if isinstance(calls := message.get("tool_calls"), list):
        parts += map(_tool_call, calls)
    if function := message.get("function_call"):
        parts.append(_tool_call({"function": function})._replace(kind="function_call"))
    return parts


def _items(content: Any) -> list[Any]:
    return [item for item in (content if isinstance(content, list) else [content]) if item not in (None, "")]


def _content(item: Any) -> Part:
    """A refused Messages request is stored untranslated, so Anthropic's blocks are read too."""
    match item:
        case {"text": str(text)}:
            return Part("text", text)
        case {"type": "thinking", "thinking": str(text)}:
            return Part("reasoning", text)
        case {"type": "tool_use"}:
            return _tool_call({"id": item.get("id"), "function": item})
        case {"type": str(kind), "source": {"type": "base64", "data": str(data)} as source}:
            return Part("attachment", "", kind, media_type=_label(source.get("media_type"))[:60], size=len(data))
        case {"type": str(kind), "source": {"url": str(url)}}:
            return Part("attachment", url, kind)
        case {"type": "audio", "audio": {"sha256": _}} | {"type": "image", "image": {"sha256": _}}:
            return _described(item["type"], item[item["type"]])
        case {"type": str(kind)} if kind in _ATTACHMENTS:
            return _attachment(kind, item)
        case dict():
            return _data(item)
    return Part("text", as_text(item))


def _tool_result(block: Json) -> list[Part]:
    parts = [_content(item) for item in _items(block.get("content"))]
    text = "\n".join(part.text for part in parts if part.kind == "text")
    result = Part("tool_result", text, "error" if block.get("is_error") else "", _label(block.get("tool_use_id")))
    return [result, *(part for part in parts if part.kind != "text")]


def _described(kind: str, description: Json) -> Part:
    filename, media_type, digest = (_label(description.get(name)) for name in ("filename", "media_type", "sha256"))
    size = description["size"] if type(description.get("size")) is int else 0
    return Part("attachment", filename, kind, media_type=media_type, size=size, sha256=digest)


def _attachment(kind: str, item: Json) -> Part:
    source = item.get(kind, item)
    url = source.get("url") if isinstance(source, dict) else source
    if isinstance(url, str) and not url.startswith("data:"):
        return Part("attachment", url, kind)
    media_type = url[5:60].split(";")[0].split(",")[0] if isinstance(url, str) else ""
    return Part("attachment", "", kind, media_type=media_type, size=len(dumps(source)))


def _tool_call(call: Any) -> Part:
    function = (call.get("function") or call.get("custom")) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return Part("tool_call", as_text(call))
    arguments = as_text(function.get("arguments", function.get("input", "")))
    return Part("tool_call", arguments, _label(function.get("name")), _label(call.get("id")))


def _label(value: Any) -> str:
    return "" if value is None else as_text(value)


def readable_arguments(arguments: str) -> str:
    """A tool call's arguments. They stay as they are if they are short and plain, or not a JSON object."""
    if len(arguments) <= _SHORT and "\\" not in arguments:
        return arguments
    parsed = loads_or_none(arguments)
    return indented(parsed) if parsed and isinstance(parsed, dict) else arguments


def indented(value: Any, opaque: Container[str] = (), unescapes: bool = False) -> str:
    """JSON as indented lines, its strings unescaped. Of a long string under a name in `opaque`, only its length.

    With `unescapes`, so is a string that is itself JSON with escapes, as a tool's result often is.
    """
    return "\n".join(_lines(value, opaque, 0, unescapes))


def _escaped_json(text: str) -> Any:
    return loads_or_none(text) if "\\" in text else None


def _lines(value: Any, opaque: Container[str], depth: int, unescapes: bool) -> Iterator[str]:
    if unescapes and isinstance(value, str) and depth < _MAX_DEPTH and (inner := _escaped_json(value)):
        yield from _lines(inner, opaque, depth + 1, unescapes)
    elif isinstance(value, str):
        yield from (value or '""').split("\n")
    elif _fits_a_line(value) or depth == _MAX_DEPTH:
        yield dumps(value).decode()
    elif isinstance(value, list):
        for item in value:
            first, *rest = _lines(item, opaque, depth + 1, unescapes)
            yield f"- {first}"
            yield from (_INDENT + line for line in rest)
    else:
        for name, item in value.items():
            is_opaque = name in opaque and isinstance(item, str) and len(item) > _SHORT
            lines = [f"({len(item):,} characters)"] if is_opaque else list(_lines(item, opaque, depth + 1, unescapes))
            if len(lines) == 1 and (isinstance(item, str) or _fits_a_line(item)):
                yield f"{name}: {lines[0]}"
            else:
                yield f"{name}:"
                yield from (_INDENT + line for line in lines)


def _fits_a_line(value: Any) -> bool:
    if isinstance(value, list):
        return not any(isinstance(item, str | list | dict) for item in value)
    return not (value and isinstance(value, dict))
