import asyncio
import json
import sqlite3
from contextlib import closing, suppress

import pytest

from gateway.audit.spend import spend_since
from gateway.audit.upkeep import chores
from gateway.audit.upkeep.deletion import Deleter
from gateway.audit.upkeep.retention import prune
from gateway.config.schema import Audit
from gateway.db import connect
from gateway.db.sqlite import connection
from tests.support.audit_log import Log, record, run
from tests.support.stores import pool_of


@pytest.fixture
async def pool(log):
    async with pool_of(log.path) as pool:
        yield pool


@pytest.fixture
async def settings(log, pool, monkeypatch):
    """Runs `run_chores` with the settings in the list that it yields."""
    monkeypatch.setattr(chores, "_TICK_SECONDS", 0.02)
    monkeypatch.setattr(chores, "_CHECK_SECONDS", 0.05)
    settings = [Audit(database=log.path)]
    task = asyncio.create_task(chores.run_chores(pool, lambda: settings[-1], "test", lambda spend: None))
    yield settings
    assert not task.done()
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.02)


def test_prune_applies_both_limits_and_gives_space_back(log, tmp_path):
    empty = log.read(lambda db: db.size())
    log.write(*(record("Shared", f"{n} " + "old " * 2000, days_ago=40, cost=1.0) for n in range(600)))
    stuck = log.add("Still running", days_ago=40, outcome="running")
    middle = log.add("Shared", "Middle", days_ago=10, error="Refused", error_detail="Middle")
    new = log.add("Shared", "New", days_ago=1)
    log.store.checkpoint()
    assert log.path.stat().st_size > 4e6
    (tmp_path / "config.yaml").write_text("audit: {keep_days: 30, keep_bodies_days: 7}\nkeys: [{key: '${UNSET}'}]")

    assert "Deleted 600 requests, and the content of 1 more" in run("prune", cwd=tmp_path).stdout

    assert log.query("SELECT id, response_text, error FROM requests ORDER BY started_at") == [
        (stuck.id, None, None),
        (middle.id, None, "Refused"),
        (new.id, "Fine.", None),
    ]
    assert log.query("SELECT text FROM messages ORDER BY 1") == [("New",), ("Shared",), ("Still running",)]
    assert log.query("SELECT (SELECT count(*) FROM piece), (SELECT count(*) FROM attempt)") == [(3, 3)]
    size = sum(file.stat().st_size for file in tmp_path.glob("gateway.db*"))
    assert size < empty + 2**15 + 2**14  # the index of the write-ahead log, and a few pages
    assert sum(cost for _, _, cost in log.read(spend_since, "2000")) == 600
    ((detail,),) = log.query("SELECT detail FROM events WHERE kind = 'prune'")
    assert json.loads(detail) == {"requests": 600, "bodies": 1, "keep_days": 30, "keep_bodies_days": 7}


def test_prune_without_limits_deletes_nothing(log, tmp_path):
    log.add("Old", days_ago=4000)
    (tmp_path / "config.yaml").write_text("upstreams: []")
    assert "keep_days" in run("prune", cwd=tmp_path).stdout
    assert log.query("SELECT text FROM messages") == [("Old",)]


def test_a_message_sent_again_during_the_sweep_is_kept(log, tmp_path):
    """The last moment: the sweep has picked the piece, and a gateway that has just started takes it up again."""
    log.write(*(record("Twice", days_ago=9) for _ in range(5)))
    with connect(log.path, "write") as db:
        transaction = db.transaction

        def transaction_after_a_request(*lock):
            if not log.query("SELECT 1 FROM requests"):
                with closing(Log(tmp_path)) as restarted:
                    assert restarted.add("Twice").seq == 6
            return transaction(*lock)

        db.transaction = transaction_after_a_request
        prune(db, Audit(keep_days=1), "test")
    assert log.query("SELECT text FROM messages") == [("Twice",)]


def test_batches_are_small_in_rows_and_in_bytes(log):
    log.write(*(record("Hi", reply="x" * 2**20) for _ in range(8)), *(record("Hi") for _ in range(1200)))
    with connect(log.path, "write") as db:
        batches = list(Deleter(db, "test").batches_of_requests(list(range(1, 1209))))
    assert [seq for batch in batches for seq in batch] == list(range(1, 1209))
    assert all(len(batch) <= 500 and sum(seq <= 8 for seq in batch) <= 2 for batch in batches)


async def test_background_retention_follows_the_settings_and_repeats(log, settings):
    log.add("Old", days_ago=9)
    log.add("New")
    settings.append(Audit(database=log.path, keep_days=1))
    await until(lambda: log.query("SELECT json ->> 'content' FROM piece") == [("New",)])
    settings.append(Audit(database=log.path, keep_bodies_days=0))
    await until(lambda: not log.query("SELECT 1 FROM piece"))
    log.add("Later")
    await until(lambda: not log.query("SELECT 1 FROM piece"))
    assert log.query("SELECT count(*) FROM requests") == [(2,)]


async def test_background_retention_outlasts_a_locked_database(log, settings, monkeypatch, caplog):
    monkeypatch.setattr(connection, "_UPKEEP_LOCK_WAIT_SECONDS", 0)
    log.add("Old", days_ago=9)
    with closing(sqlite3.connect(log.path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        settings.append(Audit(database=log.path, keep_days=1))
        await until(lambda: "locked" in caplog.text)
    await until(lambda: not log.query("SELECT 1 FROM requests"))


async def test_background_retention_stops_while_it_waits_for_a_lock(log, pool, monkeypatch):
    monkeypatch.setattr(chores, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(connection, "_UPKEEP_LOCK_WAIT_SECONDS", 100)
    log.add("Old", days_ago=9)
    with closing(sqlite3.connect(log.path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        task = asyncio.create_task(
            chores.run_chores(pool, lambda: Audit(database=log.path, keep_days=1), "test", lambda spend: None)
        )
        await asyncio.sleep(0.2)
        task.cancel()
        await asyncio.wait([task], timeout=20)
        assert task.cancelled()


async def test_a_dead_gateways_requests_are_closed_and_a_living_ones_are_not(log, settings, tmp_path):
    log.add("Alive", outcome="running")
    with closing(Log(tmp_path)) as dead:
        dead.add("Dead", outcome="running")
    await until(lambda: log.query("SELECT outcome FROM requests ORDER BY id") == [("running",), ("interrupted",)])
