"""How quickly a large audit log answers: `python -m bench.log_size`. It needs about 2 GB in the temporary folder.

The log is written by the gateway's own store: 30 days of conversations of one to five turns, from 20 keys. Times are
those of the whole command or HTTP request, with the file in the system's cache and the gateway running.
"""

import argparse
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

from gateway.audit.body import Body
from gateway.audit.record import AttemptRecord, Record, timestamp
from gateway.audit.sqlite.database import open_for_reading
from gateway.audit.sqlite.writing import open_store
from gateway.core.jsonio import dumps

COMMAND = [sys.executable, "-m", "gateway"]
DAYS = 30
RARE_WORD = "zeppelin"  # in the very first request only, so that a search reads everything
COMMANDS = [
    "logs",
    "logs --key key-7 --model model-2 --since 7d",
    "logs --outcome failed",
    "logs --key nobody",
    "logs --text invoice",
    f"logs --text {RARE_WORD} --since 24h",
    f"logs --text {RARE_WORD}",
    "show ID",
    "usage --by key --since 24h",
    "usage --by key",
]
PAGES = {"Request list": "/ui/requests", "The day's overview": "/ui"}


def requests(count: int) -> Iterator[Record]:
    chance = random.Random(0)
    words = [chance.randbytes(3).hex() for _ in range(2000)] + ["invoice"]
    sentences = [" ".join(chance.choices(words, k=10)) for _ in range(5000)]
    start, messages = time.time() - DAYS * 86400, []
    for number in range(count):
        if not messages or len(messages) > 10 or chance.random() < 0.4:
            key, model, user = (f"{name}-{chance.randrange(n)}" for name, n in (("key", 20), ("model", 5), ("u", 5000)))
            messages = [{"role": "system", "content": f"You assist the users of {key}. " * 10}]
        question = " ".join(chance.choices(sentences, k=2)) if number else RARE_WORD
        answer = {"role": "assistant", "content": " ".join(chance.choices(sentences, k=4))}
        messages = [*messages, {"role": "user", "content": question}]
        sent = {"model": model, "messages": messages, "stream": True}
        body = Body(sent, ("messages",))
        body.set_conversation(messages, sent)
        seconds = start + number * DAYS * 86400 / count
        at, upstream = timestamp(seconds), f"gpu-{chance.randrange(4)}"
        status, outcome = (502, "failed") if chance.random() < 0.01 else (200, "ok")
        choice = {"index": 0, "message": answer, "finish_reason": "stop"}
        yield Record(
            "/v1/chat/completions", f"req_{int(seconds * 1e6):014x}{number:010x}", at,
            key_name=key, end_user=user, client_ip="192.0.2.1", user_agent="OpenAI/Python 2.0.0", model=model,
            stream=True, status=status, outcome=outcome, upstream=upstream, upstream_model=model, finish_reason="stop",
            prompt_tokens=60 * len(messages), completion_tokens=70, usage_estimated=False, cost=0.0001, queue_ms=0,
            first_token_ms=chance.uniform(50, 900), duration_ms=chance.uniform(900, 5000),
            attempts=[AttemptRecord(upstream, model, True, at, duration_ms=900, status=status, outcome=outcome)],
            body=body, keeps_content=True, reply_json=dumps({"id": f"chatcmpl-{number}", "choices": [choice]}),
        )  # fmt: skip
        messages = [*messages, answer]


def fill(database: Path, count: int) -> str:
    """Returns the id of a request near the middle."""
    store, ids = open_store(database, "normal", "bench"), []
    records = requests(count)
    while batch := list(islice(records, 20_000)):
        store.write(batch, [], lock_timeout=10)
        store.checkpoint()
        ids.append(batch[-1].id)
    store.close(is_complete=True)
    return ids[len(ids) // 2]


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    upstream = "{name: gpu-0, type: openai, url: 'http://127.0.0.1:%d/v1'}"
    with socket.socket() as unused, (folder / "process.log").open("w") as output:
        unused.bind(("127.0.0.1", 0))
        (folder / "config.yaml").write_text(f"listen: 127.0.0.1:0\nupstreams: [{upstream % unused.getsockname()[1]}]")
        with subprocess.Popen([*COMMAND, "serve"], cwd=folder, stdout=output, stderr=output) as process:
            try:
                while not (found := re.search(r"http://[\d.:]+", log := (folder / "process.log").read_text())):
                    if process.poll() is not None:
                        sys.exit(log)
                    time.sleep(0.05)
                yield found[0]
            finally:
                process.terminate()


def seconds(work: Callable[[], object], runs: int) -> str:
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return f"{statistics.median(times):.2f} s"


def fetch(url: str) -> None:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        response.read()


def measure(count: int, runs: int) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        request_id = fill(folder / "gateway.db", count)
        results = {"File size": f"{(folder / 'gateway.db').stat().st_size / 1e6:,.0f} MB"}

        def run(line: str) -> None:
            arguments = line.replace("ID", request_id).split()
            subprocess.run([*COMMAND, *arguments], cwd=folder, check=True, capture_output=True)

        with serving(folder) as url:
            results |= {f"`{line}`": seconds(partial(run, line), runs) for line in COMMANDS}
            results |= {f"{title}, over HTTP": seconds(partial(fetch, url + PAGES[title]), runs) for title in PAGES}
            for line in ("check --against-log", "erase --key key-3 --yes"):
                results[f"`{line}`, one run"] = seconds(partial(run, line), 1)
        with closing(open_for_reading(folder / "gateway.db")) as connection:
            results["`PRAGMA quick_check` afterwards"] = connection.execute("PRAGMA quick_check").fetchone()[0]
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000, help="A tenth of this is measured too.")
    parser.add_argument("--runs", type=int, default=3, help="The median of this many is reported.")
    options = parser.parse_args()
    counts = (options.requests // 10, options.requests)
    small, large = (measure(count, options.runs) for count in counts)
    print(f"| | {counts[0]:,} requests | {counts[1]:,} requests |\n|---|--:|--:|")
    for name in small:
        print(f"| {name} | {small[name]} | {large[name]} |")
    print(f"\n{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f} at the end")


if __name__ == "__main__":
    main()
