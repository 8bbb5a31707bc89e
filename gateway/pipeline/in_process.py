"""Calls a model from the gateway's own code, by the same steps as a POST."""

from gateway.config.schema import Limits
from gateway.core.chunks import Chunk
from gateway.core.errors import ApiError
from gateway.core.jsonio import dumps
from gateway.dialects import dialect_at
from gateway.keys.principal import Principal
from gateway.pipeline.request import PRIORITY_HEADER, Client, Request
from gateway.pipeline.state import Gateway
from gateway.pipeline.steps import call_model


class InProcessClient(Client):
    """Makes one call, and then has in `status` and `reply` what an HTTP client would have got."""

    status = 200

    def __init__(self, gateway: Gateway, principal: Principal, body: bytes, is_low: bool = False) -> None:
        self.headers = {PRIORITY_HEADER: "low"} if is_low else {}
        self.reply_headers = {}
        self.reply = bytearray()
        self._gateway = gateway
        self._principal = principal
        self._body = body

    @property
    def has_begun(self) -> bool:
        return bool(self.reply) and self.status == 200

    async def call(self, endpoint: str) -> None:
        await Request(self._gateway, endpoint, dialect_at(endpoint), self).serve(call_model)

    async def authenticate(self) -> Principal:
        return self._gateway.keyring.confirm(self._principal)

    def body_size(self, limits: Limits) -> int:
        return len(self._body)

    async def read_body(self, limits: Limits, seconds: float) -> bytes:
        return self._body

    async def send(self, chunks: list[Chunk]) -> None:
        self.send_at_once(chunks)

    def send_at_once(self, chunks: list[Chunk]) -> bool:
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
