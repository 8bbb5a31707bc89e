"""A blocking connection to a PostgreSQL log."""

import functools
import itertools
import logging
import re
import select
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.pq import TransactionStatus

from gateway.config.database import Database
from gateway.config.postgres_url import PostgresUrl
from gateway.core.errors import UserError
from gateway.core.jsonio import Json, loads
from gateway.db.connection import (
    Access,
    ByEngine,
    Connection,
    Lock,
    Migrated,
    QueryResult,
    Stopped,
    StoreError,
    StoreUnavailable,
    migration_files,
)
from gateway.db.postgres.parameters import connection_parameters
from gateway.db.postgres.sandbox import run_read_only
from gateway.db.postgres.values import ADAPTERS, bound

log = logging.getLogger(__name__)

T = TypeVar("T")

DRIVER_ERRORS = (psycopg.Error, OSError)
NO_ANSWER = "the database did not answer in time"
_RECONNECT_SECONDS = 0.5
_CANCEL_SECONDS = 2
_SETUP_SECONDS = 5
_MIN_SERVER_VERSION = 14
# Classes of SQLSTATE that blame a value: data exception, integrity violation, and program limit exceeded.
_BAD_VALUE = ("22", "23", "54")
_BAD_OPTION = re.compile(r"""(?:connection is bad: |^)((?:invalid|bad value) [^"':]*)""")  # up to the value
_SESSION = "SET timezone = 'UTC'; SET datestyle = 'ISO'; SET standard_conforming_strings = on"
# The tables grow and shrink faster than their statistics follow.
_OTHER_PLANS = ("enable_seqscan", "enable_hashjoin", "enable_mergejoin")
_BY_INDEX = "; ".join(f"SET LOCAL {name} = off" for name in _OTHER_PLANS)
_BY_ANY_PLAN = "; ".join(f"SET LOCAL {name} = DEFAULT" for name in _OTHER_PLANS)
# A gateway waits 3 s for the log's lock. So neither the wait for it here, nor a process that freezes with it, lasts
# as long. Under the other locks, gateways go on writing.
_BEGIN = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL jit = off; {_BY_INDEX};
    SET LOCAL idle_in_transaction_session_timeout = '2s'
"""
# A process that freezes within a statement is not idle. Gateways end its session where their role may, and from
# version 17 the server can do so itself.
_TIME_LIMIT = "SET LOCAL transaction_timeout = '{}'"
_LOCKS: dict[Lock, str] = {
    "log": "SET LOCAL lock_timeout = '2s'; SELECT take_log_lock(); SELECT take_seal_lock()",
    "seal": "SET LOCAL lock_timeout = '10s'; SELECT take_seal_lock()",
    "index": "SET LOCAL lock_timeout = '10s'; SELECT take_index_lock()",
    "keys": "SET LOCAL lock_timeout = '3s'; SELECT pg_advisory_xact_lock(1280068935, 21)",
    "batches": "SET LOCAL lock_timeout = '10s'; SELECT pg_advisory_xact_lock(1280068935, 27)",
    "events": "SET LOCAL lock_timeout = '3s'",  # adding one keeps nobody waiting
}
_BEGIN_READING = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL jit = off"
_BEGIN_EXCLUSIVE = "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(1280068935, 0)"
_TABLES = """
    SELECT relname::text FROM pg_class WHERE relkind IN ('r', 'p')
        AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())
        AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = pg_class.oid AND deptype = 'e')  -- an extension's
"""
_SIZE = """
    SELECT sum(pg_total_relation_size(oid)) FROM pg_class
    WHERE relkind = 'r' AND relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'request'::regclass)
"""
_CREATE = "CREATE TABLE gateway_migration (number integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now())"
_SPELLINGS = {
    r"\bIN (:\w+)": r"= ANY (\1)",
    r"\butf8\(([\w.]+)\)": r"convert_to(\1::text, 'UTF8')",
    "NOT INDEXED": "",
}
_VALUE_OR_LITERAL = re.compile(r"'[^']*'|(?<![:\w]):([a-z]\w*)")


class _Driver(psycopg.Connection[tuple[Any, ...]]):
    # Called ten times a second while the server is silent, with the seconds so far. It may raise, to give up.
    on_waiting: Callable[[float], None]

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        def watched() -> PQGen[T]:
            try:
                wanted, heard_at = next(gen), time.monotonic()
                while True:
                    if ready := (yield wanted):
                        heard_at = time.monotonic()
                    else:
                        self.on_waiting(time.monotonic() - heard_at)
                    wanted = gen.send(ready)
            except StopIteration as finished:
                result: T = finished.value
                return result

        return super().wait(watched(), *args, **kwargs)


class PostgresConnection(Connection):
    engine = "postgres"
    migrations = migration_files("postgres")
    oldest_compatible_version = 5

    def __init__(self, database: Database, access: Access) -> None:
        super().__init__(database, access)
        self._plans_by_index = False  # in the transaction under way
        self._connect()

    def _connect(self) -> None:
        assert isinstance(self.database, PostgresUrl)
        with store_errors():
            self.driver = _Driver.connect(
                autocommit=True,
                prepare_threshold=None,  # each query is planned for its values
                context=ADAPTERS,
                cursor_factory=psycopg.RawCursor,
                **connection_parameters(self.database),
            )
        self.driver.on_waiting = self._keep_waiting
        patience, self.patience = self.patience, _SETUP_SECONDS
        try:
            self.run_script(_SESSION)  # PgBouncer carries these three from one session to the next
        except BaseException:
            self.driver.close()
            raise
        finally:
            self.patience = patience

    def _keep_waiting(self, silent_seconds: float) -> None:
        self.pause(0)
        if silent_seconds > self.patience:
            raise StoreUnavailable(NO_ANSWER)

    def reconnect_after(self, error: StoreUnavailable) -> None:
        if self.is_reusable:
            raise error
        log.warning("Waiting for %s: %s", self.database, error)
        self.close()
        while self.driver.closed:
            self.pause(_RECONNECT_SECONDS)
            with suppress(StoreUnavailable):
                self._connect()

    def close(self) -> None:
        if self.driver.info.transaction_status == TransactionStatus.ACTIVE:
            with suppress(psycopg.Error):
                self.driver.cancel_safe(timeout=_CANCEL_SECONDS)
        self.driver.close()

    @property
    def is_reusable(self) -> bool:
        """A server that has stopped has said so, or has closed the socket."""
        if self.driver.info.transaction_status != TransactionStatus.IDLE:
            return False
        poll = select.poll()
        poll.register(self.driver.fileno(), select.POLLIN)
        return not poll.poll(0)

    def rows(self, query: str | ByEngine, /, **values: Any) -> list[tuple[Any, ...]]:
        self.pause(0)
        return self._run(query, values).fetchall()

    def objects(self, query: str | ByEngine, /, **values: Any) -> list[Json]:
        cursor = self._run(query, values)
        names = [column.name for column in cursor.description or ()]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def execute(self, query: str | ByEngine, /, **values: Any) -> int:
        return self._run(query, values).rowcount

    def numbers(self, query: str | ByEngine, /, **values: Any) -> list[int]:
        return sorted(loads(self.value(f"SELECT to_json(ARRAY({self.spell(query)}))", **values)))

    def _insert(self, table: str, rows: Sequence[Sequence[Any]], on_conflict: str) -> None:
        numbers = itertools.count(1)
        marks = ", ".join(f"({', '.join(f'${next(numbers)}' for _ in row)})" for row in rows)
        values = [bound(value) for row in rows for value in row]
        with store_errors():
            self.driver.execute(f"INSERT INTO {table} VALUES {marks} {on_conflict}", values)

    def copy_in(self, table: str, rows: Iterable[Sequence[Any]]) -> None:
        """Values cross as text, which PostgreSQL reads as each column's type. `rows` may raise an OSError."""
        with store_errors((psycopg.Error,)), self.driver.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(list(map(bound, row)))

    def run_script(self, statements: str) -> None:
        with store_errors():
            self.driver.execute(statements)

    def query_read_only(self, query: str) -> QueryResult:
        self.run_script("BEGIN READ ONLY")  # and never committed
        return run_read_only(self.driver, query)

    @contextmanager
    def snapshot(self, by_index: bool = False) -> Iterator[None]:
        if self.driver.info.transaction_status == TransactionStatus.IDLE:
            with self._transaction(f"{_BEGIN_READING}; {_BY_INDEX if by_index else ''}", by_index):
                yield
        elif by_index and not self._plans_by_index:
            self.run_script(_BY_INDEX)
            self._plans_by_index = True
            yield
            self.run_script(_BY_ANY_PLAN)
            self._plans_by_index = False
        else:
            yield

    @contextmanager
    def transaction(self, lock: Lock = "log") -> Iterator[None]:
        longest = "10s" if lock in ("log", "keys") else "5min"  # requests and revocations wait for those two
        limit = _TIME_LIMIT.format(longest) if self.driver.info.server_version >= 170_000 else ""
        with self._transaction(f"{_BEGIN}; {limit}; {_LOCKS[lock]}", by_index=True):
            began = time.monotonic()
            yield
        if lock == "log":
            self.pause(min(0.005 + time.monotonic() - began, 0.5))

    def exclusive(self) -> AbstractContextManager[None]:
        """A transaction of any length, for which a gateway that starts meanwhile waits."""
        return self._transaction(_BEGIN_EXCLUSIVE)

    def living_runs(self) -> list[int]:
        return self.numbers("SELECT id FROM run WHERE renewed_at > now() - lease_length()")

    def size(self) -> int:
        return int(self.value(_SIZE))

    def backup(self, target: Path) -> None:
        raise UserError(
            "A log in PostgreSQL is backed up with PostgreSQL's own tools, while the gateways go on serving:"
            f" pg_dump --format=custom --file=FILE {self.database}"
        )

    def migrate(self) -> Migrated:
        """All in one transaction, so of gateways that start together, one migrates and the rest wait."""
        if self.driver.info.server_version < _MIN_SERVER_VERSION * 10_000:
            raise UserError(f"{self.database} needs PostgreSQL {_MIN_SERVER_VERSION} or later.")
        if self.value("SHOW server_encoding") != "UTF8":
            raise UserError(f"{self.database} cannot hold all text. Create the database with ENCODING 'UTF8'.")
        if (current := self.version()) == len(self.migrations):
            return Migrated(current, current)  # without the lock, which a frozen process may hold
        with self.exclusive():
            # It gives up sooner than make the gateways that are running wait for their tables.
            self.run_script("SET LOCAL lock_timeout = '2s'; SET LOCAL idle_in_transaction_session_timeout = '10s'")
            before = self.version()
            self.refuse_older_gateways(before)
            if before == 0:
                self.execute(_CREATE)
            for number, file in enumerate(self.migrations[before:], before + 1):
                self.run_script(file.read_text(encoding="utf-8"))
                self.execute("INSERT INTO gateway_migration VALUES (:number)", number=number)
        return Migrated(before, len(self.migrations))

    def _stored_version(self) -> int | None:
        tables = [name for (name,) in self.rows(_TABLES)]
        if "gateway_migration" in tables:
            return int(self.value("SELECT max(number) FROM gateway_migration"))
        return None if tables else 0

    @contextmanager
    def _transaction(self, begin: str, by_index: bool = False) -> Iterator[None]:
        self._plans_by_index = by_index
        try:
            self.run_script(begin)
            yield
            self.run_script("COMMIT")
        finally:
            if self.driver.info.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
                with suppress(StoreError):
                    self.run_script("ROLLBACK")

    def _run(self, query: str | ByEngine, values: Json) -> psycopg.Cursor[tuple[Any, ...]]:
        translated, names = _translated(self.spell(query))
        if self.driver.info.transaction_status == TransactionStatus.ACTIVE:
            raise Stopped("stopped")  # in the middle of the last statement
        with store_errors():
            return self.driver.execute(translated, [bound(values[name]) for name in names], binary=True)


def as_store_error(error: Exception) -> StoreError:
    """Without the server's `DETAIL`, which can quote a row."""
    if not isinstance(error, psycopg.Error):
        return StoreUnavailable(str(error) or NO_ANSWER)
    if not error.sqlstate and (bad_option := _BAD_OPTION.search(str(error))):
        return StoreUnavailable(f"the URL has a part that is not valid ({bad_option[1].strip()})")
    kind = StoreError if (error.sqlstate or "").startswith(_BAD_VALUE) else StoreUnavailable
    return kind(error.diag.message_primary or str(error).partition("\n")[0])


@contextmanager
def store_errors(kinds: tuple[type[Exception], ...] = DRIVER_ERRORS) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise as_store_error(error) from None


@functools.lru_cache(maxsize=256)
def _translated(query: str) -> tuple[str, list[str]]:
    """With the name of each value. One that stands twice is sent twice, since each place decides its type."""
    names: list[str] = []

    def numbered(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0]
        names.append(found[1])
        return f"${len(names)}"

    for pattern, replacement in _SPELLINGS.items():
        query = re.sub(pattern, replacement, query)
    query = re.sub(r"\beach\((:\w+), ([\w, ]+)\)", _as_table, query)
    return _VALUE_OR_LITERAL.sub(numbered, query), names


def _as_table(each: re.Match[str]) -> str:
    names = each[2].split(", ")
    columns = ", ".join(f"(value ->> {place})::bigint AS {name}" for place, name in enumerate(names))
    return f"(SELECT {columns} FROM jsonb_array_elements(to_jsonb({each[1]}::bigint[])))"
