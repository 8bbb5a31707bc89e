"""Limits and budgets, counted in memory and with a clock that the test sets."""

from datetime import datetime
from types import SimpleNamespace

import pytest

from gateway.config.schema import Budget, Config, Key, Quota
from gateway.core.account import Account, user_digest
from gateway.core.call import Call
from gateway.core.errors import ApiError
from gateway.keys.keyring import Keyring
from gateway.limits import memory_ledger
from gateway.limits.ledger import Balance, Charge
from gateway.limits.memory_ledger import MemoryLedger
from gateway.limits.meter import Meter
from tests.support.audit_log import today

CALL = Call("chat", {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 94})


class Office:
    def __init__(self, monkeypatch):
        self.now, self.logged, self.thresholds, self.requests = 0, {}, [], 0
        self.ledger = MemoryLedger(self.read_spend, self.thresholds.append)
        monkeypatch.setattr(memory_ledger, "time", SimpleNamespace(monotonic=lambda: self.now))

    async def read_spend(self, account):
        return [(today(), self.logged.get(account, 0))]

    async def start(self, key, user=None, reserve=None):
        self.requests += 1
        self.headers = {}
        meter = Meter(self.ledger, Keyring(Config(upstreams=(), keys=(key,))), key, str(self.requests), self.headers)
        try:
            await meter.admit_call(CALL, user)
            if reserve is not None:
                await meter.reserve(0, reserve)
            await meter.take_deferred()
        except ApiError:
            meter.settle(Charge(today(), 0, 0))
            raise
        return meter

    async def refusal(self, *arguments, **options):
        with pytest.raises(ApiError) as refused:
            await self.start(*arguments, **options)
        return refused.value


@pytest.fixture
def office(monkeypatch):
    return Office(monkeypatch)


async def test_the_minute_slides_and_refusals_do_not_count(office):
    key = Key(name="a", requests_per_minute=2)
    for office.now in (4.4, 30):
        await office.start(key)
        assert office.headers["x-ratelimit-reset-requests"] == "60s"
    office.now = 59.4
    assert (await office.refusal(key)).retry_after == pytest.approx(5)
    office.now = 65
    await office.start(key)
    office.now = 66
    await office.refusal(key)


async def test_tokens_are_reserved_and_then_count_for_a_minute_as_they_were_used(office):
    key = Key(name="a", tokens_per_minute=150)
    first, second = await office.start(key), await office.start(key)
    assert office.headers["x-ratelimit-remaining-tokens"] == "0"
    assert (await office.refusal(key)).retry_after == 1
    first.settle(Charge(today(), 10, 0))
    office.now = 20
    second.settle(Charge(today(), 145, 0))
    assert (await office.refusal(key)).retry_after == 40
    office.now = 80
    await office.start(key)
    assert office.headers["x-ratelimit-remaining-tokens"] == "50"


async def test_only_the_current_period_counts(office):
    account = Account("key", "a")
    office.ledger.add_spend(account, "2001-01-01", 100)
    await office.start(Key(name="a", budget=Budget(day=1, month=1)), reserve=0)
    office.ledger.carry_over(account, today(), Balance(spent_this_month=5))
    await office.start(Key(name="a", budget=Budget(day=1)), reserve=0)
    assert "monthly" in (await office.refusal(Key(name="a", budget=Budget(day=1, month=5)), reserve=0)).message


@pytest.mark.parametrize(
    ("date", "spent"),
    [("2026-12-31", (4, 6, 7)), ("2027-01-01", (8, 14, 8)), ("2027-01-03", (0, 14, 8)), ("2027-01-04", (0, 0, 8))],
)
async def test_a_week_runs_from_monday_across_the_end_of_a_month(office, monkeypatch, date, spent):
    account = Account("key", "a")
    for day, cost in {"2026-12-27": 1, "2026-12-28": 2, "2026-12-31": 4, "2027-01-01": 8}.items():
        if day <= date:
            office.ledger.add_spend(account, day, cost)
    monkeypatch.setattr(memory_ledger, "timestamp", lambda: date)
    assert tuple((await office.ledger.balance(account)).spent.values()) == spent


@pytest.mark.parametrize(("day", "period", "days"), [(27, "monthly", 5), (30, "weekly", 5)])
async def test_a_refusal_names_the_spent_period_that_ends_last(office, monkeypatch, day, period, days):
    clock = SimpleNamespace(now=lambda zone: datetime(2026, 12, day, tzinfo=zone), combine=datetime.combine)
    monkeypatch.setattr("gateway.limits.meter.datetime", clock)
    refusal = await office.refusal(Key(name="a", budget=Budget(day=0, week=0, month=0)), reserve=0)
    assert (period in refusal.message, refusal.retry_after) == (True, days * 86400)


async def test_each_threshold_is_crossed_once(office):
    key = Key(name="a", budget=Budget(day=10, month=100))
    for cost in (7, 1, 1, 5):
        (await office.start(key, reserve=1)).settle(Charge(today(), 0, cost))
    assert [(each.period, each.percent) for each in office.thresholds] == [("day", 80), ("day", 100)]


async def test_invented_users_take_bounded_memory_and_a_forgotten_one_keeps_its_spend(office, monkeypatch):
    monkeypatch.setattr(memory_ledger, "MAX_REMEMBERED_USERS", 50)
    key = Key(name="a", per_user=Quota(requests_per_minute=5, tokens_per_minute=1000, budget=Budget(day=1)))
    for number in range(1000):
        office.now = number
        (await office.start(key, f"user {number}", reserve=1)).settle(Charge(today(), 10, 1))
        office.logged[Account("key", "a", user_digest(f"user {number}"))] = 1
    ledger = office.ledger
    assert (len(ledger._users_spend), len(ledger._holdings)) == (50, 0)
    assert len(ledger._activity) <= 62
    assert "This user of this key has spent" in (await office.refusal(key, "user 0", reserve=1)).message
