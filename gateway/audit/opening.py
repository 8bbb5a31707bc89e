"""Opens SQLite or PostgreSQL behind the interfaces of store.py. Each is imported on first use, to keep starts quick."""

import threading
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.audit.store import Committer, Copied, ReadableStore, Table, Upkeep
from gateway.config.database import Database
from gateway.config.postgres_url import PostgresUrl
from gateway.keys.store import KeyStore

if TYPE_CHECKING:
    from gateway.audit.responses import ResponseLog
    from gateway.audit.seal.store import SealStore
    from gateway.audit.search.building import IndexStore
    from gateway.config.schema import Audit


async def open_committer(audit: "Audit", node: str) -> Committer:
    """Creates or migrates the log if need be."""
    if isinstance(audit.database, PostgresUrl):
        from gateway.audit.postgres import committing

        return await committing.open_committer(audit.database, audit.sync, node, audit.seal_key)
    from gateway.audit.sqlite.committing import SqliteCommitter
    from gateway.audit.sqlite.writing import open_store

    return SqliteCommitter(open_store(audit.database, audit.sync, node, audit.seal_key), audit.sync)


def open_reader(database: Database) -> AbstractAsyncContextManager[ReadableStore]:
    """For the server: reads leave the event loop free, and cancelling one stops its query."""
    if isinstance(database, PostgresUrl):
        from gateway.audit.postgres import reading

        return reading.open_reader(database)
    from gateway.audit.sqlite import async_connection

    return async_connection.open_reader(database)


def open_blocking_reader(database: Database) -> AbstractContextManager[ReadableStore]:
    """For commands: reads block instead of suspending, so they need no event loop, and Ctrl-C stops a query."""
    if isinstance(database, PostgresUrl):
        from gateway.audit.postgres import reading as postgres

        return postgres.open_blocking_reader(database)
    from gateway.audit.sqlite import reading as sqlite

    return sqlite.open_blocking_reader(database)


def open_response_log(database: Database) -> "ResponseLog":
    if isinstance(database, PostgresUrl):
        from gateway.audit.postgres.responses import PostgresResponseLog

        return PostgresResponseLog(database)
    from gateway.audit.sqlite.responses import SqliteResponseLog

    return SqliteResponseLog(database)


def open_key_store(database: Database, is_writable: bool, seal_key: str | None = None) -> KeyStore:
    """A writable one creates or migrates the log if need be."""
    if isinstance(database, PostgresUrl):
        from gateway.audit.postgres.keys import PostgresKeyStore

        return PostgresKeyStore(database, is_writable, seal_key)
    from gateway.audit.sqlite.keys import SqliteKeyStore

    return SqliteKeyStore(database, is_writable, seal_key)


def open_upkeep(database: Database, stop: threading.Event | None = None, seal_key: str | None = None) -> Upkeep:
    """Setting `stop` ends the work in progress with a `StoreError`. What was committed stands."""
    if isinstance(database, PostgresUrl):
        from gateway.audit.postgres.upkeep import PostgresUpkeep

        return PostgresUpkeep(database, stop, seal_key)
    from gateway.audit.sqlite.upkeep import SqliteUpkeep

    return SqliteUpkeep(database, stop, seal_key)


def open_index(database: Database, stop: threading.Event | None = None) -> AbstractContextManager["IndexStore"]:
    """For adding to the search index. `stop` is as for `open_upkeep`."""
    if isinstance(database, PostgresUrl):
        from gateway.audit.postgres import indexing as postgres

        return postgres.open_index(database, stop)
    from gateway.audit.sqlite import indexing as sqlite

    return sqlite.open_index(database, stop)


def open_seal_store(
    database: Database, is_writable: bool = True, stop: threading.Event | None = None
) -> AbstractContextManager["SealStore"]:
    """`stop` is as for `open_upkeep`."""
    if isinstance(database, PostgresUrl):
        from gateway.audit.postgres import seal as postgres

        return postgres.open_seal_store(database, stop)
    from gateway.audit.sqlite import seal as sqlite

    return sqlite.open_seal_store(database, is_writable, stop)


def read_tables(database: Path) -> AbstractContextManager[list[Table]]:
    """The whole of a log that no gateway is using."""
    from gateway.audit.sqlite.tables import read_tables

    return read_tables(database)


def copy_log(
    tables: list[Table], url: PostgresUrl, node: str, on_progress: Callable[[int], None], seal_key: str | None = None
) -> Copied:
    """All or nothing, into an empty database. `on_progress` is told how many more rows have been sent."""
    from gateway.audit.postgres.copying import copy_into

    return copy_into(url, tables, node, on_progress, seal_key)
