"""Running a batch: its results, its limits, giving way to people, and outlasting gateways."""

import asyncio
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import openai
import pytest
from openai.types import Batch, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from testbed.harness import ROOT, free_port, until
from testbed.scripted import FOREVER, after, failure, reply
from tests.support.batches import answer_in, batch_once, code_of, echo, line, results_of, rows, start_batch
from tests.support.faults import keys, prompts, said, secret
from tests.support.pages import text_of


def numbered(count, **fields):
    return [line(f"line {number}", **fields) for number in range(count)]


def lines_wait_for(gate):
    async def behave(request, body):
        return await (after(gate, echo) if "line" in body["messages"][0]["content"] else echo)(request, body)

    return behave


async def test_a_batch_with_the_sdk(start_gateway, scripted, audit):
    async def behave(request, body):
        return await (failure(400, "No") if body["messages"][0]["content"] == "bad" else echo)(request, body)

    upstream = await scripted(default=behave)
    key = {"name": "nightly", "key": "sk-n", "deny": ["big"], "roles": ["viewer"]}
    guard = {"name": "codes", "pattern": ["PROJ-1"], "action": "block"}
    gateway = await start_gateway(upstream.config(max_concurrency=3), keys=[key], guards=[guard], audit=audit)
    client = gateway.openai("sk-n")
    odd = [line("bad"), line("denied", model="big"), line("PROJ-1", "guarded"), line("none", messages=[])]
    batch = await start_batch(client, [*numbered(40), line("a\u2028b"), *odd], metadata={"job": "night"})

    results, batch = await results_of(client, batch), await batch_once(client, batch)
    Batch.model_validate(batch.to_dict())
    assert (batch.status, batch.metadata, batch.usage.total_tokens) == ("completed", {"job": "night"}, 41 * 13)
    assert batch.request_counts.to_dict() == {"total": 45, "completed": 41, "failed": 4}
    assert [code_of(results[each["custom_id"]]) for each in odd] == [400, 403, 403, 400]
    assert all(answer_in(results[id]) == f"Re: {id}" for id in results if code_of(results[id]) == 200)
    ChatCompletion.model_validate(results["line 0"]["response"]["body"])
    assert upstream.most_active <= 3 and len(upstream.requests) == 42
    logged = await rows(gateway, f"SELECT id FROM requests WHERE batch_id = '{batch.id}' AND key_name = 'nightly'")
    assert {row["id"] for row in logged} == {result["response"]["request_id"] for result in results.values()}
    output = await client.files.retrieve(batch.output_file_id)
    assert output.bytes == len((await client.files.content(output.id)).content)
    assert [each.id async for each in client.batches.list(limit=1)] == [batch.id]
    assert f"{batch.id} 45 of 45 4" in await text_of(gateway, "/ui/batches", "sk-n")
    assert "completed 45 41 4" in " ".join((await gateway.command("batch", "list")).stdout.split())
    assert (await gateway.command("verify")).returncode == 0


async def test_the_other_endpoints(start_gateway, scripted):
    vectors = {"data": [{"index": 0, "embedding": [0.5, 0.25]}], "usage": {"prompt_tokens": 1, "total_tokens": 1}}
    upstream = await scripted(reply(vectors), reply({"choices": [{"text": "on", "finish_reason": "stop"}]}))
    client = (await start_gateway(upstream.config())).openai()

    async def body_for(url, **body):
        only = {"custom_id": "a", "method": "POST", "url": url, "body": body | {"model": "chat"}}
        return (await results_of(client, await start_batch(client, [only], url)))["a"]["response"]["body"]

    assert CreateEmbeddingResponse(**await body_for("/v1/embeddings", input="a")).data[0].embedding == [0.5, 0.25]
    assert (await body_for("/v1/completions", prompt="a"))["choices"][0]["text"] == "on"
    assert Response(**await body_for("/v1/responses", input="a")).output_text == "Hello there!"


async def test_the_guides_example(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/guides/idle-hours.md").read_text(), re.DOTALL)[1]
    env = os.environ | {"OPENAI_BASE_URL": f"{gateway.url}/v1", "OPENAI_API_KEY": "unused"}
    printed = await asyncio.to_thread(subprocess.check_output, [sys.executable, "-c", example], env=env)
    assert answer_in(json.loads(printed)) == "Hello there!"


async def test_on_a_real_server(start_gateway, llama_url):
    gateway = await start_gateway({"name": "box", "type": "llamacpp", "url": llama_url})
    client, fields = gateway.openai(), {"max_tokens": 6, "temperature": 0}
    result = (await results_of(client, await start_batch(client, [line("Hi", **fields)])))["Hi"]
    direct = await gateway.chat(messages=said("Hi"), **fields)
    body = ChatCompletion.model_validate(result["response"]["body"])
    assert answer_in(result) == direct.text and body.usage.total_tokens == direct.json["usage"]["total_tokens"]


async def test_a_line_gives_its_slot_up_three_times(start_gateway, scripted):
    gate = asyncio.Event()
    upstream = await scripted(default=lines_wait_for(gate))
    priced = {"chat": {"price": {"input": 1e6, "output": 0}}}
    gateway = await start_gateway(upstream.config(max_concurrency=1, private=True, models=priced))
    client = gateway.openai()
    batch = await start_batch(client, numbered(1))

    for tries in (1, 2, 3):
        await until(lambda tries=tries: prompts(upstream).count("line 0") == tries)
        assert (await gateway.chat()).status == 200
    await until(lambda: prompts(upstream).count("line 0") == 4)
    person = asyncio.create_task(gateway.chat())
    await until(lambda: len(gateway.sql("SELECT id FROM requests WHERE outcome = 'running'")) == 2)
    assert not upstream.requests[-1].was_abandoned
    gate.set()

    id = (await results_of(client, batch))["line 0"]["response"]["request_id"]
    assert [attempt["error_code"] for attempt in await gateway.attempts(id)] == [*["preempted"] * 3, None]
    assert (await gateway.row(id))["cost"] == 10 and (await person).status == 200


async def test_one_line_gives_way_to_one_person_and_none_to_a_low_request(start_gateway, scripted):
    gate = asyncio.Event()
    a, b, cloud = [await scripted(default=lines_wait_for(gate)) for _ in range(3)]
    gateway = await start_gateway(
        *(
            each.config(name, pool="gpus", private=True, max_concurrency=2, allow=["chat"])
            for name, each in (("a", a), ("b", b))
        ),
        cloud.config("cloud", private=False, max_concurrency=1),
    )
    client = gateway.openai()
    batches = await start_batch(client, numbered(6)), await start_batch(client, numbered(1, model="paid"))
    await until(lambda: (a.active, b.active, cloud.active) == (2, 2, 1))

    others = [
        asyncio.create_task(gateway.chat(**how))
        for how in ({"headers": {"x-gateway-priority": "low"}}, {"model": "paid"})
    ]
    await until(lambda: len(gateway.sql("SELECT id FROM requests WHERE outcome = 'running'")) == 9)
    assert (await gateway.chat()).status == 200
    gate.set()

    await asyncio.gather(*others, *(results_of(client, batch) for batch in batches))
    assert len(gateway.sql("SELECT 1 FROM attempts WHERE error_code = 'preempted'")) == 1 and len(cloud.requests) == 2


async def test_a_cluster_gives_way_and_carries_on(start_gateway, scripted, postgres_url):
    gate = asyncio.Event()
    upstream = await scripted(echo, default=lines_wait_for(gate))
    one, other = [
        await start_gateway(
            upstream.config(max_concurrency=2, private=True), node=node, audit={"database": postgres_url}
        )
        for node in "ab"
    ]
    batch = await start_batch(one.openai(), numbered(8))
    await batch_once(other.openai(), batch, lambda batch: batch.request_counts.completed and upstream.active == 2)

    for gateway in (one, other):
        assert (await gateway.chat()).status == 200
        await until(lambda: upstream.active == 2)
    assert sum(seen.was_abandoned for seen in upstream.requests) == 2

    (runner,) = await rows(one, "SELECT DISTINCT node FROM requests WHERE batch_id IS NOT NULL")
    dead, living = (one, other) if runner["node"] == "a" else (other, one)
    await dead.stop(signal.SIGKILL)
    gate.set()
    assert {code_of(result) for result in (await results_of(living.openai(), batch)).values()} == {200}
    assert prompts(upstream).count(prompts(upstream)[0]) == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
async def test_a_batch_outlasts_its_gateway(start_gateway, scripted, number):
    upstream = await scripted(default=after(0.02, echo))
    gateway = await start_gateway(upstream.config(max_concurrency=2), keys=keys("a"))
    batch = await start_batch(gateway.openai(secret("a")), numbered(60))
    await until(lambda: len(upstream.requests) > 20)
    await gateway.stop(number)
    assert len(upstream.requests) < 60

    await gateway.start()
    await until(lambda: len(set(prompts(upstream))) == 60)  # though nothing has asked for it
    results = await results_of(gateway.openai(secret("a")), batch)
    assert all(answer_in(result) == f"Re: {id}" for id, result in results.items())
    assert number == signal.SIGKILL or len(upstream.requests) == 60


async def test_a_line_whose_result_the_database_has_lost_is_run_again(start_gateway, scripted):
    upstream = await scripted(default=lines_wait_for(gate := asyncio.Event()))
    gateway = await start_gateway(upstream.config())
    client = gateway.openai()
    batch = await start_batch(client, [line("quick"), *numbered(1)])
    await until(lambda: gateway.sql("SELECT 1 FROM batch WHERE completed = 1"))
    with closing(sqlite3.connect(gateway.database)) as db, db:  # as a replica that was behind would have it
        db.execute("DELETE FROM file_line WHERE file = (SELECT output_file FROM batch)")
        db.execute("UPDATE batch SET completed = 0")
    gate.set()
    results = await results_of(client, batch)
    assert {id: answer_in(result) for id, result in results.items()} == {"quick": "Re: quick", "line 0": "Re: line 0"}
    assert (await batch_once(client, batch)).request_counts.completed == 2


async def test_limits_and_outages_slow_a_batch_and_do_not_fail_it(start_gateway, scripted):
    port, key = free_port(), {"name": "a", "key": "sk-a", "requests_per_minute": 1000, "max_concurrency": 2}
    gateway = await start_gateway(
        {"name": "up", "type": "openai", "url": f"http://127.0.0.1:{port}/v1"},
        keys=[key],
        routing={"retries": 0, "cooldown": 0},
    )
    client = gateway.openai("sk-a")
    batch = await start_batch(client, numbered(6))
    await until(lambda: gateway.sql("SELECT 1 FROM attempts WHERE error_code = 'connect_failed'"))
    upstream = await scripted(echo, failure(429), port=port, default=after(0.01, echo))
    assert {code_of(result) for result in (await results_of(client, batch)).values()} == {200}
    assert upstream.most_active <= 2

    await gateway.reload(gateway.config | {"keys": [key | {"requests_per_minute": 1}]})
    limited = await start_batch(client, numbered(2))
    await until(lambda: gateway.sql("SELECT 1 FROM requests WHERE status = 429 AND batch_id = ?", limited.id))
    assert (await client.batches.retrieve(limited.id)).request_counts.failed == 0
    await client.batches.cancel(limited.id)
    assert {code_of(result) for result in (await results_of(client, limited)).values()} == {"batch_cancelled"}


async def test_lines_follow_the_keys_rules_as_they_are_now(start_gateway, scripted):
    gate = asyncio.Event()
    upstream = await scripted(default=after(gate, echo))
    gateway = await start_gateway(upstream.config(max_concurrency=1), keys=keys("a"))
    batch = await start_batch(gateway.openai(secret("a")), numbered(4))
    await until(lambda: upstream.active)
    await gateway.reload(gateway.config | {"keys": [{"name": "a", "key": "sk-rotated", "deny": ["chat"]}]})
    assert {code_of(result) for result in (await results_of(gateway.openai("sk-rotated"), batch)).values()} == {403}
    assert len(upstream.requests) == 1


async def test_cancelling_keeps_what_was_done(start_gateway, scripted, audit):
    upstream = await scripted(echo, default=after(FOREVER))
    gateway = await start_gateway(upstream.config(max_concurrency=1), audit=audit)
    client = gateway.openai()
    batch = await start_batch(client, numbered(1200))
    await until(lambda: len(upstream.requests) == 2)
    with pytest.raises(openai.ConflictError):
        await client.files.delete(batch.input_file_id)

    assert (await gateway.command("batch", "cancel", batch.id)).returncode == 0
    codes = [code_of(result) for result in (await results_of(client, batch)).values()]
    assert codes == [200, *["batch_cancelled"] * 1199] and upstream.requests[1].was_abandoned
    assert (await client.batches.cancel(batch.id)).status == "cancelled"
    assert "no batch with that id" in (await gateway.command("batch", "cancel", "batch_1")).stderr


async def test_lines_that_never_get_a_slot_expire(start_gateway, scripted):
    upstream = await scripted(default=after(FOREVER))
    gateway = await start_gateway(upstream.config(max_concurrency=1))
    person = asyncio.create_task(gateway.chat())
    await until(lambda: upstream.active)
    batch = await start_batch(client := gateway.openai(), numbered(3))
    with closing(sqlite3.connect(gateway.database)) as db, db:
        db.execute("UPDATE batch SET expires_at = expires_at - 86399")

    assert {code_of(result) for result in (await results_of(client, batch)).values()} == {"batch_expired"}
    assert (await client.batches.retrieve(batch.id)).status == "expired" and len(upstream.requests) == 1
    person.cancel()


async def test_a_batch_is_carried_on_after_copy_log(start_gateway, scripted, postgres_url):
    upstream = await scripted(echo, after(FOREVER), default=echo)
    gateway = await start_gateway(upstream.config(max_concurrency=1), timeouts={"shutdown": 0})
    batch = await start_batch(gateway.openai(), numbered(2))
    await until(lambda: len(upstream.requests) == 2)
    await gateway.stop()
    copied = await gateway.command("copy-log", postgres_url)
    assert copied.returncode == 0, copied.stderr

    moved = await start_gateway(upstream.config(), audit={"database": postgres_url})
    assert [code_of(result) for result in (await results_of(moved.openai(), batch)).values()] == [200, 200]
    assert len(upstream.requests) == 3
