"""Keeps the daily totals of the requests that retention deletes, so that `usage` does not shrink."""

from gateway.audit.reading.usage import KEPT_BY, TOTALS, TOTALS_EVENT, Sums, grouped, kept_events
from gateway.audit.upkeep.deletion import Deleter
from gateway.core.jsonio import Json
from gateway.db.connection import ByEngine, Connection

_ROWS_PER_EVENT = 500  # since each batch writes its event again
_SERVED = "SELECT DISTINCT model, upstream_model FROM request WHERE outcome = 'ok' OR cost IS NOT NULL"
_MODEL_NAMES = ("model", "upstream_model")
_BY = (*KEPT_BY, "id")
# A gateway that was only frozen ends these, or repeats its last commit. They are kept one by one, with their ids.
_MAY_BE_WRITTEN_AGAIN = ByEngine(
    sqlite="false", postgres="outcome = 'interrupted' OR (run, batch) IN (SELECT run, batch FROM run_progress)"
)


class KeptTotals:
    """They are never read back to be added to, which would put a changed figure under the seal."""

    def __init__(self, db: Connection, node: str, seal_key: str | None) -> None:
        """Reads every request, so it is made outside a transaction."""
        self._served = {name for names in db.rows(_SERVED) for name in names}
        oldest = db.value("SELECT min(started_at) FROM request")  # no earlier event can name one that is here
        self._kept_ids = {row["id"] for rows in kept_events(db, since=oldest) for row in rows}
        self._db = db
        self._node = node
        self._seal_key = seal_key
        self._through = ""  # when the latest of the deleted requests began
        self._begin_event()

    def add(self, seqs: list[int]) -> None:
        """In the transaction that deletes them, so that each request is counted once, whoever else is pruning."""
        if len(self._sums.groups) >= _ROWS_PER_EVENT:
            self._begin_event()
        db = self._db
        query = f"SELECT id, started_at, {db.spell(_MAY_BE_WRITTEN_AGAIN)} FROM request WHERE seq IN :seqs"
        if not (requests := db.rows(query, seqs=seqs)):
            return
        self._through = max(self._through, *(started_at for _, started_at, _ in requests))
        ids = {id: id for id, _, may_be_written_again in requests if may_be_written_again or id in self._kept_ids}
        for row in grouped(db, _BY if ids else KEPT_BY, "seq IN :seqs", {"seqs": seqs}):
            self._sums.add([self._without_unserved(row) | {"id": ids.get(row.get("id"))}])
        rows = [[*names, *sums.values()] for names, sums in self._sums.groups.items()]
        self._deleter.note_event(TOTALS_EVENT, {"through": self._through, "columns": [*_BY, *TOTALS], "rows": rows})

    def _without_unserved(self, row: Json) -> Json:
        """A name that no upstream has served can be any text of a client's, and these totals are kept for good."""
        return row | {name: None for name in _MODEL_NAMES if row[name] not in self._served and row["cost"] is None}

    def _begin_event(self) -> None:
        self._deleter = Deleter(self._db, self._node, self._seal_key)
        self._sums = Sums(_BY)
