import fcntl
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from gateway.cli import main
from gateway.config.postgres_url import PostgresUrl
from gateway.core.errors import UserError
from gateway.db import connect
from gateway.db.connection import migration_files
from gateway.db.postgres.connection import PostgresConnection
from gateway.db.sqlite.connection import SqliteConnection
from testbed.harness import until
from tests.support.audit_log import Log, run
from tests.support.release_b1ffbf0 import FOLDER

UPSTREAM = "upstreams: [{name: up, type: llamacpp, url: 'http://127.0.0.1:1'}]"


def migrate(path):
    with SqliteConnection(path, "create") as db:
        db.migrate()


def read(path, sql="SELECT 1"):
    with connect(path) as db:
        return db.rows(sql)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def query(path, sql):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(sql).fetchall()


@pytest.fixture
def path(tmp_path):
    with closing(Log(tmp_path)) as log:
        log.add("Hello")
    return log.path


@pytest.fixture
def add_migration(tmp_path, monkeypatch):
    def add(script):
        file = tmp_path / "9999_added.sql"
        file.write_text(script)
        monkeypatch.setattr(SqliteConnection, "migrations", [*migration_files(), file])

    return add


def test_migrations_are_numbered_without_gaps():
    assert [int(file.name[:4]) for file in migration_files()] == list(range(1, len(migration_files()) + 1))


@pytest.mark.parametrize("exists", [False, True])
def test_from_empty(tmp_path, exists):
    path = tmp_path / "odd ?#% name.db"
    if exists:
        path.touch()
    migrate(path)
    views = read(path, "SELECT name FROM sqlite_master WHERE type = 'view' ORDER BY 1")
    names = "attempts conversations distinct_messages events findings messages request_messages requests tool_calls"
    assert [name for (name,) in views] == names.split()
    assert query(path, "PRAGMA user_version") == [(len(migration_files()),)]
    assert not list(tmp_path.glob("*.backup"))


def test_an_empty_file_is_not_taken_for_an_old_log(tmp_path):
    (tmp_path / "empty.db").touch()
    with pytest.raises(UserError, match="is empty"):
        read(tmp_path / "empty.db")


def test_an_added_migration_first_leaves_a_copy(path, add_migration):
    add_migration("ALTER TABLE request ADD COLUMN added TEXT;\n")
    with pytest.raises(UserError, match="older version"):
        read(path)
    for _ in range(2):
        migrate(path)

    (copy,) = path.parent.glob("*.backup")
    assert mode(copy) == 0o600
    assert query(copy, "PRAGMA user_version") == [(len(migration_files()),)]
    assert query(copy, "SELECT text FROM messages") == query(path, "SELECT text FROM messages") == [("Hello",)]
    assert query(path, "SELECT added FROM request") == [(None,)]


def test_a_failed_migration_changes_nothing(path, add_migration):
    add_migration("DELETE FROM request;\nSELECT * FROM missing;\n")
    with pytest.raises(UserError, match="missing"):
        migrate(path)
    left = query(path, "SELECT count(*), user_version FROM requests, pragma_user_version")
    assert left == [(1, len(migration_files()))]


@pytest.mark.parametrize(
    "change, reason",
    [("PRAGMA user_version = 9999", "newer version"), ("PRAGMA application_id = 7", "another program")],
)
def test_a_database_that_is_not_ours_to_write_is_left_untouched(path, change, reason):
    query(path, change)
    before = path.read_bytes()
    with pytest.raises(UserError, match=reason):
        migrate(path)
    for command in (["logs"], ["erase", "--key", "app", "--yes"], ["backup", path.with_name("copy")]):
        assert reason in run(*command, "--database", path, succeeds=False).stderr
    assert path.read_bytes() == before


def test_a_new_database_is_private_and_a_chosen_mode_is_kept(tmp_path):
    with closing(Log(tmp_path)) as log:
        log.add("Hello")
        assert {mode(file) for file in tmp_path.iterdir()} == {0o600}
    log.path.chmod(0o640)
    with closing(Log(tmp_path)) as log:
        log.add("Again")
        assert mode(log.path) == mode(tmp_path / "gateway.db-wal") == 0o640


def test_backup_of_a_live_log_is_whole_private_and_usable(tmp_path):
    copy = tmp_path / "restored" / "gateway.db"
    with closing(Log(tmp_path)) as log:
        log.add("Only in the WAL")
        assert "restored" in log.run("backup", copy, succeeds=False).stderr  # no such folder
        copy.parent.mkdir()
        assert "erase" in log.run("backup", copy).stdout
        assert "already exists" in log.run("backup", log.path, succeeds=False).stderr
    assert list(copy.parent.iterdir()) == [copy] and mode(copy) == 0o600
    with closing(Log(copy.parent)) as restored:
        restored.add("After")
        assert restored.query("SELECT text FROM messages") == [("Only in the WAL",), ("After",)]
        restored.run("erase", "--key", "app", "--yes")


def test_a_backup_can_be_erased_as_it_is(path):
    run("backup", copy := path.with_name("copy.db"), "--database", path)
    run("erase", "--key", "app", "--yes", "--database", copy)
    assert b"Hello" not in copy.read_bytes()


def test_erase_leaves_a_backup_alone_whatever_it_is_called(path):
    copy = path.with_name("gateway.db.v1-2026.backup")
    run("backup", copy, "--database", path)
    run("erase", "--key", "app", "--yes", "--database", path)
    assert b"Hello" in copy.read_bytes()


@pytest.fixture
def released(tmp_path):
    return shutil.copyfile(FOLDER / "gateway.db", tmp_path / "gateway.db")


def test_the_commands_work_on_a_released_file_once_it_is_migrated(released):
    latest = len(migration_files())
    output = run("migrate", "--database", released).stdout
    (copy,) = released.parent.glob("*.backup")
    assert f"from version 1 to {latest}" in output and str(copy) in output
    assert f"up to date, at version {latest}" in run("migrate", "--database", released).stdout
    new_columns = "SELECT DISTINCT changes, resumed_at, cost FROM attempts"
    assert run("sql", new_columns, "--format", "csv", "--database", released).stdout.split()[1:] == [",,"]
    assert str(copy) in run("erase", "--user", "nobody", "--yes", "--database", released, succeeds=False).stderr
    assert f"Deleted {copy}" in run("erase", "--user", "u-1", "--yes", "--database", released).stdout
    assert b"Where is my refund?" not in released.read_bytes()
    released.with_name("config.yaml").write_text("audit: {keep_days: 0.000001}")
    run("prune", cwd=released.parent)
    assert query(released, "SELECT count(*) FROM requests") == [(0,)]
    assert not copy.exists()


def test_retention_deletes_the_upgrades_copy_once_it_is_older_than_the_shorter_period(released):
    run("migrate", "--database", released)
    (copy,) = released.parent.glob("*.backup")
    released.with_name("config.yaml").write_text("audit: {keep_days: 365, keep_bodies_days: 1}")
    run("prune", cwd=released.parent)
    os.utime(copy, (time.time() - 2 * 86400,) * 2)
    assert f"Deleted {copy}" in run("prune", cwd=released.parent).stdout
    assert not copy.exists()


async def test_serve_says_that_it_made_a_copy(released, start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config(), audit={"database": str(released)})
    (copy,) = released.parent.glob("*.backup")
    assert copy.name in gateway.log


@pytest.mark.parametrize(
    "command",
    [
        "logs", "show last", "usage", "sql SELECT(1)", "export", "erase --user u-1 --yes", "prune", "verify", "reseal",
        "key list", "key add new", "key revoke absent", "check --against-log", "copy-log postgresql://127.0.0.1:1/none",
    ],
)  # fmt: skip
def test_other_commands_refuse_an_older_log_and_leave_it_untouched(released, command, monkeypatch):
    monkeypatch.chdir(released.parent)
    Path("config.yaml").write_text(f"{UPSTREAM}\nmanaged_keys: true\naudit: {{keep_days: 1, seal_key: {'k' * 32}}}")
    done = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert done.exit_code == 1 and "`gateway migrate`" in done.output
    assert released.read_bytes() == (FOLDER / "gateway.db").read_bytes()
    assert not list(released.parent.glob("*.backup"))


def test_backup_takes_an_older_log_as_it_is(released):
    run("backup", copy := released.with_name("copy.db"), "--database", released)
    assert query(copy, "PRAGMA user_version") == [(1,)]
    assert released.read_bytes() == (FOLDER / "gateway.db").read_bytes()


@pytest.mark.parametrize("command", ["migrate", "serve"])
def test_a_log_is_not_migrated_under_a_gateway_that_could_not_go_on(released, command):
    released.with_name("config.yaml").write_text(f"{UPSTREAM}\nlisten: 127.0.0.1:0")
    ((number,),) = query(released, "INSERT INTO run (started_at) VALUES ('2026-01-01') RETURNING id")
    before = released.read_bytes()
    with released.with_name(f"gateway.db-run{number}").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # as a running gateway does
        assert "Stop that one first" in run(command, cwd=released.parent, succeeds=False).stderr
    assert released.read_bytes() == before and not list(released.parent.glob("*.backup"))
    run("migrate", cwd=released.parent)


def test_an_older_postgresql_log_waits_for_migrate_and_that_for_older_gateways(postgres_url, monkeypatch):
    monkeypatch.setattr(PostgresConnection, "migrations", PostgresConnection.migrations[:3])
    with connect(PostgresUrl(postgres_url), "create") as db:
        db.execute("INSERT INTO run (id, node) VALUES (1, 'older')")
        assert "`gateway migrate`" in run("logs", "--database", postgres_url, succeeds=False).stderr
        assert "Stop that one first" in run("migrate", "--database", postgres_url, succeeds=False).stderr
        assert db.version() == 3
        db.execute("DELETE FROM run")
    assert "from version 3" in run("migrate", "--database", postgres_url).stdout
    run("logs", "--database", postgres_url)


async def test_a_killed_backup_leaves_nothing(path):
    folder = path.with_name("copies")
    folder.mkdir()
    killed_before_the_rename = "import os, gateway.cli; os.fsync = lambda file: os.killpg(0, 9); gateway.cli.main()"
    command = [sys.executable, "-c", killed_before_the_rename, "backup", folder / "copy.db", "--database", path]
    assert subprocess.run(command, start_new_session=True).returncode == -9
    await until(lambda: not list(folder.iterdir()))
