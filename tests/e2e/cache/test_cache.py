"""Answers from the log, through the real command and the vendors' SDKs."""

import asyncio
import sqlite3
from contextlib import closing

import anthropic
import pytest

from testbed.harness import HELLO
from testbed.postgres import query
from testbed.scripted import ANSWER, CUT, ENDING, ROLE, completion, failure, reply, sse, text
from tests.support.dialect_checks import WEATHER
from tests.support.faults import keys, llamacpp, origin, refusal, said, secret
from tests.support.guard_samples import AWS_KEY, FILLER
from tests.support.schemas import validate

CACHE = {"cache": {"seconds": 3600}}
CI = secret("ci")
KEYS = [*keys("ci", "twin", **CACHE), *keys("plain")]
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Paris"}'}}
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "c2lnbmVk"}
MESSAGE = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "content": [
        THINKING,
        {"type": "redacted_thinking", "data": "aGlkZGVu"},
        {"type": "text", "text": ANSWER},
        {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Paris"}},
    ],
    "stop_reason": "tool_use",
    "usage": {"input_tokens": 3, "output_tokens": 5},
}
ITEMS = [
    {"id": "rs_1", "type": "reasoning", "summary": [], "encrypted_content": "gAAAAhidden"},
    {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": [{"type": "output_text", "text": ANSWER, "annotations": []}],
    },
    {"id": "fc_1", "type": "function_call", "call_id": "call_1", "status": "completed"} | CALL["function"],
]
RESPONSE = {"id": "resp_1", "status": "completed", "output": ITEMS, "usage": {"input_tokens": 3, "output_tokens": 5}}


def is_hit(answer):
    assert answer.status == 200, answer.body
    return answer.headers.get("x-gateway-cache") == "hit"


async def hits(gateway, *keys_, **fields):
    return [is_hit(await gateway.chat(key, **fields)) for key in keys_]


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
async def test_a_hit_has_its_own_row_and_goes_with_its_original(start_gateway, scripted, request, engine):
    url = request.getfixturevalue("postgres_url") if engine == "postgres" else None
    upstream = await scripted()
    priced = upstream.config(models={"chat": {"price": {"input": 1, "output": 1}}}, drop_params=["seed"])
    audit = {"seal_key": FILLER[:40]} | ({"database": url} if url else {})
    gateway = await start_gateway(priced, keys=KEYS, audit=audit)

    def sql(text):
        return query(url, text) if url else gateway.sql(text)

    first, second, third = [await gateway.chat(CI, seed=1) for _ in range(3)]
    assert list(map(is_hit, (first, second, third))) == [False, True, True] and len(upstream.requests) == 1
    validate("CreateChatCompletionResponse", second.json)
    assert (second.json["choices"], second.json["usage"]) == (first.json["choices"], first.json["usage"])
    assert second.json["id"] != first.json["id"] and second.headers["x-gateway-dropped-params"] == "seed"
    rows = sql("SELECT cached_from, cost, prompt_tokens, outcome, response_text FROM requests ORDER BY id")
    assert [list(row.values()) for row in rows[1:]] == [[first.id, 0, None, "ok", ANSWER]] * 2
    assert sql("SELECT request_id FROM attempts") == [{"request_id": first.id}]
    assert f"from {first.id}" in (await gateway.command("show", second.id)).stdout

    assert (await gateway.command("erase", "--request", first.id, "--yes")).returncode == 0
    assert sql("SELECT * FROM reply") == []
    assert await hits(gateway, CI, CI, seed=1) == [False, True]
    assert await asyncio.gather(*(hits(gateway, CI, seed=seed) for seed in (1, 2, 1))) == [[True], [False], [True]]

    gateway.write_config({"upstreams": [priced], "keys": KEYS, "audit": audit | {"keep_bodies_days": 0}})
    assert (await gateway.command("prune")).returncode == 0
    assert sql("SELECT * FROM reply") == [] and await hits(gateway, CI, seed=1) == [False]
    assert (await gateway.command("verify")).returncode == 0


async def test_what_makes_a_request_identical(start_gateway, scripted):
    people = [*KEYS, *keys("ui", team="chat"), *keys("exempt", team="chat", cache={"seconds": 0})]
    teams = [{"name": "chat", "user_header": "X-User"} | CACHE]
    gateway = await start_gateway((await scripted()).config(), keys=people, teams=teams)
    others = [secret(name) for name in ("twin", "plain", "plain", "exempt", "exempt")]
    assert await hits(gateway, CI, CI, *others) == [False, True, *[False] * 5]
    users = [await gateway.chat(secret("ui"), {"X-User": name}) for name in ("ann", "bob", "ann")]
    assert list(map(is_hit, users)) == [False, False, True]

    reordered = {"messages": [{"content": "Hello", "role": "user"}], "stream": False, "model": "chat"}
    assert is_hit(await gateway.post("/v1/chat/completions", reordered, CI))
    schemas = [{"type": "object", "properties": {name: {} for name in order}} for order in ("ab", "ba")]
    formats = [{"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": s}}} for s in schemas]
    for change in ({"user": "ann"}, {"max_tokens": 9}, {"unheard_of": 1}, {"model": "other"}, *formats):
        assert await hits(gateway, CI, CI, **change) == [False, True]
    for beta, expected in (("one", False), ("two", False), ("one", True)):
        asked = {"model": "chat", "messages": HELLO, "max_tokens": 9}
        assert is_hit(await gateway.post("/v1/messages", asked, CI, {"anthropic-beta": beta})) == expected


async def test_cache_control_and_age(start_gateway, scripted):
    upstream = await scripted(*(reply(completion({"content": word})) for word in ("one", "two", "three")))
    gateway = await start_gateway(upstream.config(), keys=[*KEYS, *keys("brief", cache={"seconds": 0.2})])
    answers = [await gateway.chat(CI, {"Cache-Control": word}) for word in ("", "No-Cache", "", "no-store", "")]
    assert [each.json["choices"][0]["message"]["content"] for each in answers] == ["one", "two", "two", "three", "two"]
    await gateway.chat(secret("brief"))
    await asyncio.sleep(0.25)
    assert await hits(gateway, secret("brief")) == [False]


async def test_every_dialect_streamed_or_not(start_gateway, scripted):
    message = {"content": ANSWER, "reasoning_content": "Hm.", "tool_calls": [CALL]}
    completed = {"choices": [{"text": ANSWER, "finish_reason": "stop"}]}
    upstream = await scripted(*[reply(completion(message, "tool_calls"))] * 3, reply(completed))
    gateway = await start_gateway(upstream.config(models={"chat": {}}), keys=KEYS)
    client = gateway.openai(CI)

    asked = {"model": "chat", "messages": HELLO}
    async with client.chat.completions.stream(**asked) as stream:
        first = (await stream.get_final_completion()).choices[0].message
    async with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = await stream.get_final_completion()
    for again in (streamed, await client.chat.completions.create(**asked)):
        hit = again.choices[0].message
        assert (hit.content, hit.tool_calls[0].function.arguments) == (first.content, CALL["function"]["arguments"])
        assert again.usage.total_tokens == 13

    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key=CI) as claude:
        first = await claude.messages.create(**asked, max_tokens=9)
        async with claude.messages.stream(**asked, max_tokens=9) as stream:
            assert (await stream.get_final_message()).to_dict()["content"][1:] == first.to_dict()["content"][1:]
        assert (await claude.messages.create(**asked, max_tokens=9)).content == first.content

    first = await client.responses.create(model="chat", input="Hello")
    async with client.responses.stream(model="chat", input="Hello") as stream:
        again = await stream.get_final_response()
    assert again.id != first.id and [item.type for item in again.output] == [item.type for item in first.output]
    assert (await client.responses.retrieve(again.id)).output_text == ANSWER

    await gateway.post("/v1/completions", {"model": "chat", "prompt": "Hello"}, CI)
    streamed = await gateway.post("/v1/completions", {"model": "chat", "prompt": "Hello", "stream": True}, CI)
    assert "".join(choice["text"] for choice in streamed.choices) == ANSWER
    assert len(upstream.requests) == 4


async def test_a_message_that_passed_through_keeps_its_signatures(start_gateway, scripted):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    upstream = await scripted(reply(MESSAGE), default=reply(MESSAGE | {"content": [search, *MESSAGE["content"]]}))
    gateway = await start_gateway(upstream.config(type="anthropic", url=upstream.url, api_key="sk-up"), keys=KEYS)
    asked = {"model": "chat", "messages": HELLO, "max_tokens": 9}
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key=CI) as claude:
        answers = [await claude.messages.create(**asked) for _ in range(2)]
        async with claude.messages.stream(**asked) as stream:
            answers.append(await stream.get_final_message())
    for answer in answers:
        blocks = zip(answer.to_dict()["content"], MESSAGE["content"], strict=True)
        assert all(block.items() >= sent.items() for block, sent in blocks)
        assert (answer.stop_reason, answer.usage.output_tokens) == ("tool_use", 5)
    assert len(upstream.requests) == 1
    assert [is_hit(await gateway.post("/v1/messages", asked | {"top_k": 1}, CI)) for _ in range(2)] == [False, False]


async def test_a_response_that_passed_through_keeps_its_items(start_gateway, scripted):
    upstream = await scripted(default=reply(RESPONSE))
    gateway = await start_gateway(upstream.config(api="responses", shared_state=True), keys=KEYS)
    asked = {
        "model": "chat",
        "input": "Hello",
        "tools": [{"type": "function", "name": "weather", "parameters": WEATHER}],
    }
    first, second = [await gateway.post("/v1/responses", asked, CI) for _ in range(2)]
    assert is_hit(second) and second.json["output"] == first.json["output"] == ITEMS
    async with gateway.openai(CI).responses.stream(**asked) as stream:
        events = [event async for event in stream]
    assert [event.delta for event in events if event.type.endswith(".delta")] == [ANSWER, CALL["function"]["arguments"]]
    assert [item.id for item in events[-1].response.output] == [item["id"] for item in ITEMS]
    assert len(upstream.requests) == 1

    # The inner form has the same placeholder for both.
    for content in ("gAAAAone", "gAAAAtwo"):
        compacted = asked | {"input": [{"type": "compaction", "encrypted_content": content}, *HELLO]}
        assert [is_hit(await gateway.post("/v1/responses", compacted, CI)) for _ in range(2)] == [False, True]
    stateful = asked | {"tools": [{"type": "code_interpreter", "container": "cntr_1"}]}
    assert [is_hit(await gateway.post("/v1/responses", stateful, CI)) for _ in range(2)] == [False, False]


async def test_only_whole_unmasked_answers_of_the_model_itself_are_repeated(start_gateway, scripted):
    upstream, box = await scripted(), await scripted()
    gateway = await start_gateway(
        upstream.config(allow=["chat", "spare"]),
        llamacpp(box, allow=["resumable"], capabilities={"prefill": True}),
        keys=[*KEYS, *keys("hr", bodies=False, **CACHE)],
        guards=[{"name": "secrets", "detect": ["secrets"], "action": "record"}],
        routing={
            "retries": 0,
            "cooldown": 0,
            "fallbacks": {"chat": ["spare"], "resumable": ["spare"]},
            "resume": "any",
        },
    )
    first_answers = [
        reply(completion(finish_reason="length")),
        reply(completion(finish_reason="content_filter")),
        reply(completion({"content": f"It is {AWS_KEY}"})),
        failure(500),  # and then the fallback's
    ]
    for seed, behaviour in enumerate(first_answers):
        upstream.script.append(behaviour)
        assert await hits(gateway, CI, CI, CI, seed=seed) == [False, False, True]
    upstream.script.append(sse(ROLE, text("Hel"), CUT))
    assert "error" in (await gateway.chat(CI, stream=True)).events[-1]
    assert await hits(gateway, CI) == [False]

    upstream.script.append(reply(completion(finish_reason="length")))
    assert await hits(gateway, CI, CI, max_tokens=3) == [False, True]
    assert await hits(gateway, CI, CI, messages=said(AWS_KEY)) == [False, False]
    assert await hits(gateway, secret("hr"), secret("hr")) == [False, False]
    assert len(gateway.sql("SELECT 1 FROM reply JOIN request ON seq = request WHERE request_masked")) == 2
    assert (
        gateway.sql("SELECT 1 FROM reply JOIN request ON seq = request WHERE request_masked AND cache_digest NOT NULL")
        == []
    )


async def test_a_resumed_answer_is_not_repeated(start_gateway, scripted):
    upstream = await scripted(sse(ROLE, text("Hello"), CUT), sse(ROLE, text(" again"), *ENDING))
    gateway = await start_gateway(upstream.config(capabilities={"prefill": True}), keys=KEYS)
    assert (await gateway.chat(CI, stream=True)).text == "Hello again"
    assert await hits(gateway, CI) == [False]


async def test_the_present_rules_and_file_decide(start_gateway, scripted):
    upstream = await scripted()
    model = {"price": {"input": 1, "output": 1}}
    cloud, own = upstream.config("cloud", private=False, models={"chat": model}), upstream.config("own", private=True)
    gateway = await start_gateway(cloud, own, keys=KEYS)
    await gateway.chat(CI)

    async def under(rules=None, first=None, **settings):
        config = {"upstreams": [cloud | (first or {}), own], "keys": keys("ci", **CACHE | (rules or {}))}
        await gateway.reload(config | settings)
        return await gateway.chat(CI)

    assert refusal(await under({"deny": ["chat"]})) == (403, "model_not_allowed")
    assert refusal(await under(guards=[{"name": "hi", "pattern": "Hello", "action": "block"}]))[0] == 403
    assert refusal(await under({"budget": {"day": 0}, "upstreams": ["cloud"]})) == (429, "budget_exceeded")
    assert is_hit(await under({"requests_per_minute": 1, "budget": {"day": 1}}))
    assert (await gateway.chat(CI)).status == 429
    assert not is_hit(await under({"bodies": False}))
    assert origin(await under({"private_only": True})) == "own"
    for change in ({"name": "newer"}, {"overrides": {"temperature": 0}}):
        assert not is_hit(await under({"upstreams": ["cloud"]}, {"models": {"chat": model | change}}))


async def test_a_second_model_is_checked_before_a_hit(start_gateway, scripted):
    upstream = await scripted(default=reply(MESSAGE))
    claude = upstream.config(type="anthropic", url=upstream.url, api_key="sk-up")
    gateway = await start_gateway(claude, keys=KEYS)
    advisor = {"type": "advisor_20260301", "name": "advisor", "model": "dear"}
    asked = {"model": "chat", "messages": HELLO, "max_tokens": 9, "tools": [advisor]}
    assert [is_hit(await gateway.post("/v1/messages", asked, CI)) for _ in range(2)] == [False, True]
    await gateway.reload({"upstreams": [claude], "keys": keys("ci", deny=["dear"], **CACHE)})
    assert (await gateway.post("/v1/messages", asked, CI)).status == 403


async def test_no_record_no_hit(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config(), keys=KEYS)
    await gateway.chat(CI)
    with closing(sqlite3.connect(gateway.database)) as log:
        log.execute("BEGIN IMMEDIATE")
        refused = await gateway.chat(CI, stream=True)
    assert refusal(refused) == (503, "audit_unavailable") and "x-gateway-cache" not in refused.headers


async def test_a_managed_key_with_a_real_model(start_gateway, llama_url):
    upstream = {"name": "box", "type": "llamacpp", "url": llama_url, "models": {"chat": {}}}
    gateway = await start_gateway(upstream, managed_keys=True, keys=keys("admin", roles=["admin"]))
    key = (await gateway.post("/admin/keys", {"name": "ci"} | CACHE, secret("admin"))).json["key"]
    first, second = [await gateway.chat(key, max_tokens=8, temperature=2, stream=True) for _ in range(2)]
    assert is_hit(second) and second.text == first.text
    asked = {"prompt": "1, 2, 3,", "model": {"name": "chat"}, "n_predict": 4}
    first, second = [await gateway.post("/goinfer/completion", asked, key) for _ in range(2)]
    assert is_hit(second) and second.json["text"] == first.json["text"]
