"""The running gateway: what its handlers share."""

import asyncio
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from aiohttp import web

from gateway.audit.opening import open_reader
from gateway.audit.record import Record, timestamp
from gateway.audit.store import Committer, Spend
from gateway.audit.writer import Writer
from gateway.cluster.interface import open_peers
from gateway.config.schema import Config
from gateway.core.account import Account
from gateway.core.errors import ApiError
from gateway.keys.keyring import Credential
from gateway.keys.managed import ManagedKeys
from gateway.limits.ledger import Ledger, Threshold
from gateway.limits.memory_ledger import DailySpend, MemoryLedger
from gateway.routing.router import Router
from gateway.server.access import Access
from gateway.server.buffers import Buffers

if TYPE_CHECKING:
    from gateway.guards.inspector import Inspector
    from gateway.server.key_service import KeyService
    from gateway.server.stored_responses import StoredResponses

_CANCELLED = 499  # nginx's status for a client that left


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
    def __init__(self, config: Config, node: str, committer: Committer) -> None:
        self.config = config
        self.node = node
        self.started_at = int(time.time())
        self.interrupted_at_start = committer.interrupted_at_start
        self.writer = Writer(committer)
        self.access = Access(config)
        self.guards: Inspector | None = None
        self._follow_guards()
        self.key_service: KeyService | None = None  # until `managed_keys` is first set
        self.peers = peers = open_peers(lambda: self.config.audit, committer)
        self.ledger: Ledger
        if peers:
            self.router = Router(config, self.access.keyring, peers.slots_of)
            self.ledger = peers.open_ledger(self._note_threshold)
            peers.start(self.cancel)
        else:
            self.router = Router(config, self.access.keyring)
            self.ledger = MemoryLedger(self._read_spend, self._note_threshold)
        self.buffers = Buffers(config.limits.max_buffered_bytes)
        self._stored_responses: StoredResponses | None = None
        self.running: dict[str, RunningRequest] = {}
        self.is_stopping = False
        self.is_handing_over = False  # to another gateway on its port, so that clients should not keep connections
        # Each is called with every finished record.
        self.observers: list[Callable[[Record], None]] = []
        self.before_keys_change: list[Callable[[], None]] = []
        self.budget_thresholds: list[Callable[[Threshold], None]] = []

    async def load_spend(self) -> None:
        if isinstance(self.ledger, MemoryLedger):  # a shared one reads the log's own figures
            for spend in await self.writer.committer.spend_since(timestamp()[:7]):
                self.add_spend(spend)

    @property
    def refuses_everything(self) -> bool:
        return self.is_stopping or (self.writer.failure is not None and self.config.audit.on_failure == "refuse")

    @property
    def stored_responses(self) -> "StoredResponses":
        if self._stored_responses is None:
            from gateway.server.stored_responses import StoredResponses

            self._stored_responses = StoredResponses(self)
        return self._stored_responses

    async def close_stored_responses(self, _: web.Application) -> None:
        if self._stored_responses:
            self._stored_responses.close()

    async def prepare(self, config: Config) -> None:
        """What has to precede `configure`, or the first request. Raises `UserError` if `config` cannot be used."""
        if config.managed_keys:
            from gateway.server.key_service import KeyService

            self.key_service = self.key_service or KeyService(self, config)
            await self.key_service.prepare(config)

    def configure(self, config: Config) -> None:
        with self.changing_keys():
            self.config = config
            self.access.configure(config)
            self.follow_managed_keys()
        self._follow_guards()
        self.router.configure(config)
        self.buffers.configure(config.limits.max_buffered_bytes)

    def follow_managed_keys(self) -> None:
        """Start or stop, as the configuration says."""
        if self.key_service and self.config.managed_keys:
            self.access.keyring.managed = self.key_service.keys
            self.key_service.start()
        elif self.key_service:
            self.access.keyring.managed = ManagedKeys()
            self.key_service.stop()

    @contextmanager
    def changing_keys(self, names: Container[str] | None = None) -> Iterator[None]:
        """Around a change to these keys, or to any."""
        for observe in self.before_keys_change:
            observe()
        yield
        self.end_requests_without_key(names)

    def end_requests_without_key(self, names: Container[str] | None) -> None:
        for running in self.running.values():
            shown = running.credential
            is_affected = shown is not None and (names is None or shown.key.name in names)
            if shown and is_affected and (problem := self.access.keyring.problem_with(shown)):
                running.stop(ApiError(401, problem, "invalid_api_key", outcome="cancelled"))

    def add_spend(self, spend: Spend) -> None:
        if isinstance(self.ledger, MemoryLedger):
            self.ledger.add_spend(spend.account, spend.day, spend.cost)

    def cancel(self, request_id: str) -> None:
        if running := self.running.get(request_id):
            running.stop(ApiError(_CANCELLED, "The request was cancelled", "request_cancelled", outcome="cancelled"))

    def note_finished(self, record: Record) -> None:
        for observe in self.observers:
            observe(record)

    def _follow_guards(self) -> None:
        """Unchanged guards keep their memory of what they have searched."""
        if not self.config.guards:
            self.guards = None
        elif self.guards is None or self.guards.guards != self.config.guards:
            from gateway.guards.inspector import Inspector

            self.guards = Inspector(self.config.guards)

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
