"""What reads and upkeep run on. Each query is written once, as a coroutine, for the server and the commands alike."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Protocol, TypeVar

import asyncpg

from gateway.audit.postgres.connection import DRIVER_ERRORS, Connection, connect, store_errors
from gateway.audit.postgres.schema import require_current
from gateway.audit.store import StoreError
from gateway.config.postgres_url import PostgresUrl

T = TypeVar("T")

_CLOSE_SECONDS = 2
_STOP_CHECK_SECONDS = 0.1


class Session(Protocol):
    @property
    def in_transaction(self) -> bool: ...

    async def fetch(self, query: str, *values: Any) -> list[asyncpg.Record]: ...

    async def compute(self, work: Callable[[], T]) -> T:
        """Run Python code that would hold up an event loop."""

    async def sleep(self, seconds: float) -> None: ...


class AsyncSession:
    """For the server. Cancelling a read stops its query."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def in_transaction(self) -> bool:
        return self._connection.is_in_transaction()

    async def fetch(self, query: str, *values: Any) -> list[asyncpg.Record]:
        with store_errors():
            return await self._connection.fetch(query, *values)

    async def compute(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class BlockingSession:
    """For commands and threads. It has an event loop of its own, and nothing here ever suspends."""

    def __init__(self, url: PostgresUrl, runner: asyncio.Runner, stop: threading.Event | None) -> None:
        self._runner = runner
        self._stop = stop or threading.Event()
        self.connection = self.wait(connect(url))

    @property
    def in_transaction(self) -> bool:
        return self.connection.is_in_transaction()

    def wait(self, work: Awaitable[T]) -> T:
        """Ctrl-C and `stop` end the work, and the query with it."""

        async def unless_stopped() -> T:
            task = asyncio.ensure_future(work)
            try:
                while not task.done():
                    if self._stop.is_set():
                        raise StoreError("stopped")
                    await asyncio.wait([task], timeout=_STOP_CHECK_SECONDS)
                return task.result()
            finally:
                if task.cancel():
                    await asyncio.wait([task])

        with store_errors():
            return self._runner.run(unless_stopped())

    def rows(self, query: str, *values: Any) -> list[asyncpg.Record]:
        return self.wait(self.connection.fetch(query, *values))

    def value(self, query: str, *values: Any) -> Any:
        return self.wait(self.connection.fetchval(query, *values))

    def execute(self, query: str, *values: Any) -> str:
        """Returns the server's summary, such as `DELETE 3`."""
        return self.wait(self.connection.execute(query, *values))

    def pause(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise StoreError("stopped")

    async def fetch(self, query: str, *values: Any) -> list[asyncpg.Record]:
        return self.rows(query, *values)

    async def compute(self, work: Callable[[], T]) -> T:
        return work()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


@asynccontextmanager
async def open_session(url: PostgresUrl) -> AsyncIterator[AsyncSession]:
    connection = await connect(url)
    try:
        with store_errors():
            await require_current(connection, url)
        yield AsyncSession(connection)
    finally:
        await _close(connection)


@contextmanager
def open_blocking_session(
    url: PostgresUrl,
    stop: threading.Event | None = None,
    prepare: Callable[[Connection, PostgresUrl], Awaitable[None]] = require_current,
) -> Iterator[BlockingSession]:
    """A transaction that an error leaves open is rolled back when the session ends."""
    with asyncio.Runner() as runner:
        session = BlockingSession(url, runner, stop)
        try:
            session.wait(prepare(session.connection, url))
            yield session
        finally:
            runner.run(_close(session.connection))


@asynccontextmanager
async def snapshot(session: Session) -> AsyncIterator[None]:
    """Several reads that see the same state. After an error, the session can only be closed."""
    await session.fetch("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
    yield
    await session.fetch("COMMIT")


async def _close(connection: Connection) -> None:
    """Unlike `terminate`, this waits for the server to be told of a query that was cancelled."""
    with suppress(*DRIVER_ERRORS):
        await connection.close(timeout=_CLOSE_SECONDS)
