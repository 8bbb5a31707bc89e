"""What rests, for whom, and how traffic returns."""

import asyncio

from testbed.harness import free_port, until
from testbed.scripted import ANSWER, after, answer, failure
from testbed.simulators.tgi import TgiSimulator
from tests.support.faults import eventually, keys, llamacpp, origin, refusal, said, secret, trail, unreachable

RESTS_LONG = {"retries": 0, "cooldown": 600}


async def origins(gateway, count, *arguments, **fields):
    """The first upstream that each of `count` requests was sent to."""
    return [(await trail(gateway, await gateway.chat(*arguments, **fields)))[0][0] for _ in range(count)]


async def test_three_failed_requests_in_a_row_rest_an_upstream(start_gateway, scripted):
    flaky = await scripted(failure(503), failure(503), answer, default=failure(503))
    gateway = await start_gateway(flaky.config(), (await scripted()).config("spare"), routing=RESTS_LONG)
    assert await origins(gateway, 8) == ["up"] * 6 + ["spare"] * 2
    assert "Resting upstream 'up'" in gateway.log


async def test_one_request_probes_and_then_traffic_returns(start_gateway, scripted):
    gate = asyncio.Event()
    flaky = await scripted(*[failure(503)] * 4, after(gate))
    gateway = await start_gateway(
        flaky.config(), (await scripted()).config("spare"), routing={"retries": 0, "cooldown": 0.2}
    )
    await eventually(gateway.chat, lambda _: len(flaky.requests) == 4)  # the fourth is a probe that fails

    probe = asyncio.create_task(eventually(gateway.chat, lambda reply: origin(reply) == "up"))
    await until(lambda: flaky.active)
    assert {origin(reply) for reply in await asyncio.gather(*(gateway.chat() for _ in range(5)))} == {"spare"}
    gate.set()
    await probe
    assert {origin(reply) for reply in await asyncio.gather(*(gateway.chat() for _ in range(5)))} == {"up"}


async def test_a_probe_whose_client_leaves_makes_way_for_another(start_gateway, scripted):
    flaky = await scripted(*[failure(503)] * 3, after(asyncio.Event()))
    gateway = await start_gateway(
        flaky.config(), (await scripted()).config("spare"), routing={"retries": 0, "cooldown": 0.1}
    )
    probe = asyncio.create_task(eventually(gateway.chat, lambda _: False))
    await until(lambda: len(flaky.requests) == 4)
    probe.cancel()
    assert (await eventually(gateway.chat, lambda reply: origin(reply) == "up")).text == ANSWER


async def test_one_clients_bad_requests_or_one_broken_model_rest_nothing_else(start_gateway, scripted):
    async def picky(request, body):
        is_poison = body["messages"][0]["content"] == "poison"
        return await (failure(503) if body["model"] == "broken" else failure(500) if is_poison else answer)(
            request, body
        )

    upstream, spare = await scripted(default=picky), await scripted()
    gateway = await start_gateway(
        upstream.config(), spare.config("spare"), routing=RESTS_LONG, keys=keys("a", "b", "c")
    )

    assert await origins(gateway, 4, secret("a"), messages=said("poison")) == ["up"] * 3 + ["spare"]
    assert await origins(gateway, 1, secret("b")) == ["up"]
    assert await origins(gateway, 4, secret("b"), model="broken") == ["up"] * 3 + ["spare"]
    assert await origins(gateway, 1, secret("c"), model="broken") == ["spare"]
    assert await origins(gateway, 1, secret("c")) == ["up"]
    # A second client with the same trouble shows that the model is at fault.
    assert await origins(gateway, 3, secret("b"), messages=said("poison")) == ["up"] * 3
    assert await origins(gateway, 1, secret("c")) == ["spare"]
    assert await origins(gateway, 1, secret("c"), model="other") == ["up"]


async def test_a_resting_upstream_is_tried_rather_than_refusing(start_gateway, scripted):
    first, second = await scripted(*[failure(503)] * 3), await scripted(default=failure(503))
    gateway = await start_gateway(first.config("a"), second.config("b"), routing=RESTS_LONG)
    assert [(await gateway.chat()).status for _ in range(3)] == [502] * 3
    assert await trail(gateway, await gateway.chat()) == [("a", "ok")]


async def test_a_resting_upstream_is_tried_once_the_others_have_failed(start_gateway, scripted):
    first, second = await scripted(*[failure(503)] * 3), await scripted()
    gateway = await start_gateway(first.config("a"), second.config("b"), routing=RESTS_LONG)
    assert await origins(gateway, 4) == ["a", "a", "a", "b"]
    second.default = failure(503)
    assert await trail(gateway, await gateway.chat()) == [("b", "unavailable"), ("a", "ok")]


async def test_a_resting_upstreams_failure_does_not_hide_a_healthy_ones_verdict(start_gateway, scripted):
    healthy = await scripted(answer, answer, answer, failure(400, "The prompt exceeds the available context size"))
    gateway = await start_gateway(unreachable(), healthy.config(), routing=RESTS_LONG)
    assert await origins(gateway, 3) == ["dead"] * 3
    refused = await gateway.chat()
    assert await trail(gateway, refused) == [("up", "context_length"), ("dead", "connect_failed")]
    assert refusal(refused) == (400, "context_length_exceeded")


async def test_upstreams_that_are_down_at_the_start_join_later(start_gateway, scripted):
    port = free_port()
    late = unreachable("late", type="llamacpp", url=f"http://127.0.0.1:{port}")
    gateway = await start_gateway(late, unreachable(type="tgi"), (await scripted()).config("spare"))
    assert await trail(gateway, await gateway.chat()) == [("spare", "ok")]
    assert (await gateway.get("/health")).status == 200

    await scripted(port=port)
    await until(lambda: "Upstream 'late' is up" in gateway.log)
    assert origin(await gateway.chat()) == "late"


async def test_health_routes_are_watched_without_spending_a_request(start_gateway, scripted, serve):
    box, tgi = await scripted(), TgiSimulator()
    gateway = await start_gateway(
        llamacpp(box),
        {"name": "tgi", "type": "tgi", "url": await serve(tgi.app())},
        (await scripted()).config("spare"),
        routing={"cooldown": 0.1},
    )

    async def expect(line, upstream):
        await until(lambda: line in gateway.log)
        assert await trail(gateway, await gateway.chat()) == [(upstream, "ok")]

    await expect("Listening", "box")
    box.health_status = 503
    await expect("'box' is down", "tgi")
    tgi.healthy = False
    await expect("'tgi' is down", "spare")
    tgi.healthy = True
    await expect("'tgi' is up", "tgi")
    box.health_status = 200
    await expect("'box' is up", "box")
