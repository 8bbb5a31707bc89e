"""Mixed requests against faulty upstreams, with reloads, `kill -9` and accidents to the log; then a search for anything
lost or leaked.

    python -m testbed.chaos.single           # about a minute
    python -m testbed.chaos.single --long    # 1,000 kills

The seed fixes each request and each fault. How they interleave is up to the machine.
"""

import argparse
import asyncio
import itertools
import json
import math
import random
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil

from testbed.chaos.accidents import ACCIDENTS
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
SLOTS = {"gpu-1": 6, "gpu-2": 6, "cloud": 12}
KEYS = {"person": {}, "batch": {"max_concurrency": 10}, "private": {"private_only": True}}
PRICE = {"input": 1, "output": 2}
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
SETTLING_SECONDS = 30
BACKOFF_SECONDS = 0.1  # after a refusal; clients that try again at once would make most requests refusals
LONG_RUN = {"kills": 1000, "accidents": 70, "seconds": 300, "requests": 1_000_000}


def words_of(label):
    """The one right answer to the request with this label."""
    return [f"{label}/{number} " for number in range(6)]


def label_of(body):
    content = body["messages"][0]["content"]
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
    if answer.status != 200 or not answer.body:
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


async def read_what_arrives(response):
    """A client has the events of a stream even if the connection then breaks."""
    if response.content_type != "text/event-stream":
        return await response.read()
    body = b""
    with suppress(aiohttp.ClientError):
        async for data in response.content.iter_any():
            body += data
    return body.rpartition(b"\n\n")[0]


class Chaos:
    keys = KEYS

    def __init__(self, gateway, upstreams, seed):
        self.gateway, self.upstreams, self.seed = gateway, upstreams, seed
        self.sent = self.kills = 0
        self.private, self.whole, self.damaged, self.hung, self.internal = set(), set(), [], [], []
        self.round, self.round_of, self.id_of = 0, {}, {}
        self.displaced_rounds, self.unwritable_rounds = set(), set()
        self.is_sending = self.must_refuse = False
        self.sent_during_outage = set()
        self.slowest_notice = 0
        self.rows = {}  # by id, from every file that has been the log
        self.found = defaultdict(list)  # by the accidents

    async def run_round(self, last, seconds, accident, ends_with_kill):
        """From one start of the gateway, until `last` requests have been sent in all or `seconds` have passed."""
        gateway = self.gateway
        self.round += 1
        self.is_sending, self.must_refuse = True, False
        clients = [asyncio.create_task(self.run_client(math.inf if accident else last)) for _ in range(CLIENTS)]
        await gateway.reload(gateway.config)
        patience = min(seconds, 0.5) if accident else seconds
        await asyncio.wait(clients, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        if accident:
            await accident(self)
        self.is_sending = False
        if ends_with_kill:
            self.kills += gateway.process.poll() is None
            await gateway.stop(signal.SIGKILL)
        await asyncio.gather(*clients)

    async def run_client(self, last):
        while self.is_sending and self.sent < last:
            self.sent += 1
            label = f"r{self.sent}"
            self.round_of[label] = self.round
            if self.must_refuse:
                self.sent_during_outage.add(label)
            await self.send(label)

    async def send(self, label):
        dice = random.Random(f"{self.seed} {label}")
        key, path = dice.choice(list(self.keys)), dice.choice([CHAT, CHAT, MESSAGES, RESPONSES])
        body = {"model": "chat" if dice.random() < 0.97 else "unknown", "stream": dice.random() < 0.6}
        headers = {"x-request-id": label, "x-user": dice.choice(["ann", "bob"]), "Connection": "close"}
        prompt = [{"role": "user", "content": label}]
        body |= {"input": label} if path == RESPONSES else {"messages": prompt, "max_tokens": 50}
        leaves, cancels = dice.random() < 0.1, dice.random() < 0.05
        if key == "private":
            self.private.add(label)
        try:
            async with (
                asyncio.timeout(dice.random() * 0.1 if leaves else 60),
                self.gateway.open(path, body, f"sk-{key}", headers) as response,
            ):
                self.id_of[label] = response.headers.get("x-request-id")
                if cancels and "x-request-id" in response.headers:  # a balancer's own error has none
                    cancel = f"/v1/requests/{response.headers['x-request-id']}/cancel"
                    await self.gateway.post(cancel, None, f"sk-{key}", {"Connection": "close"})
                answer = Reply(response.status, response.headers, await read_what_arrives(response))
        except aiohttp.ClientError:
            await asyncio.sleep(BACKOFF_SECONDS)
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
        elif answer.status in (429, 503):
            await asyncio.sleep(BACKOFF_SECONDS)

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

    async def read_log(self):
        """Take in the rows before they are lost. A restored copy may have an earlier state of some."""
        sql = self.gateway.sql
        query = """
            SELECT id, client_request_id AS label, outcome, cost,
                (SELECT json_group_array(json_array(upstream, outcome)) FROM attempts WHERE request_id = id) AS attempts
            FROM requests
        """
        for row in await asyncio.to_thread(sql, query):
            self.rows.setdefault(row["id"], row | {"attempts": json.loads(row["attempts"])})
        checked = await asyncio.to_thread(sql, "PRAGMA integrity_check")
        self.found["database damage"] += [row for row in checked if row["integrity_check"] != "ok"]

    def seen(self):
        """How often each upstream got each prompt."""
        return Counter((label_of(each.body), name) for name, up in self.upstreams.items() for each in up.requests)

    def traffic(self):
        seen = self.seen()
        figures = {
            "sent": self.sent,
            "forwarded": len({label for label, _ in seen}),
            "upstream calls": seen.total(),
            "whole answers": len(self.whole),
        }
        return figures | Counter(row["outcome"] for row in self.rows.values() if row["outcome"] != "running")

    def findings(self):
        labelled = [row for row in self.rows.values() if row["label"]]
        # Of a round in which the log was taken away, only the requests that had ended by then can be checked.
        ended = {row["label"] for row in labelled if row["outcome"] not in ("running", "interrupted")}
        lost = {label for label, number in self.round_of.items() if number in self.displaced_rounds} - ended
        rows = [row for row in labelled if row["label"] not in lost]
        seen, whole = self.seen(), self.whole - lost
        forwarded = {label for label, _ in seen}
        recorded = Counter((row["label"], upstream) for row in rows for upstream, _ in row["attempts"])
        row_counts = Counter(row["label"] for row in rows)
        writable = [row for row in rows if self.round_of[row["label"]] not in self.unwritable_rounds]
        return self.found | {
            "seen by an upstream but missing from attempts": [each for each in seen - recorded if each[0] not in lost],
            "forwarded while the log was known to be unwritable": list(forwarded & self.sent_during_outage),
            "left running": [
                row for row in rows if "running" in (row["outcome"], *(end for _, end in row["attempts"]))
            ],
            "damaged but delivered as whole": self.damaged,
            "without exactly one row": [label for label in whole | set(row_counts) if row_counts[label] != 1],
            "delivered but not recorded as ok": [
                row for row in writable if row["label"] in whole and row["outcome"] != "ok"
            ],
            "interrupted at an upstream but not charged": [
                row
                for row in rows
                if any(outcome == "interrupted" for _, outcome in row["attempts"]) and not row["cost"]
            ],
            "private but sent to the cloud": [label for label in self.private if (label, "cloud") in seen],
            "never answered": self.hung,
            "answered with an internal error": self.internal,
        }


def config_for(upstreams, slots=SLOTS, keys=KEYS):
    settings = {
        name: {"max_concurrency": count, "models": {"chat": {"price": PRICE}}, "allow": ["chat"]}
        for name, count in slots.items()
    }
    settings["gpu-1"] |= {"pool": "gpus", "private": True, "type": "llamacpp"}
    settings["gpu-2"] |= {"pool": "gpus", "private": True}
    return {
        "upstreams": [upstream.config(name, **settings[name]) for name, upstream in upstreams.items()],
        "keys": [{"name": name, "key": f"sk-{name}", "user_header": "x-user"} | rules for name, rules in keys.items()],
        "timeouts": {"queue": 0.2, "first_token": 0.4, "idle": 0.4, "total": 0.8, "keepalive": 0.1},
        "routing": {"cooldown": 0.2},
        "limits": {"max_queue": 12},
    }


async def run(folder, requests, kills, seconds, seed, accidents=0):
    """Returns the figures of the run, and by each kind of fault the cases found."""
    upstreams = {name: ScriptedUpstream(default=faulty(name, seed)) for name in SLOTS}
    runners, tracebacks = [], []
    for upstream in upstreams.values():
        runner, upstream.url = await serve_app(upstream.app())
        runners.append(runner)
    command = [sys.executable, str(ROOT / "testbed" / "chaos" / "census.py")]
    gateway = GatewayProcess(folder, config_for(upstreams), command=command)
    chaos = Chaos(gateway, upstreams, seed)
    try:
        dice, rounds = random.Random(seed), kills + accidents + 1
        # The last round ends without a kill, since a kill would hide its leaks.
        schedule = dict(zip(sorted(dice.sample(range(1, rounds), accidents)), itertools.cycle(ACCIDENTS)))
        for number in range(1, rounds + 1):
            await gateway.start()
            if number == rounds:
                idle = await chaos.census() | {"sockets": 2}  # the listener, and the latest health check's
            last, duration = chaos.sent + requests // rounds, seconds / rounds * dice.uniform(0.5, 1.5)
            await chaos.run_round(last, duration, schedule.get(number), ends_with_kill=number < rounds)
            tracebacks += gateway.log.split("Traceback")[1:]
        # With the default cooldown, health checks are too rare to keep pooled connections from expiring.
        await gateway.reload(gateway.config | {"routing": {}})
        leaks = await chaos.leaks(idle)
        await gateway.stop()
        await chaos.read_log()
        findings = chaos.findings() | {"leaked": leaks, "tracebacks": tracebacks}
    finally:
        await gateway.close()
        for runner in runners:
            await runner.cleanup()
    figures = {
        "kills": chaos.kills,
        "accidents": accidents,
        "ms to notice the slowest": round(chaos.slowest_notice * 1000),
    }
    return figures | chaos.traffic(), findings


def print_report(figures, findings):
    """Returns the exit status."""
    print(", ".join(f"{count} {name}" for name, count in figures.items()))
    for name, cases in findings.items():
        print(f"{len(cases):6} {name}", *cases[:3])
    return int(any(findings.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=20_000, help="send about this many at most")
    parser.add_argument("--seconds", type=float, default=60, help="send for about this long at most")
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--accidents", type=int, default=len(ACCIDENTS), help="each takes a round of its own")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--long", action="store_true", help=f"use {LONG_RUN}")
    options = vars(parser.parse_args())
    if options.pop("long"):
        options |= LONG_RUN
    with tempfile.TemporaryDirectory() as folder, suppress(KeyboardInterrupt):
        return print_report(*asyncio.run(run(Path(folder), **options)))
    return 130


if __name__ == "__main__":
    sys.exit(main())
