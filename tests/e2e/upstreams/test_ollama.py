"""The `ollama` upstream: against the real server, and a simulator for what the small model cannot do."""

import asyncio
import json
import math
from itertools import product
from pathlib import Path

import pytest
import pytest_asyncio
from aiohttp import web

from gateway.server.configuration import parse_config
from testbed.harness import HELLO, until
from testbed.scripted import ScriptedUpstream
from testbed.scripted import reply as replying
from testbed.simulators.common import ANSWER
from testbed.simulators.ollama import OllamaSimulator
from testbed.simulators.responses import PLAIN, ResponsesSimulator
from tests.support.faults import trail
from tests.support.launching import FRANCE
from tests.support.simulated import Rig, dropped, finish_reason, reset

pytestmark = pytest.mark.asyncio(loop_scope="module")
either_way = pytest.mark.parametrize("stream", [False, True])

LONG = "word " * 900
AS_OPENAI = {"v1-chat": "smollm", "v1-responses": {"name": "smollm", "api": "responses"}, "v1-vectors": "minilm"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def image(url="data:image/png;base64,AAAA"):
    parts = [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": url}}]
    return [{"role": "user", "content": parts}]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(tmp_path_factory, ollama_url):
    async with Rig() as rig:
        simulator, spare = OllamaSimulator(), ScriptedUpstream()
        spare.url = await rig.serve(spare.app())
        tuned = {"name": "able", "overrides": {"options": {"num_ctx": 9000}, "keep_alive": "1h"}}
        simulated = {"url": await rig.serve(simulator.app()), "models": {"able": "able", "tuned": tuned}}
        upstreams = [
            {"name": "real", "type": "ollama", "url": f"{ollama_url}/v1", "allow": ["smollm*", "minilm*", "absent*"]},
            {"name": "as-openai", "type": "openai", "url": f"{ollama_url}/v1", "models": AS_OPENAI},
            {"name": "simulated", "type": "ollama"} | simulated,
            spare.config("spare", allow=["smollm", "minilm", "absent*"]),
        ]
        folder = tmp_path_factory.mktemp("ollama")
        yield await rig.gateway(folder, upstreams, routing={"cooldown": 0.1, "resume": "never"}), simulator, spare


@pytest.fixture
def gateway(running):
    return running[0]


@pytest.fixture
def ollama(running):
    return reset(running[1], "digest")


async def probed_again(ollama):
    """The second look begins only once the first has been taken in."""
    ollama.requests.clear()
    await until(lambda: sum(request.path == "/api/version" for request in ollama.requests) > 1)


async def test_the_type_alone_is_enough_and_is_not_private():
    (upstream,) = parse_config(b"upstreams: [{name: laptop, type: ollama}]", "file", Path()).upstreams
    assert (upstream.url, upstream.private) == ("http://127.0.0.1:11434", False)


@either_way
async def test_an_overflow_fails_over_where_old_messages_would_be_dropped(gateway, stream):
    history = [{"role": "user", "content": LONG}, {"role": "assistant", "content": "Yes."}, *FRANCE]
    reply = await gateway.chat(model="smollm", messages=history, stream=stream)
    assert await trail(gateway, reply) == [("real", "context_length"), ("spare", "ok")]


async def test_completions_and_embeddings_overflow_too(gateway, running):
    running[2].script += [replying({"choices": [{"text": "a"}]}), replying({"data": [{"embedding": [1.0]}]})]
    completion = await gateway.post("/v1/completions", {"model": "smollm", "prompt": LONG})
    embedding = await gateway.post("/v1/embeddings", {"model": "minilm", "input": LONG})
    for reply in (completion, embedding):
        assert await trail(gateway, reply) == [("real", "context_length"), ("spare", "ok")]


async def test_under_the_type_openai_it_cuts_no_prompt_either(gateway):
    history = [{"role": "user", "content": LONG}, {"role": "assistant", "content": "Yes"}, *HELLO]
    for answer in (
        await gateway.post("/v1/embeddings", {"model": "v1-vectors", "input": LONG}),
        await gateway.chat(model="v1-chat", messages=history, max_tokens=1),
        await gateway.chat(model="v1-responses", messages=history, max_tokens=1),
        await gateway.post("/v1/responses", {"model": "v1-responses", "input": history, "max_output_tokens": 16}),
    ):
        assert (answer.status, answer.json["error"]["code"]) == (400, "context_length_exceeded")
    assert (await gateway.chat(model="v1-chat", max_tokens=1)).status == 200


async def test_an_item_that_cannot_be_translated_is_not_left_out(gateway):
    items = [{"type": "compaction", "encrypted_content": "gAAA"}, *HELLO]
    reply = await gateway.post("/v1/responses", {"model": "v1-responses", "input": items})
    assert (reply.status, await trail(gateway, reply)) == (400, [("as-openai", "unsupported")])


async def test_another_server_can_take_its_place_under_the_type_openai(tmp_path):
    ollama, other = OllamaSimulator().app(), ScriptedUpstream()
    greeting = ["Ollama is running"]

    @web.middleware
    async def replace(request, handler):
        if request.path == "/":
            return web.Response(text=greeting[0])
        if greeting[0]:
            return await handler(request)
        return await other._post(request) if request.path.startswith("/v1/") else web.Response(status=404)

    ollama.middlewares.insert(0, replace)
    async with Rig() as rig:
        other.url = await rig.serve(ollama)
        gateway = await rig.gateway(tmp_path, [other.config()])
        assert ((await gateway.chat(model="able")).status, other.requests) == (200, [])
        greeting[0] = ""
        assert [(await gateway.chat(model="able")).status for _ in range(2)] == [404, 200]


@pytest.mark.parametrize(
    ("root", "api"), [*product((302, 401, 404, 502, "reset", "hang"), ["chat"]), ("reset", "responses")]
)
async def test_another_server_is_not_asked_for_ever_whether_it_is_ollama(tmp_path, root, api):
    other, looks = ResponsesSimulator(), []

    @web.middleware
    async def at_root(request, handler):
        if request.path != "/":
            return await handler(request)
        looks.append(request.path)
        if root == "reset":
            request.transport.abort()
        if root in ("reset", "hang"):
            await asyncio.sleep(1.5)
        return web.Response(status=root if type(root) is int else 200, headers={"Location": "/"})

    app = other.app()
    app.middlewares.append(at_root)
    async with Rig() as rig:
        upstream = {"name": "other", "type": "openai", "url": f"{await rig.serve(app)}/v1", "api_key": other.key}
        gateway = await rig.gateway(tmp_path, [upstream | {"api": api}], timeouts={"total": 1})
        assert [(await gateway.chat(model=PLAIN)).status for _ in range(4)] == [200] * 4
        assert 1 <= len(looks) <= 2


async def test_max_completion_tokens(gateway):
    reply = await gateway.chat(model="smollm", messages=FRANCE, max_completion_tokens=2, temperature=0)
    assert (reply.text, finish_reason(reply), dropped(reply)) == ("The capital", "length", set())


@pytest.mark.parametrize("model", ["absent", "absent and misspelt"])
async def test_an_unknown_model_fails_over(gateway, model):
    assert await trail(gateway, await gateway.chat(model=model)) == [("real", "not_found"), ("spare", "ok")]


async def test_capabilities_are_learned_for_each_model(gateway):
    await gateway.chat(model="smollm", max_tokens=1)
    for fields in ({"tools": [WEATHER]}, {"messages": image()}):
        assert await trail(gateway, await gateway.chat(model="smollm", **fields)) == [("spare", "ok")]
    assert await trail(gateway, await gateway.chat(model="minilm")) == [("real", "unsupported"), ("spare", "ok")]
    listed = {model["id"]: model.get("context_length") for model in (await gateway.get("/v1/models")).json["data"]}
    assert listed["smollm:latest"] == 512 and "minilm:latest" in listed


async def test_what_cannot_be_carried_is_named(gateway):
    fields = {"reasoning_effort": "high", "keep_alive": 0, "options": {"num_ctx": 8}}
    reply = await gateway.chat(model="smollm", max_tokens=0, **fields)
    assert dropped(reply) == {*fields, "max_tokens"} and reply.json["usage"]["completion_tokens"] == 1
    passed_on = await gateway.chat(model="smollm", guided_choice=["yes", "no"])
    assert passed_on.headers["x-gateway-upstream"] == "spare"


async def test_a_clients_mistake_is_a_400(gateway):
    reply = await gateway.chat(model="smollm", min_p="high")
    assert reply.status == 400 and "min_p" in reply.json["error"]["message"]


async def test_json_object(gateway):
    asked = [{"role": "user", "content": "Give the capital of France as short JSON."}]
    reply = await gateway.chat(model="smollm", messages=asked, response_format={"type": "json_object"}, max_tokens=3)
    assert reply.text.startswith("{")


async def test_messages_clients_learn_which_stop_sequence_matched(gateway):
    sent = {"model": "smollm", "messages": FRANCE, "max_tokens": 20, "temperature": 0, "stop_sequences": [" Fra"]}
    message = (await gateway.post("/v1/messages", sent)).json
    assert (message["content"][0]["text"], message["stop_sequence"]) == ("The capital of", " Fra")


async def test_completions_with_several_prompts_echo_and_logprobs(gateway):
    sent = {"model": "smollm", "prompt": ["a b c", "1 2 3"], "max_tokens": 2, "temperature": 0}
    echoed = (await gateway.post("/v1/completions", sent | {"echo": True})).json
    assert [choice["text"] for choice in echoed["choices"]] == ["a b c d e", "1 2 3 4"]
    assert echoed["usage"]["completion_tokens"] == 4
    logprobs = (await gateway.post("/v1/completions", sent | {"logprobs": 0})).json["choices"][0]["logprobs"]
    assert (logprobs["tokens"], logprobs["text_offset"]) == ([" d", " e"], [5, 7])


async def test_embeddings(gateway):
    reply = await gateway.openai().embeddings.create(model="minilm", input=["a cat", "a kitten", "taxes"])
    cat, kitten, taxes = (item.embedding for item in reply.data)
    assert len(cat) == 384 and math.dist(cat, kitten) < math.dist(cat, taxes) and reply.usage.prompt_tokens == 11


@either_way
async def test_thinking_and_parallel_tool_calls(gateway, ollama, stream):
    calls = [{"function": {"name": "weather", "arguments": {"city": city}}} for city in ("Oslo", "Rome")]
    ollama.messages[:] = [{"thinking": "Two cities."}, {"tool_calls": calls[:1]}, {"tool_calls": calls[1:]}]
    reply = await gateway.chat(model="able", tools=[WEATHER], reasoning_effort="low", stream=stream)
    said = [choice["delta"] for choice in reply.choices] if stream else [reply.json["choices"][0]["message"]]
    made = [call for message in said for call in message.get("tool_calls", ())]
    assert [json.loads(call["function"]["arguments"])["city"] for call in made] == ["Oslo", "Rome"]
    assert len({call["id"] for call in made}) == 2 and said[0]["reasoning"] == "Two cities."
    assert (finish_reason(reply), dropped(reply)) == ("tool_calls", set())
    assert (ollama.prompts[0]["tools"], ollama.prompts[0]["think"]) == ([WEATHER], "low")


async def test_history_with_images_thinking_and_results(gateway, ollama):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        *image(),
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Snow"},
    ]
    assert (await gateway.chat(model="able", messages=messages, stop="END")).text == ANSWER
    own_call = {"id": "c1", "function": {"index": 0, "name": "weather", "arguments": {"city": "Oslo"}}}
    assert ollama.prompts[0]["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Look", "images": ["AAAA"]},
        {"role": "assistant", "content": "", "thinking": "Hm.", "tool_calls": [own_call]},
        {"role": "tool", "content": "Snow", "tool_call_id": "c1", "tool_name": "weather"},
    ]
    assert ollama.prompts[0]["options"]["stop"] == ["END", "<|end|>"]


async def test_wishes_about_tools_that_it_cannot_grant_are_named(gateway, ollama):
    bounded = {"name": "weather", "strict": True, "parameters": {"properties": {"days": {"maximum": 7}}}}
    choice = {"type": "function", "function": {"name": "weather"}}
    tools = [{"type": "function", "function": bounded}, CLOCK]
    reply = await gateway.chat(model="able", tools=tools, tool_choice=choice, parallel_tool_calls=False)
    assert dropped(reply) == {"tool_choice", "parallel_tool_calls", "tools.strict", "tools.parameters"}
    assert dropped(await gateway.chat(model="able", tools=tools, tool_choice="none")) == set()
    assert [len(body.get("tools", ())) for body in ollama.prompts] == [1, 0]


async def test_an_image_by_address_is_not_sent(gateway, ollama):
    reply = await gateway.chat(model="able", messages=image("https://images.example/cat.png"))
    assert reply.json["error"]["code"] == "unsupported_feature" and not ollama.prompts


async def test_the_operators_options_and_a_suffix(gateway, ollama):
    reply = await gateway.post("/v1/completions", {"model": "tuned", "prompt": "a", "suffix": "z", "top_k": 3})
    (sent,) = ollama.prompts
    assert (sent["options"], sent["keep_alive"], sent["suffix"]) == ({"num_ctx": 9000, "top_k": 3}, "1h", "z")
    assert "raw" not in sent and dropped(reply) == set()


@pytest.mark.parametrize("ending", [None, {"error": "the runner has stopped"}, {"done": True}, {"message": 5}])
async def test_a_stream_that_breaks_off_never_looks_whole(gateway, ollama, ending):
    ollama.ending = ending
    reply = await gateway.chat(model="able", stream=True)
    assert reply.text == ANSWER and (await gateway.row(reply.id))["outcome"] == "truncated"


async def test_a_replaced_model_is_described_afresh(gateway, ollama):
    assert (await gateway.chat(model="able", messages=image())).status == 200
    ollama.digest, ollama.capabilities = "2" * 64, ["completion"]
    await probed_again(ollama)
    assert (await gateway.chat(model="able", messages=image())).status == 400 and not ollama.prompts
    ollama.digest = "3" * 64
    await probed_again(ollama)


async def test_a_release_that_ignores_truncate_gets_no_prompt(gateway, ollama):
    ollama.version = "0.12.5"
    await probed_again(ollama)
    reply = await gateway.chat(model="able", messages=HELLO)
    assert "older than Ollama 0.12.6" in reply.json["error"]["message"] and not ollama.prompts
    await probed_again(reset(ollama, "digest"))


async def test_the_probe_names_a_model_that_is_not_installed(gateway, ollama_url, tmp_path):
    upstream = {"name": "real", "type": "ollama", "url": ollama_url, "models": {"a": "smollm", "b": "misspelt"}}
    (tmp_path / "config.yaml").write_text(json.dumps({"upstreams": [upstream]}))
    result = await gateway.command("check", "--probe", "--config", tmp_path / "config.yaml")
    assert result.returncode and "the model 'misspelt' does not exist" in result.stdout


@pytest.mark.parametrize("version", ["0.24.0", "0.33.0"])
async def test_an_overflow_is_known_in_each_releases_words(gateway, ollama, version):
    ollama.version, ollama.context = version, 10
    reply = await gateway.chat(model="able")
    assert (reply.json["error"]["code"], b"\\" in reply.body) == ("context_length_exceeded", False)


async def test_an_effort_is_fitted_to_the_release_and_to_the_template(gateway, ollama):
    ollama.version, ollama.digest = "0.33.0", "a" * 64
    await probed_again(ollama)
    assert not dropped(await gateway.chat(model="able", reasoning_effort="max"))
    ollama.efforts = ["xhigh", "medium", "low"]
    replies = [await gateway.chat(model="able", reasoning_effort=effort) for effort in ("high", "high", "xhigh")]
    assert [body["think"] for body in ollama.prompts] == ["max", "high", "medium", "medium", True]
    assert [dropped(reply) for reply in replies] == [{"reasoning_effort"}, {"reasoning_effort"}, set()]
    ollama.version, ollama.digest = "0.24.0", "b" * 64  # so that other tests meet a model of which nothing is learnt
    await probed_again(ollama)
