"""Writes the search index to PostgreSQL. Any gateway may do so; its claim keeps the others out."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from gateway.audit.postgres.batch import as_array
from gateway.audit.postgres.deletion import Deleter
from gateway.audit.postgres.search import PostgresSource
from gateway.audit.postgres.session import open_blocking_session
from gateway.audit.postgres.values import as_timestamp
from gateway.audit.search.building import CLAIM_SECONDS, NewSegment
from gateway.audit.store import StoreError
from gateway.config.postgres_url import PostgresUrl

_REQUESTS = """
    SELECT seq, CASE outcome WHEN 'running' THEN started_at END FROM request
    WHERE seq BETWEEN $1 AND $2 ORDER BY seq LIMIT $3
"""
_UNINDEXED_BYTES = """
    SELECT coalesce(sum(octet_length(json)), 0) FROM piece
    WHERE id > (SELECT coalesce(max(piece), 0) FROM search_piece) AND id <= $1
"""
_INDEXED = """
    SELECT wanted FROM unnest($1::bigint[]) AS wanted
    WHERE (SELECT true FROM search_piece WHERE piece = wanted AND segment <> 0 LIMIT 1)
"""
_VOID = "UPDATE search_segment SET state = 'stale' WHERE state = 'building' AND "
_IS_IN_THE_WAY = (
    "EXISTS (SELECT FROM search_segment WHERE state <> 'whole' OR last_request >= $1 AND first_request <= $2)"
)
_CLAIM = f"""
    INSERT INTO search_segment (first_request, last_request, state) SELECT $1, $2, 'building'
    WHERE NOT {_IS_IN_THE_WAY} RETURNING id
"""
_COMPLETE = (
    "UPDATE search_segment SET state = 'whole', last_request = $2 WHERE id = $1 AND state = 'building' RETURNING id"
)
_ADD_SHELVES = (
    "INSERT INTO search_shelf SELECT $1, place - 1, bits FROM unnest($2::bytea[]) WITH ORDINALITY s (bits, place)"
)
_ADD_SLOTS = """
    INSERT INTO search_slot SELECT $1, place - 1, reach, requests::bigint[], reach_back
    FROM unnest($2::bigint[], $3::text[], $4::bigint[]) WITH ORDINALITY slot (reach, requests, reach_back, place)
"""
_ADD_PIECES = """
    INSERT INTO search_piece SELECT unnest(pieces::bigint[]), $1, place - 1
    FROM unnest($2::text[]) WITH ORDINALITY slot (pieces, place)
"""
_ADD_USES = """
    INSERT INTO search_use SELECT piece, $1, requests::bigint[]
    FROM unnest($2::bigint[], $3::text[]) used (piece, requests)
"""
_EXTEND_REACH = """
    UPDATE search_slot SET reach = greatest(reach, $1), reach_back = least(reach_back, $3) WHERE (segment, number) IN (
        SELECT home.* FROM unnest($2::bigint[]) AS wanted,
            LATERAL (SELECT segment, slot FROM search_piece WHERE piece = wanted OFFSET 0) AS home
    )
"""


class PostgresIndex:
    def __init__(self, deleter: Deleter) -> None:
        self._deleter = deleter
        self._session = deleter.session
        self.source = PostgresSource(deleter.session)

    def drop_stale(self) -> None:
        self._session.execute(f"{_VOID} claimed_at < now() - make_interval(secs => $1)", CLAIM_SECONDS)
        self._deleter.drop_stale_segments()

    def requests(self, first: int, last: int, limit: int) -> list[tuple[int, str | None]]:
        return [
            (seq, since and as_timestamp(since)) for seq, since in self._session.rows(_REQUESTS, first, last, limit)
        ]

    def unindexed_bytes(self, last_piece: int, enough: int) -> int:
        return int(self._session.value(_UNINDEXED_BYTES, last_piece))

    def size_of(self, pieces: Sequence[int]) -> int:
        query = "SELECT coalesce(sum(octet_length(json)), 0) FROM piece WHERE id = ANY ($1)"
        return int(self._session.value(query, pieces))

    def indexed(self, pieces: Sequence[int]) -> list[int]:
        return self._deleter.ids(_INDEXED, pieces)

    def claim(self, first: int, last: int) -> int | None:
        """Rows commit out of order. But under the log's lock no write is under way, so all later ones come after."""
        if self._session.value(f"SELECT {_IS_IN_THE_WAY}", first, last):
            return None
        with self._deleter.transaction():
            id: int | None = self._session.value(_CLAIM, first, last)
        return id

    def store(self, segment: NewSegment) -> None:
        id, slots, execute = segment.id, segment.slots, self._session.execute
        requests, pieces = [as_array(list(s.requests)) for s in slots], [as_array(list(s.pieces)) for s in slots]
        holders = list(map(as_array, segment.holders.values()))
        with self._deleter.index_transaction():
            execute(_ADD_SHELVES, id, segment.shelves)
            execute(_ADD_SLOTS, id, [slot.reach for slot in slots], requests, [slot.reach_back for slot in slots])
            execute(_ADD_PIECES, id, pieces)
            execute(_ADD_USES, id, list(segment.holders), holders)
            execute(_EXTEND_REACH, segment.last_request, list(segment.borrowed), segment.first_request)
            execute("DELETE FROM search_piece WHERE segment = 0 AND piece = ANY ($1)", list(segment.rehomed))
            execute("INSERT INTO search_unsettled SELECT unnest($1::bigint[]) ON CONFLICT DO NOTHING", segment.running)
            # Last, since whoever deletes would wait for this row while every gateway waits for them.
            if self._session.value(_COMPLETE, id, segment.last_request) is None:
                execute("ROLLBACK")

    def release(self, segment_id: int) -> None:
        with suppress(StoreError):
            self._session.execute(f"{_VOID} id = $1", segment_id)


@contextmanager
def open_index(url: PostgresUrl, stop: threading.Event | None) -> Iterator[PostgresIndex]:
    with open_blocking_session(url, stop) as session:
        yield PostgresIndex(Deleter(session))
