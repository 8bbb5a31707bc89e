"""Commits batches of records. Every request waits for this twice, so each engine has a path of its own."""

from collections.abc import Callable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple, Protocol

from gateway.audit.body import Body
from gateway.audit.events import Event
from gateway.audit.record import Record
from gateway.config.schema import Audit
from gateway.core.errors import UserError
from gateway.db.connection import StoreError, StoreUnavailable


class CommitInDoubt(StoreUnavailable):
    """The answer to a commit was lost. The committer keeps the events, and the records must be written again."""


class FileStatus(NamedTuple):
    displacement: str | None = None  # how the log was deleted, moved or replaced; nothing can be written after that
    is_full: bool = False
    free_bytes: int = 0
    disk_bytes: int = 0
    wal_bytes: int = 0


class Committer(Protocol):
    """One gateway's hold on the log. It takes one commit at a time, and never holds up the event loop."""

    interrupted_at_start: int  # requests that dead gateways had left running

    @property
    def run(self) -> int:
        """Its id among `Connection.living_runs`."""

    @property
    def file_status(self) -> FileStatus | None:
        """Where the log's files are on this machine."""

    @property
    def troubles(self) -> list[str]:
        """A word for each thing that is wrong although commits may succeed."""

    def watch(self, expect_failure: Callable[[], None]) -> None:
        """Have this called whenever the next commit is likely to fail."""

    def commit_at_once(self, records: Sequence[Record], events: Sequence[Event]) -> bool:
        """Commit if that takes no waiting, and say whether it was done."""

    async def commit(self, records: Sequence[Record], events: Sequence[Event], is_failing: bool) -> None:
        """Commit all or nothing. `is_failing` says that the last try failed, so this one should give up sooner."""

    async def store_ahead(self, body: Body) -> None:
        """Do what can be done beside other commits to make that of a heavy body short."""

    async def close(self, is_complete: bool) -> None:
        """`is_complete` says that no row was left running, so that nobody need look for any."""


async def open_committer(audit: Audit, node: str) -> Committer:
    """Creates or migrates the log if need be."""
    engine = "sqlite" if isinstance(audit.database, Path) else "postgres"
    try:
        committer: Committer = await resolve_name(f"{__name__}.{engine}:open_committer")(audit, node)
    except (StoreError, OSError) as error:
        raise UserError(f"{audit.database} cannot be written: {error}") from None
    return committer
