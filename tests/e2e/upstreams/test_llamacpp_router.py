"""A real llama-server in router mode, and what the gateway mends in its completions, tools and counts."""

import json
import urllib.request

import pytest
import pytest_asyncio

from testbed.llama_router import running_llama_router
from testbed.provision import small_model
from testbed.scripted import ScriptedUpstream
from tests.contract.test_dialects_everywhere import TOOL_TEMPLATE
from tests.support.faults import trail
from tests.support.launching import FRANCE
from tests.support.schemas import validate
from tests.support.simulated import Rig, dropped

pytestmark = pytest.mark.asyncio(loop_scope="module")
either_way = pytest.mark.parametrize("stream", [False, True])


def tool(**properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": "weather", "parameters": parameters}}


@pytest.fixture(scope="module")
def router_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    (folder / "tools.jinja").write_text(TOOL_TEMPLATE)
    shared = {"model": small_model(), "threads": 1}
    presets = {
        "plain": shared | {"ctx-size": 512},
        "able": shared | {"ctx-size": 768, "chat-template-file": folder / "tools.jinja"},
        "idle": shared | {"ctx-size": 256},
    }
    with running_llama_router(folder, presets) as url:
        yield url


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def gateway(tmp_path_factory, router_url):
    async with Rig() as rig:
        spare = ScriptedUpstream()
        spare.url = await rig.serve(spare.app())
        upstreams = [{"name": "router", "type": "llamacpp", "url": router_url}, spare.config("spare")]
        yield await rig.gateway(tmp_path_factory.mktemp("gateway"), upstreams, routing={"cooldown": 0.2})


def complete(gateway, **fields):
    sent = {"model": "able", "prompt": "a b c", "max_tokens": 2, "temperature": 0} | fields
    return gateway.post("/v1/completions", sent)


async def test_an_unknown_model_fails_over(gateway):
    assert await trail(gateway, await gateway.chat(model="absent")) == [("router", "not_found"), ("spare", "ok")]


async def test_capabilities_are_per_model(gateway):
    asked = {"tools": [tool(city={"type": "string"})], "max_tokens": 1}
    assert await trail(gateway, await gateway.chat(model="able", **asked)) == [("router", "ok")]
    first, second = await gateway.chat(model="plain", **asked), await gateway.chat(model="plain", **asked)
    assert await trail(gateway, first) == [("router", "unsupported"), ("spare", "ok")]
    assert await trail(gateway, second) == [("spare", "ok")]
    listing = await gateway.get("/v1/models")
    lengths = {model["id"]: model.get("context_length") for model in listing.json["data"]}
    assert (lengths["plain"], lengths["able"], lengths["idle"]) == (512, 768, None)
    assert b".gguf" not in listing.body and b"--" not in listing.body


async def test_listing_and_counting_load_no_model(gateway, router_url):
    await gateway.get("/v1/models")
    counted = await gateway.post("/v1/messages/count_tokens", {"model": "idle", "messages": FRANCE})
    assert counted.json["input_tokens"] > 0 and await trail(gateway, counted) == [("router", "unsupported")]
    with urllib.request.urlopen(f"{router_url}/v1/models") as response:
        states = {model["id"]: model["status"]["value"] for model in json.load(response)["data"]}
    assert states["idle"] == "unloaded"


async def test_the_count_is_that_of_the_prompt_which_is_sent(gateway):
    use = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi."}, {"type": "text", "text": "Is it cold?"}]},
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Snow"}]},
    ]
    tools = [{"name": "weather", "description": "Says it.", "input_schema": {"type": "object"}}]
    sent = {"model": "able", "system": "Be brief.", "messages": messages, "tools": tools}
    answered = await gateway.post("/v1/messages", sent | {"max_tokens": 1})
    counted = await gateway.post("/v1/messages/count_tokens", sent)
    assert counted.json == {"input_tokens": (await gateway.row(answered.id))["prompt_tokens"]}
    assert await trail(gateway, counted) == [("router", "ok")]


async def test_a_tool_with_a_pattern_that_the_server_cannot_read(gateway):
    tools = [tool(city={"type": "string", "pattern": "[A-Z][a-z]+", "maxLength": 6})]
    question = [{"role": "user", "content": "Weather in Paris? Reply only with <tool_call>"}]
    asked = {"messages": question, "tools": tools, "tool_choice": "required", "temperature": 0, "max_tokens": 80}
    reply = await gateway.chat(model="able", parallel_tool_calls=False, **asked)
    assert (reply.headers["x-gateway-upstream"], dropped(reply)) == ("router", {"tools.pattern"})
    (call,) = reply.json["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]).keys() == {"city"}


@pytest.mark.parametrize(
    ("pattern", "named"),
    [(r"^[a-z]+\.txt$", set()), *((each, {"tools.pattern"}) for each in ("^[A-Z]", r"^\w+$", r"^[a-z\-]+$"))],
)
async def test_only_a_pattern_that_it_cannot_read_is_moved(gateway, pattern, named):
    tools = [tool(pattern={"type": "array", "items": {"anyOf": [{"type": "string", "pattern": pattern}]}})]
    reply = await gateway.chat(model="able", tools=tools, max_tokens=1)
    assert (reply.headers["x-gateway-upstream"], dropped(reply)) == ("router", named)


@either_way
async def test_echo(gateway, stream):
    reply = await complete(gateway, prompt=["a b c", "1 2 3"], n=2, echo=True, stream=stream)
    texts = [""] * 4
    for choice in reply.choices if stream else reply.json["choices"]:
        texts[choice["index"]] += choice["text"]
    assert texts == ["a b c d e", "a b c d e", "1 2 3 4", "1 2 3 4"]


@pytest.mark.parametrize("count", [0, 2])
async def test_logprobs_have_the_shape_of_a_completions(gateway, count):
    whole = (await complete(gateway, logprobs=count)).json
    validate("CreateCompletionResponse", whole)
    logprobs = whole["choices"][0]["logprobs"]
    assert (logprobs["tokens"], logprobs["text_offset"]) == ([" d", " e"], [5, 7])
    assert [len(top) for top in logprobs["top_logprobs"]] == [count or 1] * 2
    pieces = (await complete(gateway, logprobs=count, stream=True)).choices
    assert [piece["logprobs"]["text_offset"] for piece in pieces if piece["text"]] == [[5], [7]]


@pytest.mark.parametrize("fields", [{"suffix": " z"}, {"echo": True, "logprobs": 1}])
async def test_what_its_completions_would_ignore_passes_it_over(gateway, fields):
    assert (await trail(gateway, await complete(gateway, **fields)))[0] == ("router", "unsupported")


async def test_the_probe_names_a_model_that_the_router_lacks(gateway, router_url, tmp_path):
    upstream = {"name": "router", "type": "llamacpp", "url": router_url, "models": {"a": "idle", "b": "misspelt"}}
    (tmp_path / "config.yaml").write_text(json.dumps({"upstreams": [upstream]}))
    result = await gateway.command("check", "--probe", "--config", tmp_path / "config.yaml")
    assert result.returncode and "the model 'misspelt' does not exist" in result.stdout
