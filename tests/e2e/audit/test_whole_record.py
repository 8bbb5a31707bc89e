"""The record has all that the client got, and no credential or secret: on both stores, and down to their bytes."""

import asyncio
import json
import random

import pytest

from testbed.harness import HELLO
from testbed.postgres import query
from testbed.scripted import CUT, ENDING, ROLE, completion, failure, reply, sse, text
from tests.support.dialect_checks import dropped_by
from tests.support.guard_samples import AWS_KEY, CARD, FILLER
from tests.support.pages import text_of

ADMIN, SLOW = "sk-admin", "sk-slow"
KEYS = [{"name": "admin", "key": ADMIN, "roles": ["admin"]}, {"name": "slow", "key": SLOW, "requests_per_minute": 1}]
GUARDS = [
    {"name": "secrets", "detect": ["secrets"], "action": "keep_private"},
    {"name": "cards", "detect": ["card"], "action": "block"},
]
PASSWORD = "tall-green-horse"
TOKEN = "mcp" + FILLER[:20]
MASK = "[redacted:secrets]"

SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "river Seine"}}
RESULT = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [{"title": "Tributaries"}]}
FUTURE = {"type": "hologram", "caption": "spinning globe"}
CITATION = {"type": "web_search_result_location", "cited_text": "flows westward"}
TEXT = {"type": "text", "text": "It is long.", "citations": [CITATION]}
START = {"id": "msg_1", "type": "message", "role": "assistant", "usage": {"input_tokens": 3, "output_tokens": 5}}
STOP = {"stop_reason": "end_turn", "stop_details": {"why": "seldom seen", "fallback_credit_token": TOKEN}}

FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
PARTS = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
REQUESTS = {
    "/v1/chat/completions": {
        "messages": [
            *PARTS,
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "1"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
    },
    "/v1/messages": {"max_tokens": 9, "messages": PARTS, "tools": [{"name": "f", "input_schema": {"type": "object"}}]},
    "/v1/responses": {"input": HELLO, "tools": [{"type": "function"} | FUNCTION], "metadata": {}},
    "/v1/embeddings": {"input": ["One"]},
}
# All but those that name the end user, who is never masked.
FIELDS = [
    "env",
    "headers",
    "name",
    "tools",
    "type",
    "role",
    "id",
    "model",
    "url",
    "metadata",
    "prompt_cache_key",
    "new",
]
HEADERS = [
    "x-conversation-id", "x-claude-code-session-id", "session_id", "x-request-id", "User-Agent", "anthropic-beta",
    "x-gateway-priority", "X-Forwarded-For", "tracestate",
]  # fmt: skip


@pytest.fixture
def start(start_gateway, log):
    async def start(*upstreams, **settings):
        audit = {"database": str(log.location), "seal_key": FILLER[:40]}
        return await start_gateway(*upstreams, keys=KEYS, audit=audit, routing={"retries": 0}, **settings)

    return start


def stored_bytes(log):
    """With the write-ahead log, which has every version of every row."""
    if not log.is_postgres:
        return b"".join(path.read_bytes() for path in log.location.parent.glob("log.db*") if path.is_file())
    query(log.location, "CHECKPOINT")
    files = """
        SELECT pg_read_binary_file(folder || '/' || name) AS data
        FROM pg_database, concat('base/', oid) AS folder, pg_ls_dir(folder) AS name WHERE datname = current_database()
    """
    return b"".join(row["data"] for row in query(log.location, files))


async def assert_nowhere(gateway, log, *secrets, but):
    """`but` shows that the bytes are the right ones."""
    await log.index()
    stored = await asyncio.to_thread(stored_bytes, log)
    await gateway.stop()
    assert but.encode() in stored
    assert [secret for secret in secrets if secret.encode() in stored or secret in gateway.log] == []
    verified = await gateway.command("verify")
    assert verified.returncode == 0, verified.stdout


async def exported(log):
    rows = map(json.loads, (await log.run("export")).stdout.splitlines())
    content = ("request_json", "response_json")
    return {row["id"]: row | {name: json.loads(row[name] or "null") for name in content} for row in rows}


def user(content):
    return {"role": "user", "content": content}


def block_events(index, block, *deltas):
    yield {"type": "content_block_start", "index": index, "content_block": block}
    yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": index}


async def test_whatever_reached_a_messages_client(start, scripted, log):
    arguments = ({"type": "input_json_delta", "partial_json": part} for part in ('{"query": "river', ' Seine"}'))
    captions = ({"type": "caption_delta", "caption": part} for part in ("spinning", " globe"))
    words = {"type": "citations_delta", "citation": CITATION}, {"type": "text_delta", "text": "It is long."}
    events = [
        {"type": "message_start", "message": START | {"content": []}},
        *block_events(0, SEARCH | {"input": {}}, *arguments),
        *block_events(1, RESULT),
        *block_events(2, FUTURE | {"caption": ""}, *captions),
        *block_events(3, {"type": "text", "text": ""}, *words),
        {"type": "message_delta", "delta": STOP, "usage": {"output_tokens": 5}},
        {"type": "message_stop"},
    ]
    whole = reply(START | STOP | {"content": [SEARCH, RESULT, FUTURE, TEXT]})
    news = {"type": "weather_report", "sky": "overcast"}
    upstream = await scripted(whole, sse(*events), sse(*events[:3], news, 0.05, CUT), whole)
    gateway = await start(upstream.config(type="anthropic", api_key="k", private=True))
    body = {"model": "chat", "max_tokens": 9, "messages": HELLO, "tools": [{"type": "web_search_1", "name": "s"}]}
    plain = await gateway.post("/v1/messages", body, ADMIN)
    # With the same question and the same answer, nothing would say which of them `later` continues.
    other = body | {"stream": True, "messages": [user("Which river?")]}
    streamed, broken = [await gateway.post("/v1/messages", other, ADMIN) for _ in range(2)]
    history = [*HELLO, {"role": "assistant", "content": plain.json["content"]}, user("Thanks")]
    later = await gateway.post("/v1/messages", body | {"messages": history}, ADMIN)
    assert TOKEN in plain.body.decode() and TOKEN in streamed.body.decode() and b"overcast" in broken.body

    rows = await exported(log)
    blocks = {id: row["response_json"]["choices"][0]["message"]["provider_blocks"] for id, row in rows.items()}
    details = {"type": "message_details", "stop_details": {"why": "seldom seen", "fallback_credit_token": "[redacted]"}}
    cited = {"type": "text", "citations": [CITATION]}
    assert blocks[plain.id] == blocks[streamed.id] == [SEARCH, RESULT, FUTURE, cited, details]
    assert blocks[broken.id] == [SEARCH | {"input": {}, "partial_json": '{"query": "river'}, news]
    ran = [(call["name"], call["source"], call["arguments"]) for row in rows.values() for call in row["tool_calls"]]
    asked = ['{"query":"river Seine"}'] * 2 + ['{"query": "river', '{"query":"river Seine"}']
    assert ran == [("web_search", "provider", arguments) for arguments in asked]  # once, although a history repeats it
    shown = (await log.run("show", streamed.id)).stdout, await text_of(gateway, f"/ui/requests/{streamed.id}", ADMIN)
    for said in ("river Seine", "Tributaries", "spinning globe", "flows westward", "seldom seen"):
        assert all(said in each for each in shown), said
    assert {row["id"] for row in await log.rows("logs", "--text", "spinning globe")} >= {plain.id, streamed.id}
    turns = await log.rows("show", "--conversation", rows[later.id]["conversation_id"])
    assert [turn["kind"] for turn in turns] == ["opening", "continued"]
    await assert_nowhere(gateway, log, TOKEN, but="Tributaries")


async def test_a_chat_providers_own_fields_are_shown(start, scripted, log):
    answer = completion({"content": "Four.", "executed_tools": [{"output": "sum is four"}]}, citations=["a.example"])
    gateway = await start((await scripted(reply(answer))).config())
    shown = (await log.run("show", (await gateway.chat(ADMIN)).id)).stdout
    assert "sum is four" in shown and "a.example" in shown


async def test_no_credential_is_stored(start, scripted, log):
    upstream = await scripted(default=failure(400, f"The server refused {TOKEN}"))
    gateway = await start(upstream.config(type="anthropic", api_key="k", private=True))
    server = {"type": "url", "name": "a", "url": f"https://a.example/mcp?key={TOKEN}", "authorization_token": TOKEN}
    tool = {"type": "mcp", "server_label": "a", "authorization": TOKEN, "headers": {"X-Key": f"Bearer {TOKEN}"}}
    shell = {"type": "shell", "environment": {"network_policy": {"domain_secrets": [{"name": "K", "value": TOKEN}]}}}
    messages = {"model": "chat", "max_tokens": 9, "messages": HELLO, "mcp_servers": [server]}
    cases = [
        ("/v1/messages", messages),
        ("/v1/messages/count_tokens", messages),
        ("/v1/messages", messages | {"messages": 7}),
        ("/v1/messages", messages | {"mcp_servers": server}),
        ("/v1/messages", messages | {"mcp_servers": json.dumps([server])}),
        ("/v1/messages", [messages]),
        ("/v1/messages", json.dumps(json.dumps(messages)).encode()),
        ("/v1/responses", {"model": "chat", "input": "Hi", "tools": [tool, shell]}),
        ("/v1/responses", {"input": [{"type": "additional_tools", "role": "developer", "tools": [tool]}]}),
        ("/v1/chat/completions", {"model": "chat", "messages": HELLO, "tools": {"a": tool}, "api_key": TOKEN}),
    ]
    replies = [await gateway.post(path, body, ADMIN) for path, body in cases]
    replies += [await gateway.post("/v1/messages", messages, SLOW) for _ in range(2)]
    schema = {"name": "login", "input_schema": {"properties": {"password": {"description": "Theirs"}}}}
    upstream.default = failure(400)
    harmless = {"mcp_servers": [], "tools": [schema], "metadata": {"env": "production"}}
    innocent = await gateway.post("/v1/messages", messages | harmless, ADMIN)
    assert upstream.requests[0].body["mcp_servers"] == [server] and replies[-1].status == 429
    assert TOKEN in replies[0].body.decode()

    rows = await exported(log)
    assert all(rows[each.id]["request_masked"] is True for each in replies)
    redacted = {"url": "https://a.example/mcp?key=[redacted]", "authorization_token": "[redacted]"}
    assert rows[replies[0].id]["request_json"]["mcp_servers"] == [server | redacted]
    assert (rows[innocent.id]["request_json"]["tools"], rows[innocent.id]["request_masked"]) == ([schema], False)
    await assert_nowhere(gateway, log, TOKEN, but="The server refused [redacted]")


async def test_no_secret_is_stored(start, scripted, log):
    echo = f"{PASSWORD} is weak, and so is {AWS_KEY}."
    answer = completion({"content": echo})
    answer["choices"][0]["logprobs"] = {"content": [{"token": "-green-", "logprob": 0, "top_logprobs": []}]}
    in_parts = sse(ROLE, *(text(echo[start : start + 5]) for start in range(0, len(echo), 5)), *ENDING)
    made_up = reply(completion({"content": f"Try {CARD}."}))
    upstream = await scripted(reply(answer), in_parts, made_up, failure(400, f"Bad word {PASSWORD}"))
    upstream.default = failure(400)
    gateway = await start(upstream.config(private=True), guards=GUARDS)
    leak = [user(f'password = "{PASSWORD}"\nKEY={AWS_KEY}')]
    first = await gateway.chat(ADMIN, messages=leak)
    history = [user("Trimmed"), *leak, {"role": "assistant", "content": echo}, user("Why?")]
    second = await gateway.chat(ADMIN, messages=history, stream=True)
    only_reply = await gateway.chat(ADMIN)
    assert (first.json["choices"][0]["message"]["content"], second.text) == (echo, echo)
    assert [seen.body["messages"] for seen in upstream.requests[:2]] == [leak, history]
    assert CARD in only_reply.body.decode()

    refused = [
        await gateway.chat(SLOW, messages=leak),
        await gateway.chat(SLOW, messages=leak),
        await gateway.chat(ADMIN, messages=[user(f"{'Long. ' * 20_000}{CARD}")]),
        await gateway.chat(ADMIN, messages=leak, temperature="warm"),
        await gateway.chat(ADMIN, messages=AWS_KEY),
        await gateway.chat(ADMIN, model=AWS_KEY),
        await gateway.post("/v1/messages", [AWS_KEY], ADMIN),
        await gateway.post("/v1/messages", {"model": "chat", "max_tokens": 9, "messages": leak, AWS_KEY: 1}, ADMIN),
    ]
    assert [each.status for each in refused] == [400, 429, 403, 400, 400, 400, 400, 400]

    rows = await exported(log)
    for each in refused:
        assert rows[each.id]["request_masked"] and "[redacted:" in str(rows[each.id]["request_json"])
    flags = [(rows[each.id]["request_masked"], rows[each.id]["reply_masked"]) for each in (first, second, only_reply)]
    assert flags == [(True, True), (True, True), (False, True)]
    assert rows[first.id]["request_json"]["messages"] == [user(f'password = "{MASK}"\nKEY={MASK}')]
    assert rows[second.id]["response_text"] == f"{MASK} is weak, and so is {MASK}."
    assert rows[second.id]["conversation_id"] == first.id
    assert MASK in (await log.rows("logs", "--guard", "secrets"))[0]["preview"]
    assert "the request and the reply" in (await log.run("show", first.id)).stdout
    await assert_nowhere(gateway, log, PASSWORD, "-green-", AWS_KEY, CARD, but=f"Bad word {MASK}")


def containers_in(value):
    if type(value) in (dict, list):
        yield value
        for item in value.values() if type(value) is dict else value:
            yield from containers_in(item)


def plant(chance, body, headers, secret):
    """As a value or a name, at any depth and under any name, or in a header."""
    if chance.random() < 0.25:
        headers[chance.choice(HEADERS)] = secret
        return
    holder = chance.choice(list(containers_in(body)))
    name = chance.choice(FIELDS)
    value = chance.choice([secret, f"See {secret}.", [secret], {name: secret}, {secret: 1}, json.dumps({name: secret})])
    if type(holder) is list:
        holder.append(value)
    else:
        holder[chance.choice([*holder, secret, *chance.sample(FIELDS, 3)])] = value


def credential_fields(chance, secret):
    """A secret that no guard knows, where only its place gives it away."""
    name = chance.choice(["name", "type", "domain", "role", "content", "X-Key"])
    server = {"url": f"https://a.example/mcp?{name}={secret}"}
    choices = [{table: {name: secret}} for table in ("headers", "env")]
    return chance.choice([*choices, {"headers": [{"name": name, "value": secret}]}, {"authorization": secret}, server])


async def test_a_secret_is_stored_nowhere_wherever_it_is_sent(start, scripted, log):
    upstream = await scripted()
    gateway = await start(upstream.config(private=True), guards=GUARDS)
    chance, secrets, statuses = random.Random(30), [], set()
    for number in range(240):
        path, body = chance.choice(list(REQUESTS.items()))
        body, headers = json.loads(json.dumps(body | {"model": "chat"})), {}
        secret = "".join(f"{chance.randrange(10)}{chance.choice('ABCDEFGH')}" for _ in range(8))
        tools, messages = body.get("tools", []), body.get("messages", body.get("input"))
        if number % 3 == 0:  # it has a form
            plant(chance, body, headers, f"AKIA{secret}")
        elif number % 3 == 1:  # its name gives it away, in one place
            plant(chance, body, headers, secret)
            if chance.random() < 0.25:
                headers["User-Agent"] = f"api_key={secret}"
            else:
                body[chance.choice(["api_key", "secret"])] = secret
        elif tools and number % 2:
            chance.choice(tools).update(credential_fields(chance, secret))
        else:
            tool = chance.choice([{"type": "mcp"}, {"type": "function", "function": {"name": "f"}}])
            holder = messages[0] if type(messages[0]) is dict else body
            holder["tools"] = [tool | credential_fields(chance, secret)]
        secrets.append(secret)
        sent = len(upstream.requests)
        statuses.add((await gateway.post(path, body, ADMIN, headers)).status)
        assert "redacted" not in str([each.body for each in upstream.requests[sent:]])
    assert {200, 400} <= statuses
    await assert_nowhere(gateway, log, *secrets, but=MASK)


async def test_a_continued_response_stays_private(start, scripted, log):
    cloud, gpu = await scripted(), await scripted(reply(completion({"content": f"You said {AWS_KEY}."})))
    gateway = await start(cloud.config("cloud", private=False), gpu.config("gpu", private=True), guards=GUARDS)

    async def ask(input, **fields):
        answer = await gateway.post("/v1/responses", {"model": "chat", "input": input} | fields, ADMIN)
        assert answer.status == 200, answer.body
        return answer

    first = await ask(f"KEY={AWS_KEY}")
    second = await ask("And?", previous_response_id=first.json["id"])
    restored = [message["content"] for message in gpu.requests[1].body["messages"]]
    assert restored == [f"KEY={MASK}", f"You said {MASK}.", "And?"]
    by_item = await ask([{"type": "item_reference", "id": first.json["output"][0]["id"]}, user("And?")])
    await gateway.reload(gateway.config | {"guards": []})
    third = await ask("Then?", previous_response_id=second.json["id"])
    assert (len(cloud.requests), len(gpu.requests)) == (0, 4)
    assert [list(dropped_by(each)) for each in (first, second, by_item, third)] == [[], *[["masked_text"]] * 3]

    rows = await exported(log)
    assert {rows[each.id]["conversation_id"] for each in (second, third)} == {first.id}
    for row in rows.values():
        assert ([each["action"] for each in row["findings"]], row["request_masked"]) == (["keep_private"], True)
    await assert_nowhere(gateway, log, AWS_KEY, but=MASK)
