"""Responses as an upstream, through the real command and against two simulated accounts."""

import json

import anthropic
import openai
import pytest
import pytest_asyncio

from testbed.harness import HELLO, run_command
from testbed.scripted import ANSWER as LOCAL_ANSWER
from testbed.scripted import ScriptedUpstream
from testbed.simulators.common import ANSWER
from testbed.simulators.responses import (
    CODEX,
    OLD_PRO,
    OLD_REASONER,
    PLAIN,
    PRO,
    REASONER,
    THOUGHT,
    Refusal,
    ResponsesSimulator,
)
from tests.support.dialect_checks import WEATHER, events_of
from tests.support.schemas import validate
from tests.support.simulated import Rig, dropped, finish_reason, reset

pytestmark = pytest.mark.asyncio(loop_scope="module")

either_way = pytest.mark.parametrize("stream", [False, True])
FUNCTION = {"type": "function", "function": {"name": "weather", "parameters": WEATHER}}
TOOL = {"type": "function", "name": "weather", "parameters": WEATHER}
SEARCH = {
    "id": "ws_1",
    "type": "web_search_call",
    "status": "completed",
    "action": {"type": "search", "query": "Seine"},
}
DRAWING = {"id": "ig_1", "type": "image_generation_call", "status": "completed", "result": "d2hvbGU="}
DOWN = Refusal("The server had an error", 500, "server_error")
IMAGE = "data:image/png;base64,AAAA"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(tmp_path_factory):
    async with Rig() as rig:
        first, second, local = ResponsesSimulator(), ResponsesSimulator(key="sk-another"), ScriptedUpstream()
        first_url, second_url = [f"{await rig.serve(each.app())}/v1" for each in (first, second)]
        local.url = await rig.serve(local.app())
        managed = {
            "name": REASONER,
            "defaults": {"reasoning_effort": "low"},
            "overrides": {"max_tokens": 500},
            "initial_messages": [{"role": "system", "content": "House rules."}],
        }
        account = {"type": "openai", "url": first_url, "api_key": first.key}
        models = {"chat": REASONER, "plain": PLAIN, "managed": managed, "twice": REASONER, "backed": REASONER}
        price = {"input": 1, "output": 2, "per_web_search": 0.01}
        unsettled = {name: name for name in (REASONER, OLD_REASONER, PRO, OLD_PRO, CODEX, PLAIN)}
        upstreams = [
            {
                "name": "first",
                "api": "responses",
                "models": models,
                "allow": "gpt-image-*",
                "prices": {"*": price, "gpt-image-*": {"output": 1000}},
            }
            | account,
            {"name": "second", "type": "openai", "url": second_url, "api_key": second.key}
            | {"models": {"twice": {"name": REASONER, "api": "responses"}}},
            {"name": "unsettled", "models": unsettled | {"pinned": {"name": PRO, "api": "chat"}}} | account,
            local.config("local", models={"backed": {}}),
        ]
        gateway = await rig.gateway(
            tmp_path_factory.mktemp("responses"), upstreams, routing={"retries": 0, "cooldown": 0}
        )
        yield gateway, first, second, local, first_url


@pytest.fixture
def gateway(running, first, second, local):
    return running[0]


@pytest.fixture
def first(running):
    return reset(running[1])


@pytest.fixture
def second(running):
    return reset(running[2], "key")


@pytest.fixture
def local(running):
    running[3].requests.clear()
    return running[3]


@pytest.fixture
def stream():
    return False


@pytest.fixture
def respond(gateway, stream):
    async def respond(**fields):
        reply = await gateway.post("/v1/responses", {"model": "chat", "input": HELLO, "stream": stream} | fields)
        if reply.status == 200:
            reply.response = events_of(reply.body)[-1]["response"] if stream else reply.json
        return reply

    return respond


async def tool_loop(client, model, stream, **fields):
    async def create(items):
        asked = {"model": model, "input": items, "tools": [TOOL], "reasoning": {"summary": "auto"}} | fields
        if not stream:
            return await client.responses.create(**asked)
        async with client.responses.stream(**asked) as events:
            return await events.get_final_response()

    asking = await create(HELLO)
    result = {"type": "function_call_output", "call_id": asking.output[-1].call_id, "output": "Sunny"}
    written = [item.model_dump(exclude_none=True, exclude={"parsed_arguments"}) for item in asking.output]
    return written, await create([*HELLO, *written, result])


def after_call(response):
    return [*HELLO, *response["output"], result_of(response)]


def result_of(response):
    return {"type": "function_call_output", "call_id": response["output"][-1]["call_id"], "output": "Sunny"}


@either_way
async def test_the_sdk_runs_on_the_simulator(running, first, stream):
    async with openai.AsyncOpenAI(base_url=running[4], api_key=first.key, max_retries=0) as client:
        assert (await tool_loop(client, REASONER, stream))[1].output_text == ANSWER


@either_way
async def test_items_pass_through_whole_and_are_recorded(gateway, first, stream):
    first.extra_items.append(SEARCH)
    written, answer = await tool_loop(gateway.openai(), "chat", stream, prompt_cache_key="k")
    sent = first.requests[-1].body
    assert sent["input"][1:-1] == written and written[0]["encrypted_content"] == first.encrypt(written[0]["id"])
    assert (sent["store"], sent["prompt_cache_key"], sent["model"]) == (False, "k", REASONER)
    assert (answer.output_text, answer.model, answer.output[-1].phase) == (ANSWER, "chat", "final_answer")
    row = await gateway.row()
    logged = json.loads(row["response_json"])["choices"][0]["message"]
    assert [item["id"] for item in logged["output_items"]] == [item.id for item in answer.output]
    assert SEARCH in logged["output_items"] and (logged["content"], logged["reasoning_content"]) == (ANSWER, THOUGHT)
    assert (row["prompt_tokens"], row["cached_tokens"]) == (answer.usage.input_tokens, 2)
    assert row["cost"] == pytest.approx((answer.usage.input_tokens + 2 * answer.usage.output_tokens) / 1e6 + 0.01)
    assert [attempt["changes"] for attempt in await gateway.attempts()] == ["[]"]
    assert "Seine" in (await gateway.command("show", row["id"])).stdout


@either_way
async def test_hosted_tools_and_the_tier_are_billed(gateway, respond, first):
    drawing = {"input_tokens": 0, "output_tokens": 100}
    first.extra_fields = {"tool_usage": {"web_search": {"num_requests": 3}, "image_gen": drawing}}
    reply = await respond(tools=[{"type": "image_generation", "model": "gpt-image-1"}], service_tier="flex")
    row, usage = await gateway.row(reply.id), reply.response["usage"]
    assert reply.response["service_tier"] == json.loads(row["response_json"])["service_tier"] == "flex"
    assert row["cost"] == pytest.approx((usage["input_tokens"] + 2 * usage["output_tokens"]) / 1e6 + 0.03 + 0.1)


async def test_a_stream_is_one_response_of_the_gateways(gateway):
    events = events_of((await gateway.post("/v1/responses", {"model": "chat", "input": "Hi", "stream": True})).body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    (response_id,) = {event["response"]["id"] for event in events if "response" in event}
    retrieved, timeless = (await gateway.get(f"/v1/responses/{response_id}")).json, {"completed_at": None}
    assert retrieved | timeless == events[-1]["response"] | timeless


async def test_what_a_broken_stream_showed_is_recorded(gateway, first, local):
    first.extra_items += [SEARCH, DRAWING]
    first.breaks.append(9)
    reply = await gateway.post("/v1/responses", {"model": "backed", "input": "Hi", "stream": True})
    *_, partial, failed = events_of(reply.body)
    assert failed["type"] == "response.failed" and SEARCH in failed["response"]["output"] and not local.requests
    row = await gateway.row(reply.id)
    assert row["outcome"] == "truncated" and "Seine" in row["response_json"]
    assert partial["partial_image_b64"] in row["response_json"]
    (ran,) = gateway.sql("SELECT name, source, arguments FROM tool_calls WHERE request_id = ?", reply.id)
    assert (ran["name"], ran["source"], json.loads(ran["arguments"])) == ("web_search", "provider", SEARCH["action"])


@either_way
async def test_earlier_responses_come_from_the_log(respond, first):
    opening = (await respond(instructions="Be brief.")).response
    asking = (await respond(previous_response_id=opening["id"], input="And now?", tools=[TOOL])).response
    assert first.requests[-1].body["input"][1:-1] == opening["output"]
    reply = await respond(previous_response_id=asking["id"], input=[result_of(asking)], tools=[TOOL])
    sent = first.requests[-1].body
    assert sent["input"] == [*first.requests[-2].body["input"], *asking["output"], result_of(asking)]
    assert "previous_response_id" not in sent
    assert (reply.response["previous_response_id"], reply.response["store"]) == (asking["id"], True)
    assert not dropped(reply)

    references = [{"type": "item_reference", "id": item["id"]} for item in asking["output"]]
    assert (await respond(input=[*HELLO, *references, result_of(asking)])).status == 200
    assert first.requests[-1].body["input"] == after_call(asking)
    unstored = (await respond(store=False)).response["output"][-1]["id"]
    assert (await respond(input=[{"id": unstored}])).status == 404


async def test_older_turns_are_whole_or_named(gateway, respond, first, second, local):
    first.extra_items.append(SEARCH)
    opening = await respond()
    first.extra_items.clear()
    latest = opening
    for _ in range(3):
        latest = await respond(previous_response_id=latest.response["id"])
    assert first.requests[-1].body["input"][:4] == [*HELLO, *opening.response["output"]] and not dropped(latest)

    previous = {"previous_response_id": latest.response["id"]}
    first.refusals += [DOWN, DOWN]
    assert dropped(await respond(model="twice", **previous)) == {"input.reasoning", "input.web_search_call", "input.id"}
    assert "gAAAA" not in json.dumps(second.requests[-1].body)
    on_chat = await respond(model="backed", **previous)
    assert dropped(on_chat) >= {"previous_response_id.web_search_call", "previous_response_id.reasoning"}
    assert "previous_response_id.items" in dropped(await respond(previous_response_id=on_chat.response["id"]))

    references = [{"id": item["id"]} for item in opening.response["output"]]
    referring = await respond(input=[*HELLO, *references, *HELLO])
    assert dropped(await respond(previous_response_id=referring.response["id"])) == {"previous_response_id.items"}
    assert first.requests[-1].body["input"][1]["content"] == ANSWER


async def test_a_conversation_that_has_moved_stays_after_a_restart(running, first, tmp_path):
    upstream = {"name": "openai", "type": "openai", "url": running[4], "api_key": first.key}
    async with Rig() as rig:
        gateway = await rig.gateway(tmp_path, [upstream])
        asking = (await gateway.post("/v1/responses", {"model": REASONER, "input": HELLO, "tools": [TOOL]})).json
        await gateway.stop()
        await gateway.start()
        for model, path in ((REASONER, "/v1/responses"), (PLAIN, "/v1/chat/completions")):
            reply = await gateway.post("/v1/responses", {"model": model, "input": after_call(asking)})
            assert (first.requests[-1].path, bool(dropped(reply))) == (path, model == PLAIN)


@either_way
async def test_another_account_gets_no_reasoning_and_no_ids(respond, first, second):
    first.extra_items.append(SEARCH)
    asking = (await respond(model="twice", tools=[TOOL])).response
    first.refusals += [DOWN, DOWN]
    moved = await respond(model="twice", input=after_call(asking))
    assert dropped(moved) == {"input.reasoning", "input.web_search_call", "input.id"} and len(second.requests) == 1
    call = {name: value for name, value in asking["output"][-1].items() if name != "id"}
    assert second.requests[0].body["input"] == [*HELLO, call, result_of(asking)]

    # Each account gets back its own, whichever is asked first.
    both = [*after_call(asking), *moved.response["output"], *HELLO]
    await respond(model="twice", input=both)
    assert moved.response["output"][0] in second.requests[-1].body["input"]
    back = await respond(model="twice", input=both)
    kept = [item for item in first.requests[-1].body["input"] if item.get("type") == "reasoning"]
    assert back.headers["x-gateway-upstream"] == "first" and kept == asking["output"][:1]


async def test_items_that_the_log_does_not_know_go_to_the_first_choice_only(gateway, respond, first, second):
    def history(account):
        reasoning = {"type": "reasoning", "id": "rs_x", "summary": [], "encrypted_content": account.encrypt("rs_x")}
        return [*HELLO, reasoning, {"role": "assistant", "content": "Hi"}, *HELLO]

    assert not dropped(await respond(model="twice", input=history(first)))
    refused = await respond(model="twice", input=history(second))
    assert dropped(refused) == {"input.reasoning"} and len(await gateway.attempts(refused.id)) == 2
    first.refusals.append(DOWN)
    assert dropped(await respond(model="twice", input=history(first))) == {"input.reasoning"}
    assert len(second.requests) == 1


@either_way
async def test_a_conversation_moves_to_chat_and_back(respond, first, local):
    asking = (await respond(model="backed", tools=[TOOL])).response
    first.refusals.append(DOWN)
    moved = await respond(model="backed", input=after_call(asking))
    assert "input.encrypted_content" in dropped(moved) and "gAAAA" not in json.dumps(local.requests[0].body)
    back = await respond(model="backed", input=[*after_call(asking), *moved.response["output"], *HELLO])
    assert dropped(back) == {"input.id"} and moved.response["output"][0]["id"] not in json.dumps(
        first.requests[-1].body
    )


@either_way
@pytest.mark.parametrize("model", ["twice", "backed"])
async def test_only_its_own_account_gets_a_compaction(respond, first, second, local, model):
    (compaction,) = (await respond(model=model, input=[*HELLO, {"type": "compaction_trigger"}])).response["output"]
    assert (await respond(model=model, input=[compaction, *HELLO])).status == 200
    assert first.requests[-1].body["input"][0] == compaction
    first.refusals.append(DOWN)
    assert (await respond(model=model, input=[compaction, *HELLO])).status == 502
    assert not second.requests and not local.requests


async def test_the_compact_route_reaches_the_providers_own_compaction(gateway, first):
    history = HELLO
    for _ in range(2):
        history = (await gateway.post("/v1/responses/compact", {"model": "chat", "input": history})).json["output"]
        assert [item["type"] for item in history] == ["message", "compaction"]
        assert history[1]["encrypted_content"] == first.encrypt(history[1]["id"])


@either_way
@pytest.mark.parametrize("is_refused", [False, True])
async def test_a_server_that_cannot_compact_is_asked_for_a_summary(respond, first, is_refused):
    first.compacts = False
    first.refusals += [Refusal("Input did not match any variant")] * is_refused
    (item,) = (await respond(model="chat", input=[*HELLO, {"type": "compaction_trigger"}])).response["output"]
    assert (item["type"], item["encrypted_content"].endswith(ANSWER), len(first.requests)) == ("compaction", True, 2)


async def test_the_gateways_own_summary_is_sent_as_text(respond, first):
    first.refusals.append(DOWN)
    (summary,) = (await respond(model="backed", input=[*HELLO, {"type": "compaction_trigger"}])).response["output"]
    assert (await respond(model="backed", input=[summary, *HELLO])).headers["x-gateway-upstream"] == "first"
    assert LOCAL_ANSWER in first.requests[-1].body["input"][0]["content"]


@either_way
@pytest.mark.parametrize("path", ["/v1/responses", "/v1/chat/completions"])
@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("context_length_exceeded", "context_length"),
        ("rate_limit_exceeded", "rate_limited"),
        ("server_is_overloaded", "unavailable"),
    ],
)
async def test_a_refusal_after_the_200_fails_over(gateway, first, stream, path, code, fault):
    first.late_refusals.append(Refusal("Not now. Please try again in 20ms.", code=code))
    field = "input" if path == "/v1/responses" else "messages"
    reply = await gateway.post(path, {"model": "backed", field: HELLO, "stream": stream})
    assert reply.headers["x-gateway-upstream"] == "local" and reply.body.count(b"event: response.created") <= 1
    assert [attempt["error_code"] for attempt in await gateway.attempts(reply.id)] == [fault, None]


@either_way
async def test_a_chat_is_translated(gateway, first, stream):
    asking = await gateway.chat(tools=[FUNCTION], tool_choice="required", reasoning_effort="low", stream=stream)
    sent = first.requests[-1].body
    assert sent["tools"] == [TOOL | {"strict": False}] and sent["tool_choice"] == "required"
    assert (sent["reasoning"], sent["store"], finish_reason(asking)) == ({"effort": "low"}, False, "tool_calls")
    (call,) = json.loads((await gateway.row(asking.id))["response_json"])["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "weather", "arguments": '{"city":"Paris"}'}

    messages = [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Wait."}], "tool_calls": [call | {"id": "c" * 99}]},
        {"role": "tool", "tool_call_id": "c" * 99, "content": "Sunny"},
    ]
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": WEATHER, "strict": True}}
    extras = {"max_tokens": 9, "seed": 1, "store": True, "conversation": "conv_1"}
    answer = await gateway.chat(messages=messages, response_format=wanted, stream=stream, **extras)
    sent = first.requests[-1].body
    assert json.loads(answer.text) == {"city": "Paris"} and "conversation" not in sent
    assert sent["text"] == {"format": {"type": "json_schema"} | wanted["json_schema"]}
    assert sent["input"][0]["content"] == [{"type": "input_image", "image_url": IMAGE, "detail": "auto"}]
    assert dropped(answer) == {"max_output_tokens", "seed", "store", "conversation"}
    for part in answer.events[:-1] if stream else [answer.json]:
        validate("CreateChatCompletionStreamResponse" if stream else "CreateChatCompletionResponse", part)


async def test_a_chats_custom_tool(gateway):
    reply = await gateway.chat(tools=[{"type": "custom", "custom": {"name": "patch"}}])
    assert reply.json["choices"][0]["message"]["tool_calls"][0]["custom"] == {"name": "patch", "input": "Paris"}


@either_way
async def test_anthropics_sdk_runs_a_tool_loop(gateway, stream):
    name = "mcp__" + "long" * 20

    async def create(messages):
        asked = {
            "model": "chat",
            "max_tokens": 99,
            "messages": messages,
            "tools": [{"name": name, "input_schema": WEATHER}],
        }
        if not stream:
            return await client.messages.create(**asked)
        async with client.messages.stream(**asked) as events:
            return await events.get_final_message()

    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="unused", max_retries=0) as client:
        (use,) = (asking := await create(HELLO)).content
        assert (use.name, use.input, asking.usage.cache_read_input_tokens) == (name, {"city": "Paris"}, 2)
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "Sunny"}]}
        answer = await create([*HELLO, {"role": "assistant", "content": asking.content}, result])
    assert (answer.content[0].text, answer.stop_reason) == (ANSWER, "end_turn")


@pytest.mark.parametrize("model", [REASONER, OLD_REASONER, PRO, OLD_PRO, CODEX])
async def test_a_refusal_moves_the_model_for_good(gateway, first, model):
    reply = await gateway.chat(model=model, tools=[FUNCTION], reasoning_effort="high")
    assert finish_reason(reply) == "tool_calls" and not dropped(reply)
    assert first.requests[-1].body["reasoning"] == {"effort": "high"}
    assert (await gateway.chat(model=model)).text == ANSWER
    assert [seen.path for seen in first.requests] == ["/v1/chat/completions", "/v1/responses", "/v1/responses"]
    # What only chat can do still goes there.
    assert (await gateway.chat(model=model, logit_bias={"1": 5})).status == (
        200 if model in (REASONER, OLD_REASONER) else 400
    )


async def test_a_model_comes_back_where_the_route_is_missing(gateway, first):
    first.refusals += [Refusal("Please use /v1/responses instead."), Refusal("Not Found", 404)]
    assert [(await gateway.chat(model=PLAIN)).status for _ in range(2)] == [404, 200]
    assert first.requests[-1].path == "/v1/chat/completions"


async def test_other_models_stay_on_chat(gateway, first):
    quoted = "Please use /v1/responses instead"
    first.refusals.append(Refusal(f"Invalid value: '{quoted}'"))
    assert (await gateway.chat(model=PLAIN, user=quoted)).status == 400
    assert (await gateway.chat(model=PLAIN)).text == LOCAL_ANSWER
    assert (await gateway.chat(model="pinned")).json["error"]["code"] == "unsupported_feature"
    assert {seen.path for seen in first.requests} == {"/v1/chat/completions"}


@either_way
async def test_refused_fields_are_repaired(gateway, respond, first):
    reply = await respond(temperature=0.5, client_metadata={"a": "b"}, reasoning={"effort": "max"})
    assert dropped(reply) == {"temperature", "client_metadata", "reasoning.effort"}
    assert first.requests[-1].body["reasoning"] == {"effort": "xhigh"}
    assert len(await gateway.attempts((await respond(client_metadata={"a": "b"})).id)) == 1
    assert not dropped(await respond(temperature=0.5, reasoning={"effort": "none"}))
    assert dropped(await gateway.chat(model="plain", reasoning_effort="low")) == {"reasoning.effort"}


@pytest.mark.parametrize("field", [{"n": 2}, {"logit_bias": {"1": 5}}, {"modalities": ["text", "audio"]}])
async def test_what_responses_lacks_passes_the_upstream_over(gateway, first, field):
    assert (await gateway.chat(model="backed", **field)).headers["x-gateway-upstream"] == "local"
    assert not first.requests


async def test_the_models_settings_apply_to_a_request_that_passes_through(respond, first):
    reply = await respond(model="managed", input="Hi", max_output_tokens=900, reasoning={"summary": "auto"})
    sent = first.requests[-1].body
    assert (sent["max_output_tokens"], sent["reasoning"]) == (500, {"summary": "auto", "effort": "low"})
    assert [item["content"] for item in sent["input"]] == ["House rules.", "Hi"]
    assert dropped(reply) == {"max_output_tokens"}


async def test_api_is_refused_where_it_has_no_effect(tmp_path):
    (tmp_path / "config.yaml").write_text("upstreams: [{name: a, type: ollama, api: responses}]")
    result = run_command("check", cwd=tmp_path)
    assert result.returncode and "does not apply to this type" in result.stderr
