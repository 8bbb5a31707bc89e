"""Upstreams that speak OpenAI's format: everything passes, and replies are completed to the schema."""

import json

import pytest

from testbed.harness import HELLO
from testbed.scripted import ANSWER, DONE, ENDING, ROLE, TOKENS, USAGE, chunk, completion, reply, sse, text
from tests.support.schemas import validate

CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Paris"}'}}
EVERYTHING = {
    "messages": [
        {"role": "developer", "content": "Be brief.\u2028", "vendor": {"a": [1]}},
        {
            "role": "user",
            "content": [
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
                {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
            ],
        },
        {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "hm"},
        {"role": "tool", "tool_call_id": "call_1", "content": ""},
    ],
    "tools": [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}],
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}},
    "logprobs": True,
    "temperature": 0,
    "seed": 0,
    "stop": None,
    "never_heard_of": {"large": 2**70, "small": 1e-9},
}


@pytest.mark.parametrize("kind", ["openai", "llamacpp"])
async def test_every_field_reaches_the_upstream(start_gateway, scripted, kind):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config(type=kind, models={"chat": "behind"}))
    answer = await gateway.chat(**EVERYTHING)
    assert upstream.requests[0].path == "/v1/chat/completions"
    assert upstream.requests[0].body == EVERYTHING | {"model": "behind"}
    assert "x-gateway-dropped-params" not in answer.headers
    assert (answer.json["model"], answer.headers["x-gateway-upstream"]) == ("chat", "up")
    assert json.loads((await gateway.row())["request_json"]) == EVERYTHING | {"model": "chat"}


async def test_the_model_that_was_checked_is_the_model_that_is_sent(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config(allow="chat"))
    body = b'{"model": "denied", "model": "chat", "Model": "denied", "messages": %b}' % json.dumps(HELLO).encode()
    assert (await gateway.post("/v1/chat/completions", body)).status == 200
    assert list(upstream.requests[0].body.items())[-1] == ("model", "chat")


async def test_model_settings_and_drop_params(start_gateway, scripted):
    upstream = await scripted()
    system = {"role": "system", "content": "Be brief."}
    model = {
        "defaults": {"temperature": 0.2, "top_p": 0.5},
        "overrides": {"max_tokens": 9, "top_k": 5},
        "initial_messages": [system],
    }
    gateway = await start_gateway(
        upstream.config(models={"chat": model}, drop_params=["seed", "a\x07\u00e9b", "absent"])
    )
    answer = await gateway.chat(temperature=0, max_completion_tokens=99, top_k=5, seed=0, **{"a\x07\u00e9b": 1})
    sent = {"model": "chat", "messages": [system, *HELLO], "temperature": 0, "top_p": 0.5, "max_tokens": 9, "top_k": 5}
    assert upstream.requests[0].body == sent
    assert answer.headers["x-gateway-dropped-params"] == "max_completion_tokens, seed, a%07%C3%A9b"
    await gateway.row()
    assert gateway.sql("SELECT role, text FROM messages") == [{"role": "user", "text": "Hello"}]


async def test_a_sparse_reply_is_completed(start_gateway, scripted):
    message = {"tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Paris"}}}], "function_call": None}
    sparse = {"choices": [{"message": message, "mine": 1}], "system_fingerprint": None, "vendor": {"a": None}}
    gateway = await start_gateway((await scripted(reply(sparse))).config())
    answer = (await gateway.chat()).json
    [choice] = answer["choices"]
    assert (answer["vendor"], choice["mine"], choice["finish_reason"]) == ({"a": None}, 1, "tool_calls")
    assert choice["message"]["tool_calls"][0]["function"] == CALL["function"]
    assert answer["usage"]["estimated"] is True
    row = await gateway.row()
    assert (row["usage_estimated"], row["prompt_tokens"]) == (1, answer["usage"]["prompt_tokens"])
    validate("CreateChatCompletionResponse", answer)


async def test_usage_is_recorded_always_and_streamed_only_on_request(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    silent = await gateway.chat(stream=True)
    assert not any("usage" in event for event in silent.events[:-1])
    asked = await gateway.chat(stream=True, stream_options={"include_usage": True})
    assert (asked.events[-2]["choices"], asked.events[-2]["usage"], asked.events[-1]) == ([], USAGE, "[DONE]")
    for answer in (silent, asked):
        row = await gateway.row(answer.id)
        assert (row["prompt_tokens"], row["completion_tokens"], row["usage_estimated"]) == (10, 3, 0)


async def test_an_untidy_stream_is_made_well_formed(start_gateway, scripted):
    untidy = sse(
        {"id": "", "choices": [], "prompt_filter_results": [1]},
        b": a comment\r\n\r\n",
        {"id": "one", "choices": [{"index": 3, "delta": {"content": "Hello", "tool_calls": None}}]},
        {"id": "two", "choices": [{"delta": {"role": "assistant", "content": "!"}, "finish_reason": "eos"}]},
        {"id": "three", "choices": [{"delta": {}, "finish_reason": "stop"}], "usage": USAGE, "provider": "last"},
    )
    gateway = await start_gateway((await scripted(untidy)).config())
    answer = await gateway.chat(stream=True)
    *chunks, end = answer.events
    assert (answer.text, end, {each["id"] for each in chunks}) == ("Hello!", "[DONE]", {"one"})
    assert [(choice["index"], choice["delta"].get("role"), choice["finish_reason"]) for choice in answer.choices] == [
        (0, "assistant", None),
        (0, None, None),
        (0, None, "stop"),
    ]
    assert (chunks[0]["prompt_filter_results"], chunks[-1]["provider"]) == ([1], "last")
    for each in chunks:
        validate("CreateChatCompletionStreamResponse", each)


async def test_the_client_gets_the_form_that_it_asked_for(start_gateway, scripted):
    message = {"content": ANSWER, "reasoning_content": "hm", "tool_calls": [CALL]}
    streamed_call = chunk({"reasoning_content": "hm", "tool_calls": [CALL | {"index": 0}]})
    upstream = await scripted(
        reply(completion(message, "tool_calls"), headers={"Content-Type": "text/event-stream"}),
        sse(ROLE, *map(text, TOKENS), streamed_call, chunk(finish_reason="tool_calls"), *ENDING[1:]),
    )
    gateway = await start_gateway(upstream.config())
    client = gateway.openai()
    async with client.chat.completions.stream(model="chat", messages=HELLO) as stream:
        from_json = await stream.get_final_completion()
    from_stream = await client.chat.completions.create(model="chat", messages=HELLO)
    for answer in (from_json, from_stream):
        [choice] = answer.choices
        assert (choice.message.content, choice.message.reasoning_content) == (ANSWER, "hm")
        assert (choice.finish_reason, choice.message.tool_calls[0].id) == ("tool_calls", "call_1")
    assert from_stream.usage.total_tokens == 13
    validate("CreateChatCompletionResponse", from_stream.to_dict())


async def test_a_streamed_reply_is_recorded_whole(start_gateway, scripted):
    def fragment(index, **fields):
        return chunk({"tool_calls": [{"index": index} | fields]})

    behaviour = sse(
        ROLE,
        *(chunk({"reasoning_content": word}) for word in ("Two", " cities", ".")),
        fragment(0, id="a", type="function", function={"name": "weather", "arguments": '{"city":'}),
        fragment(1, id="b", type="function", function={"name": "time", "arguments": "{}"}),
        fragment(0, function={"arguments": '"Paris"}'}),
        chunk(finish_reason="tool_calls"),
        DONE,
    )
    gateway = await start_gateway((await scripted(behaviour)).config())
    await gateway.chat(stream=True)
    row = await gateway.row()
    recorded = json.loads(row["response_json"])
    message = recorded["choices"][0]["message"]
    assert (message["reasoning_content"], row["finish_reason"], row["usage_estimated"]) == (
        "Two cities.",
        "tool_calls",
        1,
    )
    assert [(call["id"], call["function"]["arguments"]) for call in message["tool_calls"]] == [
        ("a", '{"city":"Paris"}'),
        ("b", "{}"),
    ]
    validate("CreateChatCompletionResponse", recorded)


async def test_only_the_gateways_own_headers_reach_the_client(start_gateway, scripted):
    theirs = {"Set-Cookie": "a=b", "Access-Control-Allow-Origin": "*", "x-request-id": "theirs"}
    upstream = await scripted(reply(completion(), headers=theirs))
    gateway = await start_gateway(upstream.config(url=f"{upstream.url}/deployment/?api-version=1"))
    answer = await gateway.chat(headers={"x-request-id": "mine"})
    assert "Set-Cookie" not in answer.headers
    assert "Access-Control-Allow-Origin" not in answer.headers
    assert (await gateway.row(answer.id))["client_request_id"] == "mine"
    await gateway.chat()
    assert "Cookie" not in upstream.requests[1].headers
    assert upstream.requests[1].path == "/deployment/chat/completions?api-version=1"


def _part(arguments, name=None, **fields):
    return fields | {"function": {"arguments": arguments} | ({"name": name} if name else {})}


TWO_CALLS = {
    "all at index 0": [_part('{"n":', "f", index=0, id="a"), _part("1}", index=0), _part("{}", "f", index=0, id="b")],
    "from index 1": [_part('{"n":', "f", index=1, id="a"), _part("{}", "f", index=5, id="b"), _part("1}", index=1)],
    "blank fields": [
        _part('{"n":', "f", index=0, id="a", type=""),
        _part("1}", index=0, id="", type=""),
        _part("{}", "f", index=1, id="b"),
    ],
    "no index": [_part('{"n":', "f", id="a"), _part("1}"), _part("{", "f", id="b"), _part("}", id="b")],
    "all repeated": [
        *(_part(piece, "f", index=0, id="a", type="function") for piece in ('{"n":', "1}")),
        _part("{}", "f", index=1, id="b"),
    ],
}


async def test_tool_calls_stay_apart_however_the_upstream_numbers_them(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config())
    for habit, parts in TWO_CALLS.items():
        upstream.default = sse(ROLE, *(chunk({"tool_calls": [part]}) for part in parts), *ENDING)
        async with gateway.openai().chat.completions.stream(model="chat", messages=HELLO) as stream:
            calls = (await stream.get_final_completion()).choices[0].message.tool_calls
        told = [(call.id, call.function.name, call.function.arguments) for call in calls]
        assert told == [("a", "f", '{"n":1}'), ("b", "f", "{}")], habit
        blocks = (await gateway.post("/v1/messages", {"model": "chat", "max_tokens": 9, "messages": HELLO})).json
        assert [(block["id"], block["input"]) for block in blocks["content"]] == [("a", {"n": 1}), ("b", {})], habit


async def test_a_cut_answer_does_not_look_whole_under_another_finish_reason(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config(), routing={"retries": 0})
    meanings = {"MAX_TOKENS": "length", "model_context_window_exceeded": "length", "SAFETY": "content_filter"}
    for reason, meaning in (meanings | {"ERROR": None, "cancelled": None, "timeout": None, "COMPLETE": "stop"}).items():
        upstream.default = sse(ROLE, text("Hel"), chunk(finish_reason=reason), DONE)
        answer = await gateway.chat(stream=True)
        assert (answer.choices[-1]["finish_reason"], answer.events[-1] == "[DONE]") == (meaning, bool(meaning)), reason


async def test_events_are_framed_as_openai_frames_them(start_gateway, scripted):
    tight = (b"data:%b\n\n" % json.dumps(each).encode() for each in (ROLE, *map(text, TOKENS)))
    gateway = await start_gateway((await scripted(sse(*tight, *ENDING))).config())
    assert (await gateway.chat(model="behind", stream=True)).text == ANSWER


async def test_llama_server_gets_a_json_object_format_as_it_was_sent(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config(type="llamacpp"))
    await gateway.chat(response_format={"type": "json_object"})
    body = upstream.requests[0].body
    assert (body["response_format"], body["json_schema"]) == ({"type": "json_object"}, {"type": "object"})


async def test_a_short_api_key_is_hidden_without_garbling_the_upstreams_reason(start_gateway, scripted):
    upstream = await scripted(reply({"error": {"message": "max_tokens is too large for key x"}}, 400))
    gateway = await start_gateway(upstream.config(api_key="x"))
    assert (await gateway.chat()).json["error"]["message"].endswith("max_tokens is too large for key [redacted]")


async def test_a_dropped_fields_name_cannot_break_its_header(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    answer = await gateway.post("/v1/messages", {"model": "chat", "max_tokens": 9, "messages": HELLO, "a\r\nb": 1})
    assert answer.headers["x-gateway-dropped-params"] == "unknown"
