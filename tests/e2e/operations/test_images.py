"""Image generation, and which upstreams the audio and image routes may reach."""

import asyncio
import base64
import json
import random

import openai
import pytest

from gateway.config.load import ConfigError
from gateway.server.configuration import parse_config
from testbed.harness import HELLO, until
from testbed.scripted import after, reply
from tests.support.media import all_stored, described, form, logged_parts, logged_prompt

PNG = b"\x89PNG\r\n\x1a\n" + random.Random(1).randbytes(900_000)
ENCODED = base64.b64encode(PNG).decode()
IMAGES = {"created": 1, "data": [{"b64_json": ENCODED, "revised_prompt": "A red fox"}]}
DRAW = "/v1/images/generations"


async def test_images_pass_and_only_their_hashes_are_kept(scripted, start_gateway):
    finish = asyncio.Event()
    upstream = await scripted(default=reply(IMAGES))
    gateway = await start_gateway(
        upstream.config(models={"painter": {"name": "dall-e-3", "price": {"per_image": 2}}}),
        keys=[{"name": "a", "key": "key-of-a"}, {"name": "b", "key": "key-of-b", "budget": {"day": 5}}],
    )
    generate = gateway.openai("key-of-a").images.generate
    made = await generate(model="painter", prompt="A fox", response_format="b64_json")
    assert made.data[0].b64_json == ENCODED
    assert upstream.requests[0].body == {"model": "dall-e-3", "prompt": "A fox", "response_format": "b64_json"}
    row = await gateway.row()
    assert (logged_prompt(gateway, row), row["cost"]) == ("A fox", 2)
    image = {"type": "image", "image": described(PNG, "image/png")}
    assert logged_parts(row) == [[{"type": "text", "text": "A red fox"}, image]]

    upstream.script = [reply({"data": [{"url": "https://images.example/a.png?signature=secret"}]})]
    fewer = await gateway.post(DRAW, {"model": "painter", "prompt": "A fox", "n": 2}, "key-of-a")
    assert fewer.json["data"][0]["url"].endswith("secret") and fewer.headers["x-gateway-dropped-params"] == "n"
    assert logged_parts(await gateway.row())[0][0]["image"] == {"url": "https://images.example/a.png"}

    with pytest.raises(openai.BadRequestError, match="cannot be streamed"):
        await generate(model="painter", prompt="A", stream=True, extra_body={"a": [f"data:image/png;base64,{ENCODED}"]})
    assert json.loads((await gateway.row())["request_json"])["a"] == [described(PNG, "image/png")]
    assert ENCODED[5000:5064].encode() not in all_stored(gateway)

    # Three images are reserved for, which leaves no room while they are made.
    upstream.script, asked = [after(finish, reply(IMAGES))], len(upstream.requests)
    three = asyncio.create_task(gateway.post(DRAW, {"model": "painter", "prompt": "A fox", "n": 3}, "key-of-b"))
    await until(lambda: len(upstream.requests) > asked)
    assert (await gateway.post(DRAW, {"model": "painter", "prompt": "A fox"}, "key-of-b")).status == 429
    finish.set()
    assert (await gateway.row((await three).id))["cost"] == 2


async def test_an_outside_upstream_gets_audio_and_images_only_for_names_in_the_file(scripted, start_gateway):
    upstream = await scripted(default=reply({"text": "Hi"} | IMAGES))
    gateway = await start_gateway(
        upstream.config("outside", allow=["any*", "priced*"], prices={"priced*": {}}, models={"named": {}}),
        upstream.config("inside", allow=["own*"], private=True),
    )
    for model, status in {"any": 404, "priced-1": 200, "named": 200, "own": 200}.items():
        assert (await gateway.post(DRAW, {"model": model, "prompt": "A fox"})).status == status
        for route in ("transcriptions", "translations"):
            assert (await gateway.post(f"/v1/audio/{route}", form(model=model))).status == status
    refused = await gateway.post("/v1/audio/speech", {"model": "any", "input": "Hi"})
    assert "only for names in its `models` or `prices`" in refused.json["error"]["message"]
    assert "any" not in {seen.body["model"] for seen in upstream.requests}


async def test_a_default_format_is_sent_and_a_chat_with_that_model_is_refused(scripted, start_gateway):
    upstream = await scripted(default=reply(IMAGES))
    gateway = await start_gateway(upstream.config(models={"draw": {"defaults": {"response_format": "b64_json"}}}))
    assert (await gateway.post(DRAW, {"model": "draw", "prompt": "A fox"})).status == 200
    for refused in (
        await gateway.chat(model="draw"),
        await gateway.post("/v1/completions", {"model": "draw", "prompt": "A fox"}),
        await gateway.post("/v1/messages", {"model": "draw", "messages": HELLO, "max_tokens": 9, "stream": True}),
    ):
        assert refused.status == 400 and "is for audio or images" in refused.json["error"]["message"]
    assert [seen.body["response_format"] for seen in upstream.requests] == ["b64_json"]

    models = {"chat": {"defaults": {"response_format": "json_object"}}}
    with pytest.raises(ConfigError, match="must be an object"):
        parse_config(json.dumps({"upstreams": [upstream.config(models=models)]}).encode(), "file", gateway.folder)
