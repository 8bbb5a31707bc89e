"""Writes the search index to SQLite, beside a running gateway."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from gateway.audit.record import timestamp
from gateway.audit.search.building import CLAIM_SECONDS, NewSegment
from gateway.audit.sqlite.connection import BlockingConnection
from gateway.audit.sqlite.database import store_errors
from gateway.audit.sqlite.deletion import IN_BATCH, Deleter
from gateway.audit.sqlite.search import SqliteSource
from gateway.core.jsonio import dumps, loads

_REQUESTS = """
    SELECT json_group_array(json_array(seq, iif(outcome = 'running', started_at, NULL)))
    FROM (SELECT * FROM request WHERE seq BETWEEN ? AND ? ORDER BY seq LIMIT ?)
"""
_UNINDEXED_SIZES = """
    SELECT length(CAST(json AS BLOB)) FROM piece
    WHERE id > (SELECT coalesce(max(piece), 0) FROM search_piece) AND id <= ?
"""
_ABANDONED = "SELECT id FROM search_segment WHERE state = 'building' AND claimed_at NOT BETWEEN ? AND ?"
_VOID = "UPDATE search_segment SET state = 'stale' WHERE id = ? AND state = 'building'"
_IS_IN_THE_WAY = """
    SELECT EXISTS (SELECT 1 FROM search_segment WHERE state != 'whole' OR last_request >= ? AND first_request <= ?)
"""
_COMPLETE = "UPDATE search_segment SET state = 'whole', last_request = ? WHERE id = ? AND state = 'building'"
_ADD_SLOTS = """
    INSERT INTO search_slot
    SELECT ?, key, json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]')
    FROM json_each(?)
"""
_ADD_PIECES = """
    INSERT INTO search_piece SELECT piece.value, ?, slot.key FROM json_each(?) AS slot, json_each(slot.value) AS piece
"""
_ADD_USES = "INSERT INTO search_use SELECT CAST(key AS INTEGER), ?, value FROM json_each(?)"
_EXTEND_REACH = f"""
    UPDATE search_slot SET reach = max(reach, ?), reach_back = min(reach_back, ?)
    WHERE (segment, number) IN (SELECT segment, slot FROM search_piece WHERE piece {IN_BATCH})
"""


class SqliteIndex:
    def __init__(self, deleter: Deleter) -> None:
        self._deleter = deleter
        self._connection = deleter.connection
        self.source = SqliteSource(BlockingConnection(deleter.connection))

    def drop_stale(self) -> None:
        now = time.time()
        for id in self._deleter.ids(_ABANDONED, timestamp(now - CLAIM_SECONDS), timestamp(now + CLAIM_SECONDS)):
            with self._deleter.transaction():
                self._connection.execute(_VOID, (id,))
        self._deleter.drop_stale_segments()

    def requests(self, first: int, last: int, limit: int) -> list[tuple[int, str | None]]:
        return sorted((seq, since) for seq, since in loads(self._deleter.value(_REQUESTS, first, last, limit)))

    def unindexed_bytes(self, last_piece: int, enough: int) -> int:
        total = 0
        with closing(self._connection.execute(_UNINDEXED_SIZES, (last_piece,))) as sizes:
            while total < enough and (some := sizes.fetchmany(50)):
                total += sum(size for (size,) in some)
        return total

    def size_of(self, pieces: Sequence[int]) -> int:
        query = f"SELECT total(length(CAST(json AS BLOB))) FROM piece WHERE id {IN_BATCH}"
        return int(self._deleter.value(query, _json(pieces)))

    def indexed(self, pieces: Sequence[int]) -> list[int]:
        return self._deleter.ids(f"SELECT piece FROM search_piece WHERE piece {IN_BATCH} AND segment", _json(pieces))

    def claim(self, first: int, last: int) -> int | None:
        if not self._deleter.has_ample_space:  # what is left is for requests
            return None
        with self._deleter.transaction():
            if self._deleter.value(_IS_IN_THE_WAY, first, last):
                return None
            query = "INSERT INTO search_segment VALUES (NULL, ?, ?, 'building', ?)"
            return self._connection.execute(query, (first, last, timestamp())).lastrowid

    def store(self, segment: NewSegment) -> None:
        id, execute = segment.id, self._connection.execute
        slots = _json([(slot.reach, sorted(slot.requests), slot.reach_back) for slot in segment.slots])
        pieces, holders = _json([sorted(slot.pieces) for slot in segment.slots]), _json(segment.holders)
        # One statement, since between two this thread would wait for the GIL while it holds the write lock.
        add_shelves = f"INSERT INTO search_shelf VALUES {', '.join(['(?, ?, ?)'] * len(segment.shelves))}"
        shelves = [value for number, bits in enumerate(segment.shelves) for value in (id, number, bits)]
        with self._deleter.transaction():
            if not execute(_COMPLETE, (segment.last_request, id)).rowcount:
                return
            execute(add_shelves, shelves)
            execute(_ADD_SLOTS, (id, slots))
            execute(_ADD_PIECES, (id, pieces))
            execute(_ADD_USES, (id, holders))
            execute(_EXTEND_REACH, (segment.last_request, segment.first_request, _json(segment.borrowed)))
            execute(f"DELETE FROM search_piece WHERE segment = 0 AND piece {IN_BATCH}", (_json(segment.rehomed),))
            execute("INSERT OR IGNORE INTO search_unsettled SELECT value FROM json_each(?)", (_json(segment.running),))

    def release(self, segment_id: int) -> None:
        with suppress(sqlite3.Error):
            self._connection.execute(_VOID, (segment_id,))


@contextmanager
def open_index(database: Path, stop: threading.Event | None) -> Iterator[SqliteIndex]:
    with store_errors(), closing(Deleter(database, stop)) as deleter:
        yield SqliteIndex(deleter)


def _json(value: object) -> str:
    return dumps(value).decode()
