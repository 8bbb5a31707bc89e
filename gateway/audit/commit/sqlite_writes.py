"""Writes batches of records to SQLite."""

import fcntl
import logging
import os
import shutil
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import filterfalse
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gateway.audit.body import HEAVY_BYTES, Body, Digest
from gateway.audit.commit import FileStatus
from gateway.audit.commit.sqlite_conversations import Conversations
from gateway.audit.commit.sqlite_pieces import INSERT_PIECE, Step, ids_stored_ahead, steps_to_store
from gateway.audit.events import Event, add_event
from gateway.audit.record import ATTEMPT_COLUMNS, END_COLUMNS, START_COLUMNS, Record, timestamp, without_content
from gateway.audit.runs import close_dead_runs
from gateway.audit.seal import prover_at_start
from gateway.audit.spend import ADD_KEY_SPEND, ADD_TEAM_SPEND, ADD_USER_SPEND, FORGET_USER_BUDGETS
from gateway.core.jsonio import Json, dumps
from gateway.db.connection import AMPLE_BYTES, StoreUnavailable
from gateway.db.sqlite.connection import LOCK_WAIT_SECONDS, SqliteConnection, as_store_error
from gateway.db.sqlite.copies import COPY_NOTICE
from gateway.db.sqlite.files import (
    OpenFiles,
    advance_change_counter,
    checkpoint,
    refuse_foreign_wal,
    run_lock_path,
    stamp,
)
from gateway.db.sqlite.reserve import Reserve

if TYPE_CHECKING:
    from gateway.audit.seal.proving import Proven

_at_start, _at_end, _of_attempt = (attrgetter(*names) for names in (START_COLUMNS, END_COLUMNS, ATTEMPT_COLUMNS))


def _names_and_marks(columns: Sequence[str]) -> tuple[str, str]:
    return ", ".join(columns), ", ".join("?" * len(columns))


log = logging.getLogger(__name__)

_INSERT_REQUEST = "INSERT INTO request (outcome, {}) VALUES ('running', {})".format(
    *_names_and_marks(("seq", "run", "node", "conversation_id", "last_piece", "user_budgets", *START_COLUMNS))
)
_CONVERSATION_ID = 3  # its place among those values
_SET_CONTENT_MISSING = "UPDATE request SET content_missing = ? WHERE seq = ?"
_INSERT_FINDING = "INSERT INTO finding VALUES (?, ?, ?, ?, ?, ?)"
_INSERT_TOOL_CALL = "INSERT OR IGNORE INTO tool_call VALUES (?, ?, ?, ?, ?, ?, ?)"
_INSERT_PROVIDER_ID = """
    INSERT OR IGNORE INTO provider_id SELECT seq, ?, ? FROM request WHERE seq = ? AND content_missing IS NOT 'erased'
"""
_FINISH_REQUEST = "UPDATE request SET ({}) = ({}) WHERE seq = ?".format(*_names_and_marks(END_COLUMNS))
_PUT_ATTEMPT = "INSERT OR REPLACE INTO attempt ({}) VALUES ({})".format(
    *_names_and_marks(("request", "number", *ATTEMPT_COLUMNS))
)
# The salts are written once, so that an erasure's deletion of them holds.
_PUT_PROOF = """
    INSERT INTO request_proof VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (request) DO UPDATE SET
        sender = excluded.sender, content = excluded.content, version = excluded.version, tag = excluded.tag
"""
_INSERT_BODY = "INSERT INTO body VALUES (?, CAST(? AS TEXT), CAST(? AS TEXT), CAST(? AS TEXT))"
_INSERT_REPLY = "INSERT INTO reply SELECT request, CAST(? AS TEXT), ? FROM body WHERE request = ?"
_PUT_DETAIL = "INSERT OR IGNORE INTO error_detail SELECT request, ?, ? FROM body WHERE request = ?"
_LAST_SEQ = "SELECT max(coalesce((SELECT max(seq) FROM request), 0), (SELECT seq FROM pruned))"
# In the order in which they run.
_STATEMENTS = (
    _INSERT_REQUEST, _SET_CONTENT_MISSING, _INSERT_BODY, _INSERT_FINDING, _PUT_ATTEMPT,
    _FINISH_REQUEST, _INSERT_REPLY, _PUT_DETAIL, ADD_KEY_SPEND, ADD_TEAM_SPEND, ADD_USER_SPEND, FORGET_USER_BUDGETS,
    _INSERT_PROVIDER_ID, _INSERT_TOOL_CALL, _PUT_PROOF,
)  # fmt: skip
_place_of = {statement: place for place, statement in enumerate(_STATEMENTS)}.__getitem__
_seq_of = attrgetter("seq")

_MAX_KNOWN_PIECES = 20_000
_CHECKPOINT_BYTES = 32 * 2**20
_WAL_LIMIT_BYTES = 64 * 2**20
# That a commit keeps in memory. Once a page that it has spilled changes, SQLite reads and checksums them all again.
_UNSPILLED_PAGES = 10_000
_SHRINK_SECONDS = 2  # between tries to shrink a WAL that a reader made grow
# What a commit adds to the WAL, roughly: the last page of each table and index that it touches.
_BYTES_PER_START = 8 * 4096
_BYTES_PER_END = 4 * 4096
_BYTES_PER_RECORD = 3072

# For these types sqlite3 would look for an adapter in three places, and that is most of the cost of binding a row.
sqlite3.register_adapter(type(None), {None: None}.__getitem__)  # unlike a lambda, it runs no Python
sqlite3.register_adapter(bool, int)
sqlite3.register_adapter(bytes, bytes)


class SqliteWrites:
    """One gateway's hold on the file. Its methods block, and take one caller at a time, from any thread."""

    def __init__(self, database: Path, sync: str, node: str, seal_key: str | None = None) -> None:
        self._node = node
        self._database = database
        self._reserve = Reserve(database)
        self._reserve.release_if_needed()
        refuse_foreign_wal(database)
        self._db = db = SqliteConnection(database, "create")
        try:
            if copy := db.migrate().copy:
                log.info("Migrated %s. %s", database, COPY_NOTICE.format(copy))
            self._prover = prover_at_start(db, seal_key, node)
            db.execute(f"PRAGMA synchronous = {sync}")
            db.execute(f"PRAGMA journal_size_limit = {_WAL_LIMIT_BYTES}")
            db.execute(f"PRAGMA cache_spill = {_UNSPILLED_PAGES}")
            with db.write_lock():
                self.run = db.value("INSERT INTO run (started_at) VALUES (:now) RETURNING id", now=timestamp())
                self._run_lock = os.open(run_lock_path(database, self.run), os.O_RDWR | os.O_CREAT, 0o600)
                fcntl.flock(self._run_lock, fcntl.LOCK_EX)
                if db.living_runs() == [self.run]:
                    stamp(db.driver)
                cookie = db.value("PRAGMA schema_version")
            self.interrupted_at_start = close_dead_runs(db).requests
        except BaseException:
            db.close()
            raise
        self._cursor = db.driver.cursor()
        self._proven: list[Proven] = []  # in the transaction under way
        self._files = OpenFiles(database, cookie)
        self._inspecting = threading.Lock()
        self._status = FileStatus()
        self._has_let_go = False
        self._data_version = self._last_seq = 0
        self._lock_timeout = -1.0
        self._piece_ids: dict[Digest, int] = {}
        self._bytes_since_checkpoint = 0
        self._checkpointed_at = 0.0
        self._has_reserve = False
        self.inspect()

    @property
    def is_checkpoint_due(self) -> bool:
        """Sooner on a disk that is filling up, since a checkpoint can need as much space again."""
        if not self._checkpointed_at:
            return True  # until the file has its stamp, another log could be copied onto it unnoticed
        status = self._status
        if status.wal_bytes > _WAL_LIMIT_BYTES and time.monotonic() > self._checkpointed_at + _SHRINK_SECONDS:
            return True
        return self._bytes_since_checkpoint > min(_CHECKPOINT_BYTES, status.free_bytes // 4)

    def inspect(self) -> FileStatus:
        """Look at what a successful commit does not show. Call it several times a second; it may run beside `write`."""
        with self._inspecting:
            try:
                if displacement := self._files.displacement():
                    self._status = self._status._replace(displacement=displacement)
                else:
                    self._has_reserve = self._reserve.fill()
                    disk = shutil.disk_usage(self._database)
                    is_full = self._reserve.is_at_stake()
                    self._status = FileStatus(None, is_full, disk.free, disk.total, self._files.wal_bytes)
            except OSError:
                pass  # the next look finds out whether the folder has gone, and a commit whether the disk has
            return self._status

    def write(self, records: Sequence[Record], events: Sequence[Event], lock_timeout: float) -> None:
        """Commit all or nothing, waiting up to `lock_timeout` seconds for another writer."""
        self._require_writable()
        cursor = self._cursor
        if lock_timeout != self._lock_timeout:
            cursor.execute(f"PRAGMA busy_timeout = {int(lock_timeout * 1000)}")
            self._lock_timeout = lock_timeout
        rows: dict[str, list[Any]] = defaultdict(list)
        has_new_rows = None in map(_seq_of, records)
        self._bytes_since_checkpoint += _BYTES_PER_START if has_new_rows else _BYTES_PER_END
        try:
            cursor.execute("BEGIN IMMEDIATE")
            if has_new_rows:
                self._notice_other_writers()
            conversations = Conversations(cursor)
            collect = self._collect_with_proof if self._prover else self._collect
            written = [(record, *collect(record, rows, conversations)) for record in records]
            for statement in sorted(rows, key=_place_of):
                cursor.executemany(statement, rows[statement])
            for event in events:
                add_event(self._db, self._node, event, self._prover.tag_event(event) if self._prover else None)
            cursor.execute("COMMIT")
        except BaseException as error:
            self._piece_ids.clear()  # some were rolled back
            self._proven.clear()
            if self._db.driver.in_transaction:
                self._db.execute("ROLLBACK")
            if isinstance(error, sqlite3.Error):
                raise as_store_error(error) from error
            raise
        for record, seq, is_settled in written:
            record.seq, record.is_settled, record.body = seq, is_settled, None
        while self._proven:
            self._proven.pop().note_committed()

    def steps_ahead_of(self, body: Body) -> Iterator[Step]:
        """It may run beside `write`."""
        if self._status.free_bytes > AMPLE_BYTES:  # what is left is for requests that get their row
            yield from steps_to_store(self._unknown_pieces(body))

    def write_ahead(self, step: Step, lock_timeout: float) -> None:
        self._require_writable()
        self._lock_timeout = -1.0  # `write_lock` sets its own
        with self._db.write_lock(lock_timeout):
            self._bytes_since_checkpoint += step(self._cursor)

    def checkpoint(self) -> None:
        """Copy the WAL into the file. It may run beside `write`."""
        is_large, self._bytes_since_checkpoint = self._bytes_since_checkpoint > _CHECKPOINT_BYTES, 0
        self._checkpointed_at = time.monotonic()
        if self.inspect().displacement:
            return
        with suppress(sqlite3.Error):  # whether a failure here matters, the next commit tells
            if is_large:
                advance_change_counter(self._database)
        with suppress(sqlite3.Error):
            checkpoint(self._database)
        self.inspect()

    def close(self, is_complete: bool) -> None:
        try:
            if self.inspect().displacement:
                self._let_go()  # even a second time, since a chore's commit may have been under way the first
            elif is_complete:
                self._cursor.execute("DELETE FROM run WHERE id = ?", (self.run,))
        except sqlite3.OperationalError:
            pass  # the next start finds the run dead, and deletes it
        finally:
            self._cursor.close()  # its last statement would keep the file open, and the WAL from being merged
            self._db.close()
            self._files.close()
            run_lock_path(self._database, self.run).unlink(missing_ok=True)
            os.close(self._run_lock)

    def _require_writable(self) -> None:
        # Without the reserve, a few commits could take the space that it has just given up.
        status = self._status if self._has_reserve else self.inspect()
        if status.displacement:
            if not self._has_let_go:
                self._let_go()
            raise StoreUnavailable(f"{status.displacement}. Restart the gateway once the right file is in place")
        if status.is_full:
            raise StoreUnavailable("database or disk is full")

    def _let_go(self) -> None:
        """Leave the log's path clean for another file, and a file that was moved away complete."""
        self._has_let_go = True
        with suppress(OSError):
            self._files.remove_wal()
        if not self._files.is_overwritten:
            # No other connection can reach this WAL by its name now, so this checkpoint needs no guard.
            with suppress(sqlite3.Error):
                self._cursor.execute(f"PRAGMA busy_timeout = {LOCK_WAIT_SECONDS * 1000}")
                self._cursor.execute("PRAGMA wal_checkpoint(FULL)").fetchall()

    def _notice_other_writers(self) -> None:
        """Another gateway may have added rows, and `erase` or `prune` may have deleted pieces."""
        (version,) = self._cursor.execute("PRAGMA data_version").fetchone()
        if version != self._data_version:
            (last,) = self._cursor.execute(_LAST_SEQ).fetchone()
            self._data_version, self._last_seq = version, max(last, self._last_seq)
            self._piece_ids.clear()
        elif len(self._piece_ids) > _MAX_KNOWN_PIECES:
            self._piece_ids.clear()

    def _collect(self, record: Record, rows: dict[str, list[Any]], conversations: Conversations) -> tuple[int, bool]:
        # Read first: a record that ends while a thread is in here is saved again, and must not count as settled.
        has_ended = record.outcome != "running"
        seq = record.seq
        self._bytes_since_checkpoint += _BYTES_PER_RECORD + len(record.reply_json or b"")
        if seq is None:
            seq = self._last_seq = self._last_seq + 1
            self._collect_start(record, seq, rows, conversations)
        for number, attempt in enumerate(record.attempts, 1):
            if "." in attempt.changes and record.seq is not None and not self._has_body(seq):
                attempt.changes = without_content(attempt.changes)  # erased while it ran
            rows[_PUT_ATTEMPT].append((seq, number, *_of_attempt(attempt)))
            if attempt.error_detail and record.keeps_content:
                rows[_PUT_DETAIL].append((number, attempt.error_detail, seq))
        if record.tool_calls:
            rows[_INSERT_TOOL_CALL] += [(seq, number, *call) for number, call in enumerate(record.tool_calls, 1)]
        if has_ended:
            rows[_FINISH_REQUEST].append((*_at_end(record), seq))
            if record.error_detail and record.keeps_content:
                rows[_PUT_DETAIL].append((0, record.error_detail, seq))
        # An end is written again if the client fails to take the last bytes. These must not be.
        if has_ended and not record.is_settled:
            if record.reply_json and record.keeps_content:
                rows[_INSERT_REPLY].append((record.reply_json, record.cache_digest, seq))
            for digest, upstream in record.provider_ids:
                rows[_INSERT_PROVIDER_ID].append((digest, upstream, seq))
            if record.cost and record.key_name:
                rows[ADD_KEY_SPEND].append((record.started_at[:10], record.key_name, record.cost))
            if record.cost and record.team:
                rows[ADD_TEAM_SPEND].append((record.started_at[:10], record.team, record.cost))
            if record.user_budgets:
                rows[ADD_USER_SPEND].append((seq,))
                rows[FORGET_USER_BUDGETS].append((seq,))
        return seq, has_ended

    def _collect_with_proof(
        self, record: Record, rows: dict[str, list[Any]], conversations: Conversations
    ) -> tuple[int, bool]:
        assert self._prover
        record = self._prover.hold_still(record)
        seq, has_ended = self._collect(record, rows, conversations)
        conversation_id = rows[_INSERT_REQUEST][-1][_CONVERSATION_ID] if record.seq is None else None
        proven = self._prover.prove(record, conversation_id)
        rows[_PUT_PROOF].append((seq, *proven.proof))
        self._proven.append(proven)
        return seq, has_ended

    def _collect_start(
        self, record: Record, seq: int, rows: dict[str, list[Any]], conversations: Conversations
    ) -> None:
        body, last_piece = record.body, None
        messages: list[int] = []
        if body is None:
            rows[_SET_CONTENT_MISSING].append((record.content_missing, seq))
        else:
            fields, messages = self._put_pieces(body)
            rows[_INSERT_BODY].append((seq, dumps(fields), body.rest, dumps(messages)))
            if body.earlier_turns is not None:
                last_piece = messages[-1]
        conversation_id = conversations.id_for(record, messages)
        user_budgets = dumps(record.user_budgets).decode() if record.user_budgets else None
        worked_out = (seq, self.run, self._node, conversation_id, last_piece, user_budgets)
        rows[_INSERT_REQUEST].append(worked_out + _at_start(record))
        for number, finding in enumerate(record.findings, 1):
            rows[_INSERT_FINDING].append((seq, number, *finding))

    def _has_body(self, seq: int) -> bool:
        return bool(self._cursor.execute("SELECT 1 FROM body WHERE request = ?", (seq,)).fetchall())

    def _unknown_pieces(self, body: Body) -> dict[Digest, bytes]:
        return {digest: piece for digest, piece in body.pieces.items() if digest not in self._piece_ids}

    def _put_pieces(self, body: Body) -> tuple[Json, list[int]]:
        """Returns the ids of the pieces: by field, and those of the conversation."""
        ids = self._piece_ids
        if body.weight > HEAVY_BYTES:
            ids |= ids_stored_ahead(self._cursor, self._unknown_pieces(body))
        for digest in list(filterfalse(ids.__contains__, body.pieces)):
            cursor = self._cursor.execute(INSERT_PIECE, (digest, body.pieces[digest]))
            if cursor.rowcount and cursor.lastrowid:
                ids[digest] = cursor.lastrowid
                self._bytes_since_checkpoint += len(body.pieces[digest])
            else:
                (ids[digest],) = cursor.execute("SELECT id FROM piece WHERE sha256 = ?", (digest,)).fetchone()
        self._bytes_since_checkpoint += len(body.rest)
        id_of = ids.__getitem__
        fields = {
            name: list(map(id_of, value)) if isinstance(value, list) else id_of(value)
            for name, value in body.fields.items()
        }
        return fields, list(map(id_of, body.messages))
