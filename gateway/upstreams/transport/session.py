"""Sends requests through aiohttp's `ClientSession`, using only its documented API."""

import asyncio
import io
from types import SimpleNamespace

import aiohttp

from gateway.upstreams.transport.base import (
    BROKEN,
    POOL_IDLE_SECONDS,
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


class SessionTransport(Transport):
    def __init__(self) -> None:
        self._pooled_session = _session_on(aiohttp.TCPConnector(limit=0, keepalive_timeout=POOL_IDLE_SECONDS))
        self._fresh_session = _session_on(aiohttp.TCPConnector(limit=0, force_close=True))

    async def send(self, target: Target, body: bytes, connect: float | None, fresh: bool) -> Response:
        sending = _Sending()
        try:
            response = await (self._fresh_session if fresh else self._pooled_session).request(
                target.method,
                target.url,
                headers=target.headers,
                data=io.BytesIO(body) if body else None,  # aiohttp warns of a large body given as bytes
                proxy=target.proxy,
                allow_redirects=False,
                timeout=connect_timeout(connect),
                middlewares=(sending.translate_errors,),
                trace_request_ctx=sending,
            )
        except (aiohttp.ClientError, ValueError):  # refused before it got as far as the middleware
            raise unusable_address() from None
        return _SessionResponse(response)

    async def close(self) -> None:
        await self._pooled_session.close()
        await self._fresh_session.close()


class _Sending:
    """How far one request has got, which decides what its failure means."""

    is_connected = False
    reused_at: float | None = None

    async def translate_errors(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """A middleware, because a session that saw its own error for a disconnect might silently send again."""
        try:
            return await send(request)
        except (*BROKEN, ValueError) as error:
            if not self.is_connected:
                raise unreachable(error) from None
            if isinstance(error, aiohttp.ClientResponseError):
                raise not_http() from None
            raise disconnected(error, self.reused_at) from None


class _SessionResponse(Response):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self.status = response.status
        self.headers = response.headers
        self.content = response.content

    def release(self) -> None:
        connection = self._response.connection
        # Closing would wait, perhaps for ever, for the upstream to take the rest of the body.
        if connection and connection.transport and connection.transport.get_write_buffer_size():
            connection.transport.abort()
        self._response.release()


def _session_on(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    tracing = aiohttp.TraceConfig()
    tracing.on_connection_create_end.append(_note_connection)
    tracing.on_connection_reuseconn.append(_note_connection)
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        read_bufsize=READ_BUFFER_BYTES,
        trace_configs=[tracing],
    )


async def _note_connection(session: aiohttp.ClientSession, context: SimpleNamespace, event: object) -> None:
    sending: _Sending = context.trace_request_ctx
    sending.is_connected = True
    if isinstance(event, aiohttp.TraceConnectionReuseconnParams):
        sending.reused_at = asyncio.get_running_loop().time()
