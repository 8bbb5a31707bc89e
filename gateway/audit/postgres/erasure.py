"""Removes what one key, user or request said from the log. The rows and their figures stay."""

from gateway.audit.postgres.deletion import Deleter
from gateway.audit.postgres.session import BlockingSession
from gateway.audit.postgres.values import storable
from gateway.audit.store import Erased, Subject
from gateway.core.account import user_digest
from gateway.core.jsonio import Json

_COLUMNS = {"key": "key_name", "user": "end_user", "request": "id"}
_BYTES_REMAIN = (
    "the bytes that PostgreSQL leaves in its data files, WAL, replicas and backups, where no query finds them."
    " docs/guides/postgresql.md says how to clear them"
)
_MESSAGES = "SELECT DISTINCT unnest(pieces[first_message:last_message]) FROM body WHERE request = ANY ($1)"
_FORGET_SENDER = "UPDATE request SET end_user = NULL, client_ip = NULL, conversation_id = NULL WHERE seq = ANY ($1)"
_USERS_IN_TEAMS = """
    SELECT DISTINCT team, end_user FROM request WHERE key_name = $1 AND team IS NOT NULL AND end_user IS NOT NULL
"""
_DELETE_SPEND_OF_KEY = """
    DELETE FROM spend WHERE user_digest <> '' AND (
        owner = 'key' AND name = $1
        OR owner = 'team' AND (name, user_digest) IN (SELECT * FROM unnest($2::text[], $3::text[]))
    )
"""


def count_requests(session: BlockingSession, subject: Subject) -> int:
    query = f"SELECT count(*) FROM request WHERE {_COLUMNS[subject.kind]} = $1"
    return int(session.value(query, storable(subject.as_logged)))


def erase(deleter: Deleter, subject: Subject, node: str) -> Erased:
    session = deleter.session
    requests = deleter.ids(f"SELECT seq FROM request WHERE {_COLUMNS[subject.kind]} = $1", storable(subject.as_logged))
    # A user's id is itself among what is erased.
    detail: Json = {"by": subject.kind} | ({} if subject.kind == "user" else {subject.kind: subject.name})
    with deleter.transaction():
        event = deleter.add_event(node, "erase", {**detail, "requests": len(requests), "complete": False})
    if subject.kind != "request":
        _erase_user_spend(deleter, subject)
    theirs: set[int] = set()
    for batch in deleter.batches(requests):
        theirs.update(deleter.ids(_MESSAGES, batch))
        with deleter.transaction():
            deleter.delete_content(batch, "erased")
            session.execute(_FORGET_SENDER, batch)
    deleter.sweep_pieces()
    kept = session.value("SELECT count(*) FROM piece WHERE id = ANY ($1)", list(theirs))
    erased = len(theirs) - kept
    detail.update(requests=len(requests), messages_erased=erased, messages_kept=kept, complete=True)
    with deleter.transaction():
        deleter.update_event(event, detail)
    return Erased(len(requests), erased, kept, True, [_BYTES_REMAIN])


def _erase_user_spend(deleter: Deleter, subject: Subject) -> None:
    """Call it while the requests still name their users, which is how a key's users are found in its team."""
    session, name = deleter.session, storable(subject.as_logged)
    # So that a request that is still running adds nothing when it ends.
    counted = deleter.ids(f"SELECT seq FROM request WHERE {_COLUMNS[subject.kind]} = $1 AND user_budgets NOTNULL", name)
    users = session.rows(_USERS_IN_TEAMS, name) if subject.kind == "key" else []
    teams, digests = [team for team, _ in users], [user_digest(user) for _, user in users]
    with deleter.transaction():
        session.execute("UPDATE request SET user_budgets = NULL WHERE seq = ANY ($1)", counted)
        if subject.kind == "key":
            deleter.delete(_DELETE_SPEND_OF_KEY, name, teams, digests)
        else:
            deleter.delete("DELETE FROM spend WHERE user_digest = $1", user_digest(subject.as_logged))
