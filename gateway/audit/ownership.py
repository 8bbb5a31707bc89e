"""Whose a row is. Each test comes twice: for a row in hand, and as SQL for any table with the columns of `request`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gateway.core.jsonio import Json

TOKEN_KEY = "sso"  # the `key_name` of a call with a provider's token
PERSONAL_KEY_PREFIX = "sso."
_IS_PERSONAL = f"substr(key_name, 1, {len(PERSONAL_KEY_PREFIX)}) IN ('{TOKEN_KEY}', '{PERSONAL_KEY_PREFIX}')"

Row = Mapping[str, Any]


def is_personal(key_name: str | None) -> bool:
    """Whether the `end_user` beside it is a person who signed in, and not a name that a client gave."""
    return key_name is not None and (key_name == TOKEN_KEY or key_name.startswith(PERSONAL_KEY_PREFIX))


class Owner(NamedTuple):
    """A key, or a person with all their keys and tokens. With neither, it is whoever calls a gateway without keys.

    Store `key_name`, `end_user` and `started_at` with a thing, as its request has them, and ask here whose it is.
    """

    key_name: str | None = None
    person: str | None = None
    since: str | None = None  # the secret is from a rotation that does not open what is older than this

    @classmethod
    def of(cls, key_name: str | None, end_user: str | None) -> "Owner":
        """Of the row that has these."""
        return cls(person=end_user) if end_user and is_personal(key_name) else cls(key_name)

    def owns(self, row: Row) -> bool:
        if self.since and row["started_at"] < self.since:
            return False
        if self.person:
            return is_personal(row["key_name"]) and row["end_user"] == self.person
        return bool(row["key_name"] == self.key_name)

    def condition(self) -> tuple[str, Json]:
        where = f"end_user = :owner AND {_IS_PERSONAL}" if self.person else "key_name IS NOT DISTINCT FROM :owner"
        values = {"owner": self.person or self.key_name}
        if self.since:
            return f"({where} AND started_at >= :owner_since)", values | {"owner_since": self.since}
        return f"({where})", values


class Scope(NamedTuple):
    """All rows, or those of some teams and of one owner."""

    is_all: bool = False
    teams: tuple[str, ...] = ()
    owner: Owner | None = None

    def has(self, row: Row) -> bool:
        return self.has_team(row["team"]) or (self.owner is not None and self.owner.owns(row))

    def has_team(self, team: str | None) -> bool:
        return self.is_all or team in self.teams

    def condition(self) -> tuple[str, Json]:
        if self.is_all:
            return "true", {}
        owned, values = self.owner.condition() if self.owner else ("false", {})
        if self.teams:
            return f"(team IN :scope_teams OR {owned})", values | {"scope_teams": list(self.teams)}
        return owned, values


EVERYTHING, NOTHING = Scope(is_all=True), Scope()
