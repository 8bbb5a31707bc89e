"""The `replicate` upstream, through the real command and against the simulator."""

import asyncio
from copy import deepcopy
from dataclasses import replace

import pytest
import pytest_asyncio

from gateway.config.load import ConfigError
from gateway.server.configuration import parse_config
from testbed.harness import until
from testbed.scripted import ScriptedUpstream
from testbed.simulators.common import ANSWER, tokenize
from testbed.simulators.replicate import ReplicateSimulator
from testbed.simulators.replicate_models import catalogue
from tests.support.simulated import Rig, dropped, finish_reason, reset

pytestmark = pytest.mark.asyncio(loop_scope="module")
either_way = pytest.mark.parametrize("stream", [False, True])

LLAMA_2, LLAMA_3, CLAUDE = "meta/llama-2-70b-chat", "meta/meta-llama-3-8b-instruct", "anthropic/claude-4-sonnet"
PINNED = f"acme/community:{catalogue()['acme/community'].version}"
CONVERSATION = [
    {"role": "system", "content": "Be {brief}."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Bye"},
]
ENDLESS = {"tokens": ["word "] * 400, "token_delay": 0.02}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(tmp_path_factory):
    async with Rig() as rig:
        simulator, spare = ReplicateSimulator(), ScriptedUpstream()
        simulator.stream_origin = await rig.serve(simulator.stream_app())
        spare.url = await rig.serve(spare.app())
        cloud = {"type": "replicate", "url": await rig.serve(simulator.app()) + "/v1/", "api_key": simulator.token}
        models = {
            "chat": LLAMA_3,
            "chatml": {"name": "deepseek-ai/deepseek-r1", "template": "chatml"},
            "tuned": {"name": LLAMA_2, "overrides": {"replicate_weights": "ours"}},
        }
        upstreams = [
            cloud | {"name": "cloud", "allow": ["*/*", "bare"], "models": models},
            cloud | {"name": "hasty", "models": {"hasty": LLAMA_3}, "timeouts": {"first_token": 0.5, "total": 2}},
            cloud | {"name": "locked", "models": {"locked": LLAMA_3}, "api_key": "r8_wrong"},
            spare.config("spare", models={"hasty": "behind"}),
        ]
        yield await rig.gateway(tmp_path_factory.mktemp("replicate"), upstreams), simulator, spare


@pytest.fixture
def gateway(running):
    return running[0]


@pytest.fixture(autouse=True)
def cloud(running):
    return reset(running[1], "stream_origin")


def plan(cloud, **settings):
    vars(cloud).update(deepcopy(settings))


def creates(cloud):
    return [seen for seen in cloud.requests if seen.method == "POST" and seen.path.endswith("/predictions")]


def fresh_model(cloud, name, like=LLAMA_2):
    """A model whose schema the gateway has not read yet."""
    cloud.models[name] = replace(cloud.models[like], name=name)
    return name


@pytest.mark.parametrize(
    ("model", "path"),
    [
        (LLAMA_3, f"/v1/models/{LLAMA_3}/predictions"),
        (PINNED, "/v1/predictions"),
        ("deployments/acme/production", "/v1/deployments/acme/production/predictions"),
        ("acme/no-schema", "/v1/models/acme/no-schema/predictions"),
    ],
)
async def test_each_form_of_name_is_answered_and_recorded(gateway, cloud, model, path):
    reply = await gateway.chat(model=model, max_tokens=50, temperature=0.5)
    assert (reply.text, finish_reason(reply), dropped(reply)) == (ANSWER, "stop", set())
    ((create,), (prediction,)) = creates(cloud), cloud.predictions
    assert (create.path, create.headers["Cancel-After"]) == (path, "1800s")
    assert ("<|eot_id|>" in prediction.input["prompt"]) == (prediction.model.name == LLAMA_3)
    row = await gateway.row(reply.id)
    counts = row["prompt_tokens"], row["completion_tokens"], row["usage_estimated"]
    assert counts == (len(tokenize(prediction.prompt)), 7, 0)
    assert (await gateway.attempts(reply.id))[0]["upstream_request_id"] == prediction.id
    assert not any(seen.path.endswith("/cancel") for seen in cloud.requests)


@pytest.mark.parametrize(
    "name", ["bare", "a/b/c", "../account", "a/..", "a/b?c", "a/b#c", "a/b:latest", "a/b%2F", "a/b\n", "é/b", "a/"]
)
async def test_other_names_get_404_without_a_call(gateway, cloud, name):
    assert ((await gateway.chat(model=name)).status, cloud.requests) == (404, [])


@pytest.mark.parametrize("name", ["acme/absent", f"acme/community:{'0' * 64}", "deployments/acme/absent"])
async def test_a_model_that_replicate_lacks_gets_404(gateway, name):
    assert (await gateway.chat(model=name)).json["error"]["code"] == "model_not_found"


async def test_the_schema_is_read_once_but_a_failed_read_is_not_kept(gateway, cloud):
    name = fresh_model(cloud, "acme/llama-2-once")
    cloud.lookup_errors.append(500)
    assert (await gateway.chat(model=name)).text == ANSWER
    for _ in range(2):
        await asyncio.gather(*(gateway.chat(model=name) for _ in range(3)))
    assert [seen.path for seen in cloud.requests].count(f"/v1/models/{name}") == 2


async def test_parameters_take_the_models_names_and_ranges(gateway, cloud):
    asked = {"max_completion_tokens": 20, "temperature": 0, "seed": 0, "top_k": 5, "presence_penalty": 1, "new": 1}
    reply = await gateway.chat(model=LLAMA_2, stop=["END", "a,b"], replicate_weights="theirs", **asked)
    assert cloud.predictions[0].input == {
        "prompt": "<s>[INST] Hello [/INST]",
        "prompt_template": "{prompt}",
        "max_new_tokens": 20,
        "stop_sequences": "END",
        "temperature": 0.01,
        "seed": 0,
        "top_k": 5,
    }
    assert dropped(reply) == {"temperature", "presence_penalty", "new", "replicate_weights"}
    await gateway.chat(model="tuned")
    assert cloud.predictions[1].input["replicate_weights"] == "ours"


async def test_a_strict_model_gets_a_system_prompt_and_a_transcript(gateway, cloud):
    reply = await gateway.chat(model=CLAUDE, messages=CONVERSATION, max_tokens=5, temperature=0, stop=" is")
    assert (reply.text, dropped(reply)) == ("The capital of France", {"max_tokens", "temperature"})
    transcript = "User: Hi\n\nAssistant: Hello\n\nUser: Bye\n\nAssistant:"
    assert cloud.predictions[0].input == {"system_prompt": "Be {brief}.", "prompt": transcript, "max_tokens": 1024}


@pytest.mark.parametrize("model", [*(name for name in catalogue() if name != "acme/community"), PINNED, "chatml"])
async def test_every_turn_reaches_every_model_once(gateway, cloud, model):
    call = {"id": "1", "type": "function", "function": {"name": "lookup", "arguments": '{"q":1}'}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "found"}]
    assert (await gateway.chat(model=model, messages=CONVERSATION + history)).text == ANSWER
    (prediction,) = cloud.predictions
    seen = prediction.input.get("system_prompt", "") + prediction.prompt
    assert [seen.count(text) for text in ("Be {brief}.", "Hi", "Hello", "Bye", '{"q":1}', "found")] == [1] * 6
    assert prediction.prompt == prediction.input["prompt"]


@pytest.mark.parametrize(
    ("fields", "feature"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"n": 2}, "n above 1"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "images"),
        ({"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}, "video_url"),
    ],
)
async def test_what_it_cannot_honour_is_refused(gateway, cloud, fields, feature):
    reply = await gateway.chat(**fields)
    assert (reply.status, cloud.predictions) == (400, [])
    assert feature in reply.json["error"]["message"]


async def test_a_completion_is_not_wrapped_in_a_template(gateway, cloud):
    reply = await gateway.post("/v1/completions", {"model": "chat", "prompt": ["Q: {x}"], "echo": True})
    assert (reply.json["choices"][0]["text"], cloud.predictions[0].prompt) == ("Q: {x}" + ANSWER, "Q: {x}")
    for fields in ({"prompt": ["a", "b"]}, {"prompt": [1, 2]}, {"prompt": "a", "suffix": "b"}):
        assert (await gateway.post("/v1/completions", {"model": "chat"} | fields)).status == 400
    assert (await gateway.post("/v1/embeddings", {"model": "chat", "input": "a"})).status == 400
    assert len(cloud.predictions) == 1


@either_way
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"offers_stream": False},
        {"offers_stream": False, "output_as_string": True},
        {"stream_errors": [503]},
        {"stream_cuts": [0, 0]},
        {"stream_cuts": [3]},
        {"stream_cuts": [3], "cuts_abruptly": True},
        {"offers_stream": False, "poll_errors": [500, 429], "retry_after": 0},
        {"poll_errors": [404]},
    ],
    ids=str,
)
async def test_the_text_is_exact_however_it_arrives(gateway, cloud, stream, settings):
    tokens = ["\n\n", " a", "  ", "b\nc", "", "\r\n", "d\r", "\u2028é", "data: x", "https://y", "\n"]
    plan(cloud, tokens=tokens, token_delay=0.005, **settings)
    reply = await gateway.chat(stream=stream)
    assert (reply.text, finish_reason(reply), len(cloud.predictions)) == ("".join(tokens), "stop", 1)


async def test_the_token_does_not_go_to_the_streams_host(gateway, cloud):
    await gateway.chat(stream=True)
    (seen,) = cloud.stream_origin_requests
    assert "Authorization" not in seen.headers


@pytest.mark.parametrize("names", [("token_input_count", "token_output_count"), None])
async def test_length_is_reported_with_other_metrics_or_none(gateway, cloud, names):
    plan(cloud, metric_names=names, tokens=["x"] * 200)
    reply = await gateway.chat(model=LLAMA_2)
    assert (reply.text, finish_reason(reply)) == ("x" * 128, "length")  # the model's own default limit
    assert (await gateway.row(reply.id))["usage_estimated"] == (names is None)


@either_way
@pytest.mark.parametrize("offers_stream", [False, True])
@pytest.mark.parametrize("outcome", ["failed", "canceled", "aborted"])
async def test_a_prediction_that_ends_badly_is_an_error_and_not_repeated(
    gateway, cloud, stream, offers_stream, outcome
):
    plan(cloud, outcome=outcome, offers_stream=offers_stream, error=f"out of memory {cloud.token}")
    reply = await gateway.chat(stream=stream)
    assert (reply.status, len(cloud.predictions)) == (502, 1)
    assert (b"out of memory" in reply.body) == (outcome == "failed")
    assert cloud.token.encode() not in reply.body


async def test_a_failure_after_content_ends_the_stream_with_an_error(gateway, cloud):
    plan(cloud, outcome="failed", outcome_after=2)
    reply = await gateway.chat(stream=True)
    assert reply.text == "The capital" and "out of memory" in reply.events[-1]["error"]["message"]
    row = await gateway.row(reply.id)
    assert (row["outcome"], row["response_text"]) == ("truncated", "The capital")


async def test_an_overlong_prompt_is_a_context_error(gateway):
    reply = await gateway.chat(messages=[{"role": "user", "content": "word " * 5000}])
    assert (reply.status, reply.json["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize(
    ("refusal", "status", "sent"), [(429, 200, 2), (500, 502, 1), (503, 502, 1), (402, 502, 1), (422, 400, 1)]
)
async def test_only_a_create_that_was_throttled_is_sent_again(gateway, cloud, refusal, status, sent):
    plan(cloud, create_errors=[refusal], retry_after=0)
    assert ((await gateway.chat()).status, len(creates(cloud))) == (status, sent)


async def test_a_long_wait_in_the_body_is_passed_on(gateway, cloud):
    plan(cloud, create_errors=[429], retry_after=10)
    reply = await gateway.chat()
    assert (reply.status, reply.headers["Retry-After"], len(creates(cloud))) == (429, "10", 1)


async def test_a_wrong_token_is_not_the_clients_401(gateway):
    assert (await gateway.chat(model="locked")).status == 502


@either_way
async def test_a_stop_sequence_cancels_the_rest(gateway, cloud, stream):
    plan(cloud, tokens=["one", ",", " t", "wo", *ENDLESS["tokens"]], token_delay=0.02)
    reply = await gateway.chat(stream=stream, stop=[*"VWXYZ", ", tw"])
    assert (reply.text, finish_reason(reply)) == ("one", "stop")
    assert b"stop_reason" not in reply.body
    await until(lambda: cloud.predictions[0].status == "canceled")


async def test_an_anthropic_client_is_told_which_sequence_stopped_it(gateway):
    body = {"model": LLAMA_2, "max_tokens": 50, "messages": CONVERSATION[1:], "stop_sequences": ["Paris"]}
    reply = (await gateway.post("/v1/messages", body)).json
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "Paris")


@either_way
@pytest.mark.parametrize(
    "settings", [{}, {"offers_stream": False}, {"create_delay": 0.4}, {"cancel_errors": [503]}], ids=str
)
async def test_a_client_that_leaves_cancels_its_prediction(gateway, cloud, stream, settings):
    plan(cloud, **ENDLESS, **settings)
    request = asyncio.create_task(gateway.chat(stream=stream))
    (prediction,) = await until(lambda: cloud.predictions)
    await until(lambda: prediction.output)
    request.cancel()
    await until(lambda: prediction.status == "canceled")
    query = "SELECT outcome FROM attempts WHERE upstream_request_id = ? AND outcome != 'running'"
    assert await until(lambda: gateway.sql(query, prediction.id)) == [{"outcome": "cancelled"}]


async def test_a_slow_prediction_is_cancelled_before_the_next_upstream_is_tried(gateway, cloud, running):
    spare, statuses = running[2], []

    async def note(request, body):
        statuses.append(cloud.predictions[0].status)
        return await spare.default(request, body)

    plan(cloud, start_delay=60)
    spare.script.append(note)
    reply = await gateway.chat(model="hasty", stream=True)
    assert (reply.headers["x-gateway-upstream"], statuses) == ("spare", ["canceled"])
    assert creates(cloud)[0].headers["Cancel-After"] == "5s"


async def test_the_token_and_address_have_defaults(monkeypatch, tmp_path):
    config = b"upstreams: [{name: cloud, type: replicate}]"
    monkeypatch.setenv("REPLICATE_API_TOKEN", "r8_x\n")
    (upstream,) = parse_config(config, "config.yaml", tmp_path).upstreams
    assert (upstream.url, upstream.api_key, upstream.private) == ("https://api.replicate.com", "r8_x", False)
    with pytest.raises(ConfigError, match="must be owner/name"):
        parse_config(config.replace(b"}", b", models: {big: llama}}"), "config.yaml", tmp_path)
    monkeypatch.delenv("REPLICATE_API_TOKEN")
    with pytest.raises(ConfigError, match="REPLICATE_API_TOKEN"):
        parse_config(config, "config.yaml", tmp_path)


async def test_a_stream_address_that_cannot_be_used_leaves_polling(gateway, cloud, monkeypatch):
    monkeypatch.setattr(cloud, "stream_origin", "http://127.0..1")
    assert (await gateway.chat(stream=True)).text == ANSWER
