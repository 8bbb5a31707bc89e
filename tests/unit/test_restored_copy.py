"""A backup that is put in the log's place, in the moment before a running gateway has noticed."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from gateway.audit.commit.sqlite_writes import SqliteWrites
from gateway.db.connection import StoreUnavailable
from gateway.db.pool import Pool
from gateway.db.sqlite.connection import SqliteConnection


@pytest.mark.parametrize("put", [os.replace, shutil.copyfile])
def test_a_chores_checkpoint_leaves_it_as_it_is(tmp_path, put):
    log, copy = tmp_path / "gateway.db", tmp_path / "copy.db"
    writes = SqliteWrites(log, "normal", "node")
    with closing(SqliteConnection(log, "write")) as chore:
        chore.backup(copy)
        backed_up = copy.read_bytes()
        put(copy, log)
        with pytest.raises(StoreUnavailable, match=r"was (replaced|overwritten)"):
            chore.checkpoint()
    writes.close(is_complete=True)
    assert log.read_bytes() == backed_up


def test_so_does_a_chores_commit_after_the_gateway_has_let_go(tmp_path):
    log, copy = tmp_path / "gateway.db", tmp_path / "copy.db"
    writes = SqliteWrites(log, "normal", "node")
    with closing(SqliteConnection(log, "write")) as chore:
        chore.backup(copy)
        backed_up = copy.read_bytes()
        chore.checkpoint()
        with pytest.raises(StoreUnavailable, match="was overwritten"), chore.transaction():
            chore.execute("UPDATE pruned SET seq = 7")
            shutil.copyfile(copy, log)
            writes.inspect()
            with pytest.raises(StoreUnavailable):
                writes.write([], [], 0)
    writes.close(is_complete=True)
    assert log.read_bytes() == backed_up


@pytest.mark.parametrize("put", [os.replace, shutil.copyfile])
async def test_the_pool_does_not_open_it_even_once_the_writer_has_closed(tmp_path, put):
    log, copy = tmp_path / "gateway.db", tmp_path / "copy.db"
    writes, pool = SqliteWrites(log, "normal", "node"), Pool(log)
    with closing(SqliteConnection(log, "read")) as db:
        db.backup(copy)
    put(copy, log)
    with pytest.raises(StoreUnavailable, match=r"was (replaced|overwritten)"):
        await pool.read(lambda db: None)
    writes.close(is_complete=True)
    with pytest.raises(StoreUnavailable, match=r"was (replaced|overwritten)"):
        await pool.write(lambda db: None)
    await pool.close()


def test_a_connection_that_outlasts_the_writer_keeps_its_lock(tmp_path):
    """Without it, another program would take itself for the last, and delete the write-ahead log."""
    database = tmp_path / "gateway.db"
    writes = SqliteWrites(database, "normal", "test")
    with closing(sqlite3.connect(database)) as other:
        other.execute("SELECT * FROM run").fetchall()
        writes.close(is_complete=True)
        program = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).execute('SELECT * FROM run').connection.close()"
        subprocess.run([sys.executable, "-c", program, database], check=True)
        assert database.with_name("gateway.db-wal").exists()
