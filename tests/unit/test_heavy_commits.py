"""A heavy body's pieces are stored in SQLite ahead of its row."""

import asyncio
import json
import threading

import pytest

from gateway.audit.body import HEAVY_BYTES
from gateway.audit.commit.sqlite_writes import SqliteWrites
from gateway.audit.upkeep.erasure import Subject, erase
from gateway.audit.writer import Writer
from tests.support.audit_log import record
from tests.support.stores import AnyLog

LONG = ["a\n" * (HEAVY_BYTES // 2) + "\N{GRINNING FACE}"]
MANY = [f"Text {number}" for number in range(5000)]
either_kind = pytest.mark.parametrize("texts", [LONG, MANY], ids=["long", "many"])


@pytest.fixture
async def log(tmp_path):
    opened = await AnyLog(tmp_path / "gateway.db").open()
    yield opened
    await opened.close()


def assert_stored_once(log, texts):
    assert log.query("SELECT typeof(json), count(*) FROM piece GROUP BY 1") == [("text", len(texts))]
    for (sent,) in log.query("SELECT request_json FROM requests"):
        assert [message["content"] for message in json.loads(sent)["messages"]] == texts


@either_kind
async def test_others_commit_meanwhile_and_two_alike_share_their_pieces(log, texts):
    writer, heavy, light = Writer(log.committer), [record(*texts), record(*texts)], record("Hello")
    light.body = None
    assert await asyncio.gather(*map(writer.commit, [*heavy, light])) == [True] * 3
    assert light.seq == 1
    log.change("DELETE FROM request WHERE seq = 1")
    assert_stored_once(log, texts)


@either_kind
async def test_a_waiting_request_gets_its_row(log, texts):
    waiting = record(*texts, outcome="running")
    Writer(log.committer).save(waiting)
    while waiting.seq is None:
        await asyncio.sleep(0.01)
    assert_stored_once(log, texts)


@either_kind
async def test_what_an_erasure_sweeps_away_before_the_row_is_written_with_it(log, texts):
    heavy = record(*texts)
    await log.committer.store_ahead(heavy.body)
    assert log.query("SELECT count(*) > 0 FROM piece") == [(1,)]
    await log.maintain(erase, Subject("user", "ann"), "test", 5)
    assert log.query("SELECT count(*) FROM piece") == [(0,)]
    await log.write(heavy)
    assert_stored_once(log, texts)


async def test_erasure_reaches_what_a_gateway_stored_just_before_it_died(log):
    await log.committer.store_ahead(record(*LONG, end_user="ann").body)
    await log.close()
    assert "--yes skips the question" in (await log.run("erase", "--user", "ann", succeeds=False)).stderr
    assert log.query("SELECT count(*) FROM piece") == [(1,)]
    # It fails all the same, since the name may be misspelt.
    assert "belong to no request" in (await log.run("erase", "--user", "ann", "--yes", succeeds=False)).stderr
    assert log.query("SELECT count(*) FROM piece") == [(0,)]


async def stop_after_the_first_step(log, heavy):
    storing = asyncio.create_task(log.committer.store_ahead(heavy.body))
    while not log.query("SELECT 1 FROM piece"):
        await asyncio.sleep(0)
    storing.cancel()
    await asyncio.wait([storing])
    assert log.query("SELECT typeof(json) FROM piece") == [("blob",)]


async def test_the_row_completes_a_piece_that_was_left_half_stored(log):
    heavy = record(*LONG)
    await stop_after_the_first_step(log, heavy)
    await log.write(heavy)
    assert_stored_once(log, LONG)


async def test_a_half_stored_piece_can_be_copied_to_postgres(log, postgres_url):
    await stop_after_the_first_step(log, record(*LONG))
    await log.close()
    await log.run("copy-log", postgres_url)
    assert AnyLog(postgres_url).query("SELECT text FROM distinct_messages") == [(LONG[0],)]


async def test_nothing_commits_on_the_loop_beside_a_step_whose_request_has_left(log, monkeypatch):
    has_begun, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(SqliteWrites, "write_ahead", lambda *_: (has_begun.set(), may_end.wait(10)))
    monkeypatch.setattr(SqliteWrites, "is_checkpoint_due", False)
    for _ in range(2):
        storing = asyncio.create_task(log.committer.store_ahead(record(*LONG).body))
        await asyncio.to_thread(has_begun.wait)
        storing.cancel()
        await asyncio.wait([storing])
    has_committed = log.committer.commit_at_once([record("Hello")], [])
    may_end.set()
    assert not has_committed
