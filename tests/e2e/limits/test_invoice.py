"""The cost is the provider's invoice, budgets fail closed, and totals outlive their requests."""

import json

import psutil
import pytest

from testbed.harness import HELLO
from testbed.scripted import DONE, ROLE, chunk, completion, failure, reply, sse, text
from tests.support.faults import keys, origin, refusal, secret
from tests.support.media import HELLO_WAV

SEAL_KEY = "s" * 40
PRICED = {"price": {"input": 100_000, "output": 200_000}}  # the scripted answer then costs 1.6
TOKENS = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
# Sonnet's own part comes to 0.0075, and its advisor's to 0.9875.
ADVISED = {
    "input_tokens": 2500,
    "output_tokens": 250,
    "iterations": [
        {"type": "message", "input_tokens": 1000, "output_tokens": 50},
        {"type": "advisor_message", "model": "claude-opus-5", "input_tokens": 150_000, "output_tokens": 9500},
        {"type": "message", "input_tokens": 1500, "output_tokens": 200},
    ],
}


@pytest.fixture(params=["sqlite", "postgres"])
def audit(request):
    return {"database": request.getfixturevalue("postgres_url")} if request.param == "postgres" else {}


def message(usage):
    content = [{"type": "text", "text": "Hi"}]
    return {"id": "m", "type": "message", "role": "assistant", "content": content, "stop_reason": "end_turn"} | {
        "usage": usage
    }


def claude(upstream, **settings):
    return upstream.config("claude", type="anthropic", url=upstream.url, api_key="k", **settings)


def ask_claude(gateway, key=None, **fields):
    body = {"model": "claude-sonnet-5-5", "max_tokens": 100, "messages": HELLO} | fields
    return gateway.post("/v1/messages", body, key)


async def rows(gateway, *arguments):
    result = await gateway.command(*arguments, "--format", "jsonl")
    assert result.returncode == 0, result.stderr
    return list(map(json.loads, result.stdout.splitlines()))


async def test_all_that_anthropic_bills_is_priced_and_can_be_priced_again(start_gateway, scripted, audit):
    first = {"input_tokens": 1000, "output_tokens": 1, "cache_read_input_tokens": 50_000, "inference_geo": "us"}
    first |= {"cache_creation_input_tokens": 10_000, "cache_creation": {"ephemeral_1h_input_tokens": 6000}}
    last = {"output_tokens": 2000, "server_tool_use": {"web_search_requests": 2}}
    events = sse(
        {"type": "message_start", "message": message(first) | {"content": [], "stop_reason": None}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Hi"}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": last},
        {"type": "message_stop"},
    )
    upstream = await scripted(reply(message(ADVISED)), events, events)
    gateway = await start_gateway(claude(upstream, catalogue="anthropic"), audit=audit | {"seal_key": SEAL_KEY})
    await ask_claude(gateway)
    await ask_claude(gateway, stream=True)
    await gateway.chat(model="claude-sonnet-5-5", stream=True)
    await gateway.stop()

    logged = await rows(gateway, "sql", "SELECT cost, cost_source FROM requests ORDER BY started_at")
    assert logged == [{"cost": pytest.approx(cost), "cost_source": "catalogue"} for cost in (0.995, 0.0871, 0.0871)]
    assert (await gateway.command("verify")).returncode == 0
    (as_logged,) = await rows(gateway, "usage", "--by", "upstream_model")
    assert (as_logged["upstream_model"], as_logged["cost"]) == ("claude-sonnet-5-5", pytest.approx(1.1692))
    assert await rows(gateway, "usage", "--by", "upstream_model", "--reprice") == [as_logged]

    corrected = claude(upstream, catalogue="anthropic", prices={"claude-opus-*": {"input": 1}})
    gateway.write_config(gateway.config | {"upstreams": [corrected]})
    assert (await rows(gateway, "usage", "--reprice"))[0]["cost"] == pytest.approx(1.1692 - 0.9875 + 0.15)
    assert await rows(gateway, "usage", "--by", "upstream_model") == [as_logged]


async def test_the_replys_tier_decides_and_each_cost_names_its_source(start_gateway, scripted):
    last = chunk(finish_reason="stop", service_tier="priority")
    upstream = await scripted(
        reply(completion(usage=TOKENS, service_tier="default")),
        sse(ROLE | {"service_tier": "auto"}, text("Hi"), last, chunk(choices=[], usage=TOKENS), DONE),
        reply(completion(usage=TOKENS | {"cost": 0.25})),
    )
    gateway = await start_gateway(upstream.config(catalogue="openai", allow="*", models={"chat": PRICED}))

    async def cost_of(**fields):
        row = await gateway.row((await gateway.chat(**fields)).id)
        return row["cost"] and round(row["cost"], 9), row["cost_source"]

    assert await cost_of(model="gpt-4o-mini", service_tier="priority") == (0.00021, "catalogue")
    assert await cost_of(model="gpt-4o-mini", stream=True) == (0.00035, "catalogue")
    assert await cost_of() == (0.25, "reported")
    assert await cost_of(model="CHAT") == (1.6, "file")
    assert await cost_of(model="unheard-of") == (None, None)
    assert not any("pydantic" in each.path for each in psutil.Process(gateway.process.pid).memory_maps())

    listed = {row["model"]: row for row in await rows(gateway, "prices")}
    assert (listed["chat"]["source"], listed["chat"]["input"]) == ("file", 100_000)
    assert (listed["gpt-4o-mini"]["source"], listed["gpt-4o-mini"]["cached_input"]) == ("catalogue", 0.075)
    assert [row["source"] for row in await rows(gateway, "prices", "unheard-of")] == ["none"]
    assert "both from the file and from the catalogue" in (await gateway.command("check")).stdout


async def test_a_budget_passes_over_what_has_no_price_and_then_stays_private(start_gateway, scripted):
    cloud, other, own = await scripted(), await scripted(), await scripted()
    gateway = await start_gateway(
        cloud.config("cloud", models={"chat": {}, "outside": {}, "priced": PRICED}),
        other.config("other", models={"chat": PRICED, "outside": {"price": {}}}),
        own.config("own", private=True, models={"chat": {}}),
        keys=[*keys("a", budget={"day": 1}), *keys("b")],
    )
    assert origin(await gateway.chat(secret("a"))) == "own"
    assert refusal(await gateway.chat(secret("a"), model="outside")) == (403, "price_unknown")
    assert refusal(await gateway.chat(secret("a"), model="priced", models=["chat"])) == (403, "price_unknown")
    assert not cloud.requests and not other.requests
    assert origin(await gateway.chat(secret("b"))) == "cloud"
    for said in (gateway.log, (await gateway.command("check")).stdout):
        assert "key 'a', 'cloud' is passed over for what has no price there: 'chat', 'outside'" in said
        assert "`price`" in said and "`private: true`" in said


async def test_a_spent_budget_stops_models_with_list_prices_or_reported_costs(start_gateway, scripted):
    router = await scripted(default=reply(completion(usage=TOKENS | {"cost": 2})))
    listed, free = await scripted(), await scripted()
    gateway = await start_gateway(
        router.config("router", type="openrouter", models={"chat": {}}),
        listed.config("listed", catalogue="openai", allow="gpt-*"),
        free.config("free", allow=["gpt-4o", "zero"], prices={"*": {}}),
        keys=keys("a", budget={"day": 1}),
    )
    assert origin(await gateway.chat(secret("a"))) == "router"
    for model in ("chat", "gpt-4o"):
        assert refusal(await gateway.chat(secret("a"), model=model)) == (429, "budget_exceeded")
    assert origin(await gateway.chat(secret("a"), model="zero")) == "free"
    assert (len(router.requests), len(listed.requests), len(free.requests)) == (1, 0, 1)


async def test_a_budget_needs_an_advisors_price_and_counting_tokens_follows_it(start_gateway, scripted):
    upstream = await scripted(default=reply(message(ADVISED)))
    gateway = await start_gateway(
        claude(upstream, prices={"claude-sonnet-*": {"input": 1}}), keys=keys("a", budget={"day": 1})
    )
    advisor = {"type": "advisor_20260301", "name": "advisor", "model": "claude-opus-5"}
    assert (await ask_claude(gateway, secret("a"), tools=[advisor])).status == 403
    body = {"model": "claude-opus-5", "messages": HELLO}
    assert (await gateway.post("/v1/messages/count_tokens", body, secret("a"))).status == 200
    assert not upstream.requests


async def test_a_list_price_does_not_send_a_recording_out(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config(catalogue="openai"))
    with pytest.raises(Exception, match="only for names in its `models` or `prices`"):
        await gateway.openai().audio.transcriptions.create(model="whisper-1", file=("a.wav", HELLO_WAV))
    assert not upstream.requests


async def test_totals_survive_retention(start_gateway, scripted, audit):
    cloud, own = await scripted(failure(500)), await scripted()
    gateway = await start_gateway(
        cloud.config("cloud", models={"chat": PRICED | {"name": "behind"}, "unpriced": {}}),
        own.config("own", private=True, models={"local": {}}),
        teams=[{"name": "t"}],
        keys=[*keys("a", team="t"), *keys("b")],
        routing={"retries": 0},
        audit=audit | {"seal_key": SEAL_KEY},
    )
    for key in "ab":
        for model in ("chat", "chat", "unpriced", "local", "missing"):
            await gateway.chat(secret(key), model=model, user="ann")
    await gateway.stop()
    questions = [
        ("--by", "day", "--by", "key", "--by", "upstream_model"),
        ("--by", "month", "--by", "upstream", "--team", "t", "--since", "2020-01-01"),
        ("--without", "team"),
        ("--until", "2020-01-01"),
    ]
    before = [await rows(gateway, "usage", *question) for question in questions]
    unknown = {row["model"]: row["without_cost"] for row in before[2]}
    assert unknown == {"chat": 0, "unpriced": 1, "local": 0, "missing": 0}

    gateway.write_config(gateway.config | {"audit": gateway.config["audit"] | {"keep_days": 0}})
    assert "Deleted 10 requests" in (await gateway.command("prune")).stdout

    (never_served,) = (row for row in before[2] if row["model"] == "missing")
    before[2].remove(never_served)
    before[2].insert(1, never_served | {"model": None})  # a client's own text is not kept for good
    assert [await rows(gateway, "usage", *question) for question in questions] == before
    assert "whole" not in (await gateway.command("usage")).stdout
    for question in (("--by", "user"), ("--outcome", "ok"), ("--since", "1m")):
        assert "whole only from" in (await gateway.command("usage", *question)).stdout
    assert (await gateway.command("verify")).returncode == 0

    gateway.write_config(gateway.config | {"audit": gateway.config["audit"] | {"keep_days": None}})
    await gateway.start()
    await gateway.chat(secret("b"))
    await gateway.stop()
    (total,) = await rows(gateway, "usage", "--model", "chat")
    assert (total["requests"], total["failed"], total["cost"]) == (5, 1, pytest.approx(6.4))


async def test_only_a_cloud_upstream_needs_the_catalogue(start_gateway, scripted, tmp_path):
    (tmp_path / "genai_prices.py").write_text("raise ImportError('out of order')")
    upstream = await scripted()
    gateway = await start_gateway(upstream.config(), env={"PYTHONPATH": str(tmp_path)})
    await gateway.reload(gateway.config | {"upstreams": [upstream.config(catalogue="openai")]})
    assert "The catalogue of prices could not be read: ImportError: out of order" in gateway.log
    assert (await gateway.chat()).status == 200


async def test_a_responses_upstream_is_charged_for_its_tier_cache_and_searches(start_gateway, scripted):
    details = {"cached_tokens": 0, "cache_write_tokens": 1000, "cache_write_tokens_details": {"ttl_12h_tokens": 1000}}
    usage = {"input_tokens": 1000, "output_tokens": 0, "input_tokens_details": details}
    said = {"type": "message", "id": "m", "role": "assistant", "content": [{"type": "output_text", "text": "Hi"}]}
    response = {"id": "r", "status": "completed", "output": [said], "usage": usage, "service_tier": "priority"}
    upstream = await scripted(reply(response | {"tool_usage": {"web_search": {"num_requests": 3}}}))
    gateway = await start_gateway(upstream.config(catalogue="openai", api="responses"))
    row = await gateway.row((await gateway.chat(model="gpt-5.6-sol")).id)
    (listed,) = await rows(gateway, "prices", "gpt-5.6-sol")
    assert row["cost"] == pytest.approx(listed["other"]["tiers"]["priority"]["input"] * 2.5 / 1000 + 0.03)
