"""The running gateway: what its handlers share."""

import asyncio
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web

from gateway.access.keys import Credential
from gateway.access.ledger import Threshold
from gateway.access.memory_ledger import DailySpend, MemoryLedger
from gateway.audit.record import Record, timestamp
from gateway.audit.store import Spend, open_reader, open_store
from gateway.audit.writer import Writer
from gateway.config.schema import Config
from gateway.core.account import Account
from gateway.core.errors import ApiError
from gateway.routing.router import Router
from gateway.server.access import Access
from gateway.server.buffers import Buffers


@dataclass(slots=True, eq=False)
class RunningRequest:
    record: Record
    task: asyncio.Task[object]
    credential: Credential | None = None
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
        self.access = Access(config)
        self.router = Router(config, self.access.keyring)
        self.ledger = MemoryLedger(self._read_spend, self._note_threshold)
        self.buffers = Buffers(config.limits.max_buffered_bytes)
        self.running: dict[str, RunningRequest] = {}
        self.is_stopping = False
        # Each is called with every finished record.
        self.observers: list[Callable[[Record], None]] = []
        self.budget_thresholds: list[Callable[[Threshold], None]] = []
        for spend in store.spend_since(timestamp()[:7]):
            self.add_spend(spend)

    @property
    def refuses_everything(self) -> bool:
        return self.is_stopping or (self.writer.failure is not None and self.config.audit.on_failure == "refuse")

    def configure(self, config: Config) -> None:
        self.config = config
        self.access.configure(config)
        self.router.configure(config)
        self.buffers.configure(config.limits.max_buffered_bytes)
        for running in self.running.values():
            shown = running.credential
            key = shown and self.access.keyring.by_digest(shown.digest)
            if shown and (key is None or key.name != shown.key.name):
                running.stop(ApiError(401, "The key was removed", "invalid_api_key", outcome="cancelled"))

    def add_spend(self, spend: Spend) -> None:
        self.ledger.add_spend(spend.account, spend.day, spend.cost)

    def note_finished(self, record: Record) -> None:
        for observe in self.observers:
            observe(record)

    async def _read_spend(self, account: Account) -> DailySpend:
        async with open_reader(self.config.audit.database) as log:
            return await log.spend_of(account, timestamp()[:7])

    def _note_threshold(self, threshold: Threshold) -> None:
        # Events are never erased, so they do not say which user it was.
        account, period, percent, budget = threshold
        detail = {account.owner: account.name, "per_user": bool(account.user)}
        self.writer.add_event("budget", detail | {"period": period, "percent": percent, "budget": budget})
        for observe in self.budget_thresholds:
            observe(threshold)


GATEWAY = web.AppKey("gateway", Gateway)
