"""The page of who is near a budget."""

from datetime import UTC, datetime
from functools import partial

from aiohttp import web

from gateway.audit.reading.requests import users_since
from gateway.audit.spend import first_counted_day
from gateway.config.schema import Rules
from gateway.core.account import Account, user_digest
from gateway.core.jsonio import Json
from gateway.dashboard.visit import Visit, whole_number
from gateway.db.connection import Connection
from gateway.keys.viewer import Viewer
from gateway.limits.budgets import budget_uses

_ROWS_PER_PAGE = 100


async def show(visit: Visit) -> web.Response:
    config, viewer = visit.gateway.config, visit.viewer
    managed = [each.key for each in visit.gateway.keyring.managed.by_name.values() if not each.stored.revoked_at]
    owners: dict[Account, Rules] = {
        **{Account("team", team.name): team for team in config.teams if viewer.rows.has_team(team.name)},
        **{Account("key", key.name): key for key in (*(config.keys or ()), *managed) if viewer.rows.has_team(key.team)},
    }
    editable = {key.name for key in managed if viewer.controls.has_team(key.team) and not key.roles}
    return await visit.page(
        "budgets.html", partial(_page, owners), managed={key.name for key in managed}, editable=editable
    )


def _page(owners: dict[Account, Rules], db: Connection, viewer: Viewer, query: dict[str, str]) -> Json:
    uses = budget_uses(db, owners, datetime.now(UTC))
    start = whole_number(query, "start") or 0
    end = start + _ROWS_PER_PAGE
    listed = uses[start:end]
    # An account has only a digest of its user's name.
    users = users_since(db, first_counted_day(), viewer.rows) if any(use.account.user for use in listed) else []
    return {
        "uses": listed,
        "count": len(uses),
        "next_start": end if end < len(uses) else None,
        "users": {user_digest(user): user for user in (None, *users)},
    }
