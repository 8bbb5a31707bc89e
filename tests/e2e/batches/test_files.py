"""Files: uploads and their limits, bad lines, and what masking, erasure and retention do to them."""

import asyncio
import codecs
import json
import os
import shutil
import sqlite3
from contextlib import closing
from operator import itemgetter
from unittest.mock import ANY

import openai
import pytest

from gateway.batches.shapes import json_line
from gateway.core.jsonio import verbatim
from testbed.harness import until
from testbed.nginx import running_balancer
from testbed.scripted import after, completion, reply
from tests.support.batches import (
    CHAT,
    answer_in,
    batch_once,
    code_of,
    echo,
    jsonl,
    line,
    results_of,
    rows,
    start_batch,
)
from tests.support.faults import keys, prompts, refusal, secret
from tests.support.guard_samples import AWS_KEY

CARD = "4111 1111 1111 1111"


async def refused(call):
    with pytest.raises(openai.APIStatusError) as raised:
        await call
    return raised.value


async def test_files_are_listed_read_and_deleted_by_their_key_alone(start_gateway, scripted, audit):
    gateway = await start_gateway((await scripted()).config(), keys=keys("a", "b"), audit=audit)
    client, other = gateway.openai(secret("a")), gateway.openai(secret("b"))
    data = codecs.BOM_UTF8 + b"\r\n" + jsonl([line("é"), line("two")]).replace(b"\n", b"\r\n \r\n")
    expiry = {"anchor": "created_at", "seconds": 3600}
    file = await client.files.create(file=("résumés.jsonl", data), purpose="batch", expires_after=expiry)
    later = [await client.files.create(file=b"{}", purpose="batch") for _ in range(2)]

    assert (file.filename, file.bytes, file.expires_at - file.created_at) == ("résumés.jsonl", len(data), 3600)
    assert await client.files.wait_for_processing(file.id) == file
    assert (await client.files.content(file.id)).content == data
    assert [each async for each in client.files.list(limit=2, order="asc")] == [file, *later]
    assert (await other.files.list()).data == (await client.files.list(purpose="batch_output")).data == []
    for call in (other.files.retrieve, other.files.content, other.files.delete):
        assert (await refused(call(file.id))).code == "file_not_found"
    settings = {"input_file_id": file.id, "endpoint": CHAT, "completion_window": "24h"}
    assert (await refused(other.batches.create(**settings))).code == "file_not_found"
    batch = await client.batches.create(**settings)
    assert set(await results_of(client, batch)) == {"é", "two"}
    assert (await refused(other.batches.retrieve(batch.id))).code == "batch_not_found"

    assert (await client.files.delete(file.id)).deleted
    assert (await refused(client.files.content(file.id))).code == "file_not_found"
    assert await rows(gateway, f"SELECT number FROM file_line WHERE file = '{file.id}'") == []
    assert (await gateway.get("/v1/files")).status == 401


async def test_a_bad_line_is_named_by_its_number(start_gateway, scripted):
    upstream = await scripted()
    client = (await start_gateway(upstream.config())).openai()
    bad = {
        b"{oops": "invalid_json_line",
        b"[1]": "invalid_json_line",
        json.dumps(line("é"), ensure_ascii=False).encode("latin-1"): "invalid_json_line",
        b'{"body":' * 100_000: "invalid_json_line",
        jsonl([line("first")]): "duplicate_custom_id",
        jsonl([line("x") | {"custom_id": 7}]): "missing_required_parameter",
        jsonl([line("get") | {"method": "GET"}]): "missing_required_parameter",
        jsonl([line("body") | {"body": "text"}]): "missing_required_parameter",
        jsonl([line("url") | {"url": "/v1/embeddings"}]): "invalid_url",
        jsonl([line("model", model=None)]): "invalid_request",
        jsonl([line("stream", stream=True)]): "streaming_unsupported",
    }
    batch = await start_batch(client, jsonl([line("first")]) + b"\n" + b"\n".join(each.strip() for each in bad))

    assert batch.status == "failed" and batch.failed_at
    assert [(error.line, error.code) for error in batch.errors.data] == list(enumerate(bad.values(), 3))
    assert batch.errors.data[4].message == "Line 7 has the 'custom_id' of line 1"
    assert (await start_batch(client, b"\n\n")).errors.data[0].code == "empty_file"
    assert (await start_batch(client, [line("a")], "/v1/responses")).errors.data[0].line == 1
    assert "UTF-16" in (await refused(start_batch(client, jsonl([line("a")]).decode().encode("utf-16")))).message
    assert (await refused(client.batches.cancel(batch.id))).status_code == 409
    assert upstream.requests == []


async def test_bad_settings_and_forms_are_refused(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    client = gateway.openai()
    for settings in ({"endpoint": "/v1/moderations"}, {"metadata": {"a": 1}}, {"output_expires_after": {"seconds": 1}}):
        assert (await refused(start_batch(client, [line("a")], **settings))).param == next(iter(settings))
    assert (await refused(client.files.create(file=b"{}", purpose="fine-tune"))).param == "purpose"
    assert (await refused(client.batches.list(limit=101))).param == "limit"
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    part = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n{}\r\n'
    purpose = b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
    for body in (b"", b"--b", part, purpose + part, purpose + b"--b--", part + b"--b--", part * 2 + purpose + b"--b--"):
        assert (await gateway.post("/v1/files", body, headers=form)).status == 400, body
    assert (await gateway.post("/v1/files", part + purpose + b"--b--", headers=form)).json["bytes"] == 2
    assert (await gateway.post("/v1/files", {"file": "x"})).status == 400
    assert (await gateway.post("/v1/batches", [])).status == 400
    assert (await gateway.get("/v1/files/%00%ff")).status == 404
    assert (await gateway.post("/v1/files", b"", headers={"Content-Type": "multipart/form-data; a*"})).status == 400
    for header in (b'name="private words', b"name*=private words"):
        assert (await gateway.post("/v1/files", part.replace(b'name="file"', header), headers=form)).status == 400
    assert "private words" not in gateway.log


async def test_limits(start_gateway, scripted, audit):
    limits = {"max_file_mb": 1, "max_stored_mb": 4, "max_body_mb": 0.5}
    hr = {"name": "hr", "key": "sk-hr", "bodies": False}
    gateway = await start_gateway((await scripted()).config(), keys=[*keys("a", "b"), hr], limits=limits, audit=audit)
    client = gateway.openai(secret("a"))

    def upload(data, client=client):
        return client.files.create(file=data, purpose="batch")

    largest = (b"x" * 1023 + b"\n") * 1024
    assert (await refused(upload(largest * 3))).code == (await refused(upload(largest + b"x"))).code == "file_too_large"
    assert "Line 2 is larger" in (await refused(upload(b"\n" + b"x" * 600_000))).message
    assert (await refused(upload(b"x\n" * 50_001))).code == "too_many_lines"
    stored = [await upload(largest) for _ in range(4)]
    assert (await refused(upload(b"x"))).code == "storage_limit_exceeded"
    await upload(largest, gateway.openai(secret("b")))
    await client.files.delete(stored[0].id)
    await upload(largest)
    error = await refused(upload(b"x", gateway.openai("sk-hr")))
    assert error.status_code == 403 and "`bodies: false`" in error.message
    assert refusal(await gateway.post("/v1/batches", {}, "sk-hr")) == (403, "bodies_not_kept")


async def test_results_and_everyones_files_are_limited_too(start_gateway, scripted, audit):
    upstream = await scripted(default=after(0.05, reply(completion({"content": "x" * 2**18}))))
    limits = {"max_stored_mb": 0.5, "max_total_stored_mb": 0.5}
    gateway = await start_gateway(upstream.config(max_concurrency=1), keys=keys("a", "b"), limits=limits, audit=audit)
    client = gateway.openai(secret("a"))

    results = await results_of(client, await start_batch(client, [line(str(number)) for number in range(40)]))

    codes = [code_of(result) for result in results.values()]
    assert set(codes) == {200, "storage_limit_exceeded"} and codes.count(200) == len(upstream.requests)
    error = await refused(gateway.openai(secret("b")).files.create(file=b"{}", purpose="batch"))
    assert error.status_code == 507 and "max_total_stored_mb" in error.message


@pytest.mark.skipif(not shutil.which("nginx") and not os.environ.get("CI"), reason="nginx is not on PATH")
async def test_a_file_larger_than_any_request_passes_nginx(start_gateway, scripted, tmp_path):
    gateway = await start_gateway((await scripted()).config())
    with (path := tmp_path / "large.jsonl").open("wb") as file:
        file.writelines([b"x" * (2**20 - 1) + b"\n"] * 40)
    async with running_balancer(tmp_path, [gateway.url.removeprefix("http://")] * 3) as url:
        client = gateway.openai().with_options(base_url=f"{url}/v1", timeout=120)
        with path.open("rb") as file:
            assert (await client.files.create(file=file, purpose="batch")).bytes == 40 * 2**20


def test_a_reply_that_passes_through_stays_on_one_line():
    data = json_line({"body": verbatim('{\r\n "a": "\u2028"\n}'.encode())})
    assert [json.loads(each) for each in data.decode().splitlines()] == [{"body": {"a": "\u2028"}}]


async def test_a_line_is_masked_once_it_has_ended(start_gateway, scripted, audit):
    gate = asyncio.Event()
    upstream = await scripted(default=after(gate, echo))
    guard = {"name": "cards", "detect": ["card"], "action": "record"}
    gateway = await start_gateway(upstream.config(max_concurrency=1), guards=[guard], audit=audit)
    client = gateway.openai()
    first = await start_batch(client, [line(f"Pay {CARD}", "card"), line("plain")])
    again = {"input_file_id": first.input_file_id, "endpoint": CHAT, "completion_window": "24h"}
    second = await client.batches.create(**again)
    cancelled = await start_batch(client, [line(f"Never {CARD}", str(number)) for number in range(5)])
    await batch_once(client, await client.batches.cancel(cancelled.id))
    gate.set()

    for batch in (first, second):
        results = await results_of(client, batch)
        assert answer_in(results["card"]) == "Re: Pay [redacted:card]" and results["card"]["masked"] is True
        assert "masked" not in results["plain"]
    assert prompts(upstream).count(f"Pay {CARD}") == 2
    for batch in (first, cancelled):
        kept = (await client.files.content(batch.input_file_id)).text
        assert CARD not in kept and "[redacted:card]" in kept
        assert (await client.files.retrieve(batch.input_file_id)).bytes == len(kept)
    third = await results_of(client, await client.batches.create(**again))
    assert (code_of(third["card"]), code_of(third["plain"])) == ("content_masked", 200)


async def test_no_name_in_a_file_or_a_batch_keeps_a_secret(start_gateway, scripted, audit):
    guard = {"name": "secrets", "detect": ["secrets", "card"], "action": "record"}
    gateway = await start_gateway((await scripted()).config(), guards=[guard], audit=audit)
    client = gateway.openai()
    file = await client.files.create(file=(f"{AWS_KEY} 2.jsonl", jsonl([line("a", model=AWS_KEY)])), purpose="batch")
    metadata = {"card": CARD, AWS_KEY: "b", "password": "tall-green-horse", "for": "Monday"}
    batch = await client.batches.create(
        input_file_id=file.id, endpoint=CHAT, completion_window="24h", metadata=metadata
    )
    await results_of(client, batch)

    mask = "[redacted:secrets]"
    assert (file.filename, batch.model) == (f"{mask} 2.jsonl", mask)
    assert batch.metadata == {"card": "[redacted:card]", mask: "b", "password": mask, "for": "Monday"}
    for beside in ({"custom_id": f"pay {CARD}"}, {"headers": {"X-Key": AWS_KEY}}, {"notes": "x" * 2**16}):
        error = await refused(start_batch(client, [line("a"), line("b") | beside]))
        assert (error.status_code, error.code) == (403, "blocked_by_guard") and "Line 2 " in error.message
    assert await results_of(client, await start_batch(client, [line("a") | {"notes": "Harmless"}]))
    stored = str([await rows(gateway, f"SELECT * FROM {table}") for table in ("batch", "batch_file", "requests")])
    stored += (await gateway.command("export", "--files", "--unmasked")).stdout + gateway.log
    assert "Harmless" in stored and not any(text in stored for text in (CARD, AWS_KEY, "tall-green-horse"))


async def test_a_teams_guard_masks_the_very_bytes_of_a_key_that_is_gone(start_gateway, scripted):
    audit = {"seal_key": "a seal's key that is long enough to be taken"}
    guard = {"name": "cards", "detect": ["card"], "action": "record", "teams": ["lab"]}
    upstream = await scripted(default=after(asyncio.Event()))
    gateway = await start_gateway(
        upstream.config(max_concurrency=1),
        keys=keys("a", "b", team="lab"),
        teams=[{"name": "lab"}],
        guards=[guard],
        audit=audit,
    )
    await start_batch(gateway.openai(secret("a")), [line(f"Pay {CARD}", str(n), user="ann") for n in range(50)])

    await gateway.reload(gateway.config | {"keys": keys("b", team="lab")})

    await until(lambda: gateway.sql("SELECT id FROM batch WHERE ended_at"))
    await until(lambda: not any(CARD.encode() in path.read_bytes() for path in gateway.folder.glob("gateway.db*")))
    assert await rows(gateway, "SELECT DISTINCT end_user FROM file_line") == [{"end_user": "ann"}]


async def test_erasing_a_user_reaches_their_lines_run_or_not(start_gateway, scripted, audit):
    gate = asyncio.Event()
    upstream = await scripted(echo, after(gate, echo), default=echo)
    gateway = await start_gateway(upstream.config(max_concurrency=1), audit=audit)
    client = gateway.openai()
    users = ("ann", "bob", "ann", "ann", "bob")
    batch = await start_batch(client, [line(f"{user} says {n}", str(n), user=user) for n, user in enumerate(users)])
    unused = await client.files.create(file=jsonl([line("cy says", "0", user="cy")]), purpose="batch")
    await batch_once(client, batch, lambda batch: batch.request_counts.completed)

    for user in ("ann", "cy"):
        erased = await gateway.command("erase", "--user", user, "--yes")
        assert erased.returncode == 0 and "files of batches" in erased.stdout
    await batch_once(client, batch, lambda batch: batch.request_counts.failed)
    gate.set()

    results = await results_of(client, batch)
    assert [code_of(results[str(n)]) for n in range(5)] == [
        200 if user == "bob" else "content_removed" for user in users
    ]
    assert prompts(upstream) == ["ann says 0", "bob says 1", "bob says 4"]
    assert (await client.files.content(unused.id)).text == ""
    await gateway.command("erase", "--request", results["1"]["response"]["request_id"], "--yes")
    assert code_of((await results_of(client, batch))["1"]) == "content_removed"
    assert (await client.files.content(batch.input_file_id)).content == jsonl([line("bob says 4", "4", user="bob")])
    assert (await gateway.command("verify")).returncode == 0
    on_disk = b"".join(path.read_bytes() for path in gateway.folder.glob("gateway.db*"))
    assert not any(text in on_disk for text in (b"ann says", b"cy says", b"bob says 1"))


async def test_erasure_reaches_a_custom_id_that_names_the_user(start_gateway, scripted, audit):
    user, gate = "ann@example.com", asyncio.Event()
    upstream = await scripted(echo, after(gate, echo), default=echo)
    gateway = await start_gateway(upstream.config(max_concurrency=1), audit=audit)
    client = gateway.openai()
    batch = await start_batch(client, [line("Hello", f"{user}/{n}", user=user) for n in range(5)])
    await batch_once(client, batch, lambda batch: batch.request_counts.completed)

    await gateway.command("erase", "--user", user, "--yes")
    gate.set()

    assert set(await results_of(client, batch)) == {f"removed-{n}" for n in range(1, 6)}
    assert not any(user.encode() in path.read_bytes() for path in gateway.folder.glob("gateway.db*"))


async def test_commands_reach_files_without_a_gateway(start_gateway, scripted, audit):
    a = {"name": "a", "key": "sk-a", "user_header": "X-User"}
    gateway = await start_gateway((await scripted()).config(), keys=[a, *keys("b", "c")], audit=audit)
    clients = [gateway.openai(key) for key in ("sk-a", secret("b"), secret("c"))]
    clients[0] = clients[0].with_options(default_headers={"X-User": "ann"})
    for client in clients:
        await results_of(client, await start_batch(client, [line("one", user="other")], metadata={"for": "ann"}))
    await gateway.stop()

    async def owners():
        with_lines = "SELECT key_name FROM batch_file WHERE id IN (SELECT file FROM file_line)"
        found = await rows(gateway, f"{with_lines} UNION SELECT key_name FROM batch WHERE metadata IS NOT NULL")
        return {row["key_name"] for row in found}

    await gateway.command("erase", "--user", "ann", "--yes")
    assert await owners() == {"b", "c"}
    await gateway.command("erase", "--key", "b", "--yes")
    assert await owners() == {"c"}
    gateway.write_config(gateway.config | {"audit": audit | {"keep_days": 0}})
    assert (await gateway.command("prune")).returncode == 0
    assert (
        await rows(gateway, "SELECT id FROM batch UNION SELECT id FROM batch_file UNION SELECT file FROM file_line")
        == []
    )
    assert (await gateway.command("verify")).returncode == 0


async def test_files_and_batches_leave_sealed_events_that_name_no_user(start_gateway, scripted, audit):
    key = {"name": "a", "key": "sk-a", "user_header": "X-User"}
    gateway = await start_gateway((await scripted()).config(), keys=[key], audit=audit)
    client = gateway.openai("sk-a").with_options(default_headers={"X-User": "ann"})
    lines = [line("one"), line("none", messages=[])]
    batch = await batch_once(client, await start_batch(client, lines, metadata={"for": "ann"}))
    other = await client.files.create(file=("ann.jsonl", b"{}"), purpose="batch")
    await client.files.delete(other.id)
    await gateway.stop()
    await gateway.command("erase", "--user", "ann", "--yes")

    events = map(json.loads, (await gateway.command("export", "--events")).stdout.splitlines())
    file = {"file": batch.input_file_id, "key": "a"}
    same = {"batch": batch.id, "key": "a", "team": None, "endpoint": CHAT, "input_file": file["file"], "total": 2}
    details = [event["detail"] for event in events if event["kind"] in ("file", "batch")]
    results = [{"file": id, "key": "a"} for id in (batch.output_file_id, batch.error_file_id)]
    assert details[:7] == [
        file | {"action": "upload", "bytes": len(jsonl(lines)), "lines": 2},
        same | {"status": "in_progress", "completed": 0, "failed": 0},
        *(each | {"action": "results", "bytes": ANY, "lines": 1} for each in results),
        same | {"status": "completed", "completed": 1, "failed": 1},
        {"action": "upload", "file": other.id, "key": "a", "bytes": 2, "lines": 1},
        {"action": "delete", "file": other.id, "key": "a"},
    ]
    assert sorted(details[7:], key=itemgetter("file")) == sorted(
        (each | {"action": "delete"} for each in (file, *results)), key=itemgetter("file")
    )
    verified = await gateway.command("verify")
    assert verified.returncode == 0 and "Not yet sealed: 0 " in verified.stdout, verified.stdout


async def test_files_expire_and_retention_shortens_their_life(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config(), audit={"keep_bodies_days": 2})
    file = await gateway.openai().files.create(file=jsonl([line("a")]), purpose="batch")
    assert file.expires_at - file.created_at == 2 * 86400
    await gateway.stop()
    with closing(sqlite3.connect(gateway.database)) as db, db:
        db.execute("UPDATE batch_file SET expires_at = expires_at - 2 * 86400")
    gateway.write_config(gateway.config | {"audit": {}})
    await gateway.start()
    await until(lambda: not gateway.sql("SELECT file FROM file_line UNION SELECT id FROM batch_file"))


async def test_a_line_of_several_parts_is_one_line_to_everyone(start_gateway, scripted, audit):
    upstream = await scripted()
    guard = {"name": "cards", "detect": ["card"], "action": "record"}
    gateway = await start_gateway(upstream.config(), guards=[guard], audit=audit)
    client, texts = gateway.openai(), ["short", "é" * 2**18, "é" * 2**20 + f" Pay {CARD}"]
    lines = [line(text, str(number)) for number, text in enumerate(texts)]
    batch = await start_batch(client, lines)

    assert [code_of(result) for result in (await results_of(client, batch)).values()] == [200] * 3
    assert set(map(len, prompts(upstream))) == set(map(len, texts))
    kept = (await client.files.content(batch.input_file_id)).content
    assert kept.startswith(jsonl(lines[:2])) and kept.count(b"\n") == 3
    assert json.loads(kept.splitlines()[2])["body"]["messages"][0]["content"].endswith("é Pay [redacted:card]")
    counted = await rows(gateway, f"SELECT bytes, lines FROM batch_file WHERE id = '{batch.input_file_id}'")
    assert counted == [{"bytes": len(kept), "lines": 3}]
    assert "sealed and intact: 2 files" in (await gateway.command("verify")).stdout
    await client.files.delete(batch.input_file_id)
    assert await rows(gateway, f"SELECT number FROM file_line WHERE file = '{batch.input_file_id}'") == []
