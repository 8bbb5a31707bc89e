"""What a Messages or Responses request holds that the `messages` view does not, such as a server tool's trace."""

from collections.abc import Iterator
from typing import Any

from gateway.core.jsonio import Json
from gateway.transcripts.messages import Message, Part, read_message
from gateway.transcripts.outline import outline

# The types that the dialects carry into the inner form.
_BLOCKS = (
    "text", "image", "document", "search_result", "thinking", "tool_use", "tool_result", "tool_reference", "compaction",
)  # fmt: skip
_ITEMS = (
    None, "", "message", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output",
    "reasoning", "item_reference",
)  # fmt: skip
_ITEM_PARTS = (
    "input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal", "input_image", "input_file",
    "input_audio",
)  # fmt: skip
_TOOLS = (None, "", "custom", "function", "namespace")
_OPAQUE = ("encrypted_content", "encrypted_index", "signature")


def untranslated(endpoint: str, sent: Any, messages: list[Any]) -> list[Message]:
    """Each such part, named by its place in the request. `messages` are those that the log has for it."""
    if not isinstance(sent, dict):
        return []
    if endpoint.startswith("/v1/messages"):
        in_turns = [*_others(sent.get("system"), _BLOCKS, "system"), *_in_messages(sent)]
        found = [] if _is_as_sent(sent, messages) else in_turns
    elif endpoint == "/v1/responses":
        found = list(_in_input(sent))
    else:
        return []
    return [
        Message(str(part.get("type")), [Part("data", outline(part, _OPAQUE))], name=where)
        for where, part in (*_others(sent.get("tools"), _TOOLS, "tools"), *found)
    ]


def unlisted_system(endpoint: str, sent: Any, messages: list[Any]) -> list[Message]:
    """A Messages request that was refused as malformed is stored untranslated, so its system text is no message."""
    if endpoint.startswith("/v1/messages") and _is_as_sent(sent, messages) and sent.get("system"):
        return [read_message({"role": "system", "content": sent["system"]})]
    return []


def _is_as_sent(sent: Any, messages: list[Any]) -> bool:
    return isinstance(sent, dict) and bool(messages) and sent.get("messages") == messages


def _in_messages(sent: Json) -> Iterator[tuple[str, Json]]:
    for where, message in _objects(sent.get("messages"), "messages"):
        for place, block in _objects(message.get("content"), f"{where}.content"):
            if block.get("type") not in _BLOCKS:
                yield place, block
            elif block["type"] in ("tool_result", "search_result"):
                yield from _others(block.get("content"), _BLOCKS, f"{place}.content")


def _in_input(sent: Json) -> Iterator[tuple[str, Json]]:
    for where, item in _objects(sent.get("input"), "input"):
        if item.get("type") not in _ITEMS:
            yield where, item
            continue
        for field in ("content", "output"):
            yield from _others(item.get(field), _ITEM_PARTS, f"{where}.{field}")


def _others(parts: Any, translated: tuple[str | None, ...], where: str) -> Iterator[tuple[str, Json]]:
    return ((place, part) for place, part in _objects(parts, where) if part.get("type") not in translated)


def _objects(items: Any, where: str) -> Iterator[tuple[str, Json]]:
    for position, item in enumerate(items if isinstance(items, list) else ()):
        if isinstance(item, dict):
            yield f"{where}[{position}]", item
