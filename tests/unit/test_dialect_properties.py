"""The dialects without sockets: any order of chunks, and any damage to a request."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.choices import MESSAGE
from gateway.core.errors import ApiError
from gateway.core.operation import operation_for
from gateway.core.stream import ChunkStream
from gateway.core.validate import check_request
from gateway.dialects import dialect_at
from tests.support.dialect_checks import WEATHER, call, events_of, message_of, response_of

SECRET = "a private, remark"
TEXT = {"type": "text", "text": SECRET, "cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
FUNCTION = {"type": "function", "name": "weather", "description": SECRET, "parameters": WEATHER, "strict": True}
CUSTOM = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
REQUESTS = {
    "/v1/messages": {
        "model": "m",
        "max_tokens": 9.0,
        "top_k": 4.0,
        "system": [TEXT],
        "stop_sequences": ["x"],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": WEATHER}},
        "tools": [{"name": "weather", "input_schema": WEATHER}, {"type": "web_search_20250305", "name": "search"}],
        "tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
        "messages": [
            {"role": "user", "content": [TEXT, {"type": "document", "source": {"type": "content", "content": [TEXT]}}]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": SECRET, "signature": "s"}, TEXT]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}]},
            {"role": "system", "content": SECRET},
        ],
    },
    "/v1/responses": {
        "model": "m",
        "max_output_tokens": 9.0,
        "instructions": SECRET,
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "json_schema", "name": "n", "schema": WEATHER}},
        "tools": [FUNCTION, CUSTOM, {"type": "namespace", "name": "n", "description": "", "tools": [FUNCTION]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]},
        "input": [
            {"role": "developer", "content": SECRET},
            {"type": "message", "role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": SECRET}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": SECRET}]},
            {"type": "function_call", "call_id": "a", "namespace": "n", "name": "weather", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": SECRET},
            {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_file", "file_data": "d"}]},
        ],
    },
    "/goinfer/completion": {
        "prompt": SECRET,
        "template": "{prompt}",
        "model": {"name": "m", "ctx": 9.0},
        "n_predict": 9.0,
        "stop": ["x"],
    },
}


def damaged(value):
    """Every copy of `value` with one thing in it replaced or removed."""
    yield from (None, True, -1, 1.5, "", SECRET, [], [SECRET], [None], {}, {SECRET: []})
    if isinstance(value, dict):
        for name, item in value.items():
            yield {key: other for key, other in value.items() if key != name}
            yield from (value | {name: changed} for changed in damaged(item))
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from ([*value[:position], changed, *value[position + 1 :]] for changed in damaged(item))


@pytest.mark.parametrize("route", REQUESTS)
def test_a_damaged_request_is_translated_or_refused_by_its_own_field_name(route):
    whole = REQUESTS[route]
    assert dialect_at(route)("id").parse(whole, list).model == "m"
    for body in filter(lambda body: isinstance(body, dict), damaged(whole)):
        before = json.dumps(body)
        try:
            inner = dialect_at(route)("id").parse(body, list)
        except ApiError as error:
            assert error.status == 400
            assert error.param.replace("[", ".").split(".")[0] in whole
            assert SECRET not in str(error)
        else:
            check_request(inner.kind, inner.body)
            assert SECRET not in str(inner.dropped)
        assert json.dumps(body) == before


@st.composite
def answers(draw):
    """Deltas in any order, with the text, reasoning and arguments that they add up to."""
    fragments = st.sampled_from(["{", "}", '"input"', ":", '"é\u2028"', " ", "1", '{"input":"x"}'])
    deltas, wholes, calls = [], {"content": "", "reasoning": ""}, {}
    for target, text in draw(st.lists(st.tuples(st.sampled_from([*wholes, 0, 1, 5]), fragments), max_size=12)):
        if target in wholes:
            deltas.append({target: text})
            wholes[target] += text
        else:
            deltas.append(call(target, text, None if target in calls else "patch" if target == 1 else "weather"))
            calls[target] = calls.get(target, "") + text
    return deltas, wholes, calls, draw(st.sampled_from(["stop", "length", "tool_calls"]))


def relay(route, deltas, finish):
    """The events for a scripted answer, and the body that the same answer gives unstreamed."""
    streamed, buffered = dialect_at(route)("id"), dialect_at(route)("id")
    body = streamed.parse(REQUESTS[route], list).body
    buffered.parse(REQUESTS[route], list)
    stream = ChunkStream(MESSAGE, {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}, 2**20)
    for delta in copy.deepcopy(deltas):
        stream.add({"choices": [{"delta": delta}]})
    stream.add({"choices": [{"delta": {}, "finish_reason": finish}]})
    stream.settle()
    reply = stream.accumulator.reply()
    reply["usage"] = operation_for("chat").estimate_usage(body, reply)
    sent = [streamed.chunks([chunk]) for chunk in stream.ready + stream.ending(None)]
    return events_of(b"".join(sent) + streamed.stream_end(reply)), buffered.reply(reply)


@given(answers())
@settings(derandomize=True, deadline=None, max_examples=150, database=None)
def test_anthropic_events_lose_nothing_in_any_order(answer):
    deltas, wholes, calls, finish = answer
    events, buffered = relay("/v1/messages", deltas, finish)
    for message in (message_of(events), buffered):
        blocks = message["content"]
        assert "".join(block.get("text", "") for block in blocks) == wholes["content"]
        assert "".join(block.get("thinking", "") for block in blocks) == wholes["reasoning"]
        uses = [block for block in blocks if block["type"] == "tool_use"]
        assert [use["id"] for use in uses] == [f"call_{index}" for index in calls]
        for use, arguments in zip(uses, calls.values(), strict=True):
            assert use["input"] == {"INVALID_JSON": arguments} or use["input"] == json.loads(arguments.strip() or "{}")
        assert message["stop_reason"] == ("max_tokens" if finish == "length" else "tool_use" if calls else "end_turn")


@given(answers())
@settings(derandomize=True, deadline=None, max_examples=150, database=None)
def test_responses_events_lose_nothing_in_any_order(answer):
    deltas, wholes, calls, finish = answer
    events, buffered = relay("/v1/responses", deltas, finish)
    for response in (response_of(events), buffered):
        items = response["output"]
        for kind, field in (("message", "content"), ("reasoning", "reasoning")):
            assert "".join(item["content"][0]["text"] for item in items if item["type"] == kind) == wholes[field]
        made = [item for item in items if "call_id" in item]
        assert [item["call_id"] for item in made] == [f"call_{index}" for index in calls]
        for item, arguments in zip(made, calls.values(), strict=True):
            assert (
                item.get("arguments", item.get("input")) == arguments or item["input"] == json.loads(arguments)["input"]
            )
        assert response["status"] == ("incomplete" if finish == "length" else "completed")
