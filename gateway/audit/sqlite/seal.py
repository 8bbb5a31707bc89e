"""The seal's tables in SQLite, for gateway/audit/seal/."""

import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec

from gateway.audit.seal.format import ATTEMPT_COLUMNS, FINDING_COLUMNS, EventRow, Proof, sha256
from gateway.audit.seal.store import (
    REQUEST_ROW,
    UNREADABLE_BODY,
    Entry,
    Link,
    StoredBody,
    StoredContents,
    StoredEvent,
    StoredRequest,
    Subject,
    stored_requests,
)
from gateway.audit.sqlite.database import add_event, is_migrated, open_for_reading, store_errors, transaction
from gateway.audit.sqlite.deletion import IN_BATCH, Deleter
from gateway.audit.sqlite.runs import living_runs
from gateway.core.jsonio import Json, dumps

_ENTRY = ", ".join(Entry._fields)
_IS_ABOUT = {"request": "kind != 'event'", "event": "kind = 'event'"}
_REQUESTS = f"""
    SELECT {", ".join(REQUEST_ROW)} FROM request LEFT JOIN request_proof ON request = seq
    WHERE seq {IN_BATCH} ORDER BY seq
"""
_ATTEMPTS = f"SELECT request, {', '.join(ATTEMPT_COLUMNS)} FROM attempt WHERE request {IN_BATCH} ORDER BY 1, number"
_FINDINGS = f"SELECT request, {', '.join(FINDING_COLUMNS)} FROM finding WHERE request {IN_BATCH} ORDER BY 1, number"
_BODIES = f"SELECT request, fields, messages, CAST(rest AS BLOB) FROM body WHERE request {IN_BATCH}"
_EVENTS = f"""
    SELECT event.rowid, at, node, kind, detail, tag FROM event LEFT JOIN event_tag ON event = event.rowid
    WHERE event.rowid {IN_BATCH} ORDER BY 1
"""
_WAITING = {
    "request": """
        SELECT request FROM request_proof CROSS JOIN request ON seq = request
        WHERE tag IS NOT NULL AND outcome != 'running' ORDER BY 1 LIMIT ?
    """,
    "event": "SELECT event FROM event_tag ORDER BY 1 LIMIT ?",
}
_DROP_TAGS = {
    "request": f"UPDATE request_proof SET tag = NULL WHERE request {IN_BATCH}",
    "event": f"DELETE FROM event_tag WHERE event {IN_BATCH}",
}

_any_text = partial(str, errors="replace")  # a row that is not UTF-8 must be named, too
_PieceId = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_read_fields = msgspec.json.Decoder(dict[str, _PieceId | list[_PieceId]]).decode
_read_messages = msgspec.json.Decoder(list[_PieceId]).decode


class SqliteSealStore:
    def __init__(
        self, connection: sqlite3.Connection, database: Path, writing: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._connection = connection
        self._database = database
        self._writing = writing

    @classmethod
    def on(cls, connection: sqlite3.Connection, database: Path) -> "SqliteSealStore":
        return cls(connection, database, partial(transaction, connection))

    @classmethod
    def of(cls, deleter: Deleter) -> "SqliteSealStore":
        deleter.connection.text_factory = _any_text
        return cls(deleter.connection, deleter.database, deleter.transaction)

    def writing(self) -> AbstractContextManager[None]:
        return self._writing()

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        self._connection.execute("BEGIN")
        try:
            yield
        finally:
            self._connection.rollback()

    def living_runs(self) -> list[int]:
        return living_runs(self._connection, self._database)

    def state(self) -> tuple[str, bytes] | None:
        rows = self._rows("SELECT state, mac FROM seal") if is_migrated(self._connection) else []
        return rows[0] if rows else None

    def put_state(self, state: str, mac: bytes) -> None:
        self._rows("DELETE FROM seal")
        self._rows("INSERT INTO seal VALUES (?, ?)", state, mac)

    def remove_seal(self) -> None:
        for table in ("seal", "seal_link", "request_proof", "event_tag"):
            self._rows(f"DELETE FROM {table}")

    def links(self, after: int, limit: int) -> list[Link]:
        query = f"SELECT number, {_ENTRY}, mac FROM seal_link WHERE number > ? ORDER BY 1 LIMIT ?"
        return [Link(row[0], Entry(*row[1:-1]), row[-1]) for row in self._rows(query, after, limit)]

    def entries_about(self, subject: Subject, targets: Sequence[int]) -> list[Entry]:
        query = f"SELECT {_ENTRY} FROM seal_link WHERE {_IS_ABOUT[subject]} AND target {IN_BATCH} ORDER BY +number"
        return list(map(Entry._make, self._among(query, targets)))

    def has_linked_event(self, digest: bytes) -> bool:
        return bool(self._rows("SELECT 1 FROM seal_link WHERE kind = 'event' AND digest = ? LIMIT 1", digest))

    def add_links(self, links: Sequence[Link]) -> None:
        rows = [(number, *entry, mac) for number, entry, mac in links]
        self._connection.executemany("INSERT INTO seal_link VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def delete_links(self, up_to: int) -> None:
        self._rows("DELETE FROM seal_link WHERE number <= ?", up_to)

    def count(self, subject: Subject) -> int:
        return self._numbers(f"SELECT count(*) FROM {subject}")[0]

    def numbers(self, subject: Subject, after: int, limit: int) -> list[int]:
        return self._numbers(f"SELECT rowid FROM {subject} WHERE rowid > ? ORDER BY 1 LIMIT ?", after, limit)

    def targets(self, subject: Subject, after: int, limit: int) -> list[int]:
        which = f"{_IS_ABOUT[subject]} AND target > ? AND typeof(target) = 'integer'"
        return self._numbers(f"SELECT DISTINCT target FROM seal_link WHERE {which} ORDER BY 1 LIMIT ?", after, limit)

    def waiting(self, subject: Subject, limit: int) -> list[int]:
        return self._numbers(_WAITING[subject], limit)

    def requests(self, seqs: Sequence[int]) -> list[StoredRequest]:
        return stored_requests(*(self._among(query, seqs).fetchall() for query in (_REQUESTS, _ATTEMPTS, _FINDINGS)))

    def contents(self, seqs: Sequence[int]) -> StoredContents:
        bodies = {seq: _body(*columns) for seq, *columns in self._among(_BODIES, seqs)}
        details: dict[int, dict[int, str]] = {}
        query = f"SELECT request, attempt, text FROM error_detail WHERE request {IN_BATCH}"
        for seq, attempt, text in self._among(query, seqs):
            details.setdefault(seq, {})[attempt] = text
        return StoredContents(bodies, self._digests("reply", "request", seqs), details)

    def piece_digests(self, ids: Sequence[int]) -> dict[int, bytes]:
        return self._digests("piece", "id", ids)

    def events(self, ids: Sequence[int]) -> list[StoredEvent]:
        return [StoredEvent(id, EventRow(*row), tag) for id, *row, tag in self._among(_EVENTS, ids)]

    def add_proofs(self, proofs: dict[int, Proof]) -> None:
        rows = [(seq, *proof) for seq, proof in proofs.items()]
        self._connection.executemany("INSERT OR REPLACE INTO request_proof VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def replace_senders(self, senders: dict[int, bytes]) -> None:
        self._connection.executemany("UPDATE request_proof SET sender = ?2 WHERE request = ?1", senders.items())

    def add_event(self, node: str, kind: str, detail: Json) -> None:
        add_event(self._connection, node, kind, detail)

    def add_event_tags(self, tags: dict[int, bytes]) -> None:
        self._connection.executemany("INSERT INTO event_tag VALUES (?, ?)", tags.items())

    def drop_tags(self, subject: Subject, numbers: Sequence[int]) -> None:
        self._among(_DROP_TAGS[subject], numbers)

    def _digests(self, table: str, column: str, numbers: Sequence[int]) -> dict[int, bytes]:
        query = f"SELECT {column}, CAST(json AS BLOB) FROM {table} WHERE {column} {IN_BATCH}"
        return {number: sha256(text or b"") for number, text in self._among(query, numbers)}

    def _rows(self, query: str, *values: Any) -> list[Any]:
        return self._connection.execute(query, values).fetchall()

    def _numbers(self, query: str, *values: Any) -> list[int]:
        return [number for (number,) in self._rows(query, *values)]

    def _among(self, query: str, numbers: Sequence[int]) -> sqlite3.Cursor:
        return self._connection.execute(query, (dumps(numbers).decode(),))


def _body(fields: str, messages: str, rest: bytes | None) -> StoredBody:
    try:
        body = StoredBody(list(_read_fields(fields).items()), _read_messages(messages), sha256(rest or b""))
    except (msgspec.MsgspecError, TypeError):
        return UNREADABLE_BODY
    # Of a name that stands twice, the views would show both values.
    return body if dumps(dict(body.fields)).decode() == fields else UNREADABLE_BODY


@contextmanager
def open_seal_store(database: Path, is_writable: bool, stop: threading.Event | None) -> Iterator[SqliteSealStore]:
    with store_errors():
        if is_writable:
            with closing(Deleter(database, stop)) as deleter:
                yield SqliteSealStore.of(deleter)
        else:
            with closing(open_for_reading(database)) as connection:
                connection.text_factory = _any_text
                yield SqliteSealStore.on(connection, database)
