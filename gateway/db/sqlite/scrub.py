"""Zeroes the unused middle of each b-tree page, where `secure_delete` does not reach.

When SQLite rebalances pages it leaves old copies of the rows it moved in that gap, and deleting a row does not find
them. Its only cure is VACUUM, which would lock the gateway out for as long as it takes to rewrite the file. So the
gaps are zeroed in the file itself, under the write lock and with every commit checkpointed. SQLite never reads those
bytes, so neither a reader nor a crash can see a difference. The layout is that of sqlite.org/fileformat2.html.
"""

import os
import struct
import time
from collections.abc import Sequence

from gateway.core.errors import UserError
from gateway.db.sqlite.connection import SqliteConnection
from gateway.db.sqlite.files import descriptor_of, touch
from gateway.db.sqlite.wal import Patience, catch_up, lengthening_waits

_LOCK_SECONDS = 0.1
_PAGES_PER_READ = 64
_HEADER = struct.Struct(">B2xHH")
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}  # by the first byte of a b-tree page
_BTREE_ENTRIES = (b"\x01", b"\x05")  # in the pointer map: a root page, any other b-tree page
_LOCK_BYTE_OFFSET = 2**30


def require_pointer_map(db: SqliteConnection) -> None:
    """It is how `scrub` tells a b-tree's pages from others."""
    if not db.value("PRAGMA auto_vacuum"):
        raise UserError(
            f"{db.path} has had auto_vacuum turned off, which `erase` needs. Stop the gateway and run"
            " `PRAGMA auto_vacuum = INCREMENTAL; VACUUM;` in the sqlite3 shell."
        )


def scrub(db: SqliteConnection, patience: Patience) -> bool:
    """False if a reader kept the file from catching up, or it has no pointer map."""
    if not db.value("PRAGMA auto_vacuum"):
        return False
    file = descriptor_of(db.path, os.O_RDWR)
    transactions = _one_pass(db, file, patience)
    # Between transactions, a rebalance can give a page that is still to come the number of one that is done.
    return bool(transactions == 1 or (transactions and _one_pass(db, file, patience)))


def _one_pass(db: SqliteConnection, file: int, patience: Patience) -> int:
    """Returns how many transactions it took, or 0. It goes backwards, the way that releasing space moves pages.

    What the first transaction does not get to is read without the lock, to find the pages that need it.
    """
    page_size = db.value("PRAGMA page_size")
    usable = page_size - os.pread(file, 1, 20)[0]
    pages: Sequence[int] = ()
    transactions = 0
    while pages or not transactions:
        db.checkpoint()  # the bulk, before the lock is taken
        for seconds in lengthening_waits(db, patience):
            with db.transaction():
                if catch_up(db, seconds):
                    count = db.value("PRAGMA page_count")
                    pages = pages or range(count, 2, -1)
                    done, end = 0, time.monotonic() + min(_LOCK_SECONDS, patience.under_lock)
                    while done < len(pages) and time.monotonic() < end:
                        if pages[done] <= count:
                            _zero_gap(db, file, pages[done], page_size, usable)
                        done += 1
                    # Any commit makes other connections forget their cached pages, which they might write back.
                    touch(db.driver)
                    break
        else:
            return 0
        transactions += 1
        pages = pages[done:]
        if pages and transactions == 1:  # one page is left, so that this never counts as a single transaction
            pages = [pages[0], *_pages_with_scraps(db, file, pages[0] - 1, page_size)]
    os.fsync(file)
    return transactions


def _pages_with_scraps(db: SqliteConnection, file: int, last: int, page_size: int) -> list[int]:
    """Backwards. Some may be other kinds of page, which only look like a b-tree's."""
    found = []
    zeroes = bytes(page_size)
    for first in range(3, last + 1, _PAGES_PER_READ):
        db.pause(0)  # a gateway that is stopping does not wait for the whole file
        data = os.pread(file, min(_PAGES_PER_READ, last + 1 - first) * page_size, (first - 1) * page_size)
        for offset in range(0, len(data) - page_size + 1, page_size):
            start, end = _gap(data, offset)
            if start < end and not data.startswith(zeroes[: end - start], offset + start):
                found.append(first + offset // page_size)
    return found[::-1]


def _gap(data: bytes, offset: int) -> tuple[int, int]:
    """Within the page at this offset: from past the cell pointers to where the cells begin."""
    kind, cells, content = _HEADER.unpack_from(data, offset)
    return (_HEADER_BYTES[kind] + 2 * cells, content or 65536) if kind in _HEADER_BYTES else (0, 0)


def _zero_gap(db: SqliteConnection, file: int, page: int, page_size: int, usable: int) -> None:
    lock_page = _LOCK_BYTE_OFFSET // page_size + 1
    map_page = page - (page - 2) % (usable // 5 + 1)
    map_page += map_page == lock_page
    if page <= map_page or page == lock_page:
        return
    if os.pread(file, 1, (map_page - 1) * page_size + 5 * (page - map_page - 1)) not in _BTREE_ENTRIES:
        return
    offset = (page - 1) * page_size
    data = os.pread(file, page_size, offset)
    start, end = _gap(data, 0) if len(data) == page_size else (0, 0)
    if start < end <= usable and data[start:end] != bytes(end - start):
        db.require_in_place()
        os.pwrite(file, bytes(end - start), offset + start)
