"""How quickly a large audit log answers: `python -m bench.log_size`. It needs about 3 GB in the temporary folder.

The log is written by the gateway's own store: 30 days of conversations of one to five turns, from 20 keys, and
then indexed. Times are those of the whole command or HTTP request, with the file in the system's cache and the gateway
running. `--postgres URL` also copies the larger log into that empty database, and times searches and erasure there.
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
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

from gateway.audit.body import Body
from gateway.audit.commit.sqlite_writes import SqliteWrites
from gateway.audit.record import AttemptRecord, Record, timestamp
from gateway.audit.search.building import catch_up
from gateway.config.database import Database
from gateway.config.postgres_url import PostgresUrl
from gateway.core.jsonio import Json, dumps
from gateway.db import connect

COMMAND = [sys.executable, "-m", "gateway"]
DAYS = 30
RARE_WORD = "zeppelin"  # in the very first request only, so that a search must rule out all others
COMMANDS = [
    "logs",
    "logs --key key-7 --model model-2 --since 7d",
    "logs --outcome failed",
    "logs --key nobody",
    "logs --text invoice",
    f"logs --text {RARE_WORD} --since 24h",
    f"logs --text {RARE_WORD}",
    f"logs --text {RARE_WORD[:3]}",
    f"logs --text {RARE_WORD[:2]} --since 24h",
    "logs --text ID",
    "show ID",
    "usage --by key --since 24h",
    "usage --by key",
]
ONCE = [f"logs --text {RARE_WORD[:2]}", "sql QUERY"]
ERASURES = ["erase --user u-7 --yes", "erase --key key-3 --yes"]
SUBJECT_QUERY = re.findall(
    r"```sql\n(.*?)```", (Path(__file__).parents[1] / "docs/guides/search.md").read_text(), re.DOTALL
)[0]
PAGES = {"Request list": "/ui/requests", "The day's overview": "/ui"}


def requests(count: int) -> Iterator[Record]:
    chance = random.Random(0)
    words = [chance.randbytes(3).hex() for _ in range(2000)] + ["invoice"]
    sentences = [" ".join(chance.choices(words, k=10)) for _ in range(5000)]
    start, messages = time.time() - DAYS * 86400, []
    for number in range(count):
        if not messages or len(messages) > 10 or chance.random() < 0.4:
            key, model, user = (f"{name}-{chance.randrange(n)}" for name, n in (("key", 20), ("model", 5), ("u", 5000)))
            if not number:
                key, user = "key-3", "u-7"  # whom ERASURES name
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


def agent_requests(count: int) -> Iterator[Record]:
    """Fifty agents at once, for up to 60 turns each. Their tools return a few kB of Python's own source code."""
    chance = random.Random(0)
    source = "".join(file.read_text(errors="replace") for file in sorted(Path(os.__file__).parent.glob("*.py")))
    histories: list[list[Json]] = [[] for _ in range(50)]
    for number in range(count):
        messages = chance.choice(histories)
        if not 0 < len(messages) < 120:
            messages[:] = [{"role": "system", "content": source[:8000]}, {"role": "user", "content": f"Task {number}"}]
        sent = {"model": "coder", "messages": messages}
        body = Body(sent, ("messages",))
        body.set_conversation(messages, sent)
        start, call_id = chance.randrange(len(source) - 8000), f"call_{number}"
        function = {"name": "edit", "arguments": dumps({"text": source[start : start + 300]}).decode()}
        answer = {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]}
        reply = dumps({"choices": [{"index": 0, "message": answer}]})
        yield Record("/v1/chat/completions", outcome="ok", body=body, keeps_content=True, reply_json=reply)
        output = source[start : start + chance.randrange(500, 8000)]
        messages += [answer, {"role": "tool", "tool_call_id": call_id, "content": output}]


def fill(database: Path, records: Iterator[Record]) -> str:
    """Returns the id of a request near the middle."""
    store, ids = SqliteWrites(database, "normal", "bench"), []
    while batch := list(islice(records, 2000)):
        store.write(batch, [], lock_timeout=10)
        store.checkpoint()
        ids.append(batch[-1].id)
    store.close(is_complete=True)
    return ids[len(ids) // 2]


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    """Gives the link to its dashboard."""
    upstream = "{name: gpu-0, type: openai, url: 'http://127.0.0.1:%d/v1'}"
    with socket.socket() as unused, (folder / "process.log").open("w") as output:
        unused.bind(("127.0.0.1", 0))
        (folder / "config.yaml").write_text(f"listen: 127.0.0.1:0\nupstreams: [{upstream % unused.getsockname()[1]}]")
        with subprocess.Popen([*COMMAND, "serve"], cwd=folder, stdout=output, stderr=output) as process:
            try:
                while "Listening on" not in (log := (folder / "process.log").read_text()):
                    if process.poll() is not None:
                        sys.exit(log)
                    time.sleep(0.05)
                yield subprocess.check_output([*COMMAND, "dashboard"], cwd=folder, text=True).strip()
            finally:
                process.terminate()


def seconds(work: Callable[[], object], runs: int) -> str:
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return f"{statistics.median(times):.2f} s"


def fetch(link: str, page: str) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
    with opener.open(link.replace("/ui", page)) as response:
        response.read()


def index(database: Database, count: int) -> dict[str, str]:
    with connect(database, "write") as db:
        before, began = db.size(), time.process_time()
        catch_up(db)
        after = db.size()
    return {
        "Size without the index": f"{before / 1e6:,.0f} MB",
        "Size of the index": f"{(after - before) / 1e6:,.0f} MB",
        "The gateway's CPU time to index a request": f"{(time.process_time() - began) / count * 1e6:,.0f} µs",
    }


def measure(count: int, runs: int, postgres: str | None = None) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        request_id = fill(folder / "gateway.db", requests(count))
        words = {"ID": request_id, "QUERY": SUBJECT_QUERY.replace("refund", RARE_WORD)}

        def run(line: str) -> None:
            arguments = [words.get(word, word) for word in line.split()]
            subprocess.run([*COMMAND, *arguments], cwd=folder, check=True, capture_output=True)

        def times(lines: list[str], once: list[str], options: str = "") -> dict[str, str]:
            repeated = {f"`{line}`": seconds(partial(run, line + options), runs) for line in lines}
            return repeated | {f"`{line}`, one run": seconds(partial(run, line + options), 1) for line in once}

        results = index(folder / "gateway.db", count)
        fill(folder / "agents.db", agent_requests(agents := max(1, count // 100)))
        results |= {f"Agents, a hundredth as many: {k}": v for k, v in index(folder / "agents.db", agents).items()}
        if postgres:
            run(f"copy-log {postgres}")
            there = index(PostgresUrl(postgres), count)
            there |= times([line for line in COMMANDS if "--text" in line], ONCE + ERASURES, f" --database {postgres}")
            results |= {f"PostgreSQL: {title}": figure for title, figure in there.items()}
        with serving(folder) as link:
            results |= {f"{title}, over HTTP": seconds(partial(fetch, link, PAGES[title]), runs) for title in PAGES}
            results |= times(COMMANDS, [*ONCE, "check --against-log", *ERASURES])
        with connect(folder / "gateway.db") as db:
            results["`PRAGMA quick_check` afterwards"] = db.value("PRAGMA quick_check")
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000, help="A tenth of this is measured too.")
    parser.add_argument("--runs", type=int, default=3, help="The median of this many is reported.")
    parser.add_argument("--postgres", metavar="URL", help="An empty database, which is left filled.")
    options = parser.parse_args()
    counts = (options.requests // 10, options.requests)
    small, large = measure(counts[0], options.runs), measure(counts[1], options.runs, options.postgres)
    print(f"| | {counts[0]:,} requests | {counts[1]:,} requests |\n|---|--:|--:|")
    for name in large:
        print(f"| {name} | {small.get(name, '')} | {large[name]} |")
    print(f"\n{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f} at the end")


if __name__ == "__main__":
    main()
