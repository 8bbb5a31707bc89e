"""An Anthropic Messages request, in the inner form.

An upstream that speaks this API gets the request as it came. So only a malformed request is refused here, and what
the inner form cannot carry is named.
"""

from typing import Any

from gateway.core.call import Call
from gateway.core.errors import invalid
from gateway.core.fields import (
    ARRAY,
    BOOLEAN,
    INTEGER,
    OBJECT,
    STRING,
    expect,
    expect_fields,
    expect_filled,
    expect_items,
)
from gateway.core.jsonio import Json, dumps
from gateway.dialects.chat_request import ChatRequest, file_part, optional_string, required_string, text_part

_FIELDS = {
    "max_tokens": INTEGER,
    "messages": ARRAY,
    "metadata": OBJECT,
    "output_config": OBJECT,
    "output_format": OBJECT,
    "stop_sequences": ARRAY,
    "system": STRING + ARRAY,
    "thinking": OBJECT,
    "tool_choice": OBJECT,
    "tools": ARRAY,
}
_TOOL = {"type": STRING, "name": STRING, "description": STRING, "input_schema": OBJECT, "strict": BOOLEAN}
_CONTENT = STRING + ARRAY
_NEVER_TRANSLATED = ("cache_control", "citations")
_TYPE_ALONE = {"type"}
# What is read of each block that is translated.
_BLOCK_FIELDS = {
    kind: {"type", *names}
    for kind, names in {
        "text": ("text",),
        "image": ("source",),
        "document": ("source", "title", "context"),
        "search_result": ("content", "title", "source"),
        "thinking": ("thinking", "signature"),
        "tool_use": ("id", "name", "input"),
        "tool_result": ("tool_use_id", "content", "is_error"),
        "tool_reference": ("tool_name",),
    }.items()
}
DIRECT_CALLER = {"type": "direct"}
_TOOL_MODES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code starts its system prompt with a line for Anthropic's billing. It varies, which defeats prompt caches.
_BILLING_LINE = "x-anthropic-billing-header:"


def translate(sent: Json, needs_max_tokens: bool) -> Call:
    sent = sent.copy()
    expect_fields(sent, _FIELDS)
    request = ChatRequest(sent, _FIELDS)
    if needs_max_tokens:
        _limit_tokens(request, expect(sent.get("max_tokens"), INTEGER, "max_tokens"))
    if stops := sent.get("stop_sequences"):
        expect_items(stops, STRING, "stop_sequences")
        request.body["stop"] = stops
    if sent.get("thinking"):
        request.drop("thinking")  # the inner form has no switch or budget for it
    _set_output(request, sent)
    _add_tools(request, sent.get("tools") or [], sent.get("tool_choice"))
    _add_system(request, sent.get("system"), "system")
    expect_filled(sent.get("messages"), ARRAY, "messages")
    for position, message in enumerate(sent["messages"]):
        _add_message(request, message, f"messages[{position}]")
    call = request.call("messages")
    call.reports_stop = bool(stops)
    if type(sent.get("thread")) is dict and sent["thread"].get("previous_message_id"):
        call.untranslatable = invalid("thread", "can be continued only at Anthropic: resend the whole conversation")
    last = call.body["messages"][-1]
    # A user's last turn can leave the end, if it holds only results, which move up to their calls.
    ends_with_assistant = last["role"] == "assistant" and sent["messages"][-1]["role"] != "user"
    call.wants_prefill = ends_with_assistant and bool(last["content"]) and "tool_calls" not in last
    return call


def _limit_tokens(request: ChatRequest, limit: int) -> None:
    if limit < 0:
        raise invalid("max_tokens", "must not be negative")
    if limit == 0:
        request.drop("max_tokens")  # it asks only to fill the cache, but other servers refuse 0 or take it for no limit
    request.limit_tokens(max(limit, 1), "max_tokens")


def _set_output(request: ChatRequest, sent: Json) -> None:
    config = sent.get("output_config") or {}
    expect_fields(config, {"effort": STRING, "format": OBJECT}, "output_config.")
    request.drop_others(config, ("effort", "format"), "output_config.")
    if effort := config.get("effort"):
        if effort not in ("low", "medium", "high"):
            effort = "high"
            request.drop("output_config.effort")
        request.body["reasoning_effort"] = effort
    if wanted := config.get("format") or sent.get("output_format"):
        where = "output_config.format" if config.get("format") else "output_format"
        if required_string(wanted, "type", where) != "json_schema":
            request.drop(where)
            return
        schema = {"name": "output", "schema": expect(wanted.get("schema"), OBJECT, f"{where}.schema")}
        request.body["response_format"] = {"type": "json_schema", "json_schema": schema}


def _add_tools(request: ChatRequest, tools: list[Any], choice: Json | None) -> None:
    for position, tool in enumerate(tools):
        # An agent sends dozens with each request, and nearly all have just these three fields.
        if type(tool) is dict and len(tool) == 3:
            name, description, schema = tool.get("name"), tool.get("description"), tool.get("input_schema")
            if type(name) is str and type(description) is str and type(schema) is dict:
                request.add_tool(name, description, schema)
                continue
        _add_tool(request, tool, f"tools[{position}]")
    if choice is None:
        return
    expect_fields(choice, {"disable_parallel_tool_use": BOOLEAN}, "tool_choice.")
    kind = required_string(choice, "type", "tool_choice")
    if kind == "tool":
        request.require_tool(required_string(choice, "name", "tool_choice"))
    elif kind in _TOOL_MODES:
        request.choose_tools(_TOOL_MODES[kind])
    else:
        request.drop("tool_choice")
    request.drop_others(choice, ("type", "name", "disable_parallel_tool_use"), "tool_choice.")
    if choice.get("disable_parallel_tool_use"):
        request.body["parallel_tool_calls"] = False


def _add_tool(request: ChatRequest, tool: Any, where: str) -> None:
    if (kind := optional_string(expect(tool, OBJECT, where), "type", where)) not in ("", "custom"):
        request.drop_tool(kind)
        return
    expect_fields(tool, _TOOL, f"{where}.")
    name = required_string(tool, "name", where)
    schema = expect(tool.get("input_schema"), OBJECT, f"{where}.input_schema")
    request.add_tool(name, tool.get("description") or "", schema, tool.get("strict"))
    request.drop_others(tool, _TOOL, "tools.")


def _blocks(request: ChatRequest, content: Any, param: str) -> list[tuple[str, Json, str]]:
    """Each block of `content`, after its type and before its place in the request."""
    if type(content) is str:
        return [("text", text_part(content), param)]
    blocks = []
    for position, block in enumerate(expect(content, _CONTENT, param)):
        where = f"{param}[{position}]"
        if type(block) is not dict or type(kind := block.get("type")) is not str:
            kind = required_string(expect(block, OBJECT, where), "type", where)
        if not block.keys() <= _BLOCK_FIELDS.get(kind, _TYPE_ALONE):
            _drop_extras(request, kind, block)
        blocks.append((kind, block, where))
    return blocks


def _drop_extras(request: ChatRequest, kind: str, block: Json) -> None:
    for name in _NEVER_TRANSLATED:
        if block.get(name):
            request.drop(name)
    if block.get("caller") == DIRECT_CALLER:  # as every call in the inner form is
        block = block | {"caller": None}
    if kind in _BLOCK_FIELDS:
        request.drop_others(block, _BLOCK_FIELDS[kind].union(_NEVER_TRANSLATED), "messages.")


def _add_message(request: ChatRequest, message: Any, param: str) -> None:
    role = required_string(expect(message, OBJECT, param), "role", param)
    if role not in _ADD_TURN:
        raise invalid(f"{param}.role", "must be 'user', 'assistant' or 'system'")
    _ADD_TURN[role](request, message.get("content"), f"{param}.content")
    if len(message) > 2 or "content" not in message:
        request.drop_others(message, ("role", "content"), "messages.")


def _add_system(request: ChatRequest, content: Any, param: str) -> None:
    parts = []
    for kind, block, where in _blocks(request, [] if content is None else content, param):
        if kind != "text":
            request.drop(kind, "system.")
        elif (text := required_string(block, "text", where)).startswith(_BILLING_LINE) and "\n" not in text:
            request.drop("system.billing_header")
        else:
            parts.append(text_part(text))
    request.add_system(parts)


def _add_user(request: ChatRequest, content: Any, param: str) -> None:
    parts: list[Json] = []
    has_results = False
    for kind, block, where in _blocks(request, content, param):
        if kind == "tool_result":
            has_results = True
            if "is_error" in block:
                expect_fields(block, {"is_error": BOOLEAN}, f"{where}.")
            result = [] if block.get("content") is None else _all_parts(request, block["content"], f"{where}.content")
            prefix = "Error: " if block.get("is_error") else ""
            request.add_tool_result(required_string(block, "tool_use_id", where), result, prefix)
        else:
            parts += _parts(request, kind, block, where)
    if parts or not has_results:
        request.add_user(parts)


def _add_assistant(request: ChatRequest, content: Any, param: str) -> None:
    for kind, block, where in _blocks(request, content, param):
        if kind == "text":
            request.add_assistant_text(required_string(block, "text", where))
        elif kind == "thinking":
            request.add_assistant_text(required_string(block, "thinking", where), "reasoning_content")
        elif kind == "tool_use":
            call_id, name = required_string(block, "id", where), required_string(block, "name", where)
            request.add_tool_call(call_id, name, dumps(expect(block.get("input"), OBJECT, f"{where}.input")).decode())
        elif kind == "compaction":
            request.add_assistant(_parts(request, kind, block, where))
        else:
            request.drop(kind, "messages.")  # redacted thinking, or the trace of a tool that Anthropic ran


_ADD_TURN = {"user": _add_user, "assistant": _add_assistant, "system": _add_system}


def _all_parts(request: ChatRequest, content: Any, param: str) -> list[Json]:
    if type(content) is str:
        return [text_part(content)]
    return [part for block in _blocks(request, content, param) for part in _parts(request, *block)]


def _parts(request: ChatRequest, kind: str, block: Json, where: str) -> list[Json]:
    if kind == "text":
        return [text_part(required_string(block, "text", where))]
    if kind == "image":
        return [_image(block, where)]
    if kind == "document":
        return _headings(block, where, "title", "context") + _document(request, block, where)
    if kind == "search_result":
        found = _all_parts(request, block.get("content"), f"{where}.content")
        return _headings(block, where, "title", "source") + found
    if kind == "tool_reference":
        return [text_part(f"The tool {required_string(block, 'tool_name', where)} is available.")]
    request.drop(kind, "messages.")
    # A compaction's summary may be all that is left of the earlier turns.
    return _headings(block, where, "content") if kind == "compaction" else []


def _image(block: Json, where: str) -> Json:
    source = _source(block, where)
    if source["type"] == "url":
        return {"type": "image_url", "image_url": {"url": required_string(source, "url", f"{where}.source")}}
    if source["type"] == "base64":
        return {"type": "image_url", "image_url": {"url": _data_url(source, where)}}
    return _stored_file(source, where)


def _document(request: ChatRequest, block: Json, where: str) -> list[Json]:
    source = _source(block, where)
    if source["type"] == "text":
        return [text_part(required_string(source, "data", f"{where}.source"))]
    if source["type"] == "content":
        return _all_parts(request, source.get("content"), f"{where}.source.content")
    if source["type"] == "base64":
        return [file_part(filename="document.pdf", file_data=_data_url(source, where))]
    if source["type"] == "url":
        return [file_part(filename="document.pdf", file_data=required_string(source, "url", f"{where}.source"))]
    return [_stored_file(source, where)]


def _stored_file(source: Json, where: str) -> Json:
    """Few upstreams can read it, but an answer given without it would be to another question."""
    if source["type"] == "file":
        return file_part(file_id=required_string(source, "file_id", f"{where}.source"))
    return file_part(source=source)


def _headings(block: Json, where: str, *names: str) -> list[Json]:
    return [text_part(text) for name in names if (text := optional_string(block, name, where))]


def _source(block: Json, where: str) -> Json:
    source: Json = expect(block.get("source"), OBJECT, f"{where}.source")
    required_string(source, "type", f"{where}.source")
    return source


def _data_url(source: Json, where: str) -> str:
    media_type, data = (required_string(source, name, f"{where}.source") for name in ("media_type", "data"))
    return f"data:{media_type};base64,{data}"
