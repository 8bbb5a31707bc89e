"""The files of a SQLite log: the database, its write-ahead log, and a lock for each gateway that is using it."""

import fcntl
import os
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from gateway.core.errors import UserError
from gateway.db.connection import Stopped, StoreError

# In the file's header: see sqlite.org/fileformat2.html.
_HEADER_BYTES = 100
_FORMAT = slice(18, 20)
_CHANGE_COUNTER = slice(24, 28)
_SCHEMA_COOKIE = slice(40, 44)
_SCHEMA_CHANGES = 2**12  # each adds one to the cookie. No more are expected while a gateway runs
_WAL_FORMAT, _ROLLBACK_FORMAT = b"\x02\x02", b"\x01\x01"

_kept_open: dict[tuple[int, int, int], int] = {}  # descriptors, by device, inode and flags
_watched: dict[Path, "OpenFiles"] = {}  # the log of this process's gateway


def beside(database: Path, suffix: str) -> Path:
    """SQLite keeps its other files beside the real one, not beside a link to it."""
    database = database.resolve()
    return database.with_name(database.name + suffix)


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def uri_of(database: Path, mode: str) -> str:
    return f"{database.absolute().as_uri()}?mode={mode}"


def create_private(path: Path) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except Stopped:
        raise
    except (sqlite3.Error, StoreError, OSError) as error:
        raise UserError(f"{path} cannot be used: {getattr(error, 'strerror', None) or error}") from None


def run_lock_path(database: Path, run: int) -> Path:
    """A gateway holds a lock on this file. The system lets go of it however the process ends."""
    return beside(database, f"-run{run}")


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False


def displacement_of(database: Path) -> str | None:
    """What has happened to the log that this process's gateway has open, if anything."""
    if (files := _watched.get(database)) is None:
        return None
    try:
        return files.fate or files.displacement()
    except OSError as error:
        return f"{database} cannot be looked at: {error.strerror}"


def require_in_place(database: Path) -> None:
    """Within a gateway, before anything is written: it must not reach a file that has taken the log's place."""
    if displacement := displacement_of(database):
        raise sqlite3.OperationalError(displacement)


class Checkpoint(NamedTuple):
    is_complete: bool  # otherwise a reader still looks at an older state
    frames: int  # in the write-ahead log; -1 if another checkpoint was in the way


def checkpoint(database: Path) -> Checkpoint:
    """Copy the write-ahead log into the file, blocking nobody.

    Before SQLite 3.51.3, a checkpoint that begins just as a commit restarts the log corrupts the file
    (sqlite.org/wal.html, "The WAL-Reset Bug"). An open read prevents either the restart or the copying.
    """
    uri = uri_of(database, "rw")
    with closing(sqlite3.connect(uri, uri=True)) as reader, closing(sqlite3.connect(uri, uri=True)) as copier:
        require_in_place(database)  # only now, since these were opened by name
        reader.execute("BEGIN")
        reader.execute("PRAGMA user_version").fetchall()
        ((is_busy, written, copied),) = copier.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
    return Checkpoint(not is_busy and written == copied, written)


def touch(driver: sqlite3.Connection) -> None:
    """Within a transaction: rewrite the file's header as it is, so that there is something to commit."""
    ((version,),) = driver.execute("PRAGMA user_version").fetchall()
    driver.execute(f"PRAGMA user_version = {version}")


def advance_change_counter(database: Path) -> None:
    """So that older copies of the file can be told from it. In WAL mode, each connection advances it only once."""
    with closing(sqlite3.connect(uri_of(database, "rw"), uri=True, timeout=1, isolation_level=None)) as driver:
        driver.execute("PRAGMA wal_autocheckpoint = 0")
        driver.execute("PRAGMA synchronous = NORMAL")  # or it would hold every commit up until the disk has the WAL
        driver.execute("BEGIN IMMEDIATE")
        touch(driver)
        driver.commit()


def stamp(driver: sqlite3.Connection) -> None:
    """Within a transaction: mark the file, so that any other log can be told from it, even one that began as its copy.

    The mark is the schema's cookie, to which SQLite gives no meaning as long as it changes with the schema.
    """
    driver.execute(f"PRAGMA schema_version = {2**20 + secrets.randbelow(2**30)}")


def refuse_foreign_wal(database: Path) -> None:
    """A copy from `backup` has no write-ahead log until it is opened, so one beside it is the former file's."""
    wal = beside(database, "-wal")
    if size_of(wal) and size_of(database) and _header_of(database)[_FORMAT] == _ROLLBACK_FORMAT:
        raise UserError(
            f"{database} is a restored copy, and {wal} belongs to the file that it replaced. Using both would"
            f" corrupt the copy. Delete {wal.name} and {database.name}-shm, and start again."
        )


def descriptor_of(database: Path, flags: int) -> int:
    """The file stays open, since closing it would drop the locks of this process's connections to it."""
    status = database.stat()
    identity = status.st_dev, status.st_ino, flags
    if identity not in _kept_open:
        _kept_open[identity] = os.open(database, flags)
    return _kept_open[identity]


def _header_of(database: Path) -> bytes:
    return os.pread(descriptor_of(database, os.O_RDONLY), _HEADER_BYTES, 0)


class OpenFiles:
    """Notices when the files that a gateway has open are no longer the ones at the log's path.

    SQLite does not. It goes on writing to a deleted file, and it would apply the old write-ahead log to a restored
    copy.
    """

    def __init__(self, database: Path, cookie: int) -> None:
        """`cookie` is the one that `stamp` gave the log. The file itself has it only after the next checkpoint."""
        self._database = database
        self._cookies = range(cookie, cookie + _SCHEMA_CHANGES)
        self._is_stamped = False
        self._wal_path, self._shm_path = beside(database, "-wal"), beside(database, "-shm")
        self._file = descriptor_of(database, os.O_RDONLY)
        self._wal = os.open(self._wal_path, os.O_RDWR)
        self._identities = {path: path.stat() for path in (database, self._wal_path, self._shm_path)}
        self._change_counter = b""
        self.fate: str | None = None  # as `displacement` last found it
        self.is_overwritten = False
        _watched[database] = self

    @property
    def wal_bytes(self) -> int:
        return os.fstat(self._wal).st_size

    def displacement(self) -> str | None:
        """What has happened to the files, if anything. It is never undone."""
        # The header is read twice, since a checkpoint may be writing it.
        if not self.is_overwritten and not self._has_own_header() and not self._has_own_header():
            self.is_overwritten = True
            self.fate = f"{self._database} was overwritten"
        for path in self._identities:
            if self.fate is None and not self._is_in_place(path):
                self.fate = f"{path} was {'replaced' if path.exists() else 'deleted or moved'}"
        return self.fate

    def remove_wal(self) -> None:
        """Keep it from whatever file has the database's name now, or gets it later."""
        if self.is_overwritten:
            os.ftruncate(self._wal, 0)  # or closing the connection would copy it into the file
        for path in (self._wal_path, self._shm_path):
            if self._is_in_place(path):
                path.unlink(missing_ok=True)

    def close(self) -> None:
        if self.fate is None:  # otherwise the gateway's other connections, which close later, are still refused
            _watched.pop(self._database, None)
        os.close(self._wal)

    def _is_in_place(self, path: Path) -> bool:
        try:
            return os.path.samestat(path.stat(), self._identities[path])
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _has_own_header(self) -> bool:
        """`cp` onto the file keeps its inode. But a backup has another format, an older copy a lower counter, and
        another log another cookie.
        """
        known = self._change_counter
        header = os.pread(self._file, _HEADER_BYTES, 0)
        is_stamped = int.from_bytes(header[_SCHEMA_COOKIE]) in self._cookies
        if header[_FORMAT] != _WAL_FORMAT or header[_CHANGE_COUNTER] < known or (self._is_stamped and not is_stamped):
            return False
        self._change_counter, self._is_stamped = header[_CHANGE_COUNTER], is_stamped
        return True
