"""What keys, teams and users have spent, by day. It is kept apart from the requests, so pruning refills no budget."""

from collections.abc import Iterator, Sequence
from datetime import date
from typing import NamedTuple

from gateway.audit.record import timestamp
from gateway.core.account import Account
from gateway.core.periods import PERIODS, start_of
from gateway.db.connection import ByEngine, Connection

# A table of `owner`, `name`, `user_digest`, `day` and `cost`.
SPEND = ByEngine(
    sqlite="""(
        SELECT 'key' AS owner, key_name AS name, '' AS user_digest, day, cost FROM spend
        UNION ALL SELECT 'team', team, '', day, cost FROM team_spend
        UNION ALL SELECT owner, name, user, day, cost FROM user_spend
    )""",
    postgres="spend",
)
# By engine: the table that has users' spend, and its column for the user.
USER_SPEND = {"sqlite": ("user_spend", "user"), "postgres": ("spend", "user_digest")}

# SQLite's writes. In PostgreSQL, the function `add_spend` does the same.
_ADDING = "ON CONFLICT DO UPDATE SET cost = cost + excluded.cost"
ADD_KEY_SPEND = f"INSERT INTO spend VALUES (?, ?, ?) {_ADDING}"
ADD_TEAM_SPEND = f"INSERT INTO team_spend VALUES (?, ?, ?) {_ADDING}"
# The accounts are read from the request's row, where `erase` can take them away while the request runs.
ADD_USER_SPEND = f"""
    INSERT INTO user_spend (day, owner, name, user, cost)
    SELECT substr(started_at, 1, 10), json_extract(value, '$[0]'), json_extract(value, '$[1]'),
        json_extract(value, '$[2]'), cost
    FROM request, json_each(user_budgets) WHERE seq = ? AND cost > 0 {_ADDING}
"""
FORGET_USER_BUDGETS = "UPDATE request SET user_budgets = NULL WHERE seq = ?"


class Spend(NamedTuple):
    day: str
    account: Account
    cost: float


def period_starts() -> dict[str, str]:
    """The first day of each period that is running."""
    today = date.fromisoformat(timestamp()[:10])
    return {period: start_of(period, today).isoformat() for period in PERIODS}


def first_counted_day() -> str:
    """No budget counts what was spent before it."""
    return min(period_starts().values())


def spend_since(db: Connection, day: str) -> Iterator[Spend]:
    """What each account spent on each day, with users last and oldest first."""
    query = f"""
        SELECT CAST(day AS TEXT), cost, owner, name, user_digest FROM {db.spell(SPEND)}
        WHERE day >= :day ORDER BY CASE user_digest WHEN '' THEN owner ELSE 'user' END, 1
    """
    return (Spend(day, Account(*account), cost) for day, cost, *account in db.rows(query, day=day))


def spend_totals(db: Connection, names: Sequence[str], since: date) -> dict[Account, tuple[float, date]]:
    """Of the keys and teams with these names, and of their users: the sum, and the first day with any."""
    query = f"""
        SELECT sum(cost), CAST(min(day) AS TEXT), owner, name, user_digest FROM {db.spell(SPEND)}
        WHERE day >= :day AND name IN :names AND cost > 0 GROUP BY owner, name, user_digest
    """
    rows = db.rows(query, day=since.isoformat(), names=names)
    return {Account(*account): (cost, date.fromisoformat(first)) for cost, first, *account in rows}


def spend_of(db: Connection, account: Account, day: str) -> list[tuple[str, float]]:
    """Each day from this one on which the account spent anything, and how much, oldest first."""
    query = f"""
        SELECT CAST(day AS TEXT), cost FROM {db.spell(SPEND)}
        WHERE owner = :owner AND name = :name AND user_digest = :user AND day >= :day ORDER BY 1
    """
    return db.rows(query, day=day, **account._asdict())
