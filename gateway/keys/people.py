"""People, as the identity provider names them, and their sign-ins."""

import time
from collections.abc import Collection
from typing import NamedTuple

from gateway.audit.ownership import TOKEN_KEY
from gateway.audit.record import timestamp
from gateway.config.schema import Sso
from gateway.core.jsonio import dumps, loads
from gateway.db.connection import Connection
from gateway.keys.principal import PersonalKey


class Person(NamedTuple):
    id: str
    groups: tuple[str, ...]  # those of theirs that the file names. With none, they are refused
    team: str | None
    roles: frozenset[str]
    led_teams: tuple[str, ...]  # `team_admin` holds for the team of the group that gives it

    @classmethod
    def of(cls, id: str, claimed_groups: Collection[str], sso: Sso) -> "Person":
        groups = {name: group for name, group in sso.groups.items() if name in claimed_groups}
        team = next((group.team for group in groups.values() if group.team), None)
        roles = frozenset(role for group in groups.values() for role in group.roles)
        led_teams = (group.team for group in groups.values() if group.team and "team_admin" in group.roles)
        return cls(id, tuple(groups), team, roles, tuple(dict.fromkeys(led_teams)))

    @property
    def token_key(self) -> PersonalKey:
        return PersonalKey(name=TOKEN_KEY, team=self.team, owner=self.id)


def add_sign_in(db: Connection, person: Person, cookie_digest: str, seconds: float) -> None:
    """Their other sign-ins get these groups too."""
    groups = dumps(person.groups).decode()
    with db.transaction("keys"):
        db.execute("UPDATE sign_in SET in_groups = :groups WHERE person = :person", groups=groups, person=person.id)
        db.insert("sign_in", [(cookie_digest, person.id, groups, timestamp(time.time() + seconds))])


def signed_in(db: Connection, cookie_digest: str, sso: Sso) -> Person | None:
    """Their team and roles are those that the file gives their groups now."""
    query = "SELECT person, in_groups FROM sign_in WHERE cookie_digest = :digest AND ends_at > :now"
    people = (Person.of(id, loads(groups), sso) for id, groups in db.rows(query, digest=cookie_digest, now=timestamp()))
    return next((person for person in people if person.groups), None)


def count_sign_ins(db: Connection, person: str) -> int:
    return int(db.value("SELECT count(*) FROM sign_in WHERE person = :person", person=person))


def end_sign_ins(db: Connection, cookie_digests: list[str]) -> None:
    theirs = "FROM sign_in WHERE cookie_digest IN :digests"
    if db.rows(f"SELECT 1 {theirs}", digests=cookie_digests):  # an invented cookie must not keep writers waiting
        with db.transaction("keys"):
            db.execute(f"DELETE {theirs}", digests=cookie_digests)


def end_sign_ins_of(db: Connection, person: str) -> None:
    with db.transaction("keys"):
        db.execute("DELETE FROM sign_in WHERE person = :person", person=person)
