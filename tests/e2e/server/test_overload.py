"""Many requests at once, and trouble inside the gateway."""

import asyncio
import signal
from contextlib import AsyncExitStack

import psutil

from testbed.harness import COMMAND, GatewayProcess, until
from testbed.scripted import ANSWER, after
from tests.support.descriptors import no_descriptors
from tests.support.faults import (
    eventually,
    keys,
    launch,
    llamacpp,
    origin,
    paused,
    raw_post,
    refusal,
    rest_of,
    secret,
    trail,
)

PADDING = "x" * 900_000


async def test_a_body_waits_for_room_and_then_gets_429(start_gateway, scripted):
    gate = asyncio.Event()
    upstream = await scripted(after(gate), after(gate))
    limits = {"max_body_mb": 1, "max_buffered_mb": 0.1}  # which is raised to twice the largest body
    gateway = await start_gateway(upstream.config(), limits=limits, timeouts={"queue": 0.3})
    holders = [await launch(gateway, padding=PADDING) for _ in range(2)]
    await until(lambda: upstream.active == 2)

    refused = await gateway.chat(padding=PADDING)
    assert refusal(refused) == (429, "queue_timeout")
    assert (await gateway.row(refused.id))["outcome"] == "rejected"
    assert (await gateway.chat()).text == ANSWER

    await gateway.reload(gateway.config | {"timeouts": {"queue": 30}})
    waiting = asyncio.create_task(gateway.chat(padding=PADDING))
    assert not (await asyncio.wait([waiting], timeout=0.3))[0]
    gate.set()
    assert [reply.status for reply in await asyncio.gather(*holders, waiting)] == [200] * 3


async def test_a_keys_limits_apply_before_its_body_is_read(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config(), keys=keys("a", requests_per_minute=1))
    assert (await gateway.chat(secret("a"))).status == 200

    async def never_ending():
        yield b"{"
        await asyncio.Event().wait()

    refused = await gateway.post("/v1/chat/completions", never_ending(), secret("a"))
    assert refusal(refused) == (429, "rate_limit_exceeded")
    row = await gateway.row(refused.id)
    assert (row["key_name"], row["outcome"], row["request_json"]) == ("a", "rejected", None)


async def test_connections_past_the_limit_get_503_and_leave_descriptors_for_upstreams(tmp_path, scripted):
    gate = asyncio.Event()
    upstream = await scripted(default=after(gate))
    command = ["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", *COMMAND]
    gateway = GatewayProcess(tmp_path, {"upstreams": [upstream.config()]}, command=command)
    try:
        await gateway.start()
        admitted = [asyncio.create_task(gateway.chat()) for _ in range(16)]
        await until(lambda: upstream.active == 16)
        async with AsyncExitStack() as flood:
            for _ in range(200):
                await flood.enter_async_context(raw_post(gateway.url, b"{", length=10))
            refused = await gateway.chat(padding=PADDING)
            assert refusal(refused) == (503, "overloaded") and refused.headers["Retry-After"] == "1"
            assert psutil.Process(gateway.process.pid).num_fds() < 100
        gate.set()
        assert [reply.text for reply in await asyncio.gather(*admitted)] == [ANSWER] * 16
    finally:
        await gateway.close()
    assert "Traceback" not in gateway.log


async def test_a_closed_connection_makes_room_for_another(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config(), limits={"max_connections": 1})
    async with raw_post(gateway.url, b"{", length=10):
        assert refusal(await gateway.chat()) == (503, "overloaded")
    await eventually(gateway.chat, lambda reply: reply.status == 200)


async def test_time_in_which_the_gateway_did_not_run_counts_against_nobody(start_gateway, scripted):
    gate = asyncio.Event()
    box, cloud = await scripted(paused(gate), after(gate), after(gate)), await scripted()
    timeouts = dict.fromkeys(("first_token", "idle", "total", "queue"), 3)
    gateway = await start_gateway(box.config("box", max_concurrency=3), cloud.config("cloud"), timeouts=timeouts)

    async with gateway.open_stream() as begun:
        others = [await launch(gateway, stream=stream) for stream in (True, False, False)]  # the last one is queued
        gateway.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(3.2)
        gateway.process.send_signal(signal.SIGCONT)
        await gateway.get("/health")
        gate.set()
        replies = [await rest_of(begun), *await asyncio.gather(*others)]

    assert [await trail(gateway, reply) for reply in replies] == [[("box", "ok")]] * 4
    assert not cloud.requests


async def test_a_health_check_outlasts_a_stall(start_gateway, serve, scripted):
    box, cloud, gate = await scripted(), await scripted(), asyncio.Event()
    checks, answer_at_once = [], box._get

    async def answer_late(request):
        checks.append(request.path)
        await gate.wait()
        return await answer_at_once(request)

    box._get = answer_late
    box.url = await serve(box.app())
    gateway = await start_gateway(llamacpp(box), cloud.config("cloud"), timeouts={"connect": 2})
    await until(lambda: checks)
    gateway.process.send_signal(signal.SIGSTOP)
    await asyncio.sleep(2.2)
    gateway.process.send_signal(signal.SIGCONT)
    await gateway.get("/health")
    gate.set()

    assert origin(await gateway.chat()) == "box" and "is down" not in gateway.log


async def test_health_checks_ignore_a_lack_of_descriptors(start_gateway, scripted):
    box, cloud = await scripted(), await scripted()
    gateway = await start_gateway(
        llamacpp(box, headers={"Connection": "close"}), cloud.config("cloud"), routing={"cooldown": 0.1}
    )
    assert origin(await gateway.chat()) == "box"

    async with no_descriptors(gateway):
        await asyncio.sleep(0.6)  # several checks
        assert refusal(await gateway.chat()) == (503, "overloaded")

    assert origin(await gateway.chat()) == "box" and "is down" not in gateway.log
