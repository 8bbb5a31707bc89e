"""Lets a serving gateway use blocking connections, on threads, so that the event loop stays free."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from gateway.config.database import Database
from gateway.core.errors import UserError
from gateway.db import connection_class
from gateway.db.connection import Access, Connection, StoreUnavailable

P = ParamSpec("P")
T = TypeVar("T")

_MAX_IDLE = 4
_SQLITE_SIZE = 8
# A gateway holds at most 8 connections to PostgreSQL. The others are for commits, the lease, limits, slots and keys.
_POSTGRES_SIZE = 3
_PATIENCE_SECONDS = 60  # with a server that says nothing
_CHORE_PATIENCE_SECONDS = 600


class Pool:
    """Its work raises `StoreError`. Cancelling the caller stops the work, and the query with it.

    `read` and `write` are for short work, which always has a connection to itself. Whatever may take seconds is a
    `report` or a `chore`, and chores leave room for a report.
    """

    def __init__(self, database: Database, size: int | None = None) -> None:
        size = size or (_SQLITE_SIZE if isinstance(database, Path) else _POSTGRES_SIZE)
        self._long_work = asyncio.Semaphore(max(size - 1, 1))
        self._chores = asyncio.Semaphore(max(size - 2, 1))
        self._database = database
        self._connection_class = connection_class(database)
        self._threads = ThreadPoolExecutor(size, "log")
        self._idle: list[Connection] = []

    @property
    def is_displaced(self) -> bool:
        """A file that has taken the log's place is not this gateway's."""
        return self._connection_class.displacement(self._database) is not None

    async def read(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """It goes on working after a newer gateway has migrated the log, so that revoked keys are still noticed."""
        return await self._run("read", lambda db: work(db, *args, **kwargs))

    async def write(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """When it is cancelled, it still waits for the work to stop."""
        return await self._run("write", lambda db: work(db, *args, **kwargs))

    async def report(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """A `read` that may be long."""
        async with self._long_work:
            return await self.read(work, *args, **kwargs)

    async def chore(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """A `write` that may be long, and that nobody waits for."""
        async with self._chores, self._long_work:
            return await self._run("write", lambda db: work(db, *args, **kwargs), _CHORE_PATIENCE_SECONDS)

    async def close(self) -> None:
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)
        while self._idle:
            self._idle.pop().close()

    async def _run(self, access: Access, work: Callable[[Connection], T], patience: float = _PATIENCE_SECONDS) -> T:
        stop = threading.Event()
        running = self._threads.submit(self._run_here, access, work, stop, patience)
        try:
            return await asyncio.wrap_future(running)
        except asyncio.CancelledError:
            stop.set()
            if access == "write":
                with suppress(Exception):
                    await asyncio.wrap_future(running)
            raise

    def _run_here(self, access: Access, work: Callable[[Connection], T], stop: threading.Event, patience: float) -> T:
        db = self._take(access)
        db.stop, db.patience = stop, patience
        try:
            if access == "write":
                db.require_current()
            return work(db)
        finally:
            if db.is_reusable and len(self._idle) < _MAX_IDLE:
                self._idle.append(db)
            else:
                db.close()

    def _take(self, access: Access) -> Connection:
        with suppress(IndexError):
            while not (db := self._idle.pop()).is_reusable:
                db.close()
            return db
        if displacement := self._connection_class.displacement(self._database):
            raise StoreUnavailable(displacement)
        try:
            return self._connection_class(self._database, access)
        except UserError as error:
            raise StoreUnavailable(str(error)) from None
