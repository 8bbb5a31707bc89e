"""Replies that the simulators would not give, replayed through the real command: recorded ones, and malformed ones."""

import json

import pytest
import pytest_asyncio
from aiohttp import web

from testbed.scripted import DONE, sse
from testbed.simulators.common import record_into
from tests.support.recordings import load
from tests.support.schemas import validate
from tests.support.simulated import Rig, dropped, finish_reason

pytestmark = pytest.mark.asyncio(loop_scope="module")

PLACE = {"format": {}, "location": {}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": fields, "required": list(fields)}}}
    for name, fields in (("get_current_weather", PLACE), ("get_forecast", PLACE | {"num_days": {}}))
]


class Player:
    """Answers each path that ends in a key of `replies` with JSON, a status and JSON, or a scripted stream."""

    def __init__(self):
        self.replies, self.requests = {}, []
        self.app = web.Application(middlewares=[record_into(self.requests)])
        self.app.router.add_route("*", "/{path:.*}", self._answer)

    async def _answer(self, request):
        if request.path in ("/old/info", "/new/info"):
            return web.json_response({"version": "2.0.0" if "old" in request.path else "3.3.7"})
        reply = next((reply for end, reply in self.replies.items() if request.path.endswith(end)), (404, {}))
        if callable(reply):
            return await reply(request, None)
        status, body = reply if isinstance(reply, tuple) else (200, reply)
        return web.json_response(body, status=status)

    def predict(self, finished, created=None):
        """Play a prediction without its recorded addresses, which are the real service's."""
        finished = finished | {"urls": {}}
        created = (created or {"status": "starting"}) | {"id": finished["id"], "urls": {}}
        self.replies |= {"/predictions": (201, created), finished["id"]: finished}

    def predict_with_stream(self, finished, *steps):
        created = {"id": "p", "status": "starting", "urls": {"stream": f"{self.url}/events"}}
        self.replies |= {"/predictions": (201, created), "/p": finished | {"id": "p"}, "/events": sse(*steps)}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(tmp_path_factory):
    async with Rig() as rig:
        player = Player()
        url = player.url = await rig.serve(player.app)
        upstreams = [
            {"name": "cloud", "type": "replicate", "url": url, "api_key": "r8_test"},
            {"name": "old", "type": "tgi", "url": f"{url}/old", "allow": "v2.0.0"},
            {"name": "new", "type": "tgi", "url": f"{url}/new", "allow": "v3.3.7"},
        ]
        yield await rig.gateway(tmp_path_factory.mktemp("recordings"), upstreams, routing={"retries": 0}), player


@pytest.fixture
def gateway(running):
    return running[0]


@pytest.fixture
def player(running):
    running[1].replies.clear()
    running[1].requests.clear()
    return running[1]


class TestReplicate:
    @pytest.mark.parametrize(
        ("created", "finished"),
        [
            ("prediction-starting-no-stream-url", "prediction-succeeded-llama3"),
            ("exchange-create-no-output-key", "prediction-succeeded-newlines"),
            ("exchange-create-version-stream", "prediction-succeeded-newlines"),
        ],
    )
    @pytest.mark.parametrize("stream", [False, True])
    async def test_recorded_predictions(self, gateway, player, created, finished, stream):
        created, finished = load(f"replicate/{created}.json"), load(f"replicate/{finished}.json")
        player.predict(finished, created["response"]["body"] if "response" in created else created)
        reply = await gateway.chat(model="a/b", stream=stream)
        assert reply.text == "".join(finished["output"])
        row, metrics = await gateway.row(reply.id), finished["metrics"]
        assert row["prompt_tokens"] == metrics["input_token_count"]
        assert row["completion_tokens"] == metrics["output_token_count"]

    async def test_a_whole_answer_that_is_still_processing_is_not_a_success(self, gateway, player):
        processing = load("replicate/exchange-wait-processing.json")["response"]["body"]
        player.predict(load("replicate/exchange-cancel.json")["response"]["body"], processing)
        assert (await gateway.chat(model="a/b")).status == 502

    @pytest.mark.parametrize(
        ("model", "fields", "left_out"),
        [
            ("llama-2-70b-chat", {"max_new_tokens": 9, "temperature": 0.01, "seed": 0}, {"temperature"}),
            ("meta-llama-3-8b-instruct", {"max_tokens": 9, "temperature": 0}, {"seed"}),
        ],
    )
    async def test_recorded_schemas(self, gateway, player, model, fields, left_out):
        player.replies[model] = load(f"replicate/model-{model}.json")
        player.predict(load("replicate/prediction-succeeded-llama3.json"))
        reply = await gateway.chat(model=f"meta/{model}", max_tokens=9, temperature=0, seed=0)
        (sent,) = (seen.body["input"] for seen in player.requests if seen.path.endswith("/predictions"))
        assert "Hello" in sent.pop("prompt")
        assert (sent, dropped(reply)) == (fields | {"prompt_template": "{prompt}"}, left_out)

    @pytest.mark.parametrize(
        ("name", "status"),
        [
            ("error-404", 404),
            ("error-422-input", 400),
            ("error-422-version", 404),
            ("error-429", 429),
            ("exchange-401", 502),
        ],
    )
    async def test_recorded_errors(self, gateway, player, name, status):
        recorded = load(f"replicate/{name}.json")
        body = recorded["response"]["body"] if "response" in recorded else recorded
        player.replies["/predictions"] = body["status"], body
        assert (await gateway.chat(model="a/b")).status == status

    @pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
    @pytest.mark.parametrize("status", ["succeeded", "processing"])
    async def test_a_stream_byte_by_byte(self, gateway, player, ending, status):
        wire = ": hi\n\nevent: logs\ndata: x\n\ndata:  blué\ndata: sky\nid: 1\nevent: output\n\nevent: done\ndata:\n\n"
        steps = (step for byte in wire.encode().replace(b"\n", ending) for step in (bytes([byte]), 0.001))
        player.predict_with_stream({"status": status, "output": [" blué\nsky"]}, *steps)
        assert (await gateway.chat(model="a/b", stream=True)).text == " blué\nsky"

    @pytest.mark.parametrize("ending", [b"event: done\ndata: {}\n\n", b""])
    async def test_a_stream_that_lost_text_is_an_error(self, gateway, player, ending):
        finished = {"status": "succeeded", "output": ["not", " safe"]}
        player.predict_with_stream(finished, b"event: output\ndata:  safe\n\n" + ending)
        assert (await gateway.chat(model="a/b")).status == 502

    @pytest.mark.parametrize(
        "created",
        [[], {}, {"id": "../account"}, {"id": "p", "status": "succeeded", "output": {"a": 1}, "urls": 1}],
        ids=str,
    )
    async def test_malformed_predictions(self, gateway, player, created):
        player.replies["/predictions"] = 201, created
        assert (await gateway.attempts((await gateway.chat(model="a/b")).id))[0]["error_code"] == "bad_reply"


@pytest.mark.parametrize("release", ["v2.0.0", "v3.3.7"])
class TestBothTgiReleases:
    async def test_recorded_chat(self, gateway, player, release):
        recorded = player.replies["/completions"] = load(f"tgi/{release}/chat.json")
        reply = await gateway.chat(model=release)
        assert (reply.text, finish_reason(reply)) == (recorded["choices"][0]["message"]["content"], "length")
        assert reply.json["id"] and reply.json["usage"] == recorded["usage"]
        validate("CreateChatCompletionResponse", reply.json)

    @pytest.mark.parametrize("stream", [False, True])
    async def test_recorded_tool_call(self, gateway, player, release, stream):
        player.replies["/completions"] = load(f"tgi/{release}/chat_tools.json")
        reply = await gateway.chat(model=release, tools=TOOLS, stream=stream)
        whole = json.loads((await gateway.row(reply.id))["response_json"])
        (call,) = whole["choices"][0]["message"]["tool_calls"]
        assert call["function"]["name"] == ("get_forecast" if release == "v2.0.0" else "get_current_weather")
        assert json.loads(call["function"]["arguments"])["location"].endswith(", NY")
        assert finish_reason(reply) == "tool_calls"
        validate("CreateChatCompletionResponse", whole)

    async def test_recorded_stop_sequence(self, gateway, player, release):
        player.replies["/generate"] = load(f"tgi/{release}/generate_stop_sequence.json")
        reply = await gateway.post("/v1/completions", {"model": release, "prompt": "Test request", "stop": "test"})
        assert reply.json["choices"][0]["text"].endswith(" failed: Error in ") and finish_reason(reply) == "stop"


class TestTgi:
    @pytest.mark.parametrize(
        ("release", "name", "reason"), [("v2.0.0", "generate_eos", "stop"), ("v3.3.7", "generate_length", "length")]
    )
    async def test_recorded_generations(self, gateway, player, release, name, reason):
        recorded = player.replies["/generate"] = load(f"tgi/{release}/{name}.json")
        reply = await gateway.post("/v1/completions", {"model": release, "prompt": "Test"})
        assert (reply.json["choices"][0]["text"], finish_reason(reply)) == (recorded["generated_text"], reason)
        validate("CreateCompletionResponse", reply.json)

    async def test_recorded_stream_with_usage(self, gateway, player):
        chunks = load("tgi/v3.3.7/chat_stream_usage.json")
        player.replies["/completions"] = sse(*chunks, DONE)
        reply = await gateway.chat(model="v3.3.7", stream=True, stream_options={"include_usage": True})
        assert (reply.text, reply.events[-2]["usage"]["total_tokens"]) == ("OK!", chunks[-1]["usage"]["total_tokens"])

    async def test_recorded_tool_stream_without_a_finish_reason(self, gateway, player):
        player.replies["/completions"] = sse(*load("tgi/v3.3.7/chat_tools_stream.json"), DONE)
        reply = await gateway.chat(model="v3.3.7", stream=True, tools=TOOLS)
        calls = [call for choice in reply.choices for call in choice["delta"].get("tool_calls", ())]
        assert json.loads("".join(call["function"]["arguments"] for call in calls))["format"] == "fahrenheit"
        assert finish_reason(reply) == "tool_calls"
        for chunk in reply.events[:-1]:
            validate("CreateChatCompletionStreamResponse", chunk)

    async def test_recorded_end_of_a_wrapped_tool_stream(self, gateway, player):
        last = load("tgi/v2.0.0/chat_tools_stream_last_chunk.json")
        fragment = {"function": {"arguments": '{"function": {"format": "celsius", "location": "Oslo"}}'}}
        player.replies["/completions"] = sse({"choices": [{"delta": {"tool_calls": fragment}}]}, last)
        reply = await gateway.chat(model="v2.0.0", stream=True, tools=TOOLS)
        function = reply.choices[0]["delta"]["tool_calls"][0]["function"]
        assert function == {"name": "get_current_weather", "arguments": '{"format":"celsius","location":"Oslo"}'}

    async def test_tgis_own_tool_for_prose_becomes_content(self, gateway, player):
        call = {"function": {"name": "notify_error", "arguments": {"error": "No tool fits."}}}
        player.replies["/completions"] = {"choices": [{"message": {"tool_calls": [call]}, "finish_reason": "stop"}]}
        reply = await gateway.chat(model="v2.0.0", tools=TOOLS)
        assert (reply.text, finish_reason(reply)) == ("No tool fits.", "stop")

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize(
        "body",
        [[], {}, {"choices": 1, "token": 1}, {"choices": [{"delta": {"content": 1}, "message": {"content": 1}}]}],
        ids=str,
    )
    async def test_malformed_replies(self, gateway, player, body, stream):
        player.replies |= dict.fromkeys(("/completions", "/generate", "_stream"), sse(body) if stream else body)
        chat = await gateway.chat(model="v3.3.7", stream=stream)
        completion = await gateway.post("/v1/completions", {"model": "v3.3.7", "prompt": "a", "stream": stream})
        for reply in (chat, completion):
            assert (await gateway.attempts(reply.id))[0]["error_code"] == "bad_reply"
