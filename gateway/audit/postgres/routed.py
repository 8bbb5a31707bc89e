"""Groups the logged requests by how they were routed, for `check --against-log`."""

from collections.abc import Sequence

from gateway.audit.postgres.session import Session
from gateway.audit.store import Destination, Routed
from gateway.core.jsonio import loads

# Requests that were refused for their form, a limit or a wrong key never came as far as the rules.
_ALIKE = """
    WITH period AS (
        SELECT node, at AS since, lead(at, 1, 'infinity') OVER (PARTITION BY node ORDER BY at) AS until,
            min(id) OVER (PARTITION BY detail) AS rules
        FROM event WHERE kind = 'rules'
    ), alike AS (
        SELECT rules, key_name, team, model, upstream, upstream_model,
            (SELECT private FROM attempt WHERE request = seq ORDER BY number DESC LIMIT 1),
            (
                SELECT (without_nul(rest::json) -> 'models')::text FROM body
                WHERE request = seq AND strpos(rest, '"models":[') > 0
            ),
            outcome = 'rejected', CASE WHEN id IN (SELECT unnest($1::text[])) THEN id END,
            (
                SELECT action || ' ' || guard FROM finding WHERE request = seq AND action <> 'record'
                ORDER BY action, number LIMIT 1
            ),
            count(*), max(id)
        FROM request LEFT JOIN period ON period.node = request.node AND started_at >= since AND started_at < until
        WHERE model IS NOT NULL
            AND (upstream IS NOT NULL OR status IN (200, 403, 404) AND outcome IN ('ok', 'rejected'))
        GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11
    )
    SELECT (SELECT detail FROM event WHERE id = rules), alike.* FROM alike
"""


async def routed(session: Session, apart: Sequence[str] = ()) -> list[Routed]:
    groups = []
    rows = await session.fetch(_ALIKE, apart)
    for rules, _, key, team, model, upstream, its_model, private, models, refused, _, held, count, latest in rows:
        also = loads(models or "[]")
        names = [name for name in also if isinstance(name, str)] if isinstance(also, list) else []
        destination = Destination(upstream, its_model, bool(private)) if upstream else None
        held_by = tuple(held.split(" ", 1)) if held else None
        groups.append(Routed(rules, key, team, model, names, destination, refused, count, latest, held_by))
    return groups
