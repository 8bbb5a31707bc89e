"""What differs between SQLite and PostgreSQL: connections, transactions, migrations and the two dialects of SQL.

Each query is written once, beside the subject that asks it, and runs on a `Connection`. connection.py says how.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

from gateway.config.database import Database
from gateway.db.connection import Access, Connection


def connection_class(database: Database) -> type[Connection]:
    """Only the engine in use is imported."""
    is_file = isinstance(database, Path)
    name = "sqlite.connection:SqliteConnection" if is_file else "postgres.connection:PostgresConnection"
    found: type[Connection] = resolve_name(f"gateway.db.{name}")
    return found


@contextmanager
def connect(database: Database, access: Access = "read", may_be_older: bool = False) -> Iterator[Connection]:
    """For a command. A log that is missing, older, newer or another program's is a `UserError`."""
    engine = connection_class(database)
    engine.refuse_mixed_files(database)
    with engine(database, access) as db:
        if access == "create" and db.version() == 0:
            db.migrate()
        if not (may_be_older and db.version()):
            db.require_current()
        yield db
