"""One model's server: its process, and an ordinary adapter that speaks to it."""

import asyncio
import logging
import os
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

from msgspec.structs import replace

from gateway.config.schema import Capabilities, Launch, Upstream
from gateway.core.errors import Fault, Repair, UpstreamError
from gateway.local.engines import Engine, exposed_secrets
from gateway.local.process import Process, free_port, inherited_environment
from gateway.upstreams.base import Adapter, require_features
from gateway.upstreams.connections import Connections
from gateway.upstreams.exchange import FRESH_CONNECTION, Exchange
from gateway.upstreams.http import Endpoint

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_PROBE_SECONDS = 30
_SIGNS_OF_A_CRASH = (Fault.CONNECT, Fault.STALE, Fault.RESET, Fault.BAD_REPLY)


def command_of(engine: Engine, launch: Launch) -> list[str]:
    """The start of the command line, with the program found."""
    if not os.path.isdir(launch.directory):
        raise UpstreamError(Fault.LAUNCH, "cannot start its server, as `launch.directory` does not exist")
    program, *arguments = launch.command or engine.command
    program = os.path.expanduser(program)
    found = shutil.which(
        launch.directory / program if os.path.dirname(program) else program, path=launch.env.get("PATH")
    )
    if found is None:
        advice = "give `launch.command` as a list, such as [program, argument]" if " " in program else engine.advice
        name = Path(program.split()[0] if program.strip() else program).name
        raise UpstreamError(Fault.LAUNCH, f"cannot start its server, as {name} is missing or not executable: {advice}")
    if not launch.command and (missing := engine.missing()):
        raise UpstreamError(Fault.LAUNCH, f"cannot start its server, as {missing}")
    return [os.path.abspath(found), *arguments]


class ModelServer:
    _adapter: Adapter

    def __init__(self, name: str, engine: Engine, config: Upstream, connections: Connections) -> None:
        self.capabilities = Capabilities()
        self._name = name
        self._engine = engine
        self._config = config
        self._launch = config.launch or Launch()
        self._connections = connections
        self._process: Process | None = None
        self._spawning: asyncio.Task[None] | None = None
        self._callers: set[tuple[str, str | None]] = set()
        self._may_log_output = True  # until it has had a prompt that must be kept nowhere
        self._has_crashed = False

    async def start(self) -> int | None:
        started = time.monotonic()
        log.info("%s: loading %s", self._config.name, self._name)
        try:
            # Shielded, so that `stop` always learns of a process that was started.
            self._spawning = asyncio.create_task(self._spawn())
            await asyncio.shield(self._spawning)
            slots = await self._wait_until_ready()
            await self._warn_if_unguarded()
        except UpstreamError as error:
            log.error("%s %s", self._config.name, error)
            raise
        log.info("%s: loaded %s in %.1f s", self._config.name, self._name, time.monotonic() - started)
        return slots

    async def wait(self) -> None:
        assert self._process is not None
        await asyncio.wait([self._process.exited])
        self._has_crashed = True

    async def stop(self) -> None:
        if self._spawning:
            await asyncio.wait([self._spawning])
        if self._process:
            await self._process.stop()
            await self._adapter.close()
            if self._has_crashed:
                output = self._process.last_output() if self._may_log_output else "withheld by `bodies: false`"
                ending = self._process.ending()
                log.error("%s: the server of %s %s: %r", self._config.name, self._name, ending, output or "no output")
            log.info("%s: unloaded %s", self._config.name, self._name)

    async def answer(self, exchange: Exchange) -> None:
        require_features(exchange, self._config, self.capabilities)
        self._callers.add((exchange.recorder.request.client, exchange.recorder.request.record.end_user))
        self._may_log_output &= exchange.recorder.request.record.keeps_content
        try:
            await self._adapter.answer(exchange)
        except UpstreamError as error:
            await self._raise_any_crash(exchange, error.fault)
            raise
        await self._raise_any_crash(exchange, Fault.RESET)  # a dying server's reply can seem to end properly

    async def _raise_any_crash(self, exchange: Exchange, fault: Fault) -> None:
        assert self._process is not None
        if exchange.is_answered or fault not in _SIGNS_OF_A_CRASH:
            return
        await asyncio.wait([self._process.exited], timeout=1)
        if not self._process.exited.done():
            return
        error = await self._failure("lost its model: the server")
        if len(self._callers) > 1:  # the output may quote another client's or end user's prompt
            error = UpstreamError(Fault.LAUNCH, f"{error.message}; see the gateway's log")
        if fault is Fault.CONNECT and FRESH_CONNECTION not in exchange.repairs:
            # It died before this request, which gets a second attempt and a new server.
            error.fault, error.repair = Fault.STALE, Repair(FRESH_CONNECTION)
        raise error from None

    async def _spawn(self) -> None:
        engine, launch = self._engine, self._launch
        model = self._config.models[self._name]
        command = command_of(engine, launch)
        try:
            command += await asyncio.to_thread(engine.arguments_from_file, model)
            # The key keeps other users of this machine from going round the gateway's rules and record.
            port, key = free_port(), self._config.api_key or secrets.token_hex(24)
            command += [*engine.arguments(model), engine.host_flag, "127.0.0.1", "--port", str(port)]
            for warning in exposed_secrets(command):
                log.warning("In the command of model '%s', %s", self._name, warning)
            process = Process(
                engine.with_key({**engine.environment(port), **inherited_environment(), **launch.env}, key)
            )
            config = replace(self._config, url=f"http://127.0.0.1:{port}", api_key=key, launch=None)
            self._adapter = resolve_name(engine.adapter)(config, self._connections)
            await process.start(command, launch.directory)
        except OSError as error:
            raise UpstreamError(Fault.LAUNCH, f"cannot start its server: {error.strerror}") from None
        self._process = process

    async def _wait_until_ready(self) -> int | None:
        """Returns the number of its slots."""
        assert self._process is not None
        exited, load_timeout = self._process.exited, self._launch.load_timeout
        clock = asyncio.get_running_loop().time  # it stands still while the gateway is stalled
        started = clock()
        while not exited.done():
            waited = clock() - started
            if waited > load_timeout:
                message = f"did not load {self._name} within `launch.load_timeout`, {load_timeout:g} s"
                raise UpstreamError(Fault.LAUNCH, message, self._process.last_output())
            try:
                async with asyncio.timeout(min(_PROBE_SECONDS, load_timeout - waited)):
                    slots, self.capabilities = await self._adapter.probe()
                return slots
            except (UpstreamError, TimeoutError):
                await asyncio.wait([exited], timeout=min(max(_POLL_SECONDS, waited / 20), 1))
        raise await self._failure(f"could not load {self._name}: the server")

    async def _warn_if_unguarded(self) -> None:
        if self._engine.guarded_route is None:
            return
        stranger = Endpoint(replace(self._adapter.config, api_key=None), self._connections, strip_v1=True)
        with suppress(UpstreamError, TimeoutError):
            async with asyncio.timeout(_PROBE_SECONDS):
                async with await stranger.request("POST", self._engine.guarded_route, {}, fresh=True) as response:
                    if response.status != 401:
                        message = "%s: the server of %s demands no key, so local users can go round the gateway"
                        log.warning(message, self._config.name, self._name)

    async def _failure(self, opening: str) -> UpstreamError:
        assert self._process is not None
        await asyncio.wait([self._process.output_ended], timeout=1)
        return UpstreamError(Fault.LAUNCH, f"{opening} {self._process.ending()}", self._process.last_output())
