"""The seal's tables, and the log's rows as the seal reads them. Lists come in the order of their rows' numbers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import repeat
from typing import Any, Literal, NamedTuple

from gateway.audit.events import EVENT_ID
from gateway.audit.layout import UNREADABLE, Layout, layouts
from gateway.audit.seal.format import (
    ATTEMPT_COLUMNS,
    FINDING_COLUMNS,
    REQUEST_COLUMNS,
    SENDER_COLUMNS,
    TOOL_CALL_COLUMNS,
    Content,
    EventRow,
    Proof,
    outline_of,
    reply_of,
)
from gateway.db.connection import ByEngine, Connection

Table = Literal["request", "event"]
Kind = Literal["request", "event", "erased", "pruned", "deleted", "tool_calls"]
BEFORE_ALL = -(2**63)  # a row that was slipped in can have a negative number

_MAX_KNOWN_PIECES = 200_000
_MISSING = bytes(32)
_ID = REQUEST_COLUMNS.index("id")
_SENDER_START = 1 + len(REQUEST_COLUMNS)
_SENDER_END = _SENDER_START + len(SENDER_COLUMNS)
_REQUESTS = f"""
    SELECT {", ".join(("seq", *REQUEST_COLUMNS, *SENDER_COLUMNS, "content_missing", *Proof._fields))}
    FROM request LEFT JOIN request_proof ON request_proof.request = seq WHERE seq IN :seqs ORDER BY seq
"""
_ROWS_OF_REQUESTS = {  # by the field of `StoredRequest`
    "attempts": f"SELECT request, {', '.join(ATTEMPT_COLUMNS)} FROM attempt WHERE request IN :seqs ORDER BY 1, number",
    "findings": f"SELECT request, {', '.join(FINDING_COLUMNS)} FROM finding WHERE request IN :seqs ORDER BY 1, number",
    "tool_calls": (
        f"SELECT request, {', '.join(TOOL_CALL_COLUMNS)} FROM tool_call WHERE request IN :seqs ORDER BY 1, number"
    ),
    "provider_ids": "SELECT request, digest, upstream FROM provider_id WHERE request IN :seqs",
}
_REPLIES = "SELECT request, sha256(utf8(json)), cache_digest FROM reply WHERE request IN :seqs"
_ENTRY = "kind, target, name, version, digest"
_IS_ABOUT = {"request": "kind != 'event'", "event": "kind = 'event'"}
_IS_NUMBERED = ByEngine(sqlite="typeof(target) = 'integer'", postgres="true")  # SQLite lets it hold any value
# A row that a gateway is correcting is left for the next round, so neither waits for the other in a circle.
_WAITING = {
    "request": """
        SELECT request FROM request_proof
        WHERE tag IS NOT NULL AND (SELECT outcome FROM request WHERE seq = request_proof.request) <> 'running'
        ORDER BY 1 LIMIT :limit FOR UPDATE SKIP LOCKED
    """,
    "event": "SELECT event FROM event_tag ORDER BY 1 LIMIT :limit",
}
_DROP_TAGS = {
    "request": "UPDATE request_proof SET tag = NULL WHERE request IN :numbers",
    "event": "DELETE FROM event_tag WHERE event IN :numbers",
}
_REPLACE_PROOF = "ON CONFLICT (request) DO UPDATE SET " + ", ".join(f"{n} = excluded.{n}" for n in Proof._fields)


class Entry(NamedTuple):
    """What a link says."""

    kind: Kind
    target: int  # the row's number in its table
    name: str
    version: int
    digest: bytes


class Link(NamedTuple):
    number: int
    entry: Entry
    mac: bytes


class StoredRequest(NamedTuple):
    seq: int
    columns: Sequence[Any]  # REQUEST_COLUMNS
    sender: Sequence[Any]  # SENDER_COLUMNS
    content_missing: str | None
    proof: Proof | None
    attempts: list[Sequence[Any]]  # ATTEMPT_COLUMNS
    findings: list[Sequence[Any]]  # FINDING_COLUMNS
    tool_calls: list[Sequence[Any]]  # TOOL_CALL_COLUMNS
    provider_ids: list[Sequence[Any]]  # each one's digest and upstream

    @property
    def id(self) -> str:
        return str(self.columns[_ID])


class StoredEvent(NamedTuple):
    id: int
    row: EventRow
    tag: bytes | None


class SealTables:
    def __init__(self, db: Connection) -> None:
        self.db = db
        self._number = {"request": "seq", "event": db.spell(EVENT_ID)}

    def writing(self) -> AbstractContextManager[None]:
        """A short transaction, during which nobody else adds to the chain, erases or prunes."""
        return self.db.transaction("seal")

    def state(self) -> tuple[Any, ...] | None:
        """Its JSON and its MAC. None where the log is not sealed."""
        return next(iter(self.db.rows("SELECT state, mac FROM seal")), None)

    def put_state(self, state: str, mac: bytes) -> None:
        self.db.execute("DELETE FROM seal")
        self.db.insert("seal", [(state, mac)])

    def remove_seal(self) -> None:
        for table in ("seal", "seal_link", "request_proof", "event_tag"):
            self.db.execute(ByEngine(sqlite=f"DELETE FROM {table}", postgres=f"TRUNCATE {table}"))

    def links(self, after: int, limit: int) -> list[Link]:
        query = f"SELECT number, {_ENTRY}, mac FROM seal_link WHERE number > :after ORDER BY 1 LIMIT :limit"
        return [Link(row[0], Entry(*row[1:-1]), row[-1]) for row in self.db.rows(query, after=after, limit=limit)]

    def history(self, table: Table, targets: Sequence[int]) -> dict[int, list[Entry]]:
        """The entries about each row, in the chain's order."""
        history: dict[int, list[Entry]] = {target: [] for target in targets}
        query = f"SELECT {_ENTRY} FROM seal_link WHERE {_IS_ABOUT[table]} AND target IN :targets ORDER BY number + 0"
        for entry in map(Entry._make, self.db.rows(query, targets=targets)):
            history[entry.target].append(entry)
        return history

    def has_linked_event(self, digest: bytes) -> bool:
        query = "SELECT 1 FROM seal_link WHERE kind = 'event' AND digest = :digest LIMIT 1"
        return bool(self.db.rows(query, digest=digest))

    def add_links(self, links: Sequence[Link]) -> None:
        self.db.insert("seal_link", [(number, *entry, mac) for number, entry, mac in links])

    def delete_links(self, up_to: int) -> None:
        self.db.execute("DELETE FROM seal_link WHERE number <= :up_to", up_to=up_to)

    def count(self, table: Table) -> int:
        return int(self.db.value(f"SELECT count(*) FROM {table}"))

    def numbers(self, table: Table, after: int, limit: int) -> list[int]:
        number = self._number[table]
        query = f"SELECT {number} FROM {table} WHERE {number} > :after ORDER BY 1 LIMIT :limit"
        return self.db.numbers(query, after=after, limit=limit)

    def targets(self, table: Table, after: int, limit: int) -> list[int]:
        """The distinct rows that links name."""
        which = f"{_IS_ABOUT[table]} AND target > :after AND {self.db.spell(_IS_NUMBERED)}"
        query = f"SELECT DISTINCT target FROM seal_link WHERE {which} ORDER BY 1 LIMIT :limit"
        return self.db.numbers(query, after=after, limit=limit)

    def waiting(self, table: Table, limit: int) -> list[int]:
        """Finished rows that have a tag. Within `writing`, they then stay as they are."""
        return self.db.numbers(_WAITING[table], limit=limit)

    def requests(self, seqs: Sequence[int]) -> list[StoredRequest]:
        found = {}
        for row in self.db.rows(_REQUESTS, seqs=seqs):
            proof = Proof(*row[_SENDER_END + 1 :])
            columns, sender, missing = row[1:_SENDER_START], row[_SENDER_START:_SENDER_END], row[_SENDER_END]
            found[row[0]] = StoredRequest(
                row[0], columns, sender, missing, proof if proof.sender else None, [], [], [], []
            )
        for field, query in _ROWS_OF_REQUESTS.items():
            for row in self.db.rows(query, seqs=list(found)):
                getattr(found[row[0]], field).append(row[1:])
        return list(found.values())

    def events(self, ids: Sequence[int]) -> list[StoredEvent]:
        id = f"event.{self._number['event']}"
        query = f"""
            SELECT {id}, at, node, kind, detail, tag FROM event LEFT JOIN event_tag ON event_tag.event = {id}
            WHERE {id} IN :ids ORDER BY 1
        """
        return [StoredEvent(id, EventRow(*row), tag) for id, *row, tag in self.db.rows(query, ids=ids)]

    def put_proofs(self, proofs: dict[int, Proof]) -> None:
        self.db.insert("request_proof", [(seq, *proof) for seq, proof in proofs.items()], _REPLACE_PROOF)

    def add_event_tags(self, tags: dict[int, bytes]) -> None:
        self.db.insert("event_tag", list(tags.items()))

    def drop_tags(self, table: Table, numbers: Sequence[int]) -> None:
        self.db.execute(_DROP_TAGS[table], numbers=numbers)


class ContentReader:
    """Reads requests' content as digests. A piece that many requests share is read once."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._pieces: dict[int, bytes] = {}

    def read(self, seqs: Sequence[int]) -> dict[int, Content]:
        with self._db.snapshot(by_index=True):
            bodies = layouts(self._db, seqs)
            rests = self._digests("body", "request", "rest", seqs)
            replies = {seq: reply_of(*digests) for seq, *digests in self._db.rows(_REPLIES, seqs=seqs)}
            details: dict[int, dict[int, str]] = {seq: {} for seq in seqs}
            query = "SELECT request, attempt, text FROM error_detail WHERE request IN :seqs"
            for seq, attempt, text in self._db.rows(query, seqs=seqs):
                details[seq][attempt] = text
            if len(self._pieces) > _MAX_KNOWN_PIECES:
                self._pieces = {}
            wanted = set().union(*(layout.pieces for layout in bodies.values()))
            self._pieces |= self._digests("piece", "id", "json", sorted(id for id in wanted if id not in self._pieces))
        outlines = {seq: self._outline(layout, rests[seq]) for seq, layout in bodies.items()}
        return {seq: Content(outlines.get(seq), replies.get(seq), details[seq]) for seq in seqs}

    def _digests(self, table: str, key: str, column: str, keys: Sequence[int]) -> dict[int, bytes]:
        """Of the text as it is now, whatever digest it is stored under."""
        return dict(self._db.rows(f"SELECT {key}, sha256(utf8({column})) FROM {table} WHERE {key} IN :keys", keys=keys))

    def _outline(self, layout: Layout, rest: bytes) -> list[object]:
        fields = [
            (name, self._digests_of(value) if isinstance(value, list) else self._pieces.get(value, _MISSING))
            for name, value in layout.fields.items()
        ]
        return outline_of(fields, self._digests_of(layout.messages), b"" if layout is UNREADABLE else rest)

    def _digests_of(self, ids: list[int]) -> list[bytes]:
        return list(map(self._pieces.get, ids, repeat(_MISSING)))
