"""One request's limits: those of its key, of its team, and of its user under each. It reserves, and then settles."""

import functools
import math
from collections.abc import Sequence
from datetime import UTC, datetime, time
from operator import attrgetter, itemgetter
from typing import NamedTuple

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
_remaining_of, _exceeded_of = itemgetter(0), attrgetter("exceeded")


class BudgetRefusal(ApiError):
    """`is_passing` says that the budget is only reserved by running requests, and not spent."""

    is_passing = False


class _Owners(NamedTuple):
    """A key and its team, and what follows from their rules alone."""

    key: Key | None
    team: Team | None
    accounts: tuple[tuple[Account, Rules], ...]
    has_budget: bool
    counts_requests: bool
    limits_users: bool
    limits_tokens: bool  # theirs or their users'
    could_waste_shared_rate: bool


@functools.lru_cache(maxsize=16_384)
def _owners_of(key: Key | None, team: Team | None) -> _Owners:
    accounts: tuple[tuple[Account, Rules], ...] = ((Account("key", key.name), key),) if key else ()
    if team:
        accounts += ((Account("team", team.name), team),)
    owners = [rules for _, rules in accounts]
    per_user = [rules.per_user for rules in owners if rules.per_user]
    return _Owners(
        key,
        team,
        accounts,
        has_budget=any(rules.budget for rules in owners),
        counts_requests=any(rules.max_concurrency or rules.requests_per_minute for rules in owners),
        limits_users=bool(per_user),
        limits_tokens=any(quota.tokens_per_minute for quota in (*owners, *per_user)),
        could_waste_shared_rate=_could_waste_shared_rate(owners),
    )


def _could_waste_shared_rate(owners: list[Rules]) -> bool:
    """Whether others share a `requests_per_minute`, and a limit that is applied later could refuse the request."""
    return (
        (len(owners) > 1 or any(rules.per_user for rules in owners))
        and any(rules.requests_per_minute for rules in owners)
        and any(rules.per_user or rules.tokens_per_minute or rules.budget for rules in owners)
    )


class Meter:
    """Limits apply in turn: to the request's *start*, to its *call* (its user and its tokens), and to its cost.

    They are deferred and asked for at once, since on PostgreSQL each question is a round trip. What is granted together
    would have been granted in turn. A refusal grants nothing, and they are then applied in turn after all.
    """

    __slots__ = (
        "_accounts",
        "_has_checked_start",
        "_headers",
        "_keyring",
        "_ledger",
        "_owes_call",
        "_owes_start",
        "_owners",
        "_request_id",
        "_tokens",
        "_user",
        "key",
    )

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
        self._tokens: int | None = None
        self._read_rules()
        self._owes_start = self._owners.counts_requests
        self._owes_call = self._has_checked_start = False

    @property
    def has_budget(self) -> bool:
        """By the rules as they are now, since they can change while a request waits."""
        key, keyring, owners = self.key, self._keyring, self._owners
        if key and (keyring.current(key) != owners.key or (key.team and keyring.team_of(key) != owners.team)):
            self._read_rules()
        return self._owners.has_budget or bool(self._user and self._user_budgets())

    @property
    def has_deferred(self) -> bool:
        """Whether the request still needs `reserve` or `take_deferred` before it may wait or run."""
        return self._owes_start or self._owes_call

    @property
    def counted_users(self) -> tuple[Account, ...]:
        """The users' accounts whose spend outlasts a restart. A person is shown theirs, even without a budget."""
        if isinstance(key := self.key, PersonalKey) and key.team:
            return tuple({*self._user_budgets(), Account("team", key.team, user_digest(key.owner))})
        return self._user_budgets() if self._user else ()

    async def admit_call(self, call: Call, end_user: str | None) -> None:
        """Apply all but the budgets. Under a budget, that is deferred until routing knows whether there is a cost."""
        owners, operation = self._owners, call.operation
        if owners.limits_users:
            self._user, self._owes_call = user_digest(end_user), True
            self._list_accounts()
        if owners.limits_tokens and operation.is_billed:
            self._tokens = operation.likely_prompt_tokens(call.body) + operation.likely_answer_tokens(call.body)
            self._owes_call = True
        if self.has_deferred and not (operation.is_billed and self.has_budget):
            await self.take_deferred()

    async def take_deferred(self) -> None:
        """Count a request that has nothing to reserve from a budget."""
        if self.has_deferred:
            await self._take_at_once(cost=None, billed=0)

    async def reserve(self, billed: float, likely: float) -> None:
        """Reserve from every budget what the request has cost so far and is likely to, or raise a `BudgetRefusal`."""
        await self._take_at_once(billed + likely, billed)

    async def apply_in_turn(self) -> None:
        """Apply the limits so far, before work that is not for a request over one.

        A start that could waste a shared rate is only checked. It is granted with all that follows, or not at all.
        """
        if self._owes_start and not self._has_checked_start:
            self._has_checked_start = True
            start = self._reservations(is_start=True, is_call=False)
            if not (self._owners.could_waste_shared_rate and await self._has_room(start)):
                await self._take(start)
                self._owes_start = False
        if self._owes_call and not self._owes_start:
            await self._take(self._reservations(is_start=False, is_call=True))
            self._owes_call = False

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

    def _user_budgets(self) -> tuple[Account, ...]:
        return tuple([account for account, quota in self._accounts if account.user and quota.budget])

    def _reservations(
        self, is_start: bool, is_call: bool, cost: float | None = None, billed: float = 0
    ) -> list[Reservation]:
        """One for each account that limits any of this. A user's start is a part of the call."""
        reservations = []
        for account, quota in self._accounts:
            starts = (is_call if account.user else is_start) and (quota.max_concurrency or quota.requests_per_minute)
            tokens = self._tokens if is_call and quota.tokens_per_minute else None
            its_cost = cost if quota.budget else None
            if starts or tokens is not None or its_cost is not None:
                reservations.append(Reservation(account, quota, bool(starts), tokens, its_cost, billed))
        return reservations

    async def _take_at_once(self, cost: float | None, billed: float) -> None:
        reservations = self._reservations(self._owes_start, self._owes_call, cost, billed)
        is_out_of_turn = not self._has_checked_start if self._owes_start else self._owes_call
        if not await self._take(reservations, is_trial=is_out_of_turn):
            await self.apply_in_turn()
            await self._take(self._reservations(self._owes_start, self._owes_call, cost, billed))
        self._owes_start = self._owes_call = False

    async def _has_room(self, reservations: Sequence[Reservation]) -> bool:
        """Asks for nothing. Unlike `balance`, that is one step, and works while a shared ledger is out of reach."""
        balances = await self._ledger.take(
            self._request_id, [Reservation(each.account, each.quota) for each in reservations]
        )
        return not any(map(exceeded, reservations, balances))

    async def _take(self, reservations: Sequence[Reservation], is_trial: bool = False) -> bool:
        """Raises a refusal, unless this is a trial."""
        balances = await self._ledger.take(self._request_id, reservations) if reservations else ()
        if not any(map(_exceeded_of, balances)):
            self._show(reservations, balances, is_granted=True)
            return True
        if is_trial:
            return False
        self._show(reservations, balances, is_granted=False)
        pairs = zip(reservations, balances, strict=True)
        refusals = [_refusal(each, balance, balance.exceeded) for each, balance in pairs if balance.exceeded]
        raise max(refusals, key=lambda refusal: refusal.retry_after or 0)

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
