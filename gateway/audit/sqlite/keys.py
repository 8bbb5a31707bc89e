"""The managed keys, in the log's own file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from gateway.audit.record import timestamp
from gateway.audit.sqlite.database import add_event, open_for_reading, open_for_writing, store_errors, transaction
from gateway.audit.sqlite.tags import tag_last_event
from gateway.core.jsonio import dumps, loads
from gateway.keys.store import KeyChange, Secret, StoredKey, tag_of_event

_SELECT = "SELECT name, rules, secrets, created_at, revoked_at, revision FROM managed_key"
_PUT = "INSERT OR REPLACE INTO managed_key VALUES (?, CAST(? AS TEXT), CAST(? AS TEXT), ?, ?, ?)"
_HAS_HISTORY = """
    SELECT 1 FROM key_use WHERE key_name = :name
    UNION ALL SELECT 1 FROM spend WHERE key_name = :name
    UNION ALL SELECT 1 FROM request WHERE seq > (SELECT seq FROM key_use_noted) AND key_name = :name
    LIMIT 1
"""


class SqliteKeyStore:
    def __init__(self, database: Path, is_writable: bool, seal_key: str | None = None) -> None:
        self._seal_key = seal_key
        self._connection = open_for_writing(database) if is_writable else open_for_reading(database)

    def changed_since(self, revision: int) -> list[StoredKey]:
        return self._select("WHERE revision > ? ORDER BY revision", revision)

    def has_history(self, name: str) -> bool:
        with store_errors():
            return bool(self._connection.execute(_HAS_HISTORY, {"name": name}).fetchall())

    def change(self, name: str, decide: Callable[[StoredKey | None], KeyChange], node: str) -> StoredKey:
        connection = self._connection
        with store_errors(), transaction(connection):
            key, event = decide(next(iter(self._select("WHERE name = ?", name)), None))
            ((revision,),) = connection.execute("SELECT coalesce(max(revision), 0) + 1 FROM managed_key").fetchall()
            secrets = dumps([list(secret) for secret in key.secrets])
            connection.execute(_PUT, (name, dumps(key.rules), secrets, key.created_at, key.revoked_at, revision))
            at = timestamp()
            add_event(connection, node, "key", event, at)
            if self._seal_key:
                tag_last_event(connection, tag_of_event(self._seal_key, at, node, event))
        return key._replace(revision=revision)

    def close(self) -> None:
        self._connection.close()

    def _select(self, condition: str, value: Any) -> list[StoredKey]:
        with store_errors():
            rows = self._connection.execute(f"{_SELECT} {condition}", (value,)).fetchall()
        return [
            StoredKey(name, loads(rules), tuple(Secret(*secret) for secret in loads(secrets)), *rest)
            for name, rules, secrets, *rest in rows
        ]
