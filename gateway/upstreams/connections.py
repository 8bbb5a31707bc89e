"""What all upstreams share for the life of the process: the pools of connections, and work that outlives its request.

Requests are sent below aiohttp's `ClientSession` and its documented API. A session builds each request's URL and
headers anew, starts a task to write its body, and wakes one for each chunk of the response. What else it adds (cookies,
redirects, its own deadlines) a gateway has to switch off. Resolving, connecting, TLS and proxies are aiohttp's.
"""

import asyncio
import os
import socket
from collections import defaultdict, deque
from collections.abc import Coroutine, Mapping
from time import monotonic
from typing import Any

import aiohttp
from yarl import URL

from gateway.core.errors import Fault, UpstreamError
from gateway.core.shortage import shortage_behind
from gateway.upstreams.http_connection import BROKEN, HttpConnection, NotHttp, Response

# llama.cpp and uvicorn close a connection that has been idle for 5 s.
_POOL_IDLE_SECONDS = 4
_STALE_SECONDS = 1
# Networks drop a connection that is silent for minutes, as one is while a model thinks. macOS has its own first name.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}


class PreparedRequest:
    """A request without its body, ready to be sent any number of times."""

    def __init__(self, method: str, url: URL, headers: Mapping[str, str], proxy: str | None) -> None:
        self.url = url
        self.has_body = method != "GET"
        if proxy and not proxy.lower().startswith(("http://", "https://")):
            raise UpstreamError(Fault.CONNECT, "could not be reached (the environment's proxy is not an HTTP proxy)")
        try:
            if url.scheme not in ("http", "https") or any("\r" in text or "\n" in text for text in headers.values()):
                raise ValueError("not HTTP")
            self.pool_key = str(url.origin()), proxy
            self.request = aiohttp.ClientRequest(
                method, url, headers=headers, proxy=URL(proxy) if proxy else None, loop=asyncio.get_running_loop()
            )
            head = _head_of(self.request)
        except ValueError:
            raise UpstreamError(Fault.CONNECT, "could not be reached (an unusable address)") from None
        # With a body, this is a format that takes its length.
        self.head = head.replace(b"%", b"%%") + b"Content-Length: %d\r\n\r\n" if self.has_body else head + b"\r\n"


class Connections:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._connector = aiohttp.TCPConnector(limit=0, force_close=True, socket_factory=_socket_with_keepalive)
        self._pools: defaultdict[tuple[str, str | None], _Pool] = defaultdict(_Pool)
        self._tasks: set[asyncio.Task[Any]] = set()

    async def send(self, prepared: PreparedRequest, body: bytes, connect: float | None, fresh: bool) -> Response:
        """Send once, and return the response whatever its status. Raises `UpstreamError`.

        `connect` is the seconds that connecting may take. With `fresh`, no pooled connection is used.
        """
        connection = None if fresh else self._pools[prepared.pool_key].take()
        reused_at = self._loop.time() if connection else None
        connection = connection or await self._connect(prepared, connect, fresh)
        response = connection.send(prepared.head % len(body) if prepared.has_body else prepared.head, body)
        try:
            while not response.status:
                await response.wait_for_data()
        except BaseException as error:
            response.release()
            if isinstance(error, NotHttp):
                raise UpstreamError(Fault.BAD_REPLY, "did not answer in HTTP") from None
            if isinstance(error, BROKEN):
                raise _disconnected(error, reused_at) from None
            raise
        return response

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run work that must outlive its request. Shutdown waits for it, so it must end by itself."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self, grace_seconds: float) -> None:
        """Give the spawned work this long to end, cancel what is left, and close every connection."""
        deadline = monotonic() + grace_seconds
        while self._tasks and (left := deadline - monotonic()) > 0:
            await asyncio.wait(self._tasks, timeout=left)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._connector.close()

    async def _connect(self, prepared: PreparedRequest, seconds: float | None, fresh: bool) -> HttpConnection:
        # Without the threshold, aiohttp would round the deadline up to a whole second.
        timeout = aiohttp.ClientTimeout(total=None, connect=seconds, ceil_threshold=1e9)
        try:
            opened = await self._connector.connect(prepared.request, [], timeout)
        except (*BROKEN, ValueError) as error:
            raise _unreachable(error) from None
        if opened.transport is None or opened.transport.is_closing():
            opened.close()
            raise _disconnected(ConnectionResetError(), None)
        return HttpConnection(opened, None if fresh else self._pools[prepared.pool_key].put)


class _Pool:
    """The idle connections to one origin, the longest idle first."""

    def __init__(self) -> None:
        self._idle: deque[HttpConnection] = deque()
        self._is_sweep_due = False

    def take(self) -> HttpConnection | None:
        while self._idle:
            connection = self._idle.pop()
            if monotonic() - connection.idle_since < _POOL_IDLE_SECONDS and not connection.transport.is_closing():
                return connection
            connection.close()
        return None

    def put(self, connection: HttpConnection) -> None:
        connection.idle_since = monotonic()
        self._idle.append(connection)
        if not self._is_sweep_due:
            self._sweep()

    def _sweep(self) -> None:
        while self._idle and monotonic() - self._idle[0].idle_since >= _POOL_IDLE_SECONDS:
            self._idle.popleft().close()
        self._is_sweep_due = bool(self._idle)
        if self._idle:
            asyncio.get_running_loop().call_later(_POOL_IDLE_SECONDS, self._sweep)


def _socket_with_keepalive(address: aiohttp.AddrInfoType) -> socket.socket:
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return opened


def _head_of(request: aiohttp.ClientRequest) -> bytes:
    """The request line and the headers, but for the body's length."""
    headers, path, proxy = request.headers.copy(), request.url.raw_path_qs, request.proxy
    headers.popall("Content-Length", None)
    headers["Accept-Encoding"] = "gzip"  # servers disagree about what "deflate" means
    if proxy and not request.is_ssl():
        path = str(request.url)
        if proxy.user or proxy.password:
            headers["Proxy-Authorization"] = aiohttp.encode_basic_auth(proxy.user or "", proxy.password or "")
    lines = [f"{request.method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "".join(f"{line}\r\n" for line in lines).encode()


def _unreachable(error: Exception) -> UpstreamError:
    if shortage := _shortage(error) or _shortage_now():
        return shortage
    if isinstance(error, TimeoutError):
        return UpstreamError(Fault.CONNECT, "could not be reached in time", code="timeout")
    return UpstreamError(Fault.CONNECT, f"could not be reached ({_cause(error)})")


def _disconnected(error: BaseException, reused_at: float | None) -> UpstreamError:
    """`reused_at` is the loop's time of sending, where that was on a pooled connection."""
    if shortage := _shortage(error):
        return shortage
    # A connection that was closed while idle fails at once. After longer, the upstream may have worked on the prompt.
    if reused_at is not None and asyncio.get_running_loop().time() - reused_at <= _STALE_SECONDS:
        return UpstreamError(Fault.STALE, "had closed a pooled connection")
    return UpstreamError(Fault.RESET, "closed the connection without answering")


def _shortage(error: BaseException) -> UpstreamError | None:
    shortage = shortage_behind(error)
    return UpstreamError(Fault.OVERLOADED, f"could not be called ({shortage})") if shortage else None


def _shortage_now() -> UpstreamError | None:
    """A resolver that has no descriptor reports only that the name is unknown, so this asks for one."""
    try:
        socket.socket().close()
    except OSError as error:
        return _shortage(error)
    return None


def _cause(error: Exception) -> str:
    """Why a connection failed. aiohttp's own text would give away the address."""
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its name does not resolve"
    if isinstance(error, aiohttp.ClientConnectorError) and error.errno:
        return os.strerror(error.errno).lower()
    return "the proxy refused" if isinstance(error, aiohttp.ClientHttpProxyError) else "no connection"
