"""Getting deleted text out of the files, past programs that read the file again and again.

Their reads can overlap, so that one of them is always behind the latest commit. Holding the write lock lets them all
catch up. The gateway's requests wait meanwhile, so the lock is held briefly at first, and longer only if that fails.
"""

import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from gateway.db.sqlite.connection import SqliteConnection
from gateway.db.sqlite.files import beside, touch

_FIRST_WAIT_SECONDS = 0.05
# See sqlite.org/fileformat2.html.
_HEADER_BYTES = 32
_FRAME_HEADER_BYTES = 24


class Patience(NamedTuple):
    """With readers, in seconds."""

    in_all: float
    under_lock: float = 1  # twice this is less than a gateway waits for the lock


def lengthening_waits(db: SqliteConnection, patience: Patience) -> Iterator[float]:
    """How long each try may wait for readers under the lock."""
    deadline = time.monotonic() + patience.in_all
    seconds = min(_FIRST_WAIT_SECONDS, patience.under_lock)
    yield seconds
    while time.monotonic() < deadline:
        seconds = min(2 * seconds, patience.under_lock)
        yield seconds
        db.pause(seconds / 2)


def catch_up(db: SqliteConnection, seconds: float) -> bool:
    """Within a transaction: get every commit into the file, waiting for the reads that began before."""
    deadline = time.monotonic() + seconds
    while not db.checkpoint().is_complete:
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.005)
    return True


def release_free_pages(db: SqliteConnection, batch_bytes: int) -> None:
    """Give the space of what was deleted back to the disk."""
    free = db.value("PRAGMA freelist_count")
    pages = batch_bytes // db.value("PRAGMA page_size")
    for done in range(0, free, pages):
        with db.transaction():
            # With some versions of SQLite, Python ends this statement after its first page.
            for _ in range(min(pages, free - done)):
                db.driver.execute("PRAGMA incremental_vacuum(1)").fetchall()


def empty_wal(db: SqliteConnection, patience: Patience) -> bool:
    """Leave nothing in the write-ahead log that is there now. False if a reader stayed in the way.

    `wal_checkpoint(TRUNCATE)` cannot have the guard in `checkpoint`. So a commit is made to restart the log, which
    gives it a new header, and what lies beyond the new commits is cut off under the write lock.
    """
    with beside(db.path, "-wal").open("r+b", buffering=0) as wal:
        old_header = os.pread(wal.fileno(), _HEADER_BYTES, 0)
        if not old_header:
            return True
        frame_bytes = _FRAME_HEADER_BYTES + db.value("PRAGMA page_size")
        for seconds in lengthening_waits(db, patience):
            db.checkpoint()  # the bulk, which needs no lock
            with db.transaction():
                if catch_up(db, seconds):
                    time.sleep(seconds)  # new reads use the file alone, but earlier ones would prevent the restart
            with db.transaction():
                touch(db.driver)
            with db.transaction():
                frames = db.checkpoint().frames
                if frames >= 0 and os.pread(wal.fileno(), _HEADER_BYTES, 0) != old_header:
                    wal.truncate(_HEADER_BYTES + frames * frame_bytes)
                    return True
    return False
