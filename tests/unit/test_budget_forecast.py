"""When a budget will run out."""

from contextlib import closing
from datetime import UTC, date, datetime

import pytest

from gateway.config.schema import Budget, Key
from gateway.core.account import Account
from gateway.limits.budgets import budget_uses
from tests.support.audit_log import Log

NOW = datetime(2026, 9, 11, tzinfo=UTC)  # a Friday


@pytest.mark.parametrize(
    "budget, spend, now, share, runs_out_on",
    [
        (Budget(month=100), {"08-31": 90, "09-01": 20, "09-10": 30}, NOW, 0.5, date(2026, 9, 21)),
        (Budget(month=100), {"09-10": 25}, NOW, 0.25, date(2026, 9, 14)),  # a new key
        (Budget(month=100), {"09-01": 25}, NOW, 0.25, None),
        (Budget(month=1e300), {"09-01": 1e-9}, NOW, 0, None),
        (Budget(month=10), {"09-01": 12}, NOW, 1.2, None),
        (Budget(week=10), {"08-30": 9, "08-31": 5}, NOW.replace(day=2), 0.5, date(2026, 9, 4)),
        (Budget(day=10), {"09-11": 5}, NOW.replace(hour=6), 0.5, date(2026, 9, 11)),
        (Budget(day=10), {"09-11": 5}, NOW, 0.5, None),
        (Budget(day=10), {}, NOW, 0, None),
        (Budget(day=0), {}, NOW, 1, None),
    ],
)
def test_the_forecast(tmp_path, budget, spend, now, share, runs_out_on):
    with closing(Log(tmp_path)) as log:
        for day, cost in spend.items():
            log.maintain(add_spend, f"2026-{day}", cost)
        (use,) = log.read(budget_uses, {Account("key", "app"): Key(name="app", budget=budget)}, now)
    assert use.share == pytest.approx(share) and (use.runs_out_at and use.runs_out_at.date()) == runs_out_on


def add_spend(db, day, cost):
    with db.transaction():
        db.execute("INSERT INTO spend (day, key_name, cost) VALUES (:day, 'app', :cost)", day=day, cost=cost)
