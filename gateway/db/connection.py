"""A blocking connection to the log, on which a query reads the same for either engine.

Queries name their values, as in `key_name = :key`, and are in the SQL that both engines share. These few spellings are
translated for the engine that lacks them:

    seq IN :seqs                        the value is a list
    each(:pairs, first, last)           a table with these columns, from a list of rows of whole numbers
    octet_length(x), utf8(x)            a text's size in bytes, and its bytes
    to_json(x)                          a column that holds a list, as JSON
    greatest, least, strpos, sha256, IS [NOT] DISTINCT FROM, FOR UPDATE SKIP LOCKED     as in PostgreSQL
    NOT INDEXED                         as in SQLite

What differs beyond that is a `ByEngine`. Values come back alike: times as the log's text, and booleans as 0 or 1.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from gateway.config.database import Database
from gateway.core.errors import UserError
from gateway.core.jsonio import Json

T = TypeVar("T")

Access = Literal["read", "write", "create"]
# Whom a transaction keeps waiting. `log` is every writer. SQLite has only that one.
Lock = Literal["log", "seal", "index", "keys", "events", "batches"]

LARGEST = 2**63 - 1
AMPLE_BYTES = 256 * 2**20  # of free space on the disk
_MAX_VALUES = 30_000  # in one statement


class StoreError(Exception):
    """The database did not do what was asked. The message is the database's own."""


class StoreUnavailable(StoreError):
    """The database is at fault (locked, full, unreadable), as opposed to one value that it was given."""


class Stopped(StoreError):
    """`Connection.stop` was set. What was committed stands."""


class ByEngine(NamedTuple):
    """A query, or a part of one, that has no common spelling."""

    sqlite: str
    postgres: str


class Migrated(NamedTuple):
    before: int  # the log's version; 0 where it was created
    after: int
    copy: Path | None = None  # of the log as it was


class QueryResult(NamedTuple):
    columns: list[str]
    rows: Iterator[Sequence[Any]]


class Connection(ABC):
    """It takes one caller at a time, from any thread. Its methods raise `StoreError`."""

    engine: ClassVar[str]  # a field of `ByEngine`
    migrations: ClassVar[list[Path]]
    # A gateway that wrote an older version than this cannot go on beside a newer one, and must stop first.
    oldest_compatible_version: ClassVar[int]

    def __init__(self, database: Database, access: Access) -> None:
        self.database = database
        self.stop = threading.Event()  # set from another thread, it ends the work in progress with `Stopped`
        self.patience = math.inf  # in seconds, with a server that says nothing, before it counts as unavailable

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    @property
    def is_reusable(self) -> bool:
        """Whether it is worth keeping for the next caller."""
        return False

    def reconnect_after(self, error: StoreUnavailable) -> None:
        """Wait until the server is back, where the error was the loss of it. Otherwise raise the error."""
        raise error

    @classmethod
    def displacement(cls, database: Database) -> str | None:
        """How the log that this process's gateway has open was deleted, moved or replaced, if it was."""
        return None

    @classmethod  # noqa: B027
    def refuse_mixed_files(cls, database: Database) -> None:
        """Refuse a restored copy that opening would corrupt."""

    # Queries

    def spell(self, sql: str | ByEngine) -> str:
        return sql if isinstance(sql, str) else getattr(sql, self.engine)

    @abstractmethod
    def rows(self, query: str | ByEngine, /, **values: Any) -> list[tuple[Any, ...]]: ...

    @abstractmethod
    def objects(self, query: str | ByEngine, /, **values: Any) -> list[Json]: ...

    @abstractmethod
    def execute(self, query: str | ByEngine, /, **values: Any) -> int:
        """Returns how many rows it changed."""

    def value(self, query: str | ByEngine, /, **values: Any) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(query, **values)
        return rows[0][0] if rows else None

    @abstractmethod
    def numbers(self, query: str | ByEngine, /, **values: Any) -> list[int]:
        """The only column of a query, lowest first. There may be millions."""

    def many_rows(self, width: int, query: str | ByEngine, /, **values: Any) -> Sequence[Sequence[Any]]:
        """As `rows`, for many rows of `width` numbers and texts, in no order."""
        return self.rows(query, **values)

    def insert(self, table: str, rows: Sequence[Sequence[Any]], on_conflict: str = "") -> None:
        """In as few statements as can be, since others may be waiting for the transaction."""
        for some in batches(rows, _MAX_VALUES // len(rows[0]) if rows else 1):
            self._insert(table, some, on_conflict)

    @abstractmethod
    def _insert(self, table: str, rows: Sequence[Sequence[Any]], on_conflict: str) -> None: ...

    @abstractmethod
    def query_read_only(self, query: str) -> QueryResult:
        """Run an operator's own SQL, which may read anything and write nothing. The connection is of no other use."""

    # Transactions

    @abstractmethod
    def snapshot(self, by_index: bool = False) -> AbstractContextManager[None]:
        """Several reads that see the same state. Within another transaction, they are part of that one.

        `by_index` says that they look rows up by their keys, so that no plan should depend on fresh statistics.
        """

    @abstractmethod
    def transaction(self, lock: Lock = "log") -> AbstractContextManager[None]:
        """It must be short. Afterwards, gateways that had to wait have the log for at least as long."""

    def pause(self, seconds: float) -> None:
        if self.stop.wait(seconds):
            raise Stopped("stopped")

    # The log as a whole

    @abstractmethod
    def living_runs(self) -> list[int]:
        """The gateways that are using the log."""

    @abstractmethod
    def size(self) -> int:
        """In bytes."""

    @property
    def free_bytes(self) -> int:
        """On the log's disk, where that is this machine's."""
        return LARGEST

    def make_room(self) -> None:  # noqa: B027
        """On a full disk, give up the space that was set aside for deleting, where any was."""

    @abstractmethod
    def backup(self, target: Path) -> None:
        """Write a consistent copy, which appears whole or not at all."""

    @abstractmethod
    def migrate(self) -> Migrated: ...

    @abstractmethod
    def _stored_version(self) -> int | None:
        """0 for an empty database, and None for another program's."""

    def version(self) -> int:
        """Refuses a database that this version of the gateway cannot own."""
        version = self._stored_version()
        if version is None:
            raise UserError(
                f"{self.database} is another program's database, and was left untouched. Give the log its own."
            )
        if version > len(self.migrations):
            raise UserError(
                f"{self.database} was written by a newer version of the gateway, and was left untouched. Upgrade."
            )
        return version

    def require_current(self) -> None:
        version = self.version()
        if version == 0:
            raise UserError(f"{self.database} is empty. The gateway sets it up when it first starts.")
        if version < len(self.migrations):
            raise UserError(
                f"{self.database} is from an older version, and was left untouched. `gateway migrate` upgrades it."
            )

    def refuse_older_gateways(self, version: int) -> None:
        """Before a log of this version is migrated."""
        if 0 < version < self.oldest_compatible_version and self.living_runs():
            raise UserError(
                f"{self.database} was not upgraded: an older gateway is using it, and could not finish its requests"
                " afterwards. Stop that one first."
            )


def migration_files(folder: str = "") -> list[Path]:
    return sorted(Path(import_module("gateway.migrations").__path__[0], folder).glob("[0-9]*.sql"))


def batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
