"""Keeps a gateway's managed keys in step with the database, and makes its changes. Both happen off the event loop."""

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from gateway.config.schema import Config, Key
from gateway.core.errors import ApiError, UserError
from gateway.db.connection import Connection, StoreError
from gateway.db.pool import Pool
from gateway.keys.editor import Author, Edited, KeyEditor
from gateway.keys.listing import Listed, all_keys
from gateway.keys.managed import ManagedKey, ManagedKeys, decoded
from gateway.keys.store import KeyActivity, KeyStore, StoredKey, key_activity, keys_changed_after, keys_changed_since
from gateway.keys.viewer import Viewer
from gateway.pipeline.features import Feature
from gateway.pipeline.key_uses import KeyUses
from gateway.pipeline.state import Gateway

T = TypeVar("T")

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_ANSWER_SECONDS = 5
_CHANGE_SECONDS = 15  # longer than either engine waits for a lock
_NO_ANSWER = "the database did not answer in time"


class _Changes(NamedTuple):
    changed: list[ManagedKey]
    undone: list[StoredKey]  # as they were before the database lost them
    newest: StoredKey | None


class KeyService(Feature):
    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway)
        self.keys = ManagedKeys()
        self._newest: StoredKey | None = None  # the change up to which `keys` and the database agree
        self._catching_up = asyncio.Lock()
        self._pool = Pool(gateway.config.audit.database, size=1)  # its own, so that nothing delays a revocation
        self._follower: asyncio.Task[None] | None = None

    async def prepare(self, config: Config) -> None:
        """Load what has changed. Raises `UserError` if `config` cannot be put into effect."""
        try:
            await self.catch_up()
        except StoreError as error:
            raise UserError(f"The managed keys cannot be read: {error}") from None
        self.keys.refuse_collisions(config)

    def configure(self, config: Config) -> None:
        self._gateway.keyring.managed = self.keys if config.stores_keys else ManagedKeys()
        if config.stores_keys:
            self._follower = self._follower or asyncio.create_task(self._follow())
        elif self._follower:
            self._follower.cancel()
            self._follower = None

    async def stop(self) -> None:
        if self._follower:
            self._follower.cancel()
        await self._pool.close()

    async def catch_up(self) -> None:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS), self._catching_up:
                changed, undone, newest = await self._pool.read(self._read_changes)
                if changed:
                    with self._gateway.changing_keys({each.key.name for each in changed}):
                        self.keys.update(changed)
                for key in undone:
                    await self._pool.write(self._restore, key)
                self._newest = newest
        except TimeoutError:
            raise StoreError(_NO_ANSWER) from None

    async def edit(self, author: Author, work: Callable[[KeyEditor], Edited]) -> Edited:
        config, node = self._gateway.config, self._gateway.node
        return await self.change(lambda db: work(KeyEditor(KeyStore(db, config.audit.seal_key), config, node, author)))

    async def change(self, work: Callable[[Connection], T]) -> T:
        """The change is in effect here when this returns."""
        try:
            if failure := self._gateway.writer.failure:  # the file may no longer be the one at the log's path
                raise StoreError(failure)
            async with asyncio.timeout(_CHANGE_SECONDS):
                edited = await self._pool.write(work)
            await self.catch_up()
        except (StoreError, UserError, TimeoutError) as error:
            cause = _NO_ANSWER if isinstance(error, TimeoutError) else error
            raise ApiError(503, f"The keys cannot be changed: {cause}", "audit_unavailable", retry_after=1) from None
        return edited

    def _read_changes(self, db: Connection) -> _Changes:
        if (later := keys_changed_after(db, self._newest)) is not None:
            return _Changes(decoded(later), [], later[-1] if later else self._newest)
        stored = {key.name: key for key in keys_changed_since(db, 0)}
        known = {name: managed.stored for name, managed in self.keys.by_name.items()}
        undone = {name: key for name, key in known.items() if key.is_undone_in(stored.get(name))}
        changed = [key for name, key in stored.items() if name not in undone and key != known.get(name)]
        return _Changes(decoded(changed), list(undone.values()), next(reversed(stored.values()), None))

    def _restore(self, db: Connection, key: StoredKey) -> None:
        KeyStore(db, self._gateway.config.audit.seal_key).restore(key, self._gateway.node)
        log.error("The database had lost a change to the key '%s', which has been made again", key.name)

    def _note_displacement(self) -> None:
        """Commands change the file that is at the log's path now, which is not this gateway's."""
        status = self._gateway.writer.committer.file_status
        if status and status.displacement and not self.keys.is_cut_off:
            self.keys.is_cut_off = True
            log.error("Managed keys are refused until a restart, since %s", status.displacement)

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
            except (StoreError, UserError, ValueError) as error:
                if not is_failing:
                    log.error("The managed keys cannot be read, and stay as they were: %s", error)
                is_failing = True


def service_of(gateway: Gateway) -> KeyService:
    if not gateway.config.stores_keys:
        raise ApiError(404, "Keys can be changed here only with `managed_keys: true` in the file", "unknown_route")
    return gateway.features.get(KeyService)


async def read_keys(gateway: Gateway, viewer: Viewer) -> tuple[list[Listed], dict[str, KeyActivity]]:
    """Those that the viewer manages."""
    viewer.require_keys()
    return await read_keys_where(gateway, lambda key: viewer.controls.has_team(key.team))


async def read_keys_where(
    gateway: Gateway, is_wanted: Callable[[Key], bool]
) -> tuple[list[Listed], dict[str, KeyActivity]]:
    config = gateway.config
    service = service_of(gateway) if config.stores_keys else None
    try:
        if service:
            await service.catch_up()
        activities = await gateway.log.report(key_activity)
    except (StoreError, UserError) as error:
        raise ApiError(503, f"The audit log cannot be read: {error}", "audit_unavailable") from None
    managed = list(service.keys.by_name.values()) if service else []
    keys = await asyncio.to_thread(all_keys, config, managed)
    for name, at in gateway.features.get(KeyUses).latest.items():
        activity = activities.get(name, KeyActivity())
        activities[name] = activity._replace(last_used=max(at, activity.last_used or ""))
    return [listed for listed in keys if is_wanted(listed[0])], activities
