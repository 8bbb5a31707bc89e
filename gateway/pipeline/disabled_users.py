"""Keeps a gateway's set of disabled end users in step with the log, so that no request waits for the database."""

import asyncio
from contextlib import suppress

from gateway.config.schema import Config
from gateway.core.errors import ApiError
from gateway.db.connection import StoreError
from gateway.keys.disabled_users import disabled_digests
from gateway.pipeline.features import Feature

_LOOK_SECONDS = 1
_ANSWER_SECONDS = 5


class DisabledUsers(Feature):
    _follower: asyncio.Task[None] | None = None

    async def prepare(self, config: Config) -> None:
        if self._follower is None:
            await self._catch_up()
            self._follower = asyncio.create_task(self._follow())

    async def stop(self) -> None:
        if self._follower:
            self._follower.cancel()

    async def _catch_up(self) -> None:
        keyring, digests = self._gateway.keyring, await self._gateway.log.read(disabled_digests)
        if digests == keyring.disabled_users:
            return
        keyring.disabled_users = digests
        for request in self._gateway.running.values():
            try:
                keyring.refuse_disabled(request.record.end_user)
            except ApiError as error:
                request.stop(ApiError(error.status, error.message, error.code, outcome="cancelled"))

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            with suppress(StoreError, TimeoutError):  # they stay as they were, and the writer reports the outage
                async with asyncio.timeout(_ANSWER_SECONDS):
                    await self._catch_up()
