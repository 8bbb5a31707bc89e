"""What every writer must know of the seal, with a key or without."""

import sqlite3
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.audit.seal import KeyNeeded
from gateway.audit.sqlite.database import is_migrated

if TYPE_CHECKING:
    from gateway.audit.seal.proving import Prover

# The salts are written once, so that an erasure's deletion of them holds.
PUT_PROOF = """
    INSERT INTO request_proof VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (request) DO UPDATE SET
        sender = excluded.sender, content = excluded.content, version = excluded.version, tag = excluded.tag
"""


def is_sealed(connection: sqlite3.Connection) -> bool:
    return is_migrated(connection) and bool(connection.execute("SELECT 1 FROM seal").fetchall())


def prover_for(connection: sqlite3.Connection, database: Path, node: str, seal_key: str | None) -> "Prover | None":
    """For a gateway that starts. Raises `UserError` where the log is sealed and this is not its key."""
    if seal_key is None:
        if is_sealed(connection):
            raise KeyNeeded
        return None
    from gateway.audit.seal.adoption import begin_if_unsealed
    from gateway.audit.seal.proving import Prover
    from gateway.audit.sqlite.seal import SqliteSealStore

    begin_if_unsealed(SqliteSealStore.on(connection, database), seal_key)
    return Prover(seal_key, node)


def tag_last_event(connection: sqlite3.Connection, tag: bytes) -> None:
    connection.execute("INSERT OR REPLACE INTO event_tag VALUES (last_insert_rowid(), ?)", (tag,))
