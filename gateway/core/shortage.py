"""Recognises errors that come from the gateway's own lack of descriptors or memory."""

import errno
import os
import ssl

_NUMBERS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


def shortage_behind(error: BaseException) -> str | None:
    """What ran out, in the system's words."""
    if isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError):
        return "out of memory"
    # TLS errors have numbers of their own.
    if isinstance(error, OSError) and not isinstance(error, ssl.SSLError) and error.errno in _NUMBERS:
        return os.strerror(error.errno).lower()
    return None
