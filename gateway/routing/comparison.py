"""How a logged request would fare under another configuration."""

from enum import Enum

from gateway.audit.reading.routing_history import Destination, RequestGroup
from gateway.config.schema import Config, Key, Rules
from gateway.keys.managed import ManagedKey
from gateway.routing.policy import plan, sides_of


class Change(Enum):
    LEAVES = "Would newly be sent to an upstream that is not private"
    MAY_LEAVE = "Could newly reach an upstream that is not private, on failover"
    REFUSED = "Would be refused"
    REROUTED = "Would be rerouted"
    ALLOWED = "Would no longer be refused"


Stages = list[list[Destination]]
GuardVerdict = tuple[str, str] | None  # the action and name of the guard that decides a request's fate


def changes_of(
    logged: RequestGroup, old: Config | None, new: Config, stored: ManagedKey | None, verdict: GuardVerdict
) -> dict[Change, str]:
    """How the request would fare differently, each with where it would go or why it would not."""
    destination = logged.destination
    if stored and stored.stored.revoked_at:
        return {}  # no file brings it back
    # A managed key's own rules are not the file's to change, so both sides get those that it has now.
    managed = stored.key if stored else None
    if managed is None and logged.key and old and old.managed_keys and not _key_in(old, logged):
        managed = Key(name=logged.key, team=logged.team)
    stages, reason = _stages(new, logged, managed, verdict)
    if not stages:
        if stored and old and not _stages(old, logged, managed, logged.held_by)[0]:
            return {}  # the key has changed, not the file
        return {} if logged.was_refused and not destination else {Change.REFUSED: reason}
    if not destination and not logged.was_refused:
        return {}  # the gateway answered it by itself
    before = _stages(old, logged, managed, logged.held_by)[0] if old else []
    if stages == before:
        return {}
    changes = {}
    if destination is None:
        targets = stages[0]
        changes[Change.ALLOWED] = named(targets, logged)
    else:
        # What was passed over then, being down, full or unfit, is taken to be passed over again.
        passed_over = _ahead_of(destination, before)
        remaining = ([each for each in stage if each[:2] not in passed_over] for stage in stages)
        targets = next(filter(None, remaining), stages[0])
        if destination[:2] not in [each[:2] for each in targets]:
            changes[Change.REROUTED] = named(targets, logged)
    # Upstreams outside that it reached, or by the old rules could as well have.
    peers = next((stage for stage in before if destination in stage), [destination] if destination else [])
    known = {each.upstream for each in peers if not each.is_private}
    if leaving := [each for each in targets if not each.is_private and each.upstream not in known]:
        changes = {Change.LEAVES: named(leaving, logged)}
    known.update(each.upstream for stage in (*before, targets) for each in stage if not each.is_private)
    if backups := [each for stage in stages for each in stage if not each.is_private and each.upstream not in known]:
        changes[Change.MAY_LEAVE] = named(backups, logged)
    return changes


def _key_in(config: Config, logged: RequestGroup) -> Key | None:
    return next((key for key in config.keys or () if key.name == logged.key), None)


def _rules(config: Config, logged: RequestGroup, managed: Key | None) -> list[Rules] | str:
    """The rules of the request's key and team, or the reason that its key would not be accepted."""
    if not config.requires_key:
        return []
    if logged.key is None:
        return "a key is needed"
    key = _key_in(config, logged)
    if key is None and config.stores_keys:
        key = managed
    if key is None:
        return "the key is not in the file"
    if not key.enabled:
        return "the key is disabled"
    if key.team is None:
        return [key]
    team = next((team for team in config.teams if team.name == key.team), None)
    if team is None:
        return "the key's team is not in the file"
    return [key, team] if team.enabled else "the key's team is disabled"


def _stages(config: Config, logged: RequestGroup, managed: Key | None, verdict: GuardVerdict) -> tuple[Stages, str]:
    """Where the rules send the request, or else why they refuse it."""
    rules = _rules(config, logged, managed)
    if isinstance(rules, str):
        return [], f"401: {rules}"
    action, guard = verdict or (None, None)
    if action == "block":
        return [], f"403: the guard '{guard}' blocks it"
    found = plan(config, logged.model, rules, logged.also, guard)
    if not found.stages:
        refusal = found.refusal()
        if found.is_drained:
            return [], f"{refusal.status}: no upstream that serves the model is enabled"
        reasons = dict.fromkeys(each.reason for each in found.exclusions if each.is_for_this_key)
        return [], f"{refusal.status}: {'; '.join(reasons) or 'no upstream serves the model'}"
    # Any request could be on any side of a split, so those count as one more choice within the first stage.
    split = [
        each
        for side in sides_of(config, logged.model)
        for each in plan(config, logged.model, rules, logged.also, guard, side=side).candidates_for(side)
    ]
    return [
        [Destination(upstream.name, settings.name, bool(upstream.private)) for _, upstream, settings in stage]
        for stage in (found.stages[0] + split, *found.stages[1:])
    ], ""


def _ahead_of(destination: Destination, stages: Stages) -> set[tuple[str, str]]:
    position = next((index for index, stage in enumerate(stages) if destination in stage), 0)
    return {each[:2] for stage in stages[:position] for each in stage}


def named(destinations: list[Destination], logged: RequestGroup) -> str:
    return ", ".join(
        each.upstream + ("" if each.model == logged.model else f" ({each.model})") for each in destinations
    )
