"""Connections for what a request waits for, which runs on the event loop.

They send their statements straight to libpq, since psycopg's own cursors take twice the CPU time for a commit.
A statement that takes locks is written `CALL committed(...)`. The migration that defines it says why.
"""

import asyncio
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult

from gateway.config.postgres_url import PostgresUrl
from gateway.core.alarm import Alarm
from gateway.db.connection import StoreUnavailable
from gateway.db.postgres.connection import NO_ANSWER, store_errors
from gateway.db.postgres.parameters import connection_parameters
from gateway.db.postgres.values import ADAPTERS, storable

_OF_A_REPLICA = (psycopg.errors.ReadOnlySqlTransaction, psycopg.errors.FeatureNotSupported)
_SETUP_SECONDS = 5
_BYTEA, _TEXT = 17, 25  # the types' ids


def is_refusal(error: BaseException) -> bool:
    """Whether the server said that it rolled the statement back. After any other error, it may have committed."""
    state: str | None = getattr(error, "sqlstate", None)
    return state is not None and not state.startswith(("08", "57", "XX"))


class AsyncConnection:
    """A connection for one caller at a time, which is made again when it is next needed after a failure."""

    def __init__(self, url: PostgresUrl, listens_to: Sequence[str] = ()) -> None:
        self.on_notification: Callable[[str], None] = lambda payload: None
        self.on_lost: Callable[[], None] = lambda: None  # called when the server ends it between two statements
        self.sessions = 0  # how often it has connected
        # A pooler may give each transaction another session, so nothing is set for one, and nothing is heard.
        self.is_pooled = False
        self._url = url
        self._listens_to = listens_to
        self._session: _Session | None = None

    async def connected(self) -> "_Session":
        if self._session is None or self._session.is_closed:
            with store_errors():
                self._session = await self._connect()
            self.sessions += 1
        return self._session

    async def fetch_row(self, query: str, *values: Any, seconds: float) -> tuple[Any, ...]:
        """One statement in one round trip. It raises DRIVER_ERRORS, of which `is_refusal` tells what they prove."""
        session = await self.connected()
        try:
            return await session.fetch_row(query, values, seconds)
        except BaseException as error:
            # A server that has become a replica refuses every write, and a new connection may find its successor.
            if not is_refusal(error) or isinstance(error, _OF_A_REPLICA):
                session.close()
            raise

    def close(self) -> None:
        if self._session:
            self._session.close()

    async def _connect(self) -> "_Session":
        session = _Session(await psycopg.AsyncConnection.connect(**connection_parameters(self._url)), self)
        try:
            (pid,) = await session.fetch_row("SELECT pg_backend_pid()", (), _SETUP_SECONDS)
            self.is_pooled = pid != session.libpq.backend_pid  # a pooler greets with a number of its own
            setup = ["SET default_transaction_isolation = 'read committed'", *(f"LISTEN {c}" for c in self._listens_to)]
            for statement in () if self.is_pooled else setup:
                await session.fetch_row(statement, (), _SETUP_SECONDS)
        except BaseException:
            session.close()
            raise
        return session


class _Session:
    def __init__(self, driver: psycopg.AsyncConnection[Any], owner: AsyncConnection) -> None:
        self.is_closed = False
        self.libpq = driver.pgconn
        self._driver = driver
        self._owner = owner
        self._loader = Transformer(ADAPTERS)
        self._loop = asyncio.get_running_loop()
        self._alarm = Alarm(self._loop, self._give_up)  # cheaper than a timeout for each statement
        self._answer: asyncio.Future[PGresult] | None = None
        self._result: PGresult | None = None
        self._socket = os.dup(self.libpq.socket)  # libpq closes its own without telling the event loop
        self._loop.add_reader(self._socket, self._read)

    async def fetch_row(self, query: str, values: Sequence[Any], seconds: float) -> tuple[Any, ...]:
        formats = [Format.BINARY if value and type(value) in (bytes, list) else Format.TEXT for value in values]
        self.libpq.send_query_params(query.encode(), list(map(_encoded, values)), None, formats, Format.BINARY)
        if self.libpq.flush():
            self._loop.add_writer(self._socket, self._write)
        self._alarm.set(self._loop.time() + seconds)
        self._answer = self._loop.create_future()
        try:
            result = await self._answer
        finally:
            self._answer = self._result = None
        if result.status == ExecStatus.FATAL_ERROR:
            raise error_from_result(result)
        if not result.ntuples:
            return ()
        self._loader.set_pgresult(result)
        return self._loader.load_row(0, tuple)

    def close(self) -> None:
        self._fail(StoreUnavailable("the connection was closed"))

    def _write(self) -> None:
        try:
            if not self.libpq.flush():
                self._loop.remove_writer(self._socket)
        except psycopg.Error as error:
            self._fail(error)

    def _read(self) -> None:
        libpq, answer = self.libpq, self._answer
        try:
            libpq.consume_input()
        except psycopg.Error as error:
            self._fail(error)
            if answer is None:
                self._owner.on_lost()
            return
        while answer and not answer.done() and not libpq.is_busy():
            if result := libpq.get_result():
                self._result = result
            elif self._result:
                answer.set_result(self._result)
        while notification := libpq.notifies():
            self._owner.on_notification(notification.extra.decode(errors="replace"))

    def _give_up(self) -> None:
        if self._answer:
            self._fail(TimeoutError(NO_ANSWER))

    def _fail(self, error: Exception) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_exception(error)
        if not self.is_closed:
            self.is_closed = True
            self._alarm.close()
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            os.close(self._socket)
            self.libpq.finish()


def _encoded(value: Any) -> bytes | None:
    """A value has no type until the query gives it one. A list is of bytes, or of texts."""
    if type(value) is not list:
        return value if value is None or type(value) is bytes else storable(str(value)).encode()
    if not value:
        return b"{}"
    is_text = type(value[0]) is str
    parts = [struct.pack("!5i", 1, 0, _TEXT if is_text else _BYTEA, len(value), 1)]
    for item in map(str.encode, value) if is_text else value:
        parts += len(item).to_bytes(4), item
    return b"".join(parts)
