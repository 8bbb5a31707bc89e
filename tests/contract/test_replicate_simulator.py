"""The Replicate simulator earns its trust: the SDK works against it, and it answers as the recordings do."""

import asyncio

import aiohttp
import pytest
import replicate
from replicate.exceptions import ModelError, ReplicateError

from testbed.harness import url_of
from testbed.simulators.common import ANSWER
from testbed.simulators.replicate import ReplicateSimulator
from tests.support import recordings
from tests.support.recordings import shape

LLAMA_2, LLAMA_3 = "meta/llama-2-70b-chat", "meta/meta-llama-3-8b-instruct"
PROMPT = {"prompt": "Capital of France?"}


class TestReplicate:
    @pytest.fixture
    def simulator(self):
        return ReplicateSimulator()

    @pytest.fixture
    async def http(self, simulator, aiohttp_client):
        return await aiohttp_client(simulator.app(), headers={"Authorization": f"Bearer {simulator.token}"})

    @pytest.fixture
    def sdk(self, simulator, http):
        client = replicate.Client(simulator.token, base_url=url_of(http))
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
        simulator.stream_origin = url_of(await aiohttp_client(simulator.stream_app()))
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
            await replicate.Client("wrong", base_url=url_of(http)).async_run(LLAMA_3, PROMPT)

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
