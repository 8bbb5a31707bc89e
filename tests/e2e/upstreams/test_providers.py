"""Every provider's simulator, under its own type and under `type: openai`."""

import json
import re

import openai
import pytest
import pytest_asyncio

from gateway.config.schema import Upstream
from gateway.upstreams import adapter_class
from gateway.upstreams.connections import Connections
from testbed import scripted
from testbed.harness import HELLO
from testbed.scripted import DONE, ROLE, USAGE, ScriptedUpstream, chunk, completion, failure, reply, sse, text
from testbed.simulators.common import ANSWER
from testbed.simulators.providers import BASE_PATHS, CONTEXT, KEY, LENGTH_FIELDS, SPEECH, THOUGHT, ProviderSimulator
from testbed.simulators.providers_rules import HIGHEST_LIMIT, SIGNATURE, TOOL_NAMES
from tests.support.simulated import Rig, dropped, finish_reason
from tests.support.three_dialects import DIALECTS, Conversation

pytestmark = pytest.mark.asyncio(loop_scope="module")

NAMES = sorted(BASE_PATHS)
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}}
STARTED = [*HELLO, {"role": "assistant", "content": "The capital"}]
EVERY_WAY = [(dialect, stream) for dialect in DIALECTS for stream in (False, True)]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    """Models are named UPSTREAM/MODEL. A scripted spare comes last, and serves those that end in `+spare`."""
    async with Rig() as rig:
        rig.simulators = {name: ProviderSimulator(name) for name in NAMES}
        rig.urls = {name: await rig.serve(rig.simulators[name].app()) + BASE_PATHS[name] for name in NAMES}
        rig.odd, rig.spare = ScriptedUpstream(), ScriptedUpstream()
        rig.odd.url, rig.spare.url = await rig.serve(rig.odd.app()), await rig.serve(rig.spare.app())
        upstreams = []
        for name, url in rig.urls.items():
            for label, kind, key in [(name, name, KEY), (f"as-{name}", "openai", KEY), (f"bad-{name}", name, "wrong")]:
                models = {
                    f"{label}/{one}{end}": one for one in ("thinker", "plain", "absent") for end in ("", "+spare")
                }
                upstreams.append({"name": label, "type": kind, "url": url, "api_key": key, "models": models})
        upstreams += [rig.odd.config("odd", allow=["odd*"]), rig.spare.config("spare", allow=["*+spare"])]
        rig.front = await rig.gateway(tmp_path_factory.mktemp("gateway"), upstreams, routing={"cooldown": 0})
        yield rig


def sent(rig, name):
    return rig.simulators[name].requests[-1].body


async def messages(rig, model, **fields):
    return await rig.front.post("/v1/messages", {"model": model, "max_tokens": 99, "messages": HELLO} | fields)


async def faults(rig, answer):
    return [attempt["error_code"] for attempt in await rig.front.attempts(answer.id)]


@pytest.mark.parametrize("name", NAMES)
async def test_the_sdk_runs_against_the_simulator(rig, name):
    async with openai.AsyncOpenAI(base_url=rig.urls[name], api_key=KEY, max_retries=0) as client:
        create = client.chat.completions.create
        assert (await create(model="plain", messages=HELLO)).choices[0].message.content == ANSWER
        chunks = [each async for each in await create(model="plain", messages=HELLO, stream=True)]
        assert "".join(choice.delta.content or "" for each in chunks for choice in each.choices) == ANSWER
        with pytest.raises(openai.APIStatusError):
            await create(model="absent", messages=HELLO)


@pytest.mark.parametrize("prefix", ["", "as-"])
@pytest.mark.parametrize("name", NAMES)
async def test_a_tool_loop_in_every_dialect(rig, name, prefix):
    for dialect, stream in EVERY_WAY:
        conversation = Conversation(rig.front.url, dialect, stream, tools=True)
        first = await conversation.ask(f"{prefix}{name}/thinker")
        assert first.ending == {"chat": "tool_calls", "messages": "tool_use", "responses": "completed"}[dialect]
        assert dialect == "chat" or re.fullmatch(r"[\w-]+", first.call_ids[0])
        if name not in ("openai", "azure", "gemini") and (name, dialect) != ("bedrock", "chat"):
            assert (first.reasoning, first.text) == (THOUGHT, ""), (dialect, stream)
        conversation.add_result(first.call_ids[0], "Be brief.")
        assert (await conversation.ask(f"{prefix}{name}/thinker")).text.endswith(ANSWER)
        history = sent(rig, name)["messages"]
        assert history[-1]["content"] == "Be brief."
        if name == "gemini":
            [call] = history[1]["tool_calls"]
            assert (call["id"], call["extra_content"]["google"]["thought_signature"]) == ("call_1", SIGNATURE)
        if field := {"groq": "reasoning", "deepseek": "reasoning_content", "mistral": "content"}.get(name):
            assert THOUGHT in json.dumps(history[1][field])


@pytest.mark.parametrize("prefix", ["", "as-"])
@pytest.mark.parametrize("origin", ["gemini", "vllm"])
async def test_a_conversation_moves_to_any_other_provider(rig, origin, prefix):
    started = Conversation(rig.front.url, "messages", tools=True)
    started.add_result((await started.ask(f"{origin}/thinker")).call_ids[0], "Go on.")
    for name in NAMES:
        moved = Conversation(rig.front.url, "messages", tools=True)
        moved.history = started.history.copy()
        assert (await moved.ask(f"{prefix}{name}/thinker")).text == ANSWER
        _, called, result, *_ = sent(rig, name)["messages"]
        assert called["tool_calls"][0]["id"] == result["tool_call_id"]
        assert len(result["tool_call_id"]) < 64


async def test_a_providers_own_type_needs_no_second_attempt(rig):
    history = [{"role": "developer", "content": "Hi"}, *HELLO]
    history += [{"role": "assistant", "content": "Yes?", "refusal": None, "reasoning_content": "Hm."}, *HELLO]
    answer = await rig.front.chat(model="mistral/plain", messages=history, seed=1, max_completion_tokens=9, store=False)
    [attempt] = await rig.front.attempts(answer.id)
    names = {
        "seed",
        "max_completion_tokens",
        "store",
        "messages.role",
        "messages.refusal",
        "messages.reasoning_content",
    }
    assert dropped(answer) == set(json.loads(attempt["changes"])) == names
    assert (sent(rig, "mistral")["random_seed"], sent(rig, "mistral")["max_tokens"]) == (1, 9)


async def test_a_repair_is_remembered_unless_it_depends_on_a_value(rig):
    model = "as-xai/thinker"
    first, second = [await rig.front.chat(model=model, presence_penalty=1) for _ in range(2)]
    assert (await faults(rig, first), await faults(rig, second)) == (["bad_request", None], [None])
    assert dropped(first) == dropped(second) == {"presence_penalty"}
    assert dropped(await rig.front.chat(model="as-xai/plain", presence_penalty=1)) == set()

    assert dropped(await rig.front.chat(model="azure/thinker", temperature=0.2)) == {"temperature"}
    assert dropped(await rig.front.chat(model="azure/thinker", temperature=1)) == set()


async def test_the_limit_goes_under_the_name_and_within_the_range_that_the_model_takes(rig):
    for label in ("azure", "as-azure"):
        assert dropped(await messages(rig, f"{label}/thinker")) == {"max_tokens"}
        assert (sent(rig, "azure")["max_completion_tokens"], "max_tokens" in sent(rig, "azure")) == (99, False)
        assert (await messages(rig, f"{label}/thinker", max_tokens=32000)).status == 200
        assert sent(rig, "azure")["max_completion_tokens"] == HIGHEST_LIMIT
    for label in ("gemini", "as-gemini"):
        answer = await rig.front.chat(model=f"{label}/plain", max_tokens=9, max_completion_tokens=9)
        assert (answer.status, dropped(answer)) == (200, {"max_tokens"})


async def test_reasoning_is_left_out_for_a_model_that_takes_none(rig):
    history = [*HELLO, {"role": "assistant", "content": "Yes?", "reasoning_content": "Hm."}, *HELLO]
    for label in ("groq", "as-groq"):
        answer = await rig.front.chat(model=f"{label}/plain", messages=history)
        assert (answer.text, dropped(answer)) == (ANSWER, {"messages.reasoning_content"})


async def test_a_repair_that_would_change_the_meaning_passes_the_upstream_over(rig):
    for model, fields in [("xai/thinker", {"stop": ["."]}), ("as-openai/plain", {"guided_json": {"type": "object"}})]:
        assert await faults(rig, await rig.front.chat(model=f"{model}+spare", **fields)) == ["unsupported", None]
        assert rig.spare.requests[-1].body.items() >= fields.items()


async def test_a_field_that_is_refused_inside_a_tool_passes_the_upstream_over(rig):
    rig.odd.script = [failure(400, "Unknown name \"parameters\" at 'tools[0].function': Cannot find field.")]
    assert await faults(rig, await rig.front.chat(model="odd+spare", tools=TOOLS)) == ["unsupported", None]


async def test_words_that_an_error_quotes_teach_nothing(rig):
    words = "property 'temperature' is unsupported"
    rig.odd.script = [failure(400, f"Invalid value: {words}")]
    answer = await rig.front.chat(model="odd", temperature=0, service_tier=words)
    assert (answer.status, await faults(rig, answer)) == (400, ["bad_request"])


@pytest.mark.parametrize("name", NAMES)
async def test_a_providers_errors_fail_over(rig, name):
    long = [{"role": "user", "content": "word " * CONTEXT}]
    labels = [name] if name in ("lmstudio", "openrouter") else [name, f"as-{name}"]  # these two give no error unasked
    for label in labels:
        for stream in (False, True):
            answer = await rig.front.chat(model=f"{label}/plain+spare", messages=long, stream=stream)
            assert (answer.text, await faults(rig, answer)) == (scripted.ANSWER, ["context_length", None])
        assert await faults(rig, await rig.front.chat(model=f"{label}/absent+spare")) == ["not_found", None]
        if name in ("groq", "vllm", "openrouter"):
            answer = await rig.front.chat(model=f"{label}/plain+spare", tools=TOOLS)
            assert await faults(rig, answer) == ["unsupported", None]
    assert await faults(rig, await rig.front.chat(model=f"bad-{name}/plain+spare")) == ["unauthorized", None]


async def test_other_errors_fail_over_and_an_ordinary_400_does_not(rig):
    retry_info = [{"error": {"message": "Quota exceeded", "details": [{"retryDelay": "37s"}]}}]
    cases = [
        (failure(498, "Flex tier capacity exceeded", code="capacity_exceeded"), ["unavailable", "unavailable", None]),
        (failure(429, type="insufficient_quota", code="credit_balance_exhausted"), ["unauthorized", None]),
        (failure(413, "Request too large", code="rate_limit_exceeded"), ["unsupported", None]),
        (failure(400, "registry/smol does not support tools"), ["unsupported", None]),
        (failure(400, "max_completion_tokens is too large: 9000."), ["context_length", None]),
        (reply({"error": "The tokens to keep is greater than the context length"}, 400), ["context_length", None]),
        (reply(retry_info, 429), ["rate_limited", None]),
        (failure(400, "temperature must be at most 2"), ["bad_request"]),
    ]
    for number, (rig.odd.default, expected) in enumerate(cases):
        assert await faults(rig, await rig.front.chat(model=f"odd-{number}+spare")) == expected


@pytest.mark.parametrize("label", ["vllm", "sglang", "groq", "openrouter", "mistral", "deepseek", "as-mistral"])
async def test_a_final_assistant_message_is_continued(rig, label):
    rest, model = ANSWER.removeprefix("The capital"), f"{label}/plain"
    answer = await messages(rig, model, messages=STARTED)
    assert (answer.json["content"][0]["text"], dropped(answer)) == (rest, set())
    flagged = await rig.front.chat(model=model, messages=STARTED, continue_final_message=True, stream=True)
    if label == "as-mistral":  # it refuses the flag, and nothing says that it would continue without
        assert await faults(rig, flagged) == ["unsupported"]
    else:
        assert flagged.text == rest
        assert (await rig.front.chat(model=model, messages=[*HELLO, STARTED[1] | {"prefix": True}])).text == rest


async def test_a_final_assistant_message_elsewhere(rig):
    assert (await messages(rig, "azure/plain+spare", messages=STARTED)).headers["x-gateway-upstream"] == "spare"
    assert dropped(await messages(rig, "openai/plain", messages=STARTED)) == {"prefill"}
    answer = await rig.front.chat(model="gemini/plain", messages=STARTED, continue_final_message=True)
    assert (answer.status, dropped(answer)) == (200, {"prefill", "continue_final_message"})


@pytest.mark.parametrize("stream", [False, True])
async def test_usage_and_cost_are_counted_once(rig, stream):
    for name, cost in {"xai": 0.5, "openrouter": 0.25, "gemini": None, "deepseek": None, "groq": None}.items():
        row = await rig.front.row((await rig.front.chat(model=f"as-{name}/plain", stream=stream)).id)
        assert (row["prompt_tokens"], row["completion_tokens"], row["cost"]) == (100, 30, cost)
        assert row["cached_tokens"] == (64 if name == "deepseek" else None)


async def test_reasoning_however_it_is_marked(rig):
    marked = [
        [{"content": [{"type": "thinking", "thinking": "Hm."}]}, {"content": [{"type": "text", "text": "Yes."}]}],
        [{"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]}, {"content": "Yes."}],
        [{"reasoning_text": "Hm."}, {"content": "Yes."}],
        [{"content": piece} for piece in ("<th", "ink>", "H", "m", ".</", "think>", "\n\n", "Y", "e", "s", ".")],
    ]
    for deltas in marked:
        rig.odd.default = sse(ROLE, *map(chunk, deltas), chunk(finish_reason="stop"), DONE)
        for dialect, stream in EVERY_WAY[2:]:
            turn = await Conversation(rig.front.url, dialect, stream).ask("odd")
            assert (turn.reasoning, turn.text) == ("Hm.", "Yes.")
    asked = await messages(rig, "odd", system="Think between <think> tags.")
    assert asked.json["content"][0]["text"] == (await rig.front.chat(model="odd")).text == "<think>Hm.</think>\n\nYes."


@pytest.mark.parametrize(("dialect", "stream"), EVERY_WAY[2:])
async def test_a_routers_signed_reasoning_comes_back_with_its_call(rig, dialect, stream):
    thought = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    sealed = {"type": "reasoning.encrypted", "data": "CiQB", "id": "tool_1", "index": 1}
    details = [thought | {"text": "Hm, hm.", "signature": "Et8B"}, sealed]
    call = {"id": "tool_1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    deltas = [
        *({"reasoning": piece, "reasoning_details": [thought | {"text": piece}]} for piece in ("Hm,", " hm", ".")),
        {"reasoning_details": [thought | {"signature": "Et8B"}]},
        {"reasoning_details": [sealed], "tool_calls": [call | {"index": 0}]},
    ]
    message = {"reasoning": "Hm, hm.", "reasoning_details": details, "tool_calls": [call]}
    whole = reply(completion(choices=[{"index": 0, "message": message, "finish_reason": "tool_calls"}]))
    rig.odd.default = sse(ROLE, *map(chunk, deltas), chunk(finish_reason="tool_calls"), DONE) if stream else whole
    conversation = Conversation(rig.front.url, dialect, stream, tools=True)
    conversation.add_result((await conversation.ask("odd")).call_ids[0], "Go on")
    history = json.dumps(conversation.history, default=lambda item: item.to_dict())
    for returned, expected in [(history, details), (history.replace("hm.", "ha."), [sealed])]:
        conversation.history = json.loads(returned)
        await conversation.ask("odd")
        (said,) = (each for each in rig.odd.requests[-1].body["messages"] if each["role"] == "assistant")
        assert (said["reasoning_details"], said["tool_calls"][0]["id"]) == (expected, "tool_1")
    conversation.history = json.loads(history)
    await conversation.ask("groq/thinker")
    assert "call_gw_" not in str(sent(rig, "groq")) and "reasoning_details" not in str(sent(rig, "groq"))


async def test_no_filters_verdict_is_lost(rig):
    results = {"content_filter_results": {"violence": {"filtered": True}}}
    verdict = chunk(choices=[{"index": 0, "finish_reason": "content_filter"} | results])
    all_clear = chunk(choices=[{"index": 0, "finish_reason": None, "content_filter_results": {"violence": {}}}])
    behaviours = [
        reply(completion(choices=[{"index": 0, "finish_reason": "content_filter: RECITATION"}])),
        sse(ROLE, text("It was"), chunk(finish_reason="content_filter: PROHIBITED_CONTENT"), DONE),
        sse(ROLE, text("It was"), chunk(finish_reason="stop"), 0.02, verdict, all_clear, chunk(usage=USAGE), DONE),
    ]
    for rig.odd.default in behaviours:
        for dialect, stream in EVERY_WAY:
            turn = await Conversation(rig.front.url, dialect, stream).ask("odd")
            assert turn.ending == ("refusal" if dialect == "messages" else "content_filter")
            assert (await rig.front.row())["finish_reason"] == "content_filter"
    answer = await rig.front.chat(model="odd", stream=True)
    assert (finish_reason(answer), answer.choices[-1].items() >= results.items()) == ("content_filter", True)


async def test_context_lengths_come_from_the_lists_of_models(rig):
    connections = Connections()
    for name in NAMES:
        upstream = Upstream(name=name, type=name, url=rig.urls[name], api_key=KEY)
        models = await adapter_class(upstream)(upstream, connections).list_models()
        assert models["thinker"] == (CONTEXT if name in (*LENGTH_FIELDS, "lmstudio") else None)
    await connections.close(0)


async def test_the_probe_says_which_model_does_not_exist(rig):
    result = await rig.front.command("check", "--probe")
    assert result.returncode == 1
    assert "FAILED  gemini  the model 'absent' does not exist\n" in result.stdout
    assert "ok      as-groq  does not list the model 'absent', which may not exist\n" in result.stdout
    assert "ok      azure\n" in result.stdout


async def test_a_final_message_that_sglang_would_give_to_the_user_is_named(rig):
    assert dropped(await rig.front.chat(model="sglang/plain", messages=STARTED)) == {"messages.role"}
    assert not dropped(await rig.front.chat(model="sglang/plain", messages=STARTED, continue_final_message=True))
    assert not dropped(await rig.front.chat(model="sglang/plain", messages=HELLO))


@pytest.mark.parametrize("label", [*TOOL_NAMES, "as-openai", "as-gemini", "as-mistral"])
async def test_tools_names_are_fitted_and_restored(rig, label):
    for name in ("7 files/read", f"mcp__{'server' * 11}__read", f"mcp__{'server' * 25}__read"):
        if (label.removeprefix("as-"), len(name)) == ("gemini", 77):
            continue
        tools = [{"type": "function", "function": {"name": each}} for each in (name, f"{name}2", "plain")]
        asked = {"model": f"{label}/thinker", "tools": tools}
        streamed, whole = await rig.front.chat(**asked, stream=True), await rig.front.chat(**asked)
        message = whole.json["choices"][0]["message"]
        (call,) = message["tool_calls"]
        assert (call["function"]["name"], f'"name":"{name}"'.encode() in streamed.body) == (name, True)
        history = [*HELLO, message, {"role": "tool", "tool_call_id": call["id"], "content": "Sunny"}]
        answer = await rig.front.chat(**asked, messages=history)
        assert (answer.text.endswith(ANSWER), "tools.name" in dropped(answer)) == (True, True)
        body = sent(rig, label.removeprefix("as-"))
        first, second, third = (tool["function"]["name"] for tool in body["tools"])
        assert first == body["messages"][1]["tool_calls"][0]["function"]["name"] != second and third == "plain"


@pytest.mark.parametrize(
    ("name", "asked", "nearest"),
    [("openai", "minimal", "low"), ("azure", "max", "high"), ("vllm", "high", "medium"), ("sglang", "max", "xhigh")],
)
async def test_an_effort_that_the_model_lacks_becomes_the_nearest(rig, name, asked, nearest):
    answers = [await rig.front.chat(model=f"{name}/thinker", reasoning_effort=asked, stream=True) for _ in range(2)]
    assert [await faults(rig, answer) for answer in answers] == [["bad_request", None], [None]]
    assert (dropped(answers[1]), sent(rig, name)["reasoning_effort"]) == ({"reasoning_effort"}, nearest)
    assert not dropped(await rig.front.chat(model=f"{name}/thinker", reasoning_effort="low"))


async def test_deepseek_does_not_think_before_a_forced_call(rig):
    forced = await rig.front.chat(model="deepseek/thinker", tools=TOOLS, tool_choice="required")
    assert (finish_reason(forced), dropped(forced)) == ("tool_calls", {"thinking"})
    assert not dropped(await rig.front.chat(model="deepseek/thinker", tools=TOOLS))


@pytest.mark.parametrize("label", ["deepseek", "as-deepseek", "groq", "openrouter"])
async def test_a_model_without_json_schemas_is_passed_over(rig, label):
    answer = await rig.front.chat(model=f"{label}/plain+spare", response_format=SCHEMA)
    assert await faults(rig, answer) == ["unsupported", None]


async def test_openrouter_gives_up_a_temperature_and_never_the_format(rig):
    asked = {"model": "openrouter/thinker", "temperature": 0}
    assert not dropped(await rig.front.chat(**asked)) and "provider" not in sent(rig, "openrouter")
    answer = await rig.front.chat(**asked, response_format=SCHEMA, provider={"sort": "price"})
    assert (answer.status, dropped(answer)) == (200, {"temperature"})
    assert sent(rig, "openrouter")["provider"] == {"require_parameters": True, "sort": "price"}
    strict = await rig.front.chat(**asked, provider={"require_parameters": True})
    assert await faults(rig, strict) == ["unsupported"]


async def test_mistrals_embeddings_and_speech(rig):
    for label in ("mistral", "as-mistral"):
        answer = await rig.front.post("/v1/embeddings", {"model": f"{label}/plain", "input": "Hi", "dimensions": 4})
        assert (answer.json["data"][0]["embedding"], sent(rig, "mistral")["output_dimension"]) == ([0.5] * 4, 4)
    asked = {"model": "mistral/plain", "input": "Hi", "voice": "marie", "speed": 2}
    spoken = await rig.front.post("/v1/audio/speech", asked)
    assert (spoken.body, spoken.headers["Content-Type"], dropped(spoken)) == (SPEECH, "audio/mpeg", {"voice", "speed"})
    assert sent(rig, "mistral")["voice_id"] == "marie"
    assert await faults(rig, await rig.front.post("/v1/audio/speech", asked | {"response_format": "pcm"})) == [
        "unsupported"
    ]
