"""An OpenAI Responses request, in the inner form."""

import re
import sys
from typing import Any, NamedTuple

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
    value_at,
    without,
    without_nulls,
)
from gateway.core.jsonio import Json, dumps
from gateway.core.provider_state import CIPHERTEXT_START, ciphertext_of, input_items
from gateway.core.tool_calls import arguments_object
from gateway.dialects.chat_request import ChatRequest, file_part, optional_string, required_string, text_part
from gateway.dialects.responses.compaction import INSTRUCTION, TRIGGER, summary_in
from gateway.dialects.responses.references import (
    ITEMS_WITH_TOOLS,
    MASKED_TEXT,
    Restored,
    is_reference,
    item_not_found,
    previous_not_found,
)
from gateway.dialects.responses.tools import TOOL_SEARCH, Tool, Toolbox, function_name

_FIELDS = {
    "background": BOOLEAN,
    "include": ARRAY,
    "input": STRING + ARRAY,
    "instructions": STRING,
    "max_output_tokens": INTEGER,
    "metadata": OBJECT,
    "parallel_tool_calls": BOOLEAN,
    "previous_response_id": STRING,
    "reasoning": OBJECT,
    "store": BOOLEAN,
    "text": OBJECT,
    "tool_choice": STRING + OBJECT,
    "tools": ARRAY,
    "truncation": STRING,
    "user": STRING,
}
_ENCRYPTED = (
    "was encrypted by a provider, which alone can read it: send its text, or the conversation that it stands for"
)
_STORED_AT_A_PROVIDER = {
    "conversation": "is not supported: use 'previous_response_id', or resend the whole conversation in 'input'",
    "prompt": "is not supported: send the prompt's text in 'instructions' or 'input'",
}
_CALL_FIELDS = ("type", "id", "status", "call_id", "name", "namespace", "arguments", "parsed_arguments", "input")
# A response repeats these, though no upstream is given them.
_ONLY_REPEATED = {"max_tool_calls": INTEGER, "prompt_cache_key": STRING, "safety_identifier": STRING}
# A response must give a number for each. Where the request has none, these are OpenAI's defaults.
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
_KINDS_IN_MESSAGES = (
    "message", "agent_message", "reasoning", "function_call", "function_call_output", "custom_tool_call",
    "custom_tool_call_output",
)  # fmt: skip
_TEXT_KINDS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_INLINE_AUDIO = re.compile(r"data:audio/([\w-]{1,32})[^,]{0,100};base64,")
_AUDIO_FORMATS = {"mpeg": "mp3", "x-wav": "wav"}


class Translation(NamedTuple):
    call: Call
    tools: dict[str, Tool]  # by the upstream's name for each
    settings: Json  # what a response repeats of its request


def translate(sent: Json, max_bytes: int, can_store: bool, restored: Restored | None) -> Translation:
    sent = without_nulls(sent)
    expect_fields(sent, _FIELDS | _ONLY_REPEATED)
    if sent.get("background"):
        raise invalid("background", "is not supported: wait for the reply")
    if any(type(value) is not str for value in sent.get("metadata", {}).values()):
        raise invalid("metadata", "must hold only strings")
    request = ChatRequest(sent, _FIELDS)
    _set_options(request, sent)
    toolbox = Toolbox(request, max_bytes)
    tools = toolbox.add(sent.get("tools", []), "tools")
    request.add_system([text_part(sent.get("instructions", ""))])
    for name, problem in _STORED_AT_A_PROVIDER.items():
        if sent.get(name):
            request.add_user([_unreadable(request, name, problem)])
    if previous_id := sent.get("previous_response_id"):
        if restored is None:
            raise previous_not_found(previous_id)
        for message in restored.messages:
            request.add_earlier(message)
        for item in restored.output:
            _add_item(request, toolbox, item, "previous_response_id")
        lost = (item["type"] for item in restored.earlier or () if not _is_in_messages(item))
        for kind in (*restored.left_out, *lost):
            request.drop(kind, "previous_response_id.")
    if restored and restored.is_masked:
        request.drop(MASKED_TEXT)
    for position, item in enumerate(sent["input"][:-1] if is_compaction(sent) else input_items(sent)):
        where = f"input[{position}]"
        is_referred_to = is_reference(expect(item, OBJECT, where))
        _add_item(request, toolbox, _referred_to(item, where, restored) if is_referred_to else item, where)
    if is_compaction(sent):
        _ask_for_summary(request)
    elif "tool_choice" in sent:
        toolbox.choose(sent["tool_choice"])
    can_store &= request.untranslatable is None  # a later turn would lack that part
    if sent.get("store") and not can_store:
        request.drop("store")
    call = request.call("input")
    return Translation(call, toolbox.by_function_name, _settings(sent, call, tools, can_store))


def _is_in_messages(item: Json) -> bool:
    if item.get("type") == "compaction":
        return summary_in(item) is not None
    return (item.get("type") or "message") in _KINDS_IN_MESSAGES and not ciphertext_of(item)


def is_compaction(sent: Json) -> bool:
    return any(value_at(last, "type") == TRIGGER for last in input_items(sent)[-1:])


def _unreadable(request: ChatRequest, where: str, problem: str) -> Json:
    """Only the provider can read it, so the request has to pass through. The log gets a part in its place."""
    request.untranslatable = request.untranslatable or invalid(where, problem)
    return text_part("[Held by the provider]")


def _ask_for_summary(request: ChatRequest) -> None:
    """The tools stay, so that the prompt starts as the upstream has cached it."""
    request.add_user([text_part(INSTRUCTION)])
    request.choose_tools("none")
    request.body.pop("response_format", None)  # it is for the answers, not for the summary


def translate_settings(sent: Json) -> Translation:
    """For a request that was accepted earlier, whose conversation is not needed now."""
    with_tools = [item for item in input_items(sent) if item.get("type") in ITEMS_WITH_TOOLS]
    no_conversation = {"input": [*with_tools, {"role": "user", "content": ""}], "previous_response_id": None}
    translation = translate(sent | no_conversation, sys.maxsize, can_store=True, restored=None)
    translation.settings["previous_response_id"] = sent.get("previous_response_id") or None
    return translation


def _settings(sent: Json, call: Call, tools: list[Json], can_store: bool) -> Json:
    return {
        **{name: sent.get(name) for name in ("instructions", "max_output_tokens", *_ONLY_REPEATED)},
        **{name: sent.get(name, default) for name, default in _SAMPLING.items()},
        "background": False,
        "metadata": sent.get("metadata", {}),
        "parallel_tool_calls": sent.get("parallel_tool_calls", True),
        "previous_response_id": sent.get("previous_response_id") or None,
        "reasoning": {"effort": call.body.get("reasoning_effort"), "summary": None},
        "service_tier": "default",
        "store": can_store and sent.get("store", True),
        "text": {"format": sent.get("text", {}).get("format") or {"type": "text"}},
        "tool_choice": "auto" if "tool_choice" in call.dropped else sent.get("tool_choice", "auto"),
        "tools": tools,
        "top_logprobs": 0,
        "truncation": "disabled",
    }


def _set_options(request: ChatRequest, sent: Json) -> None:
    request.body.update({name: sent[name] for name in ("parallel_tool_calls", "user") if name in sent})
    if "max_output_tokens" in sent:
        request.limit_tokens(sent["max_output_tokens"], "max_output_tokens")
    for name in ("include", "truncation"):
        if sent.get(name) and sent[name] != "disabled":
            request.drop(name)
    reasoning, text = sent.get("reasoning", {}), sent.get("text", {})
    request.drop_others(reasoning, ("effort",), "reasoning.")
    request.drop_others(text, ("format",), "text.")
    if effort := optional_string(reasoning, "effort", "reasoning"):
        request.body["reasoning_effort"] = effort
    if text.get("format") is None:
        return
    wanted = expect(text["format"], OBJECT, "text.format")
    if wanted.get("type") == "json_schema":
        required_string(wanted, "name", "text.format")
        expect(wanted.get("schema"), OBJECT, "text.format.schema")
        expect_fields(wanted, {"description": STRING, "strict": BOOLEAN}, "text.format.")
        schema = without(wanted, "type")
        request.body["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif wanted.get("type") == "json_object":
        request.body["response_format"] = {"type": "json_object"}
    elif wanted.get("type") != "text":
        raise invalid("text.format.type", "must be 'text', 'json_object' or 'json_schema'")


def _referred_to(reference: Json, where: str, restored: Restored | None) -> Json:
    item_id = required_string(reference, "id", where)
    if restored is None:
        raise item_not_found(item_id)
    return restored.items[item_id]


def _add_item(request: ChatRequest, toolbox: Toolbox, item: Json, where: str) -> None:
    kind = optional_string(item, "type", where)
    if kind == TRIGGER:
        raise invalid(where, f"is a {TRIGGER}, which must be the last item")
    if kind in ("", "message"):
        _add_message(request, item, where)
    elif kind == "agent_message":
        _add_agent_message(request, item, where)
    elif kind == "compaction":
        summary = summary_in(item)
        request.add_user([text_part(summary) if summary else _unreadable(request, where, _ENCRYPTED)])
    elif kind == "tool_search_call" and item.get("execution") == "client" and item.get("call_id"):
        arguments = dumps(expect(item.get("arguments"), OBJECT, f"{where}.arguments")).decode()
        request.add_tool_call(required_string(item, "call_id", where), TOOL_SEARCH, arguments)
    elif kind in ("function_call", "custom_tool_call"):
        call_id = required_string(item, "call_id", where)
        request.add_tool_call(call_id, function_name(item, where), _arguments(item, where))
        request.drop_others(item, _CALL_FIELDS, "input.")
    elif kind in ("function_call_output", "custom_tool_call_output"):
        _add_output(request, item, where)
    elif kind == "reasoning":
        field = "content" if item.get("content") else "summary"
        for part in parts_of(request, item.get(field) or [], f"{where}.{field}"):
            if part["type"] != "text":
                raise invalid(f"{where}.{field}", "must hold only text")
            request.add_assistant_text(part["text"], "reasoning_content")
        if item.get("encrypted_content"):
            request.drop("input.encrypted_content")
    elif kind in ITEMS_WITH_TOOLS:
        found = toolbox.add_found(item.get("tools"), f"{where}.tools")
        if (call_id := optional_string(item, "call_id", where)) and request.has_call(call_id):
            request.add_tool_result(call_id, [text_part(found)])
    else:
        request.drop(kind, "input.")  # the trace of a tool that a provider ran


def _add_message(request: ChatRequest, item: Json, where: str) -> None:
    role, content, param = item.get("role"), item.get("content"), f"{where}.content"
    if role == "user":
        request.add_user(parts_of(request, content, param))
    elif role in ("system", "developer"):
        request.add_system(parts_of(request, content, param))
    elif role == "assistant":
        request.add_assistant(parts_of(request, content, param))
    else:
        raise invalid(f"{where}.role", "must be 'user', 'assistant', 'system' or 'developer'")
    request.drop_others(item, ("type", "id", "status", "role", "content"), "input.")


def _add_agent_message(request: ChatRequest, item: Json, where: str) -> None:
    author, recipient = required_string(item, "author", where), required_string(item, "recipient", where)
    parts = parts_of(request, item.get("content"), f"{where}.content")
    request.add_user([text_part(f"Message from agent {author} to {recipient}:"), *parts])


def _add_output(request: ChatRequest, item: Json, where: str) -> None:
    parts = parts_of(request, item.get("output"), f"{where}.output")
    if call_id := optional_string(item, "call_id", where):
        request.add_tool_result(call_id, parts)
    else:
        # Servers refuse a tool message that answers no call.
        tool = optional_string(item, "name", where) or "a tool"
        request.add_user([text_part(f"Output of {tool}:"), *parts])
        request.drop("input.call_id")


def _arguments(item: Json, where: str) -> str:
    if item["type"] == "custom_tool_call":
        return dumps({"input": required_string(item, "input", where)}).decode()
    # Servers refuse a history with arguments that are not JSON, so one bad call would end the conversation.
    arguments = required_string(item, "arguments", where)
    parsed = arguments_object(arguments)
    return arguments if parsed and "INVALID_JSON" not in parsed else dumps(parsed).decode()


def parts_of(request: ChatRequest, content: Any, param: str) -> list[Json]:
    if type(expect(content, STRING + ARRAY, param)) is str:
        return [text_part(content)]
    parts = (_part(request, part, f"{param}[{position}]") for position, part in enumerate(content))
    return [part for part in parts if part]


def _part(request: ChatRequest, part: Any, where: str) -> Json | None:
    kind = required_string(expect(part, OBJECT, where), "type", where)
    for name in ("annotations", "logprobs", "prompt_cache_breakpoint"):
        if part.get(name):
            request.drop(name, "input.")
    if kind in _TEXT_KINDS:
        return text_part(required_string(part, "text", where))
    if kind == "refusal":
        return text_part(required_string(part, "refusal", where))
    if kind == "encrypted_content":
        text = required_string(part, kind, where)
        return _unreadable(request, where, _ENCRYPTED) if text.startswith(CIPHERTEXT_START) else text_part(text)
    if kind == "input_image":
        return _image(request, part, where)
    if kind == "input_file":
        return _file(request, part, where)
    if kind == "input_audio":
        return _audio(part, where)
    request.drop(kind, "input.")
    return None


def _image(request: ChatRequest, part: Json, where: str) -> Json:
    if not (url := optional_string(part, "image_url", where)):
        return _stored_file(part, where, "image_url")
    image = {"url": url}
    if part.get("detail") in ("low", "high"):
        image["detail"] = part["detail"]
    elif part.get("detail") == "original":
        image["detail"] = "high"
        request.drop("input.detail")
    return {"type": "image_url", "image_url": image}


def _file(request: ChatRequest, part: Json, where: str) -> Json:
    if part.get("detail") not in (None, "auto"):
        request.drop("input.detail")
    if data := optional_string(part, "file_data", where) or optional_string(part, "file_url", where):
        return file_part(filename=optional_string(part, "filename", where) or "document.pdf", file_data=data)
    return _stored_file(part, where, "file_data")


def _audio(part: Json, where: str) -> Json:
    if part.get("input_audio") is not None:
        return {"type": "input_audio", "input_audio": expect(part["input_audio"], OBJECT, f"{where}.input_audio")}
    if not (url := optional_string(part, "audio_url", where)):
        return _stored_file(part, where, "audio_url")
    if not (inline := _INLINE_AUDIO.match(url)):
        return file_part(filename="audio", file_data=url)
    audio = {"data": url[inline.end() :], "format": _AUDIO_FORMATS.get(inline[1], inline[1])}
    return {"type": "input_audio", "input_audio": audio}


def _stored_file(part: Json, where: str, inline_field: str) -> Json:
    if file_id := optional_string(part, "file_id", where):
        return file_part(file_id=file_id)
    raise invalid(f"{where}.{inline_field}", "is required, unless 'file_id' is given")
