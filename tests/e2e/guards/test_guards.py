"""Guards in a real gateway: where a request goes, and what the client, the log and the metrics are told."""

import asyncio
import re
import subprocess
import sys

import pytest
import yaml

from gateway.cli.against_log import report_against_log
from gateway.server.configuration import parse_config
from testbed.harness import HELLO, ROOT, until
from testbed.scripted import CUT, ROLE, after, failure, sse, text
from tests.support import media
from tests.support.guard_samples import AWS_KEY, CARD, EMAIL

PRIVATE = {"name": "secrets", "detect": "secrets", "action": "keep_private"}
BLOCK = {"name": "cards", "detect": ["card"], "action": "block"}
RECORD = {"name": "mail", "detect": ["email"], "action": "record"}
LEAK = [*HELLO, {"role": "assistant", "content": "Yes?"}, {"role": "user", "content": f"KEY={AWS_KEY}"}]


def saying(content):
    return [{"role": "user", "content": content}]


def documented(language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / "docs/guides/guards.md").read_text(), re.MULTILINE | re.DOTALL
    )


async def test_each_action(start_gateway, scripted):
    cloud, gpu = await scripted(), await scripted()
    upstreams = cloud.config("cloud", private=False), gpu.config("gpu", private=True, allow=["chat"])
    gateway = await start_gateway(*upstreams, guards=[RECORD, PRIVATE, BLOCK])

    async def fate(reply):
        row = await gateway.row(reply.id)
        found = gateway.sql("SELECT guard, detector, action, position FROM findings WHERE request_id = ?", reply.id)
        return reply.status, row["upstream"], [tuple(finding.values()) for finding in found]

    kept, noted = ("secrets", "secrets", "keep_private", 2), ("mail", "email", "record", 0)
    assert await fate(await gateway.chat(messages=LEAK)) == (200, "gpu", [kept])
    assert await fate(await gateway.chat()) == (200, "cloud", [])
    assert await fate(await gateway.chat(messages=saying(EMAIL))) == (200, "cloud", [noted])
    assert await fate(await gateway.chat(messages=LEAK, models=["chat"], stream=True)) == (200, "gpu", [kept])
    assert gpu.requests[0].body["messages"] == LEAK

    blocked = await gateway.chat(messages=saying(f"{EMAIL} pays with {CARD}"), stream=True)
    assert await fate(blocked) == (403, None, [noted, ("cards", "card", "block", 0)])
    unserved = await gateway.chat(messages=LEAK, model="big")
    assert await fate(unserved) == (403, None, [kept])
    for reply, guard in ((blocked, "'cards'"), (unserved, "'secrets'")):
        error, row = reply.json["error"], await gateway.row(reply.id)
        assert (error["code"], row["outcome"], row["error"]) == ("blocked_by_guard", "rejected", error["message"])
        assert guard in error["message"]
    assert f"{EMAIL} pays with [redacted:card]" in (await gateway.row(blocked.id))["request_json"]
    assert len(cloud.requests) == len(gpu.requests) == 2

    metrics = (await gateway.get("/metrics")).body.decode()
    assert 'gateway_guard_findings_total{action="block",detector="card",guard="cards",key=""} 1.0' in metrics
    told = f"{metrics} {gateway.log} {blocked.body} {unserved.body} {gateway.sql('SELECT * FROM event')}"
    assert not any(value in told for value in (AWS_KEY, CARD, EMAIL))
    assert gateway.sql(documented("sql")[0])[0]["requests"] == 3

    route = await gateway.command("route", "chat", "--guard", "secrets")
    assert "1. gpu" in route.stdout and "cloud: not `private`, and the guard 'secrets'" in route.stdout


async def test_every_kind_of_request(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config(type="llamacpp", private=False), guards=[PRIVATE])
    fields = {"model": "chat", "prompt": AWS_KEY, 'file"; filename="a.wav': "\0\1"}
    parts = (
        f'--cut\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{each}\r\n' for name, each in fields.items()
    )
    form, form_type = f"{''.join(parts)}--cut--\r\n".encode(), {"Content-Type": "multipart/form-data; boundary=cut"}
    replies = [await gateway.post("/v1/audio/transcriptions", form, headers=form_type)]
    replies.append(await gateway.post("/v1/audio/translations", media.form(f"KEY={AWS_KEY}".encode(), model="chat")))
    for path, body in {
        "/v1/responses": {"input": AWS_KEY},
        "/v1/embeddings": {"input": ["One", AWS_KEY]},
        "/v1/rerank": {"query": "Which?", "documents": [{"text": AWS_KEY}]},
        "/v1/audio/speech": {"input": AWS_KEY, "voice": "any"},
        "/v1/images/generations": {"prompt": AWS_KEY},
        "/infill": {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"filename": AWS_KEY, "text": "c"}]},
        "/tokenize": {"content": AWS_KEY},
    }.items():
        replies.append(await gateway.post(path, {"model": "chat"} | body))
    assert [reply.json["error"]["code"] for reply in replies] == ["blocked_by_guard"] * 9
    assert upstream.requests == []


async def test_a_private_request_stays_private(start_gateway, scripted):
    cloud, gpu = await scripted(), await scripted(default=failure(503))
    upstreams = [
        cloud.config("claude", type="anthropic", api_key="k", private=False, allow=["counted"]),
        gpu.config("gpu", private=True, allow=["chat", "counted"]),
        cloud.config("cloud", private=False),
    ]
    routing = {"fallbacks": {"chat": ["other"]}, "resume": "any", "retries": 0, "cooldown": 0}
    gateway = await start_gateway(*upstreams, guards=[PRIVATE], routing=routing, audit={"bodies": False})

    assert (await gateway.chat(messages=LEAK)).status >= 500
    count = await gateway.post("/v1/messages/count_tokens", {"model": "counted", "messages": LEAK})
    assert count.json["input_tokens"] > 0
    count = await gateway.post("/v1/messages/count_tokens", {"model": "other", "messages": LEAK})
    assert (count.status, count.json["error"]["type"]) == (403, "permission_error")

    gpu.script.append(sse(ROLE, text("Hello"), CUT))
    broken = await gateway.chat(messages=LEAK, stream=True, temperature=0)
    assert (await gateway.row(broken.id))["outcome"] == "truncated"

    reloaded, asked = asyncio.Event(), len(gpu.requests)
    gpu.script.append(after(reloaded, failure(503)))
    running = asyncio.create_task(gateway.chat(messages=LEAK))
    await until(lambda: len(gpu.requests) > asked)
    await gateway.reload(gateway.config | {"guards": []})
    reloaded.set()
    assert (await running).status >= 500
    assert cloud.requests == []

    assert (await gateway.chat(messages=LEAK)).status == 200
    await gateway.reload(gateway.config | {"guards": yaml.safe_load(documented("yaml")[0])["guards"]})
    assert (await gateway.chat(messages=LEAK)).status >= 500
    assert len(cloud.requests) == 1


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
async def test_guards_are_tried_against_the_log(start_gateway, scripted, capfd, request, store):
    upstream = await scripted()
    database = await asyncio.to_thread(request.getfixturevalue, "postgres_url") if store == "postgres" else "gateway.db"
    upstreams = upstream.config("cloud", private=False), upstream.config("gpu", private=True)
    gateway = await start_gateway(*upstreams, guards=[PRIVATE], audit={"database": database})
    leak = await gateway.chat(messages=LEAK)
    await gateway.chat()
    card = await gateway.post("/v1/messages", {"model": "chat", "max_tokens": 9, "messages": HELLO, "extra": CARD})
    await gateway.stop()

    async def report(*guards, limit=10):
        config = parse_config(yaml.safe_dump(gateway.config | {"guards": list(guards)}).encode(), "new", gateway.folder)
        await asyncio.to_thread(report_against_log, config, limit)
        return re.sub(" +", " ", capfd.readouterr().out)

    same = await report(PRIVATE, RECORD)
    assert "No change for 3" in same and f"secrets secrets keep_private (none) 1 {leak.id}" in same
    assert re.search(r"mail .*record .*0", same)
    older = await report(PRIVATE, limit=1)
    assert "No change for 3" in older and "Older requests were not searched" in older
    for without in (await report(), await report(PRIVATE | {"detect": "iban"})):
        assert "1 of 3" in without and "newly be sent" in without and f"chat 1 gpu cloud {leak.id}" in without
    blocking = await report(PRIVATE, BLOCK)
    assert "1 of 3" in blocking and f"cloud 403: the guard 'cards' blocks it {card.id}" in blocking
    assert f"chat 1 cloud gpu {card.id}" in await report(PRIVATE, BLOCK | {"action": "keep_private"})
    assert AWS_KEY not in blocking and CARD not in blocking


def test_a_file_without_guards_does_not_import_re2(tmp_path):
    (tmp_path / "config.yaml").write_text("upstreams: [{name: gpu, type: llamacpp, url: 'http://127.0.0.1:1'}]")
    program = "import sys, gateway.cli, gateway.server.lifecycle; gateway.cli.main(standalone_mode=False)"
    command = [sys.executable, "-c", f"{program}; print(*sys.modules)", "check", "--against-log"]
    words = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert "valid:" in words and "re2" not in words
