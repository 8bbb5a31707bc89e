"""What the commands, the admin API and the dashboard show of a key. No secret or hash is part of it."""

import time
from collections.abc import Container, Iterable, Mapping

from gateway.audit.record import timestamp
from gateway.config.schema import Config, Key
from gateway.core.account import user_digest
from gateway.core.jsonio import Json
from gateway.keys.keyring import has_lapsed, inactive_state, is_in_effect
from gateway.keys.managed import ManagedKey
from gateway.keys.principal import PersonalKey
from gateway.keys.rules import stated_rules
from gateway.keys.store import KeyActivity, StoredKey

Listed = tuple[Key, StoredKey | None]  # None for a key in the file

_OF_PERSONAL_KEYS = ("owner", "label", "latest_expiry", "signed_in_at")  # stored with the rules, but none


def all_keys(config: Config, managed: Iterable[ManagedKey]) -> list[Listed]:
    """The file's keys in its order, then the managed ones by name, with the revoked ones last."""
    in_effect = (each for each in managed if is_in_effect(each.key, config))
    by_name = sorted(in_effect, key=lambda each: (each.stored.revoked_at is not None, each.key.name))
    return [*((key, None) for key in config.keys or ()), *by_name]


def describe(
    listed: Listed, config: Config, activities: Mapping[str, KeyActivity], disabled_users: Container[str]
) -> Json:
    """`disabled_users` are as `user_digest` gives them."""
    key, stored = listed
    activity = activities.get(key.name, KeyActivity())
    rules = stored.rules if stored else stated_rules(key)
    grace_ends = max((secret.ends_at or 0 for secret in stored.secrets), default=0) if stored else 0
    return {
        "name": key.name,
        "source": "managed" if stored else "file",
        "state": "revoked" if stored and stored.revoked_at else _state(key, config, disabled_users),
        "team": key.team,
        "rules": {rule: value for rule, value in rules.items() if rule not in _OF_PERSONAL_KEYS},
        "created_at": stored and stored.created_at,
        "revoked_at": stored and stored.revoked_at,
        "grace_ends_at": timestamp(grace_ends) if grace_ends > time.time() else None,
        "last_used": activity.last_used,
        "spent": {
            "day": round(activity.spent_today, 12),
            "week": round(activity.spent_this_week, 12),
            "month": round(activity.spent_this_month, 12),
        },
    } | ({"owner": key.owner, "label": key.label} if isinstance(key, PersonalKey) else {})


def _state(key: Key, config: Config, disabled_users: Container[str]) -> str:
    if isinstance(key, PersonalKey) and user_digest(key.owner) in disabled_users:
        return "owner_disabled"
    if state := inactive_state(key):
        return state
    if isinstance(key, PersonalKey) and has_lapsed(key, config):
        return "lapsed"
    if key.team is None:
        return "active"
    team = next((team for team in config.teams if team.name == key.team), None)
    teams_state = inactive_state(team) if team else "gone"
    return f"team_{teams_state}" if teams_state else "active"
