"""The keys that people make for themselves. They are managed keys whose rules name an `owner`.

Their events are never deleted, so they hold neither the owner nor the label.
"""

import secrets
import time
from collections.abc import Callable

from gateway.audit.ownership import PERSONAL_KEY_PREFIX
from gateway.audit.record import timestamp
from gateway.config.schema import Config, expiry_of
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.keys.editor import Edited, new_secret, renewed_secrets
from gateway.keys.rules import nodes_of_json, read_rules, refusal
from gateway.keys.store import KeyChange, KeyStore, StoredKey

_MAX_KEYS = 20  # of one person, apart from revoked ones
_MAX_LABEL_LENGTH = 100


class PersonalKeys:
    """Those of one person. Its methods block, and refuse with an `ApiError`."""

    def __init__(self, store: KeyStore, node: str, person: str) -> None:
        self._store = store
        self._node = node
        self._person = person

    def add(self, team: str | None, label: str, expires: str, config: Config) -> Edited:
        if team is None:
            raise ApiError(403, "Only someone whose groups give them a team can make keys", "team_required")
        if len(self._live()) >= _MAX_KEYS:
            raise refusal(f"A person may have {_MAX_KEYS} keys. Revoke one first")
        name, secret = f"{PERSONAL_KEY_PREFIX}{secrets.token_hex(8)}", new_secret()
        rules = {"owner": self._person, "team": team, "signed_in_at": time.time()} | _chosen(label, expires, config)
        key = StoredKey(name, rules, renewed_secrets((), secret), timestamp())
        return Edited(self._store.change(name, lambda _: _noted("add", key, "team", "expires"), self._node), secret)

    def set(self, name: str, label: str, expires: str, config: Config) -> Edited:
        chosen = _chosen(label, expires, config)

        def change(key: StoredKey) -> KeyChange:
            latest, expires = key.rules.get("latest_expiry"), chosen.get("expires")
            if latest and not (expires and expiry_of(expires) <= expiry_of(latest)):
                raise ApiError(403, f"expires: cannot be after {latest}, which an admin set", "role_required")
            kept = {rule: value for rule, value in key.rules.items() if rule != "expires"}
            return _noted("set", key._replace(rules=kept | chosen), "expires", before=key)

        return Edited(self._change(name, change))

    def rotate(self, name: str) -> Edited:
        secret = new_secret()

        def change(key: StoredKey) -> KeyChange:
            return _noted("rotate", key._replace(secrets=renewed_secrets(key.secrets, secret)))

        return Edited(self._change(name, change), secret)

    def revoke(self, name: str) -> Edited:
        return Edited(self._change(name, lambda key: _noted("revoke", key._replace(revoked_at=timestamp()))))

    def renew(self, team: str | None) -> None:
        """At a sign-in, even one that is refused. Only a change of team is worth an event."""

        def change(key: StoredKey | None) -> KeyChange:
            assert key is not None
            if "owner" not in key.rules:  # it was erased meanwhile
                return KeyChange(key, None)
            renewed = key._replace(rules=key.rules | {"team": team, "signed_in_at": time.time()})
            return (
                KeyChange(renewed, None)
                if team == key.rules.get("team")
                else _noted("set", renewed, "team", before=key)
            )

        for key in self._live():
            self._store.change(key.name, change, self._node)

    def erase(self, by: str) -> int:
        """Revoke them all, and leave nothing in them that says whose they were. Returns how many there were."""

        def change(key: StoredKey | None) -> KeyChange:
            assert key is not None
            erased = key._replace(rules={"team": key.rules.get("team")}, revoked_at=key.revoked_at or timestamp())
            return KeyChange(erased, {"action": "revoke", "key": key.name, "by": by, "via": "command"})

        keys = self._store.keys_of(self._person)
        for key in keys:
            self._store.change(key.name, change, self._node)
        return len(keys)

    def _live(self) -> list[StoredKey]:
        return [key for key in self._store.keys_of(self._person) if not key.revoked_at]

    def _change(self, name: str, change: Callable[[StoredKey], KeyChange]) -> StoredKey:
        def decide(key: StoredKey | None) -> KeyChange:
            if key is None or key.revoked_at or key.rules.get("owner") != self._person:
                raise ApiError(404, "You have no such key", "key_not_found")
            return change(key)

        return self._store.change(name if name.isprintable() else "", decide, self._node)


def _chosen(label: str, expires: str, config: Config) -> Json:
    if not label.isprintable() or len(label) > _MAX_LABEL_LENGTH:
        raise refusal(f"label: must be at most {_MAX_LABEL_LENGTH} printable characters")
    return {"label": label} | read_rules(nodes_of_json({"expires": expires} if expires else {}), config)


def _noted(action: str, key: StoredKey, *told: str, before: StoredKey | None = None) -> KeyChange:
    """`told` are the rules that the event has."""
    detail: Json = {"action": action, "key": key.name, "by": "its owner", "via": "dashboard"}
    for name, state in (("rules", key), ("was", before)):
        if told and state:
            detail[name] = {rule: state.rules.get(rule) for rule in told}
    return KeyChange(key, detail)
