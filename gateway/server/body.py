"""Reads a request's JSON, bounded in size and time."""

import asyncio
import codecs
import re
import zlib
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gateway.core.errors import ApiError
from gateway.core.jsonio import UNREADABLE, loads

MAX_DEPTH = 128
_LAST_HALF_PAIR = re.compile(rb'(?<!\\)\\ud[89ab][0-9a-f]{2}"', re.IGNORECASE)


def too_deep(param: str | None = None) -> ApiError:
    where = f"'{param}'" if param else "The body"
    return ApiError(400, f"{where} is nested more than {MAX_DEPTH} levels deep", param=param)


async def read_json(request: web.BaseRequest, max_bytes: int, seconds: float) -> Any:
    if (request.content_length or 0) > max_bytes:
        raise _too_large(max_bytes)
    content = request.content
    try:
        data = content.read_nowait()
        if not content.at_eof():
            data = await _read_rest(request, data, max_bytes, seconds)
    except (web.RequestPayloadError, HttpProcessingError):
        raise ApiError(400, "The body's chunked encoding is broken") from None
    if encoding := request.headers.get("Content-Encoding"):
        data = _decompress(data, encoding.lower(), max_bytes)
    if len(data) > max_bytes:
        raise _too_large(max_bytes)
    try:
        return loads(data.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise too_deep() from None
    except UNREADABLE as error:
        cause = str(error).removeprefix("JSON is malformed: ") if data else "it is empty"
        if _LAST_HALF_PAIR.search(data[-12:]):  # the parser calls this one a truncated body
            cause = "a string ends with half of a utf-16 surrogate pair"
        raise ApiError(400, f"The body is not valid JSON: {cause}", "invalid_json") from None


async def _read_rest(request: web.BaseRequest, start: bytes, max_bytes: int, seconds: float) -> bytes:
    parts, size = [start], len(start)
    try:
        async with asyncio.timeout(seconds):
            while size <= max_bytes and (part := await request.content.readany()):
                parts.append(part)
                size += len(part)
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {seconds:g} seconds", "upload_timeout") from None
    if size > max_bytes:
        raise _too_large(max_bytes)
    return b"".join(parts)


def _decompress(data: bytes, encoding: str, max_bytes: int) -> bytes:
    if encoding == "identity":
        return data
    if encoding not in ("gzip", "deflate"):
        raise ApiError(415, "Content-Encoding must be gzip or deflate")
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes either header
    try:
        data = decompressor.decompress(data, max_bytes + 1)
        if decompressor.eof or len(data) > max_bytes:
            return data
    except zlib.error:
        pass
    raise ApiError(400, f"The body is not valid {encoding} data")


def _too_large(max_bytes: int) -> ApiError:
    return ApiError(413, f"The body is larger than the limit of {max_bytes / 2**20:g} MB", "request_too_large")
