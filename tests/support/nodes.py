"""Several gateways' shared parts in the test's own process, on a real PostgreSQL."""

import asyncio
from contextlib import asynccontextmanager

from gateway.audit.commit.lease import Lease
from gateway.cluster.peers import PostgresPeers
from gateway.config.postgres_url import PostgresUrl
from gateway.db.postgres.connection import PostgresConnection


class Node:
    def __init__(self, url, name):
        self.serves_alone = False
        self.thresholds, self.cancelled = [], []
        self.lease = Lease(url, name)
        self.peers = PostgresPeers(url, self.lease, lambda: self.serves_alone)
        self.ledger = self.peers.open_ledger(self.thresholds.append)

    def slots(self, limit, upstream="gpu"):
        slots = self.peers.slots_of(upstream)
        slots.max_active = limit
        return slots

    async def quiet(self):
        """Return once the database has all that this node has to say."""
        for channel in self.peers._channels:
            channel.send_soon()
            await channel._task


@asynccontextmanager
async def running_nodes(text, count):
    url = PostgresUrl(text)
    with PostgresConnection(url, "create") as db:
        db.migrate()
    nodes = [Node(url, f"node-{number}") for number in range(count)]
    for node in nodes:
        await node.lease.begin()
        node.peers.start(node.cancelled.append)
    try:
        yield nodes
    finally:
        await asyncio.gather(*(node.peers.close() for node in nodes))
        await asyncio.gather(*(node.lease.end() for node in nodes))
