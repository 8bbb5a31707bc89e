"""Mixed requests against faulty servers, with every feature on, reloads, `kill -9` and accidents to a SQLite log; then
a search for anything lost or leaked.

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
from collections import Counter
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import psutil

from gateway.audit.spend import SPEND
from testbed.chaos.accidents import ACCIDENTS, fill_disk
from testbed.chaos.checks import KEEP_SECONDS, SETTLING_SECONDS, Chaos, print_report, settled
from testbed.chaos.clients import BUDGETS
from testbed.chaos.servers import Servers
from testbed.harness import ROOT, GatewayProcess, free_port, until

SLOTS = {"gpu-1": 6, "gpu-2": 6, "gpu-lines": 1, "cloud": 6, "cloud-responses": 6}
LONG_RUN = {"kills": 1000, "accidents": 70, "seconds": 300, "requests": 1_000_000}
_COUNTING_COMMAND = [sys.executable, str(ROOT / "testbed" / "chaos" / "census.py")]


class SingleChaos(Chaos):
    spend = SPEND.sqlite

    def __init__(self, gateway, servers, seed, keep_seconds):
        super().__init__(gateway, servers, seed)
        self.slowest_notice = 0
        self._keep_seconds, self.listen = keep_seconds, f"127.0.0.1:{free_port()}"

    async def sql(self, query):
        return await asyncio.to_thread(self.gateway.sql, query)

    async def command(self, *arguments):
        return await self.gateway.command(*arguments)

    async def read_log(self):
        await super().read_log()
        checked = await self.sql("PRAGMA integrity_check")
        self.found["database damage"] += [row for row in checked if row["integrity_check"] != "ok"]

    def budgets(self, displacements):
        """Spend goes with a log that is taken away, so those keys then get new names."""
        return {f"{name}.{displacements}": budget for name, budget in BUDGETS.items()}

    async def start_gateway(self):
        config = self.servers.config(SLOTS, self.budgets(len(self.displaced_rounds)), self._keep_seconds)
        self.gateway.write_config(config | {"listen": self.listen})
        self.round += 1
        self.must_refuse = False
        await self.gateway.start()

    async def run_round(self, last, seconds, accident, ends_with_kill):
        """From one start of the gateway, until `last` requests have been sent in all or `seconds` have passed."""
        gateway = self.gateway
        await self.keep_ahead_of_retention()
        clients = self.start(math.inf if accident else last)
        await gateway.reload(gateway.config)
        patience = min(seconds, 0.5) if accident else seconds
        await asyncio.wait(clients, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        if accident:
            await accident(self)
            self.counts["accidents"] += 1
        self.is_sending = False
        if ends_with_kill:
            self.counts["kills"] += gateway.process.poll() is None
            await gateway.stop(signal.SIGKILL)
            self.note_tracebacks(gateway)
        await asyncio.gather(*clients)

    async def census(self):
        """What the gateway is holding."""
        file = self.gateway.folder / "census.json"
        file.unlink(missing_ok=True)
        self.gateway.process.send_signal(signal.SIGUSR1)
        await until(file.exists, SETTLING_SECONDS)
        sockets = len(psutil.Process(self.gateway.process.pid).net_connections("tcp"))
        calls = sum(upstream.active for upstream in self.servers.upstreams.values())
        return json.loads(file.read_text()) | {"sockets": sockets, "upstream calls": calls}

    async def still_held(self, idle_tasks):
        census = await self.census()
        census["sockets"] -= 2  # the listener, and the latest health check's
        tasks = Counter(census.pop("tasks")) - Counter(idle_tasks)
        return [*tasks.elements(), *(f"{count} {name}" for name, count in census.items() if count > 0)]

    async def check_spend(self):
        for displacements in range(len(self.displaced_rounds) + 1):
            self.check_budgets(self.budgets(displacements))
        uncounted = await self.uncounted_spend(self.budgets(len(self.displaced_rounds)))
        self.found["spend unlike the sum of its rows"] += [each for each in uncounted.items() if abs(each[1]) > 1e-12]


async def run(folder, requests, kills, seconds, seed, accidents=0, awaits_alerts=True):
    """Returns the figures of the run, and by each kind of fault the cases found.

    A kill in the middle of an alert holds up all alerts for 30 seconds, for which a test has no time.
    """
    dice, rounds = random.Random(seed), kills + accidents + 1
    schedule = dict(zip(sorted(dice.sample(range(1, rounds), accidents)), itertools.cycle(ACCIDENTS)))
    async with AsyncExitStack() as stack:
        servers = Servers(seed)
        await servers.start(stack)
        forked = GatewayProcess(folder, None, env=servers.environment())
        counting = GatewayProcess(folder, None, env=servers.environment(), command=_COUNTING_COMMAND)
        for gateway in (forked, counting):
            stack.push_async_callback(gateway.close)
        chaos = SingleChaos(forked, servers, seed, KEEP_SECONDS + 2 * seconds / rounds)
        forked.url = counting.url = f"http://{chaos.listen}"
        lasting_work = await stack.enter_async_context(chaos.lasting_work())
        for number in range(1, rounds + 1):
            is_last = number == rounds  # it ends without a kill, since a kill would hide its leaks
            # Only the counting one writes no bytecode, which a full disk would cut off.
            chaos.gateway = counting if is_last or schedule.get(number) is fill_disk else forked
            await chaos.start_gateway()
            if is_last:
                idle_tasks = (await chaos.census())["tasks"]
            last, duration = chaos.sent + requests // rounds, seconds / rounds * dice.uniform(0.5, 1.5)
            await chaos.run_round(last, duration, schedule.get(number), ends_with_kill=not is_last)
        await chaos.wind_down(lasting_work)
        if awaits_alerts:
            await chaos.await_alerts()
        # With the default cooldown, health checks are too rare to keep pooled connections from expiring.
        await counting.reload(counting.config | {"routing": {}})
        chaos.found["leaked"] = await settled(lambda: chaos.still_held(idle_tasks))
        await counting.stop()
        chaos.note_tracebacks(counting)
        await chaos.check_log()
        await chaos.check_spend()
    return chaos.figures() | {"ms to notice the slowest": round(chaos.slowest_notice * 1000)}, chaos.found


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
