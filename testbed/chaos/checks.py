"""Compares the log, on either engine, with what the clients and the servers saw."""

import asyncio
import json
import math
import time
from collections import Counter, defaultdict

from testbed.chaos.clients import MCP, Clients, prompt_of
from testbed.chaos.servers import ALERTS, CARD, CLOUDS, MCP_SERVER

KEEP_SECONDS = 240  # after which retention deletes a request
SETTLING_SECONDS = 90  # an alert or a batch can rightly wait for 30
_READ_SECONDS = 30
_UNENDED = ("running", "interrupted")
_PHRASE = "7/3"  # a tenth of the answers have it
_ROWS = """
    SELECT id, CASE WHEN batch_id IS NULL THEN client_request_id ELSE model END AS label, key_name, endpoint, batch_id,
        cached_from, r.upstream_model, r.outcome, r.cost, a.upstream AS tried, a.outcome AS tried_outcome
    FROM requests r LEFT JOIN attempts a ON a.request_id = r.id
"""


async def settled(look):
    """What `look` still finds once there has been time for it to go away."""
    deadline = time.monotonic() + SETTLING_SECONDS
    while (found := await look()) and time.monotonic() < deadline:
        await asyncio.sleep(0.2)
    return found


class Chaos(Clients):
    """Each engine adds `sql`, `command`, its table of `spend`, and its accidents."""

    def __init__(self, gateway, servers, seed):
        super().__init__(gateway, servers.issuer.token("sam", exp=time.time() + 10**6), seed)
        self.servers = servers
        self.unwritable_rounds = set()
        self.rows = {}  # by id, from every file that has been the log, and from before retention
        self._read_at = time.monotonic()

    async def succeed(self, *arguments):
        """Run a command, and return what it printed."""
        done = await self.command(*arguments)
        self.found["commands that failed"] += [(arguments, done.stdout + done.stderr)] if done.returncode else []
        return done.stdout

    async def erase(self):
        hers = "SELECT id FROM requests WHERE end_user = 'ann'"
        if before := {row["id"] for row in await self.sql(hers)}:
            await self.succeed("erase", "--user", "ann", "--yes")
            self.found["left by an erasure"] += before & {row["id"] for row in await self.sql(hers)}

    async def read_log(self):
        """Take in the rows before they are lost. A restored copy may have an earlier state of some."""
        self._read_at, rows = time.monotonic(), {}
        for row in await self.sql(_ROWS):
            attempt = row.pop("tried"), row.pop("tried_outcome")
            rows.setdefault(row["id"], row | {"attempts": []})["attempts"] += [attempt] if attempt[0] else []
        for id, row in rows.items():
            if row["outcome"] not in _UNENDED or self.rows.get(id, row)["outcome"] in _UNENDED:
                self.rows[id] = row

    async def keep_ahead_of_retention(self):
        if time.monotonic() > self._read_at + _READ_SECONDS:
            await self.read_log()
            await self.succeed("verify")

    def note_tracebacks(self, gateway):
        self.found["tracebacks"] += gateway.log.split("Traceback")[1:]

    async def wind_down(self, lasting_work):
        """While gateways still run, and the servers have recovered."""
        self.is_ending, self.servers.fault_share = True, 0
        ended, unended = await asyncio.wait(lasting_work, timeout=SETTLING_SECONDS)
        for task in ended:
            task.result()
        self.found["work that never ended"] += unended
        for secret in self.revoked:
            answer = await self.gateway.get("/v1/models", secret, {"Connection": "close"})
            self.found["revoked keys that work"] += [answer.status] if answer.status != 401 else []

    async def await_alerts(self):
        self.found["alerts that were never sent"] += await settled(self._unsent_alerts)

    async def _unsent_alerts(self):
        events = await self.sql(f"SELECT kind, detail FROM events WHERE kind IN {ALERTS}")
        due = Counter((event["kind"], json.dumps(json.loads(event["detail"]), sort_keys=True)) for event in events)
        alerts = self.servers.listener.alerts.values()
        return list(due - Counter((alert["kind"], json.dumps(alert["detail"], sort_keys=True)) for alert in alerts))

    async def check_log(self):
        """Once every gateway has stopped."""
        await self.read_log()
        scanned = await self.sql(f"SELECT id FROM requests WHERE CAST(response_json AS text) LIKE '%{_PHRASE}%'")
        found, unmasked, _ = await asyncio.gather(self._search(_PHRASE), self._search(CARD), self.succeed("verify"))
        self.found["missed or made up by a search"] += {row["id"] for row in scanned} ^ found
        self.found["cards that were not masked"] += unmasked
        self.found["alerts or traces with content"] += self.servers.listener.with_content
        self._check_servers()
        self._check_rows()

    async def _search(self, text):
        printed = await self.succeed("logs", "--text", text, "--all", "--format", "jsonl")
        return {json.loads(line)["id"] for line in printed.splitlines()}

    def _lost_prompts(self):
        """Of a round in which the log was taken away, only the requests that had ended by then can be checked."""
        ended = {row["label"] for row in self.rows.values() if row["outcome"] not in _UNENDED}
        lost = {label for label, number in self.round_of.items() if number in self.displaced_rounds} - ended
        return set(map(prompt_of, lost)) | self.displaced_lines

    def _check_servers(self):
        seen, lost = self.servers.seen, self._lost_prompts()
        forwarded = {prompt for prompt, _ in seen}
        rows = [row for row in self.rows.values() if row["label"]]
        recorded = Counter((prompt_of(row["label"]), server) for row in rows for server, _ in row["attempts"])
        sendings = Counter(map(prompt_of, self.round_of))
        self.found |= {
            "seen by a server but missing from attempts": [each for each in seen - recorded if each[0] not in lost],
            "forwarded while the log was known to be unwritable": list(forwarded & self.sent_during_outage),
            "forwarded although a guard blocks it": list(forwarded & self.blocked),
            "private but sent to a cloud": [each for each in seen if each[0] in self.private and each[1] in CLOUDS],
            "tools that were called twice": [
                prompt for prompt in forwarded if seen[prompt, MCP_SERVER] > sendings[prompt]
            ],
        }

    def _check_rows(self):
        lost = self._lost_prompts()
        rows = [row for row in self.rows.values() if row["label"] and prompt_of(row["label"]) not in lost]
        whole = {label for label in self.whole if prompt_of(label) not in lost}
        row_counts = Counter(row["label"] for row in rows if not row["batch_id"])
        delivered = [row for row in rows if row["label"] in whole]
        self.found |= {
            "left running": [
                row for row in rows if "running" in (row["outcome"], *(end for _, end in row["attempts"]))
            ],
            "without exactly one row": [label for label in whole | set(row_counts) if row_counts[label] != 1],
            "delivered but not recorded as ok": [
                row
                for row in delivered
                if row["outcome"] != "ok" and self.round_of[row["label"]] not in self.unwritable_rounds
            ],
            "interrupted at an upstream but not charged": [
                row
                for row in rows
                if any(end == "interrupted" for _, end in row["attempts"])
                and row["endpoint"] != MCP
                and not row["cost"]
            ],
        }

    def costs_by_key(self):
        costs = defaultdict(list)
        for row in self.rows.values():
            costs[row["key_name"]].append(row["cost"] or 0)
        return costs

    def check_budgets(self, budgets):
        costs = self.costs_by_key()
        for name, budget in budgets.items():
            spent = math.fsum(costs[name])
            self.counts["budgets used up"] += spent >= budget
            is_overshot = spent > budget + max(costs[name], default=0)
            self.found["budgets overshot by more than one request"] += [(name, spent)] if is_overshot else []

    async def uncounted_spend(self, names):
        """For each key, how much more its budget has been charged than its rows say."""
        totals = await self.sql(f"SELECT name, sum(cost) AS cost FROM {self.spend} WHERE owner = 'key' GROUP BY name")
        charged, costs = {row["name"]: row["cost"] for row in totals}, self.costs_by_key()
        return {name: charged.get(name, 0) - math.fsum(costs[name]) for name in names}

    def figures(self):
        seen, rows = self.servers.seen, self.rows.values()
        answered = [row for row in rows if row["outcome"] == "ok"]
        return {
            "sent": self.sent,
            "forwarded": len({prompt for prompt, _ in seen if prompt in self.round_of}),
            "calls to servers": seen.total(),
            "whole answers": len(self.whole),
            **Counter(row["outcome"] for row in rows if row["outcome"] != "running"),
            **self.counts,
            "cache hits": sum(bool(row["cached_from"]) for row in answered),
            "tool calls": sum(row["endpoint"] == MCP for row in answered),
            "answers to tokens": sum(row["key_name"] == "sso" for row in answered),
            "answers to managed keys": sum((row["key_name"] or "").startswith("visitor") for row in answered),
            "answers of the split": sum(row["upstream_model"] == "chat-next" for row in answered),
            "calls to the Responses upstream": len(self.servers.upstreams["cloud-responses"].requests),
            "keys revoked": len(self.revoked),
            "alerts": len(self.servers.listener.alerts),
            "exports of traces": self.servers.listener.traces,
        }


def print_report(figures, findings):
    """Returns the exit status."""
    print(", ".join(f"{count} {name}" for name, count in figures.items()))
    for name, cases in findings.items():
        print(f"{len(cases):6} {name}", *cases[:3])
    return int(any(findings.values()))
