"""Any server that speaks OpenAI's format. Everything passes, in both directions."""

import asyncio
import re
from contextlib import suppress
from typing import Any

from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json, loads_or_none
from gateway.core.sse import SseDecoder, parse_event
from gateway.upstreams.base import Adapter
from gateway.upstreams.connections import Response
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.http import parse_object, read_body, read_error, read_some, retry_after_of
from gateway.upstreams.strict_turns import apply_repair_for_turns, repair_for_turns

_CONTEXT_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum context length|prompt is too long|tokens\) is too large"
    r"|exceeds? the (available |maximum |model's )?context",
    re.IGNORECASE,
)
_STATUS_OF_ERROR_TYPE = {"invalid_request_error": 400, "rate_limit_error": 429, "overloaded_error": 503}


class OpenAi(Adapter):
    routes_start_at_root = False
    uses_templates = False
    prefix = ""

    async def answer(self, exchange: Exchange) -> None:
        apply_repair_for_turns(exchange)
        self.prepare(exchange)
        response = await self.http.post(self.prefix + exchange.call.operation.path, exchange.body, exchange)
        try:
            if not 200 <= response.status < 300:
                error = self.error(response.status, await read_error(response), retry_after_of(response))
                error.repair = repair_for_turns(exchange, error)
                raise error
            # Servers mislabel their replies, so the first bytes decide what this is.
            start = await read_some(response)
            while start.isspace():
                start = await read_some(response)
            if start.startswith(b"{") or start.lstrip().startswith(b"{") or not exchange.call.operation.can_stream:
                reply = parse_object(await read_body(response, exchange.max_bytes, start))
                self._raise_any_error(reply)
                self.normalise(reply, exchange)
                exchange.set_reply(reply)
            else:
                await self._relay_events(response, start, exchange)
        finally:
            response.release()

    async def list_models(self) -> dict[str, int | None]:
        listing = await self.http.lookup(self.prefix + "/models")
        entries = listing.get("data") if isinstance(listing, dict) else listing
        if not isinstance(entries, list):
            raise UpstreamError(Fault.BAD_REPLY, "sent a list of models that is not in OpenAI's format")
        named = (entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("id"), str))
        return {entry["id"]: _context_length(entry) for entry in named}

    def prepare(self, exchange: Exchange) -> None:
        """Make the last changes to the body."""
        body = exchange.body
        if body.get("stream") and "stream_options" not in self.config.drop_params:
            body["stream_options"] = (body.get("stream_options") or {}) | {"include_usage": True}

    def normalise(self, data: Json, exchange: Exchange) -> bool:
        """Normalise a whole reply or a chunk in this server's own way, and say whether it changed."""
        return False

    def error(self, status: int, body: Any, retry_after: float | None = None) -> UpstreamError:
        error = self.http.error(status, body, retry_after)
        if error.fault in (Fault.BAD_REQUEST, Fault.SERVER_ERROR) and _CONTEXT_OVERFLOW.search(str(body)):
            error.fault = Fault.CONTEXT
        return error

    def _raise_any_error(self, data: Json, is_error: bool = False) -> None:
        if is_error or data.get("error") or data.get("object") == "error":
            fields = data["error"] if isinstance(data.get("error"), dict) else data
            code = str(fields.get("code"))
            status = int(code) if re.fullmatch("[45][0-9][0-9]", code) else None
            error = self.error(status or _STATUS_OF_ERROR_TYPE.get(str(fields.get("type")), 500), data)
            error.message = "reported an error"
            raise error

    async def _relay_events(self, response: Response, data: bytes, exchange: Exchange) -> None:
        decoder = SseDecoder(exchange.max_bytes)
        content = response.content
        while data:
            if self._take(decoder.feed(data), exchange):
                if not content.is_eof():
                    await exchange.flush()
                    # The body's end is a moment behind, and only a connection that was read to its end is reused.
                    with suppress(TimeoutError, UpstreamError):
                        async with asyncio.timeout(0.05):
                            await read_some(response)
                return
            if content.at_eof():
                break
            await exchange.flush()
            data = await read_some(response)
        rest = decoder.flush()
        if (event := parse_event(rest)) and (event.data.strip() == b"[DONE]" or loads_or_none(event.data)):
            self._take([rest], exchange)

    def _take(self, frames: list[bytes], exchange: Exchange) -> bool:
        """Add the chunks in `frames`, and say whether the stream has ended."""
        stream = exchange.stream
        position = 0
        while (position := position + stream.add_repeats(frames, position)) < len(frames):
            frame = frames[position]
            position += 1
            event = parse_event(frame)
            if event is None or event.name == "ping" or not event.data.strip():
                continue
            if event.data.startswith(b"[DONE]"):
                exchange.note_end_marker()
                return True
            chunk = parse_object(event.data)
            self._raise_any_error(chunk, event.name == "error")
            if self.normalise(chunk, exchange) or b"\n" in event.data:
                stream.add(chunk)
            else:
                stream.add(chunk, event.data, frame)
        return False


def _context_length(entry: Json) -> int | None:
    lengths = (entry.get(name) for name in ("context_length", "max_model_len", "context_window"))
    return next((length for length in lengths if type(length) is int), None)
