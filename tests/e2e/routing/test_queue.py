"""Slots, turns and places in the queue."""

import asyncio

from testbed.harness import until
from testbed.scripted import FOREVER, after, answer, failure
from tests.support.faults import keys, launch, llamacpp, origin, prompts, refusal, said, secret, trail

KEYS = keys("batch", "person", "third")


async def line_up(gateway, *labels):
    """One request for each label, in order. A label is a key's name and a number."""
    return [await launch(gateway, secret(label.split()[0]), messages=said(label)) for label in labels]


async def test_a_flood_never_exceeds_max_concurrency(start_gateway, scripted):
    a, b = await scripted(default=after(0.01)), await scripted(*[failure(500), after(0.01)] * 10, default=after(0.01))
    gateway = await start_gateway(
        a.config("a", pool="gpus", max_concurrency=3), b.config("b", pool="gpus", max_concurrency=2)
    )
    replies = await asyncio.gather(*(gateway.chat(stream=number % 2 == 0) for number in range(150)))
    assert {reply.status for reply in replies} == {200}
    assert a.most_active <= 3 and b.most_active <= 2 and a.requests and b.requests


async def test_keys_take_turns(start_gateway, scripted):
    gate = asyncio.Event()
    upstream = await scripted(after(gate))
    gateway = await start_gateway(upstream.config(max_concurrency=1), keys=KEYS)
    requests = await line_up(gateway, "batch 0", "batch 1", "batch 2", "batch 3", "person 1", "person 2", "third 1")

    gate.set()
    last = (await asyncio.gather(*requests))[3]

    assert prompts(upstream) == ["batch 0", "batch 1", "person 1", "third 1", "batch 2", "person 2", "batch 3"]
    assert (await gateway.row(last.id))["queue_ms"] > 0


async def test_turns_hold_while_a_batch_of_bad_requests_keeps_failing(start_gateway, scripted):
    async def fails_the_batch(request, body):
        return await (failure(500) if "batch" in body["messages"][0]["content"] else answer)(request, body)

    gate = asyncio.Event()
    upstream = await scripted(*[failure(500)] * 3, after(gate, failure(500)), default=fails_the_batch)
    gateway = await start_gateway(upstream.config(max_concurrency=1), keys=KEYS, routing={"retries": 0})
    for _ in range(3):
        await gateway.chat(secret("batch"))
    requests = await line_up(gateway, *(f"batch {number}" for number in range(5)), "person 1")

    gate.set()
    await asyncio.gather(*requests)

    assert prompts(upstream)[3:6] == ["batch 0", "batch 1", "person 1"]


async def test_wait_for_a_gpu_and_then_pay(start_gateway, scripted):
    gpu, cloud = await scripted(after(FOREVER)), await scripted()
    gateway = await start_gateway(
        gpu.config("gpu", max_concurrency=1, timeouts={"queue": 0.3}), cloud.config("cloud", allow=["chat"])
    )
    holder = await launch(gateway)

    paid, refused = await asyncio.gather(gateway.chat(), gateway.chat(model="gpu-only", stream=True))

    assert await trail(gateway, paid) == [("cloud", "ok")]
    assert (await gateway.row(paid.id))["queue_ms"] >= 290
    assert refusal(refused) == (429, "queue_timeout") and refused.headers["Retry-After"]
    assert (await gateway.row(refused.id))["outcome"] == "rejected"
    holder.cancel()


async def test_one_key_cannot_fill_the_queue(start_gateway, scripted):
    gate = asyncio.Event()
    upstream = await scripted(after(gate))
    gateway = await start_gateway(upstream.config(max_concurrency=1), keys=KEYS, limits={"max_queue": 3})
    requests = await line_up(gateway, "batch 0", "batch 1", "batch 2", "batch 3")
    refused = await gateway.chat(secret("batch"))
    assert refusal(refused) == (429, "queue_full") and refused.headers["Retry-After"]

    requests += await line_up(gateway, "person 1")
    assert refusal(await requests[3]) == (429, "queue_full")
    assert refusal(await gateway.chat(secret("person"))) == (429, "queue_full")
    gate.set()
    assert [reply.status for reply in await asyncio.gather(*requests)] == [200, 200, 200, 429, 200]


async def test_a_client_that_leaves_gives_up_its_place(start_gateway, scripted):
    gate = asyncio.Event()
    upstream = await scripted(after(gate))
    gateway = await start_gateway(upstream.config(max_concurrency=1), keys=KEYS, limits={"max_queue": 1})
    holder, leaver = await line_up(gateway, "batch 0", "batch 1")

    leaver.cancel()
    assert (await gateway.row())["outcome"] == "cancelled"
    (successor,) = await line_up(gateway, "batch 2")
    gate.set()

    assert [(await request).status for request in (holder, successor)] == [200, 200]
    assert prompts(upstream) == ["batch 0", "batch 2"]


async def test_waiters_leave_a_box_that_goes_down_and_get_the_next_ones_patience(start_gateway, scripted):
    gate = asyncio.Event()
    box, spare = await scripted(after(FOREVER)), await scripted(after(gate))
    gateway = await start_gateway(
        llamacpp(box, max_concurrency=1, allow=["chat"], timeouts={"queue": 1}),
        spare.config("spare", max_concurrency=1),
        routing={"cooldown": 0.1},
    )
    holders = [await launch(gateway), await launch(gateway, model="other")]
    waiter = await launch(gateway)

    box.health_status = 503
    await until(lambda: "'box' is down" in gateway.log)
    assert not (await asyncio.wait([waiter], timeout=1.2))[0]
    gate.set()

    assert origin(await waiter) == "spare"
    holders[0].cancel()
    await holders[1]
