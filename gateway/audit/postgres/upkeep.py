"""The operator's work on a PostgreSQL log. Each job has a connection of its own."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.audit.postgres import erasure, pruning
from gateway.audit.postgres.deletion import Deleter
from gateway.audit.postgres.sandbox import run_read_only
from gateway.audit.postgres.session import BlockingSession, open_blocking_session
from gateway.audit.store import Erased, Pruned, QueryResult, Spend, Subject
from gateway.config.postgres_url import PostgresUrl
from gateway.core.errors import UserError

if TYPE_CHECKING:
    from gateway.config.schema import Audit

_SIZE = """
    SELECT sum(pg_total_relation_size(oid)) FROM pg_class
    WHERE relkind = 'r' AND relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'request'::regclass)
"""


class PostgresUpkeep:
    def __init__(self, url: PostgresUrl, stop: threading.Event | None, seal_key: str | None = None) -> None:
        self._url = url
        self._stop = stop
        self._seal_key = seal_key

    def identity(self) -> Hashable:
        return self._url

    def check_files(self) -> None:
        """They are the server's."""

    def check_key(self) -> bool:
        with self._session() as session:
            return Deleter(session, self._seal_key).notary() is not None

    def make_room(self) -> None:
        """None is set aside."""

    def size(self) -> int:
        with self._session() as session:
            return int(session.value(_SIZE))

    def close_dead_runs(self) -> list[Spend]:
        """What they are charged is in the spend that all gateways share, so none of it is returned."""
        with self._session() as session:
            while session.value("SELECT end_a_dead_run()") is not None:
                pass
        return []

    def tidy(self) -> None:
        with self._session() as session:
            pruning.tidy(Deleter(session))

    def prune(self, audit: "Audit", node: str, is_thorough: bool = True) -> Pruned:
        with self._session() as session:
            return pruning.prune(Deleter(session, self._seal_key), audit, node, is_thorough)

    def count(self, subject: Subject) -> int:
        with self._session() as session:
            return erasure.count_requests(session, subject)

    def erase(self, subject: Subject, node: str, timeout: float) -> Erased:
        with self._session() as session:
            return erasure.erase(Deleter(session, self._seal_key), subject, node)

    def backup(self, target: Path) -> None:
        raise UserError(
            "A log in PostgreSQL is backed up with PostgreSQL's own tools, while the gateways go on serving:"
            f" pg_dump --format=custom --file=FILE {self._url}"
        )

    @contextmanager
    def query(self, sql: str) -> Iterator[QueryResult]:
        with self._session() as session:
            yield run_read_only(session, sql)

    def _session(self) -> AbstractContextManager[BlockingSession]:
        return open_blocking_session(self._url, self._stop)
