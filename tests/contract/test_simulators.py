"""The simulators earn their trust: the vendors' clients work against them, and they answer as the recordings do."""

import asyncio
import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp
import pytest
import replicate
from aiohttp.test_utils import TestClient
from huggingface_hub import AsyncInferenceClient, InferenceClient
from huggingface_hub.errors import GenerationError, OverloadedError, ValidationError
from replicate.exceptions import ModelError, ReplicateError

from testbed.simulators.common import ANSWER, ANSWER_TOKENS
from testbed.simulators.replicate import ReplicateSimulator
from testbed.simulators.tgi import TgiSimulator
from tests.support import recordings

ROOT = Path(__file__).resolve().parents[2]
LLAMA_2, LLAMA_3 = "meta/llama-2-70b-chat", "meta/meta-llama-3-8b-instruct"
PROMPT = {"prompt": "Capital of France?"}
CHAT_ROUTE = "/v1/chat/completions"
CHAT = {"model": "tgi", "messages": [{"role": "user", "content": "Capital of France?"}]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}]
TGI_VERSIONS = ["2.0.0", "2.0.1", "2.0.2", "2.0.4", "2.1.0", "2.2.0", "2.3.0", "2.4.0", "3.0.0", "3.2.0", "3.3.7"]


def origin(client: TestClient) -> str:
    return str(client.make_url("")).rstrip("/")


def shape(value):
    """Keys and types. Nulls are dropped, since recordings made through a client show absent fields as null."""
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items() if item is not None and key != "input"}
    if isinstance(value, list):
        return [shape(item) for item in value[:1]]
    return type(value).__name__


async def data_events(response: aiohttp.ClientResponse) -> list:
    assert response.status == 200
    lines = [line[5:].strip() for line in (await response.text()).split("\n") if line.startswith("data:")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


class TestReplicate:
    @pytest.fixture
    def simulator(self):
        return ReplicateSimulator()

    @pytest.fixture
    async def http(self, simulator, aiohttp_client):
        return await aiohttp_client(simulator.app(), headers={"Authorization": f"Bearer {simulator.token}"})

    @pytest.fixture
    def sdk(self, simulator, http):
        client = replicate.Client(simulator.token, base_url=origin(http))
        client.poll_interval = 0.01
        return client

    @pytest.fixture
    def create(self, http):
        async def create(model=LLAMA_3, headers=None, **inputs):
            response = await http.post(
                f"/v1/models/{model}/predictions", json={"input": PROMPT | inputs}, headers=headers
            )
            return response.status, await response.json()

        return create

    @pytest.fixture
    def fetch(self, http):
        async def fetch(prediction, link, headers=None):
            async with http.session.get(prediction["urls"][link], headers=headers) as response:
                return await (response.text() if link == "stream" else response.json())

        return fetch

    async def test_sdk_runs_official_models_versions_and_deployments(self, simulator, sdk):
        pinned = f"acme/community:{simulator.models['acme/community'].version}"
        assert "".join(await sdk.async_run(LLAMA_3, PROMPT)) == ANSWER
        assert "".join([piece async for piece in await sdk.async_run(pinned, PROMPT, wait=False)]) == ANSWER

        deployment = await sdk.deployments.async_get("acme/production")
        prediction = await deployment.predictions.async_create(PROMPT | {"max_tokens": 2})
        await prediction.async_wait()
        assert deployment.current_release.model == LLAMA_3
        assert (prediction.output, prediction.metrics["output_token_count"]) == (["The", " capital"], 2)

    async def test_sdk_streams_exact_whitespace_from_a_second_origin(self, simulator, sdk, aiohttp_client):
        simulator.tokens = ["\n\n", " blue\nsky", " ", "é"]
        simulator.stream_origin = origin(await aiohttp_client(simulator.stream_app()))
        assert "".join([str(event) async for event in await sdk.async_stream(LLAMA_3, PROMPT)]) == "\n\n blue\nsky é"
        assert len(simulator.stream_origin_requests) == 1

    async def test_sdk_sees_failure_cancellation_and_a_bad_token(self, simulator, sdk, http):
        simulator.outcome = "failed"
        with pytest.raises(ModelError, match="out of memory"):
            await sdk.async_run(LLAMA_3, PROMPT)
        simulator.start_delay = 60
        prediction = await sdk.models.predictions.async_create(LLAMA_3, PROMPT)
        assert (await sdk.predictions.async_cancel(prediction.id)).status == "canceled"
        with pytest.raises(ReplicateError, match="401"):
            await replicate.Client("wrong", base_url=origin(http)).async_run(LLAMA_3, PROMPT)

    async def test_sdk_finds_no_schema_where_none_is_published(self, sdk):
        assert (await sdk.models.async_get("acme/no-schema")).latest_version is None

    @pytest.mark.parametrize(
        ("model", "request_parts", "status"),
        [
            (LLAMA_2, {"temperature": 0}, 422),
            (LLAMA_2, {"stop_sequences": ["a"]}, 422),
            ("anthropic/claude-4-sonnet", {"max_tokens": 100}, 422),
            ("openai/gpt-4o-mini", {"temperature": 2.5}, 422),
            (LLAMA_3, {"headers": {"Cancel-After": "4s"}}, 422),
            (LLAMA_3, {"headers": {"Prefer": "wait=61"}}, 422),
            ("acme/community", {}, 404),
        ],
    )
    async def test_refuses(self, simulator, create, model, request_parts, status):
        assert (await create(model, **request_parts))[0] == status
        assert not simulator.predictions

    @pytest.mark.parametrize(
        ("model", "inputs", "error"),
        [
            (LLAMA_3, {"prompt_template": "no slot"}, "E1003"),
            (LLAMA_3, {"prompt_template": "{prompt} {stray}"}, "E1004"),
            (LLAMA_3, {"max_tokens": 1, "max_new_tokens": 2}, "E1102"),
            (LLAMA_3, {"prompt": "word " * 5000}, "E1002"),
            ("anthropic/claude-4-sonnet", {"temperature": 1}, "temperature"),
        ],
    )
    async def test_model_fails_on_input_that_the_api_accepted(self, create, model, inputs, error):
        status, prediction = await create(model, {"Prefer": "wait"}, **inputs)
        assert (status, prediction["status"]) == (201, "failed")
        assert error in prediction["error"]

    async def test_template_wraps_the_prompt_unless_replaced_and_stops_split_at_commas(self, simulator, create):
        await create(headers={"Prefer": "wait"})
        await create(headers={"Prefer": "wait"}, prompt="{x}", prompt_template="{prompt}", stop_sequences="zz,ance")
        wrapped, bare = simulator.predictions
        assert wrapped.prompt.startswith("<|begin_of_text|>")
        assert (bare.prompt, "".join(bare.output)) == ("{x}", "The capital of Fr")

    @pytest.mark.parametrize(("delay", "final"), [("start_delay", "aborted"), ("token_delay", "canceled")])
    async def test_wait_expires_and_then_the_deadline(self, simulator, create, fetch, delay, final):
        simulator.time_scale = 0.01
        setattr(simulator, delay, 60)
        status, prediction = await create(headers={"Prefer": "wait=1", "Cancel-After": "30s"})
        assert (status, prediction["status"]) == (202, "starting")
        assert '"canceled"' in await fetch(prediction, "stream")
        assert (await fetch(prediction, "get"))["status"] == final

    @pytest.mark.parametrize(("honoured", "events"), [(True, 5), (False, 7)])
    async def test_cut_stream_resumes_or_replays(self, simulator, create, fetch, honoured, events):
        simulator.stream_cuts, simulator.honours_last_event_id = [2], honoured
        _, prediction = await create()
        first = await fetch(prediction, "stream")
        rest = await fetch(prediction, "stream", {"Last-Event-ID": first.rpartition("id: ")[2].split()[0]})
        assert (first.count("event: output"), "done" in first) == (2, False)
        assert (rest.count("event: output"), "done" in rest) == (events, True)

    async def test_abrupt_cut_breaks_the_body(self, simulator, create, fetch):
        simulator.stream_cuts, simulator.cuts_abruptly = [1], True
        with pytest.raises(aiohttp.ClientPayloadError):
            await fetch((await create())[1], "stream")

    async def test_prediction_outlives_a_creator_who_left(self, simulator, create):
        simulator.create_delay, simulator.token_delay = 60, 60
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(create(), 0.5)
        assert [prediction.status for prediction in simulator.predictions] == ["processing"]

    @pytest.mark.parametrize("model", [LLAMA_2, LLAMA_3])
    async def test_input_schema_is_as_recorded(self, sdk, model):
        def rules(document):
            schema = document["components"]["schemas"]["Input"]
            keys = ("type", "default", "minimum", "maximum")
            return schema.get("required"), {name: [*map(each.get, keys)] for name, each in schema["properties"].items()}

        recorded = recordings.load(f"replicate/model-{model.removeprefix('meta/')}.json")["latest_version"]
        simulated = (await sdk.models.async_get(model)).latest_version
        assert rules(simulated.openapi_schema) == rules(recorded["openapi_schema"])

    @pytest.mark.parametrize(
        ("recording", "path", "extra"),
        [
            ("error-404", f"/v1/models/{LLAMA_3}:abc/predictions", {}),
            ("error-422-input", f"/v1/models/{LLAMA_3}/predictions", {"version": "abc"}),
            ("error-422-version", "/v1/predictions", {"version": "0" * 64}),
            ("error-429", f"/v1/models/{LLAMA_3}/predictions", {}),
        ],
    )
    async def test_errors_are_as_recorded(self, simulator, http, recording, path, extra):
        simulator.create_errors, simulator.retry_after = [429], 10
        response = await http.post(path, json={"input": PROMPT} | extra)
        assert response.content_type == "application/problem+json"
        assert await response.json() == recordings.load(f"replicate/{recording}.json")

    @pytest.mark.parametrize(("offered", "recording"), [(True, "stream-url"), (False, "no-stream-url")])
    async def test_new_prediction_is_as_recorded(self, simulator, create, offered, recording):
        simulator.offers_stream = offered
        assert shape((await create())[1]) == shape(recordings.load(f"replicate/prediction-starting-{recording}.json"))

    async def test_blocking_and_final_replies_are_as_recorded(self, create, fetch):
        recorded = recordings.load("replicate/exchange-wait-processing.json")["response"]
        status, blocking = await create(headers={"Prefer": "wait=10"})
        assert (status, blocking["status"]) == (recorded["status"], recorded["body"]["status"])
        assert blocking.keys() - {"source"} == recorded["body"].keys()

        final = shape(await fetch(blocking, "get"))
        recorded = shape(recordings.load("replicate/prediction-succeeded-newlines.json"))
        assert final.pop("metrics").items() <= recorded.pop("metrics").items()
        assert final == recorded


class TestTgi:
    @pytest.fixture
    def simulator(self):
        return TgiSimulator()

    @pytest.fixture
    async def http(self, simulator, aiohttp_client):
        return await aiohttp_client(simulator.app())

    @pytest.fixture
    async def sdk(self, http):
        async with AsyncInferenceClient(origin(http), api_key="secret") as client:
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
        with InferenceClient(origin(http), api_key="secret") as client:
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
