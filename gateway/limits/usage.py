"""`GET /v1/usage`: what the calling key has spent, and its limits."""

from msgspec import to_builtins

from gateway.config.schema import Budget, Key, Quota, Rules
from gateway.core.account import Account
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.keys.keyring import Keyring
from gateway.limits.ledger import Ledger

_LIMITS = tuple(name for name in Quota.__struct_fields__ if name != "budget")


async def usage_of(key: Key | None, keyring: Keyring, ledger: Ledger) -> Json:
    if key is None:
        raise ApiError(404, "This gateway has no keys, so it keeps no accounts", "no_keys")
    usage = {"key": key.name, "team": key.team} | await _describe(ledger, Account("key", key.name), key)
    if team := keyring.team_of(key):
        usage["team_usage"] = await _describe(ledger, Account("team", team.name), team)
    return usage


async def _describe(ledger: Ledger, account: Account, rules: Rules) -> Json:
    balance = await ledger.balance(account)
    return {
        "spent": {period: round(spent, 12) for period, spent in balance.spent.items()},
        "reserved": round(balance.reserved_cost, 12),
        "budget": to_builtins(rules.budget or Budget()),
        **{name: getattr(rules, name) for name in _LIMITS},
        "per_user": to_builtins(rules.per_user),
        "expires": rules.expires,
    }
