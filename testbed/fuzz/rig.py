"""The whole gateway in this process, between a client and upstreams that are only bytes in memory."""

import asyncio
import functools
import json
import math
import tempfile
from collections import deque
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import aiohttp
from aiohttp import web
from msgspec import Struct
from multidict import CIMultiDict

from gateway.audit.commit.sqlite_writes import SqliteWrites
from gateway.audit.writer import RefusalQuota
from gateway.core.errors import UpstreamError
from gateway.core.jsonio import dumps
from gateway.db.sqlite.connection import SqliteConnection
from gateway.pipeline import key_service, state
from gateway.server.configuration import parse_config
from gateway.server.routes import create_app, model_routes
from gateway.upstreams import TYPES
from gateway.upstreams.http_connection import Response
from testbed.fuzz.clock import HurriedLoop

MODEL = "m"
JSON = "application/json"
# The adapter for the gateway's own gpt4all child, as a type that starts no child.
_UNLAUNCHED = {"gpt4all-child": "gateway.upstreams.gpt4all:Gpt4All"}
_USES_OF_A_LOG = 3000
_OPTIONS = {"access_log": None, "auto_decompress": False}


class Reply(Struct, omit_defaults=True):
    """What an upstream sends. Bytes are kept as Latin-1 text, so that a saved case can be read."""

    reads: list[str]
    status: int = 200
    headers: dict[str, str] = {}
    is_cut: bool = False


class Served(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def serve(upstreams, route, body, answer, headers=None, settings=None) -> Served:
    """What a client gets for one request to a model's route. The rest is as for `visit`."""

    async def ask(gateway):
        return await send(web.Server(model_routes(gateway)[route], **_OPTIONS), "POST", route, body, headers)

    return _run(upstreams, settings, answer, ask)


def visit(upstreams, settings, answer, converse):
    """Returns what `converse(ask)` does, where `ask(method, path, body, headers)` reaches any route.

    `upstreams` are as in the configuration file, without names or addresses, and `settings` is the rest of that file.
    `answer(path, body)` gives the `Reply` to each call of an upstream or an MCP server.
    """

    async def work(gateway):
        runner = web.AppRunner(create_app(gateway), **_OPTIONS)
        await runner.setup()
        return await converse(functools.partial(send, runner.server))

    return _run(upstreams, settings, answer, work)


async def send(server, method, path, body=b"", headers=None) -> Served:
    return await _Client(server()).send(method, path, body, {"Content-Type": JSON} | (headers or {}))


def _run(upstreams, settings, answer, work):
    LOG.renew_if_due()
    with (
        patch.dict(TYPES, _UNLAUNCHED),
        patch.object(state, "Writer", _Writer),
        patch.object(state, "Pool", _Pool),
        patch.object(key_service, "Pool", _Pool),
        asyncio.Runner(loop_factory=HurriedLoop) as runner,
    ):
        config = _config(json.dumps(upstreams), json.dumps(settings or {}))
        return runner.get_loop().run_until_complete(_with_gateway(config, answer, work))


@functools.lru_cache(maxsize=4096)
def _config(upstreams, others):
    common = {"url": "http://127.0.0.1:9", "api_key": "fuzzing"}
    named = [{"name": f"u{number}"} | common | each for number, each in enumerate(json.loads(upstreams))]
    settings = {"upstreams": named, "timeouts": {"total": 20, "keepalive": 1}, "routing": {"resume": "any"}}
    return parse_config(json.dumps(settings | json.loads(others)).encode(), "fuzz", Path())


async def _with_gateway(config, answer, work):
    async def call(target, data, connect, fresh):
        return _Response(answer(target.url.path, data))

    gateway = state.Gateway(config, "fuzz", SimpleNamespace(run=LOG.writes.run, file_status=None))
    gateway.router.connections.send = call
    try:
        gateway.features.configure(config)
        for backend in gateway.router.backends.values():
            with suppress(UpstreamError):
                await backend.adapter.probe()
                await backend.adapter.list_models()
                await backend.adapter.missing_models()
        return await work(gateway)
    finally:
        await gateway.router.close()
        for feature in list(gateway.features.loaded.values()):
            await feature.stop()
        gateway.writer.flush()


class _Log:
    """A real one, which many inputs share: opening one for each would take longer than the input."""

    writes = connection = _folder = None
    _uses = 0

    def renew_if_due(self):
        if self._uses % _USES_OF_A_LOG == 0:
            if self.writes:
                self.connection.close()
                self.writes.close(is_complete=True)
                self._folder.cleanup()
            self._folder = tempfile.TemporaryDirectory(prefix="gateway-fuzz-")
            path = Path(self._folder.name, "log.db")
            self.writes = SqliteWrites(path, "normal", "fuzz")
            self.connection = SqliteConnection(path, "write")
            self.connection.execute("PRAGMA synchronous = off")
            self.connection.pause = lambda seconds: None  # there is no other writer to make way for
        self._uses += 1


LOG = _Log()


class _Pool:
    """Works at once, without a thread."""

    def __init__(self, *arguments, **options):
        pass

    async def read(self, work, *arguments, **options):
        return work(LOG.connection, *arguments, **options)

    write = report = chore = read

    async def close(self):
        pass


class _Writer:
    """Writes each record once, at the end."""

    failure = None
    troubles = ()

    def __init__(self, committer):
        self.committer = committer
        self.refusals = RefusalQuota(self.add_event)
        self._records = {}

    def save(self, record):
        self._records[record] = None

    async def commit(self, record):
        self.save(record)
        return True

    def add_event(self, kind, detail):
        dumps(detail)

    def flush(self):
        assert all(0 <= (record.cost or 0) < math.inf for record in self._records), "a cost that cannot be"
        LOG.writes.write(list(self._records), [], 1)


class _Content:
    """The part of aiohttp's `StreamReader` that adapters use."""

    def __init__(self, reply):
        self._reads = deque(read.encode("latin-1") for read in reply.reads if read)
        self._is_cut = reply.is_cut

    def at_eof(self):
        return not self._reads and not self._is_cut

    is_eof = at_eof

    async def readany(self):
        if self._is_cut and not self._reads:
            raise aiohttp.ClientPayloadError("cut")
        return self._reads.popleft() if self._reads else b""


class _Response(Response):
    def __init__(self, reply):
        self.status, self.headers, self.content = reply.status, CIMultiDict(reply.headers), _Content(reply)

    def release(self):
        """There is no connection to give back."""


class _Client(asyncio.Transport):
    """One connection to aiohttp's server. It speaks HTTP/1.0, so the reply is all that comes before the close."""

    def __init__(self, server):
        super().__init__()
        self._server = server
        self._received = bytearray()
        self._closed = asyncio.Event()

    async def send(self, method, path, body, headers):
        self._server.connection_made(self)
        fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"{method} {path} HTTP/1.0\r\n{fields}Content-Length: {len(body)}\r\n\r\n"
        self._server.data_received(head.encode("latin-1") + body)
        async with asyncio.timeout(600):
            await self._closed.wait()
        self._server.connection_lost(None)
        head, _, content = bytes(self._received).partition(b"\r\n\r\n")
        status, *lines = head.decode("latin-1").split("\r\n")
        return Served(int(status.split()[1]), dict(line.split(": ", 1) for line in lines), content)

    def write(self, data):
        self._received += data

    def close(self):
        self._closed.set()

    def is_closing(self):
        return self._closed.is_set()

    def get_write_buffer_size(self):
        return 0

    def pause_reading(self):
        """The whole request has been handed over already."""

    resume_reading = pause_reading
