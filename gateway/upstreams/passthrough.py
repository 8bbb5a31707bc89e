"""Makes the calls whose reply is passed on in the upstream's own format: reranking, audio, images and infill."""

import asyncio
import base64
import re
from typing import Any

from gateway.core.errors import Fault, UpstreamError
from gateway.core.forms import FormPart, write_form
from gateway.core.jsonio import Json, count_marks, loads_or_none
from gateway.core.media import UNKNOWN_TYPE, MediaBytes, MediaDigest, media_type_in
from gateway.core.normalise import MALFORMED
from gateway.operations.passthrough import Passthrough
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.http import parse_json, read_body, read_error, read_some
from gateway.upstreams.http_connection import Response
from gateway.upstreams.openai import OpenAi

_LARGE_BYTES = 2**18
_MAX_ERROR_BYTES = 2**16
_MAX_VALUES = 2_000_000
_NO_ROUTE_STATUSES = (404, 405, 501)
# LM Studio says the first with status 200, and vLLM the second with 400.
_NO_ROUTE = re.compile(r"unexpected endpoint|the model does not support", re.IGNORECASE)
_UNREADABLE_AUDIO = ("failed to read audio", "failed to read WAV", "FFmpeg conversion failed")  # whisper-server's words
_AUDIO_TYPES = {"mp3": "audio/mpeg", **{name: f"audio/{name}" for name in ("opus", "aac", "flac", "wav", "pcm")}}
_SAFE_HEADER = re.compile(r"[ -~]{1,200}")


async def pass_through(adapter: OpenAi, exchange: Exchange, path: str) -> None:
    operation = exchange.call.operation
    assert isinstance(operation, Passthrough)
    async with await _post(adapter, exchange, path) as response:
        if _SAFE_HEADER.fullmatch(request_id := response.headers.get("x-request-id", "")):
            exchange.upstream_request_id = request_id
        try:
            if not 200 <= response.status < 300:
                raise await adapter.refusal(response, exchange)
            read = _pass_on_bytes if operation.streams_bytes else _read_whole
            exchange.set_reply(await read(adapter, response, exchange, operation))
        except UpstreamError as error:
            if _lacks_route(error):
                error.fault, error.message = Fault.UNSUPPORTED, f"does not offer {operation.plural} ({error.message})"
                error.lacks_route = True
            elif (error.detail or "").startswith(_UNREADABLE_AUDIO):  # another upstream may know its format
                error.fault, error.message = Fault.UNSUPPORTED, "could not read the audio"
            raise


async def _post(adapter: OpenAi, exchange: Exchange, path: str) -> Response:
    upload = exchange.call.upload
    if not upload:
        return await adapter.http.post(path, exchange.body, exchange)
    fields = exchange.body.copy()
    del fields["file"]
    about = exchange.call.body["file"]
    data, content_type = write_form(
        fields, FormPart("file", about["filename"], about["media_type"], memoryview(upload))
    )
    return await adapter.http.post(path, data, exchange, {"Content-Type": content_type})


def _lacks_route(error: UpstreamError) -> bool:
    words = error.detail or ""
    if error.fault is Fault.NOT_FOUND and "model" in f"{error.code} {words}".lower():
        return False
    return error.status in _NO_ROUTE_STATUSES or bool(_NO_ROUTE.match(words))


async def _read_whole(adapter: OpenAi, response: Response, exchange: Exchange, operation: Passthrough) -> Json:
    data = await read_body(response, exchange.max_bytes)
    arguments = data, exchange, operation
    if len(data) <= _MAX_ERROR_BYTES and type(reported := parse_json(data)) is dict:
        adapter.raise_any_error(reported, exchange)  # whisper-server gives every error the status 200
    if operation.wants_text(exchange.body):
        _require_visible_end(response, "text")
    return await asyncio.to_thread(_reply_in, *arguments) if len(data) > _LARGE_BYTES else _reply_in(*arguments)


def _reply_in(data: bytes, exchange: Exchange, operation: Passthrough) -> Json:
    try:
        answer = _text_in(data) if operation.wants_text(exchange.body) else _json_in(data)
        return operation.read_reply(answer, exchange.public_name, exchange.body, exchange.call.body)
    except MALFORMED:
        raise UpstreamError(Fault.BAD_REPLY, f"sent a reply that is not one for {operation.plural}") from None


def _json_in(data: bytes) -> Any:
    if count_marks(data) > _MAX_VALUES:
        raise UpstreamError(Fault.BAD_REPLY, f"sent a reply with more than {_MAX_VALUES:,} values")
    return parse_json(data)


def _text_in(data: bytes) -> str:
    if data.startswith(b'{"text"') and loads_or_none(data):
        raise UpstreamError(Fault.UNSUPPORTED, "answered in JSON, and not in this `response_format`")
    return data.decode(errors="replace")


async def _pass_on_bytes(adapter: OpenAi, response: Response, exchange: Exchange, operation: Passthrough) -> Json:
    content_type = response.headers.get("Content-Type", UNKNOWN_TYPE)
    if _is_audio(content_type):
        _require_visible_end(response, "audio")
        data = await read_some(response)
    else:
        data = await _audio_in_json(adapter, response, exchange)
        content_type = _AUDIO_TYPES.get(exchange.body.get("response_format") or "mp3", UNKNOWN_TYPE)
    digest = MediaDigest(content_type)

    def so_far() -> Json:
        return operation.read_reply(digest.description(), exchange.public_name, exchange.body, exchange.call.body)

    while data:
        digest.add(data)
        exchange.passed_on = so_far
        await exchange.pass_on(MediaBytes(data, content_type))
        data = await read_some(response)
    if not digest.size:
        raise UpstreamError(Fault.BAD_REPLY, "sent no audio")
    return so_far()


async def _audio_in_json(adapter: OpenAi, response: Response, exchange: Exchange) -> bytes:
    """As Mistral sends it."""
    is_json = media_type_in(response.headers.get("Content-Type", "")) == "application/json"
    reply = _json_in(await read_body(response, exchange.max_bytes)) if is_json else await read_error(response)
    if type(reply) is dict:
        adapter.raise_any_error(reply, exchange)
    try:
        return base64.b64decode(reply["audio_data"], validate=True)
    except MALFORMED:
        raise UpstreamError(Fault.BAD_REPLY, "sent something that is not audio") from None


def _require_visible_end(response: Response, what: str) -> None:
    """Only JSON shows by itself that it is whole."""
    if response.ends_with_connection:
        raise UpstreamError(Fault.BAD_REPLY, f"sent {what} with neither a length nor chunks, so a cut would go unseen")


def _is_audio(content_type: str) -> bool:
    media_type = media_type_in(content_type)
    is_known = media_type.startswith("audio/") or media_type in (UNKNOWN_TYPE, "application/ogg")
    return is_known and content_type.lower().startswith(media_type) and bool(_SAFE_HEADER.fullmatch(content_type))
