"""Removes what one key, user or request said from the log. The rows and their figures stay."""

from typing import Literal, NamedTuple

from gateway.audit.layout import layouts
from gateway.audit.record import LABEL_LENGTH
from gateway.audit.spend import USER_SPEND
from gateway.audit.upkeep.deletion import Deleter
from gateway.core.account import user_digest
from gateway.core.jsonio import Json
from gateway.db.connection import Connection, batches
from gateway.db.sqlite.connection import SqliteConnection
from gateway.db.sqlite.copies import copies_from_upgrades
from gateway.db.sqlite.scrub import require_pointer_map

_COLUMNS = {"key": "key_name", "user": "end_user", "request": "id"}
_USERS_PER_TRANSACTION = 200
_FORGET_SENDER = "UPDATE request SET end_user = NULL, client_ip = NULL, conversation_id = NULL WHERE seq IN :seqs"
_LEFT_BY_POSTGRES = (
    "the bytes that PostgreSQL leaves in its data files, WAL, replicas and backups, where no query finds them."
    " docs/guides/postgresql.md says how to clear them"
)


class Subject(NamedTuple):
    """Whose requests are erased."""

    kind: Literal["key", "user", "request"]
    name: str

    @property
    def as_logged(self) -> str:
        return self.name[:LABEL_LENGTH] if self.kind == "user" else self.name


class Erased(NamedTuple):
    requests: int
    messages_erased: int
    messages_kept: int  # because other requests hold them too
    is_complete: bool  # otherwise no query finds the text, but a reader has kept its bytes on disk
    not_erased: list[str]  # where the text may still be


def requests_of(db: Connection, subject: Subject, condition: str = "true") -> list[int]:
    query = f"SELECT seq FROM request WHERE {_COLUMNS[subject.kind]} = :name AND {condition}"
    return db.numbers(query, name=subject.as_logged)


def erase(db: Connection, subject: Subject, node: str, timeout: float, seal_key: str | None = None) -> Erased:
    """Waits up to `timeout` seconds for readers. Not for a process that has the log open in another way."""
    deleter, not_erased = Deleter(db, node, seal_key), [_LEFT_BY_POSTGRES]
    if isinstance(db, SqliteConnection):
        require_pointer_map(db)
        not_erased = [f"{copy}, a copy made before an upgrade" for copy in copies_from_upgrades(db.path)]
    seqs = requests_of(db, subject)
    # A user's id is itself among what is erased.
    detail: Json = {"by": subject.kind} | ({} if subject.kind == "user" else {subject.kind: subject.name})
    detail["requests"] = len(seqs)
    with db.transaction():
        deleter.note_event("erase", detail | {"complete": False})
    if subject.kind != "request":
        _erase_user_spend(db, subject)
    theirs: set[int] = set()
    for batch in deleter.batches_of_requests(seqs):
        theirs.update(*(layout.messages for layout in layouts(db, batch).values()))
        with db.transaction():
            deleter.delete_content(batch, "erased")
            db.execute(_FORGET_SENDER, seqs=batch)
    deleted = deleter.sweep_pieces()
    erased, kept = len(theirs & deleted), len(theirs - deleted)
    is_complete = deleter.free_space(timeout, scrubs=True)
    with db.transaction():
        deleter.note_event(
            "erase", detail | {"messages_erased": erased, "messages_kept": kept, "complete": is_complete}
        )
    return Erased(len(seqs), erased, kept, is_complete, not_erased)


def _erase_user_spend(db: Connection, subject: Subject) -> None:
    """Call it while the requests still name their users, which is how a key's users are found in its team."""
    running = requests_of(db, subject, "user_budgets IS NOT NULL")
    with db.transaction():  # so that they add nothing when they end
        db.execute("UPDATE request SET user_budgets = NULL WHERE seq IN :seqs", seqs=running)
    table, user = USER_SPEND[db.engine]
    accounts: list[tuple[str, Json]]
    if subject.kind == "user":
        accounts = [("true", {"users": [user_digest(subject.as_logged)]})]
    else:
        of_key = f"SELECT DISTINCT {user} FROM {table} WHERE owner = 'key' AND name = :key AND {user} <> ''"
        users = {("key", subject.name): [digest for (digest,) in db.rows(of_key, key=subject.name)]}
        in_teams = "SELECT DISTINCT team, end_user FROM request WHERE key_name = :key AND end_user IS NOT NULL"
        for team, end_user in db.rows(in_teams, key=subject.name):
            users.setdefault(("team", team), []).append(user_digest(end_user))
        accounts = [
            ("owner = :owner AND name = :name", {"owner": owner, "name": name, "users": some})
            for (owner, name), digests in users.items()
            for some in batches(digests, _USERS_PER_TRANSACTION)
            if name
        ]
    for condition, values in accounts:
        with db.transaction():
            db.execute(f"DELETE FROM {table} WHERE {condition} AND {user} IN :users", **values)
