"""What a read runs on. Each query is written once, as a coroutine, for the server and the commands alike."""

import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeVar

from gateway.audit.sqlite.database import open_for_reading, store_errors
from gateway.core.jsonio import Json, loads

T = TypeVar("T")

STEPS_BETWEEN_CHECKS = 1_000_000  # of a long query, for whether it is still wanted


class Connection(Protocol):
    @property
    def in_transaction(self) -> bool: ...

    async def fetch(self, query: str, values: Any = ()) -> list[sqlite3.Row]: ...

    async def define(self, name: str, arguments: int, function: Callable[..., Any]) -> None:
        """Make a deterministic function available to queries."""

    async def compute(self, work: Callable[[], T]) -> T:
        """Run Python code that would hold up an event loop."""

    async def sleep(self, seconds: float) -> None: ...


class BlockingConnection:
    """For commands, which start sooner without asyncio. Nothing here ever suspends."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        connection.row_factory = sqlite3.Row

    @property
    def in_transaction(self) -> bool:
        return self._connection.in_transaction

    async def fetch(self, query: str, values: Any = ()) -> list[sqlite3.Row]:
        return self._connection.execute(query, values).fetchall()

    async def define(self, name: str, arguments: int, function: Callable[..., Any]) -> None:
        self._connection.create_function(name, arguments, function, deterministic=True)

    async def compute(self, work: Callable[[], T]) -> T:
        return work()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


@contextmanager
def open_for_command(database: Path) -> Iterator[sqlite3.Connection]:
    """Python handles Ctrl-C only while it runs Python code, so a long query is made to run some now and then."""
    with store_errors(), closing(open_for_reading(database)) as connection:
        connection.set_progress_handler(lambda: None, STEPS_BETWEEN_CHECKS)
        try:
            yield connection
        except sqlite3.OperationalError as error:
            if str(error) == "interrupted":
                raise KeyboardInterrupt from None
            raise


@asynccontextmanager
async def snapshot(connection: Connection) -> AsyncIterator[None]:
    """Several reads that see the same state."""
    await connection.fetch("BEGIN")
    try:
        yield
    finally:
        if connection.in_transaction:
            await connection.fetch("ROLLBACK")


async def fetch_numbers(connection: Connection, query: str, values: Any = ()) -> list[int]:
    """The only column of a query, lowest first. It crosses as one JSON value, since there may be millions."""
    ((found,),) = await connection.fetch(f"WITH q(n) AS ({query}) SELECT json_group_array(n) FROM q", values)
    return sorted(loads(found))


async def fetch_objects(connection: Connection, query: str, values: Any = ()) -> list[Json]:
    rows = await connection.fetch(query, values)
    names = rows[0].keys() if rows else []
    return [dict(zip(names, row, strict=True)) for row in rows]
