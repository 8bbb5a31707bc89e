"""What every writer must know of the seal, with a key or without."""

import sqlite3

from gateway.audit.seal import KeyNeeded
from gateway.audit.sqlite.database import is_migrated

# The salts are written once, so that an erasure's deletion of them holds.
PUT_PROOF = """
    INSERT INTO request_proof VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (request) DO UPDATE SET
        sender = excluded.sender, content = excluded.content, version = excluded.version, tag = excluded.tag
"""


def is_sealed(connection: sqlite3.Connection) -> bool:
    return is_migrated(connection) and bool(connection.execute("SELECT 1 FROM seal").fetchall())


def refuse_if_sealed(connection: sqlite3.Connection) -> None:
    """For whoever has no key."""
    if is_sealed(connection):
        raise KeyNeeded


def tag_last_event(connection: sqlite3.Connection, tag: bytes) -> None:
    connection.execute("INSERT OR REPLACE INTO event_tag VALUES (last_insert_rowid(), ?)", (tag,))
