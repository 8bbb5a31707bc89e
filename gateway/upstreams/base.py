"""What the relay needs from an upstream."""

import re
from collections.abc import Container
from typing import Any, ClassVar, NamedTuple

from msgspec.structs import replace

from gateway.config.addresses import is_loopback_url
from gateway.config.schema import Capabilities, Model, Problems, Upstream
from gateway.core.errors import Fault, UpstreamError
from gateway.upstreams.connections import Connections
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.http import Endpoint, bearer, read_error, retry_after_of
from gateway.upstreams.http_connection import Response
from gateway.upstreams.provider_defaults import ProviderDefaults
from gateway.upstreams.slots import Slots

_CLOUD_ADDRESS = re.compile(r"https://(bedrock-[^/]+|[^/]+\.ai\.azure\.com|[^/]*aiplatform\.[^/]+)/")
_UNKNOWN = Capabilities()
MAX_REMEMBERED_MODELS = 1000  # clients can invent model names
CAN_PREFILL = Capabilities(prefill=True)


class ProbeResult(NamedTuple):
    """What a healthy upstream says about itself."""

    slots: int | None = None
    capabilities: Capabilities = _UNKNOWN


def require_features(exchange: Exchange, config: Upstream, learned: Capabilities) -> None:
    """For capabilities that were learned only after routing chose the upstream. The file's win over them."""
    for feature in sorted(exchange.call.operation.features(exchange.body) & {"tools", "images", "audio"}):
        stated = (getattr(each, feature) for each in (exchange.model.capabilities, config.capabilities, learned))
        if next((value for value in stated if value is not None), True) is False:
            raise UpstreamError(Fault.UNSUPPORTED, f"cannot honour {feature} with this model", param=feature)


class RememberedRepairs:
    """Those that have worked, and that hold for a model whatever the request."""

    def __init__(self) -> None:
        self._by_model: dict[str, dict[str, Any]] = {}

    def repairs_for(self, exchange: Exchange) -> dict[str, Any]:
        return self._by_model.get(exchange.model.name, {}) | exchange.repairs

    def keep(self, exchange: Exchange, names: Container[str]) -> None:
        lasting = {name: value for name, value in exchange.repairs.items() if name in names}
        if lasting and len(self._by_model) < MAX_REMEMBERED_MODELS:
            self._by_model.setdefault(exchange.model.name, {}).update(lasting)


class Adapter:
    """Translates calls for one upstream. Its methods raise only `UpstreamError`."""

    # The kinds of call that it can make.
    kinds: Container[str] = ("chat", "completion", "embedding")
    # The gateway's routes whose requests it can take as they came.
    own_routes: Container[str] = ()
    # Set by an adapter that must load its models: these say when a request can go, while it waits in the queue.
    own_slots: Slots | None = None
    # A server that people run themselves: it has a health route, and on loopback it is private by default.
    is_self_hosted: ClassVar[bool] = False
    # Whether the routes start at the server's root, so that a `/v1` at the end of `url` is dropped.
    routes_start_at_root: ClassVar[bool] = True
    # Routes that take requests, of which a working server has at least one.
    main_routes: tuple[str, ...] = ("/v1/chat/completions",)
    # Whether it renders chats itself, with a model's `template`. Otherwise the server applies its own.
    uses_templates: ClassVar[bool] = True
    # Its own address and key variable, where the file need name no more than the type.
    provider_defaults: ClassVar[ProviderDefaults | None] = None

    def __init__(self, config: Upstream, connections: Connections) -> None:
        self.config = config
        self.http = Endpoint(config, connections, self.routes_start_at_root, self.key_headers)

    @staticmethod
    def key_headers(api_key: str) -> dict[str, str]:
        return bearer(api_key)

    @classmethod
    def provider_defaults_of(cls, config: Upstream) -> ProviderDefaults | None:
        return cls.provider_defaults

    @classmethod
    def config_problems(cls, config: Upstream) -> Problems:
        """What is wrong with the settings as they were written, for this type."""
        if defaults := cls.provider_defaults_of(config):
            yield from defaults.problems(config)
        elif config.url is None:
            yield (), "needs `url`"

    @classmethod
    def with_defaults(cls, config: Upstream) -> Upstream:
        if defaults := cls.provider_defaults_of(config):
            return defaults.complete(config)
        if config.private is None:
            return replace(config, private=cls.is_self_hosted and is_loopback_url(config.url))
        return config

    @classmethod
    def accepts_name(cls, name: str) -> bool:
        """Whether `name` could be a model of this upstream at all."""
        return True

    @classmethod
    def has_two_apis(cls, config: Upstream) -> bool:
        """Whether `api` can choose between chat and Responses."""
        return False

    def uses_own_routes(self, model: Model) -> bool:
        """Whether it does so for this model, in place of a translation."""
        return True

    def capabilities_of(self, model: Model) -> Capabilities:
        """What this type of upstream is known to do with the model. The file's `capabilities` win over it."""
        return _UNKNOWN

    def cannot(self, kind: str, features: set[str], model: Model) -> str | None:
        """The kind of call, or the first of `features`, that this type of upstream could not honour."""
        return None

    async def answer(self, exchange: Exchange) -> None:
        """Make the call, and hand `exchange` either the whole reply or its chunks."""
        raise NotImplementedError

    def error(self, status: int, body: Any, retry_after: float | None = None) -> UpstreamError:
        """What a status and a body mean at this type of upstream."""
        return self.http.error(status, body, retry_after)

    async def raise_for_status(self, response: Response) -> None:
        if response.status != 200:
            raise self.error(response.status, await read_error(response), retry_after_of(response))

    async def probe(self) -> ProbeResult:
        """Ask whether the upstream is up, and what it can do. Sends no prompt."""
        try:
            await self.list_models()
        except UpstreamError as error:
            if not (error.fault is Fault.NOT_FOUND and self.is_at_cloud):
                raise
        return ProbeResult()

    async def route_status(self) -> int:
        """What the first of its routes that exists answers, or 404.

        Some servers answer 404 to the wrong method too, so the last resort is a POST. Nothing is logged of it, so it
        has no body: a server with a default for every field would run its model on `{}`.
        """
        for method, paths in (("GET", ("/v1/models", *self.main_routes)), ("POST", self.main_routes)):
            for path in paths:
                async with await self.http.request(method, path) as response:
                    if response.status != 404:
                        return response.status
        return 404

    @property
    def is_at_cloud(self) -> bool:
        """AWS, Google and Azure serve a provider's models without its list of them."""
        return bool(self.config.credentials or _CLOUD_ADDRESS.match(self.config.url or ""))

    async def list_models(self) -> dict[str, int | None]:
        """The models that the upstream reports, each with its context length where known."""
        return {}

    async def missing_models(self) -> list[str]:
        """After `probe`: the upstream's names for those of the file's models that it says it does not have."""
        return []

    @property
    def mapped_names(self) -> list[str]:
        """The upstream's names for the file's models."""
        return list(dict.fromkeys(model.name for model in self.config.models.values()))

    def model_states(self) -> dict[str, str]:
        """For models that the gateway itself starts: each one's state, by the name that clients use."""
        return {}

    def take_over(self, previous: "Adapter") -> None:
        """Called after a reload with the adapter that this one replaces, before that one is closed."""

    async def close(self) -> None:
        """Called once the adapter is out of use and its last call has ended."""
