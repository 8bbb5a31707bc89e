"""Chats are fitted to what each Claude model takes, and a model that thinks in silence is waited for."""

import json

import pytest
import pytest_asyncio

from testbed.harness import HELLO
from testbed.scripted import FOREVER, ScriptedUpstream, sse
from testbed.simulators.anthropic import KEY, NEW, OLD, THOUGHT, AnthropicSimulator, Refusal
from testbed.simulators.anthropic_limits import MODELS
from testbed.simulators.common import ANSWER
from tests.support.faults import trail
from tests.support.simulated import Rig, dropped, reset

pytestmark = pytest.mark.asyncio(loop_scope="module")

BOUNDED = {
    "type": "object",
    "properties": {
        "minimum": {"type": "integer", "minimum": 1, "description": "How many"},
        "tags": {"type": "array", "minItems": 2, "items": {"type": "string", "pattern": r"\bx", "format": "slug"}},
        "code": {"type": "string", "pattern": "^[a-z]+$", "format": "uuid"},
        "either": {"oneOf": [{"type": ["object", "null"]}, {"allOf": [{"$ref": "#/$defs/size"}]}]},
    },
    "additionalProperties": True,
    "$defs": {"size": {"type": "number", "multipleOf": 2}},
}
KEYWORDS = ("minimum", "minItems", "pattern", "format", "oneOf", "allOf", "additionalProperties", "multipleOf")
RECURSIVE = {"type": "object", "properties": {"child": {"$ref": "#"}}}
A_MAP = {"type": "object", "additionalProperties": {"type": "string"}}
WIDE = {"type": "object", "properties": {f"p{number}": {"type": "string"} for number in range(25)}}


def function(name="weather", **fields):
    return {"type": "function", "function": {"name": name} | fields}


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(tmp_path_factory):
    async with Rig() as rig:
        claude, odd, spare = AnthropicSimulator(), ScriptedUpstream(), ScriptedUpstream()
        url, odd.url, spare.url = [await rig.serve(each.app()) for each in (claude, odd, spare)]
        models = {name: name for name in MODELS} | {"warm": {"name": OLD, "defaults": {"temperature": 0.5}}}
        account = {"type": "anthropic", "api_key": KEY}
        hasty = {"timeouts": {"first_token": 0.6, "idle": 0.6}}
        upstreams = [
            {"name": "claude", "url": url, "models": models} | account,
            {"name": "hasty", "url": url, "models": {"hasty": "claude-opus-5"}} | account | hasty,
            {"name": "odd", "url": odd.url, "allow": "odd"} | account | hasty,
            spare.config("spare"),
        ]
        yield await rig.gateway(tmp_path_factory.mktemp("fitting"), upstreams, routing={"cooldown": 0}), claude, odd


@pytest.fixture
def gateway(running):
    return running[0]


@pytest.fixture
def claude(running):
    return reset(running[1])


async def test_a_schemas_bounds_become_words(gateway, claude):
    answer = await gateway.chat(model=NEW, response_format=json_schema(BOUNDED))
    assert await trail(gateway, answer) == [("claude", "ok")]
    assert dropped(answer) == {f"response_format.{keyword}" for keyword in KEYWORDS}
    sent = claude.requests[0].body["output_config"]["format"]["schema"]["properties"]
    assert sent["minimum"] == {"type": "integer", "description": 'How many\n\n{"minimum":1}'}
    assert sent["code"] == BOUNDED["properties"]["code"]


async def test_only_a_strict_tool_is_fitted(gateway, claude):
    answer = await gateway.chat(model=NEW, tools=[function(parameters=BOUNDED, strict=True)])
    assert (dropped(answer), len(claude.requests)) == ({f"tools.{keyword}" for keyword in KEYWORDS}, 1)
    answer = await gateway.chat(model=NEW, tools=[function(parameters=BOUNDED)])
    assert (dropped(answer), claude.requests[-1].body["tools"][0]["input_schema"]) == (set(), BOUNDED)


@pytest.mark.parametrize("schema", [RECURSIVE, A_MAP, WIDE])
async def test_a_schema_that_cannot_be_fitted(gateway, claude, schema):
    answer = await gateway.chat(model=NEW, response_format=json_schema(schema))
    assert await trail(gateway, answer) == [("claude", "unsupported"), ("spare", "ok")]
    answer = await gateway.chat(model=NEW, tools=[function(parameters=schema, strict=True)])
    assert (dropped(answer), claude.requests[-1].body["tools"][0]["input_schema"]) == ({"tools.strict"}, schema)


@pytest.mark.parametrize("user", ["ada@example.com", "u" * 513])
async def test_a_user_that_would_be_refused_is_hashed(gateway, claude, user):
    answers = [await gateway.chat(model=OLD, user=user) for _ in range(2)]
    first, second = (seen.body["metadata"]["user_id"] for seen in claude.requests)
    assert (dropped(answers[0]), len(first), first) == ({"user"}, 64, second)
    assert (await gateway.row(answers[0].id))["end_user"].partition("~")[0] == user[:256]


async def test_so_is_one_that_is_refused_for_a_new_reason(gateway, claude):
    claude.refusals.append(Refusal("user_id appears to contain a phone number"))
    assert dropped(await gateway.chat(model=OLD, user="555 0100")) == {"user"}


@pytest.mark.parametrize("model", [name for name in MODELS if name.startswith("claude")])
async def test_every_effort_is_served_at_once_by_every_model(gateway, claude, model):
    takes = MODELS[model]
    for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max"):
        answer = await gateway.chat(model=model, reasoning_effort=effort)
        assert await trail(gateway, answer) == [("claude", "ok")], effort
        is_off = effort == "none" and takes.thinking != ("adaptive",)
        assert answer.json["choices"][0]["message"].get("reasoning_content") == (None if is_off else THOUGHT)
        lacks = effort == "minimal" or (effort, model) == ("xhigh", "claude-sonnet-4-6")
        assert dropped(answer) == ({"reasoning_effort"} if lacks or (effort == "none" and not is_off) else set())


@pytest.mark.parametrize(("model", "asked", "sent"), [("writer", "xhigh", "high"), ("planner", "none", "low")])
async def test_efforts_are_learnt_where_the_name_says_nothing(gateway, claude, model, asked, sent):
    answers = [await gateway.chat(model=model, reasoning_effort=asked) for _ in range(2)]
    assert [len(await trail(gateway, answer)) for answer in answers] == [2, 1]
    assert (dropped(answers[1]), claude.requests[-1].body["output_config"]) == ({"reasoning_effort"}, {"effort": sent})


def own_format(schema):
    return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}


def strict_tool(schema):
    return {"tools": [{"name": "weather", "input_schema": schema, "strict": True}]}


@pytest.mark.parametrize(
    ("model", "fields", "names"),
    [
        (NEW, own_format(BOUNDED), {f"output_config.format.{keyword}" for keyword in KEYWORDS}),
        (NEW, strict_tool(BOUNDED), {f"tools.{keyword}" for keyword in KEYWORDS}),
        (NEW, strict_tool(RECURSIVE), {"tools.strict"}),
        (NEW, {"metadata": {"user_id": "ada@example.com"}}, {"metadata.user_id"}),
        (NEW, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"thinking"}),
        (OLD, {"output_config": {"effort": "high"}}, {"output_config.effort"}),
        ("claude-sonnet-4-6", {"output_config": {"effort": "xhigh"}}, {"output_config.effort"}),
        ("claude-sonnet-5-5", {"thinking": {"type": "disabled"}}, {"thinking"}),
        ("planner", {"thinking": {"type": "disabled"}}, {"thinking"}),
        (NEW, {"output_config": {"effort": "xhigh"}, "metadata": {"user_id": "ada"}}, set()),
    ],
)
async def test_a_messages_request_is_fitted_once_it_is_refused(gateway, claude, model, fields, names):
    answer = await gateway.post("/v1/messages", {"model": model, "max_tokens": 2000, "messages": HELLO} | fields)
    assert (answer.headers["x-gateway-upstream"], answer.status, dropped(answer)) == ("claude", 200, names)
    assert claude.requests[0].body.items() >= fields.items()


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({}, 4000),
        ({"output_config": {"effort": "low"}}, 2048),
        ({"max_tokens": 2000}, None),
        (strict_tool({"type": "object", "additionalProperties": False}) | {"tool_choice": {"type": "any"}}, None),
    ],
)
async def test_adaptive_thinking_becomes_a_budget_for_an_older_model(gateway, claude, fields, budget):
    asked = {"model": OLD, "max_tokens": 8000, "messages": HELLO, "thinking": {"type": "adaptive"}} | fields
    answer = await gateway.post("/v1/messages", asked)
    assert (answer.headers["x-gateway-upstream"], answer.status) == ("claude", 200)
    assert dropped(answer) - {"output_config.effort"} == {"thinking"}
    assert claude.requests[-1].body.get("thinking") == (budget and {"type": "enabled", "budget_tokens": budget})


async def test_an_older_model_under_a_deployments_name_learns_to_get_a_budget(gateway, claude):
    answers = [await gateway.chat(model="drafter", reasoning_effort="low") for _ in range(2)]
    assert [(answer.status, dropped(answer)) for answer in answers] == [(200, set())] * 2
    assert [seen.body["thinking"]["type"] for seen in claude.requests] == ["adaptive", "enabled", "enabled"]


@pytest.mark.parametrize(("field", "able"), [({"speed": "fast"}, "claude-opus-5"), ({"inference_geo": "us"}, NEW)])
async def test_speed_and_region_are_never_given_up(gateway, claude, field, able):
    asked = {"max_tokens": 99, "messages": HELLO} | field
    assert [(await gateway.post("/v1/messages", asked | {"model": name})).status for name in (OLD, able)] == [400, 200]
    assert all(seen.body.items() >= field.items() for seen in claude.requests)


async def test_a_request_that_is_too_large_for_it_passes_it_over(gateway, claude):
    claude.max_bytes = 10
    assert await trail(gateway, await gateway.chat(model=OLD)) == [("claude", "unsupported"), ("spare", "ok")]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tools_name_is_fitted_and_restored(gateway, claude, stream):
    name = "mcp.tickets/search"
    answer = await gateway.chat(model=OLD, tools=[function(name)], tool_choice=function(name), stream=stream)
    assert (await trail(gateway, answer), dropped(answer)) == ([("claude", "ok")], {"tools.name"})
    logged = json.loads((await gateway.row(answer.id))["response_json"])
    assert logged["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == name
    assert f'"name":"{name}"'.encode() in answer.body


async def test_what_a_model_cannot_do_passes_it_over(gateway, claude):
    def image(kind):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": f"data:{kind};base64,AAAA"}}]}]

    for fields in ({"tools": [function()], "tool_choice": "required"}, {"messages": image("image/bmp")}):
        answer = await gateway.chat(model="claude-opus-5-5", **fields)
        assert await trail(gateway, answer) == [("claude", "unsupported"), ("spare", "ok")]
    assert await trail(gateway, await gateway.chat(model=OLD, messages=image("image/jpg"))) == [("claude", "ok")]
    assert dropped(await gateway.chat(model=OLD, reasoning_effort="low", top_k=5)) == {"top_k"}


async def test_thinking_that_is_bound_to_other_tools_is_left_out(gateway, claude):
    first = await gateway.chat(model="claude-opus-5-5")
    history = [*HELLO, first.json["choices"][0]["message"], *HELLO]
    assert dropped(await gateway.chat(model="claude-opus-5-5", messages=history)) == set()
    answer = await gateway.chat(model="claude-opus-5-5", messages=history, tools=[function()])
    assert (answer.status, dropped(answer)) == (200, {"messages.thinking_blocks"})


async def test_the_files_temperature_yields_to_a_version_that_refuses_it(gateway, claude):
    asked, version = {"model": "warm", "max_tokens": 99, "messages": HELLO}, {"anthropic-version": "2026-10-21"}
    assert dropped(await gateway.post("/v1/messages", asked, None, version)) == {"temperature"}
    assert (await gateway.post("/v1/messages", asked | {"temperature": 0}, None, version)).status == 400
    await gateway.chat(model="warm")
    assert claude.requests[-1].body["temperature"] == 0.5


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages"])
async def test_pings_while_it_thinks_outlast_first_token(gateway, claude, route):
    claude.pings = 12
    answer = await gateway.post(route, {"model": "hasty", "max_tokens": 99, "messages": HELLO, "stream": True})
    row = await gateway.row(answer.id)
    assert (await trail(gateway, answer), row["response_text"]) == ([("hasty", "ok")], ANSWER)
    if route == "/v1/messages":  # its client gets the pings as they come, or it would give up
        assert row["duration_ms"] - row["first_token_ms"] > 500


@pytest.mark.parametrize("then", ["pings without a block", "silence in a block"])
async def test_an_upstream_that_is_not_at_work_is_still_cut(running, gateway, then):
    start = {"type": "message_start", "message": {"id": "m", "usage": {}}}
    block = {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}}
    steps = [{"type": "ping"}, 0.1] * 30 if then == "pings without a block" else [block, {"type": "ping"}, FOREVER]
    running[2].script.append(sse(start, *steps))
    answer = await gateway.chat(model="odd", stream=True)
    assert await trail(gateway, answer) == [("odd", "timeout"), ("spare", "ok")]


async def test_an_answer_that_the_server_gave_up_on_is_not_whole(gateway, claude):
    claude.stop_reason = "server_timeout"
    assert (await trail(gateway, await gateway.chat(model=OLD)))[-2:] == [("claude", "server_error"), ("spare", "ok")]
