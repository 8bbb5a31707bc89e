"""The whole gateway in this process, between a client and upstreams that are only bytes in memory."""

import asyncio
import functools
import json
import tempfile
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import aiohttp
from aiohttp import web
from msgspec import Struct
from multidict import CIMultiDict

from gateway.audit.commit.sqlite_writes import SqliteWrites
from gateway.audit.writer import RefusalQuota
from gateway.core.errors import UpstreamError
from gateway.pipeline import state
from gateway.server.configuration import parse_config
from gateway.server.routes import model_routes
from gateway.upstreams import TYPES
from gateway.upstreams.http_connection import Response
from testbed.fuzz.clock import HurriedLoop

MODEL = "m"
JSON = "application/json"
# The adapter for the gateway's own gpt4all child, as a type that starts no child.
_UNLAUNCHED = {"gpt4all-child": "gateway.upstreams.gpt4all:Gpt4All"}
_WRITES_PER_DATABASE = 5000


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


def serve(upstreams, route, body, answer, content_type=JSON) -> Served:
    """What a client gets for one request. `answer(path, body)` gives the `Reply` to each call of an upstream.

    `upstreams` are as in the configuration file, without names or addresses.
    """
    with patch.dict(TYPES, _UNLAUNCHED), asyncio.Runner(loop_factory=HurriedLoop) as runner:
        serving = _serve(_config(json.dumps(upstreams)), route, body, answer, content_type)
        return runner.get_loop().run_until_complete(serving)


@functools.lru_cache(maxsize=4096)
def _config(upstreams):
    common = {"url": "http://127.0.0.1:9", "api_key": "fuzzing"}
    named = [{"name": f"u{number}"} | common | each for number, each in enumerate(json.loads(upstreams))]
    settings = {"upstreams": named, "timeouts": {"total": 20, "keepalive": 1}, "routing": {"resume": "any"}}
    return parse_config(json.dumps(settings).encode(), "fuzz", Path())


async def _serve(config, route, body, answer, content_type):
    async def send(target, data, connect, fresh):
        return _Response(answer(target.url.path, data))

    gateway = _gateway_without_a_log(config)
    gateway.router.connections.send = send
    try:
        for backend in gateway.router.backends.values():
            with suppress(UpstreamError):
                await backend.adapter.probe()
                await backend.adapter.list_models()
                await backend.adapter.missing_models()
        client = _Client(web.Server(model_routes(gateway)[route], access_log=None)())
        return await client.post(route, body, content_type)
    finally:
        await gateway.router.close()
        gateway.writer.flush()


def _gateway_without_a_log(config):
    """Opening a database for each request would take longer than the request."""
    with patch.object(state, "Writer", lambda committer: _Writer()):
        return state.Gateway(config, "fuzz", None)


class _Database:
    """A real one, which is replaced before it grows large."""

    _folder = _store = None
    _writes = 0

    def write(self, records):
        if self._writes % _WRITES_PER_DATABASE == 0:
            if self._store:
                self._store.close(is_complete=True)
                self._folder.cleanup()
            self._folder = tempfile.TemporaryDirectory(prefix="gateway-fuzz-")
            self._store = SqliteWrites(Path(self._folder.name, "log.db"), "normal", "fuzz")
        self._writes += 1
        self._store.write(records, [], 1)


class _Writer:
    """Writes the record once, at the end."""

    failure = None
    troubles = ()
    _database = _Database()

    def __init__(self):
        self.refusals = RefusalQuota(lambda kind, detail: None)
        self._records = set()
        self.save = self._records.add

    async def commit(self, record):
        self.save(record)
        return True

    def flush(self):
        self._database.write(list(self._records))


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

    async def post(self, route, body, content_type):
        self._server.connection_made(self)
        head = f"POST {route} HTTP/1.0\r\nContent-Type: {content_type}\r\nContent-Length: {len(body)}\r\n\r\n"
        self._server.data_received(head.encode("latin-1") + body)
        async with asyncio.timeout(600):
            await self._closed.wait()
        self._server.connection_lost(None)
        head, _, content = bytes(self._received).partition(b"\r\n\r\n")
        status, *lines = head.decode().split("\r\n")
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
