"""The seal's tables in PostgreSQL, for gateway/audit/seal/."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gateway.audit.postgres.deletion import Deleter
from gateway.audit.postgres.session import BlockingSession, open_blocking_session
from gateway.audit.seal.format import ATTEMPT_COLUMNS, FINDING_COLUMNS, EventRow, Proof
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
from gateway.config.postgres_url import PostgresUrl
from gateway.core.jsonio import Json, loads

# `to_char` alone would give a year BC the same text as that year AD.
_TIME_AS_TEXT = """
    CASE WHEN {0} >= 'epoch' THEN to_char({0} AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS.US') ELSE {0}::text END
"""


def _listed(columns: Iterable[str]) -> str:
    return ", ".join(_TIME_AS_TEXT.format(name) if name in ("started_at", "at") else name for name in columns)


# Gateways go on writing during it. The tables grow faster than their statistics follow.
_BY_INDEX = "SET LOCAL enable_seqscan = off; SET LOCAL jit = off"
_BEGIN = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = '10s';
    SET LOCAL idle_in_transaction_session_timeout = '2s';
    {_BY_INDEX};
    SELECT take_seal_lock()
"""
_ENTRY = ", ".join(Entry._fields)
_IS_ABOUT = {"request": "kind <> 'event'", "event": "kind = 'event'"}
_NUMBER = {"request": "seq", "event": "id"}
_REQUESTS = f"""
    SELECT {_listed(REQUEST_ROW)} FROM request
    LEFT JOIN LATERAL (SELECT * FROM request_proof WHERE request_proof.request = seq LIMIT 1) AS proof ON true
    WHERE seq = ANY ($1) ORDER BY seq
"""
_ATTEMPTS = f"SELECT request, {_listed(ATTEMPT_COLUMNS)} FROM attempt WHERE request = ANY ($1) ORDER BY 1, number"
_FINDINGS = f"SELECT request, {_listed(FINDING_COLUMNS)} FROM finding WHERE request = ANY ($1) ORDER BY 1, number"
_BODIES = """
    SELECT request, pieces, pieces[first_message:last_message], fields::text, array_lower(pieces, 1),
        sha256(convert_to(rest, 'UTF8'))
    FROM body WHERE request = ANY ($1)
"""
_EVENTS = f"""
    SELECT id, {_listed(EventRow._fields)}, (SELECT tag FROM event_tag WHERE event_tag.event = id)
    FROM event WHERE id = ANY ($1) ORDER BY id
"""
# A row that a gateway is correcting is left for the next round, so neither waits for the other in a circle.
_WAITING = {
    "request": """
        SELECT request FROM request_proof
        WHERE tag IS NOT NULL AND (SELECT outcome FROM request WHERE seq = request_proof.request) <> 'running'
        ORDER BY 1 LIMIT $1 FOR UPDATE SKIP LOCKED
    """,
    "event": "SELECT event FROM event_tag ORDER BY 1 LIMIT $1",
}
_DROP_TAGS = {
    "request": "UPDATE request_proof SET tag = NULL WHERE request = ANY ($1)",
    "event": "DELETE FROM event_tag WHERE event = ANY ($1)",
}
_REPLACE_SENDERS = """
    UPDATE request_proof SET sender = ($2::bytea[])[array_position($1::bigint[], request)] WHERE request = ANY ($1)
"""
_LINK_TYPES = ("bigint", "text", "bigint", "text", "bigint", "bytea", "bytea")
_PROOF_TYPES = ("bigint", "bytea", "bytea", "bytea", "bytea", "bigint", "bytea")


class PostgresSealStore:
    def __init__(self, session: BlockingSession) -> None:
        self._session = session

    @contextmanager
    def writing(self) -> Iterator[None]:
        self._session.execute(_BEGIN)
        yield
        self._session.execute("COMMIT")

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        self._session.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_BY_INDEX}")
        yield
        self._session.execute("COMMIT")

    def living_runs(self) -> list[int]:
        return self._numbers("SELECT id FROM run WHERE renewed_at > now() - lease_length()")

    def state(self) -> tuple[str, bytes] | None:
        return next(((state, mac) for state, mac in self._session.rows("SELECT state, mac FROM seal")), None)

    def put_state(self, state: str, mac: bytes) -> None:
        self._session.execute("WITH old AS (DELETE FROM seal) INSERT INTO seal VALUES ($1, $2)", state, mac)

    def remove_seal(self) -> None:
        self._session.execute("TRUNCATE seal, seal_link, request_proof, event_tag")

    def links(self, after: int, limit: int) -> list[Link]:
        query = f"SELECT number, {_ENTRY}, mac FROM seal_link WHERE number > $1 ORDER BY 1 LIMIT $2"
        return [Link(number, Entry(*entry), mac) for number, *entry, mac in self._session.rows(query, after, limit)]

    def entries_about(self, subject: Subject, targets: Sequence[int]) -> list[Entry]:
        query = f"SELECT {_ENTRY} FROM seal_link WHERE {_IS_ABOUT[subject]} AND target = ANY ($1) ORDER BY number + 0"
        return [Entry(*row) for row in self._among(query, targets)]

    def has_linked_event(self, digest: bytes) -> bool:
        return bool(self._session.rows("SELECT 1 FROM seal_link WHERE kind = 'event' AND digest = $1 LIMIT 1", digest))

    def add_links(self, links: Sequence[Link]) -> None:
        self._insert("seal_link", _LINK_TYPES, [(number, *entry, mac) for number, entry, mac in links])

    def delete_links(self, up_to: int) -> None:
        self._session.execute("DELETE FROM seal_link WHERE number <= $1", up_to)

    def count(self, subject: Subject) -> int:
        return self._numbers(f"SELECT count(*) FROM {subject}")[0]

    def numbers(self, subject: Subject, after: int, limit: int) -> list[int]:
        column = _NUMBER[subject]
        return self._numbers(f"SELECT {column} FROM {subject} WHERE {column} > $1 ORDER BY 1 LIMIT $2", after, limit)

    def targets(self, subject: Subject, after: int, limit: int) -> list[int]:
        query = f"SELECT DISTINCT target FROM seal_link WHERE {_IS_ABOUT[subject]} AND target > $1 ORDER BY 1 LIMIT $2"
        return self._numbers(query, after, limit)

    def waiting(self, subject: Subject, limit: int) -> list[int]:
        return self._numbers(_WAITING[subject], limit)

    def requests(self, seqs: Sequence[int]) -> list[StoredRequest]:
        return stored_requests(*(self._among(query, seqs) for query in (_REQUESTS, _ATTEMPTS, _FINDINGS)))

    def contents(self, seqs: Sequence[int]) -> StoredContents:
        bodies = {seq: _body(*columns) for seq, *columns in self._among(_BODIES, seqs)}
        details: dict[int, dict[int, str]] = {}
        query = "SELECT request, attempt, text FROM error_detail WHERE request = ANY ($1)"
        for seq, attempt, text in self._among(query, seqs):
            details.setdefault(seq, {})[attempt] = text
        return StoredContents(bodies, self._digests("reply", "request", seqs), details)

    def piece_digests(self, ids: Sequence[int]) -> dict[int, bytes]:
        return self._digests("piece", "id", ids)

    def events(self, ids: Sequence[int]) -> list[StoredEvent]:
        return [StoredEvent(id, EventRow(*row), tag) for id, *row, tag in self._among(_EVENTS, ids)]

    def add_proofs(self, proofs: dict[int, Proof]) -> None:
        self._insert("request_proof", _PROOF_TYPES, [(seq, *proof) for seq, proof in proofs.items()])

    def replace_senders(self, senders: dict[int, bytes]) -> None:
        if senders:
            self._session.execute(_REPLACE_SENDERS, list(senders), list(senders.values()))

    def add_event(self, node: str, kind: str, detail: Json) -> None:
        Deleter(self._session).add_event(node, kind, detail)

    def add_event_tags(self, tags: dict[int, bytes]) -> None:
        self._insert("event_tag", ("bigint", "bytea"), list(tags.items()))

    def drop_tags(self, subject: Subject, numbers: Sequence[int]) -> None:
        self._among(_DROP_TAGS[subject], numbers)

    def _digests(self, table: str, column: str, numbers: Sequence[int]) -> dict[int, bytes]:
        query = f"SELECT {column}, sha256(convert_to(json, 'UTF8')) FROM {table} WHERE {column} = ANY ($1)"
        return dict(self._among(query, numbers))

    def _numbers(self, query: str, *values: Any) -> list[int]:
        return [number for (number,) in self._session.rows(query, *values)]

    def _among(self, query: str, numbers: Sequence[int]) -> list[Any]:
        return list(map(tuple, self._session.rows(query, numbers))) if numbers else []

    def _insert(self, table: str, types: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        if rows:
            arrays = ", ".join(f"${place}::{kind}[]" for place, kind in enumerate(types, 1))
            self._session.execute(f"INSERT INTO {table} SELECT * FROM unnest({arrays})", *zip(*rows, strict=True))


def _body(pieces: list[int], messages: list[int], places: str, first_place: int | None, rest: bytes) -> StoredBody:
    if first_place not in (1, None) or not set(map(type, pieces)) <= {int}:
        return UNREADABLE_BODY
    fields: list[tuple[str, int | list[int]]] = []
    listed = loads(places)
    for field in listed if type(listed) is list else [None]:
        match field:
            case [str(name), int(first), int(last)] if 0 < first <= last:
                fields.append((name, pieces[first - 1 : last]))
            case [str(name), int(place)] if 0 < place <= len(pieces):
                fields.append((name, pieces[place - 1]))
            case _:
                return UNREADABLE_BODY
    return StoredBody(fields, messages, rest)


@contextmanager
def open_seal_store(url: PostgresUrl, stop: threading.Event | None = None) -> Iterator[PostgresSealStore]:
    with open_blocking_session(url, stop) as session:
        yield PostgresSealStore(session)
