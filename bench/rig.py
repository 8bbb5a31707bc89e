"""Runs a proxy alone on one core, with the upstream and wrk on another, and measures its CPU time.

with running_shape(SHAPES["pool"], ["release", "gateway"]) as proxies:
    release, gateway = alternate(proxies, SHAPES["pool"], rounds=7, seconds=1)
print(gateway.ratio_to(release))
"""

import json
import os
import secrets
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from bench.contenders import CONTENDERS, ONLY_IN_NAMESPACE, ROOT, Launch, RunningUpstream
from bench.network import accepts, free_port, has_only_loopback
from bench.upstream import MODES

CORES = sorted(os.sched_getaffinity(0))
PROXY_CORE, LOAD_CORE = CORES[-1], CORES[0]
PACED_SECONDS = 4  # a paced stream lasts 2 s
INDEXING_SECONDS = 120
HAS_UNINDEXED = """
    SELECT (SELECT max(seq) FROM request) > coalesce(max(last_request) FILTER (WHERE state = 'whole'), 0)
        OR count(*) FILTER (WHERE state <> 'whole') FROM search_segment
"""


@dataclass
class Round:
    requests: int
    cpu_ms: float  # for each request, or each token of a paced stream
    p50_ms: float
    p99_ms: float
    memory_mb: float
    index_ms: float = 0  # the part of `cpu_ms` that went into indexing after the load
    every_cpu_ms: tuple = ()  # in a median round: of all the proxy's rounds, in their order

    def ratio_to(self, other):
        """A shared machine's speed drifts, so each round is compared only with its neighbour in time."""
        ratios = [own / theirs for own, theirs in zip(self.every_cpu_ms, other.every_cpu_ms, strict=True)]
        return f"{statistics.median(ratios):#.3g}x ({min(ratios):#.3g} to {max(ratios):#.3g})"


@contextmanager
def pinned(command, core, port, log, env=None, ready_path=None):
    """Start a server on one core, and wait until it is ready. Whatever it starts is stopped with it."""
    with log.open("wb") as output:
        command = ["taskset", "-c", str(core), *map(str, command)]
        process = psutil.Popen(command, cwd=ROOT, env=os.environ | (env or {}), stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 180
        while not _is_ready(port, ready_path):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{command[3:]} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.05 if ready_path else 0.003)
        yield process
    finally:
        for member in _family(process):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def _family(process):
    return [process, *process.children(recursive=True)] if process.is_running() else []


def _is_ready(port, path):
    if not path:
        return accepts(port)
    try:
        urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=5).close()
    except OSError:
        return False
    return True


@contextmanager
def running_upstream(mode):
    port = free_port()
    command = [sys.executable, "-m", "bench.upstream", port, mode]
    with tempfile.TemporaryDirectory() as folder, pinned(command, LOAD_CORE, port, Path(folder) / "log"):
        yield RunningUpstream(port, MODES[mode])


@contextmanager
def running_proxy(name, upstream, prepare=None, **options):
    """`prepare(folder)` runs before the start. `options` go to the contender."""
    if name in ONLY_IN_NAMESPACE and not has_only_loopback():
        sys.exit(f"{name} runs only in a network namespace: call bench.network.keep_to_loopback() first.")
    with tempfile.TemporaryDirectory() as temporary:
        folder, port = Path(temporary), free_port()
        launch = CONTENDERS[name](folder, port, upstream, **options)
        if prepare:
            prepare(folder)
        began, log = time.monotonic(), folder / "process.log"
        with pinned(launch.command, PROXY_CORE, port, log, launch.env, launch.ready_path) as process:
            yield Proxy(name, process, folder, port, upstream.port, launch, began, options.get("keys", 1))


@contextmanager
def running_shape(shape, names):
    """The shape's upstream, and these proxies in front of it. Each shape has processes of its own.

    The name `without` is this gateway without the shape's settings.
    """
    with running_upstream(shape.mode) as upstream, ExitStack() as stack:
        proxies = []
        for name in names:
            options = {"settings": shape.settings} if name in ("gateway", "release") else {}
            proxy = stack.enter_context(running_proxy("gateway" if name == "without" else name, upstream, **options))
            proxies.append(replace(proxy, name=name, users=shape.users))
        yield proxies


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
    counted_seconds: float = 0  # of CPU time, up to the end of its last round

    def cpu_seconds(self):
        """Of all its processes, and of those that have ended."""
        return sum(sum(process.cpu_times()[:4]) for process in _family(self.process))

    def memory_mb(self):
        return sum(process.memory_info().rss for process in _family(self.process)) / 1e6

    def measure(self, shape, seconds):
        """One round. It fails on any error reply, and for the gateway on any missing row.

        It is charged all the CPU time since the last one, so work that comes later still is counted in the next.
        """
        since = self._rows("SELECT coalesce(max(started_at), '') FROM requests")
        before = self._upstream_counts()
        result = self._run_wrk(shape, max(seconds, self.launch.shortest_round, PACED_SECONDS if shape.is_paced else 0))
        time.sleep(self.launch.seconds_to_settle)
        indexing, total, after = self._finish_index(), self.cpu_seconds(), self._upstream_counts()
        cpu, self.counted_seconds = total - self.counted_seconds + indexing, total
        calls, tokens = (after[name] - before[name] for name in ("requests", "tokens"))
        if result["errors"] or not result["requests"]:
            sys.exit(f"{self.name} failed: {result}\n{(self.folder / 'process.log').read_text()[-2000:]}")
        self.sent += result["requests"]
        if since is not None:
            self._check_rows(since, calls, result["requests"])
        units = tokens if shape.is_paced else max(calls, result["requests"])  # a cache makes fewer calls
        cpu_ms, index_ms = cpu * 1000 / units, indexing * 1000 / units
        return Round(result["requests"], cpu_ms, result["p50_ms"], result["p99_ms"], self.memory_mb(), index_ms)

    def _finish_index(self):
        """Returns the CPU seconds that it took. The gateway may do a part itself, and that is in its own time."""
        seconds, env = 0, os.environ | self.launch.env
        command = ["taskset", "-c", PROXY_CORE, self.launch.indexer, "-P", ROOT / "bench" / "indexing.py"]
        deadline = time.monotonic() + INDEXING_SECONDS
        while self.launch.indexer and self._rows(HAS_UNINDEXED):
            if time.monotonic() > deadline:
                sys.exit(f"{self.name} does not finish its index. Is the disk of {self.folder} nearly full?")
            seconds += float(subprocess.check_output([*map(str, command), self.folder / "gateway.db"], env=env))
        return seconds

    def _run_wrk(self, shape, seconds):
        bodies = self.folder / "bodies.jsonl"
        bodies.write_text("\n".join(map(json.dumps, shape.bodies)))
        headers = {"Content-Type": "application/json"} | self.launch.headers
        command = ["taskset", "-c", LOAD_CORE, "wrk", "-t1", f"-c{shape.connections}", f"-d{seconds}s"]
        command += [word for name, value in headers.items() for word in ("-H", f"{name}: {value}")]
        command += ["--timeout", "60s", "-s", ROOT / "bench" / "load.lua"]
        command += [f"http://127.0.0.1:{self.port}{shape.path}", "--", bodies, secrets.token_hex(4)]
        command += [shape.proof, self.keys, self.users, self.sent]
        output = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout
        return json.loads(output.splitlines()[-1])

    def _check_rows(self, since, calls, replies):
        recent = "FROM requests WHERE started_at > ?"
        attempts = self._rows(f"SELECT count(*) FROM attempts WHERE request_id IN (SELECT id {recent})", since)
        whole = self._rows(f"SELECT count(*) {recent} AND outcome = 'ok' AND response_json IS NOT NULL", since)
        if attempts < calls or whole < replies:
            sys.exit(f"{self.name} lacks rows: {attempts} attempts for {calls} calls, {whole} of {replies} answers")

    def _rows(self, query, *parameters):
        if not self.launch.keeps_record:
            return None
        with closing(sqlite3.connect(f"file:{self.folder}/gateway.db?mode=ro", uri=True)) as connection:
            return connection.execute(query, parameters).fetchone()[0]

    def _upstream_counts(self):
        with urllib.request.urlopen(f"http://127.0.0.1:{self.upstream_port}/counts") as response:
            return json.load(response)


def alternate(proxies, shape, rounds, seconds):
    """Warm each proxy up, then measure them in turn. Returns each one's median round."""
    for proxy in proxies:
        proxy.measure(shape, seconds)
    results = [[proxy.measure(shape, seconds) for proxy in proxies] for _ in range(rounds)]
    medians = []
    for own in zip(*results, strict=True):
        median = sorted(own, key=lambda result: result.cpu_ms)[rounds // 2]
        medians.append(replace(median, every_cpu_ms=tuple(result.cpu_ms for result in own)))
    return medians
