"""Mixed requests against faulty upstreams, with reloads and `kill -9`; then a search for anything lost or leaked.

    python -m scripts.chaos --requests 20000 --kills 10 --seconds 60 --seed 1

The seed fixes each request and each fault. How they interleave is up to the machine.
"""

import argparse
import asyncio
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil

from testbed.harness import ROOT, GatewayProcess, Reply, serve_app
from testbed.scripted import (
    CUT,
    DONE,
    ENDING,
    FOREVER,
    ROLE,
    ScriptedUpstream,
    after,
    completion,
    failure,
    reply,
    reset,
    sse,
    text,
)

CLIENTS = 24
SLOTS = {"gpu-1": 4, "gpu-2": 4, "cloud": 12}
KEYS = {"person": {}, "batch": {"max_concurrency": 8}, "private": {"private_only": True}}
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
SETTLING_SECONDS = 30


def words_of(label):
    """The one right answer to the request with this label."""
    return [f"{label}/{number} " for number in range(6)]


def label_of(body):
    content = body["messages"][-1]["content"]
    return content if isinstance(content, str) else content[0]["text"]


def faulty(name, seed):
    """A behaviour that goes wrong one time in four."""
    tries = Counter()

    async def behave(request, body):
        label = label_of(body)
        tries[label] += 1
        dice = random.Random(f"{seed} {name} {label} {tries[label]}")
        words = words_of(label)
        steps = [step for word in words for step in (text(word), dice.random() * 0.004)]
        if dice.random() > 0.25:
            whole = sse(ROLE, *steps, *ENDING) if body.get("stream") else reply(completion({"content": "".join(words)}))
            return await whole(request, body)
        breaks = [(CUT,), (), (DONE,), (b"data: {oops\n\n", *ENDING), ({"error": {"message": "oom"}}, *ENDING)]
        faults = [failure(status) for status in (400, 401, 404, 429, 500, 503)]
        faults += [sse(ROLE, *steps[: dice.randrange(10)], *ending) for ending in (*breaks, (FOREVER,))]
        faults += [reset, after(FOREVER), reply(json.dumps(completion()).encode()[:-20])]
        return await dice.choice(faults)(request, body)

    return behave


def whole_text(path, answer):
    """The text of a reply that a client would take for complete; otherwise None."""
    if answer.status != 200:
        return None
    if answer.headers["Content-Type"] != "text/event-stream":
        if path == CHAT:
            return answer.text
        return (answer.json if path == MESSAGES else answer.json["output"][0])["content"][0]["text"]
    if path == CHAT:
        has_ended = "[DONE]" in answer.events or any(choice["finish_reason"] for choice in answer.choices)
        return answer.text if has_ended else None
    events = [event for event in answer.events if event != "[DONE]"]
    if not {"message_stop", "response.completed"} & {event.get("type") for event in events}:
        return None
    deltas = [event["delta"] for event in events if "delta" in event]
    return "".join(delta if isinstance(delta, str) else delta.get("text", "") for delta in deltas)


class Chaos:
    def __init__(self, gateway, upstreams, seed):
        self.gateway, self.upstreams, self.seed = gateway, upstreams, seed
        self.sent = 0
        self.private, self.whole, self.damaged, self.hung, self.internal = set(), set(), [], [], []

    async def run_client(self, last, deadline):
        while self.sent < last and time.monotonic() < deadline:
            self.sent += 1
            await self.send(f"r{self.sent}")

    async def send(self, label):
        dice = random.Random(f"{self.seed} {label}")
        key, path = dice.choice(list(KEYS)), dice.choice([CHAT, CHAT, MESSAGES, RESPONSES])
        body = {"model": "chat" if dice.random() < 0.97 else "unknown", "stream": dice.random() < 0.6}
        prompt = [{"role": "user", "content": label}]
        body |= {"input": label} if path == RESPONSES else {"messages": prompt, "max_tokens": 50}
        leaves, cancels = dice.random() < 0.1, dice.random() < 0.05
        if key == "private":
            self.private.add(label)
        try:
            async with (
                asyncio.timeout(dice.random() * 0.1 if leaves else 60),
                self.gateway.open(path, body, f"sk-{key}", {"x-request-id": label, "Connection": "close"}) as response,
            ):
                if cancels:
                    cancel = f"/v1/requests/{response.headers['x-request-id']}/cancel"
                    await self.gateway.post(cancel, None, f"sk-{key}", {"Connection": "close"})
                answer = Reply(response.status, response.headers, await response.read())
        except aiohttp.ClientError:
            return
        except TimeoutError:
            if not leaves:
                self.hung.append(label)
            return
        if b"internal_error" in answer.body or answer.status == 500:
            self.internal.append(label)
        elif (received := whole_text(path, answer)) == "".join(words_of(label)):
            self.whole.add(label)
        elif received is not None:
            self.damaged.append(label)

    async def census(self):
        """What the gateway is holding."""
        file = self.gateway.folder / "census.json"
        file.unlink(missing_ok=True)
        self.gateway.process.send_signal(signal.SIGUSR1)
        async with asyncio.timeout(SETTLING_SECONDS):
            while not file.exists():
                await asyncio.sleep(0.02)
        sockets = len(psutil.Process(self.gateway.process.pid).net_connections("tcp"))
        calls = sum(upstream.active for upstream in self.upstreams.values())
        return json.loads(file.read_text()) | {"sockets": sockets, "upstream calls": calls}

    async def leaks(self, idle):
        """What is still held once pooled connections have had time to expire, beyond what an idle gateway holds."""
        deadline = time.monotonic() + SETTLING_SECONDS
        while True:
            census = await self.census()
            extra = list((Counter(census.pop("tasks")) - Counter(idle["tasks"])).elements())
            extra += [f"{count} {name}" for name, count in census.items() if count > idle[name]]
            if not extra or time.monotonic() > deadline:
                return extra
            await asyncio.sleep(0.2)

    def findings(self):
        sql = self.gateway.sql
        seen = Counter((label_of(each.body), name) for name, up in self.upstreams.items() for each in up.requests)
        attempts = sql("SELECT client_request_id, a.upstream FROM attempts a JOIN requests r ON r.id = a.request_id")
        recorded = Counter(tuple(row.values()) for row in attempts)
        outcomes = sql("SELECT client_request_id AS label, outcome FROM requests WHERE client_request_id NOT NULL")
        rows = Counter(row["label"] for row in outcomes)
        running = "WHERE outcome = 'running'"
        return {
            "seen by an upstream but missing from attempts": list(seen - recorded),
            "left running": sql(f"SELECT id FROM requests {running} UNION SELECT request_id FROM attempts {running}"),
            "damaged but delivered as whole": self.damaged,
            "without exactly one row": [label for label in self.whole | set(rows) if rows[label] != 1],
            "delivered but recorded as a failure": [
                row for row in outcomes if row["label"] in self.whole and row["outcome"] in ("failed", "truncated")
            ],
            "private but sent to the cloud": [label for label in self.private if (label, "cloud") in seen],
            "never answered": self.hung,
            "answered with an internal error": self.internal,
            "database damage": [row for row in sql("PRAGMA integrity_check") if row["integrity_check"] != "ok"],
        }


def config_for(upstreams):
    settings = {name: {"max_concurrency": slots, "allow": ["chat"]} for name, slots in SLOTS.items()}
    settings["gpu-1"] |= {"pool": "gpus", "private": True, "type": "llamacpp"}
    settings["gpu-2"] |= {"pool": "gpus", "private": True}
    return {
        "upstreams": [upstream.config(name, **settings[name]) for name, upstream in upstreams.items()],
        "keys": [{"name": name, "key": f"sk-{name}"} | rules for name, rules in KEYS.items()],
        "timeouts": {"queue": 0.2, "first_token": 0.4, "idle": 0.4, "total": 0.8, "keepalive": 0.1},
        "routing": {"cooldown": 0.2},
        "limits": {"max_queue": 12},
    }


async def run(folder, requests, kills, seconds, seed):
    """Returns the figures of the run, and by each kind of fault the cases found."""
    upstreams = {name: ScriptedUpstream(default=faulty(name, seed)) for name in SLOTS}
    runners, tracebacks = [], []
    for upstream in upstreams.values():
        runner, upstream.url = await serve_app(upstream.app())
        runners.append(runner)
    command = [sys.executable, str(ROOT / "scripts" / "chaos_census.py")]
    gateway = GatewayProcess(folder, config_for(upstreams), command=command)
    chaos = Chaos(gateway, upstreams, seed)
    try:
        # The last round ends without a kill, since a kill would hide its leaks.
        for number in range(1, kills + 2):
            await gateway.start()
            idle = await chaos.census() | {"sockets": 2}  # the listener, and the latest health check's
            last, deadline = requests * number // (kills + 1), time.monotonic() + seconds / (kills + 1)
            clients = [asyncio.create_task(chaos.run_client(last, deadline)) for _ in range(CLIENTS)]
            await gateway.reload(gateway.config)
            await asyncio.wait(clients, return_when=asyncio.FIRST_COMPLETED)
            if number <= kills:
                await gateway.stop(signal.SIGKILL)
            await asyncio.gather(*clients)
            tracebacks += gateway.log.split("Traceback")[1:]
        # With the default cooldown, health checks are too rare to keep pooled connections from expiring.
        await gateway.reload(gateway.config | {"routing": {}})
        leaks = await chaos.leaks(idle)
        await gateway.stop()
        findings = chaos.findings() | {"leaked": leaks, "tracebacks": tracebacks}
        outcomes = gateway.sql("SELECT outcome, count(*) AS n FROM requests GROUP BY 1")
    finally:
        await gateway.close()
        for runner in runners:
            await runner.cleanup()
    calls = sum(len(upstream.requests) for upstream in upstreams.values())
    figures = {"sent": chaos.sent, "upstream calls": calls, "whole answers": len(chaos.whole)}
    return figures | {row["outcome"]: row["n"] for row in outcomes}, findings


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=20_000, help="send at most this many")
    parser.add_argument("--seconds", type=float, default=60, help="send for at most this long")
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=1)
    with tempfile.TemporaryDirectory() as folder, suppress(KeyboardInterrupt):
        figures, findings = asyncio.run(run(Path(folder), **vars(parser.parse_args())))
        print(", ".join(f"{count} {name}" for name, count in figures.items()))
        for name, cases in findings.items():
            print(f"{len(cases):6} {name}", *cases[:3])
        return int(any(findings.values()))
    return 130


if __name__ == "__main__":
    sys.exit(main())
