"""Privacy through the real gateway, while it serves."""

import asyncio
import itertools
import re

import pytest

from gateway.dialects import ROUTES
from testbed.harness import until
from testbed.scripted import CUT, ENDING, ROLE, completion, failure, reply, sse, text
from tests.support.audit_log import bytes_on_disk

QUIET, OPEN = "quiet-key-0123456789", "open-key-0123456789"


def said(content):
    return [{"role": "user", "content": content}]


async def echo(request, body):
    content = body["messages"][-1]["content"]
    behave = sse(ROLE, text(content), 0.01, *ENDING) if body.get("stream") else reply(completion({"content": content}))
    return await behave(request, body)


@pytest.mark.parametrize("scope", ["overall", "key"])
async def test_bodies_false_leaves_no_text_anywhere(start_gateway, scripted, scope):
    call = {"id": "c", "type": "function", "function": {"name": "look_up", "arguments": '"SECRET"'}}  # names are kept
    buffered = [
        reply(completion({"content": "SECRET"})),
        reply(completion({"content": None, "tool_calls": [call]}, "tool_calls")),
        failure(400, "cannot parse SECRET", code="SECRET", param="SECRET"),
        failure(400, "SECRET exceeds the context size", code="context_length_exceeded"),
        failure(500, "SECRET"),
        reply(b"<html>SECRET", 502),
        reply(b"SECRET"),
        reply({"choices": "SECRET"}),
    ]
    streamed = [
        sse(ROLE, text("SECRET"), *ENDING),
        sse(ROLE, text("SECRET"), CUT),
        sse(ROLE, text("SECRET"), {"error": {"message": "SECRET"}}),
        sse(ROLE, text("SECRET"), b"data: {SECRET\n\n"),
    ]
    upstream = await scripted(*buffered, *streamed, default=reply(completion({"content": "SECRET"})))
    keys = [{"name": "quiet", "key": QUIET}, {"name": "open", "key": OPEN}]
    keys[0 if scope == "key" else 1]["bodies"] = scope != "key"
    gateway = await start_gateway(
        upstream.config(), keys=keys, audit={"bodies": scope == "key"}, routing={"retries": 0, "cooldown": 0}
    )

    for stream in [False] * len(buffered) + [True] * len(streamed):
        await gateway.chat(QUIET, messages=said("SECRET"), stream=stream)
    assert not upstream.script
    # Whole and malformed requests on every route: a complaint must not quote what it complains of.
    odd_parts = [[{"type": "SECRET"}], [{"type": "text", "text": ["SECRET"]}], {"SECRET": 1}]
    bodies = [b"SECRET", b'{"SECRET', b'"SECRET"', b'{"x":' + b'{"SECRET":' * 200 + b"1" + b"}" * 201]
    for value in ["SECRET", said("SECRET"), [{"role": "SECRET", "content": "x"}], *odd_parts, *map(said, odd_parts)]:
        bodies.append({"model": "chat", "max_tokens": 5} | dict.fromkeys(("messages", "input", "prompt"), value))
    for route, body in itertools.product(ROUTES, bodies):
        await gateway.post(route, body, QUIET)
    await gateway.chat("wrong", messages=said("SECRET"))
    upstream.default = echo
    await gateway.row((await gateway.chat(OPEN, messages=said("KEPT"))).id)

    quiet = gateway.sql("SELECT * FROM requests WHERE key_name = 'quiet'")
    assert {row["outcome"] for row in quiet} == {"ok", "failed", "truncated", "rejected"}
    assert not {row["error"] for row in quiet if "SECRET" in str(row)}
    assert quiet[0]["completion_tokens"] == 3
    assert b"SECRET" not in bytes_on_disk(gateway.database) and b"KEPT" in bytes_on_disk(gateway.database)
    await gateway.stop()
    assert "SECRET" not in gateway.log


async def test_erase_and_retention_while_the_gateway_is_busy(start_gateway, scripted):
    upstream = await scripted(default=echo)
    gateway = await start_gateway(upstream.config())
    [empty] = gateway.sql("SELECT page_count * page_size AS size FROM pragma_page_count, pragma_page_size")
    replies = {}

    async def talk(user, numbers):
        for n in numbers:
            messages = said("Shared") + said(f"<{user}>{n} " * (1 + n * 37 % 200))
            answer = await gateway.chat(messages=messages, user=f"<{user}>", stream=n % 2 == 0)
            replies[answer.id] = (user, answer.status, messages[-1]["content"])

    is_done = False
    endless = itertools.takewhile(lambda _: not is_done, itertools.count())
    others = asyncio.gather(*(talk("bob", endless) for _ in range(4)))
    await asyncio.gather(*(talk("ann", range(start, 300, 6)) for start in range(6)))
    await until(lambda: not gateway.sql("SELECT 1 FROM requests WHERE end_user = '<ann>' AND outcome = 'running'"))

    erased = await gateway.command("erase", "--user", "<ann>", "--yes")

    on_disk = await asyncio.to_thread(bytes_on_disk, gateway.database)
    is_done = True
    await others
    assert erased.returncode == 0 and "Erased 300 requests and 300 messages.\nKept 1 message" in erased.stdout
    assert b"<ann>" not in on_disk
    assert {status for _, status, _ in replies.values()} == {200}
    await until(lambda: not gateway.sql("SELECT 1 FROM requests WHERE outcome = 'running'"))
    kept = gateway.sql("SELECT request_id, text FROM messages WHERE position = 1")
    assert {row["request_id"]: row["text"] for row in kept} == {
        id: content for id, (user, _, content) in replies.items() if user == "bob"
    }

    await gateway.reload(gateway.config | {"audit": {"keep_days": 0}})
    await until(lambda: not gateway.sql("SELECT 1 FROM piece UNION SELECT 1 FROM requests"))
    await until(lambda: gateway.database.stat().st_size < empty["size"] + 20_000)
    assert (await gateway.chat()).status == 200
    assert not re.search("could not be tidied|CANNOT BE WRITTEN", gateway.log)


async def test_a_user_is_found_by_an_id_longer_than_the_log_keeps(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    user = "u" * 400
    reply = await gateway.chat(user=user)
    await gateway.row(reply.id)
    assert reply.id in (await gateway.command("logs", "--user", user)).stdout
    assert "Erased 1 request " in (await gateway.command("erase", "--user", user, "--yes")).stdout
    assert gateway.sql("SELECT end_user, request_json FROM requests") == [{"end_user": None, "request_json": None}]
