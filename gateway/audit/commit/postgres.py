"""Commits batches of records to PostgreSQL, each in one round trip, without holding up the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from gateway.audit.body import Digest
from gateway.audit.commit import CommitInDoubt, FileStatus
from gateway.audit.commit.lease import LEASE_LOST, Lease
from gateway.audit.commit.postgres_batch import Batch
from gateway.audit.events import Event
from gateway.audit.record import Record
from gateway.audit.seal import prover_at_start
from gateway.config.postgres_url import PostgresUrl
from gateway.config.schema import Audit
from gateway.db.connection import StoreError, StoreUnavailable
from gateway.db.postgres.async_connection import DRIVER_ERRORS, AsyncConnection, as_store_error, is_refusal
from gateway.db.postgres.connection import PostgresConnection

if TYPE_CHECKING:
    from gateway.audit.seal.proving import Prover

_WRITE = "SELECT * FROM write_batch($1, $2, $3, $4::text::uuid, $5, $6, $7, $8)"
_PIECES_CHANGED = "GW002"  # a SQLSTATE
# For each `audit.sync`, the `synchronous_commit`. With `off`, even a crash of PostgreSQL alone would lose rows.
_COMMIT_LEVELS = {"normal": "local", "full": "on"}
_MAX_KNOWN_PIECES = 20_000
_MAX_TRIES = 4
_ANSWER_SECONDS = 5
_SLOWEST_BYTES_PER_SECOND = 2 * 2**20


class PostgresCommitter:
    file_status: FileStatus | None = None  # its disk is not this machine's to watch

    def __init__(self, url: PostgresUrl, sync: str, node: str, prover: "Prover | None") -> None:
        self.lease = Lease(url, node)
        self.interrupted_at_start = 0
        self._prover = prover
        self._connection = AsyncConnection(url)
        self._commit_level = _COMMIT_LEVELS[sync]
        self._batches = 0
        self._piece_ids: dict[Digest, int] = {}
        self._piece_generation: str | None = None
        self._events_in_doubt: list[Event] = []

    @property
    def troubles(self) -> list[str]:
        return []

    def watch(self, expect_failure: Callable[[], None]) -> None:
        self.lease.on_failure.append(expect_failure)

    def commit_at_once(self, records: Sequence[Record], events: Sequence[Event]) -> bool:
        return False

    async def commit(self, records: Sequence[Record], events: Sequence[Event], is_failing: bool) -> None:
        if is_failing and self.lease.failure:
            # No request waits for a network that is known to be down. The heartbeat finds out when it is back.
            raise StoreUnavailable(str(self.lease.failure))
        events = [*self._events_in_doubt, *events]
        may_have_committed = False
        try:
            for _ in range(_MAX_TRIES):
                await self._connection.connected()
                try:
                    await self._write(records, events)
                except DRIVER_ERRORS as error:
                    may_have_committed |= not is_refusal(error)
                    await self._prepare_to_retry(error)
                    continue
                self._events_in_doubt, may_have_committed = [], True
                if self.lease.is_held:
                    return
                await self.lease.renew()  # frozen since, perhaps: the rows may say `interrupted` by now
            raise StoreUnavailable("the connection to the database keeps being lost")
        except StoreError as error:
            if not may_have_committed:
                raise
            self._events_in_doubt = events
            raise CommitInDoubt(str(error)) from None

    async def close(self, is_complete: bool) -> None:
        self._connection.close()
        await self.lease.end()

    async def _write(self, records: Sequence[Record], events: Sequence[Event]) -> None:
        batch = Batch(records, events, self._piece_ids, self._prover)
        self._batches += 1
        seqs, piece_ids, generation, conversations = await self._connection.fetch_row(
            _WRITE,
            self.lease.id,
            self._batches,
            self._commit_level,
            self._piece_generation if batch.uses_known_pieces else None,
            batch.digests,
            batch.contents,
            batch.records,
            batch.events,
            seconds=_ANSWER_SECONDS + sum(map(len, batch.contents)) / _SLOWEST_BYTES_PER_SECOND,
        )
        if batch.proven:
            for proven, conversation_id in zip(batch.proven, conversations, strict=True):
                proven.note_conversation(conversation_id)
        for record, seq, has_ended in zip(records, seqs or (), batch.has_ended, strict=True):
            record.seq, record.is_settled, record.body = seq, has_ended, None
        if generation != self._piece_generation or len(self._piece_ids) > _MAX_KNOWN_PIECES:
            self._piece_ids, self._piece_generation = {}, generation
        if generation and piece_ids:
            self._piece_ids.update(zip(batch.digests, piece_ids, strict=True))

    async def _prepare_to_retry(self, error: Exception) -> None:
        """Raises where another try would not help. A batch that did commit is not doubled by one."""
        state = getattr(error, "sqlstate", None)
        if state == _PIECES_CHANGED:
            self._piece_ids = {}
        elif state == LEASE_LOST:
            await self.lease.renew()
        elif is_refusal(error) or isinstance(error, TimeoutError):
            raise as_store_error(error)


async def open_committer(audit: Audit, node: str) -> PostgresCommitter:
    url = audit.database
    assert isinstance(url, PostgresUrl)

    def prepare() -> "Prover | None":
        with PostgresConnection(url, "create") as db:
            db.migrate()
            return prover_at_start(db, audit.seal_key, node)

    committer = PostgresCommitter(url, audit.sync, node, await asyncio.to_thread(prepare))
    committer.interrupted_at_start = await committer.lease.begin()
    return committer
