"""An upstream whose servers the gateway starts itself, one for each model."""

import os
from collections.abc import Hashable, Iterator
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from msgspec.structs import replace

from gateway.config.reader import Where
from gateway.config.schema import Launch, Model, Upstream
from gateway.core.call import Kind
from gateway.core.errors import Fault, UpstreamError
from gateway.local.engines import ENGINES
from gateway.local.files import Files, files_of
from gateway.local.patience import Patience
from gateway.local.server import ModelServer, command_of
from gateway.local.supervisor import Supervisor
from gateway.upstreams.base import Adapter, Report
from gateway.upstreams.connections import Connections
from gateway.upstreams.exchange import Exchange


class Launched(Adapter):
    def __init__(self, config: Upstream, connections: Connections) -> None:
        super().__init__(config, connections)
        self._launch = config.launch or Launch()
        self._engine = ENGINES[config.type]
        # Connected to nothing: it only says what this type of server cannot do.
        self._kind: Adapter = resolve_name(self._engine.adapter)(config, connections)
        files = files_of(list(config.models.values()))
        self._keys = {name: self._key_of(model, files) for name, model in config.models.items()}
        self._context_lengths: dict[Hashable, int | None] = {}
        self._files = Files(list(config.models.values()))
        self._supervisor: Supervisor[ModelServer] = Supervisor(self._launch.max_loaded, self._launch.ttl)
        # Those that share the supervisor: after a reload, the old adapter lives until its last call ends.
        self._sharers = {self}

    def _key_of(self, model: Model, files: dict[Path, Model]) -> Hashable:
        """All that a running server depends on. Names that agree in it share one, also across a reload."""
        config, launch = self.config, self._launch
        source = files[model.file] if model.file else model
        command = config.type, launch.command, launch.directory, tuple(self._engine.arguments(model))
        environment = frozenset(launch.env.items()), config.api_key
        return command, environment, source.sha256, source.md5, config.capabilities, config.drop_params

    def take_over(self, previous: Adapter) -> None:
        if isinstance(previous, Launched):
            self._supervisor, self._sharers = previous._supervisor, previous._sharers
            self._context_lengths = previous._context_lengths
            self._sharers.add(self)
            self._supervisor.configure(self._launch.max_loaded, self._launch.ttl)

    @classmethod
    def config_problems(cls, config: Upstream) -> Iterator[tuple[Where, str]]:
        engine = ENGINES.get(config.type)
        if engine is None:
            yield ("launch",), f"works only with the types {', '.join(ENGINES)}"
            return
        for setting in ("url", "headers"):
            if getattr(config, setting):
                yield (setting,), "cannot be used where the gateway starts the server itself"
        if config.allow is not None:
            yield ("allow",), "cannot add names here: only those in `models` can be started"
        if not config.models:
            yield (), "needs `models`"
        launch = config.launch or Launch()
        if "\0" in "".join((*launch.command, *launch.env, *launch.env.values(), str(launch.directory))):
            yield ("launch",), "must not hold a NUL character"
        for name in launch.env:
            if not name or "=" in name:
                yield ("launch", "env", name), "is not the name of a variable"
        sources: dict[object, str] = {}
        for name, model in config.models.items():
            for where, problem in engine.problems(model):
                yield ("models", name, *where), problem
            for setting in ("download_url", "sha256", "md5"):
                value = getattr(model, setting)
                if value and model.file and sources.setdefault((model.file, setting), value) != value:
                    yield ("models", name, setting), "differs from that of another model with the same `file`"
        for where, problem in resolve_name(engine.adapter).config_problems(config):
            if where:  # the rest is the missing `url`
                yield where, problem

    @classmethod
    def with_defaults(cls, config: Upstream) -> Upstream:
        return replace(config, private=True) if config.private is None else config

    def cannot(self, kind: Kind, features: set[str], model: Model) -> str | None:
        if model.embeddings and kind != "embedding":
            return "anything but embeddings"
        return self._kind.cannot(kind, features, model)

    async def answer(self, exchange: Exchange) -> None:
        name = exchange.public_name
        key = self._keys[name]
        # A download, another model's requests and a load all come before the usual deadlines make sense.
        exchange.listener.restart_clock(exchange.timeouts.total)
        if self._supervisor.state(key) not in ("loading", "loaded"):
            # Neither download a file nor unload another model for a server that cannot start.
            command_of(self._engine, self._launch)
            if exchange.model.file:
                await self._files.provide(exchange.model.file)

        patience = Patience(exchange.listener.queue_seconds_left())
        try:
            async with (
                self._supervisor.lease(key, partial(self._build, name), patience) as server,
                server.slot(patience),
            ):
                self._context_lengths[key] = server.capabilities.context_length
                exchange.listener.restart_clock()
                await server.answer(exchange)
        finally:
            exchange.listener.queued(patience.spent)

    def _build(self, name: str) -> ModelServer:
        arguments = self._engine.arguments(self.config.models[name])
        return ModelServer(name, self._engine, arguments, self.config, self.http.connections)

    async def probe(self) -> Report:
        command_of(self._engine, self._launch)
        for path, model in files_of(list(self.config.models.values())).items():
            if not (model.download_url or os.path.isfile(path)):
                raise UpstreamError(Fault.LAUNCH, f"lacks the file {path.name}, which has no `download_url`")
        return Report()

    async def list_models(self) -> dict[str, int | None]:
        return {
            model.name: self._context_lengths.get(self._keys[name]) or model.context_size or model.max_total_tokens
            for name, model in self.config.models.items()
        }

    def model_states(self) -> dict[str, str]:
        states = {name: self._supervisor.state(key) for name, key in self._keys.items()}
        return {
            name: (state == "unloaded" and self._files.state(self.config.models[name].file)) or state
            for name, state in states.items()
        }

    async def close(self) -> None:
        self._sharers.discard(self)
        await self._files.close()
        await self._supervisor.close(keep={key for sharer in self._sharers for key in sharer._keys.values()})
