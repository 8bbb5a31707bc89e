"""The database stays in its folder, so that another can be added beside it."""

import ast
import re
import subprocess
import sys

from testbed.harness import ROOT
from tests.support.audit_log import Log

SQLITE = sorted((ROOT / "gateway/audit/sqlite").rglob("*.py"))
POSTGRES = sorted((ROOT / "gateway/audit/postgres").rglob("*.py"))
INSIDE = SQLITE + POSTGRES
OUTSIDE = sorted(set((ROOT / "gateway").rglob("*.py")) - set(INSIDE))
SQL = re.compile(
    r"\b(SELECT|INSERT|UPDATE|DELETE FROM|WHERE|GROUP BY|ORDER BY|PRAGMA|(?<!-)BEGIN|CREATE TABLE|VACUUM)\b"
)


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


def test_only_the_stores_folder_imports_the_driver():
    assert importers(OUTSIDE + POSTGRES, "sqlite3", "aiosqlite") == []
    assert importers(OUTSIDE + SQLITE, "asyncpg") == []
    assert "database.py" in importers(INSIDE, "sqlite3")


def test_only_the_stores_folder_holds_sql():
    assert holders_of_sql(OUTSIDE) == []
    assert "reading.py" in holders_of_sql(INSIDE)


def test_the_folder_is_reached_only_through_the_interfaces():
    assert importers(OUTSIDE, "gateway.audit.sqlite") == ["opening.py"]
    assert importers(OUTSIDE, "gateway.audit.postgres.") == ["opening.py", "peers.py"]


def test_a_command_reads_without_importing_asyncio(tmp_path):
    log = Log(tmp_path)
    id = log.add("Hello").id
    log.close()
    program = "import sys, gateway.cli; gateway.cli.main(standalone_mode=False); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", program, "logs", "--database", log.path], text=True).split()
    assert id in words and not {"asyncio", "aiosqlite", "asyncpg", "gateway.audit.postgres"} & set(words)
