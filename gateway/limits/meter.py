"""One request's limits: those of its key, of its team, and of its user under each. It reserves, and then settles."""

import functools
import math
from collections.abc import Sequence
from datetime import UTC, datetime, time
from operator import itemgetter
from typing import NamedTuple

from msgspec.structs import replace

from gateway.config.schema import Key, Quota, Rules, Team
from gateway.core.account import Account, user_digest
from gateway.core.call import Call
from gateway.core.errors import ApiError
from gateway.core.periods import ADJECTIVES, end_of
from gateway.keys.keyring import Keyring
from gateway.keys.principal import PersonalKey
from gateway.limits.ledger import Balance, Charge, Ledger, Limit, Reservation, exceeded, spent_periods

_REQUESTS_HEADERS = tuple(f"x-ratelimit-{name}-requests" for name in ("limit", "remaining", "reset"))
_TOKENS_HEADERS = tuple(f"x-ratelimit-{name}-tokens" for name in ("limit", "remaining", "reset"))

_Rate = tuple[int, int, float]  # what remains, the limit, and the seconds until nothing is used
_remaining_of = itemgetter(0)


class BudgetRefusal(ApiError):
    """`is_passing` says that the budget is only reserved by running requests, and not spent."""

    is_passing = False


class _Owners(NamedTuple):
    """A key and its team, and what follows from their rules alone."""

    key: Key | None
    team: Team | None
    accounts: tuple[tuple[Account, Rules], ...]
    start_reservations: tuple[Reservation, ...]
    has_budget: bool
    limits_users: bool
    limits_tokens: bool
    could_waste_shared_rate: bool


@functools.lru_cache(maxsize=16_384)
def _owners_of(key: Key | None, team: Team | None) -> _Owners:
    accounts: tuple[tuple[Account, Rules], ...] = ((Account("key", key.name), key),) if key else ()
    if team:
        accounts += ((Account("team", team.name), team),)
    return _Owners(
        key,
        team,
        accounts,
        tuple(Reservation(account, rules, is_start=True) for account, rules in accounts if _counts_requests(rules)),
        has_budget=any(rules.budget for _, rules in accounts),
        limits_users=any(rules.per_user for _, rules in accounts),
        limits_tokens=any(rules.tokens_per_minute for _, rules in accounts),
        could_waste_shared_rate=_could_waste_shared_rate([rules for _, rules in accounts]),
    )


def _could_waste_shared_rate(owners: list[Rules]) -> bool:
    """Whether others share a `requests_per_minute`, and a limit that is applied later could refuse the request."""
    return (
        (len(owners) > 1 or any(rules.per_user for rules in owners))
        and any(rules.requests_per_minute for rules in owners)
        and any(rules.per_user or rules.tokens_per_minute or rules.budget for rules in owners)
    )


class Meter:
    __slots__ = ("_accounts", "_deferred", "_headers", "_keyring", "_ledger", "_owners", "_request_id", "_user", "key")

    def __init__(
        self, ledger: Ledger, keyring: Keyring, key: Key | None, request_id: str, headers: dict[str, str]
    ) -> None:
        """`headers` are the reply's, which get the state of the tightest limits."""
        self.key = key
        self._ledger = ledger
        self._keyring = keyring
        self._request_id = request_id
        self._headers = headers
        self._user: str | None = None
        self._deferred: Sequence[Reservation] = ()  # granted in one step with the next ones, or not at all
        self._read_rules()

    @property
    def has_budget(self) -> bool:
        """By the rules as they are now, since they can change while a request waits."""
        key, keyring, owners = self.key, self._keyring, self._owners
        if key and (keyring.current(key) != owners.key or (key.team and keyring.team_of(key) != owners.team)):
            self._read_rules()
        return self._owners.has_budget or bool(self._user and self.user_budgets)

    @property
    def has_deferred(self) -> bool:
        """Whether the request still needs `reserve` or `take_deferred` before it may wait or run."""
        return bool(self._deferred)

    @property
    def user_budgets(self) -> tuple[Account, ...]:
        """The users' accounts whose spend has to outlast a restart."""
        if self._user is None:
            return ()
        return tuple([account for account, quota in self._accounts if account.user and quota.budget])

    @property
    def counted_users(self) -> tuple[Account, ...]:
        """The `user_budgets`. A person is shown their spend, so it is counted even where they have no budget."""
        if isinstance(key := self.key, PersonalKey) and key.team:
            return tuple({*self.user_budgets, Account("team", key.team, user_digest(key.owner))})
        return self.user_budgets

    async def admit(self, is_body_here: bool = False) -> None:
        """Apply the limits that need nothing from the request's body. Where that is here anyway, they could wait."""
        if reservations := self._owners.start_reservations:
            if self._owners.could_waste_shared_rate and await self._has_room(reservations):
                self._deferred = reservations
            else:
                await self._take(reservations)

    async def admit_call(self, call: Call, end_user: str | None) -> None:
        """Apply the user's limits, and those on tokens."""
        reservations = self._call_reservations(call, end_user)
        if self._deferred and call.operation.is_billed and self.has_budget:
            self._deferred = combined(self._deferred, reservations)  # only routing knows whether a budget applies
        elif reservations or self._deferred:
            await self._take(reservations)

    async def flush_batched(self) -> None:
        """Apply what `BatchingMeter` has put off. This one has put off nothing."""

    async def take_deferred(self) -> None:
        """Count a request that has nothing to reserve from a budget."""
        if self._deferred:
            await self._take(())

    async def reserve(self, billed: float, likely: float) -> None:
        """Reserve from every budget what the request has cost so far and is likely to, or raise a `BudgetRefusal`."""
        await self._take(self._budget_reservations(billed, likely))

    def settle(self, charge: Charge) -> None:
        if self._accounts:
            self._ledger.settle(self._request_id, self._accounts, charge)

    def _read_rules(self) -> None:
        key, keyring = self.key, self._keyring
        # The team is the one that the log names, wherever the key has moved.
        self._owners = _owners_of(key and keyring.current(key), keyring.team_of(key) if key and key.team else None)
        self._list_accounts()

    def _list_accounts(self) -> None:
        self._accounts: tuple[tuple[Account, Quota], ...] = self._owners.accounts
        if user := self._user:
            for account, rules in self._owners.accounts:
                if rules.per_user:
                    self._accounts += ((Account(account.owner, account.name, user), rules.per_user),)

    def _call_reservations(self, call: Call, end_user: str | None) -> list[Reservation]:
        if self._owners.limits_users:
            self._user = user_digest(end_user)
            self._list_accounts()
        elif not self._owners.limits_tokens:
            return []
        counted = [
            (account, quota)
            for account, quota in self._accounts
            if quota.tokens_per_minute or (account.user and _counts_requests(quota))
        ]
        operation, body = call.operation, call.body
        needs_tokens = operation.is_billed and any(quota.tokens_per_minute for _, quota in counted)
        tokens = operation.likely_prompt_tokens(body) + operation.likely_answer_tokens(body) if needs_tokens else None
        return [Reservation(account, quota, bool(account.user), tokens) for account, quota in counted]

    def _budget_reservations(self, billed: float, likely: float) -> list[Reservation]:
        budgeted = [(account, quota) for account, quota in self._accounts if quota.budget]
        return [Reservation(account, quota, cost=billed + likely, billed=billed) for account, quota in budgeted]

    async def _has_room(self, reservations: Sequence[Reservation]) -> bool:
        """Asks for nothing. Unlike `balance`, that is one step, and works while a shared ledger is out of reach."""
        balances = await self._ledger.take(
            self._request_id, [Reservation(each.account, each.quota) for each in reservations]
        )
        return not any(map(exceeded, reservations, balances))

    async def _take(self, reservations: Sequence[Reservation]) -> None:
        if self._deferred:
            reservations = combined(self._deferred, reservations)
        balances = await self._ledger.take(self._request_id, reservations)
        is_granted = not any(map(exceeded, reservations, balances))
        self._show(reservations, balances, is_granted)
        if not is_granted:
            limits = zip(reservations, balances, map(exceeded, reservations, balances), strict=True)
            refusals = [_refusal(reservation, balance, limit) for reservation, balance, limit in limits if limit]
            raise max(refusals, key=lambda refusal: refusal.retry_after or 0)
        self._deferred = ()

    def _show(self, reservations: Sequence[Reservation], balances: Sequence[Balance], is_granted: bool) -> None:
        requests: list[_Rate] = []
        tokens: list[_Rate] = []
        for reservation, balance in zip(reservations, balances, strict=True):
            if reservation.is_start and (limit := reservation.quota.requests_per_minute):
                left = max(limit - balance.requests.used - is_granted, 0)
                requests.append((left, limit, 60 if is_granted else balance.requests.empties_in))
            if reservation.tokens is not None and (limit := reservation.quota.tokens_per_minute):
                reserved = balance.reserved_tokens + (reservation.tokens if is_granted else 0)
                left = max(limit - balance.tokens.used - reserved, 0)
                tokens.append((left, limit, 60 if reserved else balance.tokens.empties_in))
        self._show_tightest(_REQUESTS_HEADERS, requests)
        self._show_tightest(_TOKENS_HEADERS, tokens)

    def _show_tightest(self, names: tuple[str, ...], rates: list[_Rate]) -> None:
        if not rates:
            return
        remaining, limit, empties_in = min(reversed(rates), key=_remaining_of)
        headers, (limit_name, remaining_name, reset_name) = self._headers, names
        if remaining_name not in headers or remaining <= int(headers[remaining_name]):
            headers[limit_name], headers[remaining_name] = str(limit), str(remaining)
            headers[reset_name] = f"{math.ceil(empties_in)}s"


def combined(earlier: Sequence[Reservation], later: Sequence[Reservation]) -> list[Reservation]:
    """One reservation for each account."""
    by_account = {reservation.account: reservation for reservation in earlier}
    for reservation in later:
        first = by_account.get(reservation.account, reservation)
        tokens = first.tokens if reservation.tokens is None else reservation.tokens
        by_account[reservation.account] = replace(
            reservation, is_start=first.is_start or reservation.is_start, tokens=tokens
        )
    return list(by_account.values())


def _counts_requests(quota: Quota) -> bool:
    return bool(quota.max_concurrency or quota.requests_per_minute)


def _refusal(reservation: Reservation, balance: Balance, limit: Limit) -> ApiError:
    quota, who = reservation.quota, str(reservation.account)
    who = who[0].upper() + who[1:]
    match limit:
        case "requests_per_minute":
            message = f"{who} may make {quota.requests_per_minute} requests a minute"
            return ApiError(429, message, "rate_limit_exceeded", retry_after=balance.requests.frees_in)
        case "max_concurrency":
            message = f"{who} may have {quota.max_concurrency} requests in flight"
            return ApiError(429, message, "concurrency_limit_exceeded", retry_after=1)
        case "tokens_per_minute":
            message = f"{who} may use {quota.tokens_per_minute} tokens a minute"
            return ApiError(429, message, "rate_limit_exceeded", retry_after=balance.tokens.frees_in or 1)
        case "reserved":
            message = f"{who} has the rest of its budget reserved for running requests. Retry when they have ended"
            refusal = BudgetRefusal(429, message, "budget_exceeded", retry_after=1)
            refusal.is_passing = True
            return refusal
    now = datetime.now(UTC)
    # A week can end after its month, and the client has to wait for the last.
    ends = {period: end_of(period, now.date()) for period in spent_periods(quota, balance, reservation.billed)}
    period = max(reversed(ends), key=ends.__getitem__)
    message = f"{who} has spent its {ADJECTIVES[period]} budget of {getattr(quota.budget, period):g}"
    wait = datetime.combine(ends[period], time(), UTC) - now
    return BudgetRefusal(429, message, "budget_exceeded", retry_after=wait.total_seconds(), is_final=True)
