"""Two ways past parts of aiohttp's server that a model's call does not need. Together they save a tenth of its time."""

import functools
import time
from collections.abc import Awaitable, Callable, Mapping
from email.utils import formatdate
from typing import Any

from aiohttp import HttpVersion11, web
from aiohttp.http import SERVER_SOFTWARE

_MAX_BYTES = 2**16  # for a larger body, aiohttp waits until the client has taken it
_header_line = "%s: %s\r\n".__mod__


def route_directly(server: web.Server, posts: Mapping[str, Callable[[Any], Awaitable[web.StreamResponse]]]) -> None:
    """Hand a POST for exactly one of these paths to its handler. The application's router gets everything else."""
    application = server.request_handler

    def dispatch(request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
        is_plain = request.method == "POST" and "Expect" not in request.headers
        return (posts.get(request.path, application) if is_plain else application)(request)

    server.request_handler = dispatch


class _AlreadySent(web.StreamResponse):
    @property
    def keep_alive(self) -> bool:
        return True

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


_ALREADY_SENT = _AlreadySent()


def send_directly(request: web.BaseRequest, headers: dict[str, str], body: bytes) -> web.StreamResponse | None:
    """Write a small reply with status 200 as aiohttp would. In any other case, write nothing and return None."""
    transport = request.transport
    if transport is None or transport.is_closing() or transport.get_write_buffer_size() or len(body) > _MAX_BYTES:
        return None
    lines = "".join(map(_header_line, headers.items()))
    has_line_break = not lines.count("\r") == lines.count("\n") == len(headers)
    if has_line_break or request.version != HttpVersion11 or not request.keep_alive:
        return None
    transport.write(
        b"%b%bContent-Length: %d\r\n\r\n%b" % (_status_and_date(int(time.time())), lines.encode(), len(body), body)
    )
    return _ALREADY_SENT


@functools.lru_cache(maxsize=1)
def _status_and_date(second: int) -> bytes:
    return f"HTTP/1.1 200 OK\r\nDate: {formatdate(second, usegmt=True)}\r\nServer: {SERVER_SOFTWARE}\r\n".encode()
