"""The ledger that gateways share. migrations/postgres/0002_sharing.sql does the counting."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import astuple

from gateway.audit.commit.lease import Lease
from gateway.audit.record import timestamp
from gateway.cluster.channel import Channel, unreachable
from gateway.config.postgres_url import PostgresUrl
from gateway.config.schema import Budget, Quota
from gateway.core.account import Account
from gateway.core.jsonio import Json
from gateway.db.connection import StoreError, StoreUnavailable
from gateway.limits.ledger import THRESHOLDS, Balance, Charge, Minute, OnThreshold, Reservation, Threshold, exceeded
from gateway.limits.memory_ledger import DailySpend, MemoryLedger

# The commit of a request's end has released it for all to see, so its settling can wait to share a round.
_SETTLING_SECONDS = 0.02
_MAX_UNSENT_SETTLEMENTS = 100_000  # while the database is away
_MAX_IN_A_ROUND = 200  # of takes, and of settlements
_MAX_COST = 1e100  # a client chooses `max_tokens`, and a sum that overflowed would fail the whole round
_NO_BUDGET = Budget()


class _Take(NamedTuple):
    request_id: str
    reservations: Sequence[Reservation]
    balances: asyncio.Future[list[Balance] | None]  # None where the database is out of reach


class _Settlement(NamedTuple):
    request_id: str
    accounts: Sequence[tuple[Account, Quota]]
    charge: Charge
    held: Sequence[Account]


class SharedLedger(Channel):
    statement = "CALL committed(update_ledger($1, $2, $3, $4))"
    subject = "Limits"

    def __init__(
        self, url: PostgresUrl, lease: Lease, on_threshold: OnThreshold, serves_alone: Callable[[], bool]
    ) -> None:
        """`serves_alone` says whether requests go on while the database is away. They are then counted in memory."""
        super().__init__(url, lease)
        self._on_threshold = on_threshold
        self._serves_alone = serves_alone
        self._held: dict[str, dict[Account, Json]] = {}  # by request, as rows of `holding`
        self._takes: list[_Take] = []
        self._settlements: deque[_Settlement] = deque(maxlen=_MAX_UNSENT_SETTLEMENTS)
        self._sent_takes: list[_Take] = []
        self._sent_settlements: list[_Settlement] = []
        self._stand_in: MemoryLedger | None = None
        self._last_seen: dict[Account, tuple[str, Balance]] = {}  # of keys and teams with a budget, with the day

    async def take(self, request_id: str, reservations: Sequence[Reservation]) -> list[Balance]:
        # Noted first, so that a grant is released even where its answer finds nobody waiting.
        held = self._held.setdefault(request_id, {})
        for reservation in reservations:
            held.setdefault(reservation.account, {"is_active": False, "tokens": None, "cost": 0})
        balances = None if self.is_down and self._serves_alone() else await self._ask(request_id, reservations)
        if balances is None:
            if not self._serves_alone():
                raise unreachable()
            self._stand_in = self._stand_in or self._ledger_from_last_seen()
            balances = await self._stand_in.take(request_id, reservations)
            self._note_decision(request_id, reservations, balances)
            self.reclaim_later()
        return balances

    def settle(self, request_id: str, accounts: Sequence[tuple[Account, Quota]], charge: Charge) -> None:
        held = self._held.pop(request_id, {})
        if self._stand_in:
            self._stand_in.settle(request_id, accounts, charge)
        if self.is_down and not (charge.tokens or charge.cost):
            self.reclaim_later()
        elif held or (charge.cost and any(quota.budget for _, quota in accounts)):
            self._settlements.append(_Settlement(request_id, accounts, charge, list(held)))
            self.send_within(_SETTLING_SECONDS)

    async def balance(self, account: Account) -> Balance:
        balances = await self._ask("", [Reservation(account, Quota())])
        if balances is None:
            raise unreachable()
        return balances[0]

    def compose(self, is_reclaim: bool) -> Json | None:
        takes = [take for take in self._sent_takes + self._takes if not take.balances.done()]
        self._sent_takes, self._takes = takes[:_MAX_IN_A_ROUND], takes[_MAX_IN_A_ROUND:]
        while self._settlements and len(self._sent_settlements) < _MAX_IN_A_ROUND:
            self._sent_settlements.append(self._settlements.popleft())
        if not (is_reclaim or self._sent_takes or self._sent_settlements):
            return None
        accounts = [reservation.account for take in self._sent_takes for reservation in take.reservations]
        for settlement in self._sent_settlements:
            accounts += [*settlement.held, *(account for account, _ in settlement.accounts)]
        return {
            "owners": list({f"{account.owner} {account.name}" for account in accounts}),
            "held": self._holdings() if is_reclaim else [],
            "settlements": [_encode_settlement(settlement) for settlement in self._sent_settlements],
            "percents": THRESHOLDS,
            "takes": [self._encode_take(take) for take in self._sent_takes],
        }

    def receive(self, answer: Any) -> None:
        was_full = len(self._sent_settlements) == _MAX_IN_A_ROUND
        takes, self._sent_takes, self._sent_settlements, self._stand_in = self._sent_takes, [], [], None
        for take, shown in zip(takes, answer["standings"], strict=True):
            balances = [_decode_balance(each) for each in shown]
            for reservation, balance in zip(take.reservations, balances, strict=True):
                balance.exceeded = exceeded(reservation, balance)
                if reservation.quota.budget and not reservation.account.user:
                    self._last_seen[reservation.account] = timestamp()[:10], balance
            self._note_decision(take.request_id, take.reservations, balances)
            if not take.balances.done():
                take.balances.set_result(balances)
        for row in answer["thresholds"]:
            account = Account(row["owner"], row["name"], row["user_digest"])
            self._on_threshold(Threshold(account, row["period"], row["percent"], float(row["budget"])))
        if self._takes or was_full or len(self._settlements) >= _MAX_IN_A_ROUND:
            self.send_soon()
        elif self._settlements:
            self.send_within(_SETTLING_SECONDS)

    def fail(self, error: StoreError) -> None:
        if not isinstance(error, StoreUnavailable):
            self._sent_settlements = []  # a value that the database refuses would fail every later round too
        takes, self._sent_takes, self._takes = self._sent_takes + self._takes, [], []
        for take in takes:
            if not take.balances.done():
                take.balances.set_result(None)

    def _ask(self, request_id: str, reservations: Sequence[Reservation]) -> asyncio.Future[list[Balance] | None]:
        self._takes.append(_Take(request_id, reservations, self._loop.create_future()))
        self.send_soon()
        return self._takes[-1].balances

    def _encode_take(self, take: _Take) -> Json:
        has_reserved = any(holding["cost"] for holding in self._held.get(take.request_id, {}).values())
        return {
            "request_id": take.request_id,
            "has_cost": has_reserved or any(reservation.billed for reservation in take.reservations),
            "demands": [_encode_reservation(reservation) for reservation in take.reservations],
        }

    def _note_decision(self, request_id: str, reservations: Sequence[Reservation], balances: list[Balance]) -> None:
        held = self._held.get(request_id)
        if held is None or any(balance.exceeded for balance in balances):
            return
        for reservation in reservations:
            holding = held[reservation.account]
            holding["is_active"] |= reservation.is_start
            if reservation.tokens is not None and reservation.quota.tokens_per_minute:
                holding["tokens"] = reservation.tokens
            if reservation.cost is not None:
                holding["cost"] = min(reservation.cost, _MAX_COST)

    def _holdings(self) -> list[Json]:
        return [
            {"request_id": request_id, **_encode_account(account), **holding}
            for request_id, held in self._held.items()
            for account, holding in held.items()
        ]

    def _ledger_from_last_seen(self) -> MemoryLedger:
        """So that an outage does not refill a budget. Its thresholds are announced once the database is back."""
        ledger = MemoryLedger(_no_spend, on_threshold=lambda threshold: None)
        for account, (day, balance) in self._last_seen.items():
            ledger.carry_over(account, day, balance)
        return ledger


async def _no_spend(account: Account) -> DailySpend:
    return ()


def _encode_account(account: Account) -> Json:
    return {"owner": account.owner, "name": account.name, "user_digest": account.user}


def _encode_budget(account: Account, quota: Quota) -> Json:
    budget = quota.budget or _NO_BUDGET
    return _encode_account(account) | {
        "day_budget": budget.day,
        "week_budget": budget.week,
        "month_budget": budget.month,
    }


def _encode_reservation(reservation: Reservation) -> Json:
    quota = reservation.quota
    return _encode_budget(reservation.account, quota) | {
        "max_concurrency": quota.max_concurrency,
        "requests_per_minute": quota.requests_per_minute,
        "tokens_per_minute": quota.tokens_per_minute,
        "is_start": reservation.is_start,
        "tokens": reservation.tokens,
        "cost": None if reservation.cost is None else min(reservation.cost, _MAX_COST),
        "billed": min(reservation.billed, _MAX_COST),
    }


def _encode_settlement(settlement: _Settlement) -> Json:
    day, tokens, cost = astuple(settlement.charge)
    # A user's spend is kept only where the user has a budget.
    charged = [
        _encode_budget(account, quota) for account, quota in settlement.accounts if quota.budget or not account.user
    ]
    return {
        "request_id": settlement.request_id,
        "day": day,
        "tokens": tokens,
        "cost": min(cost, _MAX_COST),
        "accounts": charged if cost else [],
    }


def _decode_balance(row: Json) -> Balance:
    return Balance(requests=Minute(**row.pop("requests")), tokens=Minute(**row.pop("tokens")), **row)
