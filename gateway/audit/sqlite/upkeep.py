"""The operator's work on a SQLite log. Each job opens the kind of connection that it needs."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.audit.sqlite import erasure, pruning, runs
from gateway.audit.sqlite.connection import open_for_command
from gateway.audit.sqlite.database import copy_database, open_for_reading, store_errors
from gateway.audit.sqlite.deletion import Deleter
from gateway.audit.sqlite.files import refuse_foreign_wal
from gateway.audit.sqlite.reserve import Reserve
from gateway.audit.sqlite.sandbox import run_read_only
from gateway.audit.store import Erased, Pruned, QueryResult, Spend, Subject

if TYPE_CHECKING:
    from gateway.config.schema import Audit


class SqliteUpkeep:
    def __init__(self, database: Path, stop: threading.Event | None, seal_key: str | None = None) -> None:
        self._database = database
        self._stop = stop
        self._seal_key = seal_key

    def identity(self) -> Hashable:
        try:
            status = self._database.stat()
        except OSError:
            return None
        return status.st_dev, status.st_ino

    def check_files(self) -> None:
        refuse_foreign_wal(self._database)

    def check_key(self) -> bool:
        with self._deleter() as deleter:
            return deleter.notary() is not None

    def make_room(self) -> None:
        Reserve(self._database).release_if_needed()

    def size(self) -> int:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        with open_for_command(self._database) as connection:
            return int(connection.execute(query).fetchall()[0][0])

    def close_dead_runs(self) -> list[Spend]:
        with self._deleter() as deleter:
            return runs.close_dead_runs(deleter.connection, self._database).spend

    def tidy(self) -> None:
        with self._deleter() as deleter:
            pruning.tidy(deleter)

    def prune(self, audit: "Audit", node: str, is_thorough: bool = True) -> Pruned:
        with self._deleter() as deleter:
            return pruning.prune(deleter, audit, node, is_thorough)

    def count(self, subject: Subject) -> int:
        with open_for_command(self._database) as connection:
            return erasure.count_requests(connection, subject)

    def erase(self, subject: Subject, node: str, timeout: float) -> Erased:
        with store_errors():
            return erasure.erase(self._database, subject, node, timeout, self._seal_key)

    def backup(self, target: Path) -> None:
        open_for_reading(self._database, may_be_older=True).close()
        copy_database(self._database, target)

    @contextmanager
    def query(self, sql: str) -> Iterator[QueryResult]:
        with open_for_command(self._database) as connection:
            cursor = run_read_only(connection, sql)
            yield QueryResult([column[0] for column in cursor.description], cursor)

    @contextmanager
    def _deleter(self) -> Iterator[Deleter]:
        with store_errors(), closing(Deleter(self._database, self._stop, self._seal_key)) as deleter:
            yield deleter
