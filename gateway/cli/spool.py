"""Standard output that does not make a query wait for a pager."""

import os
import select
import stat
import sys
from tempfile import SpooledTemporaryFile

_MEMORY_BYTES = 16 * 2**20
_MAX_BACKLOG_BYTES = 512 * 2**20


class Spool:
    """An open query keeps the gateway from recycling its write-ahead log, so what a pipe will not take is set aside."""

    def __init__(self) -> None:
        self._backlog = SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115 (closed by `drain`)
        self._sent = self._size = 0
        try:
            self._can_stall = not stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
        except (OSError, ValueError):
            self._can_stall = False

    def write(self, text: str) -> None:
        data = text.encode(errors="replace")
        if not self._can_stall:
            sys.stdout.buffer.write(data)
            return
        self._backlog.seek(self._size)
        self._size += self._backlog.write(data)
        self._send(must_wait=self._size > _MAX_BACKLOG_BYTES)

    def drain(self) -> None:
        with self._backlog:
            self._send(must_wait=True)
        sys.stdout.flush()

    def _send(self, must_wait: bool) -> None:
        self._backlog.seek(self._sent)
        while self._sent < self._size:
            if not (must_wait or select.select([], [sys.stdout], [], 0)[1]):
                return
            self._sent += sys.stdout.buffer.write(self._backlog.read(select.PIPE_BUF))
            sys.stdout.buffer.flush()
        self._backlog.truncate(0)
        self._sent = self._size = 0
