"""Sends one message to a server, once, and reads what comes back: JSON, or a stream that ends with the response."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from gateway.config.schema import Limits
from gateway.core.errors import ApiError, Fault, UpstreamError, fault_of_status, too_large
from gateway.core.jsonio import Json, dumps
from gateway.core.pacing import Pacer
from gateway.core.sse import SseDecoder, parse_event
from gateway.mcp.dialect import STREAM
from gateway.mcp.server import Server
from gateway.pipeline.bounds import LARGE_BYTES, check_values
from gateway.upstreams.http import parse_object, read_body, read_end, read_error, read_some
from gateway.upstreams.http_connection import Response

SESSION = "mcp-session-id"
_ACCEPT = ("Accept", f"application/json, {STREAM}")
_RESUME_SECONDS = 0.5
_HEADER_VALUE = re.compile(r"[!-~]{1,1024}")


class Reply(NamedTuple):
    status: int
    message: Json  # the response; empty where there is none, as for a notification
    session: str | None = None
    is_streamed: bool = False


class Transport:
    """For one message of a client's. All that it takes shares one bound on size."""

    def __init__(self, server: Server, limits: Limits) -> None:
        self.status: int | None = None
        self._server = server
        self._limits = limits
        self._received = 0  # bytes of messages
        self._last_event: str | None = None

    async def send(
        self, message: Json, headers: dict[str, str], hear: Callable[[Json], Awaitable[None]] | None = None
    ) -> Reply:
        """No message is a DELETE. `hear` is given what a call's server says first. Raises `UpstreamError`."""
        timeouts, self._last_event = self._server.timeouts, None
        self._hear, self._clock = hear, asyncio.get_running_loop().time
        self._patience = timeouts.first_token if hear else min(timeouts.first_token, timeouts.idle)
        self._ends_at = self._clock() + timeouts.total
        try:
            async with asyncio.timeout_at(self._deadline()) as self._timeout:
                return await self._exchange(message, headers)
        except TimeoutError:
            raise UpstreamError(Fault.TIMEOUT, "did not answer in time") from None

    def _deadline(self) -> float:
        return min(self._ends_at, self._clock() + self._patience)

    async def _exchange(self, message: Json, headers: dict[str, str]) -> Reply:
        async with await self._open("POST" if message else "DELETE", headers, message) as response:
            self.status = response.status
            if not 200 <= response.status < 300:
                return await self._refusal(response, message.get("id"))
            session = response.headers.get(SESSION)
            if session is not None and not _HEADER_VALUE.fullmatch(session):
                raise UpstreamError(Fault.BAD_REPLY, "sent an unusable session id")
            if "method" not in message or "id" not in message:
                return Reply(202 if message else 200, {})
            if is_streamed := response.headers.get("Content-Type", "").lower().startswith(STREAM):
                found = await self._read_stream(response, message["id"])
            elif not _is_response(
                found := await self._parse(await read_body(response, self._limits.max_body_bytes)), message["id"]
            ):
                raise UpstreamError(Fault.BAD_REPLY, "sent something that is not the request's response")
        # A legacy server may end its stream early, and give the rest to a GET. That does not run the tool again.
        while found is None:
            if self._last_event is None:
                raise UpstreamError(Fault.RESET, "ended its stream before the response")
            await asyncio.sleep(_RESUME_SECONDS)
            resuming = headers | {"Last-Event-ID": self._last_event} | ({SESSION: session} if session else {})
            async with await self._reopen(resuming) as response:
                found = await self._read_stream(response, message["id"])
        return Reply(200, self._response_in(found, message["id"]), session, is_streamed)

    def _open(self, method: str, headers: dict[str, str], message: Json) -> Awaitable[Response]:
        server = self._server
        prepared, body = server.prepare(method, _ACCEPT, *headers.items()), dumps(message) if message else b""
        return server.endpoint.connections.send(prepared, body, server.timeouts.connect, fresh=False)

    async def _reopen(self, headers: dict[str, str]) -> Response:
        try:
            if (response := await self._open("GET", headers, {})).status == 200:
                return response
            response.release()
        except UpstreamError:
            pass  # its own fault could say that the request never left
        raise UpstreamError(Fault.RESET, "ended its stream before the response, and did not resume it")

    async def _refusal(self, response: Response, id: object) -> Reply:
        """Those of the protocol are the client's to act on. One about the gateway's credential is not."""
        status, body = response.status, await read_error(response)
        if status in (401, 403, 407):
            raise UpstreamError(fault_of_status(status), f"refused the gateway's credential, with {status}")
        if 400 <= status < 500 and status != 429:
            has_error = type(body) is dict and _is_error(body.get("error"))
            return Reply(status, self._response_in(self._server.without_credentials(body), id) if has_error else {})
        raise self._server.endpoint.error(status, body)

    def _response_in(self, message: Json, id: object) -> Json:
        """Any other member would reach the client unrecorded. An error loses the value of every header, too."""
        if "error" not in message:
            return {"jsonrpc": "2.0", "id": id, "result": message["result"]}
        error = self._server.endpoint.without_secrets(dumps(message["error"]).decode())
        return {"jsonrpc": "2.0", "id": id, "error": parse_object(error.encode())}

    async def _read_stream(self, response: Response, id: object) -> Json | None:
        decoder, pacer = SseDecoder(self._limits.max_body_bytes), Pacer()
        while data := await read_some(response):
            for event in filter(None, map(parse_event, decoder.feed(data))):
                if event.id and _HEADER_VALUE.fullmatch(event.id):
                    self._last_event = event.id
                if not event.data.strip():
                    continue
                if _is_response(message := await self._parse(event.data), id):
                    if not response.content.is_eof():
                        await read_end(response)
                    return message
                if self._hear and type(message.get("method")) is str:
                    await self._hear(message)
                    self._timeout.reschedule(self._deadline())
            await pacer.yield_if_due()
        return None

    async def _parse(self, data: bytes) -> Json:
        self._received += len(data)
        if self._received > self._limits.max_body_bytes:
            raise too_large()
        try:
            if len(data) > LARGE_BYTES:
                await check_values([data], self._limits, Pacer(), "it")
        except ApiError:
            raise UpstreamError(Fault.BAD_REPLY, "sent too many JSON values") from None
        return self._server.without_credentials(parse_object(data))


def _is_response(message: Json, id: object) -> bool:
    if "method" in message:
        return False
    if "error" in message:
        return message.get("id") in (id, None) and _is_error(message["error"])
    return message.get("id") == id and type(message.get("result")) is dict


def _is_error(error: object) -> bool:
    return type(error) is dict and type(error.get("code")) is int and type(error.get("message")) is str
