"""A key's `max_concurrency` and `requests_per_minute`."""

import asyncio

from aiohttp import web

from testbed.harness import until
from testbed.scripted import ScriptedUpstream, after, answer, failure
from tests.support.faults import keys, launch, llamacpp, refusal, secret


async def test_a_key_over_its_concurrency_gets_429_until_a_request_ends(start_gateway, scripted):
    gate = asyncio.Event()
    upstream = await scripted(after(gate), after(gate), answer, failure(400))
    gateway = await start_gateway(upstream.config(), keys=keys("a", "b", max_concurrency=2))
    staying, leaving = [await launch(gateway, secret("a")) for _ in range(2)]
    await until(lambda: upstream.active == 2)

    refused = await gateway.chat(secret("a"))
    assert refusal(refused) == (429, "concurrency_limit_exceeded") and refused.headers["Retry-After"]
    assert (await gateway.row(refused.id))["outcome"] == "rejected"
    assert (await gateway.chat(secret("b"))).status == 200

    leaving.cancel()
    await gateway.row(gateway.sql("SELECT id FROM requests ORDER BY id")[1]["id"])
    assert [(await gateway.chat(secret("a"))).status for _ in range(3)] == [400, 200, 200]
    gate.set()
    assert (await staying).status == 200


async def test_requests_per_minute_with_its_headers_and_across_a_reload(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config(), keys=keys("a", "b", requests_per_minute=3))

    replies = [await gateway.chat(secret("a"), stream=number == 1) for number in range(4)]

    assert [reply.status for reply in replies] == [200, 200, 200, 429]
    assert [reply.headers["x-ratelimit-remaining-requests"] for reply in replies] == ["2", "1", "0", "0"]
    assert {reply.headers["x-ratelimit-limit-requests"] for reply in replies} == {"3"}
    assert all(0 < int(reply.headers["x-ratelimit-reset-requests"].removesuffix("s")) <= 61 for reply in replies)
    assert 0 < int(replies[-1].headers["Retry-After"]) <= 60
    assert (await gateway.chat(secret("b"))).status == 200
    await gateway.reload(gateway.config)
    assert refusal(await gateway.chat(secret("a"))) == (429, "rate_limit_exceeded")
    assert len(upstream.requests) == 4


async def test_they_hold_under_a_budget_while_an_upstreams_first_check_is_awaited(start_gateway, serve):
    box, checked = ScriptedUpstream(), asyncio.Event()

    @web.middleware
    async def held(request, handler):
        if request.method == "GET":
            await checked.wait()
        return await handler(request)

    app = box.app()
    app.middlewares.append(held)
    box.url = await serve(app)
    limited = keys("a", max_concurrency=1, budget={"day": 1})
    gateway = await start_gateway(llamacpp(box), keys=limited, timeouts={"connect": 60})
    waiting = await launch(gateway, secret("a"))

    second = await launch(gateway, secret("a"))
    assert sorted(row["outcome"] for row in gateway.sql("SELECT outcome FROM requests")) == ["rejected", "running"]
    assert refusal(await second) == (429, "concurrency_limit_exceeded")
    checked.set()
    assert (await waiting).status == 200
