"""The models that a key may call."""

import asyncio

from gateway.config.schema import Config, Key
from gateway.core.jsonio import Json
from gateway.routing.policy import serves
from gateway.routing.router import Router
from gateway.upstreams import is_launched


def configured_models(router: Router, key: Key | None) -> list[str]:
    return [name for name in named_in(router.config) if router.plan(name, key).stages]


async def models_able_to(kind: str, router: Router, key: Key | None) -> list[str]:
    """The key's models that can make this kind of call."""
    backends = {name: backend for name, backend in router.backends.items() if kind in backend.adapter.kinds}

    def is_able(name: str) -> bool:
        return any(
            upstream.name in backends and not backends[upstream.name].cannot(kind, set(), settings)
            for _, upstream, settings in router.plan(name, key).candidates
        )

    own: list[str] = []
    for backend in backends.values():
        upstream = backend.upstream
        patterns = upstream.allow or (() if upstream.models else ("*",))
        exact = list(filter(_is_exact, patterns))
        own += (*upstream.models, *exact)
        if len(exact) < len(patterns) and upstream.enabled and not backend.health.is_down:
            own += await backend.reported_models()
    # A server that takes any name would also take other upstreams' names, so those count only where it has none.
    others = (*named_in(router.config), *filter(_is_exact, (key and key.allow) or ()))
    return list(filter(is_able, dict.fromkeys(own))) or list(filter(is_able, dict.fromkeys(others)))


async def list_models(router: Router, key: Key | None, created: int) -> list[Json]:
    """The configured names, then those that upstreams report."""
    # An upstream with `models` alone serves nothing else, so it need not be asked, unless that is free.
    asked = [
        backend
        for backend in router.backends.values()
        if (backend.upstream.allow or not backend.upstream.models or is_launched(backend.upstream))
        and backend.upstream.enabled
        and not backend.health.is_down
    ]
    listings = await asyncio.gather(*(backend.reported_models() for backend in asked))
    await asyncio.gather(*(backend.probed.wait() for backend in router.backends.values()))
    names = named_in(router.config)
    lengths = {}
    for backend, listing in zip(asked, listings, strict=True):
        for name, length in listing.items():
            lengths[backend.upstream.name, name] = length
            if serves(backend.upstream, name):
                names[name] = None
    models = []
    for name in names:
        if stages := router.plan(name, key).stages:
            model, upstream, settings = stages[0][0]
            backend = router.backends[upstream.name]
            entry = {"id": name, "object": "model", "created": created, "owned_by": upstream.name}
            if length := backend.capability("context_length", settings) or lengths.get((upstream.name, settings.name)):
                entry["context_length"] = length
            if state := backend.adapter.model_states().get(model):
                entry["state"] = state
            models.append(entry)
    return models


def named_in(config: Config) -> dict[str, None]:
    names: list[str] = []
    for upstream in config.upstreams:
        names += upstream.models
        names += filter(_is_exact, upstream.allow or ())
    return dict.fromkeys((*names, *config.routing.fallbacks))


def _is_exact(pattern: str) -> bool:
    return "*" not in pattern and "?" not in pattern
