"""The table of features. Each is imported only once the file configures it, or something first uses it."""

import functools
import os
from collections.abc import Awaitable, Callable, Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from gateway.audit.masks import Masker, MaskerFor
from gateway.audit.record import Record
from gateway.config.schema import Config
from gateway.core.call import Call
from gateway.prices.addresses import catalogue_of
from gateway.upstreams.exchange import Answer

if TYPE_CHECKING:
    from gateway.pipeline.request import Request
    from gateway.pipeline.state import Gateway

F = TypeVar("F", bound="Feature")

# A rule can only refuse a call or narrow where it may go. An answerer runs after all rules; None passes it on.
Rule = Callable[["Request", Call], Awaitable[None]]
Answerer = Callable[["Request", Call], Awaitable[Answer | None]]


class Entry(NamedTuple):
    """`rule`, `answerer`, `masker` and the values of `routes` name methods of the feature."""

    path: str  # of its subclass of `Feature`
    is_configured: Callable[[Config], object] = lambda config: False
    rule: str | None = None
    answerer: str | None = None
    masker: str | None = None  # only one feature can have it
    routes: Mapping[str, str] = {}


# In the order in which they start, and in which their steps run.
FEATURES = {
    "seal": Entry("gateway.pipeline.sealing:Sealing", lambda config: config.audit.seal_key),
    "managed_keys": Entry("gateway.pipeline.key_service:KeyService", lambda config: config.stores_keys),
    "sso": Entry("gateway.sso.sign_on:SignOn", lambda config: config.sso),
    "pricing": Entry(
        "gateway.pipeline.pricing:Pricing",
        lambda config: any(not each.private or catalogue_of(each) for each in config.upstreams),
    ),
    "guards": Entry(
        "gateway.pipeline.guarding:Guarding", lambda config: config.guards, rule="apply", masker="masker_for"
    ),
    "cache": Entry(
        "gateway.cache.answerer:Cache",
        lambda config: config.stores_keys or any(each.cache for each in (*(config.keys or ()), *config.teams)),
        answerer="answer",
    ),
    "stored_responses": Entry("gateway.pipeline.stored_responses:StoredResponses"),
    "tracing": Entry("gateway.tracing:Tracing", lambda config: any(name.startswith("OTEL_") for name in os.environ)),
    "alerts": Entry("gateway.alerts.feature:Alerts", lambda config: config.alerts),
    "metrics": Entry("gateway.pipeline.metrics:Metrics", lambda config: True),
    "prometheus": Entry("gateway.server.prometheus:Prometheus", routes={"GET /metrics": "scrape"}),
    "client_api": Entry(
        "gateway.server.client_api:ClientApi",
        routes={
            "GET /v1/models": "models",
            "GET /v1/models/{id:.+}": "models",
            "GET /v1/responses/{id}": "response",
            "GET /v1/usage": "usage",
            "POST /v1/requests/{id}/cancel": "cancel",
            "GET /goinfer/completion/abort": "abort",
        },
    ),
    "batches": Entry("gateway.batches.service:Batches"),
    "batch_api": Entry(
        "gateway.server.batch_api:BatchApi",
        routes={
            "POST /v1/files": "upload",
            "GET /v1/files": "list_files",
            "GET /v1/files/{id}": "file",
            "DELETE /v1/files/{id}": "delete",
            "GET /v1/files/{id}/content": "content",
            "POST /v1/batches": "create",
            "GET /v1/batches": "list_batches",
            "GET /v1/batches/{id}": "batch",
            "POST /v1/batches/{id}/cancel": "cancel",
        },
    ),
    "mcp": Entry(
        "gateway.server.mcp:McpRoutes",
        lambda config: config.mcp_servers,
        routes={f"{method} /mcp/{{name}}": "handle" for method in ("POST", "GET", "DELETE")},
    ),
    "admin_api": Entry(
        "gateway.server.admin:AdminApi",
        routes={
            "* /admin/keys": "handle",
            "* /admin/keys/{name:[^/]+}": "handle",
            "* /admin/keys/{name:[^/]+}/{action:rotate}": "handle",
        },
    ),
    "dashboard": Entry("gateway.dashboard.routes:Dashboard", routes={"* /ui{page:(?s:/.*)?}": "handle"}),
}


class Feature:
    """A gateway has at most one of each. Once loaded it stays, even if a reload switches it off."""

    def __init__(self, gateway: "Gateway") -> None:
        self._gateway = gateway

    async def prepare(self, config: Config) -> None:
        """Before a file that configures the feature takes effect. Raises `UserError` if it cannot."""

    def configure(self, config: Config) -> None:
        """The file has taken effect."""

    async def stop(self) -> None:
        """The last request has ended."""

    async def close(self) -> None:
        """The last row has been written."""


class Features:
    def __init__(self, gateway: "Gateway") -> None:
        self.loaded: dict[type[Feature], Feature] = {}
        self.rules: list[Rule] = []
        self.answerers: list[Answerer] = []
        self._masker_for: MaskerFor | None = None
        self._gateway = gateway

    def masker_for(self, record: Record) -> Masker | None:
        return self._masker_for(record) if self._masker_for else None

    def get(self, feature: type[F]) -> F:
        if feature not in self.loaded:
            self.loaded[feature] = feature(self._gateway)
        return cast(F, self.loaded[feature])

    def load(self, name: str) -> Any:
        """For code that must not import the feature."""
        return self.get(_class_at(FEATURES[name].path))

    async def prepare(self, config: Config) -> None:
        for name, entry in FEATURES.items():
            if entry.is_configured(config):
                await self.load(name).prepare(config)

    def configure(self, config: Config) -> None:
        configured = [(self.load(name), entry) for name, entry in FEATURES.items() if entry.is_configured(config)]
        self.rules = [getattr(feature, entry.rule) for feature, entry in configured if entry.rule]
        self.answerers = [getattr(feature, entry.answerer) for feature, entry in configured if entry.answerer]
        self._masker_for = next((getattr(feature, entry.masker) for feature, entry in configured if entry.masker), None)
        for feature in list(self.loaded.values()):
            feature.configure(config)


_class_at = functools.cache(resolve_name)
