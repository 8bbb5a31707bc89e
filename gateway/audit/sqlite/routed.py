"""Groups the logged requests by how they were routed, for `check --against-log`."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from gateway.audit.sqlite.connection import Connection
from gateway.audit.store import Destination, Routed
from gateway.core.jsonio import dumps, loads

# Requests that were refused for their form, a limit or a wrong key never came as far as the rules.
_ALIKE = """
    SELECT in_force(node, started_at), key_name, team, model, upstream, upstream_model,
        (SELECT private FROM attempt WHERE request = seq ORDER BY number DESC LIMIT 1),
        (SELECT json_extract(rest, '$.models') FROM body WHERE request = seq AND json_type(rest, '$.models') = 'array'),
        outcome = 'rejected', iif(id IN (SELECT value FROM json_each(?)), id, NULL),
        (
            SELECT action || ' ' || guard FROM finding WHERE request = seq AND action != 'record'
            ORDER BY action, number LIMIT 1
        ),
        count(*), max(id)
    FROM request
    WHERE model IS NOT NULL AND (upstream IS NOT NULL OR status IN (200, 403, 404) AND outcome IN ('ok', 'rejected'))
    GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11
"""


class _History:
    """Which rules each node had, and from when."""

    def __init__(self, events: Iterable[Sequence[str]]) -> None:
        self._changes: dict[str, list[tuple[str, int]]] = {}
        numbers: dict[str, int] = {}
        for at, node, rules in events:
            self._changes.setdefault(node, []).append((at, numbers.setdefault(rules, len(numbers))))
        self.rules = list(numbers)

    def in_force(self, node: str, at: str) -> int | None:
        """An index into `rules`."""
        changes = self._changes.get(node, [])
        position = bisect_right(changes, (at, len(self.rules)))
        return changes[position - 1][1] if position else None


async def routed(connection: Connection, apart: Sequence[str] = ()) -> list[Routed]:
    history = _History(await connection.fetch("SELECT at, node, detail FROM event WHERE kind = 'rules' ORDER BY 1"))
    await connection.define("in_force", 2, history.in_force)
    groups = []
    rows = await connection.fetch(_ALIKE, (dumps(apart).decode(),))
    for index, key, team, model, upstream, its_model, private, also, refused, _, held, count, latest in rows:
        rules = None if index is None else history.rules[index]
        names = [name for name in loads(also or "[]") if isinstance(name, str)]
        destination = Destination(upstream, its_model, bool(private)) if upstream else None
        held_by = tuple(held.split(" ", 1)) if held else None
        groups.append(Routed(rules, key, team, model, names, destination, bool(refused), count, latest, held_by))
    return groups
