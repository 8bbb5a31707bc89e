"""Copies of a SQLite log: those of `gateway backup`, and the one that an upgrade makes."""

import math
import os
import re
import sqlite3
import subprocess
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from gateway.core.errors import UserError
from gateway.db.sqlite.files import create_private, explained, uri_of

COPY_NOTICE = "A copy of the log as it was is in {}, until `erase` or retention deletes it."
_TIME_IN_NAME = "%Y%m%d%H%M%S%f"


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
    copy = database.with_name(f"{database.name}.v{version}-{datetime.now(UTC):{_TIME_IN_NAME}}.backup")
    copy_database(database, copy)
    return copy


def copies_from_upgrades(database: Path, made_before: float = math.inf) -> list[Path]:
    """With the files that opening one, or a power cut, left beside it. An operator's own copies have other names."""
    name = re.compile(re.escape(database.name) + r"\.v\d+-(\d{20})\.backup(\.\d+\.part)?(-wal|-shm|-journal)?")
    found = []
    for path in sorted(database.parent.iterdir()):
        if match := name.fullmatch(path.name):
            named_at = datetime.strptime(match[1], _TIME_IN_NAME).replace(tzinfo=UTC).timestamp()
            if min(named_at, path.stat().st_mtime) < made_before:  # moving the log can reset the second
                found.append(path)
    return found


def _removed_afterwards(*paths: Path) -> subprocess.Popen[bytes]:
    """A process that removes the files when its input closes, which even `kill -9` of this one brings about."""
    script = 'trap "" HUP INT TERM; read -r _; command -p rm -f -- "$@"'
    return subprocess.Popen(["/bin/sh", "-c", script, "sh", *paths], stdin=subprocess.PIPE, start_new_session=True)
