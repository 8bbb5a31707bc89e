"""Takes a running gateway's file descriptors away."""

from contextlib import asynccontextmanager

import psutil


@asynccontextmanager
async def no_descriptors(gateway):
    """The gateway can open nothing, but its client has one connection that is open already."""
    await gateway.get("/metrics")  # which also loads the last of its code
    process = psutil.Process(gateway.process.pid)
    usual = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (3, usual[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_NOFILE, usual)
