"""Anthropic Messages: the translation by itself, then the official client through the real command."""

import asyncio
import json

import anthropic
import pytest

from gateway.core.errors import ApiError
from gateway.dialects.anthropic.dialect import Messages
from testbed.harness import HELLO
from testbed.scripted import ANSWER, CUT, ENDING, ROLE, USAGE, after, chunk, completion, failure, reply, sse, text
from tests.support.dialect_checks import WEATHER, call, dropped_by, events_of, message_of, streamed

ASK = {"model": "chat", "max_tokens": 64, "messages": HELLO}
TOOLS = [{"name": "weather", "description": "Looks outside.", "input_schema": WEATHER}]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CACHED = {"cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
KEY = "a-key-for-the-anthropic-tests"


def parse(**fields):
    return Messages("id").parse(ASK | fields, list)


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


def client_of(gateway, key=KEY):
    return anthropic.AsyncAnthropic(base_url=gateway.url, api_key=key, max_retries=0)


@pytest.fixture
async def upstream(scripted):
    return await scripted()


@pytest.fixture
async def gateway(start_gateway, upstream):
    settings = {"keys": [{"name": "team", "key": KEY}], "routing": {"retries": 0, "cooldown": 0}}
    return await start_gateway(upstream.config(models={"chat": "behind"}), **settings)


def test_what_claude_code_sends():
    billing = {"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=1;"}
    said = [{"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "Hi"}]
    inner = parse(
        system=[billing, {"type": "text", "text": "Be brief."} | CACHED, {"type": "text", "text": "Be kind."}],
        messages=[
            *user({"type": "text", "text": "Hello"} | CACHED),
            {"role": "assistant", "content": said},
            {"role": "system", "content": "A file changed."},
        ],
        tools=[*TOOLS, SEARCH],
        thinking={"type": "adaptive"},
        output_config={"effort": "max", "format": {"type": "json_schema", "schema": WEATHER}},
        context_management={"edits": []},
        metadata={"user_id": "u"},
        top_k=5,
    )
    function = {"name": "weather", "description": "Looks outside.", "parameters": WEATHER}
    assert inner.body == {
        "model": "chat",
        "max_tokens": 64,
        "top_k": 5,
        "reasoning_effort": "high",
        "response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": WEATHER}},
        "tools": [{"type": "function", "function": function}],
        "messages": [
            {"role": "system", "content": "Be brief.\nBe kind."},
            *HELLO,
            {"role": "assistant", "content": "Hi"},
            {"role": "system", "content": "A file changed."},
        ],
    }
    assert set(inner.dropped) == {
        *("cache_control", "context_management", "thinking", "output_config.effort"),
        *("system.billing_header", "messages.redacted_thinking", "tools.web_search_20250305"),
    }


def test_images_and_documents():
    note = {"type": "document", "title": "Note", "source": {"type": "text", "media_type": "text/plain", "data": "Hi"}}
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "BB"}}
    link = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
    assert parse(messages=user(IMAGE, link, note, pdf)).body["messages"][0]["content"] == [
        IMAGE_PART,
        {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}},
        {"type": "text", "text": "Note"},
        {"type": "text", "text": "Hi"},
        {"type": "file", "file": {"filename": "document.pdf", "file_data": "data:application/pdf;base64,BB"}},
    ]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "auto"}, "auto"),
        ({"type": "any"}, "required"),
        ({"type": "none"}, "none"),
        ({"type": "tool", "name": "weather"}, {"type": "function", "function": {"name": "weather"}}),
    ],
)
def test_tool_choice(choice, expected):
    body = parse(tools=TOOLS, tool_choice=choice | {"disable_parallel_tool_use": True}).body
    assert (body["tool_choice"], body["parallel_tool_calls"]) == (expected, False)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"stop_sequences": [1]}, "stop_sequences[0]"),
        ({"system": "Hi", "messages": []}, "messages"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": user({"text": "Hi"})}, "messages[0].content[0].type"),
        ({"messages": user({"type": "document", "source": {"type": "url"}})}, "messages[0].content[0].source.url"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
    ],
)
def test_refusals_name_the_field(fields, param):
    with pytest.raises(ApiError) as refusal:
        parse(**fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


async def test_a_tool_loop_with_the_streaming_helper(gateway, upstream):
    interleaved = (call(0, '{"city":', "weather"), call(1, '{"ci', "weather"), call(0, '"Oslo"}'), call(1, "ty"))
    usage = USAGE | {"prompt_tokens_details": {"cached_tokens": 4}}
    upstream.script = [streamed({"reasoning": "Two."}, {"content": "Looking."}, *interleaved, usage=usage)]
    async with client_of(gateway) as client:
        async with client.messages.stream(**ASK, tools=TOOLS, system="Be brief.") as stream:
            first = await stream.get_final_message()
        assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
        assert [block.input for block in first.content[2:]] == [{"city": "Oslo"}, {"INVALID_JSON": '{"city'}]
        assert (first.model, first.stop_reason) == ("chat", "tool_use")
        assert (first.usage.input_tokens, first.usage.cache_read_input_tokens, first.usage.output_tokens) == (6, 4, 3)

        results = user(
            {"type": "tool_result", "tool_use_id": "call_0", "content": [{"type": "text", "text": "Rain"}, IMAGE]},
            {"type": "tool_result", "tool_use_id": "call_1", "content": "No city", "is_error": True},
            {"type": "text", "text": "Go on."},
        )
        history = [*HELLO, {"role": "assistant", "content": first.content}, *results]
        async with client.messages.stream(**ASK | {"messages": history}, tools=TOOLS, system="Be brief.") as stream:
            assert await stream.get_final_text() == ANSWER
    _, _, turn, rain, error, attached = upstream.requests[1].body["messages"]
    assert (turn["reasoning_content"], turn["content"]) == ("Two.", "Looking.")
    assert turn["tool_calls"][0]["function"] == {"name": "weather", "arguments": '{"city":"Oslo"}'}
    assert rain == {"role": "tool", "tool_call_id": "call_0", "content": "Rain"}
    assert error == {"role": "tool", "tool_call_id": "call_1", "content": "Error: No city"}
    assert attached["content"][1:] == [IMAGE_PART, {"type": "text", "text": "Go on."}]


async def test_whole_replies_and_their_stop_reasons(gateway, upstream):
    matched = completion()
    matched["choices"][0]["stop_reason"] = "END"
    used = completion({"content": None} | call(0, "", "weather"))
    endings = [completion(), matched, used, completion(finish_reason="length"), completion({"refusal": "No."})]
    upstream.script = list(map(reply, endings))
    async with client_of(gateway) as client:
        messages = [await client.beta.messages.create(**ASK, stop_sequences=["END"], betas=["x"]) for _ in endings]
    reasons = [message.stop_reason for message in messages]
    assert reasons == ["end_turn", "stop_sequence", "tool_use", "max_tokens", "refusal"]
    assert [message.stop_sequence for message in messages[:2]] == [None, "END"]
    assert (messages[0].content[0].text, messages[2].content[0].input) == (ANSWER, {})
    assert upstream.requests[0].body["stop"] == ["END"]
    assert not {"anthropic-beta", "x-api-key"} & {name.lower() for name in upstream.requests[0].headers}


async def test_text_is_streamed_as_it_comes_and_recorded(gateway, upstream):
    go_on = asyncio.Event()
    upstream.script = [sse(ROLE, text("Hello"), go_on, text(" there!"), *ENDING)]
    sent = ASK | {"stream": True, "system": "Be brief.", "metadata": {"user_id": "u-1"}} | CACHED
    async with gateway.open("/v1/messages?beta=true", sent, KEY) as response:
        start = await response.content.readuntil(b'"Hello"')
        go_on.set()
        message = message_of(events_of(start + await response.read()))
    assert message["content"] == [{"type": "text", "text": ANSWER, "citations": None}]
    assert dropped_by(response) == {"cache_control"}
    row = await gateway.row()
    assert json.loads(row["request_json"]) == sent
    assert (row["endpoint"], row["end_user"], row["response_text"]) == ("/v1/messages", "u-1", ANSWER)


async def test_a_broken_stream_ends_with_an_error_event(gateway, upstream):
    upstream.default = sse(ROLE, text("Hel"), chunk(call(0, "{}", "weather")), CUT)
    kinds = [event["type"] for event in (await gateway.post("/v1/messages", ASK | {"stream": True}, KEY)).events]
    assert kinds[-1] == "error"
    assert kinds.count("content_block_stop") == 1  # the text's: no client may run the tool
    assert not {"message_delta", "message_stop"} & set(kinds)
    row = await gateway.row()
    assert (row["outcome"], row["response_text"]) == ("truncated", "Hel")
    async with client_of(gateway) as client, client.messages.stream(**ASK) as stream:
        with pytest.raises(anthropic.APIStatusError, match="api_error"):
            await stream.get_final_message()


async def test_failover_behind_keepalives(start_gateway, scripted):
    first, second = await scripted(default=after(0.2, failure(500))), await scripted()
    settings = {"timeouts": {"keepalive": 0.05}, "routing": {"retries": 0}}
    gateway = await start_gateway(first.config("first"), second.config("second"), **settings)
    async with client_of(gateway) as client, client.messages.stream(**ASK) as stream:
        assert await stream.get_final_text() == ANSWER
    assert [attempt["outcome"] for attempt in await gateway.attempts()] == ["failed", "ok"]


async def test_errors_have_anthropics_shape(gateway, upstream):
    upstream.script = [failure(400, "exceeds the maximum context length"), failure(500)]
    for body, key, status, kind, start in [
        (ASK, "wrong", 401, "authentication_error", ""),
        (ASK | {"model": "other"}, KEY, 404, "not_found_error", ""),
        (b"{", KEY, 400, "invalid_request_error", ""),
        (ASK | {"max_tokens": "9"}, KEY, 400, "invalid_request_error", "'max_tokens' must be an integer"),
        (ASK, KEY, 400, "invalid_request_error", "prompt is too long"),
        (ASK, KEY, 502, "api_error", ""),
    ]:
        refusal = await gateway.post("/v1/messages", body, key)
        assert (refusal.status, refusal.json["type"], refusal.json["error"]["type"]) == (status, "error", kind)
        assert refusal.json["error"]["message"].startswith(start)


async def test_count_tokens_is_an_estimate_that_asks_no_upstream(gateway, upstream):
    async with client_of(gateway) as client:
        bare = await client.messages.count_tokens(model="chat", messages=[{"role": "user", "content": "x" * 400}])
        with_tools = await client.messages.count_tokens(model="chat", messages=HELLO, tools=TOOLS, system="x" * 400)
        with pytest.raises(anthropic.NotFoundError):
            await client.messages.count_tokens(model="other", messages=HELLO)
    assert bare.input_tokens == 104
    assert with_tools.input_tokens > 140
    assert not upstream.requests
    await gateway.row()
    assert [row["outcome"] for row in gateway.sql("SELECT * FROM requests ORDER BY id")] == ["ok", "ok", "rejected"]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    async with client_of(gateway) as client:
        counted = await client.messages.count_tokens(model="chat", messages=[{"role": "user", "content": [image]}])
    assert counted.input_tokens == 1604
