"""Finds an Ollama behind `type: openai`, whose routes under /v1 would shorten a long prompt without a word."""

import asyncio
from pkgutil import resolve_name

from gateway.config.schema import Timeouts, Upstream
from gateway.core.errors import Fault, UpstreamError, unsupported
from gateway.upstreams import TYPES
from gateway.upstreams.base import Adapter
from gateway.upstreams.connections import Connections
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.http import Endpoint, read_error
from gateway.upstreams.providers.table import is_unknown_server


class OllamaDetector:
    def __init__(self, config: Upstream, connections: Connections) -> None:
        self._config = config
        self._root = Endpoint(config, connections, strip_v1=True)
        self._ollama: Adapter | None = None
        self._has_greeted = False
        self.has_answered = False  # a call under /v1
        self.is_possible = is_unknown_server(config) and "/v1" in (config.url or "") and not config.credentials

    async def answer(self, exchange: Exchange) -> bool:
        """Make the call on Ollama's own routes, and say so. For any other server it does nothing."""
        ollama = self._ollama = self._ollama or await self._detect(exchange.timeouts)
        if ollama is None:
            return False
        if exchange.call.untranslatable:  # it was meant to pass through, under `api: responses`
            raise unsupported("items that only their provider can read")
        try:
            await ollama.answer(exchange)
        except UpstreamError:
            self._ollama = None  # the server or a model may have been replaced, so the next call looks again
            raise
        return True

    async def _detect(self, timeouts: Timeouts) -> Adapter | None:
        may_be_starting = self._has_greeted or not self.has_answered  # then the next call asks again
        try:
            async with asyncio.timeout(min(2 * timeouts.connect, timeouts.first_token / 2, timeouts.total / 2)):
                if await self._greets_as_ollama(timeouts.connect):
                    self._has_greeted = True
                    ollama: Adapter = resolve_name(TYPES["ollama"])(self._config, self._root.connections)
                    await ollama.probe()
                    return ollama
        except TimeoutError:
            if self._has_greeted:
                raise UpstreamError(Fault.TIMEOUT, "did not describe itself in time") from None
            if may_be_starting:
                return None
        except UpstreamError as error:
            if error.fault in (Fault.CONNECT, Fault.UNSUPPORTED):
                raise
            if may_be_starting and (error.status is None or error.fault is Fault.UNAVAILABLE):
                return None
        self.is_possible = False  # or a proxy hides all but /v1
        return None

    async def _greets_as_ollama(self, connect: float) -> bool:
        """Other servers imitate its routes under /api, so those prove nothing."""
        async with await self._root.request("GET", "/", connect=connect, fresh=True) as response:
            if response.status != 200:
                raise await self._root.refusal(response)
            return bool(await read_error(response) == "Ollama is running")
