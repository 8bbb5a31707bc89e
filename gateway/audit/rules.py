"""The routing rules that were in force for each request, kept as events that the public view leaves out.

Attempts show where a request went, but not whether a rule or an outage sent it there, nor where else it could have
gone. `check --against-log` needs both. No address, secret or prompt is among the rules.
"""

import sqlite3
from bisect import bisect_right
from typing import Any

import msgspec

from gateway.config.schema import Config
from gateway.core.jsonio import Json

_OF_UPSTREAM = ("name", "type", "allow", "deny", "pool", "private")
_OF_KEY = ("name", "allow", "deny", "upstreams", "private_only")


def rules_of(config: Config) -> Json:
    def some(section: Any, names: tuple[str, ...]) -> Json:
        return {name: value for name in names if (value := getattr(section, name))}

    return {
        "upstreams": [
            some(upstream, _OF_UPSTREAM) | {"models": {name: {"name": m.name} for name, m in upstream.models.items()}}
            for upstream in config.upstreams
        ],
        "keys": config.keys and [some(key, _OF_KEY) for key in config.keys],
        "routing": {"fallbacks": config.routing.fallbacks},
    }


class History:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._changes: dict[str, list[tuple[str, int]]] = {}
        numbers: dict[str, int] = {}
        for at, node, rules in connection.execute("SELECT at, node, detail FROM event WHERE kind = 'rules' ORDER BY 1"):
            self._changes.setdefault(node, []).append((at, numbers.setdefault(rules, len(numbers))))
        self.configs = [msgspec.json.decode(rules, type=Config) for rules in numbers]

    def in_force(self, node: str, at: str) -> int | None:
        """An index into `configs`."""
        changes = self._changes.get(node, [])
        position = bisect_right(changes, (at, len(self.configs)))
        return changes[position - 1][1] if position else None
