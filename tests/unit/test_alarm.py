"""Alarms that share one timer."""

import asyncio
from functools import partial

from gateway.core.alarm import Alarm
from testbed.fuzz.clock import HurriedLoop


def test_each_rings_once_at_its_latest_time():
    async def rung():
        loop, rings = asyncio.get_running_loop(), []
        alarms = {name: Alarm(loop, partial(lambda name: rings.append((name, loop.time())), name)) for name in "abcde"}
        for name, due in zip("abcde", (30, 10, 20, 5, 90), strict=True):
            alarms[name].set(due)
        alarms["b"].due = 40
        alarms["c"].close()
        alarms["c"].set(1)
        await asyncio.sleep(50)
        alarms["e"].set(60)
        alarms["d"].set(70)
        await asyncio.sleep(100)
        return rings

    with asyncio.Runner(loop_factory=HurriedLoop) as runner:
        assert runner.run(rung()) == [("d", 5), ("a", 30), ("b", 40), ("e", 60), ("d", 70)]
