"""The TGI simulator earns its trust: Hugging Face's client works against it, and it answers as the recordings do."""

import asyncio
import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp
import pytest
from huggingface_hub import AsyncInferenceClient, InferenceClient
from huggingface_hub.errors import GenerationError, OverloadedError, ValidationError

from testbed.harness import url_of
from testbed.simulators.common import ANSWER, ANSWER_TOKENS
from testbed.simulators.tgi import TgiSimulator
from tests.support import recordings
from tests.support.recordings import shape

ROOT = Path(__file__).resolve().parents[2]
CHAT_ROUTE = "/v1/chat/completions"
CHAT = {"model": "tgi", "messages": [{"role": "user", "content": "Capital of France?"}]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}]
TGI_VERSIONS = ["2.0.0", "2.0.1", "2.0.2", "2.0.4", "2.1.0", "2.2.0", "2.3.0", "2.4.0", "3.0.0", "3.2.0", "3.3.7"]


async def data_events(response: aiohttp.ClientResponse) -> list:
    assert response.status == 200
    lines = [line[5:].strip() for line in (await response.text()).split("\n") if line.startswith("data:")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


class TestTgi:
    @pytest.fixture
    def simulator(self):
        return TgiSimulator()

    @pytest.fixture
    async def http(self, simulator, aiohttp_client):
        return await aiohttp_client(simulator.app())

    @pytest.fixture
    async def sdk(self, http):
        async with AsyncInferenceClient(url_of(http), api_key="secret") as client:
            yield client

    @pytest.fixture
    def stream_chat(self, http):
        async def stream_chat(**fields):
            return await data_events(await http.post(CHAT_ROUTE, json=CHAT | {"stream": True} | fields))

        return stream_chat

    @pytest.mark.parametrize("version", TGI_VERSIONS)
    async def test_sdk_generates_and_chats(self, simulator, sdk, version):
        simulator.version, simulator.api_key = version, "secret"
        assert await sdk.text_generation("Hi") == ANSWER
        events = [event async for event in await sdk.text_generation("Hi", stream=True, details=True)]
        assert [event.token.text for event in events] == [*ANSWER_TOKENS, "</s>"]
        assert (events[-1].generated_text, events[-1].details.finish_reason) == (ANSWER, "eos_token")

        assert (await sdk.chat_completion(**CHAT)).choices[0].message.content == ANSWER
        chunks = [chunk async for chunk in await sdk.chat_completion(**CHAT, stream=True)]
        leak = "</s>" if version < "2.0.2" else ""
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER + leak

    async def test_blocking_sdk_calls_a_tool(self, http):
        with InferenceClient(url_of(http), api_key="secret") as client:
            reply = await asyncio.to_thread(client.chat_completion, **CHAT, tools=TOOLS, tool_choice="required")
        function = reply.choices[0].message.tool_calls[0].function
        assert (function.name, json.loads(function.arguments)) == ("weather", {"city": "Paris"})

    @pytest.mark.parametrize(
        ("fault", "options", "error"),
        [
            (None, {"top_p": 1.0}, ValidationError),
            ("overloaded", {}, OverloadedError),
            ("generation", {}, GenerationError),
        ],
    )
    async def test_sdk_finds_errors_inside_a_200(self, simulator, sdk, fault, options, error):
        simulator.fault = fault
        stream = await sdk.text_generation("Hi", stream=True, **options)
        with pytest.raises(error):
            await anext(stream)

    @pytest.mark.parametrize(
        ("parameters", "complaint"),
        [
            ({"temperature": 0}, "`temperature`"),
            ({"top_p": 1}, "`top_p`"),
            ({"frequency_penalty": 3}, "`frequency_penalty`"),
            ({"stop": list("abcde")}, "up to 4"),
            ({"stop": None}, "deserialize"),
            ({"seed": -1}, "deserialize"),
            ({"best_of": 2}, "sampling"),
            ({"max_new_tokens": 100}, "must be <= 100"),
            ({"grammar": {"type": "json", "value": {}}}, "properties"),
        ],
    )
    async def test_generate_refuses(self, simulator, http, parameters, complaint):
        simulator.limits.max_total_tokens = 100
        response = await http.post("/generate", json={"inputs": "Hi", "parameters": parameters})
        assert response.status == 422
        assert complaint in await response.text()

    @pytest.mark.parametrize(
        ("fields", "refusing", "accepting"),
        [
            ({"temperature": 0}, "2.0.1", "2.0.2"),
            ({"model": None}, "2.1.0", "2.2.0"),
            ({"tools": TOOLS, "tool_choice": "required"}, "2.4.0", "2.4.1"),
            ({"max_tokens": 5000}, "3.1.0", "3.1.1"),
            ({"response_format": {"type": "text"}}, "2.1.0", "2.0.4"),
            ({"response_format": {"type": "json_schema", "value": {"schema": {"properties": {}}}}}, "3.2.0", "3.3.0"),
            ({"top_p": 1}, "3.3.7", None),
            ({"presence_penalty": -2}, "3.3.7", None),
            ({"stop": "x"}, "3.3.7", None),
            ({"logit_bias": {"1": 1}}, "3.3.7", None),
            ({"response_format": {"type": "json_object"}}, "3.3.7", None),
        ],
    )
    async def test_chat_refusals_follow_the_version(self, simulator, http, fields, refusing, accepting):
        simulator.version = refusing
        assert (await http.post(CHAT_ROUTE, json=CHAT | fields)).status == 422
        simulator.version = accepting or refusing
        assert (await http.post(CHAT_ROUTE, json=CHAT | (fields if accepting else {}))).status == 200

    async def test_chat_stream_errors_follow_the_version(self, simulator, stream_chat):
        message = "Input validation error: `top_p` must be > 0.0 and < 1.0"
        for simulator.version, expected in {
            "2.1.0": [{"error": message, "error_type": "validation"}],
            "2.4.0": ["[DONE]"],
            "2.4.1": [{"error": {"message": message, "http_status_code": 422}}, "[DONE]"],
        }.items():
            assert await stream_chat(top_p=1) == expected

    async def test_missing_template_and_key_are_refused_even_when_streaming(self, simulator, http):
        simulator.has_chat_template = False
        response = await http.post(CHAT_ROUTE, json=CHAT | {"stream": True})
        assert (response.status, (await response.json())["error_type"]) == (422, "template_error")
        simulator.api_key = "secret"
        response = await http.post(CHAT_ROUTE, json=CHAT | {"stream": True})
        assert (response.status, await response.read()) == (401, b"")

    @pytest.mark.parametrize(("stop", "text"), [("al of", "The capital of"), ("Fra", ANSWER)])
    async def test_stop_stays_in_the_text_and_is_missed_mid_token(self, sdk, stop, text):
        assert await sdk.text_generation("Hi", stop=[stop]) == text

    async def test_leaving_frees_the_only_slot(self, simulator, http):
        simulator.limits.max_concurrent_requests, simulator.start_delay, simulator.keep_alive_interval = 1, 60, 0.01
        response = await http.post("/generate_stream", json={"inputs": "Hi"})
        assert await response.content.readline() == b":\n"
        assert (await http.post("/generate", json={"inputs": "Hi"})).status == 429
        response.close()
        async with asyncio.timeout(5):
            while simulator.active:
                await asyncio.sleep(0.01)
        assert simulator.generations[0].abandoned

    async def test_stream_can_end_early(self, simulator, stream_chat):
        simulator.fault, simulator.fault_after = "eof", 2
        assert [event["choices"][0]["finish_reason"] for event in await stream_chat()] == [None, None]
        simulator.fault = "cut"
        with pytest.raises(aiohttp.ClientPayloadError):
            await stream_chat()

    @pytest.mark.parametrize("version", ["2.0.0", "3.3.7"])
    async def test_plain_replies_are_as_recorded(self, simulator, http, version):
        simulator.version = version
        schemas = recordings.load(f"tgi/v{version}/openapi.json")["components"]["schemas"]
        assert (await (await http.get("/info")).json()).keys() == schemas["Info"]["properties"].keys()
        spans = await (await http.post("/tokenize", json={"inputs": "Hi"})).json()
        assert spans[0].keys() == schemas["SimpleToken"]["properties"].keys()

        parameters = {"details": True, "decoder_input_details": True, "stop": [" of"], "do_sample": True}
        reply = await (await http.post("/generate", json={"inputs": "Hi", "parameters": parameters})).json()
        recorded = recordings.load(f"tgi/v{version}/generate_stop_sequence.json")
        del recorded["details"]["prefill"][:1]  # the first token has no probability
        assert shape(reply) == shape(recorded)

        simulator.tool_arguments = {"format": "celsius", "location": "Paris", "num_days": 1}
        for name, fields in {"chat": {"max_tokens": 2}, "chat_tools": {"tools": TOOLS, "tool_choice": "auto"}}.items():
            reply = await (await http.post(CHAT_ROUTE, json=CHAT | fields)).json()
            recorded = recordings.load(f"tgi/v{version}/{name}.json")
            assert shape(reply) == shape(recorded)
            assert reply["object"] == recorded["object"]
            assert reply["choices"][0]["finish_reason"] == recorded["choices"][0]["finish_reason"]

    async def test_streams_are_as_recorded(self, simulator, stream_chat):
        simulator.tokens = ["OK", "!"]
        *chunks, _ = await stream_chat(stream_options={"include_usage": True})
        assert [*map(shape, chunks)] == [*map(shape, recordings.load("tgi/v3.3.7/chat_stream_usage.json"))]

        *chunks, _ = await stream_chat(tools=TOOLS)
        recorded = recordings.load("tgi/v3.3.7/chat_tools_stream.json")
        assert [shape(chunks[0]), shape(chunks[-1])] == [shape(recorded[0]), shape(recorded[-1])]

        simulator.version = "2.0.0"
        last = (await stream_chat(tools=TOOLS, tool_choice="auto"))[-1]
        assert shape(last) == shape(recordings.load("tgi/v2.0.0/chat_tools_stream_last_chunk.json"))

    @pytest.mark.parametrize("by_path", [False, True])
    async def test_stands_in_for_the_launcher(self, tmp_path, by_path):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        program = [ROOT / "testbed/simulators/tgi.py"] if by_path else ["-m", "testbed.simulators.tgi"]
        options = f"--model-id a/b --hostname 127.0.0.1 --port {port} --quantize awq --max-total-tokens 512".split()
        process = await asyncio.create_subprocess_exec(
            sys.executable, *program, *options, cwd=tmp_path if by_path else ROOT, env=os.environ | {"API_KEY": "k"}
        )
        try:
            async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session, asyncio.timeout(30):
                info = None
                while info is None:
                    await asyncio.sleep(0.05)
                    with suppress(aiohttp.ClientConnectorError):
                        info = await (await session.get("/info")).json()
                assert (info["model_id"], info["max_input_tokens"], info["max_total_tokens"]) == ("a/b", 511, 512)
                assert (await session.post("/generate", json={"inputs": "Hi"})).status == 401
        finally:
            process.terminate()
            await process.wait()
