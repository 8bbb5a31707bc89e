"""The gateway on PostgreSQL beside the same on SQLite, with the database's own CPU time and its round trips.

PostgreSQL waits for the disk as it would in service, and shares its core with the upstream and wrk.
"""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from bench.contenders import gateway
from bench.network import free_port
from bench.rig import PROXY_CORE, Proxy, alternate, pinned, running_proxy, running_upstream
from testbed.postgres import PostgresServer, query, running_postgres

SETTINGS = {"fsync": "on", "shared_buffers": "128MB", "shared_preload_libraries": "pg_stat_statements"}
# Each of the gateway's round trips is one statement.
STATEMENTS = "SELECT coalesce(sum(calls), 0)::bigint AS calls FROM pg_stat_statements"
RECORDED = """
    SELECT (SELECT count(*) FROM attempts) AS attempts,
        (SELECT count(*) FROM requests WHERE outcome = 'ok' AND response_json IS NOT NULL) AS answers
"""


@dataclass(kw_only=True)
class PostgresProxy(Proxy):
    server: PostgresServer
    database_rounds: list = field(default_factory=list)  # CPU ms and round trips, for each request

    def measure(self, shape, seconds):
        (rows_before,), calls_before = query(self.server.url(), RECORDED), self._upstream_counts()["requests"]
        statements, cpu = self._statements(), self._database_cpu_seconds()
        result = super().measure(shape, seconds)
        cpu, statements = self._database_cpu_seconds() - cpu, self._statements() - statements - 1
        (rows,), calls = query(self.server.url(), RECORDED), self._upstream_counts()["requests"] - calls_before
        attempts, answers = (rows[name] - rows_before[name] for name in ("attempts", "answers"))
        if attempts < calls or answers < result.requests:
            sys.exit(f"Rows are missing: {attempts} attempts for {calls} calls, {answers} of {result.requests} answers")
        self.database_rounds.append((cpu * 1000 / calls, statements / calls))
        return result

    def _statements(self):
        return query(self.server.url(), STATEMENTS)[0]["calls"]

    def _database_cpu_seconds(self):
        """Of all its processes, and of those that have ended."""
        time.sleep(0.1)  # for the process that answered the last query to end
        seconds = 0
        for process in self.server.processes():
            with suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:4])
        return seconds


@contextmanager
def running_on_postgres(name, upstream, **options):
    with running_postgres(**SETTINGS) as server, tempfile.TemporaryDirectory() as temporary:
        query(server.url(), "CREATE EXTENSION pg_stat_statements")
        folder, port, began = Path(temporary), free_port(), time.monotonic()
        launch = gateway(folder, port, upstream, database=server.url(), **options)
        launch = replace(launch, keeps_record=False, indexer=None)  # not in a file, which is where `Proxy` would look
        with pinned(launch.command, PROXY_CORE, port, folder / "process.log") as process:
            yield PostgresProxy(name, process, folder, port, upstream.port, launch, began, keys=1, server=server)


def without_index(settings):
    """The rig finishes the index only in a file, so it is left out on both sides."""
    return settings | {"audit": settings.get("audit", {}) | {"search_index": False}}


def report_postgres(shapes, rounds, seconds):
    print("| Shape | Log | CPU ms | To SQLite | p50 ms | p99 ms | Database CPU ms | Round trips |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for shape in shapes:
        for has_limits in (False, True):
            options = {"has_limits": has_limits, "settings": without_index(shape.settings)}
            with running_upstream(shape.mode) as upstream, ExitStack() as stack:
                on_sqlite = stack.enter_context(running_proxy("gateway", upstream, **options))
                on_postgres = stack.enter_context(running_on_postgres("postgres", upstream, **options))
                sqlite, postgres = alternate([on_sqlite, on_postgres], shape, rounds, seconds)
            cpu_ms, trips = map(
                statistics.median, zip(*on_postgres.database_rounds[1:], strict=True)
            )  # after warming up
            title = shape.title + (", with every limit" if has_limits else "")
            print(f"| {title} | SQLite | {sqlite.cpu_ms:.3f} | | {sqlite.p50_ms:.2f} | {sqlite.p99_ms:.2f} | | |")
            figures = f"{postgres.cpu_ms:.3f} | {postgres.ratio_to(sqlite)}"
            figures += f" | {postgres.p50_ms:.2f} | {postgres.p99_ms:.2f}"
            print(f"| | PostgreSQL | {figures} | {cpu_ms:.3f} | {trips:.2f} |", flush=True)
