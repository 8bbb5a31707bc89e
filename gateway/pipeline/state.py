"""The running gateway: what its requests and pages share."""

import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from msgspec.structs import asdict

from gateway import __version__
from gateway.audit.commit import Committer
from gateway.audit.end_users import disabled_digests
from gateway.audit.ownership import Scope
from gateway.audit.record import Record
from gateway.audit.spend import Spend, first_counted_day, spend_of, spend_since
from gateway.audit.writer import Writer
from gateway.cluster.interface import open_peers
from gateway.config.schema import Config
from gateway.core.account import Account
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.db.connection import StoreError
from gateway.db.pool import Pool
from gateway.keys.keyring import Keyring
from gateway.keys.principal import Principal
from gateway.keys.viewer import Viewer
from gateway.limits.ledger import Ledger, Threshold
from gateway.limits.memory_ledger import DailySpend, MemoryLedger
from gateway.pipeline.access import Access
from gateway.pipeline.buffers import Buffers
from gateway.pipeline.features import Features
from gateway.pipeline.request import CLIENT_LEFT, Request
from gateway.routing.router import Router
from gateway.routing.status import status_of


class Gateway:
    def __init__(self, config: Config, node: str, committer: Committer) -> None:
        self.config = config
        self.node = node
        self.started_at = int(time.time())
        self.writer = Writer(committer)
        self.log = Pool(config.audit.database)  # for all but the writing of records
        self.keyring = Keyring(config)
        self.access = Access(config, self.keyring)
        self.features = Features(self)
        self.peers = peers = open_peers(lambda: self.config.audit, committer)
        self.ledger: Ledger
        if peers:
            self.router = Router(config, self.keyring, self.log, peers.slots_of)
            self.ledger = peers.open_ledger(self._note_threshold)
            peers.start(self._cancel_here)
        else:
            self.router = Router(config, self.keyring, self.log)
            self.ledger = MemoryLedger(self._read_spend, self._note_threshold)
        self.buffers = Buffers(config.limits.max_buffered_bytes)
        self.running: dict[str, Request] = {}
        self.is_stopping = False
        self.is_handing_over = False  # to another gateway on its port, so that clients should not keep connections
        # Each is called with every finished record.
        self.observers: list[Callable[[Record], None]] = []
        self.before_keys_change: list[Callable[[], None]] = []
        self.budget_thresholds: list[Callable[[Threshold], None]] = []

    async def start(self) -> None:
        """Before the first request. Raises `UserError` if the configuration cannot be used."""
        if isinstance(self.ledger, MemoryLedger):  # a shared one reads the log's own figures
            for spend in await self.log.read(spend_since, first_counted_day()):
                self.add_spend(spend)
        self.disable_users(await self.log.read(disabled_digests))
        await self.features.prepare(self.config)
        self.features.configure(self.config)
        if self.peers:
            self.peers.report(self.status)
        await self._end_lapsed_sign_ins()

    async def reconfigure(self, config: Config) -> None:
        """Raises `UserError`, and changes nothing, if `config` cannot be used."""
        await self.features.prepare(config)
        with self.changing_keys():
            self.config = config
            self.keyring.configure(config)
            self.features.configure(config)
        self.access.configure(config)
        self.router.configure(config)
        self.buffers.configure(config.limits.max_buffered_bytes)
        await self._end_lapsed_sign_ins()

    async def close(self, is_out_of_time: Callable[[], bool] = lambda: True) -> int:
        """Returns how many requests' ends, and events, could not be written before time was up."""
        await self.router.close()
        features = list(self.features.loaded.values())
        for feature in features:
            await feature.stop()
        if self.peers:
            await self.peers.close()
        unwritten = await self.writer.close(not self.running, is_out_of_time)
        for feature in features:
            await feature.close()
        await self.log.close()
        return unwritten

    @property
    def refuses_everything(self) -> bool:
        is_failing = self.writer.failure is not None or (self.peers is not None and self.peers.is_cut_off)
        return self.is_stopping or (is_failing and self.config.audit.on_failure == "refuse")

    def status(self) -> Json:
        """This gateway's share of what the operator sees."""
        now, queued = time.monotonic(), len(self.router.queue)
        return {
            "version": __version__,
            "active": len(self.running) - queued,
            "queued": queued,
            "is_log_unwritable": self.writer.failure is not None,
            "tells_of_outages": any("log_unwritable" in receiver.events for receiver in self.config.alerts),
            "upstreams": [status_of(backend, now) for backend in self.router.backends.values()],
        }

    @contextmanager
    def changing_keys(self, names: Container[str] | None = None) -> Iterator[None]:
        """Around a change to these keys, or to any."""
        for observe in self.before_keys_change:
            observe()
        yield
        self.end_requests_without_key(names)

    def end_requests_without_key(self, names: Container[str] | None) -> None:
        for request in self.running.values():
            key = request.principal.key
            if (
                key
                and (names is None or key.name in names)
                and (problem := self.keyring.problem_with(request.principal))
            ):
                request.stop(ApiError(401, problem, "invalid_api_key", outcome="cancelled"))

    def disable_users(self, digests: frozenset[str]) -> None:
        """These and no others. Their running requests end."""
        if digests == self.keyring.disabled_users:
            return
        self.keyring.disabled_users = digests
        for request in self.running.values():
            try:
                self.keyring.refuse_disabled(request.record.end_user)
            except ApiError as error:
                request.stop(ApiError(error.status, error.message, error.code, outcome="cancelled"))

    async def cancel(self, principal: Principal, request_id: str) -> None:
        """One that the principal controls, at whichever gateway it runs."""
        scope = Viewer.of(principal).controls
        is_here = self._cancel_all_here("id", request_id, scope)
        # Another's request looks the same as none, so that ids cannot be probed.
        if not (is_here or await self._cancel_elsewhere("id", request_id, scope)):
            raise ApiError(404, "No request of this key with that id is running", "request_not_found")

    async def cancel_all(self, principal: Principal, endpoint: str) -> bool:
        """The principal's own requests to this route. Says whether there were any."""
        scope = Scope(owner=principal.owner._replace(since=None))
        is_found_here = self._cancel_all_here("endpoint", endpoint, scope)
        return await self._cancel_elsewhere("endpoint", endpoint, scope) or is_found_here

    def add_spend(self, spend: Spend) -> None:
        if isinstance(self.ledger, MemoryLedger):
            self.ledger.add_spend(spend.account, spend.day, spend.cost)

    def note_finished(self, record: Record) -> None:
        for observe in () if record.is_exempt else self.observers:
            observe(record)

    async def _end_lapsed_sign_ins(self) -> None:
        """Those in the database outlast this process, and must not come back with their keys."""
        if self.peers:
            with suppress(StoreError):  # each is still checked against its key whenever it is used
                await self.peers.sign_ins.keep_only(self.keyring.names_with_roles())

    def _cancel_all_here(self, column: Literal["id", "endpoint"], value: str, scope: Scope) -> bool:
        records = [each.record for each in self.running.values() if getattr(each.record, column) == value]
        ids = [record.id for record in records if scope.has(asdict(record))]
        for request_id in ids:
            self._cancel_here(request_id)
        return bool(ids)

    async def _cancel_elsewhere(self, column: Literal["id", "endpoint"], value: str, scope: Scope) -> bool:
        try:
            return self.peers is not None and await self.peers.cancel(column, value, scope.has)
        except StoreError:
            message = "The database cannot be reached, so requests at other gateways cannot be cancelled"
            raise ApiError(503, message, "audit_unavailable", retry_after=1) from None

    def _cancel_here(self, request_id: str) -> None:
        if request := self.running.get(request_id):
            request.stop(ApiError(CLIENT_LEFT, "The request was cancelled", "request_cancelled", outcome="cancelled"))

    async def _read_spend(self, account: Account) -> DailySpend:
        return await self.log.read(spend_of, account, first_counted_day())

    def _note_threshold(self, threshold: Threshold) -> None:
        # Events are never erased, so they do not say which user it was.
        account, period, percent, budget = threshold
        detail = {account.owner: account.name, "per_user": bool(account.user)}
        self.writer.add_event("budget", detail | {"period": period, "percent": percent, "budget": budget})
        for observe in self.budget_thresholds:
            observe(threshold)
