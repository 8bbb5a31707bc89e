"""The bounds on what the dashboard's reads may take from a serving gateway."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from gateway.audit.reading import requests
from gateway.audit.reading.filters import Filters
from gateway.audit.reading.requests import request_page
from gateway.core.errors import ApiError
from gateway.keys.principal import ANONYMOUS
from gateway.keys.viewer import Viewer
from gateway.pipeline import readings
from testbed.harness import until
from tests.support.audit_log import Log
from tests.support.stores import pool_of

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT :seqs UNION ALL SELECT i FROM n) SELECT count(*) FROM n"


@pytest.fixture
def log(tmp_path):
    with closing(Log(tmp_path)) as log:
        log.add("Hello")
        yield log


@pytest.fixture
async def dashboard(log):
    async with pool_of(log.path) as pool:
        yield readings.Readings(SimpleNamespace(log=pool))


async def list_requests(dashboard):
    return await dashboard.read(Viewer.of(ANONYMOUS), lambda db: request_page(db, Filters(), 1))


def no_read_is_open(log):
    log.add("Later")
    return log.query("PRAGMA wal_checkpoint(TRUNCATE)") == [(0, 0, 0)]


async def test_a_query_is_stopped_at_the_time_limit(log, dashboard, monkeypatch):
    monkeypatch.setattr(requests, "_SUMMARIES", ENDLESS)
    monkeypatch.setattr(readings, "_QUERY_SECONDS", 0.2)
    with pytest.raises(ApiError) as raised:
        await list_requests(dashboard)
    assert raised.value.status == 504
    assert no_read_is_open(log)


async def test_a_third_read_waits_until_a_browser_leaves(log, dashboard):
    begun = []

    def endless(db):
        begun.append(db)
        return db.rows(ENDLESS, seqs=1)

    first, second = (asyncio.create_task(dashboard.read(Viewer.of(ANONYMOUS), endless)) for _ in range(2))
    await until(lambda: len(begun) == 2)
    third = asyncio.create_task(list_requests(dashboard))
    await asyncio.sleep(0.1)
    assert not third.done()

    first.cancel()
    assert [row["preview"] for row in (await third).rows] == ["Hello"]
    second.cancel()
    await asyncio.wait([first, second])
    assert first.cancelled() and no_read_is_open(log)


async def test_a_log_that_was_moved_is_named_as_the_cause(log, dashboard):
    log.path.rename(log.path.with_name("moved"))
    with pytest.raises(ApiError, match="was deleted or moved"):
        await list_requests(dashboard)


async def test_so_is_a_log_that_cannot_be_read(log, dashboard):
    log.query("DROP VIEW requests")
    with pytest.raises(ApiError, match="cannot be read: no such table"):
        await list_requests(dashboard)
