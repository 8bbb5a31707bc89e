"""How much one client's input delays another's requests, and the memory that it takes: `scripts/bench --hostile`.

Words after the option choose the inputs whose names have one of them. docs/reference/performance.md has the method.
"""

import gzip
import http.client
import json
import re
import resource
import socket
import sqlite3
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from bench.hostile_inputs import INPUTS, MB, ROUTES, code, saying
from bench.network import free_port
from bench.rig import INDEXING_SECONDS, PROXY_CORE, pinned, running_upstream

MEMORY_CAP = 2048 * MB  # of address space
OPEN_FILES = 1024
TARGET_DELAY_MS = 250
TARGET_MEMORY_MB = 400
INDEXED_FROM_BYTES = 8 * MB  # the wait for the index is long, so only large inputs have it measured
UNINDEXED_BYTES = """
    SELECT total(length(CAST(json AS BLOB))) FROM piece WHERE id NOT IN (SELECT piece FROM search_piece)
"""
HELLO = json.dumps(saying("chat")).encode()


@contextmanager
def running_gateway(upstream_port, folder):
    url, port = f"http://127.0.0.1:{upstream_port}", free_port()
    config = {
        "listen": f"127.0.0.1:{port}",
        "keys": [
            {"name": "bystander", "key": "sk-bench-bystander"},
            {"name": "hostile", "key": "sk-bench-hostile", "deny": ["*-70b", "*/*-preview*"]},
            {"name": "limited", "key": "sk-bench-limited", "requests_per_minute": 1},
        ],
        "upstreams": [
            {"name": "openai", "type": "openai", "url": f"{url}/v1", "allow": ["openai*"], "deny": ["*:free"]},
            {"name": "llamacpp", "type": "llamacpp", "url": url, "allow": ["llamacpp"]},
            {"name": "tgi", "type": "tgi", "url": url, "models": {"tgi": {"template": "chatml"}}},
        ],
    }
    path = folder / "config.yaml"
    path.write_text(json.dumps(config))
    caps = ["prlimit", f"--as={MEMORY_CAP}", f"--nofile={OPEN_FILES}"]
    command = [*caps, sys.executable, "-m", "gateway", "serve", "--config", path]
    with pinned(command, PROXY_CORE, port, folder / "process.log") as process:
        yield process, port


def connect(port):
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=180))


def post(connection, key, body, path=ROUTES["chat"], headers=None):
    connection.request("POST", path, body, {"Authorization": f"Bearer sk-bench-{key}"} | (headers or {}))
    response = connection.getresponse()
    response.read()
    return response.status


def post_once(port, **request):
    with connect(port) as connection:
        return post(connection, **request)


def post_together(port, count, **request):
    with ThreadPoolExecutor(count) as threads:
        statuses = Counter(threads.map(lambda _: post_once(port, **request), range(count)))
    return ", ".join(f"{number} of {status}" for status, number in sorted(statuses.items()))


def hold_connections(port, count):
    with ExitStack() as sockets:
        for _ in range(count):
            sockets.enter_context(socket.create_connection(("127.0.0.1", port)))
        return post_once(port, key="hostile", body=HELLO)


def cpu_ms(process):
    return 1000 * sum(process.cpu_times()[:2])


def peak_bytes(process):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


def longest_wait(process, connection, stop):
    """Make one small request after another, each of which must succeed.

    Returns the longest wait, and the most CPU time that the gateway used during one, which a busy machine changes less.
    """
    longest_ms = most_cpu_ms = 0
    while not stop.wait(0.01):
        began, cpu_before = time.monotonic(), cpu_ms(process)
        if (status := post(connection, "bystander", HELLO)) != 200:
            raise RuntimeError(f"The bystander got {status}")
        longest_ms = max(longest_ms, 1000 * (time.monotonic() - began))
        most_cpu_ms = max(most_cpu_ms, cpu_ms(process) - cpu_before)
    return longest_ms, most_cpu_ms


def beside_bystander(process, port, work):
    """The result of `work`, the two figures of `longest_wait`, all the CPU time, and the peak in MB so far."""
    with connect(port) as connection, ThreadPoolExecutor() as pool:
        stop, cpu_before = threading.Event(), cpu_ms(process)
        bystander = pool.submit(longest_wait, process, connection, stop)
        try:
            result = work()
            time.sleep(0.3)  # for the writes that were put off
        finally:
            stop.set()
        return result, *bystander.result(), cpu_ms(process) - cpu_before, peak_bytes(process) / MB


def is_index_due(database):
    with closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as db:
        return db.execute(UNINDEXED_BYTES).fetchone()[0] > INDEXED_FROM_BYTES


def until_indexed(database):
    deadline = time.monotonic() + INDEXING_SECONDS
    while is_index_due(database):
        if time.monotonic() > deadline:
            sys.exit("The gateway does not finish its index")
        time.sleep(1)
    return "indexed"


def measure(upstream_port, send, with_index):
    """In a new gateway: the figures of `beside_bystander` for the input, and then for the indexing of it."""
    with tempfile.TemporaryDirectory() as folder, running_gateway(upstream_port, Path(folder)) as (process, port):
        post_once(port, key="bystander", body=HELLO)
        post_once(port, key="limited", body=HELLO)  # which uses up that key's minute
        yield beside_bystander(process, port, partial(send, port))
        if with_index and is_index_due(database := Path(folder) / "gateway.db"):
            yield beside_bystander(process, port, partial(until_indexed, database))


def single_requests(is_chosen):
    for name, each in INPUTS.items():
        ways = [(dialect, None) for dialect in each.dialects] + [("chat", adapter) for adapter in each.other_adapters]
        for dialect, adapter in ways if is_chosen(name) else ():
            for size in (each.size, 10 * each.size):
                fields = each.build(dialect, size) | ({"model": adapter} if adapter else {})
                body, headers = json.dumps(fields, separators=(",", ":")).encode(), {}
                if each.is_compressed:
                    body, headers = gzip.compress(body), {"Content-Encoding": "gzip"}
                send = partial(post_once, key="hostile", body=body, path=ROUTES[dialect], headers=headers)
                yield name, f"{dialect} to {adapter}" if adapter else dialect, size, send


def floods(is_chosen):
    for name, key in (("30 MB bodies at once", "hostile"), ("30 MB bodies at once, all refused", "limited")):
        for count in (5, 50) if is_chosen(name) else ():
            body = json.dumps(saying("chat", code(30 * MB))).encode()
            yield name, "chat", count, partial(post_together, count=count, key=key, body=body)
    for count in (300, 3000) if is_chosen("connections") else ():
        yield "connections", "chat", count, partial(hold_connections, count=count)


def report_hostile(words):
    def is_chosen(name):
        return not words or any(word in name for word in words)

    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    print("| Input | Route | Size | Status | Longest wait, ms | CPU in a wait, ms | All CPU, ms | Peak, MB | |")
    print("|---" * 9 + "|")
    misses = 0
    with running_upstream("plain") as upstream:
        for cases, has_target in ((single_requests(is_chosen), True), (floods(is_chosen), False)):
            for name, route, size, send in cases:
                for status, delay, cpu_in_wait, cpu, peak in measure(upstream.port, send, with_index=has_target):
                    is_miss = has_target and (delay > TARGET_DELAY_MS or peak > TARGET_MEMORY_MB)
                    misses += is_miss
                    figures = f"{status} | {delay:.0f} | {cpu_in_wait:.0f} | {cpu:.0f} | {peak:.0f}"
                    print(f"| {name} | {route} | {size:,} | {figures} | {'over' if is_miss else ''} |", flush=True)
    if misses:
        sys.exit(f"{misses} requests were over {TARGET_DELAY_MS} ms or {TARGET_MEMORY_MB} MB")


if __name__ == "__main__":
    report_hostile(sys.argv[1:])
