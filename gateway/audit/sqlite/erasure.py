"""Removes what one key, user or request said from the log, down to the bytes. The rows and their figures stay."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from gateway.audit.sqlite.database import copies_from_upgrades, is_migrated
from gateway.audit.sqlite.deletion import IN_BATCH, Deleter
from gateway.audit.sqlite.scrub import scrub
from gateway.audit.sqlite.user_spend import erase_user_spend
from gateway.audit.sqlite.wal import empty_wal
from gateway.audit.store import Erased, Subject
from gateway.core.errors import UserError
from gateway.core.jsonio import Json

_COLUMNS = {"key": "key_name", "user": "end_user", "request": "id"}


def count_requests(connection: sqlite3.Connection, subject: Subject) -> int:
    query = f"SELECT count(*) FROM request WHERE {_COLUMNS[subject.kind]} = ?"
    return int(connection.execute(query, (subject.as_logged,)).fetchall()[0][0])


def erase(database: Path, subject: Subject, node: str, timeout: float, seal_key: str | None = None) -> Erased:
    """Waits up to `timeout` seconds for readers. Not for a process that has the database open: see `scrub`."""
    file = os.open(database, os.O_RDWR)
    try:
        with closing(Deleter(database, seal_key=seal_key)) as deleter:
            if not deleter.value("PRAGMA auto_vacuum"):
                raise UserError(
                    f"{database} has had auto_vacuum turned off, which `erase` needs. Stop the gateway and run"
                    " `PRAGMA auto_vacuum = INCREMENTAL; VACUUM;` in the sqlite3 shell."
                )
            requests = deleter.ids(f"SELECT seq FROM request WHERE {_COLUMNS[subject.kind]} = ?", subject.as_logged)
            # A user's id is itself among what is erased.
            detail: Json = {"by": subject.kind} | ({} if subject.kind == "user" else {subject.kind: subject.name})
            with deleter.transaction():
                event = deleter.add_event(node, "erase", {**detail, "requests": len(requests), "complete": False})
            if is_migrated(deleter.connection):
                erase_user_spend(deleter, subject)
            erased, kept = _delete(deleter, requests)
            is_complete = scrub(deleter, file, timeout) and empty_wal(deleter, timeout)
            detail.update(requests=len(requests), messages_erased=erased, messages_kept=kept, complete=is_complete)
            with deleter.transaction():
                deleter.update_event(event, detail)
            copies = [f"{copy}, a copy made before an upgrade" for copy in copies_from_upgrades(database)]
            return Erased(len(requests), erased, kept, is_complete, copies)
    finally:
        os.close(file)


def _delete(deleter: Deleter, requests: list[int]) -> tuple[int, int]:
    """Returns how many distinct messages went, and how many stayed."""
    connection = deleter.connection
    connection.execute("CREATE TEMP TABLE theirs (piece INTEGER PRIMARY KEY)")
    for batch in deleter.batches(requests):
        connection.execute(
            f"INSERT OR IGNORE INTO theirs SELECT item.value FROM body, json_each(messages) AS item"
            f" WHERE request {IN_BATCH}",
            (batch,),
        )
        with deleter.transaction():
            deleter.delete_content(batch, "erased")
            connection.execute(f"UPDATE request SET end_user = NULL, client_ip = NULL WHERE seq {IN_BATCH}", (batch,))
            if is_migrated(connection):
                connection.execute(f"UPDATE request SET conversation_id = NULL WHERE seq {IN_BATCH}", (batch,))
    deleted = deleter.sweep_pieces()
    deleter.release_space()
    theirs = set(deleter.ids("SELECT piece FROM theirs"))
    return len(theirs & deleted), len(theirs - deleted)
