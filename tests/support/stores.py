"""A log in either store, reached only through the interfaces that the gateway and the commands use."""

import asyncio
import json
import sqlite3
from contextlib import closing

from gateway.audit.opening import open_committer, open_index, open_reader, open_upkeep
from gateway.audit.search.building import catch_up
from gateway.config.postgres_url import PostgresUrl
from gateway.config.schema import Audit
from testbed.postgres import query
from tests.support.audit_log import record, run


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

    async def read(self, method, *arguments):
        async with open_reader(self.database) as reader:
            return await getattr(reader, method)(*arguments)

    async def maintain(self, method, *arguments):
        return await asyncio.to_thread(getattr(open_upkeep(self.database), method), *arguments)

    async def index(self, is_eager=True, **options):
        def work():
            with open_index(self.database) as store:
                catch_up(store, is_eager=is_eager, **options)

        await asyncio.to_thread(work)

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
