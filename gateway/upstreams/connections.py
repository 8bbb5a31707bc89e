"""What all upstreams share for the life of the process: the transport, and work that outlives its request."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from gateway.upstreams.transport import open_transport
from gateway.upstreams.transport.base import BROKEN, Response, Target

__all__ = ["BROKEN", "Connections", "Response", "Target"]


class Connections:
    def __init__(self) -> None:
        self._transport = open_transport()
        self.send = self._transport.send
        self._chores: set[asyncio.Task[Any]] = set()

    def spawn(self, chore: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run work that must outlive its request. Shutdown waits for it, so it must end by itself."""
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return task

    async def close(self, grace_seconds: float) -> None:
        """Give the spawned work this long to end, cancel what is left, and close every connection."""
        deadline = time.monotonic() + grace_seconds
        while self._chores and (left := deadline - time.monotonic()) > 0:
            await asyncio.wait(self._chores, timeout=left)
        for task in self._chores:
            task.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        await self._transport.close()
