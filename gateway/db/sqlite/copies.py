"""Copies of a SQLite log: those of `gateway backup`, and the one that an upgrade makes."""

import glob
import os
import sqlite3
import subprocess
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from gateway.core.errors import UserError
from gateway.db.sqlite.files import create_private, explained, uri_of


def copy_database(source: Path, target: Path) -> None:
    """Write a consistent copy, readable by its owner only. It appears whole or not at all."""
    if target.exists():
        raise UserError(f"{target} already exists, and is not overwritten.")
    unfinished = target.with_name(f"{target.name}.{os.getpid()}.part")
    with explained(target), _removed_afterwards(unfinished, Path(f"{unfinished}-journal")):
        create_private(unfinished)
        with closing(sqlite3.connect(uri_of(source, "ro"), uri=True)) as connection:
            connection.execute("VACUUM INTO ?", (str(unfinished),))
        with unfinished.open("rb") as written:
            os.fsync(written.fileno())
        unfinished.rename(target)


def copy_before_upgrade(database: Path, version: int) -> Path:
    copy = database.with_name(f"{database.name}.v{version}-{datetime.now(UTC):%Y%m%d%H%M%S%f}.backup")
    copy_database(database, copy)
    return copy


def copies_from_upgrades(database: Path) -> list[Path]:
    return sorted(database.parent.glob(f"{glob.escape(database.name)}.v*.backup*"))


def _removed_afterwards(*paths: Path) -> subprocess.Popen[bytes]:
    """A process that removes the files when its input closes, which even `kill -9` of this one brings about."""
    script = 'trap "" HUP INT TERM; read -r _; command -p rm -f -- "$@"'
    return subprocess.Popen(["/bin/sh", "-c", script, "sh", *paths], stdin=subprocess.PIPE, start_new_session=True)
