"""The keys that are made at run time, and what any key has done, in the log's database."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gateway.audit.events import add_event_now
from gateway.audit.spend import SPEND, first_counted_day, period_starts
from gateway.core.jsonio import Json, dumps, loads
from gateway.db.connection import ByEngine, Connection

_SELECT = "SELECT name, rules, secrets, created_at, revoked_at, revision FROM managed_key"
_IS_USE = "status IS DISTINCT FROM 401"
# The latest request of each key, among those that `key_use` may not have noted.
_RECENT_USES = ByEngine(
    sqlite=f"""
        SELECT key_name, max(started_at) AS at FROM request
        WHERE seq > (SELECT seq FROM key_use_noted) AND {_IS_USE} GROUP BY 1
    """,
    # The recursion hops through the index from one key to the next, so it reads two entries for each.
    postgres=f"""
        WITH RECURSIVE used (name) AS (
            SELECT min(key_name) FROM request WHERE {_IS_USE}
            UNION ALL SELECT (SELECT min(key_name) FROM request WHERE {_IS_USE} AND key_name > name)
            FROM used WHERE name IS NOT NULL
        )
        SELECT name AS key_name, (SELECT max(started_at) FROM request WHERE {_IS_USE} AND key_name = name) AS at
        FROM used
    """,
)


class Secret(NamedTuple):
    digest: str
    ends_at: float | None = None  # in seconds since the epoch; None until a rotation replaces it
    since: str | None = None  # as in `Owner`


class StoredKey(NamedTuple):
    """It is never deleted, so that its name stays taken and its secret is refused by name."""

    name: str
    rules: Json  # as the file would have them, and validated
    secrets: tuple[Secret, ...]  # newest first
    created_at: str
    revoked_at: str | None = None
    # Set by `KeyStore.change`: above that of every earlier change, to any key. It follows the clock, so that a database
    # that has lost its last changes does not give their numbers again.
    revision: int = 0

    def is_undone_in(self, present: "StoredKey | None") -> bool:
        """Whether the database, which once had this, has gone back on it. A revocation stands whichever has it."""
        if present is None:
            return True
        return not present.revoked_at and (bool(self.revoked_at) or present.revision < self.revision)


class KeyChange(NamedTuple):
    key: StoredKey
    event: Json | None  # the detail of its `key` event


class KeyActivity(NamedTuple):
    last_used: str | None = None  # when its latest request started, leaving out those refused with 401
    spent_today: float = 0
    spent_this_week: float = 0
    spent_this_month: float = 0


def keys_changed_since(db: Connection, revision: int) -> list[StoredKey]:
    """Oldest change first; 0 gives every key. The cost does not depend on how many keys are unchanged."""
    return _select(db, "revision > :revision ORDER BY revision", revision=revision)


def keys_changed_after(db: Connection, newest: StoredKey | None) -> list[StoredKey] | None:
    """None where that change is no longer there, so that the database may have lost others too."""
    if newest is None:
        return keys_changed_since(db, 0)
    changed = keys_changed_since(db, newest.revision - 1)
    return changed[1:] if changed[:1] == [newest] else None


def key_activity(db: Connection) -> dict[str, KeyActivity]:
    """By the key's name. A key that was never used is left out."""
    starts = period_starts()
    by_period = ", ".join(f"coalesce(sum(cost) FILTER (WHERE day >= :{period}), 0)" for period in starts)
    spend = f"""
        SELECT name, {by_period} FROM {db.spell(SPEND)}
        WHERE owner = 'key' AND user_digest = '' AND day >= :first GROUP BY 1
    """
    with db.snapshot():
        spent = {name: sums for name, *sums in db.rows(spend, first=first_counted_day(), **starts)}
        used = dict(db.rows(f"SELECT key_name, max(at) FROM {_uses(db)} WHERE key_name IS NOT NULL GROUP BY 1"))
    return {name: KeyActivity(used.get(name), *spent.get(name, ())) for name in used.keys() | spent.keys()}


def key_history(db: Connection, name: str, limit: int) -> list[Json]:
    """The details of its latest `key` events, each with `at`, newest first."""
    query = (
        "SELECT at, detail FROM event WHERE kind = 'key' AND strpos(detail, :part) > 0 ORDER BY at DESC LIMIT :limit"
    )
    rows = db.rows(query, part=f'"key":{dumps(name).decode()}', limit=limit)
    return [loads(detail) | {"at": at} for at, detail in rows]


def note_key_use(db: Connection, name: str, at: str) -> None:
    later = "ON CONFLICT (key_name) DO UPDATE SET at = greatest(key_use.at, excluded.at)"
    with db.transaction("events"):
        db.execute(f"INSERT INTO key_use VALUES (:name, :at) {later}", name=name, at=at)


class KeyStore:
    def __init__(self, db: Connection, seal_key: str | None = None) -> None:
        self._db = db
        self._seal_key = seal_key

    def keys_of(self, person: str) -> list[StoredKey]:
        named = _select(self._db, "strpos(rules, :owner) > 0 ORDER BY created_at", owner=dumps(person).decode())
        return [key for key in named if key.rules.get("owner") == person]

    def has_history(self, name: str) -> bool:
        """Whether the log has a request or any spend under this name."""
        query = f"""
            SELECT 1 FROM {self._db.spell(SPEND)} WHERE owner = 'key' AND name = :name AND user_digest = ''
            UNION ALL SELECT 1 FROM {_uses(self._db)} WHERE key_name = :name LIMIT 1
        """
        return bool(self._db.rows(query, name=name))

    def change(self, name: str, decide: Callable[[StoredKey | None], KeyChange], node: str) -> StoredKey:
        """Store what `decide` makes of the present key, with its event. If `decide` raises, nothing is stored.

        No lock is held while it decides, since the process could freeze. If another change is first, it decides again.
        """
        db = self._db
        while True:
            present = _select(db, "name = :name", name=name)
            key, detail = decide(present[0] if present else None)
            with db.transaction("keys"):
                if _select(db, "name = :name", name=name) == present:
                    following = db.value("SELECT coalesce(max(revision), 0) + 1 FROM managed_key")
                    key = key._replace(revision=max(following, time.time_ns() // 1000))
                    db.execute("DELETE FROM managed_key WHERE name = :name", name=name)
                    db.insert("managed_key", [(name, dumps(key.rules).decode(), dumps(key.secrets).decode(), *key[3:])])
                    if detail:
                        add_event_now(db, node, self._seal_key, "key", detail)
                    if db.engine == "postgres" and present and _sign_in_rules(present[0]) != _sign_in_rules(key):
                        db.execute("DELETE FROM dashboard_session WHERE key_name = :name", name=name)
                    return key

    def restore(self, known: StoredKey, node: str) -> None:
        """Store again what the database has lost, unless another gateway has."""

        def decide(present: StoredKey | None) -> KeyChange:
            if not known.is_undone_in(present):
                raise _Restored
            return KeyChange(known, {"action": "restore", "key": known.name, "revoked": bool(known.revoked_at)})

        with suppress(_Restored):
            self.change(known.name, decide, node)


class _Restored(Exception):
    pass


def _sign_in_rules(key: StoredKey) -> list[object]:
    """A change to this could bring back sign-ins that had ended, unseen by any gateway."""
    return [key.rules.get(rule) for rule in ("enabled", "expires", "roles", "team")]


def _uses(db: Connection) -> str:
    return f"(SELECT key_name, at FROM key_use UNION ALL SELECT * FROM ({db.spell(_RECENT_USES)}) AS recent) AS uses"


def _select(db: Connection, condition: str, **values: object) -> list[StoredKey]:
    return [
        StoredKey(name, loads(rules), tuple(Secret(*secret) for secret in loads(secrets)), *rest)
        for name, rules, secrets, *rest in db.rows(f"{_SELECT} WHERE {condition}", **values)
    ]
