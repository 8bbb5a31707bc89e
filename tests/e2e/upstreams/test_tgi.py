"""The `tgi` upstream, through the real command and against a simulator of each release that behaves differently."""

import json

import pytest
import pytest_asyncio

from testbed.harness import HELLO, until
from testbed.simulators.common import ANSWER
from testbed.simulators.tgi import TgiSimulator
from testbed.simulators.tgi_rules import Limits
from tests.support.simulated import Rig, dropped, finish_reason, reset

pytestmark = pytest.mark.asyncio(loop_scope="module")

RELEASES = ["2.0.0", "2.0.1", "2.0.2", "2.1.0", "2.3.0", "2.4.0", "2.4.1", "3.1.1", "3.2.0", "3.3.7"]
LAST = RELEASES[-1]
every_release = pytest.mark.parametrize("release", RELEASES)
either_way = pytest.mark.parametrize("stream", [False, True])
either_route = pytest.mark.parametrize("route", ["chat", "native"])
LIMITS = {"max_input_tokens": 1000, "max_total_tokens": 1024, "max_stop_sequences": 2}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
DENSE = [{"role": "user", "content": "!" * 900}]  # more tokens than its length suggests
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]}]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(tmp_path_factory):
    async with Rig() as rig:
        servers = {release: TgiSimulator(version=release, limits=Limits(**LIMITS)) for release in RELEASES}
        upstreams = []
        for release, server in servers.items():
            models = {f"chat-{release}": "acme/simulated", f"native-{release}": {"template": "llama3"}}
            upstreams.append({"name": release, "type": "tgi", "url": await rig.serve(server.app()), "models": models})
        upstreams[-1]["allow"] = ["acme/*"]
        upstreams[-1]["models"]["sees"] = {"capabilities": {"images": True}, "overrides": {"adapter_id": "ours"}}
        yield await rig.gateway(tmp_path_factory.mktemp("tgi"), upstreams, routing={"resume": "never"}), servers


@pytest.fixture
def gateway(running):
    return running[0]


@pytest.fixture
def release():
    return LAST


@pytest.fixture
def route():
    return "chat"


@pytest.fixture
def tgi(running, release):
    return reset(running[1][release], "version", "limits")


@pytest.fixture
def chat(gateway, tgi, release, route):
    return lambda **fields: gateway.chat(**{"model": f"{route}-{release}"} | fields)


def posts(tgi):
    return [seen for seen in tgi.requests if seen.method == "POST"]


@every_release
@either_route
@either_way
async def test_an_answer_with_openais_neutral_values(gateway, chat, tgi, route, stream):
    tgi.tokens.insert(2, "<unk>")
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *HELLO]
    neutral = {"top_p": 1, "presence_penalty": 0, "n": 1, "stop": None, "response_format": {"type": "text"}}
    reply = await chat(stream=stream, messages=messages, seed=0, **neutral)
    assert (reply.text, finish_reason(reply), dropped(reply)) == (ANSWER, "stop", set())
    (generation,) = tgi.generations
    assert generation.sampling and generation.parameters["seed"] == 0 and generation.max_new_tokens > 900
    assert not generation.parameters.keys() & {"repetition_penalty", "adapter_id"}
    native_path = "/generate_stream" if stream else "/generate"
    assert posts(tgi)[0].path == (native_path if route == "native" else "/v1/chat/completions")
    row = await gateway.row(reply.id)
    if route == "chat" and stream and tgi.release < (2, 3, 0):
        assert row["usage_estimated"]
    else:
        counts = row["prompt_tokens"], row["completion_tokens"], row["usage_estimated"]
        assert counts == (generation.prompt_tokens, 9, 0)


@every_release
@either_route
async def test_temperature_0_is_greedy_where_tgi_can_be(chat, tgi, route):
    reply = await chat(temperature=0, top_p=0.9)
    cannot_be = route == "chat" and tgi.release < (2, 0, 2)
    assert (tgi.generations[0].sampling, dropped(reply)) == (cannot_be, {"temperature"} if cannot_be else set())


@either_route
async def test_parameters_are_translated_or_named(chat, tgi, route):
    kept = {"temperature": 0.5, "top_p": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.25}
    left_out = {"presence_penalty": 1, "logit_bias": {"1": 1}, "seed": -1, "adapter_id": "theirs", "novel": True}
    reply = await chat(max_tokens=3, max_completion_tokens=3, top_k=4, **kept, **left_out)
    assert (reply.text, finish_reason(reply)) == ("The capital of", "length")
    parameters = tgi.generations[0].parameters
    assert parameters.items() >= kept.items() and not parameters.keys() & left_out
    assert dropped(reply) == left_out.keys() | ({"top_k"} if route == "chat" else set())


async def test_a_template_is_rendered_without_the_token_that_tgi_adds(gateway, tgi):
    await gateway.chat(model=f"native-{LAST}")
    header = "<|start_header_id|>{}<|end_header_id|>\n\n".format
    assert tgi.generations[0].prompt == header("user") + "Hello<|eot_id|>" + header("assistant")


@either_way
async def test_a_templates_end_of_turn_ends_the_answer(gateway, tgi, stream):
    tgi.tokens, tgi.special_tokens = ["Hi", "<|eot_id|>", "assistant", " again"], {"<|eot_id|>"}
    assert (await gateway.chat(model=f"native-{LAST}", stream=stream)).text == "Hi"


@pytest.mark.parametrize("release", ["2.0.0", LAST])
@either_route
@either_way
@pytest.mark.parametrize(
    ("stop", "text"),
    [(" France", "The capital of"), ("l of Fr", "The capita"), ([*"VWXYZ", " is"], "The capital of France")],
)
async def test_stops_are_enforced_and_hidden(chat, stream, stop, text):
    reply = await chat(stream=stream, stop=stop)
    assert (reply.text, finish_reason(reply)) == (text, "stop")


@either_route
async def test_a_stop_that_tgi_misses_ends_its_generation(chat, tgi):
    tgi.tokens, tgi.token_delay = ["ab", *["c"] * 500], 0.02
    assert (await chat(stream=True, stop="a")).text == ""
    await until(lambda: tgi.generations[0].abandoned)


@every_release
@either_way
@pytest.mark.parametrize("choice", [None, "required", {"type": "function", "function": {"name": "weather"}}])
async def test_tool_calls(gateway, tgi, release, stream, choice):
    tgi.tool_arguments = {"city": "Paris }"}
    tools = [WEATHER] if choice == "required" else [CLOCK, WEATHER]
    tgi.tool_name = "weather"
    asked = {"model": f"chat-{release}", "messages": HELLO, "tools": tools, "tool_choice": choice, "stop": ["city"]}
    completions = gateway.openai().chat.completions
    reply = await completions.create(**asked, stream=stream)
    if stream:
        choices = [chunk.choices[0] async for chunk in reply]
        calls = [call for choice in choices for call in choice.delta.tool_calls or ()]
    else:
        choices, calls = reply.choices, reply.choices[0].message.tool_calls
    assert (choices[-1].finish_reason, calls[0].function.name) == ("tool_calls", "weather")
    assert calls[0].id.startswith("call_")
    assert json.loads("".join(call.function.arguments for call in calls)) == {"city": "Paris }"}


@pytest.mark.parametrize("release", ["3.1.1", LAST])
async def test_half_a_tool_call_is_never_passed_off_as_whole(chat, tgi):
    assert finish_reason(await chat(stream=True, tools=[WEATHER], max_tokens=3)) == "length"
    tgi.fault, tgi.fault_after = "eof", 3
    reply = await chat(stream=True, tools=[WEATHER])
    assert b'"error"' in reply.body and b"[DONE]" not in reply.body


async def test_tool_history_reaches_the_model_as_text(chat, tgi):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "Snow"}]
    tgi.declines_tools = True
    assert (await chat(messages=HELLO + history, tools=[WEATHER])).text == ANSWER
    assert '{"city":"Oslo"}' in tgi.generations[0].prompt and "Snow" in tgi.generations[0].prompt


@either_route
async def test_a_json_schema_becomes_a_grammar(chat, tgi):
    await chat(response_format={"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}})
    assert tgi.generations[0].parameters["grammar"] == {"type": "json", "value": SCHEMA}


@pytest.mark.parametrize(
    ("route", "release", "fields", "feature"),
    [
        ("native", LAST, {"tools": [WEATHER]}, "tools"),
        ("chat", LAST, {"n": 2}, "n above 1"),
        ("chat", LAST, {"messages": IMAGE}, "images"),
        ("chat", LAST, {"functions": [WEATHER["function"]]}, "functions"),
        ("chat", LAST, {"response_format": {"type": "json_object"}}, "response_format"),
        ("chat", "2.0.2", {"response_format": {"type": "json_object", "schema": SCHEMA}}, "response_format"),
        ("chat", "2.4.0", {"tools": [WEATHER, CLOCK], "tool_choice": "required"}, "required"),
    ],
)
async def test_what_it_cannot_honour_is_refused(chat, tgi, fields, feature):
    reply = await chat(**fields)
    assert (reply.status, posts(tgi)) == (400, [])
    assert feature in reply.json["error"]["message"]


async def test_the_operator_can_allow_images_and_name_an_adapter(chat, tgi):
    assert (await chat(model="sees", messages=IMAGE)).text == ANSWER
    assert IMAGE[0]["content"][0] in posts(tgi)[0].body["messages"][0]["content"]
    assert tgi.generations[0].parameters["adapter_id"] == "ours"


@either_way
async def test_a_server_without_a_chat_template_says_to_set_one(chat, tgi, stream):
    tgi.has_chat_template = False
    assert "set `template`" in (await chat(stream=stream)).json["error"]["message"]


@pytest.mark.parametrize("release", ["2.0.0", "2.4.0", LAST])
@either_route
@either_way
class TestErrors:
    async def test_context_overflow(self, chat, stream):
        reply = await chat(stream=stream, messages=[{"role": "user", "content": "word " * 1100}])
        assert (reply.status, reply.json["error"]["code"]) == (400, "context_length_exceeded")

    async def test_a_prompt_with_more_tokens_than_estimated_still_fits(self, chat, stream):
        assert (await chat(stream=stream, messages=[{"role": "user", "content": "!" * 900}])).text == ANSWER

    async def test_invalid_values_are_the_clients_fault(self, chat, stream):
        reply = await chat(stream=stream, temperature=-1)
        assert reply.status == 400 and "strictly positive" in reply.json["error"]["message"]


@pytest.mark.parametrize(
    ("release", "route", "fields", "outcomes"),
    [
        ("2.1.0", "native", {"messages": DENSE}, ["failed", "ok", "ok"]),
        ("2.1.0", "chat", {"messages": DENSE}, ["failed", "ok"]),
        ("2.4.0", "chat", {"temperature": -1}, ["failed", "failed"]),
        (LAST, "native", {}, ["ok"]),
    ],
    ids=["a wrong length, then a count of tokens", "a wrong length", "an error left out of a stream", "nothing"],
)
async def test_each_sending_of_a_prompt_is_a_row(gateway, chat, tgi, fields, outcomes):
    attempts = await gateway.attempts((await chat(stream=True, **fields)).id)
    assert [attempt["outcome"] for attempt in attempts] == outcomes
    assert len(posts(tgi)) == len(attempts)


@pytest.mark.parametrize("release", ["2.1.0"])
async def test_a_later_prompt_with_more_tokens_than_estimated_still_fits(gateway, tgi, release):
    asked = {"model": f"chat-{release}", "prompt": ["Hi", "!" * 700], "stream": True}
    reply = await gateway.post("/v1/completions", asked)
    assert [choice["index"] for choice in reply.choices if choice["finish_reason"]] == [0, 1]


@pytest.mark.parametrize(("release", "route"), [("2.3.0", "chat"), (LAST, "chat"), (LAST, "native")])
@either_way
@pytest.mark.parametrize(("fault", "status"), [("overloaded", 429), ("generation", 502)])
async def test_errors_are_classed_by_their_words_and_retried(gateway, chat, tgi, stream, fault, status):
    tgi.fault = fault
    reply = await chat(stream=stream)
    assert (reply.status, len(await gateway.attempts(reply.id))) == (status, 2)


@either_route
@pytest.mark.parametrize("fault", ["generation", "cut", "eof"])
async def test_a_stream_that_breaks_ends_with_an_error(gateway, chat, tgi, fault):
    tgi.fault, tgi.fault_after = fault, 2
    reply = await chat(stream=True)
    assert reply.text == "The capital" and "error" in reply.events[-1]
    assert (await gateway.row(reply.id))["outcome"] == "truncated"


@either_route
async def test_a_client_that_leaves_ends_the_generation(gateway, tgi, route):
    tgi.tokens, tgi.token_delay = ["word "] * 500, 0.02
    async with gateway.open_stream(model=f"{route}-{LAST}") as response:
        await response.content.readany()
        response.close()
    await until(lambda: tgi.generations[0].abandoned)


@either_way
async def test_completions_use_the_native_routes_for_each_prompt(gateway, tgi, stream):
    asked = {"model": f"chat-{LAST}", "prompt": ["One", "Two two"], "max_tokens": 2, "echo": True, "stream": stream}
    reply = await gateway.post("/v1/completions", asked)
    choices = reply.choices if stream else reply.json["choices"]
    texts = ["".join(choice["text"] for choice in choices if choice["index"] == index) for index in (0, 1)]
    assert texts == ["OneThe capital", "Two twoThe capital"]
    assert [seen.body["inputs"] for seen in posts(tgi)] == ["One", "Two two"]
    row = await gateway.row(reply.id)
    assert (row["prompt_tokens"], row["completion_tokens"]) == (3, 4)
    assert (await gateway.post("/v1/embeddings", {"model": f"chat-{LAST}", "input": "a"})).status == 400


async def test_it_reports_its_model_and_context(gateway):
    assert (await gateway.get("/v1/models/acme/simulated")).json["context_length"] == 1024
