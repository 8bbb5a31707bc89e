"""Calls a model from the gateway's own code, by the same steps as a POST."""

from collections.abc import Mapping

from gateway.config.schema import Limits
from gateway.core.chunks import Chunk
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json, dumps
from gateway.dialects import dialect_at
from gateway.dialects.base import Dialect
from gateway.keys.principal import Principal
from gateway.pipeline.bounds import too_large
from gateway.pipeline.request import Request
from gateway.pipeline.state import Gateway
from gateway.pipeline.steps import call_model


class InProcessClient:
    """Makes one call, and then has in `status` and `reply` what an HTTP client would have got."""

    dialect: Dialect
    address: str | None = None
    is_body_here = True
    has_begun = has_ended = False
    status = 200

    def __init__(self, gateway: Gateway, principal: Principal, body: bytes) -> None:
        self.headers: Mapping[str, str] = {}
        self.reply_headers: dict[str, str] = {}
        self.reply = bytearray()
        self._gateway = gateway
        self._principal = principal
        self._body = body

    async def call(self, endpoint: str) -> None:
        await Request(self._gateway, endpoint, dialect_at(endpoint), self).serve(call_model)

    async def authenticate(self) -> Principal:
        return self._gateway.keyring.confirm(self._principal)

    def body_size(self, limits: Limits) -> int:
        if len(self._body) > limits.max_body_bytes:
            raise too_large(limits)
        return len(self._body)

    async def read_body(self, limits: Limits, seconds: float) -> bytes:
        return self._body

    def forget_unshown(self, said: Json) -> Json | None:
        return self.dialect.forget_unshown(said)

    async def send(self, chunks: list[Chunk]) -> None:
        self.send_at_once(chunks)

    def send_at_once(self, chunks: list[Chunk]) -> bool:
        self.has_begun = True
        self.reply += self.dialect.chunks(chunks)
        return True

    async def send_whole(self, body: bytes) -> None:
        self.reply += body
        self.has_ended = True

    async def end_stream(self, data: bytes) -> None:
        await self.send_whole(data)

    async def send_error(self, error: ApiError) -> None:
        if self.has_begun and not self.dialect.streams_bytes:
            await self.end_stream(self.dialect.stream_error(error))
        else:
            self.status, body = error.verbatim or (error.status, self.dialect.error(error))
            self.reply, self.has_ended = bytearray(dumps(body)), True

    def set_origin(self, upstream: str, dropped: list[str], is_resumed: bool = False) -> None:
        """The record has both."""

    def start_keepalives(self, seconds: float) -> None:
        """There is no connection to keep open, or to abort."""

    def stop_keepalives(self) -> None: ...

    def abort(self) -> None: ...
