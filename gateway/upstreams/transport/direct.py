"""Sends requests on connections that aiohttp opens, below its `ClientSession` and its documented API.

A session builds each request's URL and headers anew, starts a task to write its body, and wakes one for each chunk of
the reply. What else it adds (cookies, redirects, its own deadlines) a gateway has to switch off. Resolving, connecting,
TLS and proxies are aiohttp's.
"""

import asyncio
from collections import deque
from time import monotonic
from weakref import WeakKeyDictionary

import aiohttp
from yarl import URL

from gateway.upstreams.transport.base import (
    BROKEN,
    POOL_IDLE_SECONDS,
    Response,
    Target,
    Transport,
    connect_timeout,
    disconnected,
    not_http,
    unreachable,
    unusable_address,
)
from gateway.upstreams.transport.link import Link, NotHttp


class DirectTransport(Transport):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._prepared: WeakKeyDictionary[Target, _PreparedRequest] = WeakKeyDictionary()
        self._pools: dict[tuple[URL, URL | None], _Pool] = {}

    async def send(self, target: Target, body: bytes, connect: float | None, fresh: bool) -> Response:
        prepared = self._prepared.get(target) or self._prepare(target)
        link = None if fresh else prepared.pool.take()
        reused_at = self._loop.time() if link else None
        link = link or await self._connect(prepared, connect, fresh)
        reply = link.send(prepared.head % len(body) if prepared.has_body else prepared.head, body)
        try:
            while not reply.status:
                await reply.news()
        except BaseException as error:
            reply.release()
            if isinstance(error, NotHttp):
                raise not_http() from None
            if isinstance(error, BROKEN):
                raise disconnected(error, reused_at) from None
            raise
        return reply

    async def close(self) -> None:
        await self._connector.close()

    def _prepare(self, target: Target) -> "_PreparedRequest":
        try:
            pool = self._pools.setdefault((target.url.origin(), target.proxy), _Pool())
            prepared = self._prepared[target] = _PreparedRequest(target, pool)
        except ValueError:
            raise unusable_address() from None
        return prepared

    async def _connect(self, prepared: "_PreparedRequest", seconds: float | None, fresh: bool) -> Link:
        try:
            connection = await self._connector.connect(prepared.request, [], connect_timeout(seconds))
        except (*BROKEN, ValueError) as error:
            raise unreachable(error) from None
        if connection.transport is None or connection.transport.is_closing():
            connection.close()
            raise disconnected(ConnectionResetError(), None)
        return Link(connection, None if fresh else prepared.pool.put)


class _Pool:
    """The idle connections to one origin, the longest idle first."""

    def __init__(self) -> None:
        self._idle: deque[Link] = deque()
        self._is_sweep_due = False

    def take(self) -> Link | None:
        while self._idle:
            link = self._idle.pop()
            if monotonic() - link.idle_since < POOL_IDLE_SECONDS and not link.transport.is_closing():
                return link
            link.close()
        return None

    def put(self, link: Link) -> None:
        link.idle_since = monotonic()
        self._idle.append(link)
        if not self._is_sweep_due:
            self._sweep()

    def _sweep(self) -> None:
        while self._idle and monotonic() - self._idle[0].idle_since >= POOL_IDLE_SECONDS:
            self._idle.popleft().close()
        self._is_sweep_due = bool(self._idle)
        if self._idle:
            asyncio.get_running_loop().call_later(POOL_IDLE_SECONDS, self._sweep)


class _PreparedRequest:
    """A target's request line and headers, built once. With a body, `head` is a format that takes its length."""

    def __init__(self, target: Target, pool: _Pool) -> None:
        self.pool = pool
        self.request = request = aiohttp.ClientRequest(
            target.method, target.url, headers=target.headers, proxy=target.proxy, loop=asyncio.get_running_loop()
        )
        headers, path = request.headers.copy(), request.url.raw_path_qs
        headers.popall("Content-Length", None)
        headers["Accept-Encoding"] = "gzip"  # servers disagree about what "deflate" means
        if target.proxy and not request.is_ssl():
            path = str(request.url)
            if target.proxy.user or target.proxy.password:
                credentials = aiohttp.encode_basic_auth(target.proxy.user or "", target.proxy.password or "")
                headers["Proxy-Authorization"] = credentials
        lines = [f"{request.method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        head = "\r\n".join(lines).encode()
        self.has_body = request.method != "GET"
        self.head = (
            head.replace(b"%", b"%%") + b"\r\nContent-Length: %d\r\n\r\n" if self.has_body else head + b"\r\n\r\n"
        )
