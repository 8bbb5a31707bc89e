"""Finds an Ollama behind `type: openai`, whose routes under /v1 would shorten a long prompt without a word."""

import asyncio
from pkgutil import resolve_name

from gateway.config.schema import Upstream
from gateway.core.errors import Fault, UpstreamError
from gateway.upstreams import TYPES
from gateway.upstreams.base import Adapter
from gateway.upstreams.http import Endpoint, read_error


async def detect_ollama(config: Upstream, root: Endpoint, connect: float) -> Adapter | None:
    """An adapter for its own API, or None for any other server. Raises `UpstreamError` where it cannot tell yet."""
    try:
        async with asyncio.timeout(2 * connect):
            # Other servers imitate its routes under /api, but not this greeting.
            async with await root.request("GET", "/", connect=connect, fresh=True) as response:
                if response.status != 200:
                    raise await root.refusal(response)
                if await read_error(response) != "Ollama is running":
                    return None
            ollama: Adapter = resolve_name(TYPES["ollama"])(config, root.connections)
            await ollama.probe()
            return ollama
    except TimeoutError:
        return None
    except UpstreamError as error:
        if error.status is None or error.fault is Fault.UNAVAILABLE:
            raise
        return None  # a proxy may hide all but /v1
