"""Getting deleted text out of the write-ahead log, past programs that read the file again and again.

Their reads can overlap, so that one of them is always behind the latest commit. Holding the write lock lets them all
catch up. The gateway's requests wait meanwhile, so the lock is held briefly at first, and longer only if that fails.
"""

import os
import time
from collections.abc import Iterator

from gateway.audit.sqlite.database import checkpoint, touch
from gateway.audit.sqlite.deletion import Deleter
from gateway.audit.sqlite.files import beside

_FIRST_WAIT_SECONDS = 0.05
_LONGEST_WAIT_SECONDS = 1  # twice this is less than a gateway waits for the lock
# See sqlite.org/fileformat2.html.
_HEADER_BYTES = 32
_FRAME_HEADER_BYTES = 24


def lengthening_waits(deleter: Deleter, timeout: float) -> Iterator[float]:
    """How long each try may wait for readers under the lock, until `timeout` seconds have passed."""
    deadline = time.monotonic() + timeout
    seconds = _FIRST_WAIT_SECONDS
    yield seconds
    while time.monotonic() < deadline:
        seconds = min(2 * seconds, _LONGEST_WAIT_SECONDS)
        yield seconds
        deleter.pause(seconds / 2)


def catch_up(deleter: Deleter, seconds: float) -> bool:
    """Within a transaction: get every commit into the file, waiting for the reads that began before."""
    deadline = time.monotonic() + seconds
    while not checkpoint(deleter.database).is_complete:
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.005)
    return True


def empty_wal(deleter: Deleter, timeout: float) -> bool:
    """Leave nothing in the write-ahead log that is there now. False if a reader stayed in the way.

    `wal_checkpoint(TRUNCATE)` cannot have the guard in `checkpoint`. So a commit is made to restart the log, which
    gives it a new header, and what lies beyond the new commits is cut off under the write lock.
    """
    with beside(deleter.database, "-wal").open("r+b", buffering=0) as wal:
        old_header = os.pread(wal.fileno(), _HEADER_BYTES, 0)
        if not old_header:
            return True
        frame_bytes = _FRAME_HEADER_BYTES + deleter.value("PRAGMA page_size")
        for seconds in lengthening_waits(deleter, timeout):
            checkpoint(deleter.database)  # the bulk, which needs no lock
            with deleter.transaction():
                if catch_up(deleter, seconds):
                    time.sleep(seconds)  # new reads use the file alone, but earlier ones would prevent the restart
            with deleter.transaction():
                touch(deleter.connection)
            with deleter.transaction():
                frames = checkpoint(deleter.database).frames
                if frames >= 0 and os.pread(wal.fileno(), _HEADER_BYTES, 0) != old_header:
                    wal.truncate(_HEADER_BYTES + frames * frame_bytes)
                    return True
    return False
