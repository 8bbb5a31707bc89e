"""An operator deletes, moves or replaces the log, fills its disk, or kills the gateway."""

import asyncio
import json
import os
import re
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

from testbed.harness import until
from testbed.scripted import ANSWER
from tests.e2e.audit.test_audit_outage import full, small_disk  # noqa: F401
from tests.support.audit_log import Log, bytes_on_disk, record
from tests.support.faults import eventually, paused, refusal, said


def ids_in(path):
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return [id for (id,) in connection.execute("SELECT id FROM requests ORDER BY id")]


async def health_once(gateway, status):
    return (await eventually(lambda: gateway.get("/health"), lambda health: health.status == status)).json


@pytest.mark.parametrize("accident", ["deleted", "moved", "replaced", "overwritten", "wal_deleted"])
async def test_a_displaced_log_is_noticed_and_no_file_is_damaged(start_gateway, scripted, accident):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config())
    database, copy, moved = gateway.database, gateway.folder / "copy.db", gateway.folder / "moved.db"
    first = (await gateway.chat()).id
    await gateway.command("backup", copy)
    backed_up = copy.read_bytes()
    second = (await gateway.chat(messages=said("long " * 20_000))).id

    {
        "deleted": database.unlink,
        "moved": lambda: database.rename(moved),
        "replaced": lambda: copy.rename(database),
        "overwritten": lambda: shutil.copyfile(copy, database),
        "wal_deleted": database.with_name("gateway.db-wal").unlink,
    }[accident]()

    assert (await health_once(gateway, 503))["audit"][:2] == ["unwritable", "displaced"]
    assert refusal(await gateway.chat()) == (503, "audit_unavailable") and len(upstream.requests) == 2
    metrics = (await gateway.get("/metrics")).body.decode()
    assert "gateway_audit_writable 0.0" in metrics and "gateway_audit_displaced 1.0" in metrics
    assert "CANNOT BE WRITTEN" in gateway.log and "Restart the gateway" in gateway.log
    await gateway.stop()
    if accident in ("replaced", "overwritten"):
        assert database.read_bytes() == backed_up
    if accident == "moved":
        assert ids_in(moved) == [first, second]

    await gateway.start()
    third = (await gateway.chat()).id
    await gateway.stop()
    kept = {"deleted": [], "moved": [], "wal_deleted": [first, second]}.get(accident, [first])
    assert ids_in(database) == [*kept, third]


@pytest.mark.parametrize("began_as_its_copy", [False, True])
async def test_another_log_that_is_copied_onto_the_file_is_left_whole(start_gateway, scripted, began_as_its_copy):
    upstream = await scripted()
    gateway, other = await start_gateway(upstream.config()), await start_gateway(upstream.config())
    await other.stop()
    if began_as_its_copy:
        await gateway.stop()
        shutil.copyfile(gateway.database, other.database)
        await gateway.start()
    for _ in range(3):  # so that its counter of changes is the higher
        await (await other.start()).chat()
        await other.stop()
    await gateway.chat()

    shutil.copyfile(other.database, gateway.database)

    assert "displaced" in (await health_once(gateway, 503))["audit"]
    await gateway.stop()
    assert gateway.database.read_bytes() == other.database.read_bytes()


async def test_a_copy_restored_beside_a_dead_gateways_wal_is_refused(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    await gateway.command("backup", "copy.db")
    await gateway.chat()
    await gateway.stop(signal.SIGKILL)
    backed_up = (gateway.folder / "copy.db").read_bytes()
    (gateway.folder / "copy.db").rename(gateway.database)

    for command in (["serve"], ["erase", "--user", "ann"]):
        refused = await gateway.command(*command)
        assert refused.returncode == 1 and "Delete gateway.db-wal" in refused.stderr
    assert gateway.database.read_bytes() == backed_up


async def test_a_kill_in_mid_stream_is_charged_for_its_prompt(start_gateway, scripted):
    upstream = await scripted(paused(asyncio.Event()))
    priced = upstream.config(models={"chat": {"price": {"input": 1e6, "output": 1e6}}})
    gateway = await start_gateway(priced, keys=[{"name": "app", "key": "sk-app", "budget": {"month": 1}}])
    async with gateway.open_stream("sk-app"):
        await gateway.stop(signal.SIGKILL)
    await gateway.start()

    row = await gateway.row()
    assert (row["outcome"], row["usage_estimated"], row["cost_source"]) == ("interrupted", 1, "file")
    assert row["cost"] == row["prompt_tokens"] > 0
    assert refusal(await gateway.chat("sk-app")) == (429, "budget_exceeded")


async def test_refusals_keep_their_rows_but_only_so_much_content(start_gateway, scripted):
    keys = [{"name": name, "key": f"sk-{name}", "deny": ["chat"]} for name in ("noisy", "quiet")]
    gateway = await start_gateway((await scripted()).config(), keys=keys)
    for key, count in (("sk-noisy", 8), ("sk-quiet", 1)):
        for number in range(count):
            await gateway.chat(key, messages=said(f"{number}" * 1_000_000))

    kept = gateway.sql(
        "SELECT count(*) AS n, count(request_json) AS whole FROM requests WHERE status = 403 GROUP BY key_name"
    )
    assert kept == [{"n": 8, "whole": 4}, {"n": 1, "whole": 1}]
    events = gateway.sql("SELECT detail FROM events WHERE kind = 'content_dropped'")
    assert [json.loads(event["detail"]) for event in events] == [{"key": "noisy"}]


async def test_estimated_counts_keep_only_so_much_content(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    for number in range(6):
        await gateway.post("/v1/messages/count_tokens", {"model": "chat", "messages": said(f"{number}" * 1_000_000)})
    kept = gateway.sql("SELECT count(*) AS n, count(request_json) AS whole FROM requests WHERE status = 200")
    assert kept == [{"n": 6, "whole": 2}]  # each counts twice: as it was sent, and in the inner form


@pytest.mark.parametrize("way_out", ["prune", "erase", "restart"])
async def test_there_is_a_way_out_of_a_full_disk(small_disk, start_gateway, scripted, way_out):  # noqa: F811
    if not small_disk.is_mount():
        pytest.skip("mounting a tmpfs is not permitted here")
    with closing(Log(small_disk)) as log:
        for _ in range(10):
            log.write(*(record("SECRET" + os.urandom(5000).hex(), days_ago=9) for _ in range(12)))
            log.store.checkpoint()
    gateway = await start_gateway((await scripted()).config(), audit={"database": str(log.path)})
    gateway.database = log.path

    with full(gateway):
        await until(lambda: "nearly full" in gateway.log)
        assert (await health_once(gateway, 503))["audit"] == ["unwritable", "disk_low"]
        gateway.write_config(gateway.config | {"audit": {"database": str(log.path), "keep_days": 1}})
        if way_out == "restart":
            await gateway.stop(signal.SIGKILL)
            await gateway.start()
            await until(lambda: "Retention deleted 120" in gateway.log)
        else:
            done = await gateway.command(*(["prune"] if way_out == "prune" else ["erase", "--key", "app", "--yes"]))
            assert done.returncode == 0, done.stderr
        await health_once(gateway, 200)
        assert (await gateway.chat()).text == ANSWER
        assert gateway.sql("SELECT text FROM messages") == [{"text": "Hello"}]
        assert way_out != "erase" or b"SECRET" not in bytes_on_disk(log.path)


async def test_a_log_that_fills_its_disk_warns_first_and_can_be_erased(small_disk, start_gateway, scripted):  # noqa: F811
    if not small_disk.is_mount():
        pytest.skip("mounting a tmpfs is not permitted here")
    gateway = await start_gateway((await scripted()).config(), audit={"database": str(small_disk / "gateway.db")})

    def chat():
        return gateway.chat(messages=said(os.urandom(10_000).hex()), user="ann")

    while shutil.disk_usage(small_disk).free > 700_000:
        assert (await chat()).status == 200
    await until(lambda: "nearly full" in gateway.log)
    assert (await gateway.get("/health")).json == {"status": "ok", "audit": ["disk_low"]}
    while (await chat()).status == 200:
        pass

    erased = await gateway.command("erase", "--user", "ann", "--yes")
    assert erased.returncode == 0, erased.stderr
    await health_once(gateway, 200)


async def test_a_long_reader_is_warned_of_until_the_wal_has_shrunk(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    with closing(sqlite3.connect(gateway.database, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM requests").fetchall()
        for number in range(9):
            await gateway.chat(messages=said(f"{number}" * 16_000_000))
        await until(lambda: "write-ahead log has grown" in gateway.log)
        assert (await gateway.get("/health")).json == {"status": "ok", "audit": ["wal_large"]}
        metrics = (await gateway.get("/metrics")).body.decode()
        assert float(re.search(r"^gateway_audit_wal_bytes (.+)", metrics, re.MULTILINE)[1]) > 128 * 2**20

    async def health_after_a_request():
        await gateway.chat()
        return (await gateway.get("/health")).json

    await eventually(health_after_a_request, lambda health: health == {"status": "ok"})
