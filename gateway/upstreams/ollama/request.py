"""Calls put into the form of Ollama's own API, where it can be told not to shorten a prompt."""

from typing import Any

from gateway.core.call import stops_of
from gateway.core.call_ids import with_original_ids
from gateway.core.errors import unsupported
from gateway.core.fields import value_at
from gateway.core.jsonio import Json
from gateway.core.tool_calls import parse_arguments
from gateway.prompts.turns import parts_of
from gateway.upstreams.efforts import EFFORTS, nearest_effort
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.ollama.models import Description
from gateway.upstreams.parameters import REPEAT_NAMES, Parameters, with_parameters

_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "seed"),
    *("frequency_penalty", "presence_penalty", "repeat_penalty", "repeat_last_n"),
)
# Ollama has no word for xhigh, which is the default of the templates that take it.
_THINK_OF_EFFORT = {"none": False, "xhigh": True}
_CARRIED_FIELDS = frozenset(
    ("role", "content", "refusal", "tool_calls", "tool_call_id", "reasoning", "reasoning_content")
)
# Ollama reads a tool's schema into a structure of its own, and the model never sees the other keywords.
_KEPT_AT_TOP = frozenset(("type", "$defs", "items", "required", "properties", "$schema"))
_KEPT_IN_PROPERTY = frozenset(("type", "anyOf", "items", "description", "enum", "properties", "required"))


def chat_body(exchange: Exchange, model: Description) -> Json:
    given = Parameters(exchange)
    body = _generation(exchange, given, model)
    body["messages"] = messages_of(exchange.body["messages"], exchange.dropped)
    if tools := tools_of(given, is_refused=exchange.body.get("tool_choice") == "none"):
        body["tools"] = tools
    if (think := _think(given, model)) is not None:
        body["think"] = think
    if given.take("logprobs"):
        body |= {"logprobs": True, "top_logprobs": given.take("top_logprobs") or 0}
    given.refuse_meaningful("tool_choice")
    given.drop_rest()
    return body


def generate_body(exchange: Exchange, model: Description) -> Json:
    """But for `prompt`."""
    given = Parameters(exchange)
    # Thinking would be cut out of the text.
    body = _generation(exchange, given, model) | {"think": False}
    if suffix := given.take("suffix"):
        body["suffix"] = suffix  # only the model's template knows where that goes
    else:
        body["raw"] = True
    if (count := given.take("logprobs")) is not None:
        if exchange.body.get("echo"):
            raise unsupported("the prompt's logprobs (echo with logprobs)")
        body |= {"logprobs": True, "top_logprobs": count}
    given.refuse_meaningful()
    given.drop_rest()
    return body


def embed_body(exchange: Exchange) -> Json:
    body = exchange.body
    texts = body["input"] if isinstance(body["input"], list) else [body["input"]]
    if not isinstance(texts[0], str):
        raise unsupported("token ids as the input")
    given = Parameters(exchange)
    settings = _operators_settings(given)
    given.drop_rest()
    return settings | {"model": body["model"], "input": texts, "truncate": False}


def _generation(exchange: Exchange, given: Parameters, model: Description) -> Json:
    body = _operators_settings(given)
    options = body["options"]
    options.update((name, given.take(name)) for name in _SAMPLING if name in given.left)
    for name, own_name in REPEAT_NAMES.items():
        if name in given.left and own_name not in options:
            options[own_name] = given.take(name)
    name, length = given.take_length()
    if length is not None:
        options["num_predict"] = max(length, 1)  # 0 would mean no limit
        if not length:
            given.note_changed(name)
    # Ollama removes the sequence that it stops at, and then the gateway could not say which it was.
    if (stops := stops_of(exchange.body)) and not exchange.call.reports_stop:
        options["stop"] = [*stops, *model.stops]
    if response_format := given.take("response_format"):
        body["format"] = _format(response_format)
    # With `shift`, a long answer would push the start of the prompt out of the context.
    return body | {"model": exchange.body["model"], "stream": True, "truncate": False, "shift": False}


def _operators_settings(given: Parameters) -> Json:
    """These load or unload the model for everyone, so a client has no say in them."""
    settings: Json = {"options": {}}
    if given.is_configured("options") and isinstance(given.left["options"], dict):
        settings["options"] |= given.take("options")
    if given.is_configured("keep_alive"):
        settings["keep_alive"] = given.take("keep_alive")
    return settings


def _format(response_format: Json) -> Any:
    if response_format["type"] == "text":
        return None
    if response_format["type"] not in ("json_object", "json_schema"):
        raise unsupported("this type of response_format")
    schema = (response_format.get("json_schema") or response_format).get("schema")
    return schema if isinstance(schema, dict) and schema else "json"


def _think(given: Parameters, model: Description) -> Any:
    """Ollama refuses the request if the model cannot think. The wish is then left to be named."""
    if model.can_think is False:
        for name, off in (("think", False), ("reasoning_effort", "none")):
            if given.left.get(name) == off:
                given.take(name)
        return None
    if "think" in given.left:
        return given.take("think")
    effort = given.left.get("reasoning_effort")
    if effort not in EFFORTS or not (level := nearest_effort(effort, ("none", *model.efforts))):
        return None
    if level == effort:
        given.take("reasoning_effort")
    return _THINK_OF_EFFORT.get(level, level)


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
    chosen = value_at(given.left, "tool_choice", "function", "name")
    functions = [function for function in functions if function["name"] == chosen] or functions
    if any(function.get("strict") for function in functions):
        given.note_changed("tools.strict")
    if any(_loses_keywords(function.get("parameters") or {}) for function in functions):
        given.note_changed("tools.parameters")
    return [{"type": "function", "function": with_parameters(function)} for function in functions]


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
