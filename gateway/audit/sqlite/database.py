"""Opening the database: creating it, migrating it, and refusing what this version cannot own."""

import glob
import os
import sqlite3
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from gateway.audit.record import timestamp
from gateway.audit.store import StoreError, StoreUnavailable
from gateway.core.errors import UserError
from gateway.core.jsonio import Json, dumps

_APPLICATION_ID = int.from_bytes(b"LLMG")
LOCK_WAIT_SECONDS = 10
# By version: what makes a file that no gateway has migrated yet read as a current one.
_STAND_IN_VIEWS = {
    1: """
        CREATE TEMP VIEW attempts AS SELECT *, NULL AS changes, NULL AS resumed_at, NULL AS cost FROM main.attempts;
        CREATE TEMP VIEW requests AS
            SELECT *, NULL AS team, NULL AS conversation_id, NULL AS waited_for, NULL AS content_missing
            FROM main.requests;
        CREATE TEMP VIEW request AS
            SELECT *, NULL AS team, NULL AS conversation_id, NULL AS waited_for, NULL AS content_missing
            FROM main.request;
        CREATE TEMP VIEW conversations (
            id, key_name, end_user, started_at, last_at, requests, prompt_tokens, completion_tokens, cost
        ) AS SELECT 0, 0, 0, 0, 0, 0, 0, 0, 0 WHERE 0;
        CREATE TEMP VIEW finding (request, number, guard, detector, action, position) AS
            SELECT 0, 0, 0, 0, 0, 0 WHERE 0;
        CREATE TEMP VIEW findings (request_id, guard, detector, action, position) AS SELECT 0, 0, 0, 0, 0 WHERE 0;
        CREATE TEMP VIEW search_segment (id, first_request, last_request, state) AS SELECT 0, 0, 0, 0 WHERE 0;
        CREATE TEMP VIEW request_messages AS
            SELECT request.id AS request_id, item.key AS position, item.value AS message_id
            FROM request JOIN body ON body.request = request.seq CROSS JOIN json_each(body.messages) AS item;
        CREATE TEMP VIEW distinct_messages AS
            SELECT message_id, role, text FROM request_messages JOIN messages USING (request_id, position) GROUP BY 1;
        CREATE TEMP VIEW team_spend (day, team, cost) AS SELECT 0, 0, 0 WHERE 0;
        CREATE TEMP VIEW user_spend (day, owner, name, user, cost) AS SELECT 0, 0, 0, 0, 0 WHERE 0;
        CREATE TEMP VIEW key_use (key_name, at) AS SELECT 0, 0 WHERE 0;
        CREATE TEMP VIEW key_use_noted (seq) AS SELECT 0;
        CREATE TEMP VIEW managed_key (name, rules, secrets, created_at, revoked_at, revision) AS
            SELECT 0, 0, 0, 0, 0, 0 WHERE 0;
    """,
}


def migration_files() -> list[Path]:
    return sorted(Path(import_module("gateway.migrations").__path__[0]).glob("[0-9]*.sql"))


def open_for_reading(path: Path, may_be_older: bool = False) -> sqlite3.Connection:
    """A connection that cannot write, and so never holds up the gateway."""
    if not path.is_file():
        raise UserError(f"{path} does not exist. The gateway creates it when it first starts.")
    with _explained(path):
        connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, isolation_level=None)
        try:
            version = _version(connection, path)
            if version == 0:
                raise UserError(f"{path} is empty. The gateway sets it up when it first starts.")
            if version in _STAND_IN_VIEWS:
                connection.executescript(_STAND_IN_VIEWS[version])
            elif version < len(migration_files()) and not may_be_older:
                raise UserError(f"{path} is from an older version. Start `gateway serve` once to upgrade it.")
        except BaseException:
            connection.close()
            raise
    return connection


def open_for_writing(path: Path) -> sqlite3.Connection:
    """A connection to an up-to-date database, which is created or migrated first if need be."""
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            _create_private(path)
        connection = sqlite3.connect(path, timeout=LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            version = _version(connection, path)
            if version == 0:
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
                connection.execute("PRAGMA synchronous = NORMAL")  # an empty log need not wait for the disk
            _prepare_for_writing(connection)
            _migrate(connection, path, version)
        except BaseException:
            connection.close()
            raise
    return connection


def open_for_deleting(path: Path) -> sqlite3.Connection:
    """A connection that can write, to a database that is neither created nor migrated for it."""
    open_for_reading(path).close()
    with _explained(path):
        connection = sqlite3.connect(path, timeout=LOCK_WAIT_SECONDS, isolation_level=None)
        try:
            _prepare_for_writing(connection)
        except BaseException:
            connection.close()
            raise
    return connection


def is_migrated(connection: sqlite3.Connection) -> bool:
    """False for a file of version 1, which the commands work on without migrating it."""
    return bool(connection.execute("PRAGMA user_version").fetchall()[0][0] > 1)


def _prepare_for_writing(connection: sqlite3.Connection) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA secure_delete = ON")
    # SQLite's own checkpoints would wait for the disk on any thread, and lack the guard in `checkpoint`.
    connection.execute("PRAGMA wal_autocheckpoint = 0")


def as_store_error(error: sqlite3.Error) -> StoreError:
    is_outage = type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError)
    return StoreUnavailable(str(error)) if is_outage else StoreError(str(error))


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise as_store_error(error) from error


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    try:
        yield
        connection.execute("COMMIT")
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")


class Checkpoint(NamedTuple):
    is_complete: bool  # otherwise a reader still looks at an older state
    frames: int  # in the write-ahead log; -1 if another checkpoint was in the way


def checkpoint(path: Path) -> Checkpoint:
    """Copy the write-ahead log into the file, blocking nobody.

    Before SQLite 3.51.3, a checkpoint that begins just as a commit restarts the log corrupts the file
    (sqlite.org/wal.html, "The WAL-Reset Bug"). An open read prevents either the restart or the copying.
    """
    uri = f"{path.absolute().as_uri()}?mode=rw"
    with closing(sqlite3.connect(uri, uri=True)) as reader, closing(sqlite3.connect(uri, uri=True)) as copier:
        reader.execute("BEGIN")
        reader.execute("PRAGMA user_version").fetchall()
        ((is_busy, written, copied),) = copier.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
    return Checkpoint(not is_busy and written == copied, written)


def touch(connection: sqlite3.Connection) -> None:
    """Within a transaction: rewrite the file's header as it is, so that there is something to commit."""
    ((version,),) = connection.execute("PRAGMA user_version").fetchall()
    connection.execute(f"PRAGMA user_version = {version}")


def advance_change_counter(path: Path) -> None:
    """So that older copies of the file can be told from it. In WAL mode, each connection advances it only once."""
    uri = f"{path.absolute().as_uri()}?mode=rw"
    with closing(sqlite3.connect(uri, uri=True, timeout=1, isolation_level=None)) as connection:
        connection.execute("PRAGMA wal_autocheckpoint = 0")
        connection.execute("PRAGMA synchronous = NORMAL")  # or it would hold every commit up until the disk has the WAL
        with transaction(connection):
            touch(connection)


def add_event(connection: sqlite3.Connection, node: str, kind: str, detail: Json, at: str | None = None) -> None:
    connection.execute("INSERT INTO event VALUES (?, ?, ?, ?)", (at or timestamp(), node, kind, dumps(detail).decode()))


def copy_database(source: Path, target: Path) -> None:
    """Write a consistent copy, readable by its owner only. It appears whole or not at all."""
    if target.exists():
        raise UserError(f"{target} already exists, and is not overwritten.")
    unfinished = target.with_name(f"{target.name}.{os.getpid()}.part")
    with _explained(target), _removed_afterwards(unfinished, Path(f"{unfinished}-journal")):
        _create_private(unfinished)
        with closing(sqlite3.connect(f"{source.absolute().as_uri()}?mode=ro", uri=True)) as connection:
            connection.execute("VACUUM INTO ?", (str(unfinished),))
        with unfinished.open("rb") as written:
            os.fsync(written.fileno())
        unfinished.rename(target)


def _removed_afterwards(*paths: Path) -> subprocess.Popen[bytes]:
    """A process that removes the files when its input closes, which even `kill -9` of this one brings about."""
    script = 'trap "" HUP INT TERM; read -r _; command -p rm -f -- "$@"'
    return subprocess.Popen(["/bin/sh", "-c", script, "sh", *paths], stdin=subprocess.PIPE, start_new_session=True)


def copies_from_upgrades(path: Path) -> list[Path]:
    return sorted(path.parent.glob(f"{glob.escape(path.name)}.v*.backup*"))


def _create_private(path: Path) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise UserError(f"{path} cannot be used: {getattr(error, 'strerror', None) or error}") from None


def _version(connection: sqlite3.Connection, path: Path) -> int:
    version, owner, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version, pragma_application_id"
    ).fetchone()
    if owner != _APPLICATION_ID and (tables or version):
        raise UserError(f"{path} is another program's database, and was left untouched.")
    if version > len(migration_files()):
        raise UserError(f"{path} was written by a newer version of the gateway, and was left untouched. Upgrade.")
    return int(version)


def _migrate(connection: sqlite3.Connection, path: Path, version: int) -> None:
    files = migration_files()
    if 0 < version < len(files):
        moment = "".join(filter(str.isdigit, timestamp()))
        copy_database(path, path.with_name(f"{path.name}.v{version}-{moment}.backup"))
    for number, file in enumerate(files[version:], version + 1):
        with transaction(connection):
            if _version(connection, path) < number:  # another gateway may have got here first
                for statement in _statements(file.read_text(encoding="utf-8")):
                    connection.execute(statement)
                connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                connection.execute(f"PRAGMA user_version = {number}")


def _statements(script: str) -> Iterator[str]:
    """`executescript` would commit the transaction that a migration runs in."""
    statement = ""
    for line in script.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
