"""The keys that clients may use, and their teams."""

import math
import time
from typing import Literal

from gateway.audit.ownership import TOKEN_KEY
from gateway.config.schema import Config, Key, Rules, Team, expiry_of, key_digest
from gateway.core.account import user_digest
from gateway.core.errors import ApiError
from gateway.keys.managed import ManagedKeys
from gateway.keys.principal import ANONYMOUS, PersonalKey, Principal

INACTIVE_WORDING = {"disabled": "is disabled", "expired": "has expired"}
_LAPSED = "The API key has lapsed. Its owner renews it by signing in, while they have a team"
_USER_DISABLED = "This user is disabled"


class KeyRefused(ApiError):
    """The secret is that of a key which may not be used. Unlike a stranger's, its request is logged under a name."""

    def __init__(self, key: Key, message: str, status: int = 401, code: str = "invalid_api_key") -> None:
        super().__init__(status, message, code)
        self.key = key


class Keyring:
    def __init__(self, config: Config) -> None:
        self.managed = ManagedKeys()
        self.disabled_users: frozenset[str] = frozenset()  # as `user_digest` gives them
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._config = config
        self.is_required = config.requires_key
        self._by_name = {key.name: key for key in config.keys or ()}
        self._by_digest = {digest: key for key in config.keys or () for digest in key.digests}
        self._teams = {team.name: team for team in config.teams}

    def find(self, secret: str) -> Principal | None:
        """Raises `KeyRefused` for the secret of a key that may not be used."""
        # Digests are compared, not secrets, so the time that a lookup takes tells nothing useful.
        key, problem = self._look_up(digest := key_digest(secret))
        self.require_verifiable(digest)
        if key and problem:
            raise KeyRefused(key, problem)
        if key is None:
            return None
        if (managed := self.managed.by_digest.get(digest)) is None:
            return Principal(key, digest)
        self._refuse_disabled_owner(key)
        return Principal(key, digest, managed.secret(digest).since)

    def confirm(self, principal: Principal) -> Principal:
        """For work that was accepted earlier: the principal with its present rules, if it would still be accepted."""
        if principal.key is None:
            if self.is_required:
                raise ApiError(401, "An API key is needed", "invalid_api_key")
            return principal
        self.require_verifiable(principal.digest)
        if problem := self.problem_with(principal):
            raise KeyRefused(principal.key, problem)
        self._refuse_disabled_owner(principal.key)
        return Principal(self.current(principal.key), principal.digest, principal.since)

    def resume(self, key_name: str | None, person: str | None, team: str | None) -> Principal:
        """As `confirm`, for work that was stored under a key's name. It outlasts a rotation."""
        if key_name is None:
            return self.confirm(ANONYMOUS)
        if key := self._by_name.get(key_name):
            return self.confirm(Principal(key, key.digests[0]))
        if managed := self.managed.by_name.get(key_name):
            newest = max(managed.stored.secrets, key=lambda secret: secret.ends_at or math.inf)
            return self.confirm(Principal(managed.key, newest.digest, newest.since))
        if key_name == TOKEN_KEY and person:
            return self.confirm(Principal(PersonalKey(name=key_name, team=team, owner=person)))
        raise KeyRefused(Key(name=key_name, team=team), "The key was removed")

    def refuse_disabled(self, end_user: str | None) -> None:
        if self.disabled_users and end_user and user_digest(end_user) in self.disabled_users:
            raise ApiError(403, _USER_DISABLED, "user_disabled")

    def names_with_roles(self) -> list[str]:
        """Of the keys that may be used."""
        keys = (*self._by_name.values(), *(each.key for each in self.managed.by_name.values()))
        return [key.name for key in keys if key.roles and not self._problem_of(key)]

    def require_verifiable(self, digest: str) -> None:
        if self.managed.is_cut_off and digest in self.managed.by_digest:
            message = "The API key cannot be verified, since the gateway has lost its database"
            raise ApiError(503, message, "audit_unavailable", retry_after=1)

    def usable_key(self, digest: str) -> Key | None:
        """The key that has this secret, if it may be used."""
        key, problem = self._look_up(digest)
        return None if problem else key

    def problem_with(self, principal: Principal) -> str | None:
        """Why a secret that was accepted no longer is."""
        if principal.key and not principal.digest:  # a token, whose expiry does not end the work that it began
            takes_tokens = self._config.sso and self._config.sso.api_audience
            return self._problem_of(principal.key) if takes_tokens else "Tokens are no longer accepted"
        key, problem = self._look_up(principal.digest)
        return problem if key and key.name == principal.key_name else "The key was removed"

    def current(self, key: Key) -> Key:
        """The key with the rules that it has now."""
        if in_file := self._by_name.get(key.name):
            return in_file
        managed = self.managed.by_name.get(key.name)
        return managed.key if managed and type(managed.key) is type(key) else key

    def team_of(self, key: Key) -> Team | None:
        return self._teams.get(key.team) if key.team else None

    def rules_of(self, key: Key) -> list[Rules]:
        """All that a request is held to: its key's rules when it began and as they are now, and their teams'."""
        current = self.current(key)
        if current is key:
            return [key, team] if key.team and (team := self._teams.get(key.team)) else [key]
        return [key, current, *filter(None, map(self.team_of, (key, current)))]

    def _look_up(self, digest: str) -> tuple[Key | None, str | None]:
        """Whose secret it is, and why it may not be used."""
        if key := self._by_digest.get(digest):
            return key, self._problem_of(key)
        managed = self.managed.by_digest.get(digest)
        if managed is None or not is_in_effect(managed.key, self._config):
            return None, None
        if managed.key.name in self._by_name:  # made by a command that read another version of the file
            return managed.key, "The API key has the name of a key in the gateway's file"
        if isinstance(managed.key, PersonalKey) and has_lapsed(managed.key, self._config):
            return managed.key, managed.problem_with(digest) or _LAPSED
        return managed.key, managed.problem_with(digest) or self._problem_of(managed.key)

    def _refuse_disabled_owner(self, key: Key) -> None:
        if isinstance(key, PersonalKey) and self.disabled_users and user_digest(key.owner) in self.disabled_users:
            raise KeyRefused(key, _USER_DISABLED, 403, "user_disabled")

    def _problem_of(self, key: Key) -> str | None:
        if key.enabled and key.team is None and not key.expires:
            return None
        team = self.team_of(key)
        if key.team is not None and team is None:
            return "The API key's team no longer exists"
        if state := inactive_state(key):
            return f"The API key {INACTIVE_WORDING[state]}"
        if team and (state := inactive_state(team)):
            return f"The API key's team {INACTIVE_WORDING[state]}"
        return None


def is_in_effect(stored: Key, config: Config) -> bool:
    """Each kind of stored key has its own setting, so that switching one on brings back none of the other."""
    return config.sso is not None if isinstance(stored, PersonalKey) else config.managed_keys


def has_lapsed(key: PersonalKey, config: Config) -> bool:
    return key.team is None or config.sso is None or time.time() >= key.signed_in_at + config.sso.key_days * 86400


def inactive_state(rules: Rules) -> Literal["disabled", "expired"] | None:
    if not rules.enabled:
        return "disabled"
    return "expired" if rules.expires and time.time() >= expiry_of(rules.expires) else None


def keeps_content(keys_choice: bool | None, team: Team | None, config: Config) -> bool:
    """A key's `bodies` and its team's overrule the file's, and either can say no."""
    teams_choice = team.bodies if team else None
    if keys_choice is None and teams_choice is None:
        return config.audit.bodies
    return False not in (keys_choice, teams_choice)
