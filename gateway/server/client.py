"""A client on an HTTP connection. A stream's headers wait for content, or for the first keep-alive."""

import asyncio
import math
from collections.abc import Awaitable
from contextlib import suppress
from urllib.parse import quote

from aiohttp import HttpVersion11, web

from gateway.config.schema import Limits
from gateway.core.alarm import Alarm
from gateway.core.chunks import Chunk
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json, dumps
from gateway.dialects.base import Dialect
from gateway.keys.principal import Principal
from gateway.pipeline.request import Client
from gateway.pipeline.state import Gateway
from gateway.server.body import read_body, size_to_expect
from gateway.server.shortcuts import send_directly

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_MAX_RETRY_SECONDS = 60
_MAX_DROPPED_CHARACTERS = 2000  # proxies refuse large headers


def json_response(body: Json | bytes, headers: dict[str, str], status: int = 200) -> web.Response:
    data = body if isinstance(body, bytes) else dumps(body)
    return web.Response(body=data, status=status, headers=headers, content_type="application/json")


def error_response(error: ApiError, headers: dict[str, str], dialect: type[Dialect] = Dialect) -> web.Response:
    if error.retry_after is not None:
        headers["Retry-After"] = str(max(math.ceil(error.retry_after), 1))
        if error.retry_after > _MAX_RETRY_SECONDS or error.is_final:
            headers["x-should-retry"] = "false"  # some SDKs would sleep for as long as `Retry-After` says
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    status, body = error.verbatim or (error.status, dialect.error(error))
    return json_response(body, headers, status)


class HttpClient(Client):
    response: web.StreamResponse  # for aiohttp, once the request has been served

    def __init__(self, gateway: Gateway, request: web.BaseRequest) -> None:
        self._access = access = gateway.access
        self._request = request
        self.headers = request.headers
        self.address = access.client_ip(request.remote, request.headers)
        self.reply_headers = access.cors_headers(self.headers)
        if gateway.is_handing_over:
            self.reply_headers["Connection"] = "close"
        self._stream: web.StreamResponse | None = None
        self._origin: dict[str, str] = {}
        self._wire: asyncio.Transport | None = None  # once HTTP chunks are flowing on it
        self._alarm: Alarm | None = None
        self._keepalive: asyncio.Task[None] | None = None

    @property
    def has_begun(self) -> bool:
        return self._stream is not None

    @property
    def is_body_here(self) -> bool:
        return self._request.content.is_eof()

    def authenticate(self) -> Awaitable[Principal]:
        return self._access.authenticate(self.headers)

    def body_size(self, limits: Limits) -> int:
        return size_to_expect(self._request, limits)

    def read_body(self, limits: Limits, seconds: float) -> Awaitable[bytes | bytearray]:
        return read_body(self._request, limits, seconds)

    def start_keepalives(self, seconds: float) -> None:
        self._keepalive_seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._alarm = Alarm(self._loop, self._on_silence)
        self._alarm.set(self._loop.time() + seconds)

    def stop_keepalives(self) -> None:
        if self._alarm:
            self._alarm.close()
        if self._keepalive:
            self._keepalive.cancel()

    def set_origin(self, upstream: str, dropped: list[str], is_resumed: bool = False) -> None:
        self._origin = {"x-gateway-resumed" if is_resumed else "x-gateway-upstream": _as_header(upstream)}
        if dropped:
            names = ", ".join(_as_header(name) for name in dict.fromkeys(dropped))
            is_long = len(names) > _MAX_DROPPED_CHARACTERS
            self._origin["x-gateway-dropped-params"] = names[:_MAX_DROPPED_CHARACTERS] + "..." if is_long else names

    async def send(self, chunks: list[Chunk]) -> None:
        data = self.dialect.chunks(chunks)
        stream = self._stream
        if stream is None or self._origin:
            stream, data = await self._open(data)
        if data:
            if self._alarm:
                self._alarm.due = self._loop.time() + self._keepalive_seconds
            await stream.write(data)
            if self._wire is None and stream.headers.get("Transfer-Encoding") == "chunked":
                self._wire = self._request.transport

    def send_at_once(self, chunks: list[Chunk]) -> bool:
        """`send`, unless the client is behind or there is more to do than write."""
        wire = self._wire
        if wire is None or self._origin or wire.is_closing() or wire.get_write_buffer_size():
            return False
        if data := self.dialect.chunks(chunks):
            if self._alarm:
                self._alarm.due = self._loop.time() + self._keepalive_seconds
            wire.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    async def end_stream(self, data: bytes) -> None:
        self.stop_keepalives()
        self.response, data = await self._open(data)
        self.has_ended = True
        await self.response.write_eof(data)

    async def send_whole(self, body: bytes) -> None:
        """Sent here, not left to aiohttp, so that the record can tell whether the client took it."""
        headers = self.reply_headers | self._origin
        headers["Content-Type"] = self.dialect.reply_type
        self.has_ended = True
        if (sent := send_directly(self._request, headers, body)) is not None:
            self.response = sent
            return
        self.response = web.Response(body=body, headers=headers)
        await self.response.prepare(self._request)
        await self.response.write_eof()

    async def send_error(self, error: ApiError) -> None:
        if self._stream is not None:
            self.response = self._stream
            await self._break_stream(error)
            return
        self.response = error_response(error, self.reply_headers | self._origin, type(self.dialect))
        if error.status in (408, 503):
            self.response.force_close()

    def abort(self) -> None:
        if transport := self._request.transport:
            transport.abort()

    async def _break_stream(self, error: ApiError) -> None:
        await self.end_stream(self.dialect.stream_error(error))

    async def _open(self, data: bytes) -> tuple[web.StreamResponse, bytes]:
        origin, self._origin = self._origin, {}
        if self._stream is None:
            self._stream = _Stream(headers=self.reply_headers | origin | _STREAM_HEADERS)
            await self._stream.prepare(self._request)
        elif origin:
            # The headers have left: with a keep-alive, or with the part of a stream that came before it was resumed.
            data = "".join(f": {name}: {value}\n" for name, value in origin.items()).encode() + b"\n" + data
        return self._stream, data

    def _on_silence(self) -> None:
        assert self._alarm is not None
        self._alarm.set(self._loop.time() + self._keepalive_seconds)
        transport = self._request.transport
        if transport and not transport.get_write_buffer_size():
            self._keepalive = self._loop.create_task(self._send_keepalive())

    async def _send_keepalive(self) -> None:
        with suppress(ConnectionError):
            if self._stream is None:
                self._stream = _Stream(headers=self.reply_headers | _STREAM_HEADERS)
                await self._stream.prepare(self._request)
            await self._stream.write(self.dialect.keepalive())


class ByteClient(HttpClient):
    """For a stream that has no room for a keep-alive or an error. Only its last HTTP chunk says that it is whole."""

    def __init__(self, gateway: Gateway, request: web.BaseRequest) -> None:
        super().__init__(gateway, request)
        # HTTP/1.0 has no chunks, so that a cut would look like the end. Such a client gets all of it, or an error.
        self._held = bytearray() if request.version < HttpVersion11 else None

    def start_keepalives(self, seconds: float) -> None:
        pass

    async def send(self, chunks: list[Chunk]) -> None:
        if self._held is None:
            return await super().send(chunks)
        self._held += self.dialect.chunks(chunks)
        if len(self._held) > self.dialect.max_bytes:
            message = "The answer is larger than limits.max_body_mb, so it needs HTTP/1.1"
            raise ApiError(502, message, "upstream_error", outcome="failed")
        return None

    async def end_stream(self, data: bytes) -> None:
        await (super().end_stream(data) if self._held is None else self.send_whole(bytes(self._held)))

    async def _break_stream(self, error: ApiError) -> None:
        self.has_ended = True
        self.abort()

    async def _open(self, data: bytes) -> tuple[web.StreamResponse, bytes]:
        if self._stream is None:
            origin, self._origin = self._origin, {}
            own = _STREAM_HEADERS | {"Content-Type": self.dialect.reply_type}
            self._stream = _Stream(headers=self.reply_headers | origin | own)
            await self._stream.prepare(self._request)
        return self._stream, data


class _Stream(web.StreamResponse):
    # The first bytes always follow at once, so the headers share their packet, as they do in `web.Response`.
    _send_headers_immediately = False


def _as_header(name: str) -> str:
    """Names come from clients and from the file, so anything but plain ASCII is percent-encoded."""
    return name if name.isascii() and name.replace("-", "_").isidentifier() else quote(name, safe="[]/:@ ")
