"""Notices when the files that a gateway has open are no longer the ones at the log's path.

SQLite does not. It goes on writing to a deleted file, and it would apply the old write-ahead log to a restored copy.
"""

import os
from pathlib import Path

from gateway.core.errors import UserError

# In the file's header: see sqlite.org/fileformat2.html.
_HEADER_BYTES = 100
_FORMAT = slice(18, 20)
_CHANGE_COUNTER = slice(24, 28)
_WAL_FORMAT, _ROLLBACK_FORMAT = b"\x02\x02", b"\x01\x01"


def beside(database: Path, suffix: str) -> Path:
    """SQLite keeps its other files beside the real one, not beside a link to it."""
    database = database.resolve()
    return database.with_name(database.name + suffix)


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def refuse_foreign_wal(database: Path) -> None:
    """A copy from `backup` has no write-ahead log until it is opened, so one beside it is the former file's."""
    wal = beside(database, "-wal")
    if size_of(wal) and size_of(database):
        with database.open("rb") as file:
            if file.read(_HEADER_BYTES)[_FORMAT] == _ROLLBACK_FORMAT:
                raise UserError(
                    f"{database} is a restored copy, and {wal} belongs to the file that it replaced. Using both would"
                    f" corrupt the copy. Delete {wal.name} and {database.name}-shm, and start again."
                )


class OpenFiles:
    """Closing a file drops this process's locks on it, so this must outlive the connection."""

    def __init__(self, database: Path) -> None:
        self._database = database
        self._wal_path, self._shm_path = beside(database, "-wal"), beside(database, "-shm")
        self._file = os.open(database, os.O_RDONLY)
        self._wal = os.open(self._wal_path, os.O_RDWR)
        self._identities = {path: path.stat() for path in (database, self._wal_path, self._shm_path)}
        self._change_counter = b""
        self._displacement: str | None = None
        self.is_overwritten = False

    @property
    def wal_bytes(self) -> int:
        return os.fstat(self._wal).st_size

    def displacement(self) -> str | None:
        """What has happened to the files, if anything. It is never undone."""
        # The header is read twice, since a checkpoint may be writing it.
        if not self.is_overwritten and not self._has_own_header() and not self._has_own_header():
            self.is_overwritten = True
            self._displacement = f"{self._database} was overwritten"
        for path in self._identities:
            if self._displacement is None and not self._is_in_place(path):
                self._displacement = f"{path} was {'replaced' if path.exists() else 'deleted or moved'}"
        return self._displacement

    def remove_wal(self) -> None:
        """Keep it from whatever file has the database's name now, or gets it later."""
        if self.is_overwritten:
            os.ftruncate(self._wal, 0)  # or closing the connection would copy it into the file
        for path in (self._wal_path, self._shm_path):
            if self._is_in_place(path):
                path.unlink(missing_ok=True)

    def close(self) -> None:
        os.close(self._wal)
        os.close(self._file)

    def _is_in_place(self, path: Path) -> bool:
        try:
            return os.path.samestat(path.stat(), self._identities[path])
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _has_own_header(self) -> bool:
        """`cp` onto the file keeps its inode. But a backup has another format, and an older copy a lower counter."""
        known = self._change_counter
        header = os.pread(self._file, _HEADER_BYTES, 0)
        if header[_FORMAT] != _WAL_FORMAT or header[_CHANGE_COUNTER] < known:
            return False
        self._change_counter = header[_CHANGE_COUNTER]
        return True
