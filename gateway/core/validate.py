"""Checks on the inner form, made at the gateway because some upstreams ignore a wrong type without a word."""

from typing import Any

from gateway.core.call import plain_texts
from gateway.core.errors import invalid
from gateway.core.fields import ARRAY, BOOLEAN, INTEGER, NUMBER, OBJECT, STRING, expect, expect_fields, expect_items
from gateway.core.jsonio import Json
from gateway.core.operation import operation_for

MAX_MODEL_NAME = 256
# Lists whose every string makes work in routing or on each token: the most items, and the most characters in one.
_LIST_LIMITS = {"models": (64, MAX_MODEL_NAME), "stop": (256, 1024)}

COMMON_FIELDS = {
    "frequency_penalty": NUMBER,
    "functions": ARRAY,
    "logit_bias": OBJECT + ARRAY,
    "max_completion_tokens": INTEGER,
    "max_tokens": INTEGER,
    "messages": ARRAY,
    "metadata": OBJECT,
    "modalities": ARRAY,
    "models": ARRAY,
    "n": INTEGER,
    "parallel_tool_calls": BOOLEAN,
    "presence_penalty": NUMBER,
    "response_format": OBJECT,
    "seed": INTEGER,
    "stop": STRING + ARRAY,
    "stream": BOOLEAN,
    "stream_options": OBJECT,
    "temperature": NUMBER,
    "tool_choice": STRING + OBJECT,
    "tools": ARRAY,
    "top_k": INTEGER,
    "top_logprobs": INTEGER,
    "top_p": NUMBER,
    "user": STRING,
}
_ITEMS = {"functions": OBJECT, "modalities": STRING, "models": STRING, "stop": STRING, "tools": OBJECT}
_CHECKED_FURTHER = frozenset((*_ITEMS, "n", "dimensions", "stream_options", "response_format"))
_MESSAGE = {"content": STRING + ARRAY, "name": STRING, "tool_call_id": STRING, "tool_calls": ARRAY}
_FUNCTION = {"name": STRING, "arguments": STRING + OBJECT, "parameters": OBJECT}


def check_request(kind: str, body: Json) -> None:
    model = expect(body.get("model"), STRING, "model")
    if not 0 < len(model) <= MAX_MODEL_NAME:
        raise invalid("model", f"must have 1 to {MAX_MODEL_NAME} characters")
    check_parameters(kind, body)
    operation_for(kind).check_input(body)


def check_settings(values: Json) -> None:
    """Check a model's settings in the file, which does not say what kind of model it is."""
    wanted = values.get("response_format")
    is_for_media = type(wanted) is str and wanted not in ("json_object", "json_schema")
    check_parameters("chat", values | {"response_format": None} if is_for_media else values.copy())


def check_parameters(kind: str, body: Json) -> None:
    """Check whichever fields are present."""
    expect_fields(body, operation_for(kind).fields)
    if not _CHECKED_FURTHER.isdisjoint(body):
        _check_values(body)
    messages = body.get("messages") or []
    for position, message in enumerate(() if plain_texts(messages) else messages):
        is_plain = type(message) is dict and len(message) == 2 and type(message.get("content")) is str
        if not (is_plain and type(message.get("role")) is str):
            _check_message(message, f"messages[{position}]")


def _check_values(body: Json) -> None:
    for name, value in body.items():
        if type(value) is list and name in _ITEMS:
            expect_items(value, _ITEMS[name], name)
            if name in _LIST_LIMITS:
                _check_lengths(value, name)
        elif name == "stop" and type(value) is str:
            _check_lengths([value], name)
        elif name in ("n", "dimensions") and type(value) is int and value < 1:
            raise invalid(name, "must be at least 1")
    if options := body.get("stream_options"):
        expect_fields(options, {"include_usage": BOOLEAN}, "stream_options.")
    if (response_format := body.get("response_format")) and type(response_format) is dict:  # audio's is a word
        expect(response_format.get("type"), STRING, "response_format.type")
        expect_fields(response_format, {"json_schema": OBJECT}, "response_format.")
    for position, tool in enumerate(body.get("tools") or ()):
        _check_function(tool, f"tools[{position}]")


def _check_lengths(texts: list[str], param: str) -> None:
    max_items, max_characters = _LIST_LIMITS[param]
    if len(texts) > max_items:
        raise invalid(param, f"must have at most {max_items} items")
    if any(len(text) > max_characters for text in texts):
        raise invalid(param, f"must have at most {max_characters:,} characters in each item")


def _check_message(message: Any, param: str) -> None:
    expect(message, OBJECT, param)
    expect(message.get("role"), STRING, f"{param}.role")
    expect_fields(message, _MESSAGE, f"{param}.")
    if type(message.get("content")) is list:
        for position, part in enumerate(message["content"]):
            where = f"{param}.content[{position}]"
            if expect(expect(part, OBJECT, where).get("type"), STRING, f"{where}.type") == "text":
                expect(part.get("text"), STRING, f"{where}.text")
    for position, tool_call in enumerate(message.get("tool_calls") or ()):
        where = f"{param}.tool_calls[{position}]"
        _check_function(expect(tool_call, OBJECT, where), where)


def _check_function(holder: Json, param: str) -> None:
    if holder.get("type", "function") == "function":
        function = expect(holder.get("function"), OBJECT, f"{param}.function")
        expect(function.get("name"), STRING, f"{param}.function.name")
        expect_fields(function, _FUNCTION, f"{param}.function.")
