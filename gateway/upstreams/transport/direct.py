"""Sends requests on aiohttp's connections, below its `ClientSession` and its documented API.

A session builds each request's URL and headers anew, and starts a task to write its body. What else it adds (cookies,
redirects, its own deadlines) a gateway has to switch off. Connecting, TLS, proxies, pooling and parsing are aiohttp's.
"""

import asyncio
from weakref import WeakKeyDictionary, WeakSet

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, RawResponseMessage

from gateway.upstreams.transport.base import (
    BROKEN,
    READ_BUFFER_BYTES,
    Response,
    Target,
    Transport,
    connect_timeout,
    disconnected,
    not_http,
    unreachable,
    unusable_address,
)


class DirectTransport(Transport):
    def __init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._prepared: WeakKeyDictionary[Target, _PreparedRequest] = WeakKeyDictionary()
        self._used: WeakSet[ResponseHandler] = WeakSet()

    async def send(self, target: Target, body: bytes, connect: float | None, fresh: bool) -> Response:
        prepared = self._prepared.get(target)
        if prepared is None:
            prepared = self._prepared[target] = _PreparedRequest(target)
        connector = self._fresh if fresh else self._pooled
        try:
            connection = await connector.connect(prepared.request, [], connect_timeout(connect))
        except (*BROKEN, ValueError) as error:
            raise unreachable(error) from None
        protocol = connection.protocol
        assert protocol is not None
        reused_at = self._loop.time() if protocol in self._used else None
        if reused_at is None:
            self._used.add(protocol)
        try:
            protocol.set_response_params(read_until_eof=True, read_bufsize=READ_BUFFER_BYTES)
            if protocol.transport is None or protocol.transport.is_closing():
                raise ConnectionResetError
            protocol.transport.writelines((prepared.head(body), body))
            message, content = await protocol.read()
            while 100 <= message.code < 200:
                message, content = await protocol.read()
        except BaseException as error:
            _drop(connection)
            if isinstance(error, HttpProcessingError):
                raise not_http() from None
            if isinstance(error, (*BROKEN, aiohttp.EofStream)):
                raise disconnected(error, reused_at) from None
            raise
        return _DirectResponse(connection, message, content)


class _PreparedRequest:
    """A target's request line and headers, built once."""

    def __init__(self, target: Target) -> None:
        try:
            self.request = aiohttp.ClientRequest(
                target.method, target.url, headers=target.headers, proxy=target.proxy, loop=asyncio.get_running_loop()
            )
        except ValueError:
            raise unusable_address() from None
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


class _DirectResponse(Response):
    __slots__ = ("_connection",)

    def __init__(self, connection: Connection, message: RawResponseMessage, content: aiohttp.StreamReader) -> None:
        self._connection = connection
        self.status = message.code
        self.headers = message.headers
        self.content = content

    def release(self) -> None:
        transport = self._connection.transport
        if transport and self.content.is_eof() and not transport.get_write_buffer_size():
            self._connection.release()
        else:
            _drop(self._connection)


def _drop(connection: Connection) -> None:
    # Closing would wait, perhaps for ever, for the upstream to take the rest of the body.
    if (transport := connection.transport) and transport.get_write_buffer_size():
        transport.abort()
    connection.close()
