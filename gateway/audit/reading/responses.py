"""Finds earlier responses in the log, for the clients that refer to them."""

from collections.abc import Sequence
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, NamedTuple

from gateway.audit.layout import layouts, piece_sizes, piece_texts
from gateway.audit.ownership import Owner
from gateway.audit.record import Finding
from gateway.db.connection import Connection, batches

_DIGESTS_PER_READ = 500
_TIME_DIGITS = 8
_FIND = """
    SELECT seq, response_digest, model, outcome, finish_reason, error, started_at, duration_ms, end_user,
        holds_erased IS NOT NULL,
        coalesce((SELECT octet_length(json) FROM reply WHERE reply.request = seq), 0),
        request_masked IS TRUE OR reply_masked IS TRUE
    FROM request
    WHERE response_digest IS NOT NULL AND response_digest IN ({digests}) AND {owned}
        AND EXISTS (SELECT 1 FROM body WHERE body.request = seq)
"""
_HAS_ITEM = "SELECT 1 FROM piece WHERE id IN :ids AND strpos(json, :type) > 0 LIMIT 1"


class LoggedResponse(NamedTuple):
    """A request whose content the log has."""

    seq: int
    digest: bytes
    model: str
    outcome: str
    finish_reason: str | None
    error: str | None
    started_at: str
    duration_ms: float | None
    end_user: str | None
    holds_erased: bool  # a turn that it went on from
    reply_bytes: int
    is_masked: bool
    history_bytes: int = 0  # unless it was asked for

    @property
    def is_whole(self) -> bool:
        """A client that hangs up on the last event has had all of the answer."""
        return self.outcome == "ok" or (self.outcome == "cancelled" and self.finish_reason is not None)

    @property
    def ended_at(self) -> float | None:
        """In seconds since 1970."""
        started_at = datetime.fromisoformat(self.started_at).replace(tzinfo=UTC).timestamp()
        return None if self.duration_ms is None else started_at + self.duration_ms / 1000


class History(NamedTuple):
    """Of one request, as JSON."""

    instructions: str | None
    messages: list[str]  # none, if they have been deleted
    item_types: list[str]  # those that were asked for, and that its `input` had


NO_HISTORY = History(None, [], [])


def digest_of(token: str) -> bytes:
    """What the log keeps of a response's id. It starts with the time, so that its index grows at one end."""
    return bytes.fromhex(token[:_TIME_DIGITS]) + sha256(token.encode()).digest()[:20]


def find(db: Connection, owner: Owner, digests: list[bytes], measured: bytes | None) -> list[LoggedResponse]:
    """Those that this owner made. `measured` is the one whose `history_bytes` are wanted."""
    with db.snapshot(by_index=True):
        found = [LoggedResponse(*row) for row in owned_rows(db, _FIND, owner, digests)]
        return [_measured(db, response) if response.digest == measured else response for response in found]


def owned_rows(db: Connection, query: str, owner: Owner, digests: list[bytes]) -> list[tuple[Any, ...]]:
    """Of a query with the places `{owned}` and `{digests}`. A list of bytes cannot be one value."""
    rows = []
    owned, values = owner.condition()
    for some in batches(digests, _DIGESTS_PER_READ):
        named = {f"digest{place}": digest for place, digest in enumerate(some)}
        rows += db.rows(query.format(owned=owned, digests=", ".join(f":{name}" for name in named)), **values, **named)
    return rows


def replies(db: Connection, seqs: list[int]) -> dict[int, str]:
    return dict(db.rows("SELECT request, json FROM reply WHERE request IN :seqs", seqs=seqs))


def findings(db: Connection, responses: list[LoggedResponse]) -> list[Finding]:
    """What a request that goes on from these inherits: what kept them private, and what may have been masked."""
    masked = {response.seq for response in responses if response.is_masked}
    query = "SELECT DISTINCT request, guard, detector, action FROM finding WHERE request IN :seqs"
    rows = db.rows(query, seqs=[response.seq for response in responses])
    kept = {row[1:] for row in rows if row[0] in masked or row[3] == "keep_private"}
    return [Finding(guard, detector, action, None) for guard, detector, action in sorted(kept)]


def history(db: Connection, seq: int, item_types: Sequence[str]) -> History:
    with db.snapshot(by_index=True):
        layout = layouts(db, [seq]).get(seq)
        if layout is None:
            return NO_HISTORY
        instructions, items = layout.fields.get("instructions"), layout.fields.get("input")
        texts = piece_texts(db, layout.messages)
        return History(
            piece_texts(db, [instructions])[instructions] if isinstance(instructions, int) else None,
            [texts[id] for id in layout.messages],
            [name for name in item_types if isinstance(items, list) and _has_item(db, items, name)],
        )


def request_json(db: Connection, seq: int) -> str | None:
    query = "SELECT request_json FROM requests WHERE id = (SELECT id FROM request WHERE seq = :seq)"
    text: str | None = db.value(query, seq=seq)
    return text


def _measured(db: Connection, response: LoggedResponse) -> LoggedResponse:
    messages = layouts(db, [response.seq])[response.seq].messages
    return response._replace(history_bytes=sum(map(piece_sizes(db, messages).__getitem__, messages)))


def _has_item(db: Connection, ids: list[int], item_type: str) -> bool:
    return bool(db.rows(_HAS_ITEM, ids=ids, type=f'"type":"{item_type}"'))
