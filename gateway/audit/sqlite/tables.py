"""A whole log, table by table, for moving it to another store."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from gateway.audit.sqlite.connection import open_for_command
from gateway.audit.sqlite.database import open_for_deleting, store_errors
from gateway.audit.sqlite.runs import close_dead_runs
from gateway.audit.sqlite.tags import is_sealed
from gateway.audit.store import Table
from gateway.core.errors import UserError
from gateway.core.jsonio import Json

_BOOKKEEPING = ("run", "pruned", "key_use_noted", "ending")  # of this store alone
_INDEX = "search_"  # a gateway makes it again
_NAMES = r"SELECT name FROM main.sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite\_%' ESCAPE '\'"
_BATCH_ROWS = 2000
_BATCH_CHARACTERS = 8 * 2**20


@contextmanager
def read_tables(database: Path) -> Iterator[list[Table]]:
    """All as of one moment. What dead gateways left running is first marked `interrupted`."""
    with store_errors(), closing(open_for_deleting(database)) as writable:
        close_dead_runs(writable, database)
    with open_for_command(database) as connection:
        connection.text_factory = lambda data: data.decode(errors="replace")
        connection.execute("BEGIN")
        if connection.execute("SELECT 1 FROM run").fetchall():
            raise UserError(
                f"A gateway is using {database}, and its next requests would be left behind. Stop it first."
            )
        names = [name for (name,) in connection.execute(_NAMES).fetchall() if name not in _BOOKKEEPING]
        names = [name for name in names if not name.startswith(_INDEX)]
        yield [_table(connection, name) for name in names]


def _table(connection: sqlite3.Connection, name: str) -> Table:
    source = 'main."' + name.replace('"', '""') + '"'
    ((size,),) = connection.execute(f"SELECT count(*) FROM {source}").fetchall()
    columns = "rowid AS id, *" if name == "event" and is_sealed(connection) else "*"  # links name events by number
    return Table(name, size, _batches(connection, f"SELECT {columns} FROM {source}"))


def _batches(connection: sqlite3.Connection, query: str) -> Iterator[list[Json]]:
    cursor = connection.execute(query)
    columns = [column[0] for column in cursor.description]
    batch: list[Json] = []
    characters = 0
    for row in cursor:
        batch.append(dict(zip(columns, row, strict=True)))
        characters += sum(len(value) for value in row if type(value) is str)
        if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
