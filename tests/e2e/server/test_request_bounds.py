"""What one request may hold. bench/hostile.py measures how quickly the rest is refused."""

import gzip
import json

from testbed.harness import HELLO
from testbed.scripted import ANSWER
from tests.support.faults import keys, refusal, secret

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
VALID = {"model": "chat", "messages": HELLO, "max_tokens": 5}
PARTS = [{"type": "text", "text": "a"}] * 40_001
BOMB = "[" + "[]," * 600_000 + "[]]"


def functions(count):
    return [{"type": "function", "name": f"f{number}"} for number in range(count)]


def user(content):
    return [{"role": "user", "content": content}]


def asked(items, **fields):
    return {"model": "chat", "input": items} | fields


async def test_what_is_past_a_limit_is_refused_with_a_row(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config(deny=["*-70b"]), limits={"max_messages": 50, "max_tools": 5})
    call = {"name": "f", "arguments": BOMB}
    namespace = {"type": "namespace", "name": "n", "tools": functions(3)}
    result = {"type": "tool_result", "tool_use_id": "a", "content": PARTS}
    unknown = {f"field{number}": 1 for number in range(1001)}
    for path, body, words in [
        (CHAT, VALID | {"models": [":" * 100_000]}, "at most 256 characters"),
        (CHAT, VALID | {"models": ["a"] * 65}, "at most 64 items"),
        (CHAT, VALID | {"stop": ["a"] * 257}, "at most 256 items"),
        (CHAT, VALID | {"stop": "a" * 1025}, "at most 1,024 characters"),
        (MESSAGES, VALID | {"stop_sequences": ["a"] * 257}, "at most 256 items"),
        (CHAT, VALID | {"messages": HELLO * 51}, "too_many_messages"),
        (MESSAGES, VALID | {"messages": HELLO * 51}, "limits.max_messages"),
        (RESPONSES, asked(HELLO * 51), "too_many_messages"),
        ("/v1/embeddings", asked(["a"] * 51), "too_many_messages"),
        ("/v1/completions", {"model": "chat", "prompt": ["a"] * 51}, "too_many_messages"),
        (CHAT, VALID | {"tools": [{"type": "function", "function": {"name": "f"}}] * 6}, "too_many_tools"),
        (RESPONSES, asked("a", tools=[namespace, *functions(3)]), "too_many_tools"),
        (RESPONSES, asked("a", tools=functions(1) * 10_001), "too_many_tools"),
        (CHAT, VALID | {"messages": user(PARTS)}, "too_many_parts"),
        (MESSAGES, VALID | {"messages": user([result])}, "40,000 parts"),
        (CHAT, VALID | {"extra": json.loads(BOMB)}, "too_many_values"),
        (CHAT, VALID | {"messages": [{"role": "assistant", "tool_calls": [{"function": call}]}]}, "too_many_values"),
        (RESPONSES, asked([{"type": "function_call", "call_id": "a"} | call]), "too_many_values"),
        (CHAT, VALID | unknown, "too_many_fields"),
        (MESSAGES, VALID | {"messages": [HELLO[0] | unknown]}, "1,000 unknown fields"),
    ]:
        reply = await gateway.post(path, body)
        assert reply.status == 400 and words in reply.body.decode(), (path, words, reply.body)
        assert (await gateway.row(reply.id))["outcome"] == "rejected"
    zipped = await gateway.post(CHAT, gzip.compress(BOMB.encode()), headers={"Content-Encoding": "gzip"})
    assert refusal(zipped) == (400, "too_many_values")
    assert not upstream.requests


async def test_what_is_at_a_limit_is_served(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config(), limits={"max_messages": 50, "max_tools": 5})
    code = 'f([1, 2], {"a": "\\\\"}, [[], []]);\n' * 60_000
    call = {"function": {"name": "write", "arguments": json.dumps({"text": code})}}
    for fields in [
        {"messages": HELLO * 50, "models": ["m" * 256] * 64, "stop": ["s" * 1024] * 256},
        {"messages": user(code)},
        {"messages": [{"role": "assistant", "tool_calls": [call]}]},
    ]:
        assert (await gateway.chat(**fields)).text == ANSWER
    assert (await gateway.post(RESPONSES, asked(HELLO * 50, instructions="a", tools=functions(5)))).status == 200
    assert (await gateway.post("/v1/completions", {"model": "chat", "prompt": [1] * 51})).status != 400


async def test_max_body_mb_also_bounds_the_translation(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config(), limits={"max_body_mb": 0.1})
    call = {"type": "custom_tool_call", "call_id": "a", "name": "f", "input": '"' * 40_000}  # escaped twice over
    assert refusal(await gateway.post(RESPONSES, asked([call]))) == (413, "request_too_large")


async def test_a_denied_name_stays_denied_with_any_suffix(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config(), keys=keys("a", deny=["*/big*b", "exact"]))
    for name, status in [("x/big-70b:a:b", 403), ("exact" + ":" * 200, 403), ("exactly:a", 200), ("a:exact", 200)]:
        assert (await gateway.chat(secret("a"), model=name)).status == status
        assert (await gateway.chat(secret("a"), models=[name])).status == status


async def test_a_huge_text_reaches_the_upstream_and_the_log_whole(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config())
    text = 'A "line" of é\n' * 300_000 + "\N{GRINNING FACE}"
    chat = VALID | {"messages": user(text)}
    for path, body in [(CHAT, chat), (MESSAGES, chat), (RESPONSES, asked(text))]:
        reply = await gateway.post(path, body)
        assert reply.status == 200
        is_whole = upstream.requests[-1].body["messages"] == user(text)  # a diff of these would take minutes
        assert is_whole and json.loads((await gateway.row(reply.id))["request_json"]) == body
    broken = await gateway.post(CHAT, json.dumps(chat).encode()[:-1])
    assert broken.status == 400 and b"invalid_json" in broken.body
