"""Making, changing, rotating and revoking managed keys: the same for the commands, the admin API and the dashboard."""

import secrets
import time
from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

from gateway.audit.ownership import EVERYTHING, PERSONAL_KEY_PREFIX, Scope, is_personal
from gateway.audit.record import timestamp
from gateway.config.schema import Config, Key, Team, key_digest
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.keys.keyring import keeps_content
from gateway.keys.rules import SECRET_SETTINGS, Nodes, nodes_of_json, read_rules, refusal, require_rule
from gateway.keys.store import KeyChange, KeyStore, Secret, StoredKey
from gateway.keys.viewer import Viewer, role_required

# Whoever steals an admin key must not be able to make another, or to change whether a key's prompts are logged.
# A new key may join any team of the file, though, and so has that team's `bodies`.
COMMAND_ONLY_RULES = ("roles", "bodies")
_MAX_NAME_LENGTH = 100
_MAX_GRACE_SECONDS = 366 * 86400
_ENDED_SECRETS_KEPT = 10  # so that a client which still sends one is logged under the key's name


class Author(NamedTuple):
    name: str | None  # of the key, the person or the system's user
    via: Literal["command", "api", "dashboard"]
    controls: Scope = EVERYTHING
    reads_content: bool = True

    @classmethod
    def of(cls, viewer: Viewer, via: Literal["api", "dashboard"]) -> "Author":
        viewer.require_keys()
        return cls(viewer.name, via, viewer.controls, viewer.content.is_all)


class Edited(NamedTuple):
    stored: StoredKey
    secret: str | None = None  # a new one, which is never known again


def new_secret() -> str:
    return f"sk-gw-{secrets.token_urlsafe(32)}"


class KeyEditor:
    """Its methods block, and refuse with an `ApiError`. With `revision`, a key that has changed since is refused."""

    def __init__(self, store: KeyStore, config: Config, node: str, author: Author) -> None:
        self._store = store
        self._config = config
        self._node = node
        self._author = author

    def add(self, name: str, nodes: Nodes, reuses_name: bool = False) -> Edited:
        """`reuses_name` accepts the log and spend of a revoked or removed key of this name."""
        if not self._config.managed_keys:
            raise ApiError(404, "Keys can be made only with `managed_keys: true` in the file", "unknown_route")
        self._check_name(name)
        self._check_permitted(nodes)
        if "team" not in nodes and len(teams := self._author.controls.teams) == 1:
            nodes = nodes | nodes_of_json({"team": teams[0]})
        self._check_team(nodes["team"].value if "team" in nodes else None)
        rules, secret = read_rules(nodes, self._config), new_secret()
        self._check_within_team(rules, {})
        has_history = self._store.has_history(name)

        def decide(former: StoredKey | None) -> KeyChange:
            if former and not former.revoked_at:
                raise ApiError(409, f"There is a key '{name}' already", "key_exists")
            if (former or has_history) and not reuses_name:
                raise ApiError(
                    409,
                    f"A {'revoked' if former else 'former'} key had the name '{name}', and a new one would inherit its"
                    " log and spend. Choose another name, or use `gateway key add --reuse-name`",
                    "key_exists",
                )
            key = StoredKey(name, rules, renewed_secrets(former.secrets if former else (), secret), timestamp())
            return self._noted("add", key, {"rules": rules, "reused_name": bool(former or has_history)})

        return Edited(self._store.change(name, decide, self._node), secret)

    def set(self, name: str, nodes: Nodes, removed: Collection[str], revision: int | None = None) -> Edited:
        """Each rule that is named is replaced whole, and the others stay."""
        named = {*nodes, *removed}
        self._check_permitted(named)
        for rule in removed:
            require_rule(rule)
        if not named:
            raise refusal("Name at least one rule to change")
        if "team" in named:
            self._check_team(nodes["team"].value if "team" in nodes else None)
        given = read_rules(nodes, self._config)

        def change(key: StoredKey) -> KeyChange:
            self._check_has_no_roles(key)
            rules = {rule: value for rule, value in key.rules.items() if rule not in named} | given
            if "owner" in key.rules and (rules.get("team") != key.rules.get("team") or "roles" in rules):
                raise ApiError(403, "A personal key has its owner's team, and no roles", "personal_key")
            self._check_within_team(rules, key.rules)
            if self._keeps_bodies(rules) != self._keeps_bodies(key.rules):
                self._require_command("A move that changes the key's `bodies` is made only with `gateway key`")
            changed = [rule for rule in sorted(named) if rules.get(rule) != key.rules.get(rule)]
            if "owner" in rules and "expires" in changed:
                rules["latest_expiry"] = rules.get("expires")
            new, old = ({rule: each.get(rule) for rule in changed} for each in (rules, key.rules))
            return self._noted("set", key._replace(rules=rules), {"rules": new, "was": old})

        return Edited(self._change(name, change, revision))

    def rotate(self, name: str, grace: object, revision: int | None = None) -> Edited:
        if isinstance(grace, bool) or not isinstance(grace, int | float) or not 0 <= grace <= _MAX_GRACE_SECONDS:
            raise refusal(f"grace: must be a number of seconds from 0 to {_MAX_GRACE_SECONDS}")
        secret = new_secret()

        def change(key: StoredKey) -> KeyChange:
            self._check_has_no_roles(key)
            if "owner" in key.rules:
                raise ApiError(403, "Only its owner rotates a personal key", "personal_key")
            if key.rules.get("bodies") is False:
                self._require_command("A key that has `bodies: false` is rotated only with `gateway key`")
            since = key.secrets[0].since if self._author.reads_content else timestamp()
            renewed = renewed_secrets(key.secrets, secret, grace, since)
            return self._noted("rotate", key._replace(secrets=renewed), {"grace": grace})

        return Edited(self._change(name, change, revision), secret)

    def revoke(self, name: str) -> Edited:
        def change(key: StoredKey) -> KeyChange:
            if key.rules.get("roles") and not self._author.controls.is_all:
                raise role_required("operator", "admin")
            return self._noted("revoke", key._replace(revoked_at=timestamp()), {})

        return Edited(self._change(name, change))

    def _change(self, name: str, change: Callable[[StoredKey], KeyChange], revision: int | None = None) -> StoredKey:
        def decide(key: StoredKey | None) -> KeyChange:
            controls, in_file = self._author.controls, self._in_file(name)
            if in_file and controls.has_team(in_file.team):
                raise ApiError(409, f"The key '{name}' is in the file, and can be changed only there", "key_in_file")
            if key is None or in_file or not controls.has_team(key.rules.get("team")):
                raise ApiError(404, f"There is no key '{name}'", "key_not_found")
            if key.revoked_at:
                raise ApiError(409, f"The key '{name}' was revoked", "key_revoked")
            if revision not in (None, key.revision):
                raise ApiError(409, f"The key '{name}' has changed since the page was loaded", "key_changed")
            return change(key)

        if not name.isprintable():
            raise ApiError(404, "There is no such key", "key_not_found")
        return self._store.change(name, decide, self._node)

    def _noted(self, action: str, key: StoredKey, detail: Json) -> KeyChange:
        author = self._author
        return KeyChange(key, {"action": action, "key": key.name, "by": author.name, "via": author.via} | detail)

    def _in_file(self, name: str) -> Key | None:
        return next((key for key in self._config.keys or () if key.name == name), None)

    def _check_name(self, name: str) -> None:
        # A name of dots alone could not stand in a URL's path.
        if not (name.strip(".") and name.isprintable() and name == name.strip() and len(name) <= _MAX_NAME_LENGTH):
            raise refusal(
                f"name: must be 1 to {_MAX_NAME_LENGTH} printable characters, not only dots, with no space at an end"
            )
        refuse_reserved(name)
        if self._in_file(name):
            raise ApiError(409, f"The file has a key '{name}' already", "key_exists")

    def _check_team(self, team: object) -> None:
        """Before the rules are read, whose errors would suggest other teams' names."""
        controls = self._author.controls
        if not controls.is_all and team not in controls.teams:
            raise ApiError(403, f"team: must be {' or '.join(controls.teams)}", "role_required", param="team")

    def _check_within_team(self, rules: Json, before: Json) -> None:
        """Every other rule of a key can only narrow its team's. These could go beyond it."""
        team = self._team_of(rules)
        if team is None or self._author.controls.is_all:
            return
        if team.user_header and rules.get("user_header") not in (None, before.get("user_header")):
            raise ApiError(403, "user_header: is set by the team", "role_required", param="user_header")
        if rules.get("priority") == "high" and "high" not in (team.priority, before.get("priority")):
            raise ApiError(403, "priority: is above the team's", "role_required", param="priority")

    def _check_permitted(self, rules: Collection[str]) -> None:
        for rule in (*COMMAND_ONLY_RULES, *SECRET_SETTINGS):
            if rule in rules and self._author.via != "command":
                raise ApiError(403, f"`{rule}` cannot be set over HTTP", "not_over_http", param=rule)

    def _check_has_no_roles(self, key: StoredKey) -> None:
        if key.rules.get("roles"):
            self._require_command("A key that has roles is changed only with `gateway key`")

    def _require_command(self, message: str) -> None:
        if self._author.via != "command":
            raise ApiError(403, message, "not_over_http")

    def _keeps_bodies(self, rules: Json) -> bool:
        return keeps_content(rules.get("bodies"), self._team_of(rules), self._config)

    def _team_of(self, rules: Json) -> Team | None:
        return next((team for team in self._config.teams if team.name == rules.get("team")), None)


def refuse_reserved(name: str) -> None:
    if name == "replay" or is_personal(name):
        raise refusal(f"name: `replay`, `sso` and names that start with `{PERSONAL_KEY_PREFIX}` are the gateway's own")


def renewed_secrets(
    former: tuple[Secret, ...], secret: str, grace: float = 0, since: str | None = None
) -> tuple[Secret, ...]:
    """No old secret outlasts this grace, whatever an earlier rotation gave it."""
    now = time.time()
    ends = [(old, now + grace if old.ends_at is None else min(old.ends_at, now + grace)) for old in former]
    lasting = [old._replace(ends_at=end) for old, end in ends if end > now]
    # 0 is in the past on every gateway's clock.
    ended = [Secret(old.digest, 0) for old, end in ends if end <= now]
    return (Secret(key_digest(secret), None, since), *lasting, *ended[:_ENDED_SECRETS_KEPT])
