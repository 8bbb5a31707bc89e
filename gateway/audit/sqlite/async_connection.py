"""Reads inside the server, through aiosqlite."""

import asyncio
import sqlite3
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import aiosqlite

from gateway.audit.sqlite.connection import STEPS_BETWEEN_CHECKS
from gateway.audit.sqlite.database import open_for_reading, store_errors
from gateway.audit.sqlite.reading import SqliteReader

T = TypeVar("T")


class AsyncConnection:
    def __init__(self, connection: aiosqlite.Connection, is_unwanted: threading.Event) -> None:
        self._connection = connection
        self._is_unwanted = is_unwanted
        connection.row_factory = sqlite3.Row

    @property
    def in_transaction(self) -> bool:
        return self._connection.in_transaction

    async def fetch(self, query: str, values: Any = ()) -> list[sqlite3.Row]:
        try:
            return list(await self._connection.execute_fetchall(query, values))
        except asyncio.CancelledError:
            # aiosqlite would let the query run on. Its `interrupt` misses one that has not quite started.
            self._is_unwanted.set()
            raise

    async def define(self, name: str, arguments: int, function: Callable[..., Any]) -> None:
        await self._connection.create_function(name, arguments, function, deterministic=True)

    async def compute(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


@asynccontextmanager
async def open_reader(database: Path) -> AsyncIterator[SqliteReader]:
    is_unwanted = threading.Event()
    with store_errors():
        async with aiosqlite.Connection(partial(open_for_reading, database), iter_chunk_size=64) as connection:
            await connection.set_progress_handler(is_unwanted.is_set, STEPS_BETWEEN_CHECKS)
            yield SqliteReader(AsyncConnection(connection, is_unwanted))
