"""Keeps the log sealed while a gateway runs."""

import asyncio

from gateway.audit.seal.chore import SealChore
from gateway.config.schema import Config
from gateway.pipeline.features import Feature
from gateway.pipeline.state import Gateway


class Sealing(Feature):
    def __init__(self, gateway: Gateway) -> None:
        audit = gateway.config.audit
        assert audit.seal_key is not None
        self._chore = SealChore(gateway.log, audit.seal_key, lambda: gateway.writer.failure is None)
        self._task: asyncio.Task[None] | None = None

    async def prepare(self, config: Config) -> None:
        if self._task is None:
            await self._chore.seal()  # so that all but a large log's earlier rows are sealed before anyone is served
            self._task = asyncio.create_task(self._chore.run())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def close(self) -> None:
        await self._chore.finish()
