"""The `anthropic` upstream, through the real command and against a simulator that Anthropic's SDK also runs on."""

import json

import anthropic
import pytest
import pytest_asyncio

from gateway.core.call_ids import pack
from testbed.harness import HELLO
from testbed.scripted import ENDING, ROLE, ScriptedUpstream, completion, reply, sse, text
from testbed.simulators.anthropic import ALIASES, BETA, KEY, NEW, OLD, THOUGHT, AnthropicSimulator, Refusal, signature
from testbed.simulators.anthropic_limits import MODELS
from testbed.simulators.common import ANSWER
from tests.support.dialect_checks import WEATHER, events_of, response_of
from tests.support.faults import keys, said, secret, trail
from tests.support.schemas import validate
from tests.support.simulated import Rig, dropped, finish_reason, reset

pytestmark = pytest.mark.asyncio(loop_scope="module")

either_way = pytest.mark.parametrize("stream", [False, True])
PRICE = {"input": 3, "output": 15, "cached_input": 0.3, "cache_write": 3.75}
TOOL = {"name": "weather", "input_schema": WEATHER}
FUNCTION = {"type": "function", "function": {"name": "weather", "parameters": WEATHER}}
SHARED = {"name": OLD, "capabilities": {"prefill": True}}
THINKING = {"type": "enabled", "budget_tokens": 1024}
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(tmp_path_factory):
    async with Rig() as rig:
        claude, local = AnthropicSimulator(), ScriptedUpstream()
        url, local.url = await rig.serve(claude.app()), await rig.serve(local.app())
        managed = {
            "name": OLD,
            "defaults": {"stop": "END"},
            "overrides": {"max_tokens": 500},
            "initial_messages": [{"role": "system", "content": "House rules."}],
        }
        models = {"old": OLD, "new": NEW, "managed": managed, "backed": OLD, "shared": OLD}
        upstreams = [
            {"name": "claude", "type": "anthropic", "url": f"{url}/v1", "api_key": KEY, "models": models}
            | {"allow": "claude-*", "prices": {"claude-*": PRICE}},
            local.config("local", models={"local": {}, "backed": {}, "shared": SHARED}),
        ]
        entries = keys("team") + keys("legal", private_only=True) + keys("spent", budget={"month": 0})
        settings = {"keys": entries, "routing": {"retries": 0, "cooldown": 0}}
        yield await rig.gateway(tmp_path_factory.mktemp("anthropic"), upstreams, **settings), claude, local, url


@pytest.fixture
def gateway(running):
    return running[0]


@pytest.fixture
def claude(running):
    return reset(running[1])


@pytest.fixture
def local(running):
    running[2].requests.clear()
    return running[2]


@pytest_asyncio.fixture(loop_scope="module")
async def client(gateway, claude):
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key=secret("team"), max_retries=0) as client:
        yield client


@pytest.fixture
def chat(gateway, claude):
    return lambda **fields: gateway.chat(secret("team"), **{"model": "old"} | fields)


@pytest.fixture
def messages(gateway, claude):
    def post(headers=None, key="team", **fields):
        body = {"model": "old", "max_tokens": 2000, "messages": HELLO} | fields
        return gateway.post("/v1/messages", body, secret(key), headers)

    return post


async def create(client, stream, **fields):
    fields = {"model": "old", "max_tokens": 2000, "messages": HELLO} | fields
    if not stream:
        return await client.messages.create(**fields)
    async with client.messages.stream(**fields) as events:
        return await events.get_final_message()


def result_for(message):
    (call,) = (block for block in message.content if block.type == "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    blocks = [block.model_dump(exclude_none=True) for block in message.content]
    return [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]


@either_way
async def test_the_sdk_runs_against_the_simulator_itself(running, claude, stream):
    async with anthropic.AsyncAnthropic(base_url=running[3], api_key=KEY, max_retries=0) as direct:
        first = await create(direct, stream, model=OLD, tools=[TOOL], thinking=THINKING)
        history = [*HELLO, *result_for(first)]
        second = await create(direct, stream, model=OLD, tools=[TOOL], thinking=THINKING, messages=history)
        assert (first.content[1].input, second.content[-1].text) == ({"city": "Paris"}, ANSWER)
        assert [model.id async for model in direct.models.list()] == list(MODELS)
        with pytest.raises(anthropic.BadRequestError, match="prefill"):
            await create(direct, stream, model=NEW, messages=[*HELLO, {"role": "assistant", "content": "The"}])


@either_way
async def test_a_messages_request_and_its_reply_pass_as_they_came(gateway, claude, messages, stream):
    claude.extra_blocks = [{"type": "from_the_future", "payload": [1]}, {"type": "redacted_thinking", "data": "AAAA"}]
    claude.cache = {"cache_read_input_tokens": 1000, "cache_creation_input_tokens": 200}
    sent = {
        "stream": stream,
        "thinking": THINKING,
        "context_management": {"edits": []},
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: v1"},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral", "ttl": "1h"}},
        ],
        "messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "future", "id": "f"}}]}],
    }
    headers = {"anthropic-beta": f"other,{BETA}", "anthropic-version": "2026-10-21", "Cookie": "mine=1"}
    answer = await messages(headers, **sent)

    (seen,) = claude.requests
    assert seen.body == sent | {"model": OLD, "max_tokens": 2000}
    assert [seen.headers.get(name) for name in headers] == [f"other,{BETA}", "2026-10-21", None]
    assert (answer.status, dropped(answer), secret("team") in str(seen.headers)) == (200, set(), False)
    if stream:
        events = events_of(answer.body)
        assert [event["type"] for event in (*events[:2], *events[-2:])] == [
            "message_start",
            "ping",
            "message_delta",
            "message_stop",
        ]
        message = events[0]["message"]
        blocks = [event["content_block"] for event in events if event["type"] == "content_block_start"]
    else:
        message, blocks = answer.json, answer.json["content"]
    assert (message["id"], message["model"], blocks[:2]) == ("msg_01Simulated", "old", claude.extra_blocks)
    assert signature(THOUGHT).encode() in answer.body

    row, fresh = await gateway.row(answer.id), message["usage"]["input_tokens"]
    assert (row["response_text"], row["prompt_tokens"], row["cached_tokens"]) == (ANSWER, fresh + 1200, 1000)
    assert row["cost"] == pytest.approx((fresh * 3 + 1000 * 0.3 + 200 * 3.75 + row["completion_tokens"] * 15) / 1e6)


async def test_the_operators_settings_apply_to_a_request_that_passes(claude, messages):
    system = [{"type": "text", "text": "x-anthropic-billing-header: v1"}, {"type": "text", "text": "Mine."}]
    answer = await messages(model="managed", system=system)
    body = claude.requests[0].body
    assert (body["max_tokens"], body["stop_sequences"], dropped(answer)) == (500, ["END"], {"max_tokens"})
    assert [block["text"][:5] for block in body["system"]] == ["x-ant", "House", "Mine."]


@either_way
async def test_errors_pass_unchanged_unless_they_are_about_the_gateways_account(gateway, claude, messages, stream):
    refusals = [Refusal("thinking.budget_tokens: wrong"), Refusal("Overloaded", 529, "overloaded_error")]
    for refusal in refusals:
        claude.refusals.append(refusal)
        answer = await messages(stream=stream)
        assert (answer.status, answer.json) == (refusal.status, refusal.body)
        assert (await gateway.row(answer.id))["status"] == refusal.status
    claude.refusals.append(Refusal("Your credit balance is too low to access the Anthropic API."))
    answer = await messages(stream=stream)
    assert (answer.status, b"credit" in answer.body) == (502, False)


@pytest.mark.parametrize(
    ("refusal", "code"),
    [
        (Refusal("prompt is too long: 9 tokens > 8 maximum"), "context_length"),
        (Refusal("You have reached your specified API usage limits."), "unauthorized"),
        (
            Refusal("Cap", 429, "rate_limit_error", details={"error_code": "enforced_spend_limit_reached"}),
            "unauthorized",
        ),
        (Refusal("Overloaded", 529, "overloaded_error"), "unavailable"),
    ],
)
async def test_what_is_not_the_clients_fault_moves_on(gateway, claude, messages, refusal, code):
    claude.refusals.append(refusal)
    assert await trail(gateway, await messages(model="backed")) == [("claude", code), ("local", "ok")]


async def test_an_error_event_fails_over_before_content_and_passes_after_it(gateway, claude, messages):
    claude.breaks = [(3, OVERLOADED), (5, OVERLOADED)]
    early = await messages(model="backed", stream=True)
    assert await trail(gateway, early) == [("claude", "unavailable"), ("local", "ok")]
    assert b"msg_01Simulated" not in early.body

    late = await messages(model="new", stream=True)
    row = await gateway.row(late.id)
    assert events_of(late.body)[-1] == OVERLOADED
    assert (row["outcome"], row["response_text"], row["cost"] > 0) == ("truncated", "The capital", True)


async def test_a_stream_that_is_cut_before_its_stop_reason_does_not_look_whole(gateway, claude, messages):
    claude.breaks = [(-2, None), (-1, None)]
    cut, whole = await messages(model="new", stream=True), await messages(model="new", stream=True)
    assert [events_of(each.body)[-1]["type"] for each in (cut, whole)] == ["error", "message_stop"]


@either_way
async def test_a_conversation_moves_from_a_local_model_to_anthropic_and_back(client, claude, local, stream):
    call = {"id": "functions.weather:0", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    local.script.append(reply(completion({"reasoning_content": "Hm.", "tool_calls": [call]}, "tool_calls")))
    options = {"tools": [TOOL], "thinking": THINKING}
    history = [*HELLO, *result_for(await create(client, stream, model="local", **options))]
    assert history[1]["content"][0]["signature"] == "unsigned"

    answer = await create(client, stream, messages=history, **options)
    assert answer.content[-1].text == ANSWER
    history += [{"role": "assistant", "content": ANSWER}, *said("And tomorrow?")]
    history += result_for(await create(client, stream, messages=history, **options))
    assert history[-2]["content"][0]["signature"] == signature(THOUGHT)

    await create(client, stream, model="local", messages=history, **options)
    *_, asked, result = local.requests[-1].body["messages"]
    assert (asked["reasoning_content"], asked["tool_calls"][0]["id"]) == (THOUGHT, result["tool_call_id"])


@either_way
async def test_a_chat_is_translated(gateway, claude, chat, stream):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    asked = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": [image], "name": "me"}]
    answer = await chat(stream=stream, messages=asked, temperature=1.5, top_p=0.5, seed=1, stop=" is", user="u")

    assert (answer.text, finish_reason(answer)) == ("The capital of France", "stop")
    assert dropped(answer) == {"messages.name", "temperature", "top_p", "seed"}
    assert json.loads((await gateway.attempts(answer.id))[-1]["changes"])[-1] in dropped(answer)
    body = claude.requests[-1].body
    assert (body["system"][0]["text"], body["temperature"], body["metadata"]) == ("Be brief.", 1, {"user_id": "u"})
    assert body["messages"][0]["content"][0]["source"] == {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    for part in answer.events[:-1] if stream else [answer.json]:
        validate("CreateChatCompletionStreamResponse" if stream else "CreateChatCompletionResponse", part)


@either_way
@pytest.mark.parametrize("sends_back", ["everything", "standard fields"])
async def test_a_chats_tool_loop_with_thinking(gateway, claude, stream, sends_back):
    completions = gateway.openai(secret("team")).chat.completions
    options = {"model": "old", "tools": [FUNCTION], "reasoning_effort": "low", "max_tokens": 4000}
    if stream:
        async with completions.stream(messages=HELLO, **options) as events:
            first = await events.get_final_completion()
    else:
        first = await completions.create(messages=HELLO, **options)
    message = first.choices[0].message
    (call,) = message.tool_calls
    assert (message.reasoning_content, json.loads(call.function.arguments)) == (THOUGHT, {"city": "Paris"})

    turn = message.model_dump(include={"role", "tool_calls"} if sends_back == "standard fields" else None)
    history = [*HELLO, turn, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}, *said("Thanks")]
    second = await completions.with_raw_response.create(messages=history, **options)
    assert second.parse().choices[0].message.content == ANSWER
    assert ("thinking" in claude.requests[-1].body) == (sends_back == "everything")
    assert second.headers.get("x-gateway-dropped-params") == (None if sends_back == "everything" else "thinking")


async def test_call_ids_that_a_local_model_used_twice_are_told_apart(claude, chat):
    call = {"id": "call:0", "type": "function", "function": {"name": "weather", "arguments": "not JSON"}}
    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "call:0", "content": ""}]
    answer = await chat(messages=[*HELLO, *turn, *turn], tools=[FUNCTION])
    assert (answer.text, dropped(answer)) == (ANSWER, {"messages.tool_use_id"})


async def test_a_limit_above_the_models_own_is_lowered(claude, chat):
    answer = await chat(max_completion_tokens=100_000)
    assert (dropped(answer), claude.requests[-1].body["max_tokens"]) == ({"max_tokens"}, 8192)


async def test_a_stream_that_passed_through_can_be_finished_by_a_translated_one(gateway, claude, local, client):
    claude.breaks = [(6, None)]
    local.script.append(sse(ROLE, text(" France is Paris."), *ENDING))
    async with client.messages.stream(model="shared", max_tokens=100, messages=HELLO) as events:
        message = await events.get_final_message()
    assert ([block.text for block in message.content], message.stop_reason) == ([ANSWER], "end_turn")
    assert local.requests[0].body["messages"][-1] == {"role": "assistant", "content": "The capital of"}


async def test_a_stream_is_not_finished_without_a_field_that_only_passes_through(gateway, claude, local):
    claude.breaks = [(6, None)]
    asked = {"model": "shared", "max_tokens": 100, "messages": HELLO, "stream": True, "context_management": {}}
    answer = await gateway.post("/v1/messages", asked, key=secret("team"), headers={"anthropic-beta": BETA})
    assert (events_of(answer.body)[-1]["type"], len(claude.requests), local.requests) == ("error", 1, [])


async def test_a_field_that_decides_the_answer_passes_anthropic_over(gateway, claude, local):
    answer = await gateway.chat(model="backed", key=secret("team"), guided_regex="[0-9]+")
    assert (answer.status, claude.requests, local.requests[0].body["guided_regex"]) == (200, [], "[0-9]+")


async def test_tokens_are_not_counted_where_a_spent_budget_would_keep_the_request_from(gateway, claude):
    answer = await gateway.post("/v1/messages/count_tokens", {"model": "old", "messages": HELLO}, key=secret("spent"))
    assert (answer.status, claude.requests) == (200, [])


async def test_responses_are_translated_too(gateway, claude):
    tool = {"type": "function", "name": "weather", "parameters": WEATHER}
    asked = {"model": "new", "input": "Hi", "tools": [tool], "reasoning": {"effort": "high"}, "stream": True}
    thought, call = response_of(events_of((await gateway.post("/v1/responses", asked, secret("team"))).body))["output"]
    assert (thought["content"][0]["text"], json.loads(call["arguments"])) == (THOUGHT, {"city": "Paris"})
    assert claude.requests[0].body["output_config"] == {"effort": "high"}


async def test_a_json_schema_is_closed_and_json_without_one_is_passed_on(gateway, chat):
    answer = await chat(response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": WEATHER}})
    assert json.loads(answer.text) == {"city": "Paris"}
    assert "response_format.additionalProperties" in dropped(answer)
    loose = await chat(model="backed", response_format={"type": "json_object"})
    assert await trail(gateway, loose) == [("claude", "unsupported"), ("local", "ok")]


async def test_a_refused_temperature_is_left_out_and_that_is_remembered(gateway, claude, chat):
    first, second = await chat(model="new", temperature=0.3), await chat(model="new", temperature=0.7)
    assert await trail(gateway, first) == [("claude", "bad_request"), ("claude", "ok")]
    assert (await trail(gateway, second), dropped(second)) == ([("claude", "ok")], {"temperature"})


@either_way
@pytest.mark.parametrize(("reason", "meaning"), [("refusal", "content_filter"), ("max_tokens", "length")])
async def test_stop_reasons(claude, chat, stream, reason, meaning):
    claude.stop_reason = reason
    assert finish_reason(await chat(stream=stream, max_tokens=100)) == meaning


async def test_an_answer_that_broke_its_schema_is_not_given_as_whole(claude, chat):
    claude.stop_reason = "schema_enforcement_failed"
    assert (await chat(max_tokens=100)).status == 502


async def test_a_prefill_is_continued_or_passed_over_by_the_models_name(claude, messages):
    begun = [*HELLO, {"role": "assistant", "content": "The capital"}]
    assert (await messages(messages=begun)).json["content"][0]["text"] == " of France is Paris."
    refused = await messages(model="new", messages=begun)
    assert (refused.status, b"prefill" in refused.body, len(claude.requests)) == (400, True, 1)


async def test_count_tokens_asks_the_upstream_under_the_same_policy_and_record(gateway, client, claude, local):
    counted = await client.messages.with_raw_response.count_tokens(model="managed", messages=HELLO, tools=[TOOL])
    assert (await counted.parse()).input_tokens > 60
    (attempt,) = await gateway.attempts(counted.headers["x-request-id"])
    assert (attempt["upstream"], attempt["outcome"], (await gateway.row(attempt["request_id"]))["cost"]) == (
        "claude",
        "ok",
        None,
    )

    asked = {"model": "old", "messages": HELLO}
    assert (await gateway.post("/v1/messages/count_tokens", asked, secret("legal"))).status == 403
    assert len(claude.requests) == 1
    claude.refusals.append(Refusal("Overloaded", 529, "overloaded_error"))
    assert (await client.messages.count_tokens(model="backed", messages=HELLO)).input_tokens == 6
    assert not local.requests


async def test_its_models_are_listed_with_their_context(gateway, claude):
    assert (await gateway.get(f"/v1/models/{NEW}", secret("team"))).json["context_length"] == 1000


async def test_a_spent_budget_makes_the_sdk_raise_at_once(gateway, claude):
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key=secret("spent")) as with_defaults:
        with pytest.raises(anthropic.RateLimitError, match="budget") as raised:
            await create(with_defaults, False, model=NEW)
    assert (raised.value.response.headers["x-should-retry"], claude.requests) == ("false", [])
    assert len(gateway.sql("SELECT 1 FROM requests WHERE key_name = 'spent' AND status = 429")) == 1


async def test_the_probe_names_a_missing_model_but_not_an_alias(running, gateway, tmp_path):
    models = {"a": OLD, "b": next(iter(ALIASES)), "c": "claude/misspelt"}
    upstream = {"name": "claude", "type": "anthropic", "url": running[3], "api_key": KEY, "models": models}
    (tmp_path / "config.yaml").write_text(json.dumps({"upstreams": [upstream]}))
    result = await gateway.command("check", "--probe", "--config", tmp_path / "config.yaml")
    assert result.returncode and "the model 'claude/misspelt' does not exist" in result.stdout


async def test_ids_with_geminis_signature_are_shortened(messages, claude):
    history = [*HELLO]
    for call_id in (pack("call_1", "a" * 3000), pack("call_1", "b" * 3000), "toolu_01"):
        history += [
            {"role": "assistant", "content": [{"type": "tool_use", "id": call_id, "name": "weather", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": "Sunny"}]},
        ]
    answer = await messages(messages=history)
    assert (answer.status, dropped(answer)) == (200, {"messages.tool_use_id"})
    blocks = [turn["content"][0] for turn in claude.requests[-1].body["messages"][1:]]
    assert [block["id"] for block in blocks[::2]] == ["call_1", "call_1_2", "toolu_01"]
    assert [block["tool_use_id"] for block in blocks[1::2]] == ["call_1", "call_1_2", "toolu_01"]


@either_way
async def test_a_limit_of_0_gives_no_content_from_another_upstream(client, local, stream):
    message = await create(client, stream, model="local", max_tokens=0)
    assert (message.content, message.stop_reason) == ([], "max_tokens")
    assert local.requests[-1].body["max_tokens"] == 1
