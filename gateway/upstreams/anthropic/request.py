"""A chat in the inner form, translated into a Messages request."""

from typing import Any

from gateway.core.call import stops_of
from gateway.core.jsonio import Json
from gateway.upstreams.anthropic.conversation import conversation_of, with_usable_call_ids
from gateway.upstreams.anthropic.models import is_before_4_6
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.text import Parameters, unsupported

# Anthropic requires a limit. The older models allow less.
_DEFAULT_MAX_TOKENS, _OLDER_DEFAULT_MAX_TOKENS = 32_000, 8192
_MIN_THINKING_BUDGET = 1024
_THINKING_BUDGETS = {"low": 2048, "medium": 8192, "high": 16_384, "xhigh": 32_768, "max": 32_768}
_TOOL_MODES = {"auto": "auto", "required": "any", "none": "none"}
# Anthropic's own parameters, which a client or the file may give beside OpenAI's.
_OWN_PARAMETERS = ("top_k", "thinking", "output_config", "cache_control")
_SCHEMA_MAPS = ("properties", "$defs", "definitions")
_SCHEMA_LISTS = ("anyOf", "allOf", "oneOf", "prefixItems")


def translate(exchange: Exchange) -> Json:
    inner, given = exchange.body, Parameters(exchange)
    system, turns = conversation_of(inner["messages"], exchange.dropped)
    if not turns:
        system, turns = [], [{"role": "user", "content": system}]
        given.note_changed("messages.role")
    length = given.take_length()[1]
    if length is None:
        length = _OLDER_DEFAULT_MAX_TOKENS if is_before_4_6(inner["model"]) else _DEFAULT_MAX_TOKENS
    turns = with_usable_call_ids(turns, exchange.dropped)
    body: Json = {"model": inner["model"], "messages": turns, "max_tokens": length}
    if system:
        body["system"] = system
    if exchange.call.stream:
        body["stream"] = True
    if user := given.take("user") or given.take("safety_identifier"):
        body["metadata"] = {"user_id": user}
    if stops := stops_of(inner):
        if not all(stop.strip() for stop in stops):
            raise unsupported("a stop sequence of white space alone")
        body["stop_sequences"] = stops
    body |= {name: given.take(name) for name in _OWN_PARAMETERS if name in given.left}
    _set_tools(body, given, inner.get("tool_choice"))
    _set_format(body, given)
    _set_thinking(body, given)
    _set_sampling(body, given)
    _trim_prefill(turns[-1], given)
    given.take("continue_final_message")
    given.take("add_generation_prompt")
    given.refuse_meaningful()
    given.drop_rest()
    return body


def _set_tools(body: Json, given: Parameters, choice: Any) -> None:
    tools = given.take("tools") or []
    if given.take("functions") or any(tool.get("type", "function") != "function" for tool in tools):
        raise unsupported("`functions`, or tools other than of type function")
    given.take("tool_choice")
    is_serial = given.take("parallel_tool_calls") is False
    if not tools:
        return
    body["tools"] = list(map(_tool, tools))
    if isinstance(choice, dict) and isinstance(choice.get("function"), dict):
        body["tool_choice"] = {"type": "tool", "name": choice["function"].get("name")}
    elif isinstance(choice, dict) or (choice or "auto") not in _TOOL_MODES:
        raise unsupported("this form of tool_choice")
    elif choice or is_serial:
        body["tool_choice"] = {"type": _TOOL_MODES[choice or "auto"]}
    if is_serial and choice != "none":
        body["tool_choice"]["disable_parallel_tool_use"] = True


def _tool(tool: Json) -> Json:
    function = tool["function"]
    schema = {"type": "object"} | (function.get("parameters") or {})
    optional = {name: function[name] for name in ("description", "strict") if function.get(name)}
    if tool.get("cache_control"):
        optional["cache_control"] = tool["cache_control"]
    return {"name": function["name"], "input_schema": schema, **optional}


def _set_format(body: Json, given: Parameters) -> None:
    wanted = given.take("response_format")
    if wanted is None or wanted["type"] == "text":
        return
    schema = (wanted.get("json_schema") or {}).get("schema")
    if type(schema) is not dict:
        raise unsupported("a response_format without a JSON schema")
    closed = _closed(schema)
    if closed != schema:
        given.note_changed("response_format.additionalProperties")
    _set_output(body, format={"type": "json_schema", "schema": closed})


def _closed(schema: Any) -> Any:
    """Anthropic wants every object closed. An answer without further properties fits the open schema too."""
    if type(schema) is not dict:
        return schema
    closed = schema.copy()
    if schema.get("type") == "object" or "properties" in schema:
        closed.setdefault("additionalProperties", False)
    for name, value in schema.items():
        if name in _SCHEMA_MAPS and type(value) is dict:
            closed[name] = {key: _closed(each) for key, each in value.items()}
        elif name in _SCHEMA_LISTS and type(value) is list:
            closed[name] = list(map(_closed, value))
        elif name == "items":
            closed[name] = _closed(value)
    return closed


def _set_thinking(body: Json, given: Parameters) -> None:
    """An effort that is not taken here is named as dropped."""
    effort = given.left.get("reasoning_effort")
    effort = "low" if effort == "minimal" else effort
    if effort == "none":
        given.take("reasoning_effort")
    # Anthropic does not think before a forced tool call, or before the rest of a message.
    is_forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
    if type(effort) is not str or effort not in _THINKING_BUDGETS or "thinking" in body:
        return
    if is_forced or body["messages"][-1]["role"] == "assistant":
        return
    if not is_before_4_6(body["model"]):
        body["thinking"] = {"type": "adaptive"}
        _set_output(body, effort=effort)
    elif (budget := min(_THINKING_BUDGETS[effort], body["max_tokens"] // 2)) >= _MIN_THINKING_BUDGET:
        body["thinking"] = {"type": "enabled", "budget_tokens": budget}
    else:
        return
    given.take("reasoning_effort")


def _set_sampling(body: Json, given: Parameters) -> None:
    for name, neutral in (("frequency_penalty", 0), ("presence_penalty", 0), ("top_p", 1)):
        if given.left.get(name) == neutral:
            given.take(name)
    if "thinking" in body and body["thinking"] != {"type": "disabled"}:
        return
    if (temperature := given.take("temperature")) is not None:
        body["temperature"] = min(temperature, 1)
        if temperature > 1:
            given.note_changed("temperature")
    elif "top_p" in given.left:  # never together with a temperature
        body["top_p"] = given.take("top_p")


def _set_output(body: Json, **settings: Any) -> None:
    own = body.get("output_config")
    body["output_config"] = settings | (own if type(own) is dict else {})


def _trim_prefill(last: Json, given: Parameters) -> None:
    """Anthropic refuses a final assistant message that ends in white space."""
    block = last["content"][-1] if last["role"] == "assistant" else {}
    if block.get("type") == "text" and block["text"] != block["text"].rstrip():
        block["text"] = block["text"].rstrip()
        given.note_changed("messages.trailing_whitespace")
