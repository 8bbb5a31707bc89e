"""The running gateway: what its handlers share."""

import asyncio
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web

from gateway.audit.record import Record, milliseconds_since, timestamp
from gateway.audit.store import open_store
from gateway.audit.writer import Writer
from gateway.config.schema import Config
from gateway.core.errors import ApiError
from gateway.routing.router import Router
from gateway.server.access import Access


@dataclass(slots=True, eq=False)
class Flight:
    """A request in progress."""

    record: Record
    task: asyncio.Task[object]
    key_digest: str | None = None
    stopped_by: ApiError | None = None

    def stop(self, reason: ApiError) -> None:
        if self.stopped_by is None:
            self.stopped_by = reason
            self.task.cancel()


class Gateway:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.node = config.node or socket.gethostname()
        self.started_at = int(time.time())
        store = open_store(config.audit, self.node)
        self.interrupted_at_start = store.interrupted_at_start
        self.writer = Writer(store, config.audit)
        self.router = Router(config)
        self.access = Access(config)
        self.flights: dict[str, Flight] = {}
        self.is_stopping = False
        # Each is called with every finished record.
        self.observers: list[Callable[[Record], None]] = []
        for day, key_name, cost in store.spend_since(timestamp()[:7]):
            self.router.allowances[key_name].spend(day, cost)

    @property
    def refuses_everything(self) -> bool:
        return self.is_stopping or (self.writer.failure is not None and self.config.audit.on_failure == "refuse")

    def configure(self, config: Config) -> None:
        self.config = config
        self.access.configure(config)
        self.router.configure(config)
        for flight in self.flights.values():
            key = self.access.keys.get(flight.key_digest or "")
            if flight.key_digest and (key is None or key.name != flight.record.key_name):
                flight.stop(ApiError(401, "The key was removed", "invalid_api_key", outcome="cancelled"))

    def finish(self, record: Record, outcome: str) -> None:
        """End a record. There is nothing to await, so a cancellation cannot skip it."""
        record.duration_ms = milliseconds_since(record.clock)
        if record.attempts and record.attempts[-1].outcome == "running":
            record.attempts[-1].outcome = outcome
        record.outcome = outcome
        self.writer.save(record)
        if record.cost and record.key_name:
            self.router.allowances[record.key_name].spend(record.started_at[:10], record.cost)
        for observe in self.observers:
            observe(record)


GATEWAY = web.AppKey("gateway", Gateway)
