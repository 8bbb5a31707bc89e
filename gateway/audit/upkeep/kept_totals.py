"""Keeps the daily totals of the requests that retention deletes, so that `usage` does not shrink."""

from gateway.audit.reading.usage import KEPT_BY, KEPT_TOTALS, TOTALS, Sums, grouped
from gateway.audit.upkeep.deletion import Deleter
from gateway.core.jsonio import Json
from gateway.db.connection import Connection

_ROWS_PER_EVENT = 500  # since each batch writes its event again
_SERVED = "SELECT DISTINCT model, upstream_model FROM request WHERE outcome = 'ok' OR cost IS NOT NULL"
_MODEL_NAMES = ("model", "upstream_model")


class KeptTotals:
    """They are never read back to be added to, which would put a changed figure under the seal."""

    def __init__(self, db: Connection, node: str, seal_key: str | None) -> None:
        """Reads every request, so it is made outside a transaction."""
        self._served = {name for names in db.rows(_SERVED) for name in names}
        self._db = db
        self._node = node
        self._seal_key = seal_key
        self._through = ""  # when the latest of the deleted requests began
        self._begin_event()

    def add(self, seqs: list[int]) -> None:
        """In the transaction that deletes them, so that each request is counted once, whoever else is pruning."""
        if len(self._sums.groups) >= _ROWS_PER_EVENT:
            self._begin_event()
        if latest := self._db.value("SELECT max(started_at) FROM request WHERE seq IN :seqs", seqs=seqs):
            self._through = max(self._through, latest)
            self._sums.add(map(self._without_unserved, grouped(self._db, KEPT_BY, "seq IN :seqs", {"seqs": seqs})))
            rows = [[*names, *sums.values()] for names, sums in self._sums.groups.items()]
            detail = {"through": self._through, "columns": [*KEPT_BY, *TOTALS], "rows": rows}
            self._deleter.note_event(KEPT_TOTALS, detail)

    def _without_unserved(self, row: Json) -> Json:
        """A name that no upstream has served can be any text of a client's, and these totals are kept for good."""
        return row | {name: None for name in _MODEL_NAMES if row[name] not in self._served and row["cost"] is None}

    def _begin_event(self) -> None:
        self._deleter = Deleter(self._db, self._node, self._seal_key)
        self._sums = Sums(KEPT_BY)
