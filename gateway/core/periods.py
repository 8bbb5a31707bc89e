"""The periods of a budget, in UTC. A week begins on Monday, and so can begin in the month before."""

from datetime import date, timedelta
from typing import Literal

Period = Literal["day", "week", "month"]

PERIODS: tuple[Period, ...] = ("day", "week", "month")
ADJECTIVES: dict[Period, str] = {"day": "daily", "week": "weekly", "month": "monthly"}


def start_of(period: Period, day: date) -> date:
    """The first day of the period that has this day."""
    return day - timedelta({"day": 0, "week": day.weekday(), "month": day.day - 1}[period])


def end_of(period: Period, day: date) -> date:
    """The first day of the next period."""
    return start_of(period, start_of(period, day) + timedelta({"day": 1, "week": 7, "month": 31}[period]))
