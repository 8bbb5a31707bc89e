"""What the server needs from a client's API."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

from gateway.core.call import Call
from gateway.core.chunks import Chunk
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.core.sse import encode_event

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Dialect:
    """Translates one request to the inner form, and its answer back. An instance serves one request, without I/O."""

    # Fields that clients resend from turn to turn, which the log stores once.
    repeated_fields: ClassVar[tuple[str, ...]] = ()
    # Headers that start with this are a part of the request, for an upstream that speaks the same API.
    header_prefix: ClassVar[str | None] = None
    # Lists that `limits.max_messages` bounds.
    counted_lists: ClassVar[tuple[str, ...]] = ("messages", "input", "prompt")
    # Whether requests can hold audio or images, so that the dialect's own `decode` and `without_media` are used.
    has_media: ClassVar[bool] = False
    # Where `model` may be left out: the kind of call. `callable_models` then names only the models that can make it.
    infers_model_for: ClassVar[str | None] = None
    # Whether requests can refer to earlier responses, which are then read from the log.
    has_stored_responses: ClassVar[bool] = False
    # Whether the answer is a stream of bytes, with no way to say that it broke.
    streams_bytes: ClassVar[bool] = False
    # The Content-Type of a whole reply, or of a stream of bytes.
    reply_type = "application/json"
    # How many times its size a request can have once translated. One that cannot pass the limit is not measured.
    max_growth: ClassVar[float] = math.inf
    # The most that a request may grow to in translation. The server sets it from `limits.max_body_mb`.
    max_bytes: int = 32 * 2**20

    def __init__(self, request_id: str) -> None:
        self.request_id = request_id

    def decode(self, data: bytes | bytearray, content_type: str) -> Json | None:
        """With `has_media`: the fields of a body that is not JSON. None leaves it to be read as JSON."""
        return None

    def without_media(self, sent: Any) -> Any:
        """With `has_media`: what the log keeps of a request, which may be of any shape."""
        return sent

    def parse(self, body: Json, callable_models: Callable[[], list[str]]) -> Call:
        """Raises `ApiError` for a request that it cannot take. `callable_models` names what this key may call."""
        raise NotImplementedError

    def reply(self, reply: Json) -> Json | bytes:
        """The body for a whole reply in the inner form: JSON, or bytes of `reply_type`."""
        return reply

    def chunks(self, chunks: list[Chunk]) -> bytes:
        """The events for the next chunks, by default OpenAI's. Finishing ones wait until the answer is whole."""
        return chunks[0].encode() if len(chunks) == 1 else b"".join([chunk.encode() for chunk in chunks])

    def forget_unshown(self, said: Json) -> Json | None:
        """Called when a stream has broken off, with the sum of its deltas. Returns the part that the client has seen.

        The rest is dropped, since another attempt's chunks may follow. None means that none can.
        """
        return said

    def keepalive(self) -> bytes:
        """What keeps a silent stream open. It may come before any chunk."""
        return b": keep-alive\n\n"

    def stream_end(self, reply: Json) -> bytes:
        """The events that end a whole stream. `reply` is all of it, with its usage."""
        raise NotImplementedError

    def stream_error(self, error: ApiError) -> bytes:
        """The events that end a broken stream, with or without chunks before them."""
        return encode_event(self.error(error))

    @classmethod
    def error(cls, error: ApiError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
