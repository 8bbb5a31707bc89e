"""A log in either store, reached only through the functions that the gateway and the commands use."""

import asyncio
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing

from gateway.audit.commit import open_committer
from gateway.audit.reading.export import followed
from gateway.audit.search.building import catch_up
from gateway.config.postgres_url import PostgresUrl
from gateway.config.schema import Audit
from gateway.db import connect
from gateway.db.pool import Pool
from testbed.postgres import query
from tests.support.audit_log import record, run


@asynccontextmanager
async def pool_of(database):
    pool = Pool(database)
    try:
        yield pool
    finally:
        await pool.close()


@asynccontextmanager
async def following(log, filters, limit):
    """Yields a function that waits for the ids of the next batch, as `logs --follow` would print it."""
    with connect(log.database) as db, ThreadPoolExecutor(1) as thread:
        batches = followed(db, filters, limit)

        async def next_ids():
            batch = await asyncio.wait_for(asyncio.wrap_future(thread.submit(next, batches)), 30)
            return [row["id"] for row in batch]

        try:
            yield next_ids
        finally:
            db.stop.set()


class AnyLog:
    """`location` is a path or a URL, as after --database."""

    def __init__(self, location):
        self.location = location
        self.is_postgres = isinstance(location, str)
        self.database = PostgresUrl(location) if self.is_postgres else location
        self.committer = None

    async def open(self, node="test"):
        self.committer = await open_committer(Audit(database=self.database), node)
        return self

    async def close(self):
        """As a gateway that stops with requests unfinished."""
        if self.committer:
            await self.committer.close(is_complete=False)
            self.committer = None

    async def write(self, *records, events=()):
        await self.committer.commit(records, events, is_failing=False)

    async def add(self, *texts, **fields):
        added = record(*texts, **fields)
        await self.write(added)
        return added

    async def read(self, work, *arguments):
        return await self._run("read", work, *arguments)

    async def maintain(self, work, *arguments, **options):
        return await self._run("write", work, *arguments, **options)

    async def index(self, is_eager=True, **options):
        await self.maintain(catch_up, is_eager=is_eager, **options)

    async def _run(self, access, work, *arguments, **options):
        def run_here():
            with connect(self.database, access) as db:
                return work(db, *arguments, **options)

        return await asyncio.to_thread(run_here)

    def change(self, sql):
        if self.is_postgres:
            query(self.location, sql)
        else:
            with closing(sqlite3.connect(self.location)) as connection, connection:
                connection.execute(sql)

    def query(self, sql):
        if self.is_postgres:
            return [tuple(row.values()) for row in query(self.location, sql)]
        with closing(sqlite3.connect(self.location)) as connection:
            return connection.execute(sql).fetchall()

    async def run(self, *arguments, **options):
        return await asyncio.to_thread(run, *arguments, "--database", self.location, **options)

    async def rows(self, *arguments):
        return [json.loads(line) for line in (await self.run(*arguments, "--format", "jsonl")).stdout.splitlines()]
