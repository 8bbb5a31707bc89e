"""Stores a heavy body's pieces ahead of its row, in transactions between which other requests can commit.

No body names them yet, so an erasure may sweep them away. The row's commit writes whatever it finds missing.
"""

import sqlite3
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from gateway.audit.body import BYTES_PER_PIECE, HEAVY_BYTES, Digest
from gateway.core.jsonio import dumps, loads
from gateway.core.malloc import release_free_memory

Step = Callable[[sqlite3.Cursor], int]  # the work of one transaction, which returns how many bytes it has stored

INSERT_PIECE = "INSERT OR IGNORE INTO piece (sha256, json) VALUES (?, CAST(? AS TEXT))"
_IDS = """
    SELECT json_group_array((SELECT id FROM piece WHERE sha256 = substr(?1, 32 * key + 1, 32))) FROM json_each(?2)
"""


def ids_stored_ahead(cursor: sqlite3.Cursor, pieces: Mapping[Digest, bytes]) -> dict[Digest, int]:
    """For the row's commit. It completes a long piece whose second step has not been taken."""
    for digest, piece in pieces.items():
        if len(piece) > HEAVY_BYTES:
            _turn_into_text(digest, piece, cursor)
    return _stored_ids(cursor, list(pieces))


def steps_to_store(pieces: Mapping[Digest, bytes]) -> Iterator[Step]:
    """They leave out a last portion that is light enough for the row's commit."""
    portion: list[tuple[Digest, bytes]] = []
    weight = 0
    for digest, piece in pieces.items():
        if len(piece) > HEAVY_BYTES:
            yield partial(_insert_as_bytes, digest, piece)
            yield partial(_turn_into_text, digest, piece)
            continue
        portion.append((digest, piece))
        weight += len(piece) + BYTES_PER_PIECE
        if weight > HEAVY_BYTES:
            yield partial(_insert, portion)
            portion, weight = [], 0


def _insert(pieces: list[tuple[Digest, bytes]], cursor: sqlite3.Cursor) -> int:
    is_any_new = cursor.executemany(INSERT_PIECE, pieces).rowcount > 0
    return sum(len(piece) for _, piece in pieces) if is_any_new else 0


def _insert_as_bytes(digest: Digest, piece: bytes, cursor: sqlite3.Cursor) -> int:
    """A text would be copied twice on its way in, which doubles the time."""
    if not _stored_ids(cursor, [digest]):
        cursor.execute("INSERT INTO piece (sha256, json) VALUES (?, zeroblob(?))", (digest, len(piece)))
        assert cursor.lastrowid
        with cursor.connection.blobopen("piece", "json", cursor.lastrowid) as blob:
            blob.write(piece)
    return 0  # a checkpoint can wait until the next step is over


def _turn_into_text(digest: Digest, piece: bytes, cursor: sqlite3.Cursor) -> int:
    """SQLite sees that only the row's header changes, and writes no other page of it again."""
    if not cursor.execute("SELECT 1 FROM piece WHERE sha256 = ? AND typeof(json) = 'blob'", (digest,)).fetchall():
        return 0
    query = "UPDATE piece SET json = CAST(? AS TEXT) WHERE sha256 = ?"
    cursor.execute("PRAGMA shrink_memory")
    release_free_memory()  # the first step's pages, since two copies of the piece are about to be made
    cursor.execute(query, (piece, digest))
    cursor.execute(query, (None, None))  # or the statement would keep its copy of the piece
    return len(piece)


def _stored_ids(cursor: sqlite3.Cursor, digests: list[Digest]) -> dict[Digest, int]:
    (ids,) = cursor.execute(_IDS, (b"".join(digests), dumps([0] * len(digests)).decode())).fetchone()
    return {digest: id for digest, id in zip(digests, loads(ids), strict=True) if id}
