"""Ends the requests that dead gateways left running. A *run* is one gateway's life, from its start to its stop."""

from typing import NamedTuple

from gateway.audit.record import INTERRUPTION
from gateway.audit.spend import ADD_KEY_SPEND, ADD_TEAM_SPEND, ADD_USER_SPEND, FORGET_USER_BUDGETS, Spend
from gateway.core.account import Account
from gateway.core.jsonio import loads
from gateway.db.connection import Connection
from gateway.db.sqlite.connection import SqliteConnection
from gateway.db.sqlite.files import is_locked, run_lock_path

# The day's margin allows for a clock that was set back.
_UNFINISHED = """
    SELECT seq FROM request WHERE started_at >= datetime(:since, '-1 day') AND run = :run AND outcome = 'running'
"""
# gateway/audit/seal/judging.py accepts exactly these changes to a row, and no other, without the writer's tag.
_INTERRUPT = """
    UPDATE request SET
        outcome = 'interrupted', error = :reason,
        cost = (SELECT sum(attempt.cost) FROM attempt WHERE request = seq),
        cost_source = (
            SELECT attempt.cost_source FROM attempt WHERE request = seq AND attempt.cost IS NOT NULL
            ORDER BY number DESC
        ),
        (upstream, upstream_model) = (
            SELECT attempt.upstream, attempt.upstream_model FROM attempt WHERE request = seq ORDER BY number DESC
        ),
        (prompt_tokens, usage_estimated) = (
            SELECT attempt.prompt_tokens, 1 FROM attempt
            WHERE request = seq AND attempt.prompt_tokens IS NOT NULL ORDER BY number DESC
        )
    WHERE seq IN :seqs AND outcome = 'running'
    RETURNING seq, substr(started_at, 1, 10), key_name, team, user_budgets, cost
"""
_INTERRUPT_ATTEMPTS = """
    UPDATE attempt SET outcome = 'interrupted', error = :reason WHERE request IN :seqs AND outcome = 'running'
"""


class Interrupted(NamedTuple):
    requests: int
    spend: list[Spend]  # that a gateway must add to what it counts in memory


def close_dead_runs(db: Connection) -> Interrupted:
    """Mark what they left `running` as `interrupted`, and charge it what its attempts are known to cost."""
    interrupted, spend = 0, []
    if not isinstance(db, SqliteConnection):
        while db.value("SELECT EXISTS (SELECT FROM run WHERE renewed_at < now() - lease_length())"):
            with db.transaction():
                count = db.value("SELECT end_a_dead_run()")
            if count is None:  # it is spared, since the database was away
                break
            interrupted += count
        return Interrupted(interrupted, [])
    for run, started_at in db.rows("SELECT id, started_at FROM run"):
        path = run_lock_path(db.path, run)
        if is_locked(path):
            continue
        seqs = db.numbers(_UNFINISHED, since=started_at, run=run)  # before the write lock is taken
        with db.write_lock():
            for ended in db.rows(_INTERRUPT, seqs=seqs, reason=INTERRUPTION):
                spend += _charge(db, *ended)
            db.execute(_INTERRUPT_ATTEMPTS, seqs=seqs, reason=INTERRUPTION)
            db.execute("DELETE FROM run WHERE id = :run", run=run)
        path.unlink(missing_ok=True)
        interrupted += len(seqs)
    return Interrupted(interrupted, spend)


def _charge(
    db: SqliteConnection, seq: int, day: str, key_name: str, team: str, user_budgets: str, cost: float
) -> list[Spend]:
    accounts = []
    if cost and key_name:
        db.driver.execute(ADD_KEY_SPEND, (day, key_name, cost))
        accounts.append(Account("key", key_name))
    if cost and team:
        db.driver.execute(ADD_TEAM_SPEND, (day, team, cost))
        accounts.append(Account("team", team))
    if cost and user_budgets:
        db.driver.execute(ADD_USER_SPEND, (seq,))
        accounts += [Account(*account) for account in loads(user_budgets)]
    db.driver.execute(FORGET_USER_BUDGETS, (seq,))
    return [Spend(day, account, cost) for account in accounts]
