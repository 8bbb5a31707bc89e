"""Runs the real `gateway` command and the servers around it, all on loopback."""

import asyncio
import json
import os
import re
import signal
import socket
import sqlite3
import ssl
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

import aiohttp
import openai
import yaml
from aiohttp.test_utils import TestServer

from gateway.local import process as launching
from testbed.forkserver import Fork, can_fork
from testbed.provision import llama_server, small_model, whisper_model, whisper_server

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "gateway"]
HELLO = [{"role": "user", "content": "Hello"}]
# For in-process servers: a handler that is still stalling must not hold up the end.
SERVER_OPTIONS = {"shutdown_timeout": 0.05, "access_log": None}
# For an SDK's client that speaks plain HTTP. Loading certificates would be nearly all that it costs.
TRUSTING_NOBODY = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def free_port():
    """A port where nothing listens. It is left in TIME_WAIT, so that no test beside this one is given it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def until(condition, seconds=15):
    """Wait for `condition()` to be true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.02)
    return value


def command_with(constants):
    """The `gateway` command with other values for constants, each named as `gateway.MODULE.NAME`."""
    lines = ["from importlib import import_module"]
    for path, value in constants.items():
        module, _, name = path.rpartition(".")
        lines += [
            f"module = import_module({module!r})",
            f"assert hasattr(module, {name!r})",
            f"module.{name} = {value!r}",
        ]
    return [sys.executable, "-c", "\n".join([*lines, "import_module('gateway.cli').main()"])]


def _start(command, arguments, **options):
    if command == COMMAND and can_fork(options["env"]):
        return Fork(arguments, **options)
    return subprocess.Popen([*command, *arguments], **options)


def run_command(*arguments, cwd=None, env=None, input=None, command=COMMAND):
    """As `subprocess.run` with captured text, whose line ends stay as they were written. `env` adds to this one's."""
    arguments = [os.fsdecode(each) if isinstance(each, bytes) else str(each) for each in arguments]
    with TemporaryFile() as stdin, TemporaryFile() as stdout, TemporaryFile() as stderr:
        stdin.write((input or "").encode())
        stdin.seek(0)
        streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        process = _start(command, arguments, cwd=cwd, env=os.environ | (env or {}), **streams)
        try:
            status = process.wait(timeout=100)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, status, stdout.read().decode(), stderr.read().decode())


async def serve_app(app, port=0):
    """Start pytest-aiohttp's kind of server where its fixture cannot be used. Returns the runner and the URL."""
    server = TestServer(app, port=port)
    await server.start_server(**SERVER_OPTIONS)
    return server.runner, url_of(server)


def openai_client(url, key="unused"):
    http = openai.DefaultAsyncHttpxClient(verify=TRUSTING_NOBODY)
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http)


def url_of(server):
    return f"http://{server.host}:{server.port}"


@contextmanager
def _running(program, model, port, *arguments):
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", str(port), "-t", "1", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 90
            while not _answers(f"{url}/health"):
                assert process.poll() is None and time.monotonic() < deadline, f"{program.name} did not start"
                time.sleep(0.05)
            yield url
        finally:
            process.kill()


def running_llama_server(*arguments, model=None):
    """A real llama-server, by default with the small model. Yields its URL."""
    return _running(llama_server(), model or small_model(), free_port(), *arguments)


def running_whisper_server(*arguments):
    """A real whisper-server with whisper-tiny. Yields its URL."""
    # It cannot bind the kind of port that this module's `free_port` gives.
    return _running(whisper_server(), whisper_model(), launching.free_port(), *arguments)


def _answers(url):
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes

    @property
    def id(self):
        return self.headers["x-request-id"]

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        """A stream's data, parsed, with the end marker as the string "[DONE]"."""
        lines = [line[6:] for line in self.body.split(b"\n") if line.startswith(b"data: ")]
        return ["[DONE]" if line == b"[DONE]" else json.loads(line) for line in lines]

    @property
    def choices(self):
        """The choices of every chunk of a stream."""
        return [choice for event in self.events if event != "[DONE]" for choice in event.get("choices", ())]

    @property
    def text(self):
        """A chat answer's text, streamed or not."""
        if self.headers["Content-Type"] == "text/event-stream":
            return "".join(choice["delta"].get("content") or "" for choice in self.choices)
        return self.json["choices"][0]["message"]["content"]


class GatewayProcess:
    """`gateway serve` in a folder of its own. `config` is the file's content, as a dict."""

    def __init__(self, folder, config, arguments=(), env=None, command=COMMAND):
        self.folder = folder
        self.config_path = folder / "config.yaml"
        self.database = folder / "gateway.db"
        self.process = None
        self._command, self._arguments = command, ["serve", *map(str, arguments)]
        self._env = os.environ | (env or {})
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self._clients = []
        if config is not None:
            self.write_config(config)

    def write_config(self, config):
        self.config = {"listen": "127.0.0.1:0"} | config
        self.config_path.write_text(yaml.safe_dump(self.config, sort_keys=False))

    @property
    def log(self):
        return (self.folder / "process.log").read_text(errors="replace")

    async def start(self):
        with (self.folder / "process.log").open("wb") as output, open(os.devnull) as nothing:
            streams = {"stdin": nothing, "stdout": output, "stderr": output}
            self.process = _start(self._command, self._arguments, cwd=self.folder, env=self._env, **streams)
        await until(lambda: "Listening on" in self.log or self.process.poll() is not None, 60)
        assert self.process.poll() is None, self.log
        self.url = re.search(r"Listening on (http://[\d.:]+)", self.log)[1]
        return self

    async def stop(self, number=signal.SIGTERM):
        """Send a signal, wait for the process to end, and return its exit status."""
        self.process.send_signal(number)
        await until(lambda: self.process.poll() is not None, 60)
        return self.process.returncode

    async def reload(self, config):
        before = self.log.lower().count("reloaded")
        self.write_config(config)
        self.process.send_signal(signal.SIGHUP)
        await until(lambda: self.log.lower().count("reloaded") > before)

    async def close(self):
        await self._session.close()
        for client in self._clients:
            await client.close()
        if self.process and self.process.poll() is None:
            self.process.terminate()
            self.process.send_signal(signal.SIGINT)  # a second signal ends the wait for requests
            try:
                await until(lambda: self.process.poll() is not None, 30)
            finally:
                self.process.kill()

    def openai(self, key="unused"):
        self._clients.append(openai_client(self.url, key))
        return self._clients[-1]

    def open(self, path, body=None, key=None, headers=None, method="POST"):
        """Start a request, for `async with`. `body` is bytes, or a value to send as JSON."""
        headers = ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        return self._session.request(method, self.url + path, data=data, headers=headers, allow_redirects=False)

    async def post(self, path, body=None, key=None, headers=None, method="POST"):
        async with self.open(path, body, key, headers, method) as response:
            return Reply(response.status, response.headers, await response.read())

    async def get(self, path, key=None, headers=None):
        return await self.post(path, None, key, headers, "GET")

    async def dashboard_link(self):
        printed = await self.command("dashboard")
        assert printed.returncode == 0, printed.stderr
        return printed.stdout.strip()

    async def open_dashboard(self):
        """Without keys: follow the link, and keep its cookie for later requests."""
        reply = await self.get((await self.dashboard_link()).removeprefix(self.url))
        self._session.headers["Cookie"] = reply.headers["Set-Cookie"].partition(";")[0]

    async def chat(self, key=None, headers=None, **fields):
        return await self.post("/v1/chat/completions", {"model": "chat", "messages": HELLO} | fields, key, headers)

    def open_stream(self, key=None, **fields):
        return self.open("/v1/chat/completions", {"model": "chat", "messages": HELLO, "stream": True} | fields, key)

    def sql(self, query, *parameters):
        with closing(sqlite3.connect(f"file:{self.database}?mode=ro", uri=True)) as connection:
            connection.row_factory = sqlite3.Row
            return [dict(row) for row in connection.execute(query, parameters)]

    def events(self, kind):
        return [json.loads(row["detail"]) for row in self.sql("SELECT detail FROM events WHERE kind = ?", kind)]

    async def row(self, request_id=None):
        """A request's row, once it has ended; by default the latest request's."""
        query = "SELECT * FROM requests WHERE id = coalesce(?, (SELECT max(id) FROM requests)) AND outcome != 'running'"
        return (await until(lambda: self.sql(query, request_id)))[0]

    async def attempts(self, request_id=None):
        row = await self.row(request_id)
        return self.sql("SELECT * FROM attempts WHERE request_id = ? ORDER BY number", row["id"])

    async def command(self, *arguments, input=None):
        """Run another `gateway` command in this gateway's folder."""
        return await asyncio.to_thread(run_command, *arguments, cwd=self.folder, input=input)
