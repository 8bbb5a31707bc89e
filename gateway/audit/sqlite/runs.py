"""Tells a dead gateway's unfinished rows from a living one's, since two can share a database during a restart.

Each gateway holds a lock on a file of its own. The system lets go of it however the process ends.
"""

import fcntl
import os
import sqlite3
from pathlib import Path
from typing import NamedTuple

from gateway.audit.record import INTERRUPTION, timestamp
from gateway.audit.sqlite.database import is_migrated, transaction
from gateway.audit.sqlite.files import beside
from gateway.audit.sqlite.spend import ADD_KEY_SPEND, ADD_TEAM_SPEND, ADD_USER_SPEND, FORGET_USER_BUDGETS
from gateway.audit.store import Spend
from gateway.core.account import Account
from gateway.core.jsonio import loads

# gateway/audit/seal/judging.py accepts exactly these changes to a row, and no other, without the writer's tag.
_NAME_LAST_UPSTREAM = """
    UPDATE request SET (upstream, upstream_model) = (
        SELECT attempt.upstream, attempt.upstream_model FROM attempt WHERE request = seq ORDER BY number DESC
    ) WHERE seq = ?
"""
_CHARGE_ATTEMPTS = """
    UPDATE request SET
        cost = (SELECT sum(attempt.cost) FROM attempt WHERE request = seq),
        (prompt_tokens, usage_estimated) = (
            SELECT attempt.prompt_tokens, 1 FROM attempt
            WHERE request = seq AND attempt.prompt_tokens IS NOT NULL ORDER BY number DESC
        )
    WHERE seq = ? AND outcome = 'running'
    RETURNING substr(started_at, 1, 10), key_name, team, user_budgets, cost
"""


class Interrupted(NamedTuple):
    requests: int
    spend: list[Spend]


class Run:
    def __init__(self, connection: sqlite3.Connection, database: Path) -> None:
        with transaction(connection):
            (self.id,) = connection.execute(
                "INSERT INTO run (started_at) VALUES (?) RETURNING id", (timestamp(),)
            ).fetchall()[0]
            self._path = _lock_path(database, self.id)
            self._lock = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX)

    def end(self) -> None:
        self._path.unlink(missing_ok=True)
        os.close(self._lock)


def close_dead_runs(connection: sqlite3.Connection, database: Path) -> Interrupted:
    """Mark what dead gateways left `running` as `interrupted`, and charge it what its attempts are known to cost."""
    interrupted, spend = 0, []
    for run, started_at in connection.execute("SELECT id, started_at FROM run").fetchall():
        path = _lock_path(database, run)
        if _is_locked(path):
            continue
        # Found before the write lock is taken. The day's margin allows for a clock that was set back.
        unfinished = connection.execute(
            "SELECT :reason, seq FROM request"
            " WHERE started_at >= datetime(:since, '-1 day') AND run = :run AND outcome = 'running'",
            {"reason": INTERRUPTION, "since": started_at, "run": run},
        ).fetchall()
        with transaction(connection):
            spend += _charge(connection, [seq for _, seq in unfinished])
            mark = "SET outcome = 'interrupted', error = ? WHERE outcome = 'running'"
            connection.executemany(_NAME_LAST_UPSTREAM, [(seq,) for _, seq in unfinished])
            connection.executemany(f"UPDATE request {mark} AND seq = ?", unfinished)
            connection.executemany(f"UPDATE attempt {mark} AND request = ?", unfinished)
            connection.execute("DELETE FROM run WHERE id = ?", (run,))
        path.unlink(missing_ok=True)
        interrupted += len(unfinished)
    return Interrupted(interrupted, spend)


def living_runs(connection: sqlite3.Connection, database: Path) -> list[int]:
    runs = connection.execute("SELECT id FROM run").fetchall()
    return [run for (run,) in runs if _is_locked(_lock_path(database, run))]


def _charge(connection: sqlite3.Connection, requests: list[int]) -> list[Spend]:
    if not is_migrated(connection):
        return []
    spend = []
    for seq in requests:
        for day, key_name, team, user_budgets, cost in connection.execute(_CHARGE_ATTEMPTS, (seq,)).fetchall():
            if cost and key_name:
                connection.execute(ADD_KEY_SPEND, (day, key_name, cost))
                spend.append(Spend(day, Account("key", key_name), cost))
            if cost and team:
                connection.execute(ADD_TEAM_SPEND, (day, team, cost))
                spend.append(Spend(day, Account("team", team), cost))
            if cost and user_budgets:
                connection.execute(ADD_USER_SPEND, (seq,))
                spend += [Spend(day, Account(*account), cost) for account in loads(user_budgets)]
        connection.execute(FORGET_USER_BUDGETS, (seq,))
    return spend


def _lock_path(database: Path, run: int) -> Path:
    return beside(database, f"-run{run}")


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False
