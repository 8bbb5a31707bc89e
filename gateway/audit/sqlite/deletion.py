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
from typing import TYPE_CHECKING, Any

from gateway.audit.record import timestamp, without_content
from gateway.audit.seal import KeyNeeded, Removal
from gateway.audit.search.source import LAST_SEQ, Segment, gaps
from gateway.audit.sqlite.database import add_event, checkpoint, is_migrated, open_for_deleting
from gateway.audit.sqlite.reserve import Reserve
from gateway.audit.sqlite.tags import is_sealed
from gateway.audit.store import StoreError
from gateway.core.jsonio import Json, dumps, loads

if TYPE_CHECKING:
    from gateway.audit.seal.removals import Notary

IN_BATCH = "IN (SELECT value FROM json_each(?))"

_BATCH_ROWS = 500
_BATCH_BYTES = 2 * 2**20
_BYTES_PER_ROW = 8 * 4096  # at worst: a page of each table and index
_CHECKPOINT_SECONDS = 0.2
_AMPLE_BYTES = 256 * 2**20
_BODIES_PER_READ = 2000
_LOCK_TIMEOUT_SECONDS = 30
_CONTENT_BYTES = """
    coalesce((SELECT length(CAST(rest || messages AS BLOB)) FROM body WHERE request = value), 0)
    + coalesce((SELECT length(CAST(json AS BLOB)) FROM reply WHERE request = value), 0)
"""
_FOLLOWING = """
    SELECT max(request) FROM (SELECT request FROM body WHERE request > ? AND request <= ? ORDER BY request LIMIT ?)
"""
_DELETE_SALTS = {
    "erased": f"UPDATE request_proof SET content_salt = NULL, sender_salt = NULL WHERE request {IN_BATCH}",
    "pruned": f"UPDATE request_proof SET content_salt = NULL WHERE request {IN_BATCH}",
    "deleted": f"DELETE FROM request_proof WHERE request {IN_BATCH}",
}
_PIECE_BYTES = "coalesce((SELECT length(CAST(json AS BLOB)) FROM piece WHERE piece.id = value), 0)"


class Deleter:
    def __init__(self, database: Path, stop: threading.Event | None = None, seal_key: str | None = None) -> None:
        self.database = database
        self.connection = open_for_deleting(database)
        self._seal_key = seal_key
        self._events: dict[int, tuple[str, str, str]] = {}  # the time, node and kind of those that it has added
        self._stop = stop or threading.Event()
        self._reserve = Reserve(database)
        self._checkpointed_at = 0.0
        self.connection.execute("PRAGMA busy_timeout = 100")  # short, so that `stop` is noticed
        self.connection.execute("PRAGMA temp_store = MEMORY")
        self.connection.execute("CREATE TEMP TABLE used (piece INTEGER PRIMARY KEY)")
        self.connection.create_function("without_content", 1, without_content)
        if stop:
            self.connection.set_progress_handler(stop.is_set, 200_000)

    @property
    def has_ample_space(self) -> bool:
        return self._reserve.free_bytes >= _AMPLE_BYTES

    def close(self) -> None:
        self.connection.close()

    def notary(self) -> "Notary | None":
        """None unless the log is sealed, which can begin at any time. Raises `UserError` without the log's key."""
        if not is_sealed(self.connection):
            return None
        if self._seal_key is None:
            raise KeyNeeded
        from gateway.audit.seal.removals import Notary
        from gateway.audit.sqlite.seal import SqliteSealStore

        return Notary(SqliteSealStore.of(self), self._seal_key)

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
        # After a checkpoint, the write-ahead log uses its space again instead of growing.
        if not self.has_ample_space or time.monotonic() > self._checkpointed_at + _CHECKPOINT_SECONDS:
            checkpoint(self.database)
            self._checkpointed_at = time.monotonic()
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
        most_bytes = self._batch_bytes()
        most_rows = _BATCH_ROWS if most_bytes == _BATCH_BYTES else most_bytes // _BYTES_PER_ROW
        for start in range(0, len(ids), most_rows):
            some = ids[start : start + most_rows]
            sizes = self.ids(f"SELECT {size_of_value} FROM json_each(?)", dumps(some).decode())
            groups: dict[int, list[int]] = {}
            for id, total in zip(some, accumulate(sizes), strict=True):
                groups.setdefault(total // most_bytes, []).append(id)
            yield from (dumps(group).decode() for group in groups.values())

    def _batch_bytes(self) -> int:
        """What a transaction deletes is first written to the write-ahead log as zeroes, so it must fit on the disk."""
        return max(_BYTES_PER_ROW, min(_BATCH_BYTES, self._reserve.free_bytes // 8))

    def add_event(self, node: str, kind: str, detail: Json) -> int:
        """Within a transaction, as is `update_event`."""
        at = timestamp()
        add_event(self.connection, node, kind, detail, at)
        id: int = self.value("SELECT last_insert_rowid()")
        self._events[id] = at, node, kind
        self._seal_event(id, detail)
        return id

    def update_event(self, id: int, detail: Json) -> None:
        self.connection.execute("UPDATE event SET detail = ? WHERE rowid = ?", (dumps(detail).decode(), id))
        self._seal_event(id, detail)

    def _seal_event(self, id: int, detail: Json) -> None:
        if notary := self.notary():
            notary.note_event(id, (*self._events[id], dumps(detail).decode()))

    def delete_content(self, batch: str, removal: Removal) -> int:
        """First in its transaction. Returns how many of the requests had any. Pieces are left to `sweep_pieces`."""
        if notary := self.notary():
            notary.note_removal(loads(batch), removal)
        if is_migrated(self.connection):
            self.connection.execute(_DELETE_SALTS[removal], (batch,))
            self.connection.execute(
                "UPDATE attempt SET changes = without_content(changes)"
                f" WHERE request {IN_BATCH} AND instr(changes, '.')",
                (batch,),
            )
            self.connection.execute(
                "UPDATE request SET content_missing = coalesce(content_missing, ?), last_piece = NULL"
                f" WHERE seq {IN_BATCH}",
                ("erased" if removal == "erased" else "pruned", batch),
            )
        self.connection.execute(f"DELETE FROM reply WHERE request {IN_BATCH}", (batch,))
        self.connection.execute(f"DELETE FROM error_detail WHERE request {IN_BATCH}", (batch,))
        return self.connection.execute(f"DELETE FROM body WHERE request {IN_BATCH}", (batch,)).rowcount

    def drop_stale_segments(self) -> None:
        """Delete the parts of the search index that cover anything that was deleted."""
        for segment in self._segments():
            if segment.state == "stale":
                with self.transaction():
                    self.connection.execute("DELETE FROM search_segment WHERE id = ?", (segment.id,))

    def sweep_pieces(self) -> set[int]:
        """Delete the pieces that no body names, after what the index knows of them. Returns their ids.

        Counting references would cost every request. Instead, bodies never change and a new one always has a higher
        number, so it is enough to read each once, and to catch up under the lock before anything is deleted.
        """
        self.drop_stale_segments()
        self.connection.execute("DELETE FROM used")
        unused, marked = self._unused_pieces()
        deleted: set[int] = set()
        for batch in self.batches(unused, _PIECE_BYTES):
            marked = self._mark(marked)
            with self.transaction():
                marked = self._mark(marked)
                deleted.update(self.ids("SELECT value FROM json_each(?) WHERE value NOT IN used", batch))
                self.connection.execute(f"DELETE FROM piece WHERE id {IN_BATCH} AND id NOT IN used", (batch,))
        return deleted

    def _segments(self) -> list[Segment]:
        query = "SELECT id, first_request, last_request, state FROM search_segment ORDER BY first_request"
        return [Segment(*row) for row in self.connection.execute(query)] if is_migrated(self.connection) else []

    def _unused_pieces(self) -> tuple[list[int], int]:
        """As of one moment, with the newest body then. The index lists the pieces of the bodies that it covers."""
        self.connection.execute("BEGIN")
        try:
            segments = self._segments()
            marked = max(self._mark(first - 1, last) for first, last in gaps(segments))
            is_unlisted = "NOT EXISTS (SELECT 1 FROM search_use WHERE piece = id)" if segments else "1"
            unused = self.ids(f"SELECT id FROM piece WHERE {is_unlisted} AND id NOT IN used ORDER BY id")
            self.connection.commit()
        finally:
            self.connection.rollback()
        return unused, marked

    def _mark(self, after: int, up_to: int = LAST_SEQ) -> int:
        """Note the pieces of the bodies after this one. Returns the number of the last."""
        newest = min(up_to, self.value("SELECT coalesce(max(request), 0) FROM body"))
        while after < newest and (last := self.value(_FOLLOWING, after, up_to, _BODIES_PER_READ)):
            self.connection.execute(
                "INSERT OR IGNORE INTO used SELECT atom FROM body, json_tree('[' || fields || ',' || messages || ']')"
                " WHERE request > ? AND request <= ? AND type = 'integer'",
                (after, last),
            )
            after = last
        return after

    def release_space(self) -> None:
        free = self.value("PRAGMA freelist_count")
        pages = self._batch_bytes() // self.value("PRAGMA page_size")
        for done in range(0, free, pages):
            with self.transaction():
                # With some versions of SQLite, Python ends this statement after its first page.
                for _ in range(min(pages, free - done)):
                    self.connection.execute("PRAGMA incremental_vacuum(1)").fetchall()
