"""The rare statements that a gateway of a cluster sends on its lease's connection."""

import asyncio
import gc
from types import SimpleNamespace

from gateway.cluster.peers import _Errands
from gateway.db.connection import StoreUnavailable


async def test_one_that_fails_after_its_caller_has_left_is_no_news(caplog):
    has_begun, has_left = asyncio.Event(), asyncio.Event()

    async def call(query):
        has_begun.set()
        await has_left.wait()
        raise StoreUnavailable("the database has gone")

    caller = asyncio.create_task(_Errands(SimpleNamespace(call=call)).value("SELECT 1"))
    await has_begun.wait()
    caller.cancel()
    await asyncio.wait([caller])
    del caller
    has_left.set()
    await asyncio.sleep(0.01)
    gc.collect()
    assert "never retrieved" not in caplog.text
