"""Who may see and change what. Every page and route asks a `Viewer`, and holds no rule of its own.

    figures and rows    pass `viewer.rows` to the query, or ask `viewer.rows.has(row)`
    content             show it only `if viewer.reads(WHAT, row)`, in work that is given to `Readings.read`
    keys, cancelling    `viewer.controls`

tests/e2e/keys/test_roles.py walks every route with every role.
"""

from collections.abc import Iterable

from gateway.audit.ownership import EVERYTHING, NOTHING, Owner, Row, Scope
from gateway.audit.reading.filters import Filters
from gateway.audit.readings import What
from gateway.core.errors import ApiError
from gateway.keys.people import Person
from gateway.keys.principal import Principal

_SEE_ALL_ROWS = ("viewer", "auditor", "operator", "admin")
_READ_ALL_CONTENT = ("auditor", "admin")
_CONTROL_ALL = ("operator", "admin")


class Viewer:
    """It lasts for one page or reply, since it notes what that shows."""

    def __init__(self, name: str | None, owner: Owner, roles: Iterable[str], led_teams: Iterable[str] = ()) -> None:
        """`led_teams` are those whose `team_admin` they are."""
        self.name = name  # of the key or the person; None on a gateway without keys
        self.person: Person | None = None  # who has signed in, where it is not a key
        self.roles = frozenset(roles)
        self.shown: dict[What, list[str]] = {}  # the ids of others' requests whose content is about to be
        self._own = Scope(owner=owner) if owner.person else NOTHING
        teams = tuple(led_teams)
        self.rows = EVERYTHING if self._has_any(_SEE_ALL_ROWS) else self._own._replace(teams=teams)
        self.content = EVERYTHING if self._has_any(_READ_ALL_CONTENT) else self._own
        self.controls = EVERYTHING if self._has_any(_CONTROL_ALL) else Scope(teams=teams, owner=owner)

    @classmethod
    def of(cls, principal: Principal) -> "Viewer":
        key, owner = principal.key, principal.owner._replace(since=None)
        if key is None:
            return cls(None, owner, ["admin"])
        led_teams = [key.team] if key.team and "team_admin" in key.roles else []
        return cls(principal.person or key.name, owner, key.roles, led_teams)

    @classmethod
    def of_person(cls, person: Person) -> "Viewer":
        viewer = cls(person.id, Owner(person=person.id), person.roles, person.led_teams)
        viewer.person = person
        return viewer

    @property
    def opens_pages(self) -> bool:
        """For a key. A person's sign-in always does, and their keys and tokens never do."""
        return self._has_any((*_SEE_ALL_ROWS, "team_admin"))

    @property
    def may_search(self) -> bool:
        return self.content != NOTHING

    @property
    def manages_keys(self) -> bool:
        return self.controls.is_all or bool(self.controls.teams)

    def reads(self, what: What, row: Row, request_id: str | None = None) -> bool:
        """Whether they may have this request's content. Unless it is their own, a yes is noted as a reading."""
        if not self.content.has(row):
            return False
        if not self._own.has(row):
            self.shown.setdefault(what, []).append(request_id or row["id"])
        return True

    def narrowed(self, filters: Filters) -> Filters:
        """A search covers only what they may read, since what it finds tells what a prompt says."""
        if not filters.text:
            return filters._replace(scope=self.rows)
        if not self.may_search:
            raise role_required(*_READ_ALL_CONTENT)
        if self.content.is_all:
            self.shown.setdefault("search", [])  # even finding nothing tells something
        return filters._replace(scope=self.content)

    def withhold_others_content(self) -> None:
        self.content, self.shown = self._own, {}

    def require_content(self, what: What, row: Row) -> None:
        if not self.reads(what, row):
            raise role_required(*_READ_ALL_CONTENT)

    def require_all_content(self) -> None:
        self._require_any(_READ_ALL_CONTENT)

    def require_all_rows(self) -> None:
        self._require_any(_SEE_ALL_ROWS)

    def require_keys(self) -> None:
        self._require_any(("team_admin", *_CONTROL_ALL))

    def require_metrics(self) -> None:
        self._require_any(("metrics", "admin"))

    def _has_any(self, roles: tuple[str, ...]) -> bool:
        return not self.roles.isdisjoint(roles)

    def _require_any(self, roles: tuple[str, ...]) -> None:
        if not self._has_any(roles):
            raise role_required(*roles)


def role_required(*roles: str) -> ApiError:
    return ApiError(403, f"This needs the {' or '.join(f'`{role}`' for role in roles)} role", "role_required")
