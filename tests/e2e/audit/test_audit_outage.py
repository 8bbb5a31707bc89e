"""With the database locked or the disk full, `audit.on_failure` decides, and the gateway recovers by itself."""

import asyncio
import json
import resource
import sqlite3
import subprocess
from contextlib import closing, contextmanager, suppress

import pytest

from testbed.harness import until
from testbed.scripted import ANSWER, after, failure
from tests.support.faults import eventually, launch, paused, refusal, rest_of


@pytest.fixture
def small_disk(tmp_path):
    """A folder that is a file system of 4 MB, where this user may mount one. Ask for it before `start_gateway`."""
    folder = tmp_path / "disk"
    folder.mkdir()
    mounting = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder], capture_output=True)
    yield folder
    if mounting.returncode == 0:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def locked(gateway):
    with closing(sqlite3.connect(gateway.database, timeout=30, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield "database is locked"


@contextmanager
def full(gateway):
    if not gateway.database.parent.is_mount():
        pytest.skip("mounting a tmpfs is not permitted here")
    with closing(sqlite3.connect(gateway.database, timeout=30)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # or commits would go on in the space that it has
    filler = gateway.database.with_name("filler")
    with suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    yield "disk is full"
    filler.unlink()


@contextmanager
def over_quota(gateway):
    """Writes past 8 KB fail, which spares only the process log. Unlike a mount, this takes no privilege."""
    if not hasattr(resource, "prlimit"):
        pytest.skip("this system has no prlimit")
    before = resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (8192, before[1]))
    yield "disk I/O error"
    if gateway.process.poll() is None:
        resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, before)


def unrecorded(gateway):
    return sum(
        json.loads(row["detail"])["count"] for row in gateway.sql("SELECT * FROM events WHERE kind = 'unrecorded'")
    )


@pytest.mark.parametrize("on_failure", ["refuse", "serve"])
@pytest.mark.parametrize("outage", [locked, full, over_quota])
async def test_an_outage_and_the_recovery(small_disk, start_gateway, scripted, outage, on_failure):
    gate = asyncio.Event()
    upstream = await scripted(paused(gate))
    database = small_disk / "gateway.db"
    gateway = await start_gateway(upstream.config(), audit={"database": str(database), "on_failure": on_failure})
    gateway.database = database

    async with gateway.open_stream() as response:
        with outage(gateway) as cause:
            replies = [await gateway.chat(stream=number == 1) for number in range(3)]
            health = await gateway.get("/health")
            gate.set()
            assert (await rest_of(response)).text == ANSWER

    if on_failure == "refuse":
        assert {refusal(reply) for reply in replies} == {(503, "audit_unavailable")}
        assert (len(upstream.requests), health.status) == (1, 503)
    else:
        assert {reply.text for reply in replies} == {ANSWER} and health.status == 200
    assert f"critical THE AUDIT LOG CANNOT BE WRITTEN: {cause}" in gateway.log.replace("database or disk", "disk")
    # No request is needed for it to notice.
    await until(lambda: "can be written again" in gateway.log)
    assert (await gateway.get("/health")).status == 200
    assert (await gateway.row(response.headers["x-request-id"]))["response_text"] == ANSWER
    assert (await gateway.row((await gateway.chat()).id))["outcome"] == "ok"
    await until(lambda: unrecorded(gateway) + len(gateway.sql("SELECT id FROM requests")) == 5)
    assert gateway.sql("PRAGMA integrity_check") == [{"integrity_check": "ok"}]


async def test_a_brief_lock_only_delays_a_request(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config())
    with locked(gateway):
        request = asyncio.create_task(gateway.chat())
        assert not (await asyncio.wait([request], timeout=0.3))[0]
        assert (await gateway.get("/health")).status == 200 and not upstream.requests
    assert (await request).text == ANSWER


async def test_a_failover_that_cannot_be_recorded_is_not_sent(start_gateway, scripted):
    gate = asyncio.Event()
    first, spare = await scripted(after(gate, failure(404))), await scripted()
    gateway = await start_gateway(first.config(), spare.config("spare", max_concurrency=1))
    request = await launch(gateway)

    with over_quota(gateway):
        gate.set()
        refused = await request

    assert refusal(refused) == (503, "audit_unavailable") and not spare.requests
    assert [attempt["outcome"] for attempt in await gateway.attempts(refused.id)] == ["failed", "rejected"]
    first.default = failure(404)
    assert (await eventually(gateway.chat, lambda reply: reply.status != 503)).text == ANSWER


async def test_a_stop_during_an_outage_is_mended_by_the_next_start(start_gateway, scripted):
    gate = asyncio.Event()
    upstream = await scripted(after(gate))
    gateway = await start_gateway(upstream.config(), timeouts={"shutdown": 0.5})
    request = await launch(gateway)
    await until(lambda: upstream.active)

    with over_quota(gateway):
        gate.set()
        await request
        await gateway.stop()
    assert "AUDIT LOG INCOMPLETE" in gateway.log and "Traceback" not in gateway.log
    await gateway.start()

    assert (await gateway.row())["outcome"] == "interrupted"


async def test_a_first_start_on_a_full_disk_names_the_cause(small_disk, start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config(), audit={"database": str(small_disk / "gateway.db")})
    gateway.database = small_disk / "gateway.db"
    gateway.write_config(gateway.config | {"audit": {"database": str(small_disk / "new.db")}})
    with full(gateway):
        second = await gateway.command("serve")
    assert second.returncode == 1 and "disk is full" in second.stderr and "Traceback" not in second.stderr


@pytest.mark.parametrize("is_unlocked_in_time", [True, False])
async def test_a_stop_waits_for_a_locked_log(start_gateway, scripted, is_unlocked_in_time):
    gate = asyncio.Event()
    upstream = await scripted(paused(gate))
    gateway = await start_gateway(upstream.config(), timeouts={"shutdown": 60 if is_unlocked_in_time else 0.1})
    async with gateway.open_stream() as response:
        with locked(gateway):
            gate.set()
            assert (await response.read()).endswith(b"[DONE]\n\n")
            gateway.process.terminate()
            if is_unlocked_in_time:
                await asyncio.sleep(4)  # longer than one try
                assert gateway.process.poll() is None
            else:
                await until(lambda: gateway.process.poll() is not None)
    await until(lambda: gateway.process.poll() is not None)

    outcome = gateway.sql("SELECT outcome FROM requests")[0]["outcome"]
    assert (gateway.process.returncode, outcome) == ((0, "ok") if is_unlocked_in_time else (1, "running"))
    assert ("AUDIT LOG INCOMPLETE" in gateway.log) != is_unlocked_in_time
