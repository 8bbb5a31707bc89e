"""Where the keys that are made at run time are kept. `open_key_store` in opening.py opens one."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from gateway.core.jsonio import Json


class Secret(NamedTuple):
    digest: str
    ends_at: float | None = None  # in seconds since the epoch; None until a rotation replaces it


class StoredKey(NamedTuple):
    """It is never deleted, so that its name stays taken and its secret is refused by name."""

    name: str
    rules: Json  # as the file would have them, and validated
    secrets: tuple[Secret, ...]  # newest first
    created_at: str
    revoked_at: str | None = None
    revision: int = 0  # set by the store: above that of every change committed before, to any key


class KeyChange(NamedTuple):
    key: StoredKey
    event: Json  # the detail of its `key` event


def tag_of_event(seal_key: str, at: str, node: str, detail: Json) -> bytes:
    """By which a `key` event joins a sealed log's chain."""
    from gateway.audit.seal.proving import Prover

    return Prover(seal_key, node).tag_event(at, "key", detail)


class KeyStore(Protocol):
    """Its methods block, take one caller at a time from any thread, and raise `StoreError`."""

    def changed_since(self, revision: int) -> list[StoredKey]:
        """Oldest change first; 0 gives every key. The cost does not depend on how many keys are unchanged."""

    def has_history(self, name: str) -> bool:
        """Whether the log has a request or any spend under this name."""

    def change(self, name: str, decide: Callable[[StoredKey | None], KeyChange], node: str) -> StoredKey:
        """Store what `decide` makes of the present key, with its event, while no other change can come between.

        If `decide` raises, nothing is stored.
        """

    def close(self) -> None: ...
