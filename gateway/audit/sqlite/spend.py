"""What keys, teams and users have spent, by day. It is kept apart from the requests, so pruning refills no budget."""

import sqlite3
from collections.abc import Iterator

from gateway.audit.sqlite.connection import Connection
from gateway.audit.store import Spend
from gateway.core.account import Account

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

_SINCE = (
    "SELECT day, cost, 'key', key_name FROM spend WHERE day >= ? ORDER BY day",
    "SELECT day, cost, 'team', team FROM team_spend WHERE day >= ? ORDER BY day",
    "SELECT day, cost, owner, name, user FROM user_spend WHERE day >= ? ORDER BY day",
)
_OF_OWNER = {"key": "spend WHERE key_name = :name", "team": "team_spend WHERE team = :name"}
_OF_USER = "user_spend WHERE user = :user AND owner = :owner AND name = :name"


def spend_since(connection: sqlite3.Connection, since_day: str) -> Iterator[Spend]:
    for query in _SINCE:
        for day, cost, *account in connection.execute(query, (since_day,)):
            yield Spend(day, Account(*account), cost)


async def spend_of(connection: Connection, account: Account, since_day: str) -> list[tuple[str, float]]:
    source = _OF_USER if account.user else _OF_OWNER[account.owner]
    query = f"SELECT day, cost FROM {source} AND day >= :since ORDER BY day"
    return [(day, cost) for day, cost in await connection.fetch(query, account._asdict() | {"since": since_day})]
