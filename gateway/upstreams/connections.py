"""Sends requests on aiohttp's connections, below its `ClientSession`.

A session builds each request's URL and headers anew, and starts a task to write its body. What else it adds (cookies,
redirects, its own deadlines) a gateway has to switch off. Connecting, TLS, proxies, pooling and parsing are aiohttp's.
"""

import asyncio
import os
import time
from collections.abc import Coroutine, Mapping
from typing import Any, Self
from weakref import WeakSet

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, RawResponseMessage
from yarl import URL

from gateway.core.errors import Fault, UpstreamError

# llama.cpp and uvicorn close a connection that has been idle for 5 s.
_POOL_IDLE_SECONDS = 4
_READ_BUFFER_BYTES = 2**16

BROKEN = (aiohttp.ClientError, HttpProcessingError, OSError)


class Target:
    """A request without its body, ready to be sent any number of times."""

    def __init__(self, method: str, url: URL, headers: Mapping[str, str], proxy: str | None) -> None:
        try:
            if url.scheme not in ("http", "https") or any("\r" in text or "\n" in text for text in headers.values()):
                raise ValueError
            self.request = aiohttp.ClientRequest(
                method, url, headers=headers, proxy=URL(proxy) if proxy else None, loop=asyncio.get_running_loop()
            )
        except ValueError:
            raise UpstreamError(Fault.CONNECT, "could not be reached (an unusable address)") from None
        self._head = b""

    def head(self, body: bytes) -> bytes:
        if not self._head:  # built late, since connecting adds a proxy's credentials
            request = self.request
            path = str(request.url) if request.proxy and not request.is_ssl() else request.url.raw_path_qs
            lines = [f"{name}: {value}" for name, value in request.headers.items() if name.lower() != "content-length"]
            self._head = "\r\n".join((f"{request.method} {path} HTTP/1.1", *lines)).encode()
        if self.request.method == "GET":
            return self._head + b"\r\n\r\n"
        return b"%b\r\nContent-Length: %d\r\n\r\n" % (self._head, len(body))


class Response:
    """A reply whose headers have arrived. Release it, or use it with `async with`."""

    __slots__ = ("_connection", "content", "headers", "status")

    def __init__(self, connection: Connection, message: RawResponseMessage, content: aiohttp.StreamReader) -> None:
        self._connection = connection
        self.status = message.code
        self.headers = message.headers
        self.content = content

    def release(self) -> None:
        """Return the connection to the pool if the exchange is over. Otherwise close it, which stops the upstream."""
        transport = self._connection.transport
        if transport and self.content.is_eof() and not transport.get_write_buffer_size():
            self._connection.release()
        else:
            _drop(self._connection)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.release()


class Connections:
    """What all upstreams share for the life of the process."""

    def __init__(self) -> None:
        self._pooled = aiohttp.TCPConnector(limit=0, keepalive_timeout=_POOL_IDLE_SECONDS)
        self._fresh = aiohttp.TCPConnector(limit=0, force_close=True)
        self._used: WeakSet[ResponseHandler] = WeakSet()
        self._timeouts: dict[float | None, aiohttp.ClientTimeout] = {}
        self._chores: set[asyncio.Task[Any]] = set()

    async def send(self, target: Target, body: bytes, connect: float | None, fresh: bool) -> Response:
        """Send once, and return the reply whatever its status."""
        timeout = self._timeouts.get(connect)
        if timeout is None:
            timeout = self._timeouts[connect] = aiohttp.ClientTimeout(connect=connect, ceil_threshold=1e9)
        try:
            connection = await (self._fresh if fresh else self._pooled).connect(target.request, [], timeout)
        except TimeoutError:
            raise UpstreamError(Fault.CONNECT, "could not be reached in time", code="timeout") from None
        except (*BROKEN, ValueError) as error:
            raise UpstreamError(Fault.CONNECT, f"could not be reached ({_cause(error)})") from None
        protocol = connection.protocol
        assert protocol is not None
        # Only on a connection that had been idle is a disconnect no fault of the upstream.
        was_reused = protocol in self._used
        if not was_reused:
            self._used.add(protocol)
        try:
            protocol.set_response_params(read_until_eof=True, read_bufsize=_READ_BUFFER_BYTES)
            if protocol.transport is None or protocol.transport.is_closing():
                raise ConnectionResetError
            protocol.transport.writelines((target.head(body), body))
            message, content = await protocol.read()
            while 100 <= message.code < 200:
                message, content = await protocol.read()
        except BaseException as error:
            _drop(connection)
            if isinstance(error, HttpProcessingError):
                raise UpstreamError(Fault.BAD_REPLY, "did not answer in HTTP") from None
            if not isinstance(error, (*BROKEN, aiohttp.EofStream)):
                raise
            if was_reused:
                raise UpstreamError(Fault.STALE, "had closed a pooled connection") from None
            raise UpstreamError(Fault.RESET, "closed the connection without answering") from None
        return Response(connection, message, content)

    def spawn(self, chore: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run work that must outlive its request. Shutdown waits for it, so it must end by itself."""
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return task

    async def close(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        while self._chores and (left := deadline - time.monotonic()) > 0:
            await asyncio.wait(self._chores, timeout=left)
        for task in self._chores:
            task.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        await self._pooled.close()
        await self._fresh.close()


def _drop(connection: Connection) -> None:
    # Closing would wait, perhaps for ever, for the upstream to take the rest of the body.
    if (transport := connection.transport) and transport.get_write_buffer_size():
        transport.abort()
    connection.close()


def _cause(error: Exception) -> str:
    """Why a connection failed. aiohttp's own text would give away the address."""
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its name does not resolve"
    if isinstance(error, aiohttp.ClientConnectorError) and error.errno:
        return os.strerror(error.errno).lower()
    return "the proxy refused" if isinstance(error, aiohttp.ClientHttpProxyError) else "no connection"
