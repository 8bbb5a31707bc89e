"""Groups the logged requests by how they were routed, for `check --against-log`."""

from collections.abc import Sequence
from typing import NamedTuple

from gateway.core.jsonio import loads_or_none
from gateway.db.connection import ByEngine, Connection

_OWN_MODELS = ByEngine(sqlite="json_extract(rest, '$.models')", postgres="(without_nul(rest::json) -> 'models')::text")
# Requests that were refused for their form, a limit or a wrong key never came as far as the rules.
_ALIKE = """
    WITH period AS (
        SELECT node, at AS since, coalesce(lead(at) OVER (PARTITION BY node ORDER BY at), '9999-01-01') AS until,
            dense_rank() OVER (ORDER BY detail) AS rules, detail
        FROM event WHERE kind = 'rules'
    ), routed AS (
        SELECT rules, key_name, team, model, upstream, upstream_model,
            (SELECT private FROM attempt WHERE request = seq ORDER BY number DESC LIMIT 1) AS private,
            (SELECT {own_models} FROM body WHERE request = seq AND strpos(rest, '"models":[') > 0) AS also,
            outcome = 'rejected' AS was_refused,
            (
                SELECT action || ' ' || guard FROM finding WHERE request = seq AND action <> 'record'
                ORDER BY action, number LIMIT 1
            ) AS held_by,
            CASE WHEN id IN :apart THEN id END AS apart, count(*) AS requests, max(id) AS latest_id
        FROM request LEFT JOIN period ON period.node = request.node AND started_at >= since AND started_at < until
        WHERE model IS NOT NULL AND substr(endpoint, 1, 5) <> '/mcp/'
            AND (upstream IS NOT NULL OR status IN (200, 403, 404) AND outcome IN ('ok', 'rejected'))
        GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11
    )
    SELECT (SELECT detail FROM period WHERE period.rules = routed.rules LIMIT 1), routed.* FROM routed
"""


class Destination(NamedTuple):
    upstream: str
    model: str
    is_private: bool


class RequestGroup(NamedTuple):
    """Requests that asked for the same, under the same rules, and fared alike."""

    rules: str | None  # the JSON of the `rules` event that was in force
    key: str | None
    team: str | None
    model: str
    also: list[str]  # the request's own `models`
    destination: Destination | None  # where they ended
    was_refused: bool
    requests: int
    latest_id: str
    held_by: tuple[str, str] | None = None  # the action and name of the guard that blocked them or kept them private


def routing_history(db: Connection, apart: Sequence[str] = ()) -> list[RequestGroup]:
    """Every request that came as far as the routing rules. Each id in `apart` is a group of its own."""
    groups = []
    rows = db.rows(_ALIKE.format(own_models=db.spell(_OWN_MODELS)), apart=apart)
    for rules, _, key, team, model, upstream, its_model, private, models, refused, held, _, count, latest in rows:
        also = loads_or_none(str(models))
        names = [name for name in also if isinstance(name, str)] if isinstance(also, list) else []
        destination = Destination(upstream, its_model, bool(private)) if upstream else None
        held_by = tuple(held.split(" ", 1)) if held else None
        groups.append(RequestGroup(rules, key, team, model, names, destination, bool(refused), count, latest, held_by))
    return groups
