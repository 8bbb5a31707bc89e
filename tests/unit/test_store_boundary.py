"""The drivers and the SQL stay in the store's folders, and a command loads only the engine that it uses."""

import ast
import re
import subprocess
import sys

from testbed.harness import ROOT
from tests.support.audit_log import Log

SOURCES = set((ROOT / "gateway").rglob("*.py"))
DRIVERS = ("sqlite3", "psycopg")
SQL = re.compile(
    r"\b(SELECT|INSERT|UPDATE|DELETE FROM|WHERE|GROUP BY|ORDER BY|PRAGMA|(?<!-)BEGIN|CREATE TABLE|VACUUM)\b"
)


def within(*places):
    return {file for file in SOURCES if any(file.is_relative_to(ROOT / "gateway" / place) for place in places)}


def nodes(file):
    return ast.walk(ast.parse(file.read_text()))


def imports(file):
    for node in nodes(file):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def importers(files, *packages):
    return [file.name for file in files if any(name.startswith(packages) for name in imports(file))]


def holders_of_sql(files):
    def holds_sql(node):
        return isinstance(node, ast.Constant) and isinstance(node.value, str) and SQL.search(node.value)

    return [file.name for file in files if any(map(holds_sql, nodes(file)))]


def test_only_connections_and_commits_import_a_driver():
    assert importers(SOURCES - within("db", "audit/commit", "cluster"), *DRIVERS) == []
    assert all(importers(within("db"), driver) for driver in DRIVERS)


def test_only_the_store_holds_sql():
    stores = within("db", "audit", "cluster", "batches", "keys/store.py", "alerts/faults.py", "alerts/outbox.py")
    stores |= within("keys/people.py", "keys/disabled_users.py", "mcp/pins.py")
    assert holders_of_sql(SOURCES - stores) == []
    assert "requests.py" in holders_of_sql(within("audit"))


def test_a_command_reads_sqlite_without_asyncio_or_a_postgresql_driver(tmp_path):
    log = Log(tmp_path)
    id = log.add("Hello").id
    log.close()
    program = "import sys, gateway.cli; gateway.cli.main(standalone_mode=False); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", program, "logs", "--database", log.path], text=True).split()
    assert id in words and not {"asyncio", "psycopg", "gateway.db.postgres"} & set(words)
