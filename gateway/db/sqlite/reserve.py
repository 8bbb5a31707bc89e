"""Disk space that is set aside beside the log, because deleting from a database takes space before it frees any."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from gateway.db.sqlite.files import beside, size_of

_STEP_BYTES = 2**20
_MAX_BYTES = 64 * 2**20


class Reserve:
    def __init__(self, database: Path) -> None:
        self._database, self._wal = database.resolve(), beside(database, "-wal")
        self._path = self._database.with_name(f"reserve-for-{self._database.name}")

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self._path.parent).free

    def is_at_stake(self) -> bool:
        """Whether the only free space is what the reserve gave up, which new requests must leave alone."""
        wanted = self._wanted_bytes()
        return size_of(self._path) + self.free_bytes < wanted + min(wanted, _STEP_BYTES) // 8

    def fill(self) -> bool:
        """Returns whether it is whole. As much stays free as it holds, so that this never undoes a `release`."""
        wanted, held = self._wanted_bytes(), size_of(self._path)
        if held > wanted or (held < wanted and self.free_bytes + held >= 2 * wanted + _STEP_BYTES // 2):
            with suppress(OSError), open(self._path, "ab", opener=_private) as file:
                file.truncate(min(held, wanted))
                for size in range(held, wanted, _STEP_BYTES):
                    file.write(bytes(min(_STEP_BYTES, wanted - size)))
        return size_of(self._path) >= wanted

    def release_if_needed(self) -> None:
        if size_of(self._path) and self.free_bytes < self._wanted_bytes():
            os.truncate(self._path, 0)

    def _wanted_bytes(self) -> int:
        """Enough to move the write-ahead log into the file, and then to delete the largest message."""
        steps = (size_of(self._database) + size_of(self._wal)) // _STEP_BYTES + 1
        return min(steps * _STEP_BYTES, _MAX_BYTES, shutil.disk_usage(self._path.parent).total // 4)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
