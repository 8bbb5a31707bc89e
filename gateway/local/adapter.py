"""An upstream whose servers the gateway starts itself, one for each model."""

import os
from collections.abc import Hashable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from msgspec.structs import replace

from gateway.config.schema import Capabilities, Launch, Model, Problems, Upstream
from gateway.core.errors import Fault, UpstreamError
from gateway.local.download import Files, files_of
from gateway.local.engines import ENGINES, launch_problems
from gateway.local.server import ModelServer, command_of
from gateway.local.settings import GgufSettings, context_length_of, file_of, only_embeds, only_reranks
from gateway.local.supervisor import Launchable, Supervisor
from gateway.upstreams.base import Adapter, ProbeResult
from gateway.upstreams.connections import Connections
from gateway.upstreams.exchange import Exchange

# An estimate will do for a chat's count of tokens, which is not worth loading a model for: that may push another out.
_KINDS = ("chat", "completion", "embedding", "rerank", "infill", "tokenization", "detokenization")


class Launched(Adapter):
    def __init__(self, config: Upstream, connections: Connections) -> None:
        super().__init__(config, connections)
        self._launch = config.launch or Launch()
        self._engine = ENGINES[config.type]
        # Connected to nothing: it only says what this type of server cannot do.
        self._engine_adapter: Adapter = resolve_name(self._engine.adapter)(config, connections)
        self.kinds = tuple(kind for kind in _KINDS if kind in self._engine_adapter.kinds)
        files = files_of(list(config.models.values()))
        self._keys = {name: self._key_of(model, files) for name, model in config.models.items()}
        self._context_lengths: dict[Hashable, int | None] = {}
        self._files = Files(list(config.models.values()))
        self._supervise_with(Supervisor())
        # Those that share the supervisor: after a reload, the old adapter lives until its last call ends.
        self._sharers = {self}

    def _key_of(self, model: Model, files: dict[Path, GgufSettings]) -> Hashable:
        """All that a running server depends on. Names that agree in it share one, also across a reload."""
        config, launch = self.config, self._launch
        checksums = (files[file].sha256, files[file].md5) if (file := file_of(model)) else None
        command = config.type, launch.command, launch.directory, tuple(self._engine.arguments(model))
        environment = frozenset(launch.env.items()), config.api_key
        return command, environment, checksums, config.capabilities, config.drop_params

    def take_over(self, previous: Adapter) -> None:
        if isinstance(previous, Launched):
            self._sharers, self._context_lengths = previous._sharers, previous._context_lengths
            self._sharers.add(self)
            self._supervise_with(previous._supervisor)

    def _supervise_with(self, supervisor: Supervisor[ModelServer]) -> None:
        self.own_slots = self._supervisor = supervisor
        models = {
            name: Launchable(
                key, partial(self._build, name), partial(self._is_prepared, name), partial(self._prepare, name)
            )
            for name, key in self._keys.items()
        }
        supervisor.configure(models, self._launch.max_loaded, self._launch.ttl)

    @classmethod
    def config_problems(cls, config: Upstream) -> Problems:
        return launch_problems(config)

    @classmethod
    def with_defaults(cls, config: Upstream) -> Upstream:
        return replace(config, private=True) if config.private is None else config

    def capabilities_of(self, model: Model) -> Capabilities:
        return self._engine_adapter.capabilities_of(model)

    def cannot(self, kind: str, features: set[str], model: Model) -> str | None:
        if kind not in ("tokenization", "detokenization"):
            if (kind == "rerank") != only_reranks(model):
                return kind if kind == "rerank" else "anything but reranking"
            if only_embeds(model) and kind != "embedding":
                return "anything but embeddings"
        return self._engine_adapter.cannot(kind, features, model)

    async def answer(self, exchange: Exchange) -> None:
        exchange.deadline.allow(exchange.timeouts.total)  # the usual deadlines make no sense before the load
        server = await self._supervisor.server_for(exchange.slot)
        self._context_lengths[self._keys[exchange.public_name]] = server.capabilities.context_length
        exchange.deadline.restart()
        await server.answer(exchange)

    def _is_prepared(self, name: str) -> bool:
        try:
            command_of(self._engine, self._launch)
        except UpstreamError:
            return False
        file = file_of(self.config.models[name])
        return file is None or self._files.is_ready(file)

    async def _prepare(self, name: str) -> None:
        command_of(self._engine, self._launch)  # no file is downloaded for a server that cannot start
        if file := file_of(self.config.models[name]):
            await self._files.provide(file)

    def _build(self, name: str) -> ModelServer:
        return ModelServer(name, self._engine, self.config, self.http.connections)

    async def probe(self) -> ProbeResult:
        command_of(self._engine, self._launch)
        for path, model in files_of(list(self.config.models.values())).items():
            if not (model.download_url or os.path.isfile(path)):
                raise UpstreamError(Fault.LAUNCH, f"lacks the file {path.name}, which has no `download_url`")
        return ProbeResult()

    async def list_models(self) -> dict[str, int | None]:
        return {
            model.name: self._context_lengths.get(self._keys[name]) or context_length_of(model)
            for name, model in self.config.models.items()
        }

    def model_states(self) -> dict[str, str]:
        states = {name: self._supervisor.state(name) for name in self._keys}
        return {
            name: (state == "unloaded" and self._files.state(file_of(self.config.models[name]))) or state
            for name, state in states.items()
        }

    async def close(self) -> None:
        self._sharers.discard(self)
        await self._files.close()
        await self._supervisor.close(keep={key for sharer in self._sharers for key in sharer._keys.values()})
