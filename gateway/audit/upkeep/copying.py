"""Moves a SQLite log into PostgreSQL, in one transaction: a copy that is interrupted leaves nothing behind.

A table goes to the one of its name, column by column, unless `_reshaped` knows better.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple, cast

from gateway.audit.layout import as_array_layout
from gateway.audit.seal import is_sealed
from gateway.audit.upkeep.deletion import Deleter
from gateway.core.errors import UserError
from gateway.core.jsonio import Json, dumps, loads
from gateway.db.connection import Connection
from gateway.db.sqlite.connection import SqliteConnection

if TYPE_CHECKING:  # its driver is an extra
    from gateway.db.postgres.connection import PostgresConnection

# SQLite's own bookkeeping, and that of alerts, since events get new numbers and would be sent again.
_LEFT_BEHIND = ("run", "pruned", "key_use_noted", "ending", "alert_subscription", "alert_delivery")
_INDEX = "search_"  # a gateway makes it again
_TARGETS = {"team_spend": "spend", "user_spend": "spend"}
_TABLES = r"SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite\_%' ESCAPE '\'"
_COLUMNS = """
    SELECT attname::text, pg_get_serial_sequence(attrelid::regclass::text, attname)
    FROM pg_attribute WHERE attrelid = to_regclass(quote_ident(:table)) AND attnum > 0 AND NOT attisdropped
"""
# The chain still names requests that retention has deleted, so no new one may get the number of one.
_SKIP_DELETED_REQUESTS = """
    SELECT setval('request_seq_seq', max(target)) FROM seal_link WHERE kind <> 'event'
    HAVING max(target) > (SELECT coalesce(max(seq), 0) FROM request)
"""


class Copied(NamedTuple):
    rows: dict[str, int]  # by table
    is_new: bool  # otherwise an earlier run had finished


class Copy:
    """Of the source as of one moment, so it is used within `source.snapshot()`."""

    def __init__(self, source: Connection) -> None:
        assert isinstance(source, SqliteConnection)
        if source.rows("SELECT 1 FROM run"):
            raise UserError(
                f"A gateway is using {source.path}, and its next requests would be left behind. Stop it first."
            )
        self._source = source
        names = [name for (name,) in source.rows(_TABLES) if name not in _LEFT_BEHIND and not name.startswith(_INDEX)]
        self.sizes = {name: size for name in names if (size := _count(source, name))}

    def into(self, db: Connection, node: str, seal_key: str | None, on_progress: Callable[[int], None]) -> Copied:
        """`on_progress` is told how many more rows have been sent."""
        expected: Counter[str] = Counter()
        for name, size in self.sizes.items():
            expected[_TARGETS.get(name, name)] += size
        target = cast("PostgresConnection", db)
        with target.exclusive():
            earlier = target.rows("SELECT detail FROM event WHERE kind = 'copy'")
            if any(_apart_from_events(loads(detail)["rows"]) == _apart_from_events(expected) for (detail,) in earlier):
                return Copied(dict(expected), is_new=False)
            _require_empty(target, list(expected))
            events_before = _count(target, "event")  # a gateway may have been started on it, to try
            for name in self.sizes:
                _insert(target, _TARGETS.get(name, name), self._rows(name, on_progress))
            for name, size in expected.items():
                if (found := _count(target, name) - (events_before if name == "event" else 0)) != size:
                    raise UserError(f"Nothing was copied: {size:,} rows of `{name}` were read, but {found:,} arrived.")
                _advance_sequences(target, name)
                target.execute(f"ANALYZE {_quoted(name)}")
            target.execute(_SKIP_DELETED_REQUESTS)
            Deleter(target, node, seal_key).note_event("copy", {"rows": dict(expected)})
        return Copied(dict(expected), is_new=True)

    def _rows(self, table: str, on_progress: Callable[[int], None]) -> Iterator[Json]:
        has_ids = table == "event" and is_sealed(self._source)  # links name events by number
        for row in self._source.iterate(f"SELECT {'rowid AS id, *' if has_ids else '*'} FROM {_quoted(table)}"):
            yield _reshaped(table, row)
            on_progress(1)


def _apart_from_events(sizes: dict[str, int]) -> dict[str, int]:
    """Each run adds its reading to the source."""
    return {name: size for name, size in sizes.items() if name not in ("event", "event_tag", "seal_link")}


def _require_empty(target: Connection, names: list[str]) -> None:
    if target.living_runs():
        raise UserError(f"Nothing was copied: a gateway is using {target.database}. Stop it first.")
    may_have_rows = set() if "seal" in names else {"event"}  # a seal would take them for added
    for name in sorted({"request", "event", "seal", *names} - may_have_rows):
        if not target.rows(_COLUMNS, table=name):
            raise UserError(f"Nothing was copied: the log has a table `{name}`, for which PostgreSQL's has no place.")
        if target.rows(f"SELECT 1 FROM {_quoted(name)} LIMIT 1"):
            raise UserError(f"Nothing was copied: {target.database} is not empty. Its table `{name}` has rows.")


def _reshaped(table: str, row: Json) -> Json:
    if table == "body":
        layout = as_array_layout(loads(row["fields"]), loads(row["messages"]))
        columns = layout._asdict() | {"fields": dumps(layout.fields).decode()}
        return {"request": row["request"], "rest": row["rest"]} | columns
    if table == "piece" and type(row["json"]) is bytes:  # a gateway died while it stored this ahead of its row
        return row | {"json": row["json"].decode()}
    if table == "spend":
        return _spend(row, "key", row["key_name"], "")
    if table == "team_spend":
        return _spend(row, "team", row["team"], "")
    if table == "user_spend":
        return _spend(row, row["owner"], row["name"], row["user"])
    return row


def _spend(row: Json, owner: str, name: str, user_digest: str) -> Json:
    return {"owner": owner, "name": name, "user_digest": user_digest, "day": row["day"], "cost": row["cost"]}


def _insert(target: "PostgresConnection", table: str, rows: Iterator[Json]) -> None:
    first, known = next(rows), dict(target.rows(_COLUMNS, table=table))
    if missing := [name for name in first if name not in known]:
        raise UserError(f"Nothing was copied: PostgreSQL's `{table}` has no place for the column `{missing[0]}`.")
    columns = ", ".join(map(_quoted, first))
    target.copy_in(f"{_quoted(table)} ({columns})", (list(row.values()) for row in chain([first], rows)))


def _advance_sequences(target: Connection, table: str) -> None:
    for column, sequence in target.rows(_COLUMNS, table=table):
        if sequence:
            target.execute(f"SELECT setval(:name, max({_quoted(column)})) FROM {_quoted(table)}", name=sequence)


def _count(db: Connection, table: str) -> int:
    return int(db.value(f"SELECT count(*) FROM {_quoted(table)}"))


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
