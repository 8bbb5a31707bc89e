"""The one interface through which limits are counted, and the rules that each implementation applies."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from gateway.config.schema import Budget, Quota
from gateway.core.account import Account
from gateway.core.periods import PERIODS, Period

Limit = Literal["requests_per_minute", "max_concurrency", "tokens_per_minute", "spent", "reserved"]

Spent = tuple[float, float, float]  # in each of the PERIODS

THRESHOLDS = (80, 100)  # percent of a budget, lowest first


class Reservation(Struct, frozen=True):
    """What a request wants from one account. Each part counts only where the quota has a limit for it."""

    account: Account
    quota: Quota
    is_start: bool = False  # a place among the running requests, and among this minute's
    tokens: int | None = None  # to reserve
    cost: float | None = None  # to reserve, in place of what the request had reserved before
    billed: float = 0  # the part of `cost` that its earlier attempts have spent already


class Minute(Struct, frozen=True, gc=False):
    """The requests, or the tokens, of the last 60 seconds."""

    used: int = 0
    frees_in: float = 0  # seconds until `used` is below the limit
    empties_in: float = 0


class Balance(Struct, gc=False):
    """An account's counts, without the reservation that is being decided."""

    active: int = 0
    requests: Minute = Minute()
    tokens: Minute = Minute()  # of requests that have ended
    reserved_tokens: int = 0
    spent_today: float = 0
    spent_this_week: float = 0
    spent_this_month: float = 0
    reserved_cost: float = 0
    exceeded: Limit | None = None  # that kept the reservation from being granted

    @property
    def spent(self) -> dict[Period, float]:
        return {"day": self.spent_today, "week": self.spent_this_week, "month": self.spent_this_month}


class Charge(Struct, frozen=True, gc=False):
    """What a request came to."""

    day: str  # on which it started, in UTC
    tokens: int
    cost: float


class Threshold(NamedTuple):
    """A share of a budget that a charge has reached."""

    account: Account
    period: Period
    percent: int
    budget: float


OnThreshold = Callable[[Threshold], None]


class Ledger(Protocol):
    async def take(self, request_id: str, reservations: Sequence[Reservation]) -> list[Balance]:
        """Grant them all in one step, unless `exceeded` objects to one. Returns the balance that each one met.

        A balance may lack the minute's tokens, or the costs, where the reservation asks for none.
        """

    def settle(self, request_id: str, accounts: Sequence[tuple[Account, Quota]], charge: Charge) -> None:
        """Release all that the request holds, and charge the accounts. It does not wait, so nothing can skip it."""

    async def balance(self, account: Account) -> Balance: ...


def exceeded(reservation: Reservation, balance: Balance) -> Limit | None:
    """The limit that keeps a reservation from being granted.

    Tokens and cost are granted while what is used and reserved is under the limit, however much is asked for. So one
    large request can always run, and a burst overshoots by no more than one request.
    """
    quota = reservation.quota
    if reservation.is_start:
        if quota.requests_per_minute and balance.requests.used >= quota.requests_per_minute:
            return "requests_per_minute"
        if quota.max_concurrency and balance.active >= quota.max_concurrency:
            return "max_concurrency"
    most_tokens = reservation.tokens is not None and quota.tokens_per_minute
    if most_tokens and balance.tokens.used + balance.reserved_tokens >= most_tokens:
        return "tokens_per_minute"
    if reservation.cost is not None and spent_periods(quota, balance, reservation.billed + balance.reserved_cost):
        return "spent" if spent_periods(quota, balance, reservation.billed) else "reserved"
    return None


def spent_periods(quota: Quota, balance: Balance, more: float) -> list[Period]:
    """Those whose budget would be spent with this much more."""
    periods: list[Period] = []
    if budget := quota.budget:
        if budget.day is not None and balance.spent_today + more >= budget.day:
            periods.append("day")
        if budget.week is not None and balance.spent_this_week + more >= budget.week:
            periods.append("week")
        if budget.month is not None and balance.spent_this_month + more >= budget.month:
            periods.append("month")
    return periods


@functools.lru_cache(maxsize=1024)
def first_threshold(budget: Budget) -> float:
    """While less than this is spent in every period, none is crossed."""
    return min(filter(None, (budget.day, budget.week, budget.month)), default=math.inf) * THRESHOLDS[0] / 100


def thresholds_crossed(account: Account, budget: Budget, before: Spent, after: Spent) -> list[Threshold]:
    amounts = zip(PERIODS, (budget.day, budget.week, budget.month), before, after, strict=True)
    return [
        Threshold(account, period, percent, amount)
        for period, amount, earlier, later in amounts
        if amount
        for percent in THRESHOLDS
        if earlier < amount * percent / 100 <= later
    ]
