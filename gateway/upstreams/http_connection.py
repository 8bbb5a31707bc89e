"""One open connection to an upstream, and the response that is arriving on it. httptools does the parsing."""

import asyncio
import zlib
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Self

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser
from multidict import CIMultiDict

BROKEN = (aiohttp.ClientError, HttpProcessingError, OSError)
_READ_BUFFER_BYTES = 2**16
_MAX_BYTES_WITHOUT_CONTENT = 2**18  # of headers, trailers or chunk extensions in a row
_COMPRESSIONS = (b"gzip", b"deflate")


class NotHttp(ConnectionError):
    pass


class HttpConnection(asyncio.Protocol):
    """Takes over a connection that aiohttp has opened. `on_idle` is given it whenever it can serve another request."""

    def __init__(self, connection: Connection, on_idle: Callable[["HttpConnection"], None] | None) -> None:
        assert connection.transport is not None and connection.protocol is not None
        self.transport = connection.transport
        self.idle_since = 0.0
        self.parts: list[bytes] = []  # of the body, not yet read
        self._opened, self._opener = connection, connection.protocol
        self._on_idle = on_idle
        self._loop = asyncio.get_running_loop()
        self._response: Response | None = None
        self._headers: dict[bytes, bytes] = {}
        self._can_be_reused = False
        self._unread_bytes = self._bytes_without_content = 0
        self._is_paused = False
        # The parser calls these two directly, so a header or a chunk costs no Python.
        self.on_header, self.on_body = self._headers.__setitem__, self.parts.append
        self._parser = HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(  # as aiohttp reads replies
            lenient_headers=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        self.transport.set_protocol(self)

    def send(self, head: bytes, body: bytes) -> "Response":
        self._response = response = Response(self, self._loop)
        self._can_be_reused = False
        self.transport.writelines((head, body))
        return response

    def take_parts(self) -> bytes:
        data = b"".join(self.parts)
        self.parts.clear()
        self._unread_bytes = 0
        if self._is_paused:
            self._is_paused = False
            self.transport.resume_reading()
        return data

    def release(self, is_complete: bool) -> None:
        self._response = None
        if is_complete and self._can_be_reused and self._on_idle and not self.transport.get_write_buffer_size():
            if self.parts:
                self.take_parts()
            self._on_idle(self)
        else:
            self.close()

    def close(self) -> None:
        self._can_be_reused = self._is_paused = False
        # Closing would wait, perhaps for ever, for the upstream to take the rest of the body.
        if not self.transport.is_closing() and self.transport.get_write_buffer_size():
            self.transport.abort()
        self._opened.close()

    # What the event loop and the parser call

    def data_received(self, data: bytes) -> None:
        response, parts = self._response, self.parts
        if response is None or response.has_ended:
            self.close()  # nothing was asked
            return
        parts_before = len(parts)
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self._give_up(response)
            return
        if len(parts) > parts_before or response.has_ended:
            self._bytes_without_content = 0
        else:
            self._bytes_without_content += len(data)
            if self._bytes_without_content > _MAX_BYTES_WITHOUT_CONTENT:
                self._give_up(response)
        response.wake()
        if parts and not response.has_ended:
            self._unread_bytes += len(data)
            if self._unread_bytes > 2 * _READ_BUFFER_BYTES and not self._is_paused:
                self._pause()

    def on_message_begin(self) -> None:
        if self._response is None or self._response.status:
            raise NotHttp  # a second reply to one request, which the next request must not get

    def on_headers_complete(self) -> None:
        response, status = self._response, self._parser.get_status_code()
        if response and status >= 200:
            response.begin(status, dict(zip(map(bytes.lower, self._headers), self._headers.values(), strict=True)))
        self._headers.clear()

    def on_message_complete(self) -> None:
        self._headers.clear()  # of trailers
        if self._response and self._response.status:
            self._response.has_ended = True
            self._can_be_reused = self._parser.should_keep_alive()

    def connection_lost(self, error: Exception | None) -> None:
        self._can_be_reused = self._is_paused = False
        self._opener.connection_lost(error)
        self._opened.close()
        if response := self._response:
            response.note_disconnection(error)
        del self._parser  # which refers to this

    def _pause(self) -> None:
        self._is_paused = True
        self.transport.pause_reading()
        # TLS would read ahead, and throw away what it holds if the upstream then closed without saying so.
        if set_limits := getattr(self.transport, "set_read_buffer_limits", None):
            set_limits(high=1, low=0)

    def _give_up(self, response: "Response") -> None:
        response.fail(NotHttp())
        self.close()


class Response:
    """Release it, or use it with `async with`. `status` is 0 until the headers have arrived."""

    content: "Response | _Inflating"  # the body

    def __init__(self, connection: HttpConnection, loop: asyncio.AbstractEventLoop) -> None:
        self.status = 0
        self.has_ended = False
        self._connection: HttpConnection | None = connection
        self._parts = connection.parts
        self._loop = loop
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._take: Callable[[bytes], bool] | None = None

    def begin(self, status: int, fields: dict[bytes, bytes]) -> None:
        self.status, self._fields = status, fields
        is_compressed = b"content-encoding" in fields and fields[b"content-encoding"].strip().lower() in _COMPRESSIONS
        self.content = _Inflating(self) if is_compressed else self

    @cached_property
    def headers(self) -> Mapping[str, str]:
        fields = self._fields.items()
        return CIMultiDict({name.strip().decode("latin-1"): value.strip().decode("latin-1") for name, value in fields})

    @property
    def ends_with_connection(self) -> bool:
        """Whether it has neither a length nor chunks, so that a cut looks like its end."""
        is_chunked = "chunked" in self.headers.get("Transfer-Encoding", "").lower()
        return not is_chunked and "Content-Length" not in self.headers

    def note_disconnection(self, error: Exception | None) -> None:
        if self.status and not (error or self._error) and self.ends_with_connection:
            self.has_ended = True
        self.fail(error or ConnectionResetError())

    def fail(self, error: Exception) -> None:
        if not self.has_ended:
            self._error = self._error or error
        self.wake()

    def wake(self) -> None:
        """Something has arrived. While `_take` deals with it here, the waiting task sleeps on."""
        waiter = self._waiter
        if waiter is None or waiter.done():
            return
        if self._take and self._connection and not (self.has_ended or self._error):
            try:
                if not self._parts or self._take(self._connection.take_parts()):
                    return
            except Exception as error:
                waiter.set_exception(error)
                return
        waiter.set_result(None)

    def wait_for_data(self) -> asyncio.Future[None]:
        """Raises once there can be no more."""
        if self._error:
            raise self._error
        self._waiter = self._loop.create_future()
        return self._waiter

    async def readany(self) -> bytes:
        """Whatever has arrived, or b"" at the end. Raises one of `BROKEN` where the body was cut."""
        while not (self._parts or self.has_ended):
            await self.wait_for_data()
        return self._connection.take_parts() if self._connection else b""

    def is_eof(self) -> bool:
        """Whether all of the body has arrived."""
        return self.has_ended

    def at_eof(self) -> bool:
        """Whether all of it has been read."""
        return self.has_ended and not self._parts

    async def push_to(self, take: Callable[[bytes], bool]) -> None:
        """Give `take` each read as it arrives, without waking the caller, for as long as it returns True.

        This may return at any point, and leaves the rest in `content`. It raises only what `take` raises.
        """
        if self.content is self and not (self._parts or self.has_ended or self._error):
            self._take = take
            try:
                await self.wait_for_data()
            finally:
                self._take = self._waiter = None

    def release(self) -> None:
        """Return the connection to the pool if the exchange is over. Otherwise close it, which stops the upstream."""
        if connection := self._connection:
            connection.release(self.has_ended)
            self._connection, self._parts, self._waiter, self.has_ended = None, [], None, True
            self._error = None  # its traceback leads back here
            if self.status:
                del self.content  # and so does this

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.release()


class _Inflating:
    """A compressed body, read a bounded piece at a time."""

    def __init__(self, compressed: Response) -> None:
        self._compressed = compressed
        self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes the header of gzip or of deflate
        self._has_begun = False

    async def readany(self) -> bytes:
        while True:
            if self._inflater.eof:  # gzip allows one member after another
                data = self._inflater.unused_data or await self._compressed.readany()
                if not data:
                    return b""
                self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            else:
                data = self._inflater.unconsumed_tail
            # What was left inside the inflater comes out before more is waited for.
            if inflated := self._inflate(data):
                return inflated
            if self._inflater.eof:
                continue
            if not (data := await self._compressed.readany()):
                if self._has_begun:
                    raise ConnectionResetError
                return b""
            self._has_begun = True
            if inflated := self._inflate(data):
                return inflated

    def is_eof(self) -> bool:
        return self._compressed.is_eof()

    def at_eof(self) -> bool:
        return self._compressed.at_eof() and self._inflater.eof and not self._inflater.unused_data

    def _inflate(self, data: bytes) -> bytes:
        try:
            return self._inflater.decompress(data, _READ_BUFFER_BYTES)
        except zlib.error:
            raise ConnectionResetError from None
