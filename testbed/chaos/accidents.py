"""What operators do to the log of a gateway that is busy. Each accident lasts until the gateway is next killed."""

import asyncio
import fcntl
import os
import resource
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing, suppress

from testbed.harness import COMMAND, until

NOTICE_SECONDS = 15
_CHECKPOINT_LOCK = 121  # its byte in the -shm file: see sqlite.org/walformat.html


async def delete(chaos):
    await _displace(chaos, chaos.gateway.database.unlink)


async def move(chaos):
    moved = chaos.gateway.folder / "moved.db"
    await _displace(chaos, lambda: chaos.gateway.database.replace(moved))
    await chaos.gateway.stop()  # by which time the moved file must be complete
    with closing(sqlite3.connect(moved)) as connection:
        chaos.found["database damage"] += [row for row in connection.execute("PRAGMA quick_check") if row != ("ok",)]


async def replace(chaos):
    await _restore(chaos, os.replace)


async def overwrite(chaos):
    await _restore(chaos, _copy_between_checkpoints)


async def fill_disk(chaos):
    """A limit on the size of files, which unlike a small disk takes no privilege."""
    chaos.unwritable_rounds.add(chaos.round)
    resource.prlimit(chaos.gateway.process.pid, resource.RLIMIT_FSIZE, (8192, resource.RLIM_INFINITY))
    await _expect_refusals(chaos)


async def erase_among_readers(chaos):
    async def poll(delay):
        await asyncio.sleep(delay)
        while True:
            with closing(sqlite3.connect(chaos.gateway.database, isolation_level=None)) as reader:
                reader.execute("BEGIN")
                reader.execute("SELECT count(*) FROM events").fetchall()
                await asyncio.sleep(0.1)

    pollers = [asyncio.create_task(poll(delay)) for delay in (0, 0.05)]
    await chaos.erase()
    for poller in pollers:
        poller.cancel()


async def kill_backup(chaos):
    folder = chaos.gateway.folder
    with subprocess.Popen([*COMMAND, "backup", "killed.db"], cwd=folder, stdout=subprocess.DEVNULL) as backup:
        while backup.poll() is None and not list(folder.glob("*.part")):
            await asyncio.sleep(0.001)
        backup.kill()
    (folder / "killed.db").unlink(missing_ok=True)
    with suppress(AssertionError):
        await until(lambda: not list(folder.glob("*.part*")))
    chaos.found["left by a killed backup"] += folder.glob("*.part*")


ACCIDENTS = (fill_disk, replace, erase_among_readers, move, kill_backup, overwrite, delete)


def _copy_between_checkpoints(copy, database):
    """Nothing can stop a checkpoint that has begun from writing into the copy."""
    with open(f"{database}-shm", "r+b") as locks:
        fcntl.lockf(locks, fcntl.LOCK_EX, 1, _CHECKPOINT_LOCK)
        shutil.copyfile(copy, database)
        time.sleep(0.1)  # for one that has looked at the file, and is about to ask for this lock


async def _restore(chaos, put):
    gateway, copy = chaos.gateway, chaos.gateway.folder / "copy.db"
    copy.unlink(missing_ok=True)
    await chaos.succeed("backup", copy)
    if not copy.exists():
        return
    backed_up = copy.read_bytes()
    await _displace(chaos, lambda: put(copy, gateway.database))
    await gateway.stop()  # unlike a kill, this closes the database, which is the last chance to damage the copy
    if gateway.database.read_bytes() != backed_up:
        chaos.found["database damage"].append(f"the copy restored in round {chaos.round} was changed")


async def _displace(chaos, act):
    await chaos.succeed("verify")
    await chaos.read_log()
    chaos.displaced_rounds.add(chaos.round)
    act()
    await _expect_refusals(chaos)


async def _expect_refusals(chaos):
    began = time.monotonic()
    while (await chaos.gateway.get("/health", headers={"Connection": "close"})).status == 200:
        if time.monotonic() > began + NOTICE_SECONDS:
            chaos.found["accidents that went unnoticed"].append(f"round {chaos.round}")
            return
        await asyncio.sleep(0.02)
    chaos.slowest_notice = max(chaos.slowest_notice, time.monotonic() - began)
    chaos.must_refuse = True
    await asyncio.sleep(0.1)
