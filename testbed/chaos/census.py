"""The `gateway` command, which on SIGUSR1 also writes what it is holding to census.json."""

import asyncio
import json
import signal
import sys
from pathlib import Path

from gateway.cli import main
from gateway.pipeline.state import Gateway
from gateway.server import lifecycle
from gateway.upstreams import connections


class CountedGateway(Gateway):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, self.write_census)

    def write_census(self):
        router = self.router
        census = {
            "requests": len(self.running),
            "waiters": len(router.queue) + sum(backend.slots.waiting for backend in router.backends.values()),
            "slots": sum(abs(backend.slots.active) for backend in router.backends.values()),
            "key slots": len(self.ledger._held if self.peers else self.ledger._holdings),
            "tasks": sorted(task.get_coro().__qualname__ for task in asyncio.all_tasks()),
        }
        Path("census.part").write_text(json.dumps(census))
        Path("census.part").replace("census.json")


if __name__ == "__main__":
    lifecycle.Gateway = CountedGateway
    connections._POOL_IDLE_SECONDS = 1  # so that a leak is soon told from a connection that waits to be used
    sys.dont_write_bytecode = True  # Python keeps a file that a full disk has cut off, and later imports then fail
    main()
