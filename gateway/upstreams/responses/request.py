"""A Responses request: a chat in the inner form translated, or a client's own with the operator's settings applied."""

import re
from collections.abc import Iterator
from typing import Any

from gateway.config.schema import Upstream
from gateway.core import tool_names
from gateway.core.call import Original, text_of
from gateway.core.call_ids import fit
from gateway.core.errors import unsupported
from gateway.core.fields import typed_at, with_field, without
from gateway.core.jsonio import Json
from gateway.core.provider_state import input_items
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.parameters import Parameters
from gateway.upstreams.providers.changes import is_meaningful
from gateway.upstreams.verbatim import with_settings

_SAME_NAMES = (
    "temperature", "top_p", "parallel_tool_calls", "metadata", "user", "safety_identifier", "prompt_cache_key",
    "prompt_cache_retention", "service_tier", "top_logprobs",
)  # fmt: skip
_OWN_NAMES = {
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "verbosity": "text.verbosity",
    "response_format": "text.format",
}
# The reply is cut at a stop sequence here, since the API has none.
_TRANSLATED = {*_SAME_NAMES, *_OWN_NAMES, "model", "messages", "stream", "tools", "tool_choice", "logprobs", "stop"}
_CARRIED_FIELDS = frozenset(("role", "content", "refusal", "tool_calls", "tool_call_id"))
_MIN_OUTPUT_TOKENS = 16
_TOOL_NAME = re.compile("[a-zA-Z0-9_-]{1,64}")
_CALL_ID = re.compile(".{1,64}")


def untranslatable(chat: Json) -> str | None:
    """A field that the API has no counterpart for, and without which the answer would mean something else."""
    return next((name for name, value in chat.items() if name not in _TRANSLATED and is_meaningful(name, value)), None)


def translate(exchange: Exchange) -> Json:
    inner = exchange.body
    if name := untranslatable(inner):
        raise unsupported(name)
    exchange.dropped += tool_names.fit(inner, _TOOL_NAME)
    given = Parameters(exchange)
    body: Json = {"model": inner["model"], "input": items_of(inner["messages"], exchange.dropped)}
    body["stream"] = exchange.call.stream
    if length := given.take_length()[1]:
        body["max_output_tokens"] = length
    if tools := given.take("tools"):
        body["tools"] = list(map(_flat, tools))
        if choice := inner.get("tool_choice"):
            body["tool_choice"] = _tool_choice(choice)
    given.take("tool_choice")
    if given.take("logprobs"):
        body["include"] = ["message.output_text.logprobs"]
    # The file may also give the API's own parameters, such as `reasoning`. A client's could get round the rules.
    settings = {name: given.take(name) for name in list(given.left) if given.is_configured(name)}
    settings |= {name: given.take(name) for name in (*_SAME_NAMES, *_OWN_NAMES) if name in given.left}
    for name, value in sorted(_in_own_terms(settings).items()):
        body = with_field(body, tuple(name.split(".")), value)
    if given.take("store"):
        given.note_changed("store")
    given.drop_rest()
    return _within_bounds(body, exchange.dropped)


def verbatim_body(original: Original, exchange: Exchange, upstream: Upstream) -> Json:
    body = without(with_settings(original, exchange, upstream, _in_own_terms), "previous_response_id")
    if body.get("store") and "store" in exchange.call.dropped:  # the gateway does not keep it either
        exchange.dropped.append("store")
    if not typed_at(body, str, "input"):
        body["input"] = [_with_usable_call_id(item, exchange.dropped) for item in body.get("input") or ()]
    if earlier := [*exchange.model.initial_messages, *original.earlier_messages]:
        body["input"] = [*items_of(earlier, exchange.dropped), *input_items(body)]
    return _within_bounds(body, exchange.dropped)


def _within_bounds(body: Json, dropped: list[str]) -> Json:
    if body.get("max_output_tokens") and body["max_output_tokens"] < _MIN_OUTPUT_TOKENS:
        body["max_output_tokens"] = _MIN_OUTPUT_TOKENS
        dropped.append("max_output_tokens")
    return body | {"store": False}  # what the provider kept, every key could read


def _in_own_terms(settings: Json) -> Json:
    own = {_OWN_NAMES.get(name, name): value for name, value in settings.items()}
    if wanted := own.get("text.format"):
        own["text.format"] = {"type": wanted.get("type"), **(wanted.get("json_schema") or {})}
    return own


def _flat(tool: Json) -> Json:
    """Chat puts a tool's fields under the name of its type."""
    kind = tool.get("type", "function")
    if kind == "function":
        # Without `strict: false`, OpenAI makes every optional field required.
        function = tool["function"]
        flat = {"type": kind, "name": function["name"], "strict": bool(function.get("strict"))}
        return (
            {"parameters": {"type": "object", "properties": {}}} | _only(function, "description", "parameters") | flat
        )
    if kind != "custom":
        raise unsupported("tools other than functions and custom tools")
    flat = {"type": kind} | _only(tool["custom"], "name", "description", "format")
    if "grammar" in flat.get("format", ()):
        flat["format"] = {"type": "grammar"} | _only(flat["format"]["grammar"], "syntax", "definition")
    return flat


def _tool_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, str):
        return choice
    kind = choice.get("type", "function")
    if kind == "allowed_tools":
        return {"type": kind, "mode": choice[kind]["mode"], "tools": list(map(_tool_choice, choice[kind]["tools"]))}
    return {"type": kind, "name": choice[kind]["name"]}


def _only(holder: Json, *names: str) -> Json:
    return {name: holder[name] for name in names if holder.get(name) is not None}


def items_of(messages: list[Json], dropped: list[str]) -> list[Json]:
    items: list[Json] = []
    custom_calls: set[str] = set()
    for message in messages:
        role = message["role"]
        dropped += (f"messages.{name}" for name, value in message.items() if value and name not in _CARRIED_FIELDS)
        if role == "tool":
            call_id = _call_id(message.get("tool_call_id"))
            kind = "custom_tool_call_output" if call_id in custom_calls else "function_call_output"
            items.append({"type": kind, "call_id": call_id, "output": _content(message)})
        elif role == "assistant":
            said = list(_said(message, dropped))
            custom_calls.update(item["call_id"] for item in said if item["type"] == "custom_tool_call")
            items += said
        elif role in ("user", "system", "developer"):
            items.append({"type": "message", "role": role, "content": _content(message)})
        else:
            raise unsupported("messages of that role")
    return items


def _said(message: Json, dropped: list[str]) -> Iterator[Json]:
    if message.get("function_call") or message.get("audio"):
        raise unsupported("an earlier `function_call` or `audio`")
    parts = message["content"] if type(message.get("content")) is list else ()
    dropped += ("messages.content" for part in parts if part["type"] not in ("text", "refusal"))
    refusals = (holder.get("refusal") for holder in (message, *parts))
    if text := text_of(message) or next(filter(None, refusals), None):
        yield {"type": "message", "role": "assistant", "content": text}
    for call in message.get("tool_calls") or ():
        call_id = _call_id(call.get("id"))
        if call.get("type") == "custom":
            yield {"type": "custom_tool_call", "call_id": call_id} | _only(call["custom"], "name", "input")
        else:
            function = {"arguments": "{}"} | _only(call["function"], "name", "arguments")
            yield {"type": "function_call", "call_id": call_id} | function


def _call_id(call_id: Any) -> str:
    return fit(str(call_id), _CALL_ID)


def _with_usable_call_id(item: Json, dropped: list[str]) -> Json:
    """For the turns that a conversation spent at another upstream."""
    if item.get("call_id") is None or (usable := _call_id(item["call_id"])) == item["call_id"]:
        return item
    dropped.append("input.call_id")
    return item | {"call_id": usable}


def _content(message: Json) -> str | list[Json]:
    content = message.get("content") or ""
    return content if isinstance(content, str) else list(map(_part, content))


def _part(part: Json) -> Json:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "input_text", "text": text}
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)} as image}:
            detail = image.get("detail") if isinstance(image, dict) else None
            return {"type": "input_image", "image_url": url, "detail": detail or "auto"}
        case {"type": "file", "file": {"file_data": str(url)}} if url.startswith(("http://", "https://")):
            return {"type": "input_file", "file_url": url}
        case {"type": "file", "file": {"file_data": str()} | {"file_id": str()} as file}:
            return {"type": "input_file"} | _only(file, "file_data", "file_id", "filename")
    raise unsupported("parts other than text, images and files")
