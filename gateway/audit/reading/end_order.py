"""The order in which requests ended, by which `export` and `logs --follow` keep their place.

An engine gives each end a *mark*, which rises, and a corrected end gets a new one. But an end can appear after one with
a higher mark, as where transactions commit out of order. So a position also holds the marks that it passed while open.
"""

import zlib
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from gateway.db.connection import Connection


class End(NamedTuple):
    mark: int
    seq: int  # the request's, which orders the ends that share a mark
    checksum: int = 0  # of the request's id


class Position(NamedTuple):
    """Its fields are in users' cursors."""

    engine: str
    origin: tuple[int, ...] = ()  # what else the engine must remember
    frontier: End = End(0, 0)  # the highest end that was passed
    pending: tuple[tuple[int, int], ...] = ()  # lower marks that may have more, each with the last `seq` passed

    def past(self, end: End, open_marks: list[int]) -> "Position":
        """Ends come in order, so a lower mark that is no longer open has no more."""
        frontier = max(self.frontier, end)
        pending = {mark: 0 for mark in open_marks if mark < frontier.mark}
        pending |= {mark: seq for mark, seq in self.pending if mark > end.mark}
        if end < frontier:
            pending[end.mark] = end.seq
        return self._replace(frontier=frontier, pending=tuple(pending.items()))


class EndOrder(ABC):
    """Use it within a snapshot."""

    engine: ClassVar[str]

    def __init__(self, db: Connection) -> None:
        self._db = db

    @abstractmethod
    def beginning(self) -> Position: ...

    @abstractmethod
    def now(self) -> Position:
        """After every end that the snapshot sees."""

    @abstractmethod
    def knows(self, position: Position) -> bool:
        """Whether the position is one in this log."""

    def is_same_log(self, position: Position) -> bool:
        """As it was when the position was taken, though it may have lost its last commits."""
        return True

    @abstractmethod
    def after(self, position: Position, limit: int) -> list[tuple[End, Position]]:
        """The next ends, each with the position that follows it."""


def end_order(db: Connection) -> EndOrder:
    return _SqliteEndOrder(db) if db.engine == "sqlite" else _PostgresEndOrder(db)


class _SqliteEndOrder(EndOrder):
    """A mark is an id in the table `ending`. There is one writer at a time, so none is ever open.

    But a cursor that was taken before the log had that table can hold some: the requests that were running then.
    """

    engine = "SQLite"
    _ENDS = "SELECT ending.id, seq, request.id FROM ending CROSS JOIN request WHERE seq = ending.request"
    _IS_CORRECTED = """EXISTS (
        SELECT 1 FROM ending AS later WHERE later.is_correction AND later.request = seq AND later.id > ending.id
    )"""
    _NEXT = f"{_ENDS} AND ending.id {{}} AND NOT {_IS_CORRECTED} ORDER BY 1 LIMIT :limit"

    def beginning(self) -> Position:
        return Position(self.engine)

    def now(self) -> Position:
        return Position(self.engine, frontier=End(self._db.value("SELECT coalesce(max(id), 0) FROM ending"), 0))

    def knows(self, position: Position) -> bool:
        mark, seq, _ = position.frontier
        for found in self._db.rows(f"{self._ENDS} AND ending.id = :mark", mark=mark):
            return _end(*found) == position.frontier
        was_pruned = "SELECT seq >= :seq AND :seq NOT IN (SELECT seq FROM request) FROM pruned"
        return mark <= self.now().frontier.mark and bool(self._db.value(was_pruned, seq=seq))

    def after(self, position: Position, limit: int) -> list[tuple[End, Position]]:
        values = {"pending": [mark for mark, seq in position.pending if not seq], "mark": position.frontier.mark}
        ends = [
            _end(*found)
            for which in ("IN :pending", "> :mark")
            for found in self._db.rows(self._NEXT.format(which), **values, limit=limit)
        ]
        return [(end, position := position.past(end, [])) for end in ends[:limit]]


class _PostgresEndOrder(EndOrder):
    """A mark is the transaction that ended or last corrected a request, and is open until that has committed.

    Rows that came from elsewhere have the mark 0: those of `copy-log` name no transaction, and those of a dump can name
    one that is yet to come here. A promoted replica gives the numbers of the transactions that it lacks again, so a
    position notes the database's latest restart.
    """

    engine = "PostgreSQL"
    _NEXT_TRANSACTION = "pg_snapshot_xmax(pg_current_snapshot())"
    _LAST_RESTORED = f"""
        SELECT coalesce(max(seq + 0), 0) FROM request
        WHERE ended_in >= {_NEXT_TRANSACTION} OR corrected_in >= {_NEXT_TRANSACTION}
    """
    _RESTARTS_SINCE = "SELECT max(number), min(first_transaction) FROM restart WHERE number > :known"
    _HAS_ENDED_HERE = "(seq > :last_restored OR xmin = coalesce(corrected_in, ended_in)::xid)"
    _FROM_ELSEWHERE = f"""
        SELECT 0, seq, id FROM request
        WHERE seq > :seq AND outcome <> 'running' AND (ended_in IS NULL OR NOT {_HAS_ENDED_HERE})
        ORDER BY seq LIMIT :limit
    """

    def beginning(self) -> Position:
        restart = self._db.value("SELECT coalesce(max(number), 0) FROM restart")
        return Position(self.engine, (self._identity(), self._db.value(self._LAST_RESTORED), restart))

    def now(self) -> Position:
        return self.beginning().past(End(self._next_mark(), 0), self._open_marks())

    def knows(self, position: Position) -> bool:
        mark, seq, checksum = self._rewound(position).frontier
        found = self._db.rows("SELECT id FROM request WHERE seq = :seq", seq=seq)
        is_same_request = all(_checksum(id) == checksum for (id,) in found)  # unless it has been pruned
        return self.is_same_log(position) and mark < self._next_mark() and is_same_request

    def is_same_log(self, position: Position) -> bool:
        return position.origin[0] == self._identity()

    def after(self, position: Position, limit: int) -> list[tuple[End, Position]]:
        position = self._rewound(position)
        open_marks, frontier = self._open_marks(), position.frontier[:2]
        searches = [(self._marked("="), start) for start in position.pending if start[0] not in open_marks]
        if position.frontier.mark == 0:
            searches.append((self._FROM_ELSEWHERE, frontier))
        ends = [
            _end(*found)
            for query, (mark, seq) in [*searches, (self._marked(">="), frontier)]
            for found in self._db.rows(query, mark=str(mark), seq=seq, last_restored=position.origin[1], limit=limit)
        ]
        return [(end, position := position.past(end, open_marks)) for end in sorted(ends)[:limit]]

    def _rewound(self, position: Position) -> Position:
        """To before the first end since a restart. All that it had passed beyond that has been lost."""
        identity, last_restored, known_restart, *_ = *position.origin, 0  # the cursors of 0.2.0 name no restart
        ((restart, mark),) = self._db.rows(self._RESTARTS_SINCE, known=known_restart)
        if restart is None:
            return position
        pending = tuple(start for start in position.pending if start[0] < mark)
        return Position(self.engine, (identity, last_restored, restart), min(position.frontier, End(mark, 0)), pending)

    def _marked(self, comparison: str) -> str:
        return " UNION ALL ".join(
            f"""(
                SELECT {column}::text::bigint, seq, id FROM request
                WHERE {column} {comparison} :mark AND ({column} > :mark OR seq > :seq)
                    AND {is_latest} AND {self._HAS_ENDED_HERE}
                ORDER BY request.{column}, seq LIMIT :limit
            )"""
            for column, is_latest in (("ended_in", "corrected_in IS NULL"), ("corrected_in", "true"))
        )

    def _next_mark(self) -> int:
        return int(self._db.value(f"SELECT {self._NEXT_TRANSACTION}::text"))

    def _open_marks(self) -> list[int]:
        return self._db.numbers("SELECT pg_snapshot_xip(pg_current_snapshot())::text::bigint")

    def _identity(self) -> int:
        """Replicas and `pg_upgrade` keep both this and the marks' meaning. A restored dump keeps neither."""
        query = "SELECT extract(epoch FROM applied_at) || ' ' || xmin::text FROM gateway_migration WHERE number = 1"
        return _checksum(self._db.value(query))


def _end(mark: int, seq: int, request_id: str) -> End:
    return End(mark, seq, _checksum(request_id))


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode())
