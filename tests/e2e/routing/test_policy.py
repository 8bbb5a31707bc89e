"""A key's rules hold on every hop, and `gateway route` tells the same story."""

import asyncio
import re

import pytest

from testbed.scripted import after, failure
from tests.support.faults import keys, launch, origin, refusal, secret, trail

# A key's rules, and the upstreams that a request for `chat` then reaches when all of them fail.
RULES = {
    "free": ({}, ["gpu", "cloud", "cloud", "laptop"]),
    "private": ({"private_only": True}, ["gpu", "laptop"]),
    "pinned": ({"upstreams": ["cloud"]}, ["cloud", "cloud"]),
    "allow": ({"allow": ["CHAT", "small"]}, ["gpu", "cloud", "laptop"]),
    "deny-fallback": ({"deny": ["sm?ll"]}, ["gpu", "cloud", "cloud"]),
    "deny-behind-alias": ({"deny": ["vendor/*-70b"]}, ["gpu", "laptop"]),
    "deny-requested": ({"deny": ["chat"]}, []),
    "nothing-left": ({"private_only": True, "upstreams": ["cloud"]}, []),
}


async def test_rules_hold_across_retries_and_fallbacks_as_route_explains(start_gateway, scripted):
    upstream = await scripted(default=failure(500))
    gateway = await start_gateway(
        upstream.config("gpu", private=True, models={"chat": "llama"}),
        upstream.config("cloud", models={"chat": "vendor/a-70b:v1", "big": "vendor/b-70b"}),
        upstream.config("laptop", private=True, models={"small": "tiny"}),
        routing={"fallbacks": {"chat": ["big", "small"]}},
        keys=[keys(name, **rules)[0] for name, (rules, _) in RULES.items()],
    )

    replies = await asyncio.gather(*(gateway.chat(secret(name)) for name in RULES))

    for reply, (name, (_, expected)) in zip(replies, RULES.items(), strict=True):
        assert refusal(reply) == ((502, "upstream_error") if expected else (403, "model_not_allowed")), name
        attempts = await gateway.attempts(reply.id)
        assert [each["upstream"] for each in attempts] == [each for each in expected for _ in range(2)], name
        assert all(each["private"] == (each["upstream"] != "cloud") for each in attempts)
        explained = await gateway.command("route", "chat", "--key", name)
        assert re.findall(r"\d\. (\w+):", explained.stdout) == expected
        assert (explained.returncode == 0) == bool(expected)
    assert len(upstream.requests) == len(gateway.sql("SELECT * FROM attempts"))
    assert refusal(await gateway.chat(secret("free"), model="llama")) == (404, "model_not_found")
    assert refusal(await gateway.chat(secret("allow"), models=["big"])) == (403, "model_not_allowed")


@pytest.mark.parametrize("change", ["key tightened", "key loosened", "upstream no longer private"])
async def test_a_request_in_flight_is_held_to_the_old_and_the_new_file(start_gateway, scripted, change):
    gate = asyncio.Event()
    gpu, other = await scripted(after(gate, failure(404))), await scripted()

    def config(private_only, is_private=False):
        upstreams = [gpu.config("gpu", private=True), other.config("other", private=is_private)]
        return {"upstreams": upstreams, "keys": keys("a", private_only=private_only)}

    before, later = {
        "key tightened": (config(False), config(True)),
        "key loosened": (config(True), config(False)),
        "upstream no longer private": (config(True, is_private=True), config(True)),
    }[change]
    gateway = await start_gateway(*before["upstreams"], keys=before["keys"])
    request = await launch(gateway, secret("a"))

    await gateway.reload(later)
    gate.set()

    assert await trail(gateway, await request) == [("gpu", "not_found")]
    assert not other.requests


async def test_a_waiting_request_follows_a_reload(start_gateway, scripted):
    gate = asyncio.Event()
    old, new = await scripted(after(gate)), await scripted()
    gateway = await start_gateway(old.config("old", max_concurrency=1), keys=keys("a", "b"))
    holder, barred, moved = [await launch(gateway, secret(name)) for name in "aab"]

    upstreams = [new.config("new"), old.config("old", max_concurrency=1)]
    await gateway.reload({"upstreams": upstreams, "keys": keys("a", private_only=True) + keys("b")})

    assert refusal(await barred) == (403, "model_not_allowed")
    assert origin(await moved) == "new"
    gate.set()
    assert origin(await holder) == "old" and len(old.requests) == 1
