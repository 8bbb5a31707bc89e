"""Commits batches of records to PostgreSQL, each in one round trip, without holding up the event loop."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gateway.audit.body import Body, Digest
from gateway.audit.commit import CommitInDoubt, FileStatus
from gateway.audit.commit.lease import LEASE_LOST, Lease
from gateway.audit.commit.postgres_batch import WriteBatch
from gateway.audit.events import Event
from gateway.audit.record import Record, timestamp, without_content
from gateway.audit.seal import prover_at_start
from gateway.config.postgres_url import PostgresUrl
from gateway.config.schema import Audit
from gateway.core.jsonio import loads
from gateway.db.connection import StoreError, StoreUnavailable
from gateway.db.postgres.async_connection import AsyncConnection, is_refusal
from gateway.db.postgres.connection import DRIVER_ERRORS, PostgresConnection, as_store_error

if TYPE_CHECKING:
    from gateway.audit.seal.proving import Prover

log = logging.getLogger(__name__)

_WRITE = "CALL committed(to_json(write_batch($1, $2, $3, $4, $5, $6, $7, $8, $9)))"
_AFTER_RESTART = "CALL committed(to_json(look_back($1, $2)))"
_INTERRUPT = "CALL committed(interrupt_requests($1, $2))"
_RECOVERED = (
    "The database has crashed, or a replica has taken its place, and may lack what was done after %s UTC."
    " Repeat every erasure since then, and every revocation or other change of a key or a user"
)
_PIECES_CHANGED = "GW002"  # a SQLSTATE
# For each `audit.sync`, the `synchronous_commit`. With `off`, even a crash of PostgreSQL alone would lose rows.
_COMMIT_LEVELS = {"normal": "local", "full": "on"}
_MAX_KNOWN_PIECES = 20_000
_MAX_TRIES = 6
_REMEMBERED_WRITES = 20_000
_MAX_IDS_IN_EVENT = 1000
_ANSWER_SECONDS = 5
_SLOWEST_BYTES_PER_SECOND = 2 * 2**20


class _Written(NamedTuple):
    batch: int
    request_id: str
    has_ended: bool


class PostgresCommitter:
    file_status: FileStatus | None = None  # its disk is not this machine's to watch

    def __init__(self, url: PostgresUrl, sync: str, node: str, prover: "Prover | None") -> None:
        self.lease = Lease(url, node)
        self.run = self.lease.id
        self.interrupted_at_start = 0
        self._prover = prover
        self._connection = AsyncConnection(url)
        self._commit_level = _COMMIT_LEVELS[sync]
        self._batches = 0
        self._piece_ids: dict[Digest, int] = {}
        self._piece_generation: str | None = None
        self._own_events: list[Event] = []  # those of a commit in doubt, and those about a restart
        self._restart = 0  # the database's latest that has been looked into
        self._written: deque[_Written] = deque(maxlen=_REMEMBERED_WRITES)

    @property
    def troubles(self) -> list[str]:
        return []

    def watch(self, expect_failure: Callable[[], None]) -> None:
        self.lease.on_failure.append(expect_failure)
        self.lease.on_regained.append(expect_failure)  # so that an idle gateway too looks into a restart
        self._connection.on_lost = expect_failure

    def commit_at_once(self, records: Sequence[Record], events: Sequence[Event]) -> bool:
        return False

    async def commit(self, records: Sequence[Record], events: Sequence[Event], is_failing: bool) -> None:
        if is_failing and self.lease.failure:
            # No request waits for a network that is known to be down. The heartbeat finds out when it is back.
            raise StoreUnavailable(str(self.lease.failure))
        may_have_committed = False
        try:
            for _ in range(_MAX_TRIES):
                await self._connection.connected()
                try:
                    if self._restart != self.lease.restart:
                        await self._look_into_restart()
                    rowless = await self._write(records, [*self._own_events, *events])
                except DRIVER_ERRORS as error:
                    may_have_committed |= not is_refusal(error)
                    for record in records:  # retention may take its row before the next try
                        record.is_in_doubt |= may_have_committed
                    await self._prepare_to_retry(error)
                    continue
                self._own_events, events, may_have_committed = [], [], True
                if not self.lease.is_held:
                    await self.lease.renew()  # frozen since, perhaps: the rows may say `interrupted` by now
                elif not rowless:
                    return
            raise StoreUnavailable("the connection to the database keeps being lost")
        except StoreError as error:
            if not may_have_committed:
                raise
            self._own_events += events
            raise CommitInDoubt(str(error)) from None

    async def store_ahead(self, body: Body) -> None:
        """A batch is one statement, pieces and all."""

    async def close(self, is_complete: bool) -> None:
        self._connection.close()
        await self.lease.end()

    async def _write(self, records: Sequence[Record], events: Sequence[Event]) -> list[Record]:
        """Returns the records whose rows have gone, made ready to be written anew."""
        batch = WriteBatch(records, events, self._piece_ids, self._prover)
        self._batches += 1
        (answer,) = await self._connection.fetch_row(
            _WRITE,
            self.lease.id,
            self._restart,
            self._batches,
            self._commit_level,
            self._piece_generation if batch.uses_known_pieces else None,
            batch.digests,
            batch.contents,
            batch.records,
            batch.events,
            seconds=_ANSWER_SECONDS + sum(map(len, batch.contents)) / _SLOWEST_BYTES_PER_SECOND,
        )
        seqs, piece_ids, generation, conversations = loads(answer).values()
        if batch.proven:
            for proven, conversation_id in zip(batch.proven, conversations, strict=True):
                proven.note_conversation(conversation_id)
        rowless = []
        for record, seq, has_ended in zip(records, seqs or (), batch.has_ended, strict=True):
            if seq is None and self._was_pruned_after_its_end(record):
                continue
            record.seq, record.is_settled, record.body = seq, has_ended, None
            if seq is None:
                rowless.append(_begun_anew(record))
            else:
                self._written.append(_Written(self._batches, record.id, has_ended))
        if generation != self._piece_generation or len(self._piece_ids) > _MAX_KNOWN_PIECES:
            self._piece_ids, self._piece_generation = {}, generation
        if generation and piece_ids:
            self._piece_ids.update(zip(batch.digests, piece_ids, strict=True))
        return rowless

    def _was_pruned_after_its_end(self, rowless: Record) -> bool:
        """Its end was committed, and no restart lost that. The kept totals have it, and a new row would count twice."""
        return rowless.is_settled and any(each.has_ended and each.request_id == rowless.id for each in self._written)

    async def _look_into_restart(self) -> None:
        """A replica that was promoted may lack the last commits, and so may a database that was restored."""
        restart = self.lease.restart
        (answer,) = await self._connection.fetch_row(
            _AFTER_RESTART, self.lease.id, self._restart, seconds=_ANSWER_SECONDS
        )
        last_batch, whole_until = loads(answer).values()
        if lost := [each for each in self._written if each.batch > last_batch]:
            ended = [each.request_id for each in lost if each.has_ended]
            await self._connection.fetch_row(_INTERRUPT, self.lease.id, ended, seconds=_ANSWER_SECONDS)
            ids = list(dict.fromkeys(each.request_id for each in lost))
            log.critical("AUDIT RECORDS LOST: the database lacks the last commits of %d requests", len(ids))
            detail = {"count": len(ids), "requests": ids[:_MAX_IDS_IN_EVENT]}
            self._own_events.append(Event(timestamp(), "commits_lost", detail))
            for _ in lost:
                self._written.pop()
        if whole_until:
            log.critical(_RECOVERED, whole_until)
            self._own_events.append(Event(timestamp(), "database_recovered", {"whole_until": whole_until}))
        self._restart = restart

    async def _prepare_to_retry(self, error: Exception) -> None:
        """Raises where another try would not help. A batch that did commit is not doubled by one."""
        state = getattr(error, "sqlstate", None)
        if state == _PIECES_CHANGED:
            self._piece_ids = {}
        elif state == LEASE_LOST:
            await self.lease.renew()
        elif is_refusal(error) or isinstance(error, TimeoutError):
            raise as_store_error(error)


def _begun_anew(record: Record) -> Record:
    """Its content went with its row, so its next row has none, and a proof of its own."""
    if record.keeps_content:
        record.content_missing = "lost"
    record.keeps_content, record.seal_notes, record.is_in_doubt = False, None, True
    for attempt in record.attempts:
        attempt.changes = without_content(attempt.changes)
    return record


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
