"""Runs the alerts in a serving gateway. No request waits for any of it."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from gateway.alerts import outage, watching
from gateway.alerts.faults import CALM_SECONDS, SPILL_EVENT, Fault, Faults, predecessor_lost, shared_time
from gateway.alerts.sending import Sender
from gateway.audit.record import Record
from gateway.cluster.nodes import Node, read_nodes
from gateway.config.schema import Config, Receiver
from gateway.core.errors import UserError
from gateway.core.jsonio import Json
from gateway.db.connection import Connection, StoreError
from gateway.pipeline.features import Feature
from gateway.pipeline.state import Gateway

log = logging.getLogger(__name__)

_ROUND_SECONDS = 1
_GAP_SECONDS = 5  # between rounds, in which a fault may have gone unseen
_KEYS_SECONDS = 600  # between looks at keys that have not changed
_STOP_SECONDS = 2


class Alerts(Feature):
    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway)
        self._senders: dict[Receiver, tuple[Sender, list[asyncio.Task[None]]]] = {}
        self._watchers: list[asyncio.Task[None]] = []
        self._is_stopping = asyncio.Event()
        self._seen: dict[Fault, Json] = {}  # and not yet in the database
        self._nodes: list[Node] = []  # as they were when it could last be read
        self._outage = outage.Outage(gateway.node)
        self._failed_commits = gateway.writer.failed_commits
        self._keys_due_at = self._noted_at = self._unbroken_since = -math.inf
        gateway.observers.append(self._note_record)
        gateway.before_keys_change.append(self._look_at_keys_soon)

    async def prepare(self, config: Config) -> None:
        gateway = self._gateway
        if config is gateway.config and not gateway.peers:  # at the start, as opposed to a reload
            self._seen.update(await gateway.log.read(predecessor_lost))

    def configure(self, config: Config) -> None:
        for receiver in self._senders.keys() - config.alerts:
            _cancel(self._senders.pop(receiver)[1])
        for receiver in set(config.alerts) - self._senders.keys():
            sender = Sender(receiver, self._gateway.log)
            self._senders[receiver] = sender, self._keep_doing(sender.send_logged, sender.send_unlogged)
        self._gateway.router.on_spill = self._note_spill if config.alerts else None
        if config.alerts:
            self._watchers = self._watchers or self._keep_doing(self._watch, self._watch_log)
        else:
            _cancel(self._watchers)
            self._watchers = []

    async def close(self) -> None:
        """After a last, short round. What it leaves is sent by another gateway, or after the next start."""
        self._is_stopping.set()
        if tasks := self._watchers + [task for _, own in self._senders.values() for task in own]:
            await asyncio.wait(tasks, timeout=_STOP_SECONDS)
            _cancel(tasks)
            await asyncio.wait(tasks)

    def _keep_doing(self, *jobs: Callable[[], Awaitable[None]]) -> list[asyncio.Task[None]]:
        return [asyncio.create_task(self._repeat(job)) for job in jobs]

    async def _repeat(self, job: Callable[[], Awaitable[None]]) -> None:
        is_failing = False
        while True:
            is_last = self._is_stopping.is_set()
            try:
                await job()
                is_failing = False
            except Exception as error:
                if not is_failing:
                    is_expected = isinstance(error, StoreError | UserError)
                    log.warning("Alerts are held up: %s", error, exc_info=not is_expected)
                is_failing = True
            if is_last:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(_ROUND_SECONDS):
                    await self._is_stopping.wait()

    async def _watch(self) -> None:
        gateway, now = self._gateway, time.monotonic()
        if not self._is_stopping.is_set():
            self._seen.update(watching.upstreams_down(gateway))
        if now >= self._keys_due_at:
            self._keys_due_at = now + _KEYS_SECONDS
            self._seen.update(watching.keys_expiring(gateway))
        if gateway.peers:
            self._nodes = await gateway.log.read(read_nodes)
            self._seen.update(watching.nodes_lost(self._nodes))
        if time.monotonic() - self._noted_at > _GAP_SECONDS:
            self._unbroken_since = time.monotonic()
        # After a start or an outage, every fault looks calm until the gateways have had time to see it again.
        may_end = now - self._unbroken_since > CALM_SECONDS - _GAP_SECONDS
        seen, well = dict(self._seen), watching.known_well(gateway, self._nodes) if may_end else set()

        def note(db: Connection) -> None:
            faults = Faults(db, gateway.node, gateway.config.audit.seal_key, shared_time(db))
            faults.note(seen)
            faults.end_calm(well)

        await gateway.log.write(note)
        self._noted_at = time.monotonic()
        self._seen = {fault: detail for fault, detail in self._seen.items() if fault not in seen}

    async def _watch_log(self) -> None:
        gateway, writer = self._gateway, self._gateway.writer
        living = [node for node in self._nodes if node.is_alive]
        failing = [node.name for node in living if node.status["is_log_unwritable"]]
        if writer.failure or writer.failed_commits > self._failed_commits:
            failing.insert(0, gateway.node)
        self._failed_commits = writer.failed_commits
        seen = {"node": failing[0], "on_failure": gateway.config.audit.on_failure} if failing else None
        age = next((node.age_seconds for node in living if gateway.peers and node.run == gateway.peers.run), 0)
        older = sum(node.age_seconds > age and node.status["tells_of_outages"] for node in living)
        if alert := self._outage.follow(seen, older, time.monotonic()):
            for sender, _ in self._senders.values():
                if alert.kind in sender.receiver.events:
                    sender.unlogged.append(alert)

    def _note_record(self, record: Record) -> None:
        if record.findings and self._watchers:
            for fault, detail in watching.guards_matched(record):
                self._seen.setdefault(fault, detail)

    def _note_spill(self, upstream: str, to: str, reason: str) -> None:
        self._seen[Fault(SPILL_EVENT, upstream)] = {"upstream": upstream, "to": to, "reason": reason}

    def _look_at_keys_soon(self) -> None:
        self._keys_due_at = -math.inf


def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
