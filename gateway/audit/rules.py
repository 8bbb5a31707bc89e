"""The routing rules that were in force for each request, kept as events that the public view leaves out.

Attempts show where a request went, but not whether a rule or an outage sent it there, nor where else it could have
gone. `check --against-log` needs both. No address, secret or prompt is among the rules.
"""

from typing import Any

import msgspec

from gateway.config.schema import Config
from gateway.core.jsonio import Json

_OF_UPSTREAM = ("name", "type", "allow", "deny", "pool", "private")
_OF_TEAM = ("name", "allow", "deny", "upstreams", "private_only", "priority")
_OF_KEY = (*_OF_TEAM, "team")


def rules_of(config: Config) -> Json:
    def some(section: Any, names: tuple[str, ...]) -> Json:
        return {name: value for name in names if (value := getattr(section, name))}

    return {
        "upstreams": [
            some(upstream, _OF_UPSTREAM)
            | {"enabled": upstream.enabled}
            | {"models": {name: {"name": m.name} for name, m in upstream.models.items()}}
            for upstream in config.upstreams
        ],
        "keys": config.keys and [some(key, _OF_KEY) for key in config.keys],
        "managed_keys": config.stores_keys,
        "teams": [some(team, _OF_TEAM) for team in config.teams],
        "routing": {"fallbacks": config.routing.fallbacks} | some(config.routing, ("splits",)),
    }


def config_of(rules: str) -> Config:
    """The stored rules, as a configuration that routes as theirs did."""
    return msgspec.json.decode(rules, type=Config)
