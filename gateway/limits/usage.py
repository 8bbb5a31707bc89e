"""`GET /v1/usage`: what the caller has spent, and its limits."""

from msgspec import to_builtins
from msgspec.structs import asdict

from gateway.audit.spend import first_counted_day, period_starts, spend_of
from gateway.config.schema import Budget, Key, Quota, Rules
from gateway.core.account import Account, user_digest
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.db.connection import StoreError
from gateway.db.pool import Pool
from gateway.keys.keyring import Keyring
from gateway.keys.principal import PersonalKey
from gateway.limits.ledger import Ledger

_LIMITS = tuple(name for name in Quota.__struct_fields__ if name != "budget")


async def usage_of(key: Key | None, keyring: Keyring, ledger: Ledger, log: Pool) -> Json:
    """For a person's key or token, the figures are the person's, across all of those."""
    if key is None:
        raise ApiError(404, "This gateway has no keys, so it keeps no accounts", "no_keys")
    team = keyring.team_of(key)
    usage: Json = {"key": key.name, "team": key.team}
    if isinstance(key, PersonalKey) and team:
        account = Account("team", team.name, user_digest(key.owner))
        rules = Rules(name=key.owner, expires=key.expires, **asdict(team.per_user or Quota()))
        usage |= {"user": key.owner} | await _describe(ledger, account, rules) | await _spent_in_log(log, account)
    else:
        usage |= await _describe(ledger, Account("key", key.name), key)
    return usage | ({"team_usage": await _describe(ledger, Account("team", team.name), team)} if team else {})


async def _spent_in_log(log: Pool, account: Account) -> Json:
    """A ledger counts a user's spend only under a budget."""
    try:
        days = await log.read(spend_of, account, first_counted_day())
    except StoreError:
        raise ApiError(503, "The audit log cannot be read", "audit_unavailable", retry_after=1) from None
    spent = {period: sum(cost for day, cost in days if day >= start) for period, start in period_starts().items()}
    return {"spent": {period: round(cost, 12) for period, cost in spent.items()}}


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
