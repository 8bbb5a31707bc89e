"""A chat in the inner form as a Messages request."""

import re
from typing import Any

from gateway.core import tool_names
from gateway.core.call import stops_of
from gateway.core.errors import unsupported
from gateway.core.jsonio import Json
from gateway.upstreams.anthropic.models import Claude, budgeted_thinking, may_think
from gateway.upstreams.anthropic.own_request import hashed_user
from gateway.upstreams.anthropic.refusals import (
    ALWAYS_THINKS,
    EFFORTS_OFFERED,
    HASHED_USER,
    LOOSE_TOOLS,
    THINKS_IN_BUDGET,
)
from gateway.upstreams.anthropic.schemas import fit_schema_of
from gateway.upstreams.anthropic.turns import conversation_of, with_usable_call_ids
from gateway.upstreams.efforts import EFFORTS, nearest_effort
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.parameters import Parameters

# Anthropic requires a limit. The older models allow less.
_DEFAULT_MAX_TOKENS, _OLDER_DEFAULT_MAX_TOKENS = 32_000, 8192
_TOOL_MODES = {"auto": "auto", "required": "any", "none": "none"}
# Anthropic's own parameters, which a client or the file may give beside OpenAI's.
_OWN_PARAMETERS = ("top_k", "thinking", "output_config", "cache_control")
_TOOL_NAME = re.compile("[a-zA-Z0-9_-]{1,128}")  # its documentation says 64, which a refusal would teach
_MAX_USER_LENGTH = 512


def translate(exchange: Exchange, repairs: Json) -> Json:
    inner, model = exchange.body, Claude(exchange.body["model"])
    exchange.dropped += tool_names.fit(inner, tool_names.PORTABLE if tool_names.CHANGE in repairs else _TOOL_NAME)
    given = Parameters(exchange)
    system, turns = conversation_of(inner["messages"], exchange.dropped)
    if not turns:
        system, turns = [], [{"role": "user", "content": system}]
        given.note_changed("messages.role")
    length = given.take_length()[1]
    if length is None:
        length = _OLDER_DEFAULT_MAX_TOKENS if model.is_before_4_6 else _DEFAULT_MAX_TOKENS
    turns = with_usable_call_ids(turns, exchange.dropped)
    body: Json = {"model": inner["model"], "messages": turns, "max_tokens": length}
    if system:
        body["system"] = system
    if exchange.call.stream:
        body["stream"] = True
    if user := given.take("user") or given.take("safety_identifier"):
        body["metadata"] = {"user_id": user}
        if "@" in str(user) or len(str(user)) > _MAX_USER_LENGTH or HASHED_USER in repairs:
            body["metadata"] = {"user_id": hashed_user(user)}
            given.note_changed("user" if inner.get("user") else "safety_identifier")
    if stops := stops_of(inner):
        if not all(stop.strip() for stop in stops):
            raise unsupported("a stop sequence of white space alone")
        body["stop_sequences"] = stops
    body |= {name: given.take(name) for name in _OWN_PARAMETERS if name in given.left}
    _set_tools(body, given, inner.get("tool_choice"), can_be_strict=LOOSE_TOOLS not in repairs)
    _set_format(body, given)
    _set_thinking(body, given, model, repairs)
    _set_sampling(body, given)
    _trim_prefill(turns[-1], given)
    given.take("continue_final_message")
    given.take("add_generation_prompt")
    given.refuse_meaningful()
    given.drop_rest()
    return body


def _set_tools(body: Json, given: Parameters, choice: Any, can_be_strict: bool) -> None:
    tools = given.take("tools") or []
    if given.take("functions") or any(tool.get("type", "function") != "function" for tool in tools):
        raise unsupported("`functions`, or tools other than of type function")
    given.take("tool_choice")
    is_serial = given.take("parallel_tool_calls") is False
    if not tools:
        return
    body["tools"] = [_tool(tool, given, can_be_strict) for tool in tools]
    if isinstance(choice, dict) and isinstance(choice.get("function"), dict):
        body["tool_choice"] = {"type": "tool", "name": choice["function"].get("name")}
    elif isinstance(choice, dict) or (choice or "auto") not in _TOOL_MODES:
        raise unsupported("this form of tool_choice")
    elif choice or is_serial:
        body["tool_choice"] = {"type": _TOOL_MODES[choice or "auto"]}
    if is_serial and choice != "none":
        body["tool_choice"]["disable_parallel_tool_use"] = True


def _tool(tool: Json, given: Parameters, can_be_strict: bool) -> Json:
    function = tool["function"]
    schema = {"type": "object"} | (function.get("parameters") or {})
    optional = {name: function[name] for name in ("description", "strict") if function.get(name)}
    if "strict" in optional and can_be_strict:
        schema = fit_schema_of(schema, "tools", given.dropped)
    elif optional.pop("strict", None):
        given.note_changed(LOOSE_TOOLS)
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
    _set_output(body, format={"type": "json_schema", "schema": fit_schema_of(schema, "response_format", given.dropped)})


def _set_thinking(body: Json, given: Parameters, model: Claude, repairs: Json) -> None:
    """An effort that is not taken here is named as changed."""
    wanted = given.left.get("reasoning_effort")
    if wanted not in EFFORTS or "thinking" in body:
        return
    effort = nearest_effort(wanted, repairs.get(EFFORTS_OFFERED, model.efforts))
    if wanted == "none" and not model.thinks_unasked:
        effort = wanted
    elif wanted == "none" and model.thinking_off and ALWAYS_THINKS not in repairs:
        body["thinking"], effort = {"type": model.thinking_off}, wanted
    elif effort is None or not may_think(body):
        return
    elif not (model.is_before_4_6 or THINKS_IN_BUDGET in repairs):
        body["thinking"] = model.adaptive_thinking
        _set_output(body, effort=effort)
    elif thinking := budgeted_thinking(effort, body):
        body["thinking"] = thinking
    else:
        return
    if effort == wanted:
        given.take("reasoning_effort")


def _set_sampling(body: Json, given: Parameters) -> None:
    for name, neutral in (("frequency_penalty", 0), ("presence_penalty", 0), ("top_p", 1)):
        if given.left.get(name) == neutral:
            given.take(name)
    if "thinking" in body and body["thinking"] != {"type": "disabled"}:
        if body.pop("top_k", None) is not None:
            given.note_changed("top_k")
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
