"""A conversation and its tools, in the form of /api/chat."""

from typing import Any

from gateway.core.call_ids import with_original_ids
from gateway.core.jsonio import Json
from gateway.core.tool_calls import parse_arguments
from gateway.prompts.turns import parts_of
from gateway.upstreams.text import Parameters, unsupported

_CARRIED_FIELDS = frozenset(
    ("role", "content", "refusal", "tool_calls", "tool_call_id", "reasoning", "reasoning_content")
)
# Ollama reads a tool's schema into a structure of its own, and the model never sees the other keywords.
_KEPT_AT_TOP = frozenset(("type", "$defs", "items", "required", "properties", "$schema"))
_KEPT_IN_PROPERTY = frozenset(("type", "anyOf", "items", "description", "enum", "properties", "required"))


def messages_of(messages: list[Json], dropped: list[str]) -> list[Json]:
    tool_names: dict[str, str] = {}
    lost: dict[str, None] = {}
    written = []
    for message in with_original_ids(messages, dropped):
        role = message["role"]
        if role == "function" or message.get("function_call"):
            raise unsupported("`functions`")
        texts, images = parts_of(message)
        own: Json = {"role": "system" if role == "developer" else role, "content": "\n".join(texts)}
        if images:
            own["images"] = [_image(part, lost) for part in images]
        if isinstance(thinking := message.get("reasoning") or message.get("reasoning_content"), str):
            own["thinking"] = thinking
        if message.get("tool_calls"):
            own["tool_calls"] = calls = [_call(index, call) for index, call in enumerate(message["tool_calls"])]
            tool_names.update((call["id"], call["function"]["name"]) for call in calls)
        if role == "tool":
            call_id = message.get("tool_call_id") or ""
            own |= {"tool_call_id": call_id, "tool_name": message.get("name") or tool_names.get(call_id, "")}
        for field, value in message.items():
            if value and field not in _CARRIED_FIELDS and (role, field) != ("tool", "name"):
                lost[f"messages.{field}"] = None
        written.append(own)
    dropped += lost
    return written


def tools_of(given: Parameters, is_refused: bool) -> list[Json]:
    """The tools to offer. A wish to force a call, or to have only one, is left to be named."""
    if given.left.get("functions"):
        raise unsupported("`functions`")
    tools = given.take("tools") or []
    if is_refused or not tools or given.left.get("parallel_tool_calls") is True:
        given.take("parallel_tool_calls")
    if given.left.get("tool_choice") == "auto":
        given.take("tool_choice")
    if is_refused:
        return []
    if any(tool.get("type", "function") != "function" for tool in tools):
        raise unsupported("tools other than of type function")
    functions = [tool["function"] for tool in tools]
    choice = given.left.get("tool_choice")
    if isinstance(choice, dict) and isinstance(chosen := choice.get("function"), dict):
        functions = [function for function in functions if function["name"] == chosen.get("name")] or functions
    if any(function.get("strict") for function in functions):
        given.note_changed("tools.strict")
    if any(_loses_keywords(function.get("parameters") or {}) for function in functions):
        given.note_changed("tools.parameters")
    return [{"type": "function", "function": _with_parameters(function)} for function in functions]


def _with_parameters(function: Json) -> Json:
    return function | {"parameters": {"type": "object", "properties": {}} | (function.get("parameters") or {})}


def _loses_keywords(parameters: Json) -> bool:
    pending: list[tuple[Any, frozenset[str]]] = [(parameters, _KEPT_AT_TOP)]
    while pending:
        schema, kept = pending.pop()
        if not (isinstance(schema, dict) and kept.issuperset(schema)):
            return True
        if isinstance(schema.get("properties"), dict):
            pending += ((inner, _KEPT_IN_PROPERTY) for inner in schema["properties"].values())
        if isinstance(schema.get("anyOf"), list):
            pending += ((inner, _KEPT_IN_PROPERTY) for inner in schema["anyOf"])
    return False


def _image(part: Json, lost: dict[str, None]) -> str:
    image = part.get("image_url")
    fields = image if isinstance(image, dict) else {"url": image}
    head, _, data = str(fields.get("url")).partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise unsupported("images other than in a base64 data: URL")
    if fields.get("detail") not in (None, "auto"):
        lost["messages.content.image_url.detail"] = None
    return data


def _call(index: int, call: Json) -> Json:
    if call.get("type", "function") != "function":
        raise unsupported("tools other than of type function")
    arguments = parse_arguments(call["function"].get("arguments") or {})
    if arguments is None:
        raise unsupported("an earlier tool call whose arguments are not a JSON object")
    function = {"index": index, "name": call["function"]["name"], "arguments": arguments}
    return {"id": str(call.get("id") or ""), "function": function}
