"""Runs a command, and ends it and all its descendants once standard input closes.

The gateway holds the other end of that pipe, and the kernel closes it however the gateway ends. This file is run as a
script, with the standard library only. Its exit status is the command's, or 128 plus the signal that killed it.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress

GRACE_SECONDS = 3
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_IS_LINUX = sys.platform == "linux"


def main(command: list[str]) -> int:
    if _IS_LINUX:
        # Orphans become this process's children, even those in a group of their own, as TGI's shards are.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=_die_with_parent if _IS_LINUX else None)
    except OSError as error:
        print(f"{command[0]} cannot be run: {error.strerror}", file=sys.stderr)
        return 127
    dismissed = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    threading.Thread(target=_end_at_close, args=(child, dismissed), daemon=True).start()
    status = child.wait()
    if _IS_LINUX:
        _kill_orphans()
    elif dismissed.is_set() and os.name == "posix" and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    return 128 - status if status < 0 else status


def _end_at_close(child: "subprocess.Popen[bytes]", dismissed: threading.Event) -> None:
    with suppress(OSError):
        os.read(0, 1)
    dismissed.set()
    child.terminate()
    threading.Event().wait(GRACE_SECONDS)
    child.kill()


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _kill_orphans() -> None:
    # Each death hands over the next generation.
    while orphans := list(_children()):
        for pid in orphans:
            os.kill(pid, signal.SIGKILL)
        for pid in orphans:
            os.waitpid(pid, 0)


def _children() -> Iterator[int]:
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(name)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
