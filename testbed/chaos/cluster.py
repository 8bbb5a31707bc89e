"""The clients and faulty servers of testbed/chaos/single.py, on three gateways behind nginx that share a PostgreSQL.
Gateways are killed, frozen and cut off, an erasure stalls, and PostgreSQL is killed or replaced by a replica that is
behind; then a search for anything lost unnoticed, leaked or overshot.

    python -m testbed.chaos.cluster                  # about two minutes
    python -m testbed.chaos.cluster --accidents 60
"""

import argparse
import asyncio
import itertools
import json
import math
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

from gateway.audit.spend import SPEND
from testbed.chaos.checks import KEEP_SECONDS, Chaos, print_report, settled
from testbed.chaos.clients import BUDGETS
from testbed.chaos.servers import SEAL_KEY, Servers, prompt_in
from testbed.harness import COMMAND, GatewayProcess, free_port, until
from testbed.network import running_network
from testbed.nginx import running_balancer
from testbed.postgres import PGBOUNCER, query, running_postgres
from testbed.scripted import after

RECOVERY_SECONDS = 15
POOLED_NODE = "node-3" if PGBOUNCER else None  # it goes through PgBouncer, in transaction mode
CALM_SECONDS = 4  # between accidents
# Few, so that they are always fought over.
SLOTS = {"gpu-1": 2, "gpu-2": 2, "gpu-lines": 1, "cloud": 2, "cloud-responses": 1}

# A request that is settled just after a promotion has lost its row.
CHARGED_WITHOUT_A_ROW = "SELECT request_id, cost FROM unrecorded_charge"
HELD = """
    SELECT 'a hold on ' || name AS what FROM holding WHERE settled_for IS NULL
    UNION ALL SELECT 'a slot of ' || upstream FROM slot_share WHERE held + wanted > 0
"""


class ClusterChaos(Chaos):
    spend = SPEND.postgres

    def __init__(self, front, nodes, postgres, servers, seed):
        super().__init__(front, servers, seed)
        self.nodes, self.postgres, self.dice = nodes, postgres, random.Random(seed)
        self.networks = {}  # between each node and the database
        self.recovers_until = 0
        self.slowest_burial = 0
        self.found["upstreams above their slots outside a recovery window"] = []
        self.found["gateways that another's trouble stopped for too long"] = []
        self.found["dead gateways not cleared away in time"] = []

    def watch_slots(self, name, behaviour):
        """The upstream's behaviour, which also counts the calls whose gateway is still connected."""
        running, behave = {}, after(0.02, behaviour)

        async def watched(request, body):
            running[id(request)] = request
            count = sum(each.transport is not None and not each.transport.is_closing() for each in running.values())
            if count == SLOTS[name]:
                self.counts["calls that took an upstream's last slot"] += 1
            elif count > SLOTS[name] and time.monotonic() < self.recovers_until:
                self.counts["calls above the slots within a recovery window"] += 1
            elif count > SLOTS[name]:
                case = name, prompt_in(body), f"{time.monotonic() - self.recovers_until:.1f} s after one"
                self.found["upstreams above their slots outside a recovery window"].append(case)
            try:
                return await behave(request, body)
            finally:
                del running[id(request)]

        return watched

    async def kill_node(self):
        node = self.dice.choice(self.nodes)
        (run,) = await self.sql("SELECT id FROM run WHERE node = $1", node.config["node"])
        await node.stop(signal.SIGKILL)
        self.note_tracebacks(node)
        await self.await_burial(run["id"])
        await node.start()

    async def freeze_node(self):
        node = self.dice.choice(self.nodes)
        (run,) = await self.sql("SELECT id FROM run WHERE node = $1", node.config["node"])
        node.process.send_signal(signal.SIGSTOP)
        self.recovers_until = math.inf  # its calls go on at the upstreams after its slots have been given away
        try:
            await self.await_burial(run["id"])
        finally:
            node.process.send_signal(signal.SIGCONT)
        await self.recover(2)

    async def kill_postgres(self):
        self.recovers_until = math.inf
        await asyncio.to_thread(self.postgres.kill)
        self.must_refuse = True
        await asyncio.sleep(2)
        self.must_refuse = False
        await asyncio.sleep(7)  # so that no request of the outage still waits, as it does for 5 s at a pooler
        await asyncio.to_thread(self.postgres.start)
        await self.recover(RECOVERY_SECONDS)

    async def cut_off_node(self):
        """Just before the last bytes of a request's final write."""
        node = self.dice.choice(self.nodes)
        (run,) = await self.sql("SELECT id FROM run WHERE node = $1", node.config["node"])
        network, self.recovers_until = self.networks[node], math.inf
        network.falls_silent_at = b'"outcome":"ok"'
        await until(lambda: network.is_silent, 60)
        await self.await_burial(run["id"])
        await self.expect_health([other for other in self.nodes if other is not node])
        network.recover()
        await self.expect_health([node])
        await self.recover(2)

    async def stall_erasure(self):
        """Within a statement, while it holds the log's lock. Another then does its work."""
        with running_network(self.postgres.port) as network:
            network.falls_silent_at = b"DELETE FROM reply"
            url = network.leading_to(self.postgres.url())
            command = *COMMAND, "erase", "--user=ann", "--yes", "--database", url
            erasure = await asyncio.create_subprocess_exec(*command, env=os.environ | {"GATEWAY_SEAL_KEY": SEAL_KEY})
            try:
                await until(lambda: network.is_silent, 60)
                await asyncio.sleep(4)  # by when the gateways have given up waiting for the lock
                await self.expect_health(self.nodes, RECOVERY_SECONDS - 4)
            finally:
                erasure.kill()
                await erasure.wait()
        await self.erase()

    async def promote_replica(self):
        self.round += 1
        self.displaced_rounds.add(self.round)
        await asyncio.sleep(2)  # so that the requests of the round before have ended
        await asyncio.to_thread(self.postgres.make_replica)
        await asyncio.sleep(1)
        self.recovers_until = math.inf
        await asyncio.to_thread(self.postgres.fail_over)
        self.round += 1
        await self.recover(RECOVERY_SECONDS)

    async def expect_health(self, nodes, seconds=RECOVERY_SECONDS):
        deadline = time.monotonic() + seconds
        for node in nodes:
            while (await node.get("/health")).status != 200:
                if time.monotonic() > deadline:
                    self.found["gateways that another's trouble stopped for too long"].append(node.config["node"])
                    break
                await asyncio.sleep(0.25)

    async def recover(self, seconds):
        self.recovers_until = time.monotonic() + seconds
        await asyncio.sleep(seconds)

    async def await_burial(self, run):
        began = time.monotonic()
        while await self.sql("SELECT FROM run WHERE id = $1", run):
            if time.monotonic() > began + RECOVERY_SECONDS:
                self.found["dead gateways not cleared away in time"].append(run)
                break
            await asyncio.sleep(0.25)
        self.slowest_burial = max(self.slowest_burial, time.monotonic() - began)

    async def sql(self, statement, *values):
        return await asyncio.to_thread(query, self.postgres.url(), statement, *values)

    async def command(self, *arguments):
        return await self.nodes[0].command(*arguments)

    async def run_accidents(self, count):
        clients = self.start()
        try:
            await asyncio.sleep(CALM_SECONDS)
            accidents = self.kill_node, self.kill_postgres, self.freeze_node
            accidents += self.cut_off_node, self.stall_erasure, self.promote_replica
            for accident in itertools.islice(itertools.cycle(accidents), count):
                await accident()
                self.counts[accident.__name__.replace("_", " ")] += 1
                await asyncio.sleep(CALM_SECONDS)
                await self.keep_ahead_of_retention()
        finally:
            self.is_sending = False
            await asyncio.gather(*clients)

    async def unnoticed_losses(self):
        """Whole answers whose ends a promotion lost, and that no event names."""
        events = await self.sql("SELECT detail FROM events WHERE kind = 'commits_lost'")
        named = {id for event in events for id in json.loads(event["detail"])["requests"]}
        self.counts["requests that a promotion lost"] = len(named)
        recorded = {id for id, row in self.rows.items() if row["outcome"] == "ok"}
        return list({self.id_of[label] for label in self.whole} - recorded - named)

    async def check_spend(self):
        self.check_budgets(BUDGETS)
        charges = await self.sql(CHARGED_WITHOUT_A_ROW)
        rowless = math.fsum(charge["cost"] for charge in charges if charge["request_id"] not in self.rows)
        uncounted = await self.uncounted_spend(self.costs_by_key().keys() - {None})
        miscounted = [(name, cost) for name, cost in uncounted.items() if not -1e-12 <= cost <= rowless + 1e-12]
        if not math.isclose(surplus := math.fsum(uncounted.values()), rowless, abs_tol=1e-12):
            miscounted.append(("all keys", surplus, rowless))
        self.found["spend unlike the sum of its rows"] = miscounted


async def run(folder, accidents, seed):
    """Returns the figures of the run, and by each kind of fault the cases found."""
    async with AsyncExitStack() as stack:
        postgres = stack.enter_context(running_postgres())
        servers, nodes = Servers(seed), []
        await servers.start(stack)
        front = GatewayProcess(folder, None)  # never started: it is the clients' way to nginx
        stack.push_async_callback(front.close)
        chaos = ClusterChaos(front, nodes, postgres, servers, seed)
        for name, upstream in servers.upstreams.items():
            upstream.default = chaos.watch_slots(name, upstream.default)
        config = servers.config(SLOTS, BUDGETS, KEEP_SECONDS)
        for name in ("node-1", "node-2", "node-3"):
            (folder / name).mkdir()
            url = stack.enter_context(postgres.pooled(postgres.url())) if name == POOLED_NODE else postgres.url()
            network = stack.enter_context(running_network(urlsplit(url).port))
            own = {"node": name, "listen": f"127.0.0.1:{free_port()}"}
            own["audit"] = config["audit"] | {"database": network.leading_to(url)}
            nodes.append(GatewayProcess(folder / name, config | own, env=servers.environment()))
            chaos.networks[nodes[-1]] = network
            stack.push_async_callback(nodes[-1].close)
        await asyncio.gather(*(node.start() for node in nodes))
        front.url = await stack.enter_async_context(running_balancer(folder, [node.config["listen"] for node in nodes]))
        async with chaos.lasting_work() as lasting_work:
            await chaos.run_accidents(accidents)
            await chaos.wind_down(lasting_work)
        await chaos.await_alerts()
        chaos.found["leaked"] = await settled(lambda: chaos.sql(HELD))
        await asyncio.gather(*(node.stop() for node in nodes))
        for node in nodes:
            chaos.note_tracebacks(node)
        await chaos.check_log()
        await chaos.check_spend()
        chaos.found["lost without an event"] = await chaos.unnoticed_losses()
        chaos.found["runs that prove nothing, since no answer was whole"] = [] if chaos.whole else [seed]
    figures = {"ms to clear away the slowest dead gateway": round(chaos.slowest_burial * 1000)}
    return chaos.figures() | figures, chaos.found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--accidents", type=int, default=6, help="the six kinds take turns")
    parser.add_argument("--seed", type=int, default=1)
    options = vars(parser.parse_args())
    if not shutil.which("nginx"):
        sys.exit("This needs nginx on PATH.")
    with tempfile.TemporaryDirectory() as folder, suppress(KeyboardInterrupt):
        return print_report(*asyncio.run(run(Path(folder), **options)))
    return 130


if __name__ == "__main__":
    sys.exit(main())
