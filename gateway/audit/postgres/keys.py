"""The managed keys, in the database that the gateways share."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

import asyncpg

from gateway.audit.postgres.connection import Connection
from gateway.audit.postgres.schema import migrate, require_current
from gateway.audit.postgres.session import BlockingSession, open_blocking_session
from gateway.audit.postgres.values import moment, storable
from gateway.audit.record import timestamp
from gateway.audit.store import StoreError
from gateway.config.postgres_url import PostgresUrl
from gateway.core.jsonio import dumps, loads
from gateway.keys.store import KeyChange, Secret, StoredKey, tag_of_event

_ANSWER_SECONDS = 5
_SELECT = "SELECT name, rules, secrets, created_at, revoked_at, revision FROM managed_key"
_PUT = "SELECT put_managed_key(($1, $2, $3, $4, $5, $6)::managed_key, $7, $8)"
_PUT_WITH_TAG = "SELECT put_managed_key(($1, $2, $3, $4, $5, $6)::managed_key, $7, $8, $9, $10)"
_HAS_HISTORY = """
    SELECT FROM key_use WHERE key_name = $1
    UNION ALL SELECT FROM spend WHERE owner = 'key' AND name = $1
    UNION ALL SELECT FROM request WHERE key_name = $1 AND status IS DISTINCT FROM 401
    LIMIT 1
"""


class PostgresKeyStore:
    def __init__(self, url: PostgresUrl, is_writable: bool, seal_key: str | None = None) -> None:
        self._seal_key = seal_key
        self._url = url
        self._closing = ExitStack()
        self._session: BlockingSession | None = None
        self._connect(migrate if is_writable else require_current)

    def changed_since(self, revision: int) -> list[StoredKey]:
        return self._select("WHERE revision > $1 ORDER BY revision", revision)

    def has_history(self, name: str) -> bool:
        return bool(self._rows(_HAS_HISTORY, storable(name)))

    def change(self, name: str, decide: Callable[[StoredKey | None], KeyChange], node: str) -> StoredKey:
        """It holds no lock while it decides, since it could freeze. If another change came first, it decides again."""
        while True:
            present = next(iter(self._select("WHERE name = $1", storable(name))), None)
            key, event = decide(present)
            rules, secrets = dumps(key.rules).decode(), dumps([list(secret) for secret in key.secrets]).decode()
            row = name, rules, secrets, key.created_at, key.revoked_at, present.revision if present else 0
            at = timestamp()
            tagged = (moment(at), tag_of_event(self._seal_key, at, node, event)) if self._seal_key else ()
            ((revision,),) = self._rows(_PUT_WITH_TAG if tagged else _PUT, *row, node, dumps(event).decode(), *tagged)
            if revision is not None:
                return key._replace(revision=revision)

    def close(self) -> None:
        self._session = None
        self._closing.close()

    def _connect(self, prepare: Callable[[Connection, PostgresUrl], Awaitable[None]]) -> BlockingSession:
        self._session = self._closing.enter_context(open_blocking_session(self._url, prepare=prepare))
        return self._session

    def _select(self, condition: str, value: Any) -> list[StoredKey]:
        query = f"{_SELECT} {condition}"
        try:
            rows = self._rows(query, value)
        except StoreError:  # an idle connection does not notice that the database has restarted
            rows = self._rows(query, value)
        return [
            StoredKey(name, loads(rules), tuple(Secret(*secret) for secret in loads(secrets)), *rest)
            for name, rules, secrets, *rest in rows
        ]

    def _rows(self, query: str, *values: Any) -> list[asyncpg.Record]:
        session = self._session or self._connect(_accept_any_version)
        try:
            return session.wait(session.connection.fetch(query, *values, timeout=_ANSWER_SECONDS))
        except StoreError:
            self.close()
            raise


async def _accept_any_version(connection: Connection, url: PostgresUrl) -> None:
    """A newer gateway may have migrated since this one started, and revocations must still reach it."""
