"""The seal, by which the log proves itself. docs/reference/seal.md has the format.

Whoever writes a row gives it a tag (proving.py). Rows with a true tag join the chain (sealing.py). Whoever deletes
adds a link that says so (removals.py). The files of batches are covered by events and by their lines' tags (files.py).
This file alone is imported by every gateway.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal

from gateway.core.errors import UserError
from gateway.db.connection import Connection

if TYPE_CHECKING:
    from gateway.audit.seal.proving import Prover

# What `erase` does; retention of content; retention of whole requests.
Removal = Literal["erased", "pruned", "deleted"]

KEY_VARIABLE = "GATEWAY_SEAL_KEY"


class KeyNeeded(UserError):
    def __init__(self) -> None:
        super().__init__(
            "The log is sealed, and nothing was changed: writing to it needs its key. Set `audit.seal_key`, or for a"
            f" command the variable {KEY_VARIABLE}."
        )


def is_sealed(db: Connection) -> bool:
    return bool(db.rows("SELECT 1 FROM seal"))


def prover_of(seal_key: str | None, node: str) -> "Prover | None":
    return resolve_name(f"{__name__}.proving:Prover")(seal_key, node) if seal_key else None


def prover_at_start(db: Connection, seal_key: str | None, node: str) -> "Prover | None":
    """For a gateway that starts. Raises `UserError` where the log is sealed and this is not its key."""
    if seal_key:
        resolve_name(f"{__name__}.adoption:begin_if_unsealed")(db, seal_key)
    elif is_sealed(db):
        raise KeyNeeded
    return prover_of(seal_key, node)
