"""How a gateway's few connections to PostgreSQL are shared out."""

import asyncio
import threading

import pytest

from gateway.db import pool as pools
from gateway.db.connection import StoreUnavailable
from testbed.harness import until
from testbed.network import running_network
from tests.support.stores import AnyLog, pool_of


@pytest.fixture
async def log(postgres_url):
    opened = await AnyLog(postgres_url).open()
    await opened.close()
    return opened


async def test_chores_leave_room_for_a_report_and_both_for_short_work(log):
    begun, is_over = [], threading.Event()

    def last_long(db, kind):
        begun.append(kind)
        is_over.wait(30)

    async with pool_of(log.database) as pool:
        chores = [pool.chore(last_long, "chore") for _ in range(5)]
        long_work = asyncio.gather(*chores, *(pool.report(last_long, "report") for _ in range(5)))
        await until(lambda: len(begun) == 2)
        assert await pool.write(lambda db: db.value("SELECT 1")) == 1
        assert sorted(begun) == ["chore", "report"]
        is_over.set()
        await long_work


async def test_work_on_a_silent_connection_ends_and_the_next_has_another(log, postgres, monkeypatch):
    monkeypatch.setattr(pools, "_CHORE_PATIENCE_SECONDS", 0.5)
    with running_network(postgres.port) as network:
        async with pool_of(AnyLog(network.leading_to(log.location)).database) as pool:
            await pool.read(lambda db: None)
            network.recover()
            with pytest.raises(StoreUnavailable, match="did not answer"):
                await pool.chore(lambda db: None)
            assert await pool.read(lambda db: db.value("SELECT 1")) == 1
