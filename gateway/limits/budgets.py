"""How full each budget is, and when it will run out. It reads the log, so running requests do not count yet."""

from collections.abc import Iterator, Mapping
from datetime import UTC, date, datetime, time
from typing import NamedTuple

from gateway.audit.spend import spend_totals
from gateway.config.schema import Quota, Rules
from gateway.core.account import Account
from gateway.core.periods import PERIODS, Period, end_of, start_of
from gateway.db.connection import Connection


class BudgetUse(NamedTuple):
    account: Account
    period: Period
    budget: float
    spent: float
    started_on: date
    resets_on: date
    runs_out_at: datetime | None  # None if it is spent already, or will last until it resets

    @property
    def share(self) -> float:
        return self.spent / self.budget if self.budget else 1


def budget_uses(db: Connection, owners: Mapping[Account, Rules], now: datetime) -> list[BudgetUse]:
    """Of these keys and teams, and of each of their users who has spent anything, fullest first."""
    with db.snapshot():
        uses = [use for period in PERIODS for use in _uses_in(period, db, owners, now)]
    # A budget of 0 is full on purpose, and would crowd out those that need someone.
    return sorted(uses, key=lambda use: (not use.budget, -use.share, use.account))


def _uses_in(period: Period, db: Connection, owners: Mapping[Account, Rules], now: datetime) -> Iterator[BudgetUse]:
    def budget_of(quota: Quota | None) -> float | None:
        return getattr(quota and quota.budget, period, None)

    limited = {
        owner: rules for owner, rules in owners.items() if (budget_of(rules), budget_of(rules.per_user)) != (None, None)
    }
    if not limited:
        return
    today = now.date()
    started_on, resets_on = start_of(period, today), end_of(period, today)
    totals = spend_totals(db, [owner.name for owner in limited], started_on)
    for account, (spent, first_day) in (dict.fromkeys(limited, (0.0, today)) | totals).items():
        rules = limited.get(account._replace(user=""))
        budget = budget_of(rules.per_user if rules and account.user else rules)
        if budget is not None:
            runs_out_at = _runs_out_at(budget, spent, _midnight(first_day), now, _midnight(resets_on))
            yield BudgetUse(account, period, budget, spent, started_on, resets_on, runs_out_at)


def _runs_out_at(budget: float, spent: float, start: datetime, now: datetime, end: datetime) -> datetime | None:
    """The rate is that since the first day with any spend, so that a key which is new this month does not seem slow."""
    if not 0 < spent < budget or now <= start or budget / spent >= (end - start) / (now - start):
        return None
    return start + (now - start) * (budget / spent)


def _midnight(day: date) -> datetime:
    return datetime.combine(day, time(), UTC)
