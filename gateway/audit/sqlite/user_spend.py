"""Deletes what was counted for users' budgets."""

from gateway.audit.record import timestamp
from gateway.audit.sqlite.deletion import IN_BATCH, Deleter
from gateway.audit.sqlite.spend import FORGET_USER_BUDGETS
from gateway.audit.store import Subject
from gateway.core.account import user_digest

_OF_KEY = """
    owner = 'key' AND name = ? OR owner = 'team' AND (name, user) IN (
        SELECT team, user_digest(end_user)
        FROM (SELECT DISTINCT team, end_user FROM request WHERE key_name = ? AND end_user IS NOT NULL)
    )
"""


def delete_past_months(deleter: Deleter) -> None:
    _delete(deleter, "day < ?", timestamp()[:7])


def erase_user_spend(deleter: Deleter, subject: Subject) -> None:
    """Call it while the requests still name their users, which is how a key's users are found in its team."""
    if subject.kind == "user":
        _stop_counting(deleter, "end_user", subject.as_logged)
        _delete(deleter, "user = ?", user_digest(subject.as_logged))
    elif subject.kind == "key":
        deleter.connection.create_function("user_digest", 1, user_digest, deterministic=True)
        _stop_counting(deleter, "key_name", subject.name)
        _delete(deleter, _OF_KEY, subject.name, subject.name)


def _stop_counting(deleter: Deleter, column: str, name: str) -> None:
    """So that a request that is still running adds nothing when it ends."""
    running = deleter.ids(f"SELECT seq FROM request WHERE {column} = ? AND user_budgets IS NOT NULL", name)
    if running:
        with deleter.transaction():
            deleter.connection.executemany(FORGET_USER_BUDGETS, [(seq,) for seq in running])


def _delete(deleter: Deleter, condition: str, *values: str) -> None:
    rows = deleter.ids(f"SELECT id FROM user_spend WHERE {condition}", *values)
    for batch in deleter.batches(rows, size_of_value="0"):
        with deleter.transaction():
            deleter.connection.execute(f"DELETE FROM user_spend WHERE id {IN_BATCH}", (batch,))
