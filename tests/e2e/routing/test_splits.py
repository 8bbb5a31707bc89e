"""`routing.splits`."""

import asyncio
from collections import Counter

from testbed.scripted import after, failure
from tests.support.faults import keys, origin, said, secret, trail
from tests.support.guard_samples import CARD

ALL_NEXT = {"splits": {"chat": {"chat": 0, "next": 100}}, "retries": 0}


def two_sides(upstream, **of_next):
    return (
        upstream.config("old", models={"chat": {"name": "old-7b"}}, private=True),
        upstream.config("new", models={"next": {"name": "new-7b"} | of_next}, private=False),
    )


async def test_the_share_holds_under_load_and_a_conversation_keeps_its_side(start_gateway, scripted):
    upstreams = two_sides(await scripted(default=after(0.01)))
    gateway = await start_gateway(*upstreams, routing={"splits": {"chat": {"chat": 90, "next": 10}}})

    async def sides(count, messages_for):
        replies = await asyncio.gather(*(gateway.chat(messages=messages_for(f"Hi {n}")) for n in range(count)))
        return list(map(origin, replies))

    def later_turn(opening):
        answer = {"role": "assistant", "content": "Yes?"}
        return [
            {"role": "system", "content": "It is noon"},
            *said([{"type": "text", "text": opening}]),
            answer,
            *said("Go on"),
        ]

    first = await sides(200, said)
    assert 10 <= Counter(first)["new"] <= 30
    assert await sides(60, later_turn) == first[:60]
    assert "new-7b" in (await gateway.command("usage", "--by", "upstream_model")).stdout
    assert "10% of conversations go first to next, at new" in (await gateway.command("route", "chat")).stdout

    await gateway.reload({"upstreams": upstreams, "routing": {"splits": {"chat": {"chat": 50, "next": 50}}}})
    moves = set(zip(first, await sides(60, said), strict=False))
    assert moves == {("old", "old"), ("old", "new"), ("new", "new")}
    named = [await gateway.chat(None, {"x-conversation-id": "one"}, messages=said(f"Hi {n}")) for n in range(12)]
    assert len(set(map(origin, named))) == 1


async def test_what_forbids_the_other_side_leaves_a_request_on_its_model(start_gateway, scripted):
    restricted = {
        "listed": {"allow": ["chat"]},
        "private": {"private_only": True},
        "low": {"priority": "low"},
        "spent": {"budget": {"day": 0}},
    }
    gateway = await start_gateway(
        *two_sides(await scripted(), price={"input": 1, "output": 1}),
        routing=ALL_NEXT,
        keys=[*keys("free"), *(keys(name, **rules)[0] for name, rules in restricted.items())],
        guards=[{"name": "cards", "detect": ["card"], "action": "keep_private"}],
    )
    assert (await gateway.chat(secret("free"))).json["model"] == "next"
    assert origin(await gateway.chat(secret("free"), messages=said(CARD))) == "old"
    for name in restricted:
        assert await trail(gateway, await gateway.chat(secret(name))) == [("old", "ok")]


async def test_a_side_that_lacks_a_price_or_fails_gives_way_and_embeddings_are_not_split(start_gateway, scripted):
    upstream = await scripted(failure(500))
    priced = upstream.config("old", models={"chat": {"price": {"input": 1, "output": 1}}}, private=False)
    people = [*keys("free"), *keys("thrifty", budget={"day": 1})]
    gateway = await start_gateway(priced, two_sides(upstream)[1], routing=ALL_NEXT, keys=people)
    assert await trail(gateway, await gateway.chat(secret("free"))) == [("new", "server_error"), ("old", "ok")]
    assert await trail(gateway, await gateway.chat(secret("thrifty"))) == [("old", "ok")]
    await gateway.post("/v1/embeddings", {"model": "chat", "input": "Hi"}, secret("free"))
    assert [seen.body["model"] for seen in upstream.requests[3:]] == ["chat"]


async def test_check_names_a_faulty_split_and_one_that_would_send_prompts_outside(start_gateway, scripted):
    upstreams = two_sides(await scripted())
    gateway = await start_gateway(*upstreams)
    await gateway.row((await gateway.chat()).id)

    gateway.write_config({"upstreams": upstreams, "routing": {"splits": {"chat": {"nxet": 10}}}})
    complaint = (await gateway.command("check")).stderr
    assert "must add up to 100, not 10" in complaint and "no upstream serves the model 'nxet'" in complaint

    gateway.write_config({"upstreams": upstreams, "routing": ALL_NEXT})
    assert (
        "Would newly be sent to an upstream that is not private"
        in (await gateway.command("check", "--against-log")).stdout
    )
