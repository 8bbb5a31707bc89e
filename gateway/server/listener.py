"""Bounds clients' connections, so that they cannot take the descriptors of upstreams and the log."""

import asyncio
import os
import resource
from contextlib import suppress
from typing import NamedTuple, cast

from aiohttp import web

from gateway.core.errors import ApiError, UserError
from gateway.core.jsonio import dumps
from gateway.dialects.base import Dialect
from gateway.pipeline.state import Gateway

_MAX_OPEN_FILES = 65536
_OWN_FILES = 64  # the log and its readers, health checks, child processes
_MAX_LINGERING = 32
_LINGER_SECONDS = 2
# Also bounds how long a client may take over its headers. It is above nginx's 60 s, so that nginx closes first.
_IDLE_CONNECTION_SECONDS = 75
_MAX_HEADER_BYTES = 8190  # aiohttp's own default
_MAX_TOKEN_BYTES = 2**16  # room for a thousand groups that are GUIDs

_BODY = dumps(Dialect.error(ApiError(503, "The gateway has too many connections", "overloaded")))
_REFUSAL = (
    b"HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nRetry-After: 1\r\nConnection: close\r\n"
    b"Content-Length: %d\r\n\r\n%b" % (len(_BODY), _BODY)
)


class Listener:
    def __init__(self, gateway: Gateway, server: web.Server) -> None:
        self._gateway = gateway
        self._server = server
        # Each client may need a second descriptor, for its upstream.
        self._default_limit = max((_raise_open_file_limit() - _OWN_FILES - _MAX_LINGERING) // 2, 1)
        self._at_most_open = 0
        self._lingering: dict[asyncio.Transport, asyncio.TimerHandle] = {}

    async def listen(self) -> asyncio.Server:
        config, loop = self._gateway.config, asyncio.get_running_loop()
        try:
            return await loop.create_server(
                lambda: _Arrival(self), *config.address, backlog=4096, reuse_port=config.reuse_port
            )
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise UserError(f"Cannot listen on {config.listen}: {cause}") from None

    def receive(self, transport: asyncio.Transport) -> None:
        limit = self._gateway.config.limits.max_connections or self._default_limit
        if self._at_most_open >= limit:  # counting copies a list, so it is put off until it matters
            self._at_most_open = len(self._server.connections)
        if self._at_most_open >= limit:
            self._refuse(transport)
            return
        self._at_most_open += 1
        handler = web.RequestHandler(
            self._server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # as aiohttp documents it
            auto_decompress=False,
            keepalive_timeout=_IDLE_CONNECTION_SECONDS,
            max_field_size=_MAX_TOKEN_BYTES if self._gateway.config.sso else _MAX_HEADER_BYTES,
        )
        transport.set_protocol(handler)
        handler.connection_made(transport)

    def forget(self, transport: asyncio.Transport) -> None:
        if timer := self._lingering.pop(transport, None):
            timer.cancel()
            transport.abort()

    def _refuse(self, transport: asyncio.Transport) -> None:
        """The connection stays open for a moment: closing it on a client that is still sending could lose the reply."""
        self._gateway.writer.count_unrecorded("overloaded")
        if len(self._lingering) >= _MAX_LINGERING:
            self.forget(next(iter(self._lingering)))
        self._lingering[transport] = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.forget, transport)
        transport.write(_REFUSAL)


class _Arrival(asyncio.Protocol):
    """A connection until aiohttp takes it over. One that was refused stays here, and what it sends is discarded."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._listener.receive(self._transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._listener.forget(self._transport)


class _Backlog(NamedTuple):
    size: int
    began: float
    last_moved: float


async def drop_stalled_clients(gateway: Gateway, server: web.Server) -> None:
    """Those that have stopped reading. One sweep for all connections costs less than a timer for each write."""
    backlogs: dict[asyncio.Transport, _Backlog] = {}
    while True:
        timeouts = gateway.config.timeouts
        await asyncio.sleep(min(timeouts.idle / 4, 5))
        now, previous, backlogs = asyncio.get_running_loop().time(), backlogs, {}
        # aiohttp forgets a transport that it has closed, which stays open until its backlog is sent.
        for transport in {*previous, *(connection.transport for connection in server.connections)}:
            if transport and (size := transport.get_write_buffer_size()):
                was = previous.get(transport, _Backlog(size, now, now))
                backlog = backlogs[transport] = _Backlog(size, was.began, was.last_moved if size == was.size else now)
                if now - backlog.last_moved >= timeouts.idle or now - backlog.began >= timeouts.total:
                    transport.abort()


def _raise_open_file_limit() -> int:
    """Returns the limit that then holds. The usual soft limit is only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _MAX_OPEN_FILES
    with suppress(ValueError, OSError):
        wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
