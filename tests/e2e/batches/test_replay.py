"""`gateway replay`, and its page."""

import json
import sqlite3
from contextlib import closing

import pytest

from gateway.batches.replay import without_providers_work
from testbed.scripted import completion, failure, reply
from tests.support.batches import echo, rows
from tests.support.faults import keys, prompts, said, secret
from tests.support.pages import markup_of, words_of

ADMIN = {"name": "admin", "key": "sk-admin", "roles": ["admin"]}
FUNCTION = {"type": "function", "function": {"name": "weather"}}


def says(text):
    return reply(completion({"content": text}))


def calls(name, arguments):
    call = {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}
    return reply(completion({"content": None, "tool_calls": [call]}, "tool_calls"))


def by_prompt(behaviours):
    return lambda request, body: behaviours[body["messages"][-1]["content"]](request, body)


@pytest.fixture
async def big(scripted):
    return await scripted(default=echo)


@pytest.fixture
async def new(scripted):
    return await scripted(default=echo)


@pytest.fixture
def start(start_gateway, big, new):
    def start(is_new_private=True, **settings):
        return start_gateway(
            big.config("old", models={"big": {"price": {"input": 1e5, "output": 0}}}),
            new.config("next", private=is_new_private, models={"new": {"price": {"input": 1e4, "output": 0}}}),
            **settings,
        )

    return start


async def test_the_two_sides_are_compared(start, big, new, audit):
    cases = {
        "alike": (says("It is fine"), says("It is fine")),
        "same call": (calls("weather", '{"a": 1, "b": 2}'), calls("weather", '{"b":2,"a":1}')),
        "reworded": (says("It is fine"), says("<b>All</b> is well")),
        "json": (says('{"a": 1}'), says('Sure: {"a": 1}')),
        "arguments": (calls("weather", '{"a": 1}'), calls("weather", '{"a": 2}')),
        "tool": (calls("weather", "{}"), says("No idea")),
        "broken": (says("Fine"), failure(400, "No")),
    }
    big.default, new.default = (by_prompt({name: both[side] for name, both in cases.items()}) for side in (0, 1))
    team = {"name": "lab", "budget": {"day": 100}, "requests_per_minute": len(cases)}
    gateway = await start(
        keys=[ADMIN, *keys("a", team="lab")], teams=[team], routing={"fallbacks": {"new": ["big"]}}, audit=audit
    )
    for text in cases:
        await gateway.chat(secret("a"), model="big", messages=said(text), tools=[FUNCTION], stream=text == "alike")

    done = await gateway.command("replay", "--from", "big", "--model", "new", "--since", "7d")
    table = " ".join(done.stdout.split())
    for figures in (
        "requests 7 7",
        "errors 0 1",
        "cost 6.000000 0.600000",
        "valid JSON, of 1 1 0",
        "same tool, of 3 2",
    ):
        assert figures in table, done
    assert "same arguments, of 3 1" in table and len(big.requests) == 7
    replays = await rows(gateway, "SELECT key_name, team FROM requests WHERE replay_of IN (SELECT id FROM requests)")
    assert replays == [{"key_name": "replay", "team": None}] * 7
    markup = await markup_of(gateway, done.stderr.split()[-1], "sk-admin")
    places = [markup.index(f'"auto">{text}</b>') for text in list(cases)[:1:-1]]
    assert places == sorted(places) and "<b>All</b> is well" in words_of(markup)
    assert len(await rows(gateway, """SELECT at FROM event WHERE kind = 'read' AND detail LIKE '%"replay"%'""")) == 2

    again = await gateway.command("replay", "--model", "new", "--limit", "2", "--format", "jsonl")
    tool, broken = map(json.loads, again.stdout.splitlines())
    assert "Skipped 7: replays." in again.stderr and broken["replay"]["outcome"] == "failed"
    assert tool["original"]["tool_calls"] == [{"name": "weather", "arguments": {}}] and tool["same_tools"] is False


async def test_a_replay_goes_nowhere_that_the_original_may_not(start, new):
    names = ("open", "gone", "guarded_later")
    all_keys = [
        *keys(*names),
        *keys("private", private_only=True),
        *keys("denied", deny=["new"]),
        *keys("hr", bodies=False),
    ]
    guards = [{"name": "cards", "detect": ["card"], "action": "keep_private"}]
    gateway = await start(is_new_private=False, keys=all_keys, guards=guards)
    for key in all_keys:
        await gateway.chat(secret(key["name"]), model="big", messages=said(key["name"]))
    await gateway.chat(secret("open"), model="big", messages=said("4111 1111 1111 1111"))
    later = {"name": "later", "pattern": ["guarded"], "action": "block", "keys": ["guarded_later"]}
    await gateway.reload(
        gateway.config | {"keys": [key for key in all_keys if key["name"] != "gone"], "guards": [later]}
    )

    assert "--outside" in (await gateway.command("replay", "--model", "new")).stderr
    done = await gateway.command("replay", "--model", "new", "--outside")

    assert prompts(new) == ["open"] and "The likely cost is 0.200000" in done.stderr
    for skipped in ("3: their key or a guard keeps", "1: their key or team is gone", "1: without content"):
        assert f"Skipped {skipped}" in done.stderr


async def test_what_the_log_has_masked_still_counts_for_the_guards(start, new):
    guard = {"name": "cards", "detect": ["card"], "action": "record"}
    gateway = await start(is_new_private=False, keys=keys("a", requests_per_minute=2), guards=[guard])
    for text, status in (("plain", 200), ("Pay 4111 1111 1111 1111", 200), ("Refused 4111 1111 1111 1111", 429)):
        assert (await gateway.chat(secret("a"), model="big", messages=said(text))).status == status
    await gateway.reload(gateway.config | {"guards": [guard | {"name": "stricter", "action": "keep_private"}]})

    done = await gateway.command("replay", "--model", "new", "--outside")

    assert prompts(new) == ["plain"] and "Skipped 2: their key or a guard keeps" in done.stderr


async def test_other_dialects_and_stored_responses(start, new):
    gateway = await start(keys=keys("a"))
    first = await gateway.post("/v1/responses", {"model": "big", "input": "one"}, secret("a"))
    following = {"model": "big", "input": "two", "previous_response_id": first.json["id"]}
    await gateway.post("/v1/responses", following, secret("a"))
    await gateway.post("/v1/messages", {"model": "big", "messages": said("three"), "max_tokens": 9}, secret("a"))
    await gateway.chat(secret("a"), model="big", messages=said("four"), web_search_options={})

    done = await gateway.command("replay", "--model", "new", "--format", "jsonl")
    assert [json.loads(pair)["shared_words"] for pair in done.stdout.splitlines()] == [1] * 4
    assert sorted(len(seen.body["messages"]) for seen in new.requests) == [1, 1, 1, 3]
    assert not any("web_search_options" in seen.body for seen in new.requests)


def test_no_provider_runs_a_tool_again():
    own = [FUNCTION, {"name": "f", "input_schema": {}}, {"type": "bash_20250124", "name": "bash"}]
    theirs = [{"type": "mcp"}, {"type": "web_search_20250305", "name": "search"}, {"type": "never_heard_of"}]
    for choice in ({"type": "mcp"}, {"type": "tool", "name": "search"}):
        sent = {"tools": own + theirs, "tool_choice": choice, "mcp_servers": [{}], "seed": 1}
        assert without_providers_work(sent) == {"tools": own, "seed": 1}
    assert without_providers_work({"tools": theirs, "tool_choice": "required"}) == {}
    assert without_providers_work({"tools": own + theirs, "tool_choice": FUNCTION})["tool_choice"] == FUNCTION


async def test_a_replay_is_erased_with_its_original(start, audit):
    gateway = await start(keys=keys("a", "b"), audit=audit)
    for key in "ab":
        await gateway.chat(secret(key), model="big", messages=said(f"by {key}"), user=f"user-{key}")
    await gateway.command("replay", "--model", "new")
    await gateway.command("erase", "--key", "a", "--yes")

    query = "SELECT end_user, response_text FROM requests WHERE key_name = 'replay' ORDER BY replay_of"
    assert [list(row.values()) for row in await rows(gateway, query)] == [[None, None], ["user-b", "Re: by b"]]
    assert await rows(gateway, "SELECT text FROM distinct_messages") == [{"text": "by b"}]
    assert (await gateway.command("verify")).returncode == 0


async def test_a_replay_is_pruned_with_its_original_and_needs_a_gateway(start):
    gateway = await start()
    original = await gateway.chat(model="big")
    await gateway.command("replay", "--model", "new")
    assert "No upstream serves" in (await gateway.command("replay", "--model", "nwe")).stderr
    await gateway.stop()
    assert "No gateway" in (await gateway.command("replay", "--model", "new")).stderr
    with closing(sqlite3.connect(gateway.database)) as db, db:
        db.execute("UPDATE request SET started_at = datetime('now', '-2 days') WHERE id = ?", (original.id,))

    gateway.write_config(gateway.config | {"audit": {"keep_days": 1}})
    await gateway.command("prune")
    assert gateway.sql("SELECT key_name, content_missing FROM requests") == [
        {"key_name": "replay", "content_missing": "pruned"}
    ]
    gateway.write_config(gateway.config | {"keys": keys("replay")})
    assert "A key is named 'replay'" in (await gateway.command("replay", "--model", "new")).stderr
