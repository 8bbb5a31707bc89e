"""What a new configuration may change in a running gateway, and what the log says of that."""

from msgspec.structs import replace

from gateway.audit.rules import rules_of
from gateway.config.rules import problems_of_exposure
from gateway.config.schema import Config
from gateway.core.errors import UserError
from gateway.core.jsonio import Json
from gateway.pipeline.state import Gateway


async def reload(gateway: Gateway, config: Config, sha256: str) -> list[str]:
    """Returns the settings that wait for a restart. A `UserError` leaves all as it was."""
    old = gateway.config
    if old.requires_key and not config.requires_key:
        raise UserError("It has no `keys` or `managed_keys`. Switching authentication off takes a restart.")
    config, waiting = _without_restart_settings(config, old)
    for _, problem in problems_of_exposure(config) if "listen" in waiting else ():
        raise UserError(f"Until a restart, {problem}")
    await gateway.reconfigure(config)
    gateway.writer.add_event("rules", rules_of(config))
    gateway.writer.add_event("reload", {"sha256": sha256, "needs_restart": waiting} | _changes(old, config))
    return waiting


def _changes(old: Config, new: Config) -> Json:
    """Names alone, since a setting's value could be a secret."""
    changes = {}
    for section in ("keys", "teams", "upstreams", "guards", "mcp_servers"):
        before, after = ({each.name: each for each in getattr(config, section) or ()} for config in (old, new))
        changes[section] = {
            "added": [name for name in after if name not in before],
            "removed": [name for name in before if name not in after],
            "changed": [name for name in after if name in before and before[name] != after[name]],
        }
    return changes


def _without_restart_settings(new: Config, old: Config) -> tuple[Config, list[str]]:
    """`new` with the running values of what only a restart can change, and the names of those that differ."""
    top, audit = ("listen", "reuse_port", "node", "log_format"), ("database", "sync", "seal_key")
    waiting = [name for name in top if getattr(new, name) != getattr(old, name)]
    waiting += [f"audit.{name}" for name in audit if getattr(new.audit, name) != getattr(old.audit, name)]
    kept_audit = replace(new.audit, **{name: getattr(old.audit, name) for name in audit})
    return replace(new, audit=kept_audit, **{name: getattr(old, name) for name in top}), waiting
