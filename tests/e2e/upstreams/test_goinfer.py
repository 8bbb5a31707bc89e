"""goinfer's completion and abort routes."""

import pytest

from gateway.core.errors import ApiError
from gateway.dialects.goinfer import Completion
from testbed.scripted import CUT, DONE, FOREVER, chunk, sse
from tests.support.dialect_checks import dropped_by, events_of

ROUTE = "/goinfer/completion"
MINE, OTHER = "the-key-of-the-first-team", "the-key-of-the-second-team"
STATS = {f"{name}Time{suffix}" for name in ("thinking", "emit", "total") for suffix in ("", "Format")}


def parse(models=("only",), **fields):
    return Completion("id").parse({"prompt": "Hi"} | fields, lambda: list(models))


def token(text, finish_reason=None):
    return chunk(choices=[{"index": 0, "text": text, "finish_reason": finish_reason}])


def test_defaults():
    sampling = {"max_tokens": 512, "top_k": 40, "top_p": 0.95, "temperature": 0.2, "stop": ["</s>"]}
    assert parse().body == {"model": "only", "prompt": "Hi"} | sampling
    assert parse().dropped == []
    assert "max_tokens" not in parse(n_predict=-1).body


def test_only_the_templates_first_placeholder_is_special():
    assert parse(prompt=r"{prompt}\1", template="{a} {prompt} {prompt}").body["prompt"] == r"{a} {prompt}\1 {prompt}"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"temperature": "hot"}, "temperature"),
        ({"model": "name"}, "model"),
        ({"model": {"name": 1}}, "model.name"),
        ({"models": ()}, "model.name"),
        ({"models": ("a", "b")}, "model.name"),
        ({"stop": [1]}, "stop[0]"),
    ],
)
def test_refusals_name_the_field(fields, param):
    with pytest.raises(ApiError) as refusal:
        parse(**fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


async def test_a_stream_and_a_broken_one(start_gateway, scripted):
    upstream = await scripted(sse(token("a"), token("b"), token("c"), token("", "stop"), DONE), sse(token("a"), CUT))
    gateway = await start_gateway(upstream.config(models={"only": "behind"}), routing={"resume": "never"})
    sent = {"prompt": "Hi", "stream": True, "threads": 2, "model": {"ctx": 512, "gpu_layers": 0}, "repeat_penalty": 1.1}
    whole = await gateway.post(ROUTE, sent)
    start, *tokens, result = whole.events
    assert (start["msg_type"], start["content"], start["num"]) == ("system", "start_emitting", 0)
    assert [(each["msg_type"], each["content"], each["num"]) for each in tokens] == [
        ("token", text, number) for number, text in enumerate("abc")
    ]
    assert (result["msg_type"], result["content"], result["num"]) == ("system", "result", 4)
    data = result["data"]
    assert data == {"text": "abc", "stats": data["stats"]} | data["stats"]
    assert data["stats"].keys() == STATS | {"tokensPerSecond", "totalTokens"}
    assert data["totalTokens"] == 3
    assert start["data"]["thinking_time"] / 1e9 == pytest.approx(data["totalTime"] - data["emitTime"], abs=1e-6)
    assert dropped_by(whole) == {"threads", "model.ctx", "model.gpu_layers"}
    assert (upstream.requests[0].path, upstream.requests[0].body["repeat_penalty"]) == ("/v1/completions", 1.1)
    row = await gateway.row(whole.id)
    assert (row["model"], row["response_text"]) == ("only", "abc")

    broken = await gateway.post(ROUTE, sent)
    assert [event["msg_type"] for event in broken.events] == ["system", "token", "error"]


async def test_abort_stops_only_the_callers_requests(start_gateway, scripted):
    upstream = await scripted(default=sse(token("a"), FOREVER))
    keys = [{"name": "mine", "key": MINE, "allow": ["a"]}, {"name": "other", "key": OTHER}]
    gateway = await start_gateway(upstream.config(models={"a": "a", "b": "b"}), keys=keys)
    assert (await gateway.post(ROUTE, {"prompt": "Hi"}, OTHER)).json["error"]["param"] == "model.name"
    async with gateway.open(ROUTE, {"prompt": "Hi", "stream": True}, MINE) as response:
        assert [(await gateway.get(f"{ROUTE}/abort", key)).status for key in (None, OTHER, MINE)] == [401, 202, 204]
        assert [event["msg_type"] for event in events_of(await response.read())] == ["system", "token", "error"]
    row = await gateway.row(response.headers["x-request-id"])
    assert (row["outcome"], row["response_text"]) == ("cancelled", "a")
    assert (await gateway.get(f"{ROUTE}/abort", MINE)).status == 202
