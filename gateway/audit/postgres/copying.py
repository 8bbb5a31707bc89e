"""Takes in a SQLite log, in one transaction: a copy that is interrupted leaves nothing, and can simply be run again.

A table goes to the one of its name, column by column, unless `_reshaped` knows better.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from gateway.audit.postgres.batch import as_array, lay_out
from gateway.audit.postgres.deletion import Deleter
from gateway.audit.postgres.schema import migrate
from gateway.audit.postgres.session import BlockingSession, open_blocking_session
from gateway.audit.postgres.values import storable
from gateway.audit.store import Copied, Table
from gateway.config.postgres_url import PostgresUrl
from gateway.core.errors import UserError
from gateway.core.jsonio import Json, dumps, loads

_TARGETS = {"team_spend": "spend", "user_spend": "spend"}
_COLUMNS = """
    SELECT attname, format_type(atttypid, NULL), pg_get_serial_sequence(attrelid::regclass::text, attname)
    FROM pg_attribute WHERE attrelid = to_regclass(quote_ident($1)) AND attnum > 0 AND NOT attisdropped
"""
# The lock is that of migrations, so a gateway or another copy that starts meanwhile waits.
_BEGIN = """
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL timezone = 'UTC';
    SELECT pg_advisory_xact_lock(1280068935, 0)
"""
# The chain still names requests that retention has deleted, so no new one may get the number of one.
_SKIP_DELETED_REQUESTS = """
    SELECT setval('request_seq_seq', max(target)) FROM seal_link WHERE kind <> 'event'
    HAVING max(target) > (SELECT coalesce(max(seq), 0) FROM request)
"""


def copy_into(
    url: PostgresUrl, tables: list[Table], node: str, on_progress: Callable[[int], None], seal_key: str | None = None
) -> Copied:
    """`on_progress` is told how many more rows have been sent."""
    tables = [table for table in tables if table.size]
    expected: Counter[str] = Counter()
    for table in tables:
        expected[_TARGETS.get(table.name, table.name)] += table.size
    with open_blocking_session(url, prepare=migrate) as session:
        session.execute(_BEGIN)
        earlier = session.rows("SELECT detail FROM event WHERE kind = 'copy'")
        if any(loads(detail)["rows"] == expected for (detail,) in earlier):
            return Copied(dict(expected), is_new=False)
        _require_empty(session, url, list(expected))
        events_before = _count(session, "event")  # a gateway may have been started on it, to try
        for table in tables:
            for rows in table.batches:
                _insert(session, _TARGETS.get(table.name, table.name), [_reshaped(table.name, row) for row in rows])
                on_progress(len(rows))
        for name, size in expected.items():
            if (found := _count(session, name) - (events_before if name == "event" else 0)) != size:
                raise UserError(f"Nothing was copied: {size:,} rows of `{name}` were read, but {found:,} arrived.")
            _advance_sequences(session, name)
            session.execute(f"ANALYZE {_quoted(name)}")
        session.execute(_SKIP_DELETED_REQUESTS)
        Deleter(session, seal_key).add_event(node, "copy", {"rows": dict(expected)})
        session.execute("COMMIT")
    return Copied(dict(expected), is_new=True)


def _require_empty(session: BlockingSession, url: PostgresUrl, names: list[str]) -> None:
    if session.value("SELECT EXISTS (SELECT FROM run WHERE renewed_at > now() - lease_length())"):
        raise UserError(f"Nothing was copied: a gateway is using {url}. Stop it first.")
    may_have_rows = set() if "seal" in names else {"event"}  # a seal would take them for added
    for name in sorted({"request", "event", "seal", *names} - may_have_rows):
        if not session.rows(_COLUMNS, name):
            raise UserError(f"Nothing was copied: the log has a table `{name}`, for which PostgreSQL's has no place.")
        if session.value(f"SELECT EXISTS (SELECT FROM {_quoted(name)})"):
            raise UserError(f"Nothing was copied: {url} is not empty. Its table `{name}` has rows.")


def _reshaped(table: str, row: Json) -> Json:
    if table == "body":
        layout = lay_out(loads(row["fields"]), loads(row["messages"]))
        columns = {"pieces": as_array(layout.pieces), "fields": dumps(layout.fields).decode()}
        return {"request": row["request"], "rest": row["rest"]} | layout._asdict() | columns
    if table == "spend":
        return _spend(row, "key", row["key_name"], "")
    if table == "team_spend":
        return _spend(row, "team", row["team"], "")
    if table == "user_spend":
        return _spend(row, row["owner"], row["name"], row["user"])
    return row


def _spend(row: Json, owner: str, name: str, user_digest: str) -> Json:
    return {"owner": owner, "name": name, "user_digest": user_digest, "day": row["day"], "cost": row["cost"]}


def _insert(session: BlockingSession, table: str, rows: Sequence[Json]) -> None:
    """Values cross as text, which PostgreSQL reads as each column's type."""
    types = {name: kind for name, kind, _ in session.rows(_COLUMNS, table)}
    names = list(rows[0])
    if missing := [name for name in names if name not in types]:
        raise UserError(f"Nothing was copied: PostgreSQL's `{table}` has no place for the column `{missing[0]}`.")
    columns = ", ".join(map(_quoted, names))
    typed = ", ".join(f"{_quoted(name)}::{types[name]}" for name in names)
    arrays = ", ".join(f"${number}::text[]" for number in range(1, len(names) + 1))
    session.execute(
        f"INSERT INTO {_quoted(table)} ({columns}) OVERRIDING SYSTEM VALUE"
        f" SELECT {typed} FROM unnest({arrays}) AS sent ({columns})",
        *([_as_text(row[name]) for row in rows] for name in names),
    )


def _as_text(value: Any) -> str | None:
    if value is None:
        return None
    return rf"\x{value.hex()}" if type(value) is bytes else storable(str(value))


def _advance_sequences(session: BlockingSession, table: str) -> None:
    for column, _, sequence in session.rows(_COLUMNS, table):
        if sequence:
            query = f"SELECT setval($1::text::regclass, max({_quoted(column)})) FROM {_quoted(table)}"
            session.execute(query, sequence)


def _count(session: BlockingSession, table: str) -> int:
    return int(session.value(f"SELECT count(*) FROM {_quoted(table)}"))


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
