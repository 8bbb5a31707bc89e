"""Deleting beside running gateways, for retention and erasure alike.

Every gateway waits while the log's lock is held, so what to delete is found without it, and deleted in short
transactions with pauses.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from gateway.audit.postgres.session import BlockingSession
from gateway.audit.postgres.values import as_timestamp
from gateway.audit.seal import KeyNeeded, Removal
from gateway.audit.search.source import Segment, gaps
from gateway.core.jsonio import Json, dumps

if TYPE_CHECKING:
    from gateway.audit.seal.removals import Notary

_BATCH_ROWS = 500
_BATCH_BYTES = 8 * 2**20
# A gateway waits 3 s for the lock. So neither the wait for it here, nor a process that freezes with it, lasts as long.
_BEGIN = """
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = '2s';
    SET LOCAL idle_in_transaction_session_timeout = '2s';
    SELECT take_log_lock();
    SELECT take_seal_lock()
"""
# Gateways go on writing during this one. Only deleting waits.
_BEGIN_INDEXING = """
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = '10s';
    SET LOCAL idle_in_transaction_session_timeout = '2s';
    SELECT take_index_lock()
"""
_CONTENT_BYTES = """
    coalesce((SELECT pg_column_size(rest) + pg_column_size(pieces) FROM body WHERE request = wanted), 0)
    + coalesce((SELECT pg_column_size(json) FROM reply WHERE request = wanted), 0)
"""
_PIECE_BYTES = "coalesce((SELECT pg_column_size(json) FROM piece WHERE id = wanted), 0)"
_DELETE_CONTENT = """
    WITH changes AS (
        UPDATE attempt SET changes = without_content(changes) WHERE request = ANY ($1) AND strpos(changes, '.') > 0
    ), reasons AS (
        UPDATE request SET content_missing = coalesce(content_missing, $2), last_piece = NULL WHERE seq = ANY ($1)
    ), replies AS (
        DELETE FROM reply WHERE request = ANY ($1)
    ), details AS (
        DELETE FROM error_detail WHERE request = ANY ($1)
    )
    DELETE FROM body WHERE request = ANY ($1)
"""
_DELETE_SALTS = {
    "erased": "UPDATE request_proof SET content_salt = NULL, sender_salt = NULL WHERE request = ANY ($1)",
    "pruned": "UPDATE request_proof SET content_salt = NULL WHERE request = ANY ($1)",
    "deleted": "DELETE FROM request_proof WHERE request = ANY ($1)",
}
_UNUSED = """
    SELECT id FROM piece WHERE NOT EXISTS (SELECT FROM search_use WHERE search_use.piece = id)
    EXCEPT SELECT unnest(pieces) FROM unnest($1::bigint[], $2::bigint[]) AS gap (first, last),
        LATERAL (SELECT pieces FROM body WHERE request BETWEEN gap.first AND gap.last OFFSET 0) AS unindexed
    ORDER BY 1
"""
_USED_AFTER = "SELECT DISTINCT unnest(pieces) FROM body WHERE request > $1"


class Deleter:
    def __init__(self, session: BlockingSession, seal_key: str | None = None) -> None:
        self.session = session
        self._seal_key = seal_key
        self._events: dict[int, tuple[str, str, str]] = {}  # the time, node and kind of those that it has added

    def notary(self) -> "Notary | None":
        """None unless the log is sealed, which can begin at any time. Raises `UserError` without the log's key."""
        if not self.session.rows("SELECT FROM seal"):
            return None
        if self._seal_key is None:
            raise KeyNeeded
        from gateway.audit.postgres.seal import PostgresSealStore
        from gateway.audit.seal.removals import Notary

        return Notary(PostgresSealStore(self.session), self._seal_key)

    def ids(self, query: str, *values: Any) -> list[int]:
        """The first and only column of a query."""
        found: list[int] = self.session.value(f"SELECT ARRAY({query})", *values)
        return found

    def delete(self, query: str, *values: Any) -> int:
        """Returns how many rows went."""
        return int(self.session.execute(query, *values).rpartition(" ")[2])

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """No gateway writes during it, and afterwards they have the log for at least as long."""
        self.session.execute(_BEGIN)
        began = time.monotonic()
        yield
        self.session.execute("COMMIT")
        self.session.pause(min(0.005 + time.monotonic() - began, 0.5))

    @contextmanager
    def index_transaction(self) -> Iterator[None]:
        """Nobody else adds or deletes a segment of the search index during it."""
        self.session.execute(_BEGIN_INDEXING)
        yield
        self.session.execute("COMMIT")

    def batches(self, ids: list[int], size_of_wanted: str = _CONTENT_BYTES) -> Iterator[list[int]]:
        """Each is few enough in rows and in bytes for one short transaction."""
        for start in range(0, len(ids), _BATCH_ROWS):
            some = ids[start : start + _BATCH_ROWS]
            sizes = self.ids(f"SELECT {size_of_wanted} FROM unnest($1::bigint[]) AS wanted", some)
            groups: dict[int, list[int]] = {}
            for id, total in zip(some, accumulate(sizes), strict=True):
                groups.setdefault(total // _BATCH_BYTES, []).append(id)
            yield from groups.values()

    def add_event(self, node: str, kind: str, detail: Json) -> int:
        """Within a transaction, as is `update_event`."""
        query = "INSERT INTO event (at, node, kind, detail) VALUES (now(), $1, $2, $3) RETURNING id, at"
        ((id, at),) = self.session.rows(query, node, kind, dumps(detail).decode())
        self._events[id] = as_timestamp(at), node, kind
        self._seal_event(id, detail)
        return int(id)

    def update_event(self, id: int, detail: Json) -> None:
        self.session.execute("UPDATE event SET detail = $1 WHERE id = $2", dumps(detail).decode(), id)
        self._seal_event(id, detail)

    def _seal_event(self, id: int, detail: Json) -> None:
        if notary := self.notary():
            notary.note_event(id, (*self._events[id], dumps(detail).decode()))

    def delete_content(self, requests: list[int], removal: Removal) -> int:
        """First in its transaction. Returns how many of the requests had any. Pieces are left to `sweep_pieces`."""
        if notary := self.notary():
            notary.note_removal(requests, removal)
        self.session.execute(_DELETE_SALTS[removal], requests)
        return self.delete(_DELETE_CONTENT, requests, "erased" if removal == "erased" else "pruned")

    def drop_stale_segments(self) -> None:
        """Delete the parts of the search index that cover anything that was deleted."""
        for id in self.ids("SELECT id FROM search_segment WHERE state = 'stale' ORDER BY first_request"):
            with self.index_transaction():
                self.delete("DELETE FROM search_segment WHERE id = $1", id)

    def sweep_pieces(self) -> None:
        """Delete the pieces that no body names, after what the index knows of them.

        Counting references would cost every request. Instead, bodies never change, so it is enough to read each once,
        and to catch up under the lock before anything is deleted.
        """
        self.drop_stale_segments()
        marked = self._newest_body()
        unused = self._unused_pieces()
        used_since: set[int] = set()
        for batch in self.batches(unused, _PIECE_BYTES):
            newest = self._newest_body()
            used_since.update(self.ids(_USED_AFTER, marked))
            marked = newest
            with self.transaction():
                used_since.update(self.ids(_USED_AFTER, marked))
                self.delete("DELETE FROM piece WHERE id = ANY ($1)", [id for id in batch if id not in used_since])
                self.session.execute("UPDATE uptime SET piece_generation = DEFAULT")

    def _unused_pieces(self) -> list[int]:
        """As of one moment. The index lists the pieces of the bodies that it covers."""
        self.session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        rows = self.session.rows("SELECT id, first_request, last_request, state FROM search_segment ORDER BY 2")
        unused = self.ids(_UNUSED, *zip(*gaps([Segment(*row) for row in rows]), strict=True))
        self.session.execute("COMMIT")
        return unused

    def _newest_body(self) -> int:
        """Under the lock no write is under way, so every body that commits later has a higher number."""
        with self.transaction():
            return int(self.session.value("SELECT coalesce(max(request), 0) FROM body"))
