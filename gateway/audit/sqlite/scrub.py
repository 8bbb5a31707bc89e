"""Zeroes the unused middle of each b-tree page, where `secure_delete` does not reach.

When SQLite rebalances pages it leaves old copies of the rows it moved in that gap, and deleting a row does not find
them. Its only cure is VACUUM, which would lock the gateway out for as long as it takes to rewrite the file. So the
gaps are zeroed in the file itself, under the write lock and with every commit checkpointed. SQLite never reads those
bytes, so neither a reader nor a crash can see a difference. The layout is that of sqlite.org/fileformat2.html.
"""

import os
import time

from gateway.audit.sqlite.database import checkpoint, touch
from gateway.audit.sqlite.deletion import Deleter
from gateway.audit.sqlite.wal import catch_up, lengthening_waits

_LOCK_SECONDS = 0.1
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}  # by the first byte of a b-tree page
_BTREE_ENTRIES = (b"\x01", b"\x05")  # in the pointer map: a root page, any other b-tree page
_LOCK_BYTE_OFFSET = 2**30


def scrub(deleter: Deleter, file: int, timeout: float) -> bool:
    """False if a reader kept the file from catching up for `timeout` seconds. Needs `auto_vacuum`'s pointer map.

    `file` is the database, open for writing. Closing it drops this process's locks, so it must outlive `deleter`.
    """
    transactions = _one_pass(deleter, file, timeout)
    # Between transactions, a rebalance can give a page that is still to come the number of one that is done.
    return bool(transactions == 1 or (transactions and _one_pass(deleter, file, timeout)))


def _one_pass(deleter: Deleter, file: int, timeout: float) -> int:
    """Returns how many transactions it took, or 0. It goes backwards, the way that releasing space moves pages."""
    page_size = deleter.value("PRAGMA page_size")
    usable = page_size - os.pread(file, 1, 20)[0]
    page, transactions = 2**32, 0
    while page > 2:
        checkpoint(deleter.database)  # the bulk, before the lock is taken
        for seconds in lengthening_waits(deleter, timeout):
            with deleter.transaction():
                if catch_up(deleter, seconds):
                    page = min(page, deleter.value("PRAGMA page_count"))
                    end = time.monotonic() + _LOCK_SECONDS
                    while page > 2 and time.monotonic() < end:
                        _zero_gap(file, page, page_size, usable)
                        page -= 1
                    # Any commit makes other connections forget their cached pages, which they might write back.
                    touch(deleter.connection)
                    break
        else:
            return 0
        transactions += 1
    os.fsync(file)
    return transactions


def _zero_gap(file: int, page: int, page_size: int, usable: int) -> None:
    lock_page = _LOCK_BYTE_OFFSET // page_size + 1
    map_page = page - (page - 2) % (usable // 5 + 1)
    map_page += map_page == lock_page
    if page <= map_page or page == lock_page:
        return
    if os.pread(file, 1, (map_page - 1) * page_size + 5 * (page - map_page - 1)) not in _BTREE_ENTRIES:
        return
    offset = (page - 1) * page_size
    data = os.pread(file, page_size, offset)
    if len(data) == page_size and data[0] in _HEADER_BYTES:
        start = _HEADER_BYTES[data[0]] + 2 * int.from_bytes(data[3:5])  # past the cell pointers
        end = int.from_bytes(data[5:7]) or 65536  # where the cells begin
        if start < end <= usable and data[start:end] != bytes(end - start):
            os.pwrite(file, bytes(end - start), offset + start)
