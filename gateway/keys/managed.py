"""The managed keys as a gateway holds them in memory, so that no request waits for the database."""

import heapq
import time
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from gateway.audit.ownership import is_personal
from gateway.config.rules import names_in
from gateway.config.schema import Config, Key
from gateway.core.errors import UserError
from gateway.keys.principal import PersonalKey
from gateway.keys.store import Secret, StoredKey


class ManagedKey(NamedTuple):
    key: Key
    stored: StoredKey

    def secret(self, digest: str) -> Secret:
        return next(secret for secret in self.stored.secrets if secret.digest == digest)

    def problem_with(self, digest: str) -> str | None:
        if self.stored.revoked_at:
            return "The API key was revoked"
        ends_at = self.secret(digest).ends_at
        if ends_at is not None and time.time() >= ends_at:
            return "The API key was rotated, and this is an old secret"
        return None


def decoded(stored_keys: Iterable[StoredKey]) -> list[ManagedKey]:
    """The rules were validated when they were set, and are not again."""
    return [ManagedKey(_key_of(stored), stored) for stored in stored_keys]


def _key_of(stored: StoredKey) -> Key:
    try:
        key = msgspec.convert(stored.rules | {"name": stored.name}, PersonalKey if "owner" in stored.rules else Key)
    except msgspec.ValidationError:
        return Key(name=stored.name, enabled=False)  # a damaged row must neither lift limits nor stop other keys
    # A key that was stored with `deny: a, b` as one pattern must deny both.
    meant = (name for pattern in key.deny for name in (pattern, *names_in(pattern)))
    return msgspec.structs.replace(key, deny=tuple(dict.fromkeys(meant)))


class ManagedKeys:
    def __init__(self, keys: Iterable[ManagedKey] = ()) -> None:
        self.is_cut_off = False  # from the database, so that any of these keys may have been revoked
        self.by_name: dict[str, ManagedKey] = {}
        self.by_digest: dict[str, ManagedKey] = {}
        self._graces: list[tuple[float, str]] = []  # a heap of when each ends, and whose it is
        self.update(keys)

    def update(self, changed: Iterable[ManagedKey]) -> None:
        now = time.time()
        for managed in changed:
            stored = managed.stored
            if before := self.by_name.get(stored.name):
                for secret in before.stored.secrets:
                    del self.by_digest[secret.digest]
            self.by_name[stored.name] = managed
            for digest, ends_at, _ in stored.secrets:
                self.by_digest[digest] = managed
                if ends_at is not None and ends_at > now:
                    heapq.heappush(self._graces, (ends_at, stored.name))

    def take_ended_graces(self) -> set[str]:
        """The keys that an old secret has stopped opening since the last call."""
        names = set()
        while self._graces and self._graces[0][0] <= time.time():
            names.add(heapq.heappop(self._graces)[1])
        return names

    def refuse_collisions(self, config: Config) -> None:
        """A revoked key counts too: its name would pass on its log and spend, and its secret would work again."""
        live = (each.key for each in self.by_name.values() if not each.stored.revoked_at)
        for key in (*(config.keys or ()), *live) if config.sso else ():
            if is_personal(key.name) and not isinstance(key, PersonalKey):
                raise UserError(f"`sso` needs the name of the key '{key.name}' for people's calls. Replace that key.")
        for key in config.keys or ():
            if managed := self.by_name.get(key.name):
                kind = "revoked" if managed.stored.revoked_at else "managed"
                raise UserError(f"The file's key '{key.name}' has the name of a {kind} key. Give it another name.")
            for digest in key.digests:
                if managed := self.by_digest.get(digest):
                    raise UserError(f"The file's key '{key.name}' has a secret of the key '{managed.key.name}'.")
