"""Deleting beside a running gateway, for retention and erasure alike.

The gateway waits only seconds for the write lock, so what to delete is found without it, and deleted in short
transactions with pauses. Lists cross into Python as one JSON value, since every row fetched contends for the GIL.
"""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

from gateway.audit.sqlite.database import checkpoint, open_for_deleting
from gateway.audit.store import StoreError
from gateway.core.jsonio import dumps, loads

IN_BATCH = "IN (SELECT value FROM json_each(?))"

_BATCH_ROWS = 500
_BATCH_BYTES = 2 * 2**20
_BATCH_PAGES = 500
_BODIES_PER_READ = 2000
_LOCK_TIMEOUT_SECONDS = 30
_CONTENT_BYTES = """
    coalesce((SELECT length(CAST(rest || messages AS BLOB)) FROM body WHERE request = value), 0)
    + coalesce((SELECT length(CAST(json AS BLOB)) FROM reply WHERE request = value), 0)
"""
_PIECE_BYTES = "coalesce((SELECT length(CAST(json AS BLOB)) FROM piece WHERE piece.id = value), 0)"


class Deleter:
    def __init__(self, database: Path, stop: threading.Event | None = None) -> None:
        self.database = database
        self.connection = open_for_deleting(database)
        self._stop = stop or threading.Event()
        # While a checkpoint waits for readers it keeps the gateway from writing, so no single wait is long.
        self.connection.execute("PRAGMA busy_timeout = 100")
        self.connection.execute("PRAGMA temp_store = MEMORY")
        self.connection.execute("CREATE TEMP TABLE used (piece INTEGER PRIMARY KEY)")
        if stop:
            self.connection.set_progress_handler(stop.is_set, 200_000)

    def close(self) -> None:
        self.connection.close()

    def value(self, query: str, *values: Any) -> Any:
        return self.connection.execute(query, values).fetchall()[0][0]

    def ids(self, query: str, *values: Any) -> list[int]:
        """The first and only column of a query."""
        found: list[int] = loads(self.value(f"WITH q(id) AS ({query}) SELECT json_group_array(id) FROM q", *values))
        return found

    def pause(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise StoreError("stopped")  # what was committed stands, and the next run does the rest

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """A write transaction, after which the gateway has the database for at least as long."""
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while not self.connection.in_transaction:
            try:
                self.connection.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                self.pause(0.01)
        began = time.monotonic()
        try:
            yield
            self.connection.commit()
        finally:
            self.connection.rollback()
        self.pause(min(0.005 + time.monotonic() - began, 0.5))

    def batches(self, ids: list[int], size_of_value: str = _CONTENT_BYTES) -> Iterator[str]:
        """The ids as values for IN_BATCH, each few enough in rows and in bytes for one short transaction."""
        for start in range(0, len(ids), _BATCH_ROWS):
            some = ids[start : start + _BATCH_ROWS]
            sizes = self.ids(f"SELECT {size_of_value} FROM json_each(?)", dumps(some).decode())
            groups: dict[int, list[int]] = {}
            for id, total in zip(some, accumulate(sizes), strict=True):
                groups.setdefault(total // _BATCH_BYTES, []).append(id)
            yield from (dumps(group).decode() for group in groups.values())

    def delete_content(self, batch: str) -> int:
        """Within a transaction. Returns how many of the requests had any. Their pieces are left to `sweep_pieces`."""
        self.connection.execute(f"DELETE FROM reply WHERE request {IN_BATCH}", (batch,))
        self.connection.execute(f"DELETE FROM error_detail WHERE request {IN_BATCH}", (batch,))
        return self.connection.execute(f"DELETE FROM body WHERE request {IN_BATCH}", (batch,)).rowcount

    def sweep_pieces(self) -> None:
        """Delete the pieces that no body names. The table `used` then lists the rest.

        Counting references would cost every request. Instead, bodies never change and a new one always has a higher
        number, so it is enough to read each once, and to catch up under the lock before anything is deleted.
        """
        self.connection.execute("DELETE FROM used")
        marked = self._mark(0)
        unused = self.ids("SELECT id FROM piece WHERE id NOT IN used ORDER BY id")
        for batch in self.batches(unused, _PIECE_BYTES):
            marked = self._mark(marked)
            with self.transaction():
                marked = self._mark(marked)
                self.connection.execute(f"DELETE FROM piece WHERE id {IN_BATCH} AND id NOT IN used", (batch,))

    def _mark(self, after: int) -> int:
        """Note the pieces of the bodies after this one, up to the newest, whose number is returned."""
        newest = self.value("SELECT coalesce(max(request), 0) FROM body")
        following = "SELECT max(request) FROM (SELECT request FROM body WHERE request > ? ORDER BY request LIMIT ?)"
        while after < newest and (last := self.value(following, after, _BODIES_PER_READ)):
            self.connection.execute(
                "INSERT OR IGNORE INTO used SELECT atom FROM body, json_tree('[' || fields || ',' || messages || ']')"
                " WHERE request > ? AND request <= ? AND type = 'integer'",
                (after, last),
            )
            after = last
        return after

    def release_space(self) -> None:
        free = self.value("PRAGMA freelist_count")
        for done in range(0, free, _BATCH_PAGES):
            with self.transaction():
                # With some versions of SQLite, Python ends this statement after its first page.
                for _ in range(min(_BATCH_PAGES, free - done)):
                    self.connection.execute("PRAGMA incremental_vacuum(1)").fetchall()

    def empty_wal(self, timeout: float) -> bool:
        """Move the write-ahead log into the database and cut it to nothing. False if a reader stayed in the way."""
        deadline = time.monotonic() + timeout
        while True:
            checkpoint(self.database)  # the bulk, which needs no lock
            if not self.value("PRAGMA wal_checkpoint(TRUNCATE)"):
                return True
            if time.monotonic() > deadline:
                return False
            self.pause(0.2)
