"""Keeps a gateway's managed keys in step with the database, and makes its changes. Both happen off the event loop."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gateway.audit.opening import open_key_store, open_reader
from gateway.audit.store import KeyActivity, StoreError
from gateway.config.schema import Config
from gateway.core.errors import ApiError, UserError
from gateway.keys.editor import Author, Edited, KeyEditor
from gateway.keys.listing import Listed, all_keys
from gateway.keys.managed import ManagedKeys, decoded
from gateway.keys.store import KeyStore
from gateway.pipeline.features import Feature
from gateway.pipeline.state import Gateway

log = logging.getLogger(__name__)

T = TypeVar("T")

_LOOK_SECONDS = 0.25


class _StoreThread:
    """A connection, and the one thread that uses it."""

    def __init__(self, config: Config) -> None:
        self._audit = config.audit
        self._thread = ThreadPoolExecutor(1, "keys")
        self._store: KeyStore | None = None

    async def run(self, work: Callable[[KeyStore], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(lambda: work(self._opened())))

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._close_store))
        self._thread.shutdown()

    def _close_store(self) -> None:
        if self._store:
            self._store.close()

    def _opened(self) -> KeyStore:
        self._store = self._store or open_key_store(self._audit.database, True, self._audit.seal_key)
        return self._store


class KeyService(Feature):
    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway)
        self.keys = ManagedKeys()
        # Apart, so that a change which waits for the database's lock does not delay a revocation made elsewhere.
        self._reads, self._writes = _StoreThread(gateway.config), _StoreThread(gateway.config)
        self._follower: asyncio.Task[None] | None = None

    async def prepare(self, config: Config) -> None:
        """Load what has changed. Raises `UserError` if `config` cannot be put into effect."""
        try:
            await self.catch_up()
        except StoreError as error:
            raise UserError(f"The managed keys cannot be read: {error}") from None
        self.keys.refuse_collisions(config)

    def configure(self, config: Config) -> None:
        self._gateway.keyring.managed = self.keys if config.managed_keys else ManagedKeys()
        if config.managed_keys:
            self._follower = self._follower or asyncio.create_task(self._follow())
        elif self._follower:
            self._follower.cancel()
            self._follower = None

    async def stop(self) -> None:
        if self._follower:
            self._follower.cancel()
        await self._reads.close()
        await self._writes.close()

    async def catch_up(self) -> None:
        revision = self.keys.revision
        if changed := await self._reads.run(lambda store: decoded(store.changed_since(revision))):
            with self._gateway.changing_keys({each.key.name for each in changed}):
                self.keys.update(changed)

    async def edit(self, author: Author, work: Callable[[KeyEditor], Edited]) -> Edited:
        """The change is in effect here when this returns."""
        config, node = self._gateway.config, self._gateway.node
        try:
            if failure := self._gateway.writer.failure:  # the file may no longer be the one at the log's path
                raise StoreError(failure)
            edited = await self._writes.run(lambda store: work(KeyEditor(store, config, node, author)))
            await self.catch_up()
        except (StoreError, UserError) as error:
            raise ApiError(503, f"The keys cannot be changed: {error}", "audit_unavailable", retry_after=1) from None
        return edited

    def _note_displacement(self) -> None:
        """The connection still reads the old file, while commands change the new one."""
        condition = self._gateway.writer.committer.condition
        if condition and condition.displacement and not self.keys.is_cut_off:
            self.keys.is_cut_off = True
            log.error("Managed keys are refused until a restart, since %s", condition.displacement)

    async def _follow(self) -> None:
        is_failing = False
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            self._note_displacement()
            if names := self.keys.take_ended_graces():
                self._gateway.end_requests_without_key(names)
            try:
                await self.catch_up()
                is_failing = False
            except (StoreError, ValueError) as error:
                if not is_failing:
                    log.error("The managed keys cannot be read, and stay as they were: %s", error)
                is_failing = True


def service_of(gateway: Gateway) -> KeyService:
    if not gateway.config.managed_keys:
        raise ApiError(404, "Keys can be changed here only with `managed_keys: true` in the file", "unknown_route")
    return gateway.features.get(KeyService)


async def read_keys(gateway: Gateway) -> tuple[list[Listed], dict[str, KeyActivity]]:
    config = gateway.config
    service = service_of(gateway) if config.managed_keys else None
    try:
        if service:
            await service.catch_up()
        async with open_reader(config.audit.database) as log:
            activities = await log.key_activity()
    except (StoreError, UserError) as error:
        raise ApiError(503, f"The audit log cannot be read: {error}", "audit_unavailable") from None
    managed = list(service.keys.by_name.values()) if service else []
    return await asyncio.to_thread(all_keys, config, managed), activities
