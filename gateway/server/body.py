"""Reads an HTTP request's body, bounded in size and time."""

import asyncio
import sys
import zlib
from collections.abc import Iterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gateway.config.schema import Limits
from gateway.core.errors import ApiError
from gateway.core.pacing import Pacer
from gateway.pipeline.bounds import too_large

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_SLICE_BYTES = 2**12  # of compressed data
_MAX_PART_BYTES = 2**22  # the most that a slice of gzip expands to
_MAX_FRAMES = 10_000  # a body of empty ones would take half a minute


def size_to_expect(request: web.BaseRequest, limits: Limits) -> int:
    """The most that the body can come to, by its headers."""
    length, max_bytes = request.content_length, limits.max_body_bytes
    if length is None:
        return max_bytes if request.body_exists else 0
    return max(length, max_bytes) if "Content-Encoding" in request.headers else length


async def read_body(request: web.BaseRequest, limits: Limits, seconds: float) -> bytes | bytearray:
    if (request.content_length or 0) > limits.max_body_bytes:
        raise too_large(limits)
    content, encoding = request.content, _encoding_of(request)
    try:
        data: bytes | bytearray = content.read_nowait()
        if not content.at_eof():
            data = await _read_rest(request, bytearray(data), limits.max_body_bytes, seconds)
    except (web.RequestPayloadError, HttpProcessingError):
        raise ApiError(400, "The body's chunked encoding is broken") from None
    if len(data) <= limits.max_body_bytes and encoding:
        data = await _decompress(data, encoding, limits.max_body_bytes)
    if len(data) > limits.max_body_bytes:
        raise too_large(limits)
    return data


def _encoding_of(request: web.BaseRequest) -> str | None:
    encoding = request.headers.get("Content-Encoding")
    return encoding.lower() if encoding and encoding.lower() != "identity" else None


async def _read_rest(request: web.BaseRequest, data: bytearray, max_bytes: int, seconds: float) -> bytearray:
    try:
        async with asyncio.timeout(seconds):
            while len(data) <= max_bytes and (part := await request.content.readany()):
                data += part
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {seconds:g} seconds", "upload_timeout") from None
    return data


async def _decompress(compressed: bytes | bytearray, encoding: str, max_bytes: int) -> bytearray:
    """Stops as soon as the result is larger than `max_bytes`."""
    if encoding not in ("gzip", "deflate", "zstd"):
        raise ApiError(415, "Content-Encoding must be gzip, deflate or zstd")
    data, pacer = bytearray(), Pacer()
    try:
        for part in (_unzstd if encoding == "zstd" else _inflate)(compressed):
            data += part
            if len(data) > max_bytes:
                break
            await pacer.yield_if_due()
    except (zlib.error, zstd.ZstdError, EOFError):
        raise ApiError(400, f"The body is not valid {encoding} data") from None
    return data


def _inflate(compressed: bytes | bytearray) -> Iterator[bytes]:
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes either header
    for start in range(0, len(compressed), _SLICE_BYTES):
        yield decompressor.decompress(compressed[start : start + _SLICE_BYTES])
        if decompressor.eof:
            return
    raise EOFError


def _unzstd(compressed: bytes | bytearray) -> Iterator[bytes]:
    """A slice can expand to 130 MB, so what comes out is bounded too. One frame may follow another."""
    decompressor, frames = zstd.ZstdDecompressor(), 1
    for start in range(0, len(compressed), _SLICE_BYTES):
        rest = compressed[start : start + _SLICE_BYTES]
        while rest or not (decompressor.needs_input or decompressor.eof):
            if decompressor.eof:
                decompressor, frames = zstd.ZstdDecompressor(), frames + 1
            if frames > _MAX_FRAMES:
                raise ApiError(400, f"The body has more than {_MAX_FRAMES:,} zstd frames")
            yield decompressor.decompress(rest, _MAX_PART_BYTES)
            rest = decompressor.unused_data
    if not decompressor.eof:
        raise EOFError
