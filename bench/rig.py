"""Runs a proxy alone on one core, with the upstream and wrk on another, and measures its CPU time."""

import json
import os
import secrets
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from bench.contenders import CONTENDERS, ROOT, Launch

CORES = sorted(os.sched_getaffinity(0))
PROXY_CORE, LOAD_CORE = CORES[-1], CORES[0]
SENTENCE = 'A line of prose, with a "quotation" in it, and a number: 12345.\n'


@dataclass(frozen=True)
class Shape:
    title: str
    mode: str
    connections: int
    earlier_messages: int = 0

    def body(self):
        roles = ("user", "assistant")
        messages = [
            {"role": roles[number % 2], "content": f"{number} {SENTENCE * 32}"[:2000]}
            for number in range(self.earlier_messages)
        ]
        messages.append({"role": "user", "content": f"@NEW@ {SENTENCE * 16}"[:1000]})
        return {"model": "chat", "messages": messages} | ({} if self.mode == "plain" else {"stream": True})


SHAPES = {
    "small": Shape("1 KB prompt, 32 connections", "plain", 32),
    "single": Shape("The same, one connection", "plain", 1),
    "history": Shape("100 earlier messages of 2 KB, 8 connections", "plain", 8, earlier_messages=100),
    "burst": Shape("100 chunks arriving at once, 8 connections", "burst", 8),
    "paced": Shape("100 streams at 50 tokens a second (per token)", "paced", 100),
}


@dataclass
class Round:
    requests: int
    cpu_ms: float  # for each request, or each token of a paced stream
    p50_ms: float
    p99_ms: float
    memory_mb: float
    ratios: tuple = ()  # to the first proxy, round by round, in rising order

    @property
    def ratio(self):
        return f"{statistics.median(self.ratios):.2f}x ({self.ratios[0]:.2f} to {self.ratios[-1]:.2f})"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def pinned(command, core, port, log, env=None):
    """Start a server on one core, and wait until it accepts connections."""
    with log.open("wb") as output:
        command = ["taskset", "-c", str(core), *map(str, command)]
        process = subprocess.Popen(command, cwd=ROOT, env=os.environ | (env or {}), stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 180
        while not _accepts(port):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{command[3:]} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.003)
        yield psutil.Process(process.pid)
    finally:
        process.kill()
        process.wait()


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running_upstream(mode):
    port = free_port()
    command = [sys.executable, "-m", "bench.upstream", port, mode]
    with tempfile.TemporaryDirectory() as folder, pinned(command, LOAD_CORE, port, Path(folder) / "log"):
        yield port


@contextmanager
def running_proxy(name, upstream_port, prepare=None, **options):
    """`prepare(folder)` runs before the start. `options` go to the contender."""
    with tempfile.TemporaryDirectory() as temporary:
        folder, port = Path(temporary), free_port()
        launch = CONTENDERS[name](folder, port, upstream_port, **options)
        if prepare:
            prepare(folder)
        began = time.monotonic()
        with pinned(launch.command, PROXY_CORE, port, folder / "process.log", launch.env) as process:
            yield Proxy(name, process, folder, port, upstream_port, launch, began, options.get("keys", 1))


@dataclass
class Proxy:
    name: str
    process: psutil.Process
    folder: Path
    port: int
    upstream_port: int
    launch: Launch
    began: float
    keys: int
    users: int = 0
    sent: int = 0  # so that each round goes on to the next keys and users

    def cpu_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self._processes())

    def memory_mb(self):
        return sum(process.memory_info().rss for process in self._processes()) / 1e6

    def measure(self, shape, seconds):
        """One round. It fails on any error reply, and for the gateway on any missing row."""
        since = self._rows("SELECT coalesce(max(started_at), '') FROM requests")
        before, cpu = self._upstream_counts(), self.cpu_seconds()
        result = self._run_wrk(shape, seconds)
        time.sleep(0.3)  # for the writes that were put off
        cpu, after = self.cpu_seconds() - cpu, self._upstream_counts()
        calls, tokens = (after[name] - before[name] for name in ("requests", "tokens"))
        if result["errors"] or not result["requests"]:
            sys.exit(f"{self.name} failed: {result}\n{(self.folder / 'process.log').read_text()[-2000:]}")
        self.sent += result["requests"]
        if since is not None:
            self._check_rows(since, calls, result["requests"])
        units = tokens if shape.mode == "paced" else calls
        return Round(result["requests"], cpu * 1000 / units, result["p50_ms"], result["p99_ms"], self.memory_mb())

    def _run_wrk(self, shape, seconds):
        body = self.folder / "body.json"
        body.write_text(json.dumps(shape.body()))
        headers = {"Content-Type": "application/json"} | self.launch.headers
        command = ["taskset", "-c", LOAD_CORE, "wrk", "-t1", f"-c{shape.connections}", f"-d{seconds}s"]
        command += [word for name, value in headers.items() for word in ("-H", f"{name}: {value}")]
        command += ["--timeout", "60s", "-s", ROOT / "bench" / "load.lua"]
        command += [f"http://127.0.0.1:{self.port}/v1/chat/completions", "--", body, secrets.token_hex(4)]
        command += ["lazy dog" if shape.mode == "plain" else "data: [DONE]", self.keys, self.users, self.sent]
        output = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout
        return json.loads(output.splitlines()[-1])

    def _check_rows(self, since, calls, replies):
        recent = "FROM requests WHERE started_at > ?"
        attempts = self._rows(f"SELECT count(*) FROM attempts WHERE request_id IN (SELECT id {recent})", since)
        whole = self._rows(f"SELECT count(*) {recent} AND outcome = 'ok' AND response_json IS NOT NULL", since)
        if attempts < calls or whole < replies:
            sys.exit(f"Rows are missing: {attempts} attempts for {calls} calls, {whole} answers for {replies} replies")

    def _rows(self, query, *parameters):
        if not self.launch.keeps_record:
            return None
        with closing(sqlite3.connect(f"file:{self.folder}/gateway.db?mode=ro", uri=True)) as connection:
            return connection.execute(query, parameters).fetchone()[0]

    def _upstream_counts(self):
        with urllib.request.urlopen(f"http://127.0.0.1:{self.upstream_port}/counts") as response:
            return json.load(response)

    def _processes(self):
        return [self.process, *self.process.children(recursive=True)]


def alternate(proxies, shape, rounds, seconds):
    """Warm each proxy up, then measure them in turn. Returns each one's median round."""
    for proxy in proxies:
        proxy.measure(shape, seconds)
    results = [[proxy.measure(shape, seconds) for proxy in proxies] for _ in range(rounds)]
    medians = []
    for own in zip(*results, strict=True):
        medians.append(sorted(own, key=lambda result: result.cpu_ms)[rounds // 2])
        # A shared machine's speed drifts, so each round is compared only with its neighbour in time.
        ratios = (result.cpu_ms / turn[0].cpu_ms for result, turn in zip(own, results, strict=True))
        medians[-1].ratios = tuple(sorted(ratios))
    return medians
