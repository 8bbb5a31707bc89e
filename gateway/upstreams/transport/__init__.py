"""Two ways to send a request with aiohttp: a fast one for the versions that were tested, and one for any other."""

import logging

import aiohttp

from gateway.upstreams.transport.base import Transport

log = logging.getLogger(__name__)

# Add a minor version once the tests pass with it listed here.
TESTED_AIOHTTP = ("3.14",)


def open_transport() -> Transport:
    if ".".join(aiohttp.__version__.split(".")[:2]) in TESTED_AIOHTTP:
        from gateway.upstreams.transport.direct import DirectTransport

        return DirectTransport()
    from gateway.upstreams.transport.session import SessionTransport

    log.info("aiohttp %s is untested, so upstreams are called through its slower ClientSession", aiohttp.__version__)
    return SessionTransport()
