"""What the gateway asks of glibc's allocator: see mallopt(3). With any other, these do nothing."""

import ctypes
import sys

_REUSED_BYTES = 16 * 2**20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_malloc() -> None:
    """Before any thread starts.

    Left to itself, glibc first gives a long conversation's memory back, so that the next request faults it in again,
    and after a very large body keeps several times its size in every thread.
    """
    _call("mallopt", _M_MMAP_THRESHOLD, _REUSED_BYTES // 2)
    _call("mallopt", _M_TRIM_THRESHOLD, _REUSED_BYTES)
    _call("mallopt", _M_ARENA_MAX, 1)


def release_free_memory() -> None:
    """Even what lies between blocks that are in use."""
    _call("malloc_trim", 0)


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
