"""Migrating the database, and refusing one that this version cannot own."""

from importlib import resources
from pathlib import Path

from gateway.audit.postgres.connection import Connection
from gateway.config.postgres_url import PostgresUrl
from gateway.core.errors import UserError

_MIN_SERVER_VERSION = 14
# A migration gives up sooner than make the gateways that are running wait for their tables.
_LOCK = """
    SET LOCAL idle_in_transaction_session_timeout = '10s';
    SELECT pg_advisory_xact_lock(1280068935, 0);
    SET LOCAL lock_timeout = '2s'
"""
_TABLES = """
    SELECT relname FROM pg_class WHERE relkind IN ('r', 'p')
        AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())
        AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = pg_class.oid AND deptype = 'e')  -- an extension's
"""
_CREATE = "CREATE TABLE gateway_migration (number integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now())"


def migration_files() -> list[Path]:
    return sorted(Path(str(resources.files("gateway.migrations")), "postgres").glob("[0-9]*.sql"))


async def migrate(connection: Connection, url: PostgresUrl) -> None:
    """All in one transaction under a lock, so of gateways that start together, one migrates and the rest wait."""
    if connection.get_server_version().major < _MIN_SERVER_VERSION:
        raise UserError(f"{url} needs PostgreSQL {_MIN_SERVER_VERSION} or later.")
    if await connection.fetchval("SHOW server_encoding") != "UTF8":
        raise UserError(f"{url} cannot hold all text. Create the database with ENCODING 'UTF8'.")
    async with connection.transaction(isolation="read_committed"):
        await connection.execute(_LOCK)
        version = await _version(connection, url)
        if version == 0:
            await connection.execute(_CREATE)
        for number, file in enumerate(migration_files()[version:], version + 1):
            await connection.execute(file.read_text(encoding="utf-8"))
            await connection.execute("INSERT INTO gateway_migration VALUES ($1)", number)


async def require_current(connection: Connection, url: PostgresUrl) -> None:
    """For whatever reads or maintains a log, and so neither creates nor migrates it."""
    version = await _version(connection, url)
    if version == 0:
        raise UserError(f"{url} is empty. The gateway sets it up when it first starts.")
    if version < len(migration_files()):
        raise UserError(f"{url} is from an older version. Start `gateway serve` once to upgrade it.")


async def _version(connection: Connection, url: PostgresUrl) -> int:
    tables = [name for (name,) in await connection.fetch(_TABLES)]
    if not tables:
        return 0
    if "gateway_migration" not in tables:
        raise UserError(f"{url} has another program's tables, and was left untouched. Give the log its own database.")
    version: int = await connection.fetchval("SELECT max(number) FROM gateway_migration")
    if version > len(migration_files()):
        raise UserError(f"{url} was written by a newer version of the gateway, and was left untouched. Upgrade.")
    return version
