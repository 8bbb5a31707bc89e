"""What the transports share: the request, the reply, the pools and the errors."""

import asyncio
import functools
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Protocol, Self

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from gateway.core.errors import Fault, UpstreamError
from gateway.core.shortage import shortage_behind

# llama.cpp and uvicorn close a connection that has been idle for 5 s.
POOL_IDLE_SECONDS = 4
READ_BUFFER_BYTES = 2**16
_STALE_SECONDS = 1

BROKEN = (aiohttp.ClientError, HttpProcessingError, OSError)


class Target:
    """A request without its body, ready to be sent any number of times."""

    def __init__(self, method: str, url: URL, headers: Mapping[str, str], proxy: str | None) -> None:
        if url.scheme not in ("http", "https") or any("\r" in text or "\n" in text for text in headers.values()):
            raise unusable_address()
        self.method = method
        self.url = url
        self.headers = {name: value for name, value in headers.items() if name.lower() != "content-length"}
        try:
            self.proxy = URL(proxy) if proxy else None
        except ValueError:
            raise unusable_address() from None


class Content(Protocol):
    """A reply's body, as aiohttp's `StreamReader` gives it."""

    async def readany(self) -> bytes:
        """Whatever has arrived, or b"" at the end. Raises one of `BROKEN` where the body was cut."""

    def is_eof(self) -> bool:
        """Whether all of it has arrived."""

    def at_eof(self) -> bool:
        """Whether all of it has been read."""


class Response(ABC):
    """A reply whose headers have arrived. Release it, or use it with `async with`."""

    status: int
    headers: Mapping[str, str]
    content: Content

    @property
    def ends_with_connection(self) -> bool:
        """Whether it has neither a length nor chunks, so that a cut looks like its end."""
        is_chunked = "chunked" in self.headers.get("Transfer-Encoding", "").lower()
        return not is_chunked and "Content-Length" not in self.headers

    async def push_to(self, take: Callable[[bytes], bool]) -> None:  # noqa: B027
        """Give `take` each read as it arrives, without waking the caller, for as long as it returns True.

        This may return at any point, and leaves the rest in `content`. It raises only what `take` raises.
        """

    @abstractmethod
    def release(self) -> None:
        """Return the connection to the pool if the exchange is over. Otherwise close it, which stops the upstream."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.release()


class Transport(ABC):
    @abstractmethod
    async def send(self, target: Target, body: bytes, connect: float | None, fresh: bool) -> Response:
        """Send once, and return the reply whatever its status. Raises `UpstreamError`.

        `connect` is the seconds that connecting may take. With `fresh`, no pooled connection is used.
        """

    @abstractmethod
    async def close(self) -> None:
        """Close every connection."""


@functools.lru_cache(maxsize=64)
def connect_timeout(seconds: float | None) -> aiohttp.ClientTimeout:
    """A deadline for connecting alone, which aiohttp does not round up to a whole second."""
    return aiohttp.ClientTimeout(total=None, connect=seconds, ceil_threshold=1e9)


def unusable_address() -> UpstreamError:
    return UpstreamError(Fault.CONNECT, "could not be reached (an unusable address)")


def unreachable(error: Exception) -> UpstreamError:
    if shortage := _shortage(error) or _shortage_now():
        return shortage
    if isinstance(error, TimeoutError):
        return UpstreamError(Fault.CONNECT, "could not be reached in time", code="timeout")
    return UpstreamError(Fault.CONNECT, f"could not be reached ({_cause(error)})")


def not_http() -> UpstreamError:
    return UpstreamError(Fault.BAD_REPLY, "did not answer in HTTP")


def disconnected(error: BaseException, reused_at: float | None) -> UpstreamError:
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
