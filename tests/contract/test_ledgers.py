"""What every ledger does: one gateway's in memory, and that of several in PostgreSQL."""

import asyncio
import itertools
import time
from datetime import date, timedelta
from types import SimpleNamespace

import pytest
from msgspec.structs import astuple, replace

from gateway.audit.record import timestamp
from gateway.audit.spend import period_starts
from gateway.config.schema import Budget, Quota
from gateway.core.account import Account
from gateway.limits import memory_ledger
from gateway.limits.ledger import Charge, Reservation, exceeded
from gateway.limits.memory_ledger import MemoryLedger
from testbed.postgres import query
from tests.support.nodes import running_nodes

KEY, TEAM, USER = Account("key", "a"), Account("team", 'it\'s "ours"'), Account("key", "a", "digest")


class Books:
    """Gives each request to the next of the ledgers, which are all to act as one."""

    def __init__(self, ledgers, thresholds, let_pass):
        self.thresholds, self.let_pass = thresholds, let_pass
        self._ledgers = ledgers
        self._numbers = itertools.count()

    async def take(self, *reservations, after=None):
        number = after.number if after else next(self._numbers)
        balances = await self._ledger_of(number).take(f"req_{number}", reservations)
        limit = next(filter(None, map(exceeded, reservations, balances)), None)
        return SimpleNamespace(number=number, reservations=reservations, balance=balances[0], limit=limit)

    async def settle(self, taken, tokens=0, cost=0, day=None):
        ledger, accounts = self._ledger_of(taken.number), [(each.account, each.quota) for each in taken.reservations]
        ledger.settle(f"req_{taken.number}", accounts, Charge(day or timestamp()[:10], tokens, cost))
        return await ledger.balance(accounts[0][0])

    def use_one_ledger(self):
        self._ledgers = self._ledgers[:1]

    def _ledger_of(self, number):
        return self._ledgers[number % len(self._ledgers)]


@pytest.fixture(params=["memory", "postgresql"])
async def books(request, monkeypatch, postgres):
    if request.param == "memory":
        thresholds, passed = [], []
        monkeypatch.setattr(memory_ledger, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(passed)))
        yield Books([MemoryLedger(None, thresholds.append)], lambda: thresholds, passed.append)
        return
    url = postgres.create_database()

    def let_pass(seconds):
        query(url, "UPDATE minute_entry SET ends_at = ends_at - make_interval(secs => $1)", seconds)

    async with running_nodes(url, 2) as nodes:
        ledgers = [node.ledger for node in nodes]
        yield Books(ledgers, lambda: [each for node in nodes for each in node.thresholds], let_pass)


@pytest.mark.parametrize(
    ("reservation", "limit"),
    [
        (Reservation(KEY, Quota(requests_per_minute=7), is_start=True), "requests_per_minute"),
        (Reservation(KEY, Quota(max_concurrency=7), is_start=True), "max_concurrency"),
        (Reservation(USER, Quota(tokens_per_minute=650), tokens=100), "tokens_per_minute"),
        (Reservation(TEAM, Quota(budget=Budget(month=0.65)), cost=0.1), "reserved"),
        (Reservation(TEAM, Quota(budget=Budget(week=0.65)), cost=0.1), "reserved"),
    ],
)
async def test_a_burst_gets_exactly_what_the_limit_allows(books, reservation, limit):
    burst = await asyncio.gather(*(books.take(reservation) for _ in range(60)))
    assert sorted(each.limit or "" for each in burst) == [""] * 7 + [limit] * 53


async def test_the_minute_slides_and_refusals_do_not_count(books):
    reservation = Reservation(KEY, Quota(requests_per_minute=2), is_start=True)
    await books.settle(await books.take(reservation))
    books.let_pass(20)
    await books.settle(await books.take(reservation))
    used, frees_in, empties_in = astuple((await books.take(reservation)).balance.requests)
    assert used == 2 and 30 < frees_in <= 40 and 50 < empties_in <= 60
    books.let_pass(41)
    assert [(await books.take(reservation)).limit for _ in range(2)] == [None, "requests_per_minute"]


async def test_an_empty_reservation_shows_the_requests_and_is_not_one(books):
    start = Reservation(KEY, Quota(requests_per_minute=5, max_concurrency=5), is_start=True)
    await books.take(start)
    look = await books.take(replace(start, is_start=False))
    taken = await books.take(start, after=look)
    assert [(each.balance.active, each.balance.requests.used) for each in (look, taken)] == [(1, 1), (1, 1)]
    assert (await books.settle(taken)).active == 1


async def test_reservations_are_granted_together_or_not_at_all(books):
    own, shared = Reservation(KEY, Quota(max_concurrency=5), True), Reservation(TEAM, Quota(max_concurrency=1), True)
    first = await books.take(own, shared)
    assert (await books.take(own, shared)).limit == "max_concurrency"
    assert (await books.settle(first)).active == 0
    assert (await books.take(own, shared)).limit is None


async def test_tokens_are_reserved_and_then_count_as_they_were_used(books):
    reservation = Reservation(KEY, Quota(tokens_per_minute=150), tokens=100)
    first, second = await books.take(reservation), await books.take(reservation)
    assert (await books.take(reservation)).balance.reserved_tokens == 200
    await books.settle(first, tokens=10)
    books.let_pass(20)
    await books.settle(second, tokens=145)
    refused = await books.take(reservation)
    assert (refused.limit, refused.balance.tokens.used, refused.balance.reserved_tokens) == (
        "tokens_per_minute",
        155,
        0,
    )
    assert 30 < refused.balance.tokens.frees_in <= 40


async def test_a_reservation_replaces_the_requests_own_and_ends_as_spend(books):
    quota = Quota(budget=Budget(day=1))
    first = await books.take(Reservation(USER, quota, cost=5))
    assert (await books.take(Reservation(USER, quota, cost=0.25), after=first)).limit is None
    second = await books.take(Reservation(USER, quota, cost=0.5))
    assert (second.limit, second.balance.reserved_cost) == (None, 0.25)
    balance = await books.settle(first, cost=1)
    assert (balance.spent_today, balance.spent_this_month, balance.reserved_cost) == (1, 1, 0.5)
    assert (await books.take(Reservation(USER, quota, cost=0))).limit == "spent"
    assert (await books.take(Reservation(KEY, quota, cost=0))).limit is None


async def test_takes_that_arrive_together_each_see_all_before_them(books):
    quota = Quota(max_concurrency=100, tokens_per_minute=10_000, budget=Budget(day=100))
    new = [Reservation(account, quota, is_start=True, tokens=10, cost=1) for account in (KEY, TEAM)]
    first = await books.take(*new)
    again = Reservation(KEY, quota, cost=5)
    refused = [new[0], Reservation(TEAM, Quota(max_concurrency=1), is_start=True)]
    takes = [(new, None), (refused, None), ([again], first), (new, None), (new, None)]
    books.use_one_ledger()
    taken = await asyncio.gather(*(books.take(*reservations, after=after) for reservations, after in takes))
    seen = [(each.balance.active, each.balance.reserved_tokens, each.balance.reserved_cost) for each in taken]
    assert seen == [(1, 10, 1), (2, 20, 2), (2, 20, 1), (2, 20, 6), (3, 30, 7)]


async def test_only_the_current_period_counts(books):
    taken = await books.take(Reservation(KEY, Quota(budget=Budget(day=1, month=1)), cost=1))
    assert (await books.settle(taken, cost=100, day="2001-01-01")).spent_this_month == 0
    assert books.thresholds() == []


async def test_a_week_counts_from_monday(books):
    reservation = Reservation(USER, Quota(budget=Budget(week=10)), cost=0)
    monday = date.fromisoformat(period_starts()["week"])
    await books.settle(await books.take(reservation), cost=100, day=str(monday - timedelta(1)))
    assert (await books.settle(await books.take(reservation), cost=8, day=str(monday))).spent_this_week == 8
    await books.settle(await books.take(reservation), cost=2)
    assert (await books.take(reservation)).limit == "spent"
    assert sorted(books.thresholds()) == [(USER, "week", 80, 10), (USER, "week", 100, 10)]


async def test_the_shared_week_outlasts_its_month(postgres):
    url = postgres.create_database()

    def set_clock(old, new):
        for name in ("tally_of", "reach_thresholds"):
            [row] = query(url, f"SELECT pg_get_functiondef('{name}'::regproc) AS source")
            query(url, row["source"].replace(old, new))

    async with running_nodes(url, 1) as [node]:
        books, reservation = Books([node.ledger], None, None), Reservation(USER, Quota(budget=Budget(week=10)), cost=0)
        set_clock("clock_timestamp()", "timestamptz '2099-01-01 12:00Z'")  # a Thursday
        await books.settle(await books.take(reservation), cost=100, day="2098-12-28")
        await books.settle(await books.take(reservation), cost=8, day="2098-12-29")
        query(url, "DELETE FROM spend WHERE day < '2098-12-29'")  # as upkeep does
        balance = await books.settle(await books.take(reservation), cost=1, day="2099-01-01")
        assert balance.spent == {"day": 1, "week": 9, "month": 1}
        assert node.thresholds == [(USER, "week", 80, 10)]


async def test_each_threshold_is_announced_once(books):
    reservation = Reservation(KEY, Quota(budget=Budget(day=10, month=100)), cost=0)
    running = [await books.take(reservation) for _ in range(12)]
    await asyncio.gather(*(books.settle(taken, cost=1) for taken in running))
    assert sorted(books.thresholds()) == [(KEY, "day", 80, 10), (KEY, "day", 100, 10)]


async def test_numbers_that_a_client_can_make_huge_are_counted(books):
    reservation = Reservation(KEY, Quota(tokens_per_minute=10**30, budget=Budget(day=1)), tokens=10**40, cost=1e308)
    first = await books.take(reservation)
    assert (first.limit, (await books.take(reservation)).limit) == (None, "tokens_per_minute")
    await books.settle(first)
    assert (await books.take(reservation)).limit is None
