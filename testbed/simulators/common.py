"""What the simulators share: the default answer, a request log and the wire."""

import asyncio
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aiohttp import web

ANSWER_TOKENS = ("The", " capital", " of", " France", " is", " Paris", ".")
ANSWER = "".join(ANSWER_TOKENS)


@dataclass(frozen=True)
class SeenRequest:
    method: str
    path: str
    headers: Mapping[str, str]
    body: Any  # parsed if it is JSON, None if empty, otherwise the bytes


def record_into(log: list[SeenRequest]):
    @web.middleware
    async def record(request: web.Request, handler):
        if (request.method, request.path) == ("GET", "/"):  # no call: the gateway asks whether the server is Ollama
            return await handler(request)
        raw = await request.read()
        try:
            body = json.loads(raw)
        except ValueError:
            body = raw or None
        log.append(SeenRequest(request.method, request.path, request.headers, body))
        return await handler(request)

    return record


def tokenize(text: str) -> list[str]:
    """One token for each word or punctuation mark, with the space before it."""
    return re.findall(r"\s*\w+|\s*[^\w\s]|\s+", text)


def compact_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


async def open_event_stream(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    await response.prepare(request)
    return response


async def drop_connection(request: web.Request) -> None:
    await asyncio.sleep(0.05)  # an aiohttp client discards bytes it had not read when the cut came
    if request.transport:
        request.transport.abort()
