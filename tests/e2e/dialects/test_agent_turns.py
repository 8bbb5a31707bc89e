"""Turns that agents really send, and answers that upstreams really give, through the Messages and Responses SDKs."""

import asyncio
import json
import re
import tracemalloc

import anthropic
import pytest

from gateway.core.call_ids import ClientCallIds, upstream_call_id
from gateway.core.errors import ApiError
from gateway.dialects.anthropic.dialect import Messages
from gateway.dialects.responses.dialect import Responses
from testbed.harness import HELLO
from testbed.scripted import ANSWER, ENDING, ROLE, USAGE, after, chunk, completion, failure, reply, sse, text
from tests.support import schemas
from tests.support.dialect_checks import call, dropped_by, events_of, response_of, streamed

MESSAGE = {"model": "chat", "max_tokens": 64, "messages": HELLO}
RESPONSE = {"model": "chat", "input": "Hello"}
PICTURE = {"type": "input_image", "image_url": "data:,"}


def called(call_id):
    return {"type": "function_call", "call_id": call_id, "name": "weather", "arguments": "{}"}


def output(call_id, content="Rain"):
    return {"type": "function_call_output", "call_id": call_id, "output": content}


def said(role, content="Note"):
    return {"role": role, "content": content}


def outline(messages):
    return " ".join(message.get("tool_call_id", message["role"]) for message in messages)


def translated(*items, **fields):
    return Responses("id").parse(RESPONSE | {"input": list(items)} | fields, list)


def namespace(members, **fields):
    tools = [{"type": "function", "name": f"tool{number}"} for number in range(members)]
    return {"type": "namespace", "name": "sky", "description": "", "tools": tools} | fields


def anthropic_client(gateway):
    return anthropic.AsyncAnthropic(base_url=gateway.url, api_key="none", max_retries=0)


@pytest.fixture
async def upstream(scripted):
    return await scripted()


@pytest.fixture
async def gateway(start_gateway, upstream):
    return await start_gateway(upstream.config(), timeouts={"keepalive": 0.05}, routing={"retries": 0, "cooldown": 0})


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([called("a"), said("user"), output("a")], "assistant a user"),
        ([called("a"), called("b"), output("a"), said("developer"), output("b")], "assistant a b system"),
        ([called("a"), said("system"), called("b"), output("b"), output("a")], "assistant a system assistant b"),
        ([called("a"), said("developer"), output("a", [PICTURE])], "assistant a user system"),
        ([called("a"), output("a"), called("a"), said("system"), output("a")], "assistant a assistant a system"),
    ],
)
def test_a_result_follows_its_call(items, expected):
    inner = translated(*items)
    assert (outline(inner.body["messages"]), inner.dropped) == (expected, ["input.order"])


async def test_a_message_between_a_call_and_its_result_is_sent_after_both(gateway, upstream):
    await gateway.openai().responses.create(model="chat", input=[*HELLO, called("a"), said("developer"), output("a")])
    use = said("assistant", [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}])
    result = said("user", [{"type": "tool_result", "tool_use_id": "a", "content": "Rain"}])
    async with anthropic_client(gateway) as client:
        await client.messages.create(**MESSAGE | {"messages": [*HELLO, use, said("system"), result]})
    first, second = (seen.body["messages"] for seen in upstream.requests)
    assert first == second
    assert (outline(first), first[-1]) == ("user assistant a system", said("system"))


@pytest.mark.parametrize("call_id", ["call_1", "x" * 2000, "b64_", "b64_a", "b64_YWJj", "b64_____"])
def test_an_acceptable_id_is_untouched(call_id):
    assert ClientCallIds().give(call_id) == upstream_call_id(call_id) == call_id


async def test_clients_get_ids_that_they_accept_and_the_upstream_gets_its_own(gateway, upstream):
    ids = ["functions.weather:0", "functions_weather_0", "é |\n", "same", "same"]
    calls = [call(index, "{}", "weather")["tool_calls"][0] | {"id": each} for index, each in enumerate(ids)]
    whole, stream = reply(completion({"tool_calls": calls})), streamed({"tool_calls": calls})
    upstream.script = [whole, stream, whole]
    async with anthropic_client(gateway) as client:
        message = await client.messages.create(**MESSAGE)
        async with client.messages.stream(**MESSAGE) as events:
            given = [block.id for block in (await events.get_final_message()).content]
        response = await gateway.openai().responses.create(**RESPONSE)
        results = said("user", [{"type": "tool_result", "tool_use_id": each} for each in given])
        await client.messages.create(**MESSAGE | {"messages": [*HELLO, said("assistant", message.content), results]})
    await gateway.openai().responses.create(model="chat", input=[*HELLO, *response.output, *map(output, given)])

    assert given == [block.id for block in message.content] == [item.call_id for item in response.output]
    assert len({each for each in given if re.fullmatch(r"[a-zA-Z0-9_-]+", each)}) == len(ids)
    for seen in upstream.requests[3:]:
        _, turn, *results = seen.body["messages"]
        sent = [made["id"] for made in turn["tool_calls"]]
        assert sent == [result["tool_call_id"] for result in results] == [*ids[:4], "same_4"]


async def test_a_silent_responses_stream_gets_events(gateway, upstream):
    gates = [asyncio.Event() for _ in range(3)]
    upstream.script = [sse(gates[0], ROLE, text("Hi"), gates[1], chunk(call(0, "{}", "weather")), gates[2], *ENDING)]
    # Each gate opens only once the silence before it has given three events.
    awaited = ["response.in_progress", "response.output_text.delta", "response.function_call_arguments.delta"]
    body = b""
    async with asyncio.timeout(30), gateway.open("/v1/responses", RESPONSE | {"stream": True}) as stream:
        for gate, kind in zip(gates, awaited, strict=True):
            for _ in range(3):
                body += await stream.content.readuntil(f"event: {kind}\n".encode())
            gate.set()
        events = events_of(body + await stream.read())
    assert [item["type"] for item in response_of(events)["output"]] == ["message", "function_call"]
    for event in events:
        schemas.validate("ResponseStreamEvent", event)

    upstream.script = [sse(0.2, ROLE, text("Hi"), 0.2, *ENDING)]
    async with gateway.openai().responses.stream(**RESPONSE) as stream:
        assert (await stream.get_final_response()).output_text == "Hi"


async def test_an_overflow_after_the_headers_keeps_its_code(gateway, upstream):
    go_on = asyncio.Event()
    upstream.script = [after(go_on, failure(400, "exceeds the maximum context length"))]
    stream = await gateway.openai().responses.create(**RESPONSE, stream=True)
    go_on.set()
    *_, last = [event async for event in stream]
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")


async def test_a_response_has_every_field_from_its_first_event(gateway, upstream):
    usage = USAGE | {"prompt_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 5}}
    upstream.script = [streamed({"content": "Hi"}, usage=usage)]
    sent = RESPONSE | {"stream": True, "top_p": 0.5, "prompt_cache_key": "k"}
    answer = await gateway.post("/v1/responses", sent)
    created, *_, completed, done = answer.events
    first, last = created["response"], completed["response"]
    expected = {"temperature": 1, "top_p": 0.5, "frequency_penalty": 0, "presence_penalty": 0, "top_logprobs": 0}
    expected |= {"background": False, "service_tier": "default", "max_tool_calls": None}
    expected |= {"safety_identifier": None, "prompt_cache_key": "k"}
    for response in (first, last):
        assert {name: response[name] for name in expected} == expected
    assert (first["completed_at"], first["usage"]["total_tokens"], done) == (None, 0, "[DONE]")
    assert last["completed_at"] >= last["created_at"]
    assert last["usage"]["input_tokens_details"] == {"cached_tokens": 4, "cache_write_tokens": 5}


async def test_what_messages_cannot_carry_is_named(gateway, upstream):
    use = {"type": "tool_use", "id": "a", "name": "tabs", "input": {}, "toolset_name": "browser"}
    content = [{"type": "text", "text": "Open"}, {"type": "browser_state", "tabs": []}]
    messages = [
        *HELLO,
        said("assistant", [{"type": "compaction", "content": "So far."}, use]),
        said("user", [{"type": "tool_result", "tool_use_id": "a", "content": content}]),
    ]
    async with anthropic_client(gateway) as client:
        answer = await client.messages.with_raw_response.create(
            **MESSAGE | {"max_tokens": 0, "messages": messages},
            tools=[{"type": "web_search_20250305", "name": "web_search"}],
            tool_choice={"type": "tool", "name": "web_search"},
        )
    assert dropped_by(answer) == {
        *("max_tokens", "tool_choice", "tools.web_search_20250305"),
        *("messages.browser_state", "messages.compaction", "messages.toolset_name"),
    }
    sent = upstream.requests[0].body
    assert (sent["max_tokens"], "tool_choice" in sent) == (1, False)
    assert [message["content"] for message in sent["messages"][1:]] == ["So far.", "Open"]


def test_what_responses_cannot_carry_is_named():
    audio = {"type": "input_audio", "audio_url": "data:audio/mpeg;base64,AA"}
    unasked = {"type": "function_call_output", "name": "bell", "output": [audio, {"type": "input_smell"}]}
    inner = translated(said("developer", [PICTURE]), unasked, tool_choice={"type": "shell"})
    assert set(inner.dropped) == {"input.call_id", "input.input_smell", "tool_choice"}
    assert inner.body["messages"][0]["content"] == [
        {"type": "text", "text": "Attached to the system message:"},
        {"type": "image_url", "image_url": {"url": "data:,"}},
        {"type": "text", "text": "Output of bell:"},
        {"type": "input_audio", "input_audio": {"data": "AA", "format": "mp3"}},
    ]


def test_a_choice_reaches_into_a_namespace():
    named = translated(*HELLO, tools=[namespace(2)], tool_choice={"type": "function", "name": "tool1"})
    assert named.body["tool_choice"]["function"] == {"name": "sky__tool1"}
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "sky"}]}
    narrowed = translated(*HELLO, tools=[namespace(1), namespace(1, name="sea")], tool_choice=allowed)
    assert [tool["function"]["name"] for tool in narrowed.body["tools"]] == ["sky__tool0"]


async def test_an_upstream_that_takes_no_files_is_passed_over(start_gateway, scripted):
    local, cloud = await scripted(), await scripted()
    upstreams = local.config("local", type="llamacpp", url=local.url), cloud.config("cloud", shared_state=True)
    gateway = await start_gateway(*upstreams)
    link = "https://example.com/a.pdf"
    blocks = [
        {"type": "image", "source": {"type": "file", "file_id": "f"}},
        {"type": "document", "source": {"type": "url", "url": link}},
    ]
    async with anthropic_client(gateway) as client:
        await client.messages.create(**MESSAGE | {"messages": [said("user", blocks)]})
    parts = [{"type": "input_image", "file_id": "f"}, {"type": "input_file", "file_url": link}]
    assert (await gateway.openai().responses.create(model="chat", input=[said("user", parts)])).output_text == ANSWER
    files = [{"file_id": "f"}, {"filename": "document.pdf", "file_data": link}]
    assert [[part["file"] for part in seen.body["messages"][0]["content"]] for seen in cloud.requests] == [files] * 2
    assert not local.requests


def test_results_that_move_up_do_not_make_a_prefill():
    use = said("assistant", [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}])
    result = said("user", [{"type": "tool_result", "tool_use_id": "a"}])
    inner = Messages("id").parse(MESSAGE | {"messages": [use, said("system"), said("assistant"), result]}, list)
    assert (outline(inner.body["messages"]), inner.wants_prefill) == ("assistant a system assistant", False)


@pytest.mark.parametrize("field", ["name", "description"])
def test_a_namespace_is_refused_before_it_is_copied(field):
    tools = [namespace(1500, **{field: "x" * 400_000})]
    tracemalloc.start()
    try:
        with pytest.raises(ApiError) as refusal:
            translated(*HELLO, tools=tools)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (refusal.value.status, refusal.value.code) == (413, "request_too_large")
    assert peak < 3 * len(json.dumps(tools))


def test_the_copies_of_all_namespaces_count_together():
    dialect = Responses("id")
    dialect.max_bytes = 10_000
    tools = [namespace(6, name=name, description="é" * 500) for name in "ab"]
    assert len(dialect.parse(RESPONSE | {"tools": tools[:1]}, list).body["tools"]) == 6
    with pytest.raises(ApiError) as refusal:
        dialect.parse(RESPONSE | {"tools": tools}, list)
    assert refusal.value.param == "tools[1].tools"


async def test_a_messages_client_never_gets_an_id_that_its_conversation_has(gateway, upstream):
    same = call(0, "{}", "weather")
    upstream.script = [reply(completion(same)), streamed(same), reply(completion(same))]
    messages = list(HELLO)
    async with anthropic_client(gateway) as client:
        for is_stream in (False, True, False):
            if is_stream:
                async with client.messages.stream(**MESSAGE | {"messages": messages}) as events:
                    (use,) = (await events.get_final_message()).content
            else:
                (use,) = (await client.messages.create(**MESSAGE | {"messages": messages})).content
            messages += [said("assistant", [use]), said("user", [{"type": "tool_result", "tool_use_id": use.id}])]
    assert len({message["content"][0].id for message in messages[1::2]}) == 3
    assert (await gateway.attempts())[0]["changes"] == "[]"


def missing_fields(model):
    """Those that the SDK's type has, at any depth, and that the JSON lacked."""
    if isinstance(model, list):
        return [name for each in model for name in missing_fields(each)]
    if not isinstance(model, anthropic.BaseModel):
        return []
    return [*type(model).model_fields.keys() - model.model_fields_set, *missing_fields([value for _, value in model])]


async def test_messages_replies_have_every_field_of_anthropics_types(gateway, upstream):
    everything = {"reasoning_content": "Hm", "content": "Look"} | call(0, "{}", "weather")
    usage = USAGE | {"completion_tokens_details": {"reasoning_tokens": 2}}
    upstream.script = [reply(completion(everything, usage=usage)), streamed(everything, usage=usage)]
    async with anthropic_client(gateway) as client:
        message = await client.messages.create(**MESSAGE)
        events = [event async for event in await client.messages.create(**MESSAGE, stream=True)]
    assert (len(message.content), message.usage.output_tokens_details.thinking_tokens) == (3, 2)
    assert missing_fields([message, *events]) == []
