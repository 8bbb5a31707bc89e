"""Priority: an order in the queue, and where a low request may go."""

import asyncio

from testbed.scripted import FOREVER, after, failure
from tests.support.faults import keys, launch, origin, prompts, refusal, said, secret

KEYS = [
    *keys("boss", priority="high"),
    *keys("person"),
    *keys("nightly", priority="low"),
    *keys("member", priority="high", team="jobs"),
]
PEOPLE = {"keys": KEYS, "teams": [{"name": "jobs", "priority": "low"}]}


async def line_up(gateway, *labels):
    """A label is a key's name and a number, and then perhaps the priority that the request asks for."""
    requests = []
    for label in labels:
        name, _, *asked = label.split()
        headers = {"x-gateway-priority": asked[0]} if asked else {}
        requests.append(await launch(gateway, secret(name), headers, messages=said(label)))
    return requests


async def test_higher_priorities_go_first_and_clients_take_turns_within_one(start_gateway, scripted):
    gate = asyncio.Event()
    upstream = await scripted(after(gate))
    gateway = await start_gateway(upstream.config(max_concurrency=1), **PEOPLE)
    lows = "nightly 1 high", "nightly 2", "member 1", "boss 1 Low"
    requests = await line_up(gateway, "nightly 0", *lows, "person 1", "person 2 high", "boss 2")

    gate.set()
    await asyncio.gather(*requests)

    assert prompts(upstream)[1:4] == ["boss 2", "person 1", "person 2 high"]
    assert prompts(upstream)[4:] == ["nightly 1 high", "member 1", "boss 1 Low", "nightly 2"]
    assert refusal(await gateway.chat(secret("boss"), {"x-gateway-priority": "urgent"})) == (400, "invalid_priority")


async def test_low_requests_never_fill_the_queue_against_the_others(start_gateway, scripted):
    gate = asyncio.Event()
    upstream = await scripted(after(gate))
    gateway = await start_gateway(upstream.config(max_concurrency=1), limits={"max_queue": 2}, **PEOPLE)
    requests = await line_up(gateway, "nightly 0", "nightly 1", "member 1", "person 1", "person 2", "nightly 2")

    gate.set()

    assert [reply.status for reply in await asyncio.gather(*requests)] == [200, 429, 429, 200, 200, 429]


async def test_a_low_request_waits_for_the_gpu_while_others_spill(start_gateway, scripted):
    gate = asyncio.Event()
    gpu, cloud = await scripted(after(gate)), await scripted()
    gateway = await start_gateway(
        gpu.config("gpu", max_concurrency=1, timeouts={"queue": 0}), cloud.config("cloud", private=False), **PEOPLE
    )
    requests = await line_up(gateway, "nightly 0", "nightly 1", "person 1 low", "person 2")
    await requests[-1]

    gate.set()

    assert [origin(reply) for reply in await asyncio.gather(*requests)] == ["gpu", "gpu", "gpu", "cloud"]


async def test_a_low_request_waits_only_for_the_total_timeout(start_gateway, scripted):
    gpu = await scripted(after(FOREVER))
    gateway = await start_gateway(gpu.config(max_concurrency=1), **PEOPLE)
    (holder,) = await line_up(gateway, "person 0")
    await gateway.reload({"upstreams": [gpu.config(max_concurrency=1, timeouts={"total": 0.2})]} | PEOPLE)
    assert refusal(await gateway.chat(secret("nightly"))) == (429, "queue_timeout")
    holder.cancel()


async def test_a_low_request_leaves_only_if_its_model_has_no_private_upstream(start_gateway, scripted):
    gpu, cloud = await scripted(default=failure(500)), await scripted()
    gateway = await start_gateway(
        gpu.config("gpu", allow=["chat"], private=True),
        gpu.config("drained", allow=["old"], enabled=False, private=True),
        cloud.config("cloud", private=False),
        routing={"retries": 0, "fallbacks": {"chat": ["big"]}},
        keys=[*keys("nightly", priority="low"), *keys("outsider", priority="low", upstreams=["cloud"])],
    )
    assert (await gateway.chat(secret("nightly"))).status == 502
    assert refusal(await gateway.chat(secret("nightly"), model="old")) == (503, "upstream_disabled")
    assert "only private upstreams" in (await gateway.chat(secret("outsider"))).json["error"]["message"]
    assert cloud.requests == []
    assert origin(await gateway.chat(secret("nightly"), model="big")) == "cloud"
    assert "a `low` request stays" in (await gateway.command("route", "chat", "--key", "nightly")).stdout
