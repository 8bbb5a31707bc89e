"""Runs an operator's own SQL, which may read anything and write nothing."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

import asyncpg

from gateway.audit.postgres.session import BlockingSession
from gateway.audit.postgres.values import as_timestamp
from gateway.audit.store import QueryResult
from gateway.core.errors import UserError
from gateway.core.jsonio import dumps

_READ_ONLY = "`gateway sql` is read-only. To delete, use `gateway prune` or `gateway erase`."
# The query is a prepared statement, and so cannot be followed by another. The transaction is never committed.
_BEGIN = "BEGIN READ ONLY; SET LOCAL timezone = 'UTC'"
_BATCH_ROWS = 200


def run_read_only(session: BlockingSession, query: str) -> QueryResult:
    async def start() -> tuple[list[str], Any]:
        statement = await session.connection.prepare(query)
        # COPY, DO, SET and the like have no columns, and a read-only transaction lets some of them through.
        if not (columns := [attribute.name for attribute in statement.get_attributes()]):
            raise UserError(f"That is not a query. {_READ_ONLY}")
        return columns, await statement.cursor()

    def rows() -> Iterator[Sequence[Any]]:
        batch = first
        while batch:
            yield from ([_printable(value) for value in row] for row in batch)
            batch = session.wait(_explained(cursor.fetch(_BATCH_ROWS)))

    if "\0" in query:
        raise UserError("The query failed: it holds a NUL character")
    session.execute(_BEGIN)
    columns, cursor = session.wait(_explained(start()))
    first = session.wait(_explained(cursor.fetch(_BATCH_ROWS)))  # so that an error comes before the header
    return QueryResult(columns, rows())


async def _explained(work: Any) -> Any:
    try:
        return await work
    except (asyncpg.ReadOnlySQLTransactionError, asyncpg.ObjectNotInPrerequisiteStateError):
        raise UserError(_READ_ONLY) from None
    except asyncpg.UndefinedTableError as error:
        hint = "The views are requests, attempts, messages and events."
        raise UserError(f"The query failed: {error.args[0]}. {hint}") from None
    except asyncpg.UntranslatableCharacterError as error:
        hint = "A request has NUL in its JSON. Write without_nul(request_json) in place of request_json."
        raise UserError(f"The query failed: {error.args[0]}. {hint}") from None
    except asyncpg.PostgresError as error:
        raise UserError(f"The query failed: {error.args[0]}") from None
    except (ValueError, OverflowError) as error:
        raise UserError(f"The query failed, since a value cannot be read: {error}. Cast it to text.") from None


def _printable(value: Any) -> Any:
    """Numbers, text and bytes, which every format can write."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, datetime):
        return as_timestamp(value)
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == value.to_integral_value() else float(value)
    if isinstance(value, list | tuple | asyncpg.Record):
        return dumps(_nested(value)).decode()
    return str(value)


def _nested(value: Any) -> Any:
    return [_nested(item) for item in value] if isinstance(value, list | tuple | asyncpg.Record) else _printable(value)
