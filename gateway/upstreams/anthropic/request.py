"""A Messages request: a chat in the inner form translated, or a client's own with the operator's settings applied."""

import base64
import binascii
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from gateway.config.schema import Upstream
from gateway.core import tool_names
from gateway.core.call import Original, stops_of
from gateway.core.call_ids import PACKED, fit, unpack
from gateway.core.errors import unsupported
from gateway.core.jsonio import Json
from gateway.core.reasoning import REASONING_FIELDS
from gateway.core.tool_calls import arguments_object
from gateway.upstreams.anthropic.models import Claude, budgeted_thinking, may_think
from gateway.upstreams.anthropic.own_request import fitted, hashed_user
from gateway.upstreams.anthropic.refusals import (
    ALWAYS_THINKS,
    EFFORTS_OFFERED,
    HASHED_USER,
    LOOSE_TOOLS,
    THINKS_IN_BUDGET,
)
from gateway.upstreams.anthropic.reply import THINKING
from gateway.upstreams.anthropic.schemas import fit_schema_of
from gateway.upstreams.efforts import EFFORTS, nearest_effort
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.text import Parameters
from gateway.upstreams.verbatim import with_settings

# Anthropic requires a limit. The older models allow less.
_DEFAULT_MAX_TOKENS, _OLDER_DEFAULT_MAX_TOKENS = 32_000, 8192
_TOOL_MODES = {"auto": "auto", "required": "any", "none": "none"}
# Anthropic's own parameters, which a client or the file may give beside OpenAI's.
_OWN_PARAMETERS = ("top_k", "thinking", "output_config", "cache_control")
_TOOL_NAME = re.compile("[a-zA-Z0-9_-]{1,128}")  # its documentation says 64, which a refusal would teach
_MAX_USER_LENGTH = 512
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_CARRIED_FIELDS = frozenset(("role", "content", "refusal", "tool_calls", "tool_call_id", "thinking_blocks", "prefix"))
_ID_FIELDS = {"tool_use": "id", "tool_result": "tool_use_id"}
_DATA_URL = re.compile(r"data:([^;,]++)[^,]*;base64,")
# The file may name a parameter as OpenAI does, since that is how it is written for every other type of upstream.
_OWN_NAMES = {"max_completion_tokens": "max_tokens", "stop": "stop_sequences"}
# What the gateway, or a server without Anthropic's keys, puts in place of a signature.
_NO_SIGNATURE = (None, "", "unsigned")
_BILLING_LINE = "x-anthropic-billing-header:"
_TRANSLATED = frozenset(
    (
        *("model", "messages", "system", "max_tokens", "stream", "stop_sequences", "temperature", "top_p", "top_k"),
        *("tools", "tool_choice", "thinking", "output_config", "metadata", "cache_control"),
    )
)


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


def conversation_of(messages: Iterable[Json], dropped: list[str]) -> tuple[list[Json], list[Json]]:
    """The blocks of `system`, and the turns. Whatever they cannot carry is added to `dropped`."""
    system: list[Json] = []
    turns: list[Json] = []
    lost: dict[str, None] = {}
    for message in messages:
        role, blocks, thinking = message["role"], _blocks_of(message), _thinking_of(message)
        for field, value in message.items():
            is_in_blocks = field in REASONING_FIELDS and thinking
            if value and field not in _CARRIED_FIELDS and not is_in_blocks:
                lost[f"messages.{field}"] = None
        if thinking != (message.get("thinking_blocks") or []):
            lost["messages.thinking_blocks"] = None
        if role in ("system", "developer") and not turns:
            system += blocks
            continue
        if role not in ("user", "assistant", "tool"):
            lost["messages.role"] = None
        side = "assistant" if role == "assistant" else "user"
        if turns and turns[-1]["role"] == side:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": side, "content": blocks})
    for turn in turns:
        turn["content"].sort(key=lambda block: block["type"] != "tool_result")  # results have to come first
    dropped += lost
    return system, turns


def with_usable_call_ids(turns: list[Json], dropped: list[str]) -> list[Json]:
    """Anthropic refuses an id that is used twice, and some servers number each answer's calls from the start again.

    An id that carries another provider's signature can be thousands of characters long, so it is shortened.
    """
    uses: Counter[str] = Counter()

    def renamed(block: Json) -> Json:
        field = _ID_FIELDS.get(str(block.get("type")))
        if field is None:
            return block
        given = str(block.get(field))
        short = fit(given) if given.startswith(PACKED) and unpack(given).is_signed else given
        uses[short] += field == "id"
        usable = f"{short}_{uses[short]}" if uses[short] > 1 else short
        return block if usable == given else block | {field: usable}

    changed = [
        turn | {"content": list(map(renamed, turn["content"]))} if type(turn.get("content")) is list else turn
        for turn in turns
    ]
    if changed != turns:
        dropped.append("messages.tool_use_id")
    return changed


def _blocks_of(message: Json) -> list[Json]:
    if message["role"] == "function" or message.get("function_call"):
        raise unsupported("`functions`: use `tools`")
    content = message.get("content") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if message.get("refusal"):
        parts = [*parts, {"type": "refusal", "refusal": message["refusal"]}]
    # Anthropic refuses a block that holds only white space.
    blocks = [block for block in map(_block_of, parts) if block["type"] != "text" or block["text"].strip()]
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": fit(str(message.get("tool_call_id"))), "content": blocks}]
    return [*_thinking_of(message), *blocks, *map(_tool_use, message.get("tool_calls") or ())]


def _thinking_of(message: Json) -> list[Json]:
    blocks = message.get("thinking_blocks")
    if type(blocks) is not list:
        return []
    return [block for block in blocks if type(block) is dict and block.get("type") in THINKING]


def _block_of(part: Json) -> Json:
    kind, value = part["type"], part.get(part["type"])
    block: Json
    if kind in ("text", "refusal"):
        block = {"type": "text", "text": str(value)}
    elif kind == "image_url":
        block = {"type": "image", "source": _image_source(value.get("url") if isinstance(value, dict) else value)}
    elif kind == "file" and isinstance(value, dict):
        block = {"type": "document", "source": _document_source(value.get("file_data"))}
    else:
        raise unsupported("this type of content part")
    return block | {"cache_control": part["cache_control"]} if part.get("cache_control") else block


def _source(url: Any) -> Json:
    if not isinstance(url, str):
        raise unsupported("an image or a file without its data or address")
    if inline := _DATA_URL.match(url):
        return {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}
    return {"type": "url", "url": url}


def _image_source(url: Any) -> Json:
    source = _source(url)
    if "media_type" in source:
        source["media_type"] = source["media_type"].lower().replace("/jpg", "/jpeg")
        if source["media_type"] not in _IMAGE_TYPES:
            raise unsupported("images other than JPEG, PNG, GIF and WebP")
    return source


def _document_source(data: Any) -> Json:
    source = _source(data)
    if source["type"] == "url" and not data.startswith(("http://", "https://")):  # OpenAI takes bare base64 too
        return {"type": "base64", "media_type": "application/pdf", "data": data}
    if not source.get("media_type", "").startswith("text/"):
        return source
    try:
        return {"type": "text", "media_type": "text/plain", "data": base64.b64decode(source["data"]).decode()}
    except (binascii.Error, ValueError):
        raise unsupported("a text file that is not UTF-8 in base64") from None


def _tool_use(call: Json) -> Json:
    if call.get("type", "function") != "function":
        raise unsupported("calls of tools other than functions")
    given = arguments_object(call["function"].get("arguments") or {})
    return {"type": "tool_use", "id": fit(str(call.get("id"))), "name": call["function"]["name"], "input": given}


def pass_through(original: Original, exchange: Exchange, upstream: Upstream) -> Json:
    sent, model, dropped = original.body, exchange.model, exchange.dropped
    body = with_settings(original, exchange, upstream, _in_own_terms)
    body["messages"] = with_usable_call_ids(_without_unsigned_thinking(sent["messages"], dropped), dropped)
    if model.initial_messages:
        system, turns = conversation_of(model.initial_messages, dropped)
        body["messages"] = [*turns, *body["messages"]]
        if system:
            body["system"] = _with_system(system, sent.get("system"))
    return fitted(body, exchange.repairs, dropped) if exchange.repairs else body


def loses_in_translation(sent: Json, dropped: list[str]) -> bool:
    """`dropped` is what the inner form lacks. Without its `cache_control`, a request only costs more."""
    return not (sent.keys() <= _TRANSLATED and all(name.endswith("cache_control") for name in dropped))


def _in_own_terms(settings: Json) -> Json:
    renamed = {_OWN_NAMES.get(name, name): value for name, value in settings.items()}
    return renamed | {"stop_sequences": stops_of(settings)} if settings.get("stop") else renamed


def _without_unsigned_thinking(messages: list[Json], dropped: list[str]) -> list[Json]:
    """Another model's thinking, from the turns that a conversation spent elsewhere. Anthropic would refuse it."""
    kept = []
    for message in messages:
        content = message.get("content")
        if type(content) is list and any(map(_is_unsigned, content)):
            dropped.append("messages.thinking")
            if rest := [block for block in content if not _is_unsigned(block)]:
                kept.append(message | {"content": rest})
        else:
            kept.append(message)
    return kept


def _is_unsigned(block: Any) -> bool:
    return type(block) is dict and block.get("type") == "thinking" and block.get("signature") in _NO_SIGNATURE


def _with_system(operators: list[Json], own: str | list[Json] | None) -> list[Json]:
    blocks = [{"type": "text", "text": own}] if own and isinstance(own, str) else own if isinstance(own, list) else []
    # Anthropic finds Claude Code's billing line by its position, so that stays first.
    start = int(bool(blocks) and str(blocks[0].get("text")).startswith(_BILLING_LINE))
    return [*blocks[:start], *operators, *blocks[start:]]
