"""Google's Vertex AI: Claude through Messages, and every other publisher's models through chat."""

from urllib.parse import quote

from msgspec.structs import replace

from gateway.config.schema import Capabilities, Model, Problems, Upstream
from gateway.core.jsonio import Json
from gateway.upstreams.anthropic.adapter import Anthropic
from gateway.upstreams.base import Adapter, ProbeResult
from gateway.upstreams.connections import Connections
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.http import bearer
from gateway.upstreams.openai import OpenAi
from gateway.upstreams.provider_defaults import ProviderDefaults


class _Claude(Anthropic):
    key_headers = staticmethod(bearer)

    def addressed(self, route: str, body: Json) -> tuple[str, Json]:
        body = body | {"anthropic_version": "vertex-2023-10-16"}
        if route.endswith("count_tokens"):
            return "/publishers/anthropic/models/count-tokens:rawPredict", body
        method = "streamRawPredict" if body.get("stream") else "rawPredict"
        return f"/publishers/anthropic/models/{quote(body.pop('model'), safe='@')}:{method}", body


class _Chat(OpenAi):
    prefix = "/endpoints/openapi"

    def cannot(self, kind: str, features: set[str], model: Model) -> str | None:
        return super().cannot(kind, features, model) if kind == "chat" else kind


class Vertex(Adapter):
    kinds = Anthropic.kinds
    own_routes = Anthropic.own_routes
    uses_templates = False
    provider_defaults = ProviderDefaults()

    def __init__(self, config: Upstream, connections: Connections) -> None:
        super().__init__(config, connections)
        self._claude = _Claude(config, connections)
        self._gemini = _Chat(replace(config, type="gemini"), connections)
        self._others = _Chat(config, connections)

    @classmethod
    def config_problems(cls, config: Upstream) -> Problems:
        yield from super().config_problems(config)
        if not (config.credentials or config.api_key or config.headers):
            yield (), "needs `credentials: google`"

    def uses_own_routes(self, model: Model) -> bool:
        return self._adapter_for(model) is self._claude

    def capabilities_of(self, model: Model) -> Capabilities:
        return self._adapter_for(model).capabilities_of(model)

    def cannot(self, kind: str, features: set[str], model: Model) -> str | None:
        return self._adapter_for(model).cannot(kind, features, model)

    async def answer(self, exchange: Exchange) -> None:
        await self._adapter_for(exchange.model).answer(exchange)

    async def probe(self) -> ProbeResult:
        return await self._claude.probe()

    def _adapter_for(self, model: Model) -> Adapter:
        if model.name.startswith("claude"):
            return self._claude
        return self._gemini if model.name.startswith("google/gemini") else self._others
