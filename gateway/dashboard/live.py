"""The live panel: the upstreams as all the gateways see them together, and those gateways."""

import asyncio
import math
from collections import defaultdict
from contextlib import suppress

from aiohttp import web

from gateway.cluster.nodes import Node, read_nodes
from gateway.core.jsonio import Json
from gateway.dashboard.rendering import render
from gateway.dashboard.visit import Visit, html
from gateway.db.connection import StoreError
from gateway.pipeline.state import Gateway
from gateway.routing.status import FAILURE_MINUTES, ago, counted, span

_READ_SECONDS = 2
_SILENT_SECONDS = 6  # three heartbeats
_TROUBLES = ("down", "resting", "failing", "degraded")
_STATES = (*_TROUBLES, "up", "no answer yet", "no recent traffic")  # the first that any gateway has is shown


async def show(visit: Visit) -> web.Response:
    visit.viewer.require_all_rows()
    for backend in visit.gateway.router.backends.values():
        backend.check_if_quiet()
    return html(render("live.html", {"live": await panel(visit.gateway)}))


async def panel(gateway: Gateway) -> Json:
    """In a cluster even this gateway's share comes from the database, so that each gateway shows the same."""
    nodes: list[Node] = []
    if gateway.peers:
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_READ_SECONDS):
                nodes = await gateway.log.read(read_nodes)
    living = [(node.name, node.status) for node in nodes if node.is_alive] or [(gateway.node, gateway.status())]
    views = defaultdict(list)
    for name, status in living:
        for upstream in status["upstreams"]:
            views[upstream["name"]].append(upstream | {"node": name})
    return {
        "upstreams": [_together(each) for each in views.values()],
        "active": sum(status["active"] for _, status in living),
        "queued": sum(status["queued"] for _, status in living),
        "audit_failure": gateway.writer.failure,
        "is_partial": gateway.peers is not None and not nodes,
        "gateways": [_describe(node) for node in nodes if not node.is_replaced],
    }


def _together(views: list[Json]) -> Json:
    """One upstream, from each gateway's view of it. Of those in the worst state, the one last answered speaks."""
    worst = min(views, key=lambda view: (_STATES.index(view["state"]), view["seconds_since_answer"] or math.inf))
    alike = [view["node"] for view in views if view["state"] == worst["state"]]
    active, waiting, failures = (sum(view[name] for view in views) for name in ("active", "waiting", "failures"))
    limits = [view["limit"] for view in views if view["limit"] is not None]
    limit = sum(limits) if worst["has_own_slots"] else min(limits, default=None)
    errors = [view["last_error"] for view in views if view["last_error"]]
    local_models: dict[str, str] = {}
    for view in views:
        local_models |= {
            name: state
            for name, state in view["local_models"].items()
            if local_models.get(name, "unloaded") == "unloaded"
        }
    return worst | {
        "seen_by": alike if worst["state"] in _TROUBLES and len(alike) < len(views) else [],
        # Gateways report at different moments, so a slot that passed between two may be in both reports.
        "active": min(active, limit) if limit and len(views) > 1 else active,
        "limit": limit,
        "waiting": waiting,
        "failures": f"{counted(failures)} in {FAILURE_MINUTES} min" if failures else None,
        "last_error": f"{ago(min(errors)[0])}: it {min(errors)[1]}" if errors else None,
        "local_models": local_models,
    }


def _describe(node: Node) -> Json:
    if not node.is_alive or node.silent_seconds > _SILENT_SECONDS:
        state, reason = "silent" if node.is_alive else "dead", f"last heard from {ago(node.silent_seconds)}"
    elif node.status["is_log_unwritable"]:
        state, reason = "failing", "it cannot write the log"
    else:
        state, reason = "up", f"for {span(node.age_seconds)}"
    return node.status | {"name": node.name, "state": state, "reason": reason}
