"""Notes the uses of a key that leave no row in `requests`: the dashboard, the admin API and the metrics."""

import asyncio
from contextlib import suppress

from gateway.audit.record import timestamp
from gateway.core.errors import UserError
from gateway.db.connection import StoreError
from gateway.keys.store import note_key_use
from gateway.pipeline.features import Feature
from gateway.pipeline.state import Gateway

_MINUTE = len("2000-01-01 00:00")


class KeyUses(Feature):
    """Each is written at most once a minute, and nobody waits for that."""

    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway)
        self.latest: dict[str, str] = {}  # by the key's name
        self._writing: dict[str, asyncio.Task[None]] = {}

    def note(self, key_name: str | None) -> None:
        if key_name is None:
            return
        before, now = self.latest.get(key_name, ""), timestamp()
        self.latest[key_name] = now
        if before[:_MINUTE] != now[:_MINUTE] and key_name not in self._writing:
            self._writing[key_name] = asyncio.create_task(self._write(key_name, now))

    async def stop(self) -> None:
        for task in self._writing.values():
            task.cancel()

    async def _write(self, key_name: str, at: str) -> None:
        with suppress(StoreError, UserError):
            await self._gateway.log.write(note_key_use, key_name, at)
        del self._writing[key_name]
