"""Connections for what a request waits for, which runs on the event loop.

Their driver is asyncpg. One commit of a 1 KB request took 80 microseconds of the client's CPU time with it, 170 with
psycopg 3 on the event loop, and 210 with psycopg on a thread.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import asyncpg

from gateway.config.postgres_url import PostgresUrl
from gateway.core.alarm import Alarm
from gateway.db.connection import StoreError, StoreUnavailable
from gateway.db.postgres.connection import BAD_VALUE, CONNECT_SECONDS

if TYPE_CHECKING:
    Connection = asyncpg.Connection[asyncpg.Record]
else:
    Connection = asyncpg.Connection

DRIVER_ERRORS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)
_OF_A_REPLICA = (asyncpg.ReadOnlySQLTransactionError, asyncpg.FeatureNotSupportedError)


async def connect(url: PostgresUrl) -> Connection:
    """It sets nothing for the session, so a pooler may give each transaction another server connection."""
    try:
        settings = {"application_name": "llm-audit-gateway"}
        return await asyncpg.connect(url.reveal(), timeout=CONNECT_SECONDS, server_settings=settings)
    except ValueError:
        raise StoreUnavailable("the URL has a part that is not valid") from None  # the driver's words can quote it
    except DRIVER_ERRORS as error:
        # The driver has one timeout for all hosts, so it never gets past one whose machine is dead.
        others = url.without_first_host() if isinstance(error, TimeoutError) else None
        if others is None:
            raise as_store_error(error) from None
    return await connect(others)


def as_store_error(error: Exception) -> StoreError:
    """Without the server's `DETAIL`, which can quote a row."""
    if isinstance(error, asyncpg.PostgresError):
        kind = StoreError if error.sqlstate.startswith(BAD_VALUE) else StoreUnavailable
        return kind(error.args[0])
    return StoreUnavailable("the database did not answer in time" if isinstance(error, TimeoutError) else str(error))


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except DRIVER_ERRORS as error:
        raise as_store_error(error) from None


class AsyncConnection:
    """A connection for one caller at a time, which is made again when it is next needed after a failure."""

    def __init__(self, url: PostgresUrl) -> None:
        self._url = url
        self._connection: Connection | None = None
        self._alarm: Alarm | None = None  # cheaper than a timeout for each statement
        self._is_waiting = False

    async def connected(self) -> Connection:
        if self._connection is None or self._connection.is_closed():
            self._connection = await connect(self._url)
        return self._connection

    async def fetch_row(self, query: str, *values: Any, seconds: float) -> asyncpg.Record:
        """One statement in one round trip. It raises DRIVER_ERRORS, of which `is_refusal` tells what they prove."""
        connection, loop = await self.connected(), asyncio.get_running_loop()
        self._alarm = self._alarm or Alarm(loop, self._give_up)
        self._alarm.set(loop.time() + seconds)
        self._is_waiting = True
        try:
            (row,) = await connection.fetch(query, *values)
        except BaseException as error:
            if not self._is_waiting and isinstance(error, Exception):
                raise TimeoutError from None
            # A server that has become a replica refuses every write, and a new connection may find its successor.
            if not is_refusal(error) or isinstance(error, _OF_A_REPLICA):
                self.close()
            raise
        finally:
            self._is_waiting = False
        return row

    def close(self) -> None:
        if self._alarm:
            self._alarm.close()
            self._alarm = None
        if self._connection:
            self._connection.terminate()
            self._connection = None

    def _give_up(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            self.close()  # which fails the statement


def is_refusal(error: BaseException) -> bool:
    """Whether the server said that it rolled the statement back. After any other error, it may have committed."""
    return isinstance(error, asyncpg.PostgresError) and not error.sqlstate.startswith(("08", "57", "XX"))
