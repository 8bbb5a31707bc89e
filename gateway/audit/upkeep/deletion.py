"""Deleting beside running gateways, for retention and erasure alike.

A gateway waits only seconds for the log's lock, so what to delete is found without it, and deleted in short
transactions with pauses.
"""

import math
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from gateway.audit.events import EVENT_ID, Event, add_event
from gateway.audit.layout import EACH_PIECE
from gateway.audit.record import timestamp, without_content
from gateway.audit.seal import Removal
from gateway.audit.seal.chain import Chain, chain_if_sealed
from gateway.audit.seal.format import EventRow
from gateway.audit.seal.removals import seal_removal
from gateway.audit.search.tables import drop_stale_segments, gaps, segments
from gateway.core.jsonio import Json, dumps
from gateway.db.connection import ByEngine, Connection, batches
from gateway.db.sqlite.connection import SqliteConnection
from gateway.db.sqlite.copies import copies_from_upgrades
from gateway.db.sqlite.scrub import scrub
from gateway.db.sqlite.wal import Patience, empty_wal, release_free_pages

_BATCH_ROWS = 500
_BATCH_BYTES = 2 * 2**20
_BYTES_PER_ROW = 8 * 4096  # at worst: a page of each table and index
_LAYOUT_BYTES = ByEngine(sqlite="octet_length(messages)", postgres="pg_column_size(pieces)")
_CONTENT_BYTES = """
    SELECT seq, coalesce((SELECT octet_length(rest) + {} FROM body WHERE request = seq), 0)
        + coalesce((SELECT octet_length(json) FROM reply WHERE request = seq), 0)
    FROM request WHERE seq IN :ids
"""
_PIECE_BYTES = "SELECT id, octet_length(json) FROM piece WHERE id IN :ids"
_DELETE_SALTS = {
    "erased": "UPDATE request_proof SET content_salt = NULL, sender_salt = NULL WHERE request IN :seqs",
    "pruned": "UPDATE request_proof SET content_salt = NULL WHERE request IN :seqs",
    "deleted": "DELETE FROM request_proof WHERE request IN :seqs",
}
_UNMARK_RUNNING = "UPDATE request SET content_missing = NULL WHERE seq IN :seqs AND outcome = 'running'"
_NOTE_MISSING = """
    UPDATE request SET content_missing = coalesce(content_missing, :why), last_piece = NULL WHERE seq IN :seqs
"""
# The index lists the pieces of the bodies that it covers, so only the gaps between its segments are read.
# SQLite would rather take the ids from the digests' index, and so look each up in a random place.
_UNUSED = """
    SELECT id FROM piece NOT INDEXED WHERE NOT EXISTS (SELECT 1 FROM search_use WHERE search_use.piece = id)
    EXCEPT SELECT item.atom FROM each(:gaps, first, last) AS gap CROSS JOIN body CROSS JOIN {}
    WHERE request BETWEEN gap.first AND gap.last
"""
_USED_AFTER = "SELECT DISTINCT item.atom FROM body CROSS JOIN {} WHERE request > :after AND item.atom IS NOT NULL"


def upgrade_copies(db: Connection, made_before: float = math.inf) -> list[Path]:
    return copies_from_upgrades(db.path, made_before) if isinstance(db, SqliteConnection) else []


def unused_pieces(db: Connection) -> list[int]:
    with db.snapshot():
        return db.numbers(_UNUSED.format(db.spell(EACH_PIECE)), gaps=gaps(segments(db)))


def delete_upgrade_copies(db: Connection, made_before: float = math.inf) -> list[Path]:
    copies = upgrade_copies(db, made_before)
    for copy in copies:
        copy.unlink(missing_ok=True)
    return copies


def free_space(db: Connection, patience: Patience) -> bool:
    """Get what was deleted off the disk, where that is this machine's. False if a reader stayed in the way."""
    if not isinstance(db, SqliteConnection):
        return True
    release_free_pages(db, _batch_bytes(db))
    return scrub(db, patience) and empty_wal(db, patience)


class Deleter:
    def __init__(self, db: Connection, node: str, seal_key: str | None = None) -> None:
        """Raises `UserError` where the log is sealed, and this is not its key."""
        self.db = db
        self._node = node
        self._seal_key = seal_key
        self._event: tuple[int, Event] | None = None
        self.chain()

    def chain(self) -> Chain | None:
        """None unless the log is sealed, which can begin at any time."""
        return chain_if_sealed(self.db, self._seal_key)

    def note_event(self, kind: str, detail: Json) -> None:
        """Within a transaction. A deleter has one event, which each call rewrites."""
        if self._event is None:
            event = Event(timestamp(), kind, detail)
            self._event = add_event(self.db, self._node, event), event
        else:
            query = f"UPDATE event SET detail = :detail WHERE {self.db.spell(EVENT_ID)} = :id"
            self.db.execute(query, detail=dumps(detail).decode(), id=self._event[0])
        if chain := self.chain():
            chain.append_event(self._event[0], EventRow.of(self._node, self._event[1]._replace(detail=detail)))

    def batches_of_requests(self, seqs: list[int]) -> Iterator[list[int]]:
        return self._batches(seqs, _CONTENT_BYTES.format(self.db.spell(_LAYOUT_BYTES)))

    def delete_content(self, seqs: list[int], removal: Removal) -> int:
        """First in its transaction. Returns how many of the requests had any. Pieces are left to `sweep_pieces`."""
        db = self.db
        if removal == "erased":  # even without content, a running request gets that mark, for its writer to see
            db.execute(_UNMARK_RUNNING, seqs=seqs)
        if chain := self.chain():
            seal_removal(chain, seqs, removal)
        db.execute(_DELETE_SALTS[removal], seqs=seqs)
        named = "SELECT DISTINCT changes FROM attempt WHERE request IN :seqs AND strpos(changes, '.') > 0"
        for (changes,) in db.rows(named, seqs=seqs):
            query = "UPDATE attempt SET changes = :unnamed WHERE request IN :seqs AND changes = :changes"
            db.execute(query, seqs=seqs, changes=changes, unnamed=without_content(changes))
        db.execute(_NOTE_MISSING, seqs=seqs, why="erased" if removal == "erased" else "pruned")
        if removal != "pruned":
            db.execute("DELETE FROM provider_id WHERE request IN :seqs", seqs=seqs)
        db.execute("DELETE FROM reply WHERE request IN :seqs", seqs=seqs)
        db.execute("DELETE FROM error_detail WHERE request IN :seqs", seqs=seqs)
        return db.execute("DELETE FROM body WHERE request IN :seqs", seqs=seqs)

    def sweep_pieces(self) -> set[int]:
        """Delete the pieces that no body names, after what the index knows of them. Returns their ids.

        Counting references would cost every request. Instead, bodies never change, so it is enough to read each once,
        and to catch up under the lock before anything is deleted.
        """
        db, each_piece = self.db, self.db.spell(EACH_PIECE)
        drop_stale_segments(db)
        with db.transaction():
            read_up_to = self._newest_body()
        unused = unused_pieces(db)
        doomed = set(unused)
        deleted: set[int] = set()
        for batch in self._batches(unused, _PIECE_BYTES):
            with db.transaction():
                newest = self._newest_body()
            doomed.difference_update(db.numbers(_USED_AFTER.format(each_piece), after=read_up_to))
            with db.transaction():
                doomed.difference_update(db.numbers(_USED_AFTER.format(each_piece), after=newest))
                db.execute("DELETE FROM piece WHERE id IN :ids", ids=[id for id in batch if id in doomed])
                if db.engine == "postgres":  # SQLite tells a gateway by itself that its remembered ids may be wrong
                    db.execute("UPDATE uptime SET piece_generation = DEFAULT")
                read_up_to = self._newest_body()
            deleted.update(doomed.intersection(batch))
        return deleted

    def _newest_body(self) -> int:
        """Under the lock no write is under way, so every body that commits later has a higher number."""
        return int(self.db.value("SELECT coalesce(max(request), 0) FROM body"))

    def _batches(self, ids: list[int], sizes_query: str) -> Iterator[list[int]]:
        """Each is few enough in rows and in bytes for one short transaction."""
        most_bytes = _batch_bytes(self.db)
        for some in batches(ids, _BATCH_ROWS if most_bytes == _BATCH_BYTES else most_bytes // _BYTES_PER_ROW):
            sizes = sorted(map(tuple, self.db.many_rows(2, sizes_query, ids=some)))
            groups: dict[int, list[int]] = {}
            for (id, _), total in zip(sizes, accumulate(size for _, size in sizes), strict=True):
                groups.setdefault(total // most_bytes, []).append(id)
            yield from groups.values()


def _batch_bytes(db: Connection) -> int:
    """What SQLite deletes is first written to the write-ahead log as zeroes, so it must fit on the disk."""
    return max(_BYTES_PER_ROW, min(_BATCH_BYTES, db.free_bytes // 8))
