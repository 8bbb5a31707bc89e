import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest

from gateway.audit.sqlite import database
from gateway.audit.sqlite.database import migration_files, open_for_reading, open_for_writing
from gateway.core.errors import UserError
from testbed.harness import until
from tests.support.audit_log import Log, run
from tests.support.release import FOLDER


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
        monkeypatch.setattr(database, "migration_files", lambda: [*migration_files(), file])

    return add


def test_migrations_are_numbered_without_gaps():
    assert [int(file.name[:4]) for file in migration_files()] == list(range(1, len(migration_files()) + 1))


@pytest.mark.parametrize("exists", [False, True])
def test_from_empty(tmp_path, exists):
    path = tmp_path / "odd ?#% name.db"
    if exists:
        path.touch()
    open_for_writing(path).close()
    with closing(open_for_reading(path)) as connection:
        views = connection.execute("SELECT name FROM sqlite_master WHERE type = 'view' ORDER BY 1").fetchall()
    names = "attempts conversations distinct_messages events findings messages request_messages requests"
    assert [name for (name,) in views] == names.split()
    assert query(path, "PRAGMA user_version") == [(len(migration_files()),)]
    assert not list(tmp_path.glob("*.backup"))


def test_an_empty_file_is_not_taken_for_an_old_log(tmp_path):
    (tmp_path / "empty.db").touch()
    with pytest.raises(UserError, match="is empty"):
        open_for_reading(tmp_path / "empty.db")


def test_an_added_migration_first_leaves_a_copy(path, add_migration):
    add_migration("ALTER TABLE request ADD COLUMN added TEXT;\n")
    with pytest.raises(UserError, match="older version"):
        open_for_reading(path)
    for _ in range(2):
        open_for_writing(path).close()

    (copy,) = path.parent.glob("*.backup")
    assert mode(copy) == 0o600
    assert query(copy, "PRAGMA user_version") == [(len(migration_files()),)]
    assert query(copy, "SELECT text FROM messages") == query(path, "SELECT text FROM messages") == [("Hello",)]
    assert query(path, "SELECT added FROM request") == [(None,)]


def test_a_failed_migration_changes_nothing(path, add_migration):
    add_migration("DELETE FROM request;\nSELECT * FROM missing;\n")
    with pytest.raises(UserError, match="missing"):
        open_for_writing(path)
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
        open_for_writing(path)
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


def test_erase_names_the_copies_that_it_does_not_reach(path):
    copy = path.with_name("gateway.db.v1-2026.backup")
    run("backup", copy, "--database", path)
    assert f"Not erased: {copy}" in run("erase", "--key", "app", "--yes", "--database", path).stdout


@pytest.fixture
def released(tmp_path):
    return shutil.copyfile(FOLDER / "gateway.db", tmp_path / "gateway.db")


def test_the_commands_work_on_a_released_file_without_migrating_it(released):
    new_columns = "SELECT DISTINCT changes, resumed_at, cost FROM attempts"
    assert run("sql", new_columns, "--format", "csv", "--database", released).stdout.split()[1:] == [",,"]
    run("erase", "--user", "u-1", "--yes", "--database", released)
    assert b"Where is my refund?" not in released.read_bytes()
    released.with_name("config.yaml").write_text("audit: {keep_days: 0.000001}")
    run("prune", cwd=released.parent)
    assert query(released, "SELECT count(*), user_version FROM requests, pragma_user_version")[0][0] == 0
    assert query(released, "PRAGMA user_version") == [(1,)]


def test_a_released_gateway_goes_on_writing_attempts_after_the_migration(released):
    put_attempt = (  # as release b1ffbf0 has it
        "INSERT OR REPLACE INTO attempt (request, number, upstream, upstream_model, private, started_at,"
        " upstream_request_id, duration_ms, status, outcome, error_code, error)"
        " VALUES (1, 9, 'old', 'llama', 1, '2026-01-01', NULL, NULL, NULL, ?, NULL, NULL)"
    )
    with closing(sqlite3.connect(released, isolation_level=None)) as draining:
        draining.execute(put_attempt, ("running",))
        open_for_writing(released).close()
        draining.execute(put_attempt, ("ok",))
    assert query(released, "SELECT outcome, changes, cost FROM attempts WHERE number = 9") == [("ok", None, None)]


async def test_a_killed_backup_leaves_nothing(path):
    folder = path.with_name("copies")
    folder.mkdir()
    killed_before_the_rename = "import os, gateway.cli; os.fsync = lambda file: os.killpg(0, 9); gateway.cli.main()"
    command = [sys.executable, "-c", killed_before_the_rename, "backup", folder / "copy.db", "--database", path]
    assert subprocess.run(command, start_new_session=True).returncode == -9
    await until(lambda: not list(folder.iterdir()))
