"""Removes what one key, user or request said from the log. The rows and their figures stay."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from gateway.audit.end_users import as_end_user, sent_by
from gateway.audit.events import Author
from gateway.audit.layout import layouts
from gateway.audit.readings import ids_of
from gateway.audit.spend import USER_SPEND
from gateway.audit.upkeep import earlier_tool_calls
from gateway.audit.upkeep.batch_files import erase_files
from gateway.audit.upkeep.deletion import Deleter, delete_upgrade_copies, free_space
from gateway.audit.upkeep.later_responses import end_later_responses
from gateway.core.account import user_digest
from gateway.core.jsonio import Json, loads
from gateway.db.connection import Connection, batches
from gateway.db.sqlite.connection import SqliteConnection
from gateway.db.sqlite.scrub import require_pointer_map
from gateway.db.sqlite.wal import Patience

_COLUMNS = {"key": "key_name", "user": "end_user", "request": "id"}
_USERS_PER_TRANSACTION = 200
_FORGET_SENDER = "UPDATE request SET end_user = NULL, client_ip = NULL, conversation_id = NULL WHERE seq IN :seqs"
_REPLAYS = """
    SELECT seq FROM request WHERE replay_of IN (SELECT id FROM request WHERE seq IN :seqs) AND replay_of IS NOT NULL
"""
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
        return as_end_user(self.name) if self.kind == "user" else self.name


class Erased(NamedTuple):
    requests: int
    messages_erased: int
    messages_kept: int  # because other requests hold them too
    is_complete: bool  # otherwise no query finds the text, but a reader has kept its bytes on disk
    copies: list[Path]  # that upgrades had made, now deleted
    not_erased: list[str]  # where the text may still be
    has_lines: bool  # some of it was in the files of batches


def requests_of(db: Connection, subject: Subject, condition: str = "true") -> list[int]:
    name = subject.as_logged
    is_theirs = sent_by(db, name) if subject.kind == "user" else f"{_COLUMNS[subject.kind]} = :{subject.kind}"
    if subject.kind == "request":
        is_theirs = f"({is_theirs} OR cached_from = :request)"  # those are copies of it
    return db.numbers(f"SELECT seq FROM request WHERE {is_theirs} AND {condition}", **{subject.kind: name})


def has_spend(db: Connection, subject: Subject) -> bool:
    """What was counted for users' budgets can outlast their requests."""
    return any(db.rows(f"SELECT 1 {rows} LIMIT 1", **values) for rows, values in _user_spend(db, subject))


def in_other_case(db: Connection, subject: Subject) -> list[str]:
    """The names in the log that differ from the subject's only in letter case."""
    column, wanted = _COLUMNS[subject.kind], subject.as_logged.casefold()
    names = (name for (name,) in db.many_rows(1, f"SELECT DISTINCT {column} FROM request WHERE {column} IS NOT NULL"))
    return sorted({logged for name in names if (logged := Subject(subject.kind, name).as_logged).casefold() == wanted})


def is_unfinished(db: Connection) -> bool:
    """Whether the latest erasure was interrupted, or left bytes on disk. Any erasure finishes that."""
    latest = db.value("SELECT detail FROM event WHERE kind = 'erase' ORDER BY at DESC LIMIT 1")
    return latest is not None and not loads(latest)["complete"]


def erase(db: Connection, subject: Subject, node: str, timeout: float, seal_key: str | None = None) -> Erased:
    """Waits up to `timeout` seconds for readers."""
    deleter, not_erased = Deleter(db, node, seal_key), [_LEFT_BY_POSTGRES]
    if isinstance(db, SqliteConnection):
        require_pointer_map(db)
        not_erased = []
    seqs = requests_of(db, subject)
    # A user's id is itself among what is erased.
    detail: Json = {"by": subject.kind} | ({} if subject.kind == "user" else {subject.kind: subject.name})
    detail["requests"] = len(seqs)
    with db.transaction():
        deleter.note_event("erase", detail | {"complete": False})
    if has_lines := erase_files(db, Author(node, seal_key), subject.kind, subject.as_logged, seqs):
        seqs = requests_of(db, subject)  # with those of lines that began meanwhile
    if subject.kind != "request":
        _erase_user_spend(db, subject)
    if holders := end_later_responses(db, seqs):
        detail["later_responses"] = ids_of(db, holders)
        with db.transaction():
            deleter.note_event("erase", detail | {"complete": False})
    theirs: set[int] = set()
    for batch in _with_replays(deleter, seqs):
        theirs.update(*(layout.messages for layout in layouts(db, batch).values()))
        earlier_tool_calls.add_rows(db, seal_key, batch)
        with db.transaction():
            deleter.delete_content(batch, "erased")
            db.execute(_FORGET_SENDER, seqs=batch)
    deleted = deleter.sweep_pieces()
    erased, kept = len(theirs & deleted), len(theirs - deleted)
    copies = delete_upgrade_copies(db)
    is_complete = free_space(db, Patience(timeout))
    with db.transaction():
        deleter.note_event(
            "erase", detail | {"messages_erased": erased, "messages_kept": kept, "complete": is_complete}
        )
    return Erased(len(seqs), erased, kept, is_complete, copies, not_erased, has_lines)


def _with_replays(deleter: Deleter, seqs: list[int]) -> Iterator[list[int]]:
    """Replays are looked for last, when no more of them can begin."""
    yield from deleter.batches_of_requests(seqs)
    yield from deleter.batches_of_requests(deleter.db.numbers(_REPLAYS, seqs=seqs))


def _erase_user_spend(db: Connection, subject: Subject) -> None:
    """Call it while the requests still name their users, which is how a key's users are found in its team."""
    running = requests_of(db, subject, "user_budgets IS NOT NULL")
    with db.transaction():  # so that they add nothing when they end
        db.execute("UPDATE request SET user_budgets = NULL WHERE seq IN :seqs", seqs=running)
    for rows, values in _user_spend(db, subject):
        with db.transaction():
            db.execute(f"DELETE {rows}", **values)


def _user_spend(db: Connection, subject: Subject) -> list[tuple[str, Json]]:
    """The subject's rows of it, a few at a time: each a query from its FROM on, with its values."""
    table, user = USER_SPEND[db.engine]
    accounts: list[tuple[str, Json]] = []
    if subject.kind == "user":
        # Older rows have an id for each of Claude Code's sessions.
        logged = "SELECT DISTINCT end_user FROM request WHERE seq IN :seqs AND end_user IS NOT NULL"
        names = {subject.as_logged, *(name for (name,) in db.rows(logged, seqs=requests_of(db, subject)))}
        accounts = [("true", {"users": some}) for some in batches([*map(user_digest, names)], _USERS_PER_TRANSACTION)]
    elif subject.kind == "key":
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
    return [(f"FROM {table} WHERE {condition} AND {user} IN :users", values) for condition, values in accounts]
