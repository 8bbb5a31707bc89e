"""Runs an operator's own SQL, which may read anything and write nothing."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from typing import Any

import psycopg
from psycopg import errors

from gateway.core.errors import UserError
from gateway.core.jsonio import dumps
from gateway.db.connection import QueryResult

_READ_ONLY = "`gateway sql` is read-only. To delete, use `gateway prune` or `gateway erase`."
_HINTS: dict[type[psycopg.Error], str] = {
    errors.UndefinedTable: ". `gateway sql --help` names the views.",
    errors.UntranslatableCharacter: (
        ". A request has NUL in its JSON. Write without_nul(request_json) in place of request_json."
    ),
}
_BATCH_ROWS = 200


def run_read_only(driver: psycopg.Connection[tuple[Any, ...]], query: str) -> QueryResult:
    """Within a read-only transaction. As a prepared statement, the query cannot be followed by another."""
    if "\0" in query:
        raise UserError("The query failed: it holds a NUL character")
    with _explained():
        prepared = driver.pgconn.prepare(b"", query.encode())
        if prepared.error_message:
            raise errors.error_from_result(prepared)
        described = driver.pgconn.describe_prepared(b"")
        # COPY, DO, SET and the like have no columns, and a read-only transaction lets some of them through.
        if not (columns := [(described.fname(place) or b"").decode() for place in range(described.nfields)]):
            raise UserError(f"That is not a query. {_READ_ONLY}")
        found = driver.cursor().stream(query, size=_BATCH_ROWS)
        first = next(found, None)  # so that an error comes before the header

    def rows() -> Iterator[Sequence[Any]]:
        with _explained():
            for row in () if first is None else itertools.chain([first], found):
                yield [_printable(value) for value in row]

    return QueryResult(columns, rows())


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (errors.ReadOnlySqlTransaction, errors.ObjectNotInPrerequisiteState):
        raise UserError(_READ_ONLY) from None
    except psycopg.Error as error:
        if isinstance(error, psycopg.DataError) and error.sqlstate is None:
            raise UserError(f"The query failed, since a value cannot be read: {error}. Cast it to text.") from None
        hint = _HINTS.get(type(error), "")
        raise UserError(f"The query failed: {error.diag.message_primary or error}{hint}") from None


def _printable(value: Any) -> Any:
    """Numbers, text and bytes, which every format can write."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, datetime):
        return value.replace(tzinfo=None).isoformat(" ", "microseconds")
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == value.to_integral_value() else float(value)
    if isinstance(value, list | tuple):
        return dumps(_nested(value)).decode()
    return str(value)


def _nested(value: Any) -> Any:
    return [_nested(item) for item in value] if isinstance(value, list | tuple) else _printable(value)
