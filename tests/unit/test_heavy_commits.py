"""A heavy body's pieces are stored in SQLite ahead of its row."""

import asyncio
import json

import pytest

from gateway.audit.body import HEAVY_BYTES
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
    assert "belong to no request" in (await log.run("erase", "--user", "ann", "--yes")).stdout
    assert log.query("SELECT count(*) FROM piece") == [(0,)]
