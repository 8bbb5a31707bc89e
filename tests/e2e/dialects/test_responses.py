"""OpenAI Responses: the translation by itself, then the official clients through the real command."""

import asyncio
import json

import agents
import pytest
from pydantic import BaseModel

from gateway.core.errors import ApiError
from gateway.dialects.responses.dialect import Responses
from testbed.harness import HELLO
from testbed.scripted import ANSWER, CUT, ROLE, USAGE, after, chunk, completion, failure, reply, sse, text
from tests.support import schemas
from tests.support.dialect_checks import WEATHER, call, dropped_by, events_of, response_of, streamed

ASK = {"model": "chat", "input": "Hello"}
FUNCTION = {"type": "function", "name": "weather", "parameters": WEATHER}
CUSTOM = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}}
NAMESPACE = {"type": "namespace", "name": "mcp__sky", "description": "The sky.", "tools": [FUNCTION]}
SEARCH = {"type": "web_search"}


class Place(BaseModel):
    city: str


def parse(**fields):
    return Responses("id").parse(ASK | fields, list)


def said(role, kind, words):
    return {"type": "message", "role": role, "content": [{"type": kind, "text": words}]}


@pytest.fixture
async def upstream(scripted):
    return await scripted()


@pytest.fixture
async def gateway(start_gateway, upstream):
    return await start_gateway(upstream.config(models={"chat": "behind"}))


def test_what_codex_sends():
    picture = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "high"}
    inner = parse(
        instructions="Be brief.",
        input=[
            said("developer", "input_text", "Be careful."),
            said("user", "input_text", "Hello"),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "encrypted_content": "x"},
            said("assistant", "output_text", "Looking."),
            {"type": "web_search_call", "id": "ws", "status": "completed"},
            {"type": "function_call", "call_id": "a", "namespace": "mcp__sky", "name": "weather", "arguments": "{"},
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+x"},
            {"type": "function_call_output", "call_id": "a", "output": [picture]},
            {"type": "custom_tool_call_output", "call_id": "b", "output": "Done"},
        ],
        tools=[CUSTOM, NAMESPACE, SEARCH],
        tool_choice="auto",
        parallel_tool_calls=False,
        reasoning={"effort": "low", "summary": "auto"},
        include=["reasoning.encrypted_content"],
        store=False,
        prompt_cache_key="k",
        max_output_tokens=9,
    )
    system, user, turn, first, second, attached = inner.body.pop("messages")
    assert [system, user] == [{"role": "system", "content": "Be brief.\n\nBe careful."}, *HELLO]
    assert (turn["reasoning_content"], turn["content"]) == ("Hm.", "Looking.")
    assert [made["function"] for made in turn["tool_calls"]] == [
        {"name": "mcp__sky__weather", "arguments": '{"INVALID_JSON":"{"}'},
        {"name": "patch", "arguments": '{"input":"+x"}'},
    ]
    assert (first["tool_call_id"], second["tool_call_id"], second["content"]) == ("a", "b", "Done")
    assert attached["content"][1] == {"type": "image_url", "image_url": {"url": picture["image_url"], "detail": "high"}}
    patch, weather = (tool["function"] for tool in inner.body.pop("tools"))
    assert "start: X" in patch["description"]
    assert weather == {"name": "mcp__sky__weather", "description": "The sky.", "parameters": WEATHER}
    rest = {"tool_choice": "auto", "parallel_tool_calls": False, "reasoning_effort": "low", "max_tokens": 9}
    assert inner.body == {"model": "chat"} | rest
    assert set(inner.dropped) == {
        *("include", "prompt_cache_key", "reasoning.summary", "tools.format", "tools.web_search"),
        *("input.encrypted_content", "input.web_search_call"),
    }


def test_tool_choice():
    assert parse(tools=[SEARCH], tool_choice="auto", parallel_tool_calls=True).body.keys() == {"model", "messages"}
    named = parse(tools=[FUNCTION, CUSTOM], tool_choice={"type": "custom", "name": "patch"}).body
    assert named["tool_choice"] == {"type": "function", "function": {"name": "patch"}}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]}
    narrowed = parse(tools=[FUNCTION, CUSTOM], tool_choice=allowed).body
    assert ([tool["function"]["name"] for tool in narrowed["tools"]], narrowed["tool_choice"]) == (
        ["weather"],
        "required",
    )


def test_long_names_in_namespaces_stay_short_and_distinct():
    tools = parse(tools=[NAMESPACE | {"name": start + "n" * 60} for start in "ab"]).body["tools"]
    assert [len(name) for name in {tool["function"]["name"] for tool in tools}] == [64, 64]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": 5}]}, "input[0].id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].image_url"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"metadata": {"a": 1}}, "metadata"),
        ({"text": {"format": {"type": "json_schema", "name": "n"}}}, "text.format.schema"),
        ({"tools": [CUSTOM], "tool_choice": {"type": "function", "name": "weather"}}, "tool_choice"),
        ({"tools": [NAMESPACE, FUNCTION | {"name": "mcp__sky__weather"}]}, "tools[1].name"),
    ],
)
def test_refusals_name_the_field(fields, param):
    with pytest.raises(ApiError) as refusal:
        parse(**fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


async def test_a_tool_loop_with_the_streaming_helper(gateway, upstream):
    calls = (call(0, '{"city":', "mcp__sky__weather"), call(1, '{"input":"+x"}', "patch"), call(0, '"Oslo"}'))
    upstream.script = [streamed({"reasoning_content": "Two."}, {"content": "Looking."}, *calls)]
    client, tools = gateway.openai(), [NAMESPACE, CUSTOM]
    async with client.responses.stream(model="chat", input=HELLO, tools=tools) as stream:
        first = await stream.get_final_response()
    thought, _, weather, patch = first.output
    assert (first.model, thought.content[0].text, first.output_text) == ("chat", "Two.", "Looking.")
    assert (weather.namespace, weather.name, weather.arguments) == ("mcp__sky", "weather", '{"city":"Oslo"}')
    assert (patch.type, patch.input) == ("custom_tool_call", "+x")

    outputs = [{"type": f"{made.type}_output", "call_id": made.call_id, "output": "Done"} for made in (weather, patch)]
    async with client.responses.stream(model="chat", input=[*HELLO, *first.output, *outputs], tools=tools) as stream:
        assert [event.snapshot async for event in stream if event.type == "response.output_text.delta"][-1] == ANSWER
    _, turn, *results = upstream.requests[1].body["messages"]
    assert turn["reasoning_content"] == "Two."
    assert [made["function"]["name"] for made in turn["tool_calls"]] == ["mcp__sky__weather", "patch"]
    assert [result["tool_call_id"] for result in results] == ["call_0", "call_1"]


async def test_the_agents_sdk_runs_tools_streamed_and_not(gateway, upstream):
    @agents.function_tool
    def weather(city: str) -> str:
        return f"Rain in {city}"

    agents.set_tracing_disabled(True)
    model = agents.OpenAIResponsesModel("chat", gateway.openai())
    agent = agents.Agent(name="Forecaster", instructions="Be brief.", tools=[weather], model=model, output_type=Place)
    oslo, rome, final = '{"city":"Oslo"}', '{"city":"Rome"}', {"content": '{"city":"Oslo"}'}
    upstream.script = [reply(completion(call(0, oslo, "weather"))), reply(completion(final))]
    upstream.script += [
        streamed({"reasoning": "Hm."}, call(0, oslo, "weather"), call(1, rome, "weather")),
        streamed(final),
    ]

    assert (await agents.Runner.run(agent, "Where is it wet?")).final_output == Place(city="Oslo")
    run = agents.Runner.run_streamed(agent, "Where is it wet?")
    assert [event async for event in run.stream_events()]
    assert (run.final_output, run.context_wrapper.usage.total_tokens) == (Place(city="Oslo"), 26)
    last = upstream.requests[-1].body
    assert [message["content"] for message in last["messages"][-2:]] == ["Rain in Oslo", "Rain in Rome"]
    assert last["response_format"]["json_schema"]["schema"]["required"] == ["city"]


async def test_every_event_and_reply_fits_the_schema(gateway, upstream):
    usage = USAGE | {
        "prompt_tokens_details": {"cached_tokens": 4},
        "completion_tokens_details": {"reasoning_tokens": 1},
    }
    words = {"reasoning": "Hm.", "content": "Yes", "refusal": "No"}
    calls = [call(0, "{}", "weather"), call(1, '{"input":"x"}', "patch"), call(2, "", "mcp__sky__weather")]
    whole = completion(words | {"tool_calls": [delta["tool_calls"][0] for delta in calls]}, usage=usage)
    upstream.script = [streamed(words, *calls, usage=usage), streamed(words, finish_reason="length"), reply(whole)]
    sent = ASK | {"tools": [FUNCTION, CUSTOM, NAMESPACE, SEARCH], "metadata": {"a": "b"}, "store": True}
    streams = [events_of((await gateway.post("/v1/responses", sent | {"stream": True})).body) for _ in range(2)]
    buffered = await gateway.post("/v1/responses", sent)

    completed, cut_short = map(response_of, streams)
    assert [item | {"id": ""} for item in completed["output"]] == [
        item | {"id": ""} for item in buffered.json["output"]
    ]
    assert completed["usage"]["input_tokens_details"]["cached_tokens"] == 4
    assert completed["usage"]["output_tokens_details"]["reasoning_tokens"] == 1
    assert (cut_short["status"], cut_short["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert dropped_by(buffered) == {"tools.web_search", "tools.format"}
    assert json.loads((await gateway.row(buffered.id))["request_json"]) == sent
    schemas.validate("Response", buffered.json)
    for event in (*streams[0], *streams[1]):
        schemas.validate("ResponseStreamEvent", event)


async def test_a_broken_stream_ends_with_response_failed(start_gateway, upstream):
    settings = {"timeouts": {"keepalive": 0.05}, "routing": {"retries": 0, "cooldown": 0}}
    gateway = await start_gateway(upstream.config(), **settings)
    has_begun = asyncio.Event()
    upstream.script = [sse(ROLE, text("Hel"), chunk(call(0, "{}", "weather")), CUT), after(has_begun, failure(429))]
    cut = events_of((await gateway.post("/v1/responses", ASK | {"stream": True})).body)
    async with gateway.open("/v1/responses", ASK | {"stream": True}) as stream:
        has_begun.set()
        refused = events_of(await stream.read())
    assert [event["item"]["type"] for event in cut if event["type"] == "response.output_item.done"] == ["message"]
    assert [item["status"] for item in cut[-1]["response"]["output"]] == ["completed", "incomplete"]
    for events, code in ((cut, "server_error"), (refused, "rate_limit_exceeded")):
        assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.failed")
        assert events[-1]["response"]["error"]["code"] == code
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in cut + refused:
        schemas.validate("ResponseStreamEvent", event)
