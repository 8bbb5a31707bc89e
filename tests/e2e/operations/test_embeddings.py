"""/v1/embeddings, with a real model under llama-server and gpt4all, and with servers that ignore parameters."""

import base64
import importlib.util
import json
import math
import struct

import pytest

from testbed.harness import HELLO
from testbed.provision import embedding_model, llama_server, small_model
from testbed.scripted import reply
from tests.support.launching import states_of

TEXTS = ["a cat", "a kitten", "tax law"]
VECTOR = [3.0, 4.0, 12.0]


def packed(vector):
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def similarity(one, other):
    return sum(a * b for a, b in zip(one, other, strict=True))


@pytest.mark.parametrize("kind", ["llamacpp", "gpt4all"])
async def test_a_real_model(start_gateway, kind):
    if kind == "gpt4all" and not importlib.util.find_spec("gpt4all"):
        pytest.skip("no gpt4all for this platform")
    model = {"file": str(embedding_model()), "embeddings": True, "context_size": 512, "threads": 1}
    launch = {"command": str(llama_server())} if kind == "llamacpp" else {}
    gateway = await start_gateway({"name": "local", "type": kind, "launch": launch, "models": {"mini": model}})
    create = gateway.openai().embeddings.create

    several = await create(model="mini", input=TEXTS)  # the client asks for base64
    cat, kitten, law = (item.embedding for item in several.data)
    assert (several.model, [item.index for item in several.data], len(cat)) == ("mini", [0, 1, 2], 384)
    assert similarity(cat, kitten) > similarity(cat, law) + 0.2

    row = await gateway.row()
    assert (row["outcome"], row["prompt_tokens"], row["usage_estimated"]) == ("ok", several.usage.prompt_tokens, 0)
    assert [each["text"] for each in gateway.sql("SELECT text FROM messages ORDER BY position")] == TEXTS
    assert all("embedding" not in item for item in json.loads(row["response_json"])["data"])

    (one,) = (await create(model="mini", input="a cat", encoding_format="float")).data
    assert one.embedding == pytest.approx(cat, abs=1e-3)
    (short,) = (await create(model="mini", input="a cat", dimensions=64)).data
    assert short.embedding == pytest.approx([number / math.hypot(*cat[:64]) for number in cat[:64]], abs=1e-2)

    long = await gateway.post("/v1/embeddings", {"model": "mini", "input": "word " * 600})
    if kind == "llamacpp":
        assert (long.status, long.json["error"]["code"]) == (400, "context_length_exceeded"), long.body
    else:
        assert long.json["usage"]["prompt_tokens"] >= 600
    chat = await gateway.chat(model="mini")
    assert (chat.status, "embeddings" in chat.json["error"]["message"]) == (400, True), chat.body


async def test_what_a_server_ignores_is_done_by_the_gateway_or_named(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config(), routing={"retries": 0})

    async def ask(sent, **fields):
        upstream.script.append(reply({"data": [{"embedding": each} for each in sent]}))
        return await gateway.post("/v1/embeddings", {"model": "m", "input": "text"} | fields)

    for sent in (VECTOR, packed(VECTOR)):
        for fields, expected, dropped in [
            ({}, VECTOR, None),
            ({"encoding_format": "base64"}, packed(VECTOR), None),
            ({"dimensions": 3, "input": [7, 8]}, VECTOR, None),
            ({"dimensions": 2}, [0.6, 0.8], None),
            ({"dimensions": 2, "encoding_format": "base64"}, packed([0.6, 0.8]), None),
            ({"dimensions": 4}, VECTOR, "dimensions"),
        ]:
            answer = await ask([sent], **fields)
            assert answer.json["data"][0]["embedding"] == expected
            assert answer.headers.get("x-gateway-dropped-params") == dropped
    assert (await ask([[0, 0, 1]], dimensions=2)).json["data"][0]["embedding"] == [0, 0]

    for sent, fields in [
        ([VECTOR], {"input": ["one", "two"]}),
        (["not base64"], {}),
        (["AAA="], {}),
        ([[VECTOR, VECTOR]], {"encoding_format": "base64"}),
        ([[1e300]], {"encoding_format": "base64"}),
        ([["a", "b"]], {"dimensions": 1}),
    ]:
        assert (await ask(sent, **fields)).status == 502


@pytest.mark.parametrize("context", [{}, {"args": ["-c", "1024", "--pooling", "mean"]}])
async def test_a_launched_model_takes_inputs_as_long_as_its_context(start_gateway, context):
    model = {"file": str(small_model()), "embeddings": True, "threads": 1, "args": ["--pooling", "mean"]} | context
    launch = {"command": str(llama_server())}
    gateway = await start_gateway({"name": "box", "type": "llamacpp", "launch": launch, "models": {"long": model}})
    counted = await gateway.post("/v1/messages/count_tokens", {"model": "long", "messages": HELLO})
    assert counted.status == 200 and await states_of(gateway) == {"long": "unloaded"}
    answer = await gateway.post("/v1/embeddings", {"model": "long", "input": "word " * 520})
    assert answer.status == 200 and answer.json["usage"]["prompt_tokens"] > 512, answer.body
