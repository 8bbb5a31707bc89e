"""A connection to a SQLite log."""

import functools
import hashlib
import re
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gateway.config.database import Database
from gateway.core.errors import UserError
from gateway.core.jsonio import Json, dumps, loads
from gateway.db.connection import (
    AMPLE_BYTES,
    Access,
    ByEngine,
    Connection,
    Lock,
    Migrated,
    QueryResult,
    Stopped,
    StoreError,
    StoreUnavailable,
    migration_files,
)
from gateway.db.sqlite.copies import copy_before_upgrade, copy_database
from gateway.db.sqlite.files import (
    Checkpoint,
    checkpoint,
    create_private,
    displacement_of,
    explained,
    is_locked,
    refuse_foreign_wal,
    require_in_place,
    run_lock_path,
    uri_of,
)
from gateway.db.sqlite.reserve import Reserve
from gateway.db.sqlite.sandbox import run_read_only

LOCK_WAIT_SECONDS = 10
_APPLICATION_ID = int.from_bytes(b"LLMG")
_UPKEEP_LOCK_WAIT_SECONDS = 30
_CHECKPOINT_SECONDS = 0.1  # of work in transactions, so that small, regular writes seldom cause one
_STEPS_BETWEEN_CHECKS = 500_000  # of a long query, for whether it is still wanted
_SPELLINGS = {
    r"\bIN (:\w+)": r"IN (SELECT value FROM json_each(\1))",
    r"\boctet_length\(([\w.]+)\)": r"length(utf8(\1))",
    r"\butf8\(([\w.]+)\)": r"CAST(\1 AS BLOB)",
    r"\bto_json\(": "(",
    r"\bgreatest\(": "max(",
    r"\bleast\(": "min(",
    r"\bstrpos\(": "instr(",
    "IS NOT DISTINCT FROM": "IS",
    "IS DISTINCT FROM": "IS NOT",
    "FOR UPDATE SKIP LOCKED": "",
}


class SqliteConnection(Connection):
    engine = "sqlite"
    migrations = migration_files()
    oldest_compatible_version = 7

    def __init__(self, database: Database, access: Access) -> None:
        """One for reading cannot write, and so never holds up the gateway."""
        assert isinstance(database, Path)
        super().__init__(database, access)
        self.path = database
        self._work_seconds = 0.0  # since the last checkpoint
        with explained(database):
            if access == "create":
                database.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    create_private(database)
            elif not database.is_file():
                raise UserError(f"{database} does not exist. The gateway creates it when it first starts.")
            uri = uri_of(database, "ro" if access == "read" else "rw")
            self.driver = sqlite3.connect(
                uri, uri=True, timeout=LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
            self.driver.text_factory = functools.partial(str, errors="replace")  # so that `verify` can name any row
            self.driver.create_function("sha256", 1, lambda data: hashlib.sha256(data or b"").digest())
            # Python handles Ctrl-C only while it runs Python code, which this also makes a long query do.
            self.driver.set_progress_handler(lambda: self.stop.is_set(), _STEPS_BETWEEN_CHECKS)
            if access != "read":
                self.driver.execute("PRAGMA secure_delete = ON")
                self.driver.execute("PRAGMA temp_store = MEMORY")
                # SQLite's own checkpoints would wait for the disk on any thread, and lack the guard in `checkpoint`.
                self.driver.execute("PRAGMA wal_autocheckpoint = 0")

    def close(self) -> None:
        self.driver.close()

    @classmethod
    def displacement(cls, database: Database) -> str | None:
        assert isinstance(database, Path)
        return displacement_of(database)

    @classmethod
    def refuse_mixed_files(cls, database: Database) -> None:
        assert isinstance(database, Path)
        refuse_foreign_wal(database)

    def rows(self, query: str | ByEngine, /, **values: Any) -> list[tuple[Any, ...]]:
        self.pause(0)
        with self._store_errors():
            return self._run(query, values).fetchall()

    def objects(self, query: str | ByEngine, /, **values: Any) -> list[Json]:
        return list(self.iterate(query, **values))

    def iterate(self, query: str | ByEngine, /, **values: Any) -> Iterator[Json]:
        with self._store_errors():
            cursor = self._run(query, values)
            names = [column[0] for column in cursor.description]
            yield from (dict(zip(names, row, strict=True)) for row in cursor)

    def execute(self, query: str | ByEngine, /, **values: Any) -> int:
        with self._store_errors():
            return self._run(query, values).rowcount

    # These two cross into Python as one JSON value, since every row that is fetched contends for the GIL.

    def numbers(self, query: str | ByEngine, /, **values: Any) -> list[int]:
        gathered = f"WITH found (number) AS ({self.spell(query)}) SELECT json_group_array(number) FROM found"
        return sorted(loads(self.value(gathered, **values)))

    def many_rows(self, width: int, query: str | ByEngine, /, **values: Any) -> Sequence[Sequence[Any]]:
        columns = ", ".join(f"column{number}" for number in range(width))
        gathered = f"WITH found ({columns}) AS ({self.spell(query)}) SELECT json_group_array(json_array({columns}))"
        found: list[list[Any]] = loads(self.value(f"{gathered} FROM found", **values))
        return found

    def _insert(self, table: str, rows: Sequence[Sequence[Any]], on_conflict: str) -> None:
        marks = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * len(rows))
        values = [_bound(value) for row in rows for value in row]
        with self._store_errors():
            self.driver.execute(f"INSERT INTO {table} VALUES {marks} {on_conflict}", values)

    def query_read_only(self, query: str) -> QueryResult:
        def rows() -> Iterator[Sequence[Any]]:
            with self._store_errors():
                yield from iter(cursor.fetchone, None)

        with self._store_errors():
            cursor = run_read_only(self.driver, query)
        return QueryResult([column[0] for column in cursor.description], rows())

    @contextmanager
    def snapshot(self, by_index: bool = False) -> Iterator[None]:
        if self.driver.in_transaction:
            yield
            return
        self.execute("BEGIN")
        try:
            yield
        finally:
            self.driver.rollback()

    @contextmanager
    def transaction(self, lock: Lock = "log") -> Iterator[None]:
        self.require_in_place()
        self.execute("PRAGMA journal_mode = WAL")  # a copy from `backup` has no write-ahead log yet
        # After a checkpoint, the write-ahead log uses its space again instead of growing.
        if self.free_bytes < AMPLE_BYTES or self._work_seconds > _CHECKPOINT_SECONDS:
            self.checkpoint()
            self._work_seconds = 0
        with self.write_lock(LOCK_WAIT_SECONDS if lock in ("keys", "events") else _UPKEEP_LOCK_WAIT_SECONDS):
            began = time.monotonic()
            yield
        self._work_seconds += (seconds := time.monotonic() - began)
        self.pause(min(0.005 + seconds, 0.5))

    @contextmanager
    def write_lock(self, seconds: float = LOCK_WAIT_SECONDS) -> Iterator[None]:
        """A transaction that neither checkpoints nor pauses."""
        deadline = time.monotonic() + seconds
        with self._store_errors():
            self.driver.execute("PRAGMA busy_timeout = 100")  # short, so that `stop` is noticed
            while not self.driver.in_transaction:
                try:
                    self.driver.execute("BEGIN IMMEDIATE")
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                        raise
                    self.pause(0.01)
            try:
                yield
                self.require_in_place()
                self.driver.commit()
            finally:
                self.driver.rollback()

    def require_in_place(self) -> None:
        with self._store_errors():
            require_in_place(self.path)

    def checkpoint(self) -> Checkpoint:
        with self._store_errors():
            return checkpoint(self.path)

    def living_runs(self) -> list[int]:
        return [run for run in self.numbers("SELECT id FROM run") if is_locked(run_lock_path(self.path, run))]

    def size(self) -> int:
        return int(self.value("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"))

    @property
    def free_bytes(self) -> int:
        return Reserve(self.path).free_bytes

    def make_room(self) -> None:
        Reserve(self.path).release_if_needed()

    def backup(self, target: Path) -> None:
        copy_database(self.path, target)

    def migrate(self) -> Migrated:
        """Each migration is a transaction, and the file is copied before the first."""
        before, copy = self.version(), None
        self.refuse_older_gateways(before)
        with explained(self.path):
            if before == 0:
                self.driver.execute("PRAGMA auto_vacuum = INCREMENTAL")
                self.driver.execute("PRAGMA synchronous = NORMAL")  # an empty log need not wait for the disk
            self.driver.execute("PRAGMA journal_mode = WAL")
            if 0 < before < len(self.migrations):
                copy = copy_before_upgrade(self.path, before)
            for number, file in enumerate(self.migrations[before:], before + 1):
                with self.write_lock():
                    if (version := self.version()) < number:  # another gateway may have got here first
                        self.refuse_older_gateways(version)
                        for statement in _statements(file.read_text(encoding="utf-8")):
                            self.driver.execute(statement)
                        self.driver.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                        self.driver.execute(f"PRAGMA user_version = {number}")
        return Migrated(before, len(self.migrations), copy)

    def _stored_version(self) -> int | None:
        query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version, pragma_application_id"
        with explained(self.path):
            ((version, owner, tables),) = self.rows(query)
        return None if owner != _APPLICATION_ID and (tables or version) else int(version)

    def _run(self, query: str | ByEngine, values: Json) -> sqlite3.Cursor:
        bound = {name: _bound(value) for name, value in values.items()}
        return self.driver.execute(_translated(self.spell(query)), bound)

    @contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if str(error) == "interrupted":
                raise Stopped("stopped") if self.stop.is_set() else KeyboardInterrupt from None
            raise as_store_error(error) from error


def as_store_error(error: sqlite3.Error) -> StoreError:
    is_outage = type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError)
    return StoreUnavailable(str(error)) if is_outage else StoreError(str(error))


def _bound(value: Any) -> Any:
    return dumps(value).decode() if type(value) in (list, tuple) else value


@functools.lru_cache(maxsize=256)
def _translated(query: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        query = re.sub(pattern, replacement, query)
    return re.sub(r"\beach\((:\w+), ([\w, ]+)\)", _as_table, query)


def _as_table(each: re.Match[str]) -> str:
    names = each[2].split(", ")
    columns = ", ".join(f"json_extract(value, '$[{place}]') AS {name}" for place, name in enumerate(names))
    return f"(SELECT {columns} FROM json_each({each[1]}))"


def _statements(script: str) -> Iterator[str]:
    """`executescript` would commit the transaction that a migration runs in."""
    statement = ""
    for line in script.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
