"""This gateway's dealings with the others on its database."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from gateway.audit.commit import Committer
from gateway.audit.commit.lease import Lease
from gateway.audit.commit.postgres import PostgresCommitter
from gateway.audit.ownership import Row
from gateway.cluster.channel import Channel
from gateway.cluster.interface import Peers
from gateway.cluster.ledger import SharedLedger
from gateway.cluster.slots import SharedSlots, SlotChannel
from gateway.config.postgres_url import PostgresUrl
from gateway.config.schema import key_digest
from gateway.core.jsonio import Json, loads
from gateway.db.connection import StoreError
from gateway.db.postgres.connection import store_errors
from gateway.limits.ledger import OnThreshold

_ERRAND_SECONDS = 10
_POLL_SECONDS = 0.1
_RETRY_SECONDS = 0.5
_SWEEP_SECONDS = 30

_RUNNING = """
    SELECT coalesce(json_agg(running), '[]')::text FROM (
        SELECT id, key_name, team, end_user FROM request WHERE outcome = 'running' AND run <> $1 AND {} = $2
    ) AS running
"""
_CANCEL = "CALL committed(cancel_requests($1))"
_CANCELLED = "SELECT ARRAY(SELECT request_id FROM cancellation WHERE run = $1)"
_FORGET_CANCELLED = "CALL committed(forget_cancellations($1, $2))"
_SIGN_IN = "INSERT INTO dashboard_session VALUES ($1, $2, now() + make_interval(secs => $3), $4) RETURNING true"
_SIGNED_IN = "SELECT (SELECT masked_key FROM dashboard_session WHERE cookie_digest = $1 AND ends_at > now())"
_SIGN_OUT = "WITH done AS (DELETE FROM dashboard_session WHERE cookie_digest = ANY ($1)) SELECT"
_SIGN_OUT_OTHERS = "WITH done AS (DELETE FROM dashboard_session WHERE key_name <> ALL ($1)) SELECT"


class _Errands:
    """Statements that are too rare to need a connection. They queue here, so that at most one delays a heartbeat."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._turn = asyncio.Lock()

    async def value(self, query: str, *values: object) -> Any:
        errand = asyncio.create_task(self._run(query, values))
        errand.add_done_callback(lambda done: done.cancelled() or done.exception())  # its caller may have left
        return await asyncio.shield(errand)  # to cancel a statement would end the lease's connection

    async def _run(self, query: str, values: tuple[object, ...]) -> Any:
        with store_errors():
            async with asyncio.timeout(_ERRAND_SECONDS), self._turn:
                return await self._lease.call(query, *values)


class SharedSignIns:
    """Whoever reads the table learns neither a cookie nor a key's digest, from which a weak key could be guessed."""

    def __init__(self, errands: _Errands) -> None:
        self._errands = errands

    async def add(self, cookie: str, digest: str, key_name: str, seconds: float) -> None:
        masked = _toggle_mask(bytes.fromhex(digest), cookie)
        await self._errands.value(_SIGN_IN, key_digest(cookie), masked, seconds, key_name)

    async def find(self, cookie: str) -> str | None:
        masked = await self._errands.value(_SIGNED_IN, key_digest(cookie))
        return _toggle_mask(masked, cookie).hex() if masked else None

    async def remove(self, cookie_digests: list[str]) -> None:
        await self._errands.value(_SIGN_OUT, cookie_digests)

    async def keep_only(self, key_names: list[str]) -> None:
        await self._errands.value(_SIGN_OUT_OTHERS, key_names)


class PostgresPeers:
    def __init__(self, url: PostgresUrl, lease: Lease, serves_alone: Callable[[], bool]) -> None:
        """`serves_alone` says whether requests go on while the database is away."""
        self._url = url
        self._lease = lease
        self.run = lease.id
        self._serves_alone = serves_alone
        self._errands = _Errands(lease)
        self.sign_ins = SharedSignIns(self._errands)
        self._slots = SlotChannel(url, lease, serves_alone)
        self._channels: list[Channel] = [self._slots]
        self._has_cancellations = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def is_cut_off(self) -> bool:
        return any(channel.is_down for channel in self._channels)

    def report(self, status: Callable[[], Json]) -> None:
        self._lease.report(status)

    def open_ledger(self, on_threshold: OnThreshold) -> SharedLedger:
        ledger = SharedLedger(self._url, self._lease, on_threshold, self._serves_alone)
        self._channels.append(ledger)
        return ledger

    def slots_of(self, upstream: str) -> SharedSlots:
        return self._slots.slots_of(upstream)

    def start(self, on_cancelled: Callable[[str], None]) -> None:
        self._lease.connection.on_notification = self._hear
        self._lease.on_regained.append(self._has_cancellations.set)  # notifications may have been missed
        jobs = [self._obey(on_cancelled), self._sweep(), self._poll()]
        self._tasks = [asyncio.create_task(job) for job in jobs]

    async def cancel(self, column: Literal["id", "endpoint"], value: str, is_allowed: Callable[[Row], bool]) -> bool:
        if not (value.isascii() and value.isprintable()):
            return False  # it may not even be text that the database takes
        running = loads(await self._errands.value(_RUNNING.format(column), self._lease.id, value))
        ids = [row["id"] for row in running if is_allowed(row)]
        return bool(ids and await self._errands.value(_CANCEL, ids))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(channel.close() for channel in self._channels))

    def _hear(self, topic: str) -> None:
        """A notification only says where to look."""
        if topic == "slots":
            self._slots.note_turn()
        elif topic == "cancel":
            self._has_cancellations.set()

    async def _poll(self) -> None:
        """Behind a pooler, no notification arrives."""
        while True:
            await asyncio.sleep(_POLL_SECONDS if self._lease.connection.is_pooled else _RETRY_SECONDS)
            if self._lease.connection.is_pooled:
                self._hear("slots")
                self._hear("cancel")

    async def _obey(self, on_cancelled: Callable[[str], None]) -> None:
        while await self._has_cancellations.wait():
            self._has_cancellations.clear()
            try:
                if request_ids := await self._errands.value(_CANCELLED, self._lease.id):
                    for request_id in request_ids:
                        on_cancelled(request_id)
                    await self._errands.value(_FORGET_CANCELLED, self._lease.id, request_ids)
            except StoreError:
                await asyncio.sleep(_RETRY_SECONDS)
                self._has_cancellations.set()

    async def _sweep(self) -> None:
        while True:
            with suppress(StoreError):  # the next sweep, here or at another gateway, makes up for it
                await self._errands.value("CALL committed(sweep_shared()::text)")
            await asyncio.sleep(_SWEEP_SECONDS)


def open_peers(url: PostgresUrl, committer: Committer, serves_alone: Callable[[], bool]) -> Peers:
    assert isinstance(committer, PostgresCommitter)
    return PostgresPeers(url, committer.lease, serves_alone)


def _toggle_mask(digest: bytes, cookie: str) -> bytes:
    """Each cookie is random and masks one digest, so this is a one-time pad."""
    pad = hashlib.sha256(b"mask " + cookie.encode(errors="surrogateescape")).digest()
    return bytes(left ^ right for left, right in zip(digest, pad, strict=True))
