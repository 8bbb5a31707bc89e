"""The failure rules, before any content has reached the client."""

import asyncio
import socket
import time

import pytest
from aiohttp import web

from testbed.harness import until
from testbed.scripted import ANSWER, CUT, DONE, FOREVER, ROLE, after, answer, failure, reply, reset, sse
from testbed.simulators.replicate import ReplicateSimulator
from tests.support.faults import origin, refusal, rest_of, trail, unreachable

OVERFLOW = failure(400, "This model's maximum context length is 8 tokens", code="context_length_exceeded")
# A model's name: what the first upstream does, the attempts' error code, and how often it is tried with one retry.
FAULTS = {
    "408": (failure(408), "unavailable", 2),
    "424": (failure(424), "server_error", 2),
    "429": (failure(429), "rate_limited", 2),
    "500": (failure(500), "server_error", 2),
    "502": (reply(b"<html>Bad gateway</html>", 502), "unavailable", 2),
    "503": (failure(503), "unavailable", 2),
    "error-event": (sse({"error": {"message": "busy", "code": 503}}), "unavailable", 2),
    "error-after-role": (sse(ROLE, {"error": {"message": "oom"}}), "server_error", 2),
    "cut-after-role": (sse(ROLE, CUT), "reset", 2),
    "empty-stream": (sse(DONE), "reset", 2),
    "401": (failure(401), "unauthorized", 1),
    "402": (failure(402), "unauthorized", 1),
    "403": (failure(403), "forbidden", 1),
    "404": (failure(404), "not_found", 1),
    "redirect": (reply(b"", 307, {"Location": "/elsewhere"}), "bad_reply", 1),
    "overflow": (OVERFLOW, "context_length", 1),
    "half-json": (reply(b'{"choices": ['), "bad_reply", 1),
}


@pytest.mark.parametrize("stream", [False, True])
async def test_each_fault_is_retried_or_passed_on_by_its_rule(start_gateway, scripted, stream):
    faulty = {name: await scripted(default=behaviour) for name, (behaviour, _, _) in FAULTS.items()}
    spare = await scripted()
    gateway = await start_gateway(
        *(up.config(name, allow=[name]) for name, up in faulty.items()), spare.config("spare")
    )

    replies = await asyncio.gather(*(gateway.chat(model=name, stream=stream) for name in FAULTS))

    for answered, (name, (_, code, tries)) in zip(replies, FAULTS.items(), strict=True):
        assert (answered.status, answered.text, origin(answered)) == (200, ANSWER, "spare"), name
        assert await trail(gateway, answered) == [(name, code)] * tries + [("spare", "ok")]
        assert len(faulty[name].requests) == tries
        if stream:
            assert sum("role" in choice["delta"] for choice in answered.choices) == 1


async def test_what_the_client_hears_when_no_upstream_answers(start_gateway, scripted):
    cases = {
        "401": (failure(401, "Incorrect key sk-abc...xyz"), 502, "upstream_error"),
        "404": (failure(404), 404, "model_not_found"),
        "429": (failure(429, headers={"Retry-After": "30"}), 429, "rate_limit_exceeded"),
        "500": (failure(500), 502, "upstream_error"),
        "overflow": (OVERFLOW, 400, "context_length_exceeded"),
        "silent": (after(FOREVER), 504, "upstream_timeout"),
    }
    upstreams = [(await scripted(default=case[0])).config(name, allow=[name]) for name, case in cases.items()]
    upstreams[-1]["timeouts"] = {"first_token": 0.2, "total": 0.2}
    gateway = await start_gateway(*upstreams, unreachable(allow=["dead"]), routing={"retries": 0})

    for stream in (False, True):
        for name, (_, *expected) in (cases | {"dead": (None, 502, "upstream_error")}).items():
            refused = await gateway.chat(model=name, stream=stream)
            assert refusal(refused) == tuple(expected), name
            assert b"127.0.0.1" not in refused.body and b"sk-abc" not in refused.body
            assert refused.headers.get("Retry-After") == ("30" if name == "429" else None)
            row = await gateway.row(refused.id)
            assert (row["outcome"], row["status"]) == ("failed", expected[0])


async def test_any_other_4xx_returns_at_once_with_its_reason(start_gateway, scripted):
    statuses = {400: 400, 409: 409, 413: 413, 422: 400}
    first, spare = await scripted(*(failure(status, "seed is odd") for status in statuses)), await scripted()
    gateway = await start_gateway(first.config(), spare.config("spare"))

    for expected in statuses.values():
        refused = await gateway.chat()
        assert refused.status == expected and "seed is odd" in refused.json["error"]["message"]
        assert await trail(gateway, refused) == [("up", "bad_request")]
    assert not spare.requests


async def test_a_refusal_that_quotes_the_prompt_is_no_overflow(start_gateway, scripted):
    prompt = "What is the maximum context length of llama?"
    first, spare = await scripted(failure(400, f"Bad role in {{'content': '{prompt}'}}"), OVERFLOW), await scripted()
    gateway = await start_gateway(first.config(), spare.config("spare"))

    asked = [{"role": "user", "content": prompt}]
    assert await trail(gateway, await gateway.chat(messages=asked)) == [("up", "bad_request")]
    assert await trail(gateway, await gateway.chat(messages=asked)) == [("up", "context_length"), ("spare", "ok")]


async def test_retries_back_off_and_obey_a_short_retry_after(start_gateway, scripted):
    arrivals = []

    def timed(behaviour):
        async def behave(request, body):
            arrivals.append(time.monotonic())
            return await behaviour(request, body)

        return behave

    script = (failure(429, headers={"Retry-After": "1"}), failure(500), failure(500), answer)
    gateway = await start_gateway((await scripted(*map(timed, script))).config(), routing={"retries": 3})

    assert (await gateway.chat()).text == ANSWER
    for earlier, later, least in zip(arrivals, arrivals[1:], (1, 0.2, 0.4), strict=False):
        assert later - earlier >= least - 0.01


async def test_a_long_retry_after_moves_on_and_outlasts_the_cooldown(start_gateway, scripted):
    first, spare = await scripted(failure(429, headers={"Retry-After": "600"})), await scripted()
    gateway = await start_gateway(first.config(), spare.config("spare"), routing={"cooldown": 0})

    assert await trail(gateway, await gateway.chat()) == [("up", "rate_limited"), ("spare", "ok")]
    assert await trail(gateway, await gateway.chat()) == [("spare", "ok")]


async def test_each_deadline_moves_on_without_a_retry(start_gateway, scripted):
    mute, role_only = await scripted(default=after(FOREVER)), await scripted(default=sse(ROLE, FOREVER))
    # A listener whose backlog is full leaves further connections unanswered.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.create_connection(full.getsockname()):
        gateway = await start_gateway(
            unreachable("full", url=f"http://127.0.0.1:{full.getsockname()[1]}", timeouts={"connect": 0.2, "total": 5}),
            unreachable(),
            mute.config("mute", timeouts={"total": 0.3}),
            role_only.config("role-only", timeouts={"first_token": 0.3}),
            (await scripted()).config("spare"),
        )
        answered = await gateway.chat(stream=True)

    assert answered.text == ANSWER
    failures = [("full", "connect_failed"), ("dead", "connect_failed"), ("mute", "timeout"), ("role-only", "timeout")]
    assert await trail(gateway, answered) == [*failures, ("spare", "ok")]
    await until(lambda: mute.active == role_only.active == 0)


async def test_a_buffered_reply_is_not_held_to_first_token_or_idle(start_gateway, scripted):
    slow = await scripted(after(0.4))
    gateway = await start_gateway(slow.config(timeouts={"first_token": 0.05, "idle": 0.05}))
    assert (await gateway.chat()).text == ANSWER


async def test_fallbacks_follow_the_models_own_upstreams(start_gateway, scripted):
    broken, working = await scripted(default=failure(500)), await scripted()
    gateway = await start_gateway(
        working.config("cloud", models={"small": "vendor/small-v2"}),
        broken.config("a", models={"chat": "big", "medium": "mid"}),
        broken.config("b", models={"chat": "big"}),
        routing={"retries": 0, "fallbacks": {"chat": ["medium", "small"], "small": ["chat"]}},
    )

    answered = await gateway.chat()

    assert answered.json["model"] == "small"
    tried = [(each["upstream"], each["upstream_model"]) for each in await gateway.attempts(answered.id)]
    assert tried == [("a", "big"), ("b", "big"), ("a", "mid"), ("cloud", "vendor/small-v2")]
    assert (await gateway.row(answered.id))["model"] == "chat"


@pytest.mark.parametrize("is_rescued", [True, False])
async def test_failover_goes_on_behind_keepalives(start_gateway, scripted, is_rescued):
    gate = asyncio.Event()
    first, spare = await scripted(after(gate, failure(500))), await scripted(answer if is_rescued else failure(500))
    gateway = await start_gateway(
        first.config(), spare.config("spare"), routing={"retries": 0}, timeouts={"keepalive": 0.05}
    )

    async with gateway.open_stream() as response:
        assert response.status == 200 and origin(response) is None
        for _ in range(2):
            assert await response.content.readuntil(b"\n\n") == b": keep-alive\n\n"
        gate.set()
        streamed = await rest_of(response)

    if is_rescued:
        assert b": x-gateway-upstream: spare\n" in streamed.body
        assert (streamed.text, streamed.events[-1]) == (ANSWER, "[DONE]")
    else:
        assert [event["error"]["code"] for event in streamed.events] == ["upstream_error"]
    assert (await gateway.row(streamed.id))["outcome"] == ("ok" if is_rescued else "failed")


async def test_a_closed_pooled_connection_costs_no_retry(start_gateway, scripted):
    used = set()

    async def closes_used_connections(request, body):
        is_used = request.transport in used
        used.add(request.transport)
        return await (reset if is_used else answer)(request, body)

    gateway = await start_gateway((await scripted(default=closes_used_connections)).config(), routing={"retries": 0})

    for _ in range(4):  # more than it takes to rest an upstream
        assert [(await gateway.chat()).text for _ in range(2)] == [ANSWER] * 2
    await gateway.row()
    assert {row["error_code"] for row in gateway.sql("SELECT * FROM attempts")} == {None, "stale_connection"}
    assert {row["outcome"] for row in gateway.sql("SELECT * FROM requests")} == {"ok"}
    assert "Resting" not in gateway.log


async def test_a_reset_on_a_new_connection_is_retried(start_gateway, scripted):
    gateway = await start_gateway((await scripted(reset)).config())
    assert await trail(gateway, await gateway.chat()) == [("up", "reset"), ("up", "ok")]


async def test_a_replicate_create_that_may_have_arrived_is_not_sent_twice(start_gateway, scripted, serve):
    replicate = ReplicateSimulator()

    @web.middleware
    async def loses_the_reply(request, handler):
        response = await handler(request)
        return await reset(request, None) if request.path.endswith("/predictions") else response

    app = replicate.app()
    app.middlewares.append(loses_the_reply)
    cloud = {"name": "cloud", "type": "replicate", "url": await serve(app), "api_key": replicate.token}
    cloud["models"] = {"chat": "meta/meta-llama-3-8b-instruct"}
    gateway = await start_gateway(cloud, (await scripted()).config("spare"), routing={"retries": 3})

    answered = await gateway.chat(stream=True)

    assert await trail(gateway, answered) == [("cloud", "reset"), ("spare", "ok")]
    assert len(replicate.predictions) == 1
