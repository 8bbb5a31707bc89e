"""The ledger of one gateway. Counts go by names, so a reload or a rotation resets nothing."""

import functools
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import date

from msgspec import Struct

from gateway.audit.record import timestamp
from gateway.config.schema import Quota
from gateway.core.account import Account
from gateway.core.periods import PERIODS, Period, start_of
from gateway.limits.ledger import (
    Balance,
    Charge,
    Minute,
    OnThreshold,
    Reservation,
    Spent,
    exceeded,
    first_threshold,
    thresholds_crossed,
)

MAX_REMEMBERED_USERS = 120_000  # whose spend is in memory; clients can invent their names
_WINDOW_SECONDS = 60
_KEPT_PERIODS = 3
_QUIET_MINUTE = Minute()

DailySpend = Iterable[tuple[str, float]]  # each UTC day, and its cost


class _Window:
    """Amounts that count for a minute each. Most hold only a few, and a deque would take 600 bytes for those."""

    __slots__ = ("_entries", "_first", "_used")

    def __init__(self) -> None:
        self._entries: list[tuple[float, int]] = []  # when each ends, and its amount
        self._first = 0  # the place of the oldest that still counts
        self._used = 0

    def add(self, amount: int, now: float) -> None:
        self._entries.append((now + _WINDOW_SECONDS, amount))
        self._used += amount

    def read(self, limit: int | None, now: float) -> Minute:
        entries = self._entries
        if entries and entries[self._first][0] <= now:
            self._drop_ended(now)
        if not entries:
            return _QUIET_MINUTE
        frees_in = 0 if limit is None or self._used < limit else self._frees_at(limit) - now
        return Minute(self._used, frees_in, entries[-1][0] - now)

    def _frees_at(self, limit: int) -> float:
        left, place = self._used, self._first
        while (left := left - self._entries[place][1]) >= limit:
            place += 1
        return self._entries[place][0]

    def _drop_ended(self, now: float) -> None:
        entries = self._entries
        while self._first < len(entries) and entries[self._first][0] <= now:
            self._used -= entries[self._first][1]
            self._first += 1
        if 2 * self._first >= len(entries):
            del entries[: self._first]
            self._first = 0


class _Activity(Struct):
    """An account's running requests and its last minute. It is forgotten once it has neither."""

    holders: int = 0
    last_used: float = 0
    active: int = 0
    reserved_tokens: int = 0
    reserved_cost: float = 0
    requests: _Window | None = None
    tokens: _Window | None = None


_IDLE = _Activity()


class _Holding(Struct):
    """What one request holds of one account."""

    is_active: bool = False
    tokens: int | None = None
    cost: float = 0


class _Spend:
    """By period. Those before the latest are kept a while, for a clock that is set back."""

    __slots__ = ("_by_period",)

    def __init__(self) -> None:
        self._by_period: dict[tuple[Period, str], float] = {}

    def add(self, periods: Iterable[tuple[Period, str]], cost: float) -> None:
        spent = self._by_period
        for period in periods:
            try:
                spent[period] += cost
            except KeyError:
                spent[period] = cost
                for outdated in sorted(other for other in spent if other[0] == period[0])[:-_KEPT_PERIODS]:
                    del spent[outdated]

    def as_of(self, today: str) -> Spent:
        (day, week, month), spent = _periods_of(today), self._by_period
        return spent.get(day, 0), spent.get(week, 0), spent.get(month, 0)


@functools.lru_cache(maxsize=64)
def _periods_of(day: str) -> list[tuple[Period, str]]:
    """Each with its first day."""
    return [(period, start_of(period, date.fromisoformat(day)).isoformat()) for period in PERIODS]


class MemoryLedger:
    def __init__(self, read_spend: Callable[[Account], Awaitable[DailySpend]], on_threshold: OnThreshold) -> None:
        """`read_spend` gives the days that still count from the log, for a user who is no longer in memory."""
        self._read_spend = read_spend
        self._on_threshold = on_threshold
        self._activity: OrderedDict[Account, _Activity] = OrderedDict()  # the least recently used first
        self._holdings: dict[str, dict[Account, _Holding]] = {}
        self._spend: dict[Account, _Spend] = {}
        self._users_spend: OrderedDict[Account, _Spend] = OrderedDict()
        self._has_forgotten_users = False

    def add_spend(self, account: Account, day: str, cost: float) -> None:
        """Count a cost that no request of this gateway settles, such as one from before its start."""
        if account.user and self._has_forgotten_users and account not in self._users_spend:
            return  # the log has it, with the rest of that user's
        self._spend_of(account).add(_periods_of(day), cost)

    def carry_over(self, account: Account, day: str, balance: Balance) -> None:
        """Count what another ledger's balance had as spent on that day."""
        for period in _periods_of(day):
            self._spend_of(account).add([period], balance.spent[period[0]])

    async def take(self, request_id: str, reservations: Sequence[Reservation]) -> list[Balance]:
        for reservation in reservations if self._has_forgotten_users else ():
            if reservation.cost is not None:
                await self._recall(reservation.account)
        now, today, held = time.monotonic(), timestamp()[:10], self._holdings.get(request_id, {})
        balances, is_granted = [], True
        for reservation in reservations:
            balances.append(balance := self._balance(reservation, held, now, today))
            if limit := exceeded(reservation, balance):
                balance.exceeded, is_granted = limit, False
        if is_granted:
            self._holdings[request_id] = held
            for reservation in reservations:
                self._grant(held, reservation, now)
        return balances

    def settle(self, request_id: str, accounts: Sequence[tuple[Account, Quota]], charge: Charge) -> None:
        if held := self._holdings.pop(request_id, None):
            now = time.monotonic()
            for account, holding in held.items():
                self._release(account, holding, charge.tokens, now)
            self._forget_idle(now)
        today = None
        for account, quota in accounts if charge.cost else ():
            if budget := quota.budget:
                today = today or timestamp()[:10]
                before = self._spent(account, today)
                self.add_spend(account, charge.day, charge.cost)
                if max(before) + charge.cost >= first_threshold(budget):
                    for threshold in thresholds_crossed(account, budget, before, self._spent(account, today)):
                        self._on_threshold(threshold)
            elif not account.user:
                self.add_spend(account, charge.day, charge.cost)

    async def balance(self, account: Account) -> Balance:
        await self._recall(account)
        return self._balance(Reservation(account, Quota(), tokens=0, cost=0), {}, time.monotonic(), timestamp()[:10])

    def _spent(self, account: Account, today: str) -> Spent:
        spend = (self._users_spend if account.user else self._spend).get(account)
        return spend.as_of(today) if spend else (0, 0, 0)

    def _balance(self, reservation: Reservation, held: dict[Account, _Holding], now: float, today: str) -> Balance:
        account, quota = reservation.account, reservation.quota
        activity = self._activity.get(account, _IDLE)
        balance = Balance(activity.active, reserved_tokens=activity.reserved_tokens)
        if activity.requests:
            balance.requests = activity.requests.read(quota.requests_per_minute, now)
        if activity.tokens and reservation.tokens is not None:
            balance.tokens = activity.tokens.read(quota.tokens_per_minute, now)
        if reservation.cost is not None:
            balance.spent_today, balance.spent_this_week, balance.spent_this_month = self._spent(account, today)
            balance.reserved_cost = activity.reserved_cost
            if account in held:
                balance.reserved_cost = max(activity.reserved_cost - held[account].cost, 0)
        return balance

    def _grant(self, held: dict[Account, _Holding], reservation: Reservation, now: float) -> None:
        account, quota = reservation.account, reservation.quota
        activity = self._activity.get(account) or self._activity.setdefault(account, _Activity())
        if (holding := held.get(account)) is None:
            holding = held[account] = _Holding()
            activity.holders += 1
        if reservation.is_start:
            holding.is_active = True
            activity.active += 1
            if quota.requests_per_minute:
                activity.requests = activity.requests or _Window()
                activity.requests.add(1, now)
        if reservation.tokens is not None and quota.tokens_per_minute:
            holding.tokens = reservation.tokens
            activity.reserved_tokens += reservation.tokens
        if reservation.cost is not None:
            activity.reserved_cost += reservation.cost - holding.cost
            holding.cost = reservation.cost

    def _release(self, account: Account, holding: _Holding, tokens: int, now: float) -> None:
        activity = self._activity[account]
        activity.holders -= 1
        activity.active -= holding.is_active
        # With no holder left it is exactly 0, which a sum of floats need not be.
        activity.reserved_cost = activity.reserved_cost - holding.cost if activity.holders else 0
        if holding.tokens is not None:
            activity.reserved_tokens -= holding.tokens
            activity.tokens = activity.tokens or _Window()
            activity.tokens.add(tokens, now)
        activity.last_used = now
        if activity.holders or activity.requests or activity.tokens:
            self._activity.move_to_end(account)
        else:
            del self._activity[account]

    def _forget_idle(self, now: float) -> None:
        while self._activity:
            account, activity = next(iter(self._activity.items()))
            if activity.last_used > now - _WINDOW_SECONDS:
                return
            if activity.holders:
                activity.last_used = now
                self._activity.move_to_end(account)
            else:
                del self._activity[account]

    def _spend_of(self, account: Account) -> _Spend:
        if not account.user:
            return self._spend.get(account) or self._spend.setdefault(account, _Spend())
        spend = self._users_spend.get(account) or self._users_spend.setdefault(account, _Spend())
        self._users_spend.move_to_end(account)
        if len(self._users_spend) > MAX_REMEMBERED_USERS:
            self._users_spend.popitem(last=False)
            self._has_forgotten_users = True
        return spend

    async def _recall(self, account: Account) -> None:
        if account in self._users_spend:
            self._users_spend.move_to_end(account)
        elif account.user and self._has_forgotten_users:
            days = await self._read_spend(account)
            if account not in self._users_spend:  # another request may have been quicker
                spend = self._spend_of(account)
                for day, cost in days:
                    spend.add(_periods_of(day), cost)
