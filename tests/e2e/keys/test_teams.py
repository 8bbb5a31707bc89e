"""Teams, the people behind a shared key, and limits that hold under a burst."""

import asyncio

import pytest

from testbed.harness import until
from testbed.scripted import after, failure
from tests.support.faults import keys, origin, prompts, refusal, said, secret

# With `max_tokens: 3`, a request reserves 1 and costs 1.
PRICED = {"price": {"output": 1e6 / 3}}


async def burst(gateway, gate, upstream, names, admitted, **fields):
    """Send a request for each name at once, and let the upstream answer when all the others have been refused."""
    asked = [asyncio.create_task(gateway.chat(secret(name), **fields)) for name in names]
    await until(lambda: sum(task.done() for task in asked) + upstream.active == len(names))
    assert upstream.active == admitted
    gate.set()
    return await asyncio.gather(*asked)


@pytest.mark.parametrize("owner", ["key", "team", "user"])
async def test_a_budget_of_5_met_by_100_requests_at_once_spends_5(start_gateway, scripted, owner):
    gate, budget = asyncio.Event(), {"budget": {"day": 4.9}}
    upstream = await scripted(default=after(gate))
    own = {"key": budget, "user": {"per_user": budget}}.get(owner, {})
    gateway = await start_gateway(
        upstream.config(models={"chat": PRICED}),
        keys=keys("a", "b", team="lab", **own),
        teams=[{"name": "lab"} | (budget if owner == "team" else {})],
    )
    replies = await burst(gateway, gate, upstream, "ab" * 50 if owner == "team" else "a" * 100, 5, max_tokens=3)

    early = next(reply for reply in replies if reply.status == 429)
    assert "reserved" in early.json["error"]["message"]
    assert (early.headers["Retry-After"], early.headers.get("x-should-retry")) == ("1", None)
    assert gateway.sql("SELECT round(sum(cost), 6) AS cost FROM requests") == [{"cost": 5}]
    await until(lambda: len(gateway.events("budget")) == 2)
    assert all(event["per_user"] == (owner == "user") for event in gateway.events("budget"))

    await gateway.stop()
    await gateway.start()
    late = await gateway.chat(secret("a"))
    assert (refusal(late), late.headers["x-should-retry"]) == ((429, "budget_exceeded"), "false")


async def test_a_reserved_budget_moves_a_request_only_to_a_private_upstream(start_gateway, scripted):
    gate = asyncio.Event()
    paid, free = await scripted(default=after(gate)), await scripted()
    gateway = await start_gateway(
        paid.config("paid", private=True, models={"chat": PRICED, "other": PRICED}),
        free.config("cloud", allow=["chat", "other"], prices={"*": {}}),
        free.config("box", private=True, allow="other"),
        keys=keys("a", budget={"day": 0.5}),
    )
    running = asyncio.create_task(gateway.chat(secret("a"), max_tokens=3))
    await until(lambda: paid.active)
    assert refusal(await gateway.chat(secret("a"))) == (429, "budget_exceeded")
    assert origin(await gateway.chat(secret("a"), model="other")) == "box"
    gate.set()
    await running
    assert origin(await gateway.chat(secret("a"))) == "cloud"


async def test_a_request_that_is_refused_upstream_gives_its_reservation_back(start_gateway, scripted):
    upstream = await scripted(failure(400))
    gateway = await start_gateway(upstream.config(models={"chat": PRICED}), keys=keys("a", budget={"day": 0.5}))
    assert [(await gateway.chat(secret("a"))).status for _ in range(3)] == [400, 200, 429]


async def test_a_request_must_satisfy_its_key_and_its_team(start_gateway, scripted):
    box, cloud = await scripted(), await scripted()
    team = {"name": "legal", "private_only": True, "deny": "big", "requests_per_minute": 4, "bodies": False}
    gateway = await start_gateway(
        cloud.config("cloud"),
        box.config("box", private=True),
        keys=keys("a", team="legal", bodies=True, requests_per_minute=100) + keys("b", team="legal", deny="chat"),
        teams=[team | {"user_header": "X-User"}],
    )
    first = await gateway.chat(secret("a"), {"X-User": "u1"})
    row = await gateway.row(first.id)
    assert (row["upstream"], row["team"], row["end_user"], row["request_json"]) == ("box", "legal", "u1", None)
    assert (first.headers["x-ratelimit-limit-requests"], first.headers["x-ratelimit-remaining-requests"]) == ("4", "3")
    assert (await gateway.chat(secret("a"), model="big")).status == (await gateway.chat(secret("b"))).status == 403
    assert (await gateway.chat(secret("b"), model="small")).status == 200
    assert "The team 'legal' may make 4" in (await gateway.chat(secret("a"))).json["error"]["message"]


async def test_each_user_of_a_shared_key_has_limits_of_their_own(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config(), keys=keys("webui", per_user={"requests_per_minute": 1}))
    users = ["ann", "bob", "ann", None, None]
    assert [(await gateway.chat(secret("webui"), user=user)).status for user in users] == [200, 200, 429, 200, 429]


async def test_refused_requests_do_not_use_up_a_rate_that_others_share(start_gateway, scripted):
    gateway = await start_gateway(
        (await scripted()).config(private=True, models={"chat": {}, "paid": PRICED}),
        keys=[
            *keys("web", requests_per_minute=3, per_user={"requests_per_minute": 2}),
            *keys("wordy", team="lab", tokens_per_minute=1),
            *keys("broke", team="lab", budget={"day": 0}),
            *keys("mate", team="lab", budget={"day": 100}),
        ],
        teams=[{"name": "lab", "requests_per_minute": 5}],
    )

    async def statuses(name, count, **fields):
        return [(await gateway.chat(secret(name), **fields)).status for _ in range(count)]

    assert await statuses("web", 5, user="alice") == [200, 200, 429, 429, 429]
    assert await statuses("web", 2, user="bob") == [200, 429]

    assert await statuses("wordy", 6) == [200] + [429] * 5
    assert await statuses("broke", 6, model="paid") == [429] * 6
    assert await statuses("broke", 1) == [200]
    assert await statuses("broke", 1, messages=5) == [400]
    assert await statuses("mate", 2, model="paid") == [200, 200]
    last = await gateway.chat(secret("mate"))
    assert "The team 'lab' may make 5" in last.json["error"]["message"]
    assert int(last.headers["Retry-After"]) > 1


async def test_a_huge_token_limit_reserves_only_the_models_context(start_gateway, scripted):
    gate = asyncio.Event()
    upstream = await scripted(default=after(gate))
    model = {"price": {"input": 1e6, "output": 1e6}, "capabilities": {"context_length": 8000}}
    gateway = await start_gateway(upstream.config(models={"chat": model}), keys=keys("a", budget={"day": 1}))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    running = asyncio.create_task(gateway.chat(secret("a"), max_tokens=10**9, messages=said([image])))
    await until(lambda: upstream.active)
    assert (await gateway.get("/v1/usage", secret("a"))).json["reserved"] == 4 + 1600 + 8000
    gate.set()
    await running


async def test_users_take_turns_within_their_keys_turns(start_gateway, scripted):
    gate = asyncio.Event()
    upstream = await scripted(default=after(gate))
    gateway = await start_gateway(
        upstream.config(max_concurrency=1), keys=keys("webui", "other"), limits={"max_queue": 6}
    )
    asked = []
    for key, user in [("webui", "batch")] * 5 + [("other", "x")] * 2 + [("webui", "person")]:
        asked.append(asyncio.create_task(gateway.chat(secret(key), user=user, messages=said(user))))
        await until(lambda: len(gateway.sql("SELECT 1 FROM requests")) == len(asked))
    gate.set()
    assert [reply.status for reply in await asyncio.gather(*asked)] == [200] * 4 + [429] + [200] * 3
    assert prompts(upstream) == ["batch", "batch", "x", "person", "x", "batch", "batch"]


async def test_tokens_per_minute_are_reserved_and_settled(start_gateway, scripted):
    gate = asyncio.Event()
    upstream = await scripted(default=after(gate))
    gateway = await start_gateway(upstream.config(), keys=keys("a", tokens_per_minute=250))
    replies = await burst(gateway, gate, upstream, "a" * 10, 3, max_tokens=94)
    assert {refusal(reply) for reply in replies if reply.status != 200} == {(429, "rate_limit_exceeded")}
    headers = (await gateway.chat(secret("a"), max_tokens=4)).headers
    assert [headers[f"x-ratelimit-{name}-tokens"] for name in ("limit", "remaining", "reset")] == [
        "250",
        str(250 - 3 * 13 - 10),
        "60s",
    ]


async def test_people_can_see_their_own_spend_and_limits(start_gateway, scripted):
    gateway = await start_gateway(
        (await scripted()).config(models={"chat": PRICED}),
        keys=keys("a", team="lab", budget={"day": 5}, requests_per_minute=9) + keys("b", team="lab"),
        teams=[{"name": "lab", "budget": {"month": 50}}],
    )
    for name in "abb":
        await gateway.chat(secret(name))
    usage = (await gateway.get("/v1/usage", secret("a"))).json
    assert (usage["key"], usage["team"], usage["spent"]) == ("a", "lab", {"day": 1, "week": 1, "month": 1})
    assert (usage["budget"], usage["requests_per_minute"]) == ({"day": 5, "week": None, "month": None}, 9)
    assert (usage["team_usage"]["spent"]["month"], usage["team_usage"]["budget"]["month"]) == (3, 50)
    assert (await gateway.get("/v1/usage")).status == 401


async def test_a_lapsed_key_is_told_why_and_logged_by_name(start_gateway, scripted):
    entries = [
        *keys("expired", expires="2020-01-31"),
        *keys("disabled", enabled=False),
        *keys("disbanded", team="old"),
        *keys("valid", expires="2999-01-01T00:00:00+02:00"),
    ]
    gateway = await start_gateway((await scripted()).config(), keys=entries, teams=[{"name": "old", "enabled": False}])
    for name, words in {"expired": "has expired", "disabled": "is disabled", "disbanded": "team is disabled"}.items():
        reply = await gateway.chat(secret(name))
        assert (refusal(reply), words in reply.json["error"]["message"]) == ((401, "invalid_api_key"), True)
        row = await gateway.row(reply.id)
        assert (row["key_name"], row["team"]) == (name, "old" if name == "disbanded" else None)
    assert (await gateway.chat(secret("valid"))).status == 200


async def test_a_disabled_upstream_finishes_its_requests_and_takes_no_more(start_gateway, scripted):
    gate = asyncio.Event()
    box, spare = await scripted(default=after(gate)), await scripted()
    upstreams = [box.config("box", max_concurrency=1), spare.config("spare", allow="chat")]
    gateway = await start_gateway(*upstreams)
    running = asyncio.create_task(gateway.chat())
    await until(lambda: box.active)
    waiting = asyncio.create_task(gateway.chat())
    await until(lambda: len(gateway.sql("SELECT 1 FROM requests")) == 2)

    await gateway.reload({"upstreams": [upstreams[0] | {"enabled": False}, upstreams[1]]})
    assert origin(await waiting) == "spare"
    assert refusal(await gateway.chat(model="other")) == (503, "upstream_disabled")
    gate.set()
    assert (origin(await running), len(box.requests)) == ("box", 1)
