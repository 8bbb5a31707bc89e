"""`check --against-log`: how a configuration would treat the requests in the log. Nothing is sent."""

import sys
from collections import defaultdict
from enum import Enum
from pathlib import Path

from gateway.audit.rules import config_of
from gateway.audit.store import Destination, Routed
from gateway.cli.database import managed_keys_of, reading, result
from gateway.cli.guard_trial import Trial, report_trial, try_guards
from gateway.cli.output import counted, emit, print_rows, styled
from gateway.config.schema import Config, Key, Rules
from gateway.guards.verdict import guards_for, strictest
from gateway.keys.managed import ManagedKey
from gateway.routing.policy import plan


class Change(Enum):
    LEAVES = "Would newly be sent to an upstream that is not private"
    MAY_LEAVE = "Could newly reach an upstream that is not private, on failover"
    REFUSED = "Would be refused"
    REROUTED = "Would be rerouted"
    ALLOWED = "Would no longer be refused"


Stages = list[list[Destination]]
Hold = tuple[str, str] | None  # the action and name of the guard that decides a request's fate


def report_against_log(config: Config, guard_requests: int = sys.maxsize) -> None:
    """The file's guards are tried on the latest `guard_requests`."""
    path = config.audit.database
    if isinstance(path, Path) and not path.exists():
        emit(f"There is no log at {path} to compare with.\n")
        return
    with reading(path) as reader:
        trial = try_guards(reader, config.guards, guard_requests) if config.guards else Trial(())
        groups = result(reader.routed(list(trial.deciders)))
    _report_routes(config, groups, trial)
    if config.guards:
        report_trial(trial)


def _report_routes(config: Config, groups: list[Routed], trial: Trial) -> None:
    old_configs = {rules: config_of(rules) for rules in {group.rules for group in groups} if rules}
    # For each change, and within it each key, model, old and new route: the groups' sizes and latest ids.
    found: dict[Change, dict[tuple[str, ...], list[tuple[int, str]]]] = {change: defaultdict(list) for change in Change}
    changed = 0
    managed = managed_keys_of(config).by_name
    for logged in groups:
        old = old_configs[logged.rules] if logged.rules else None
        changes = _changes(logged, old, config, managed.get(logged.key or ""), _hold(logged, trial))
        changed += logged.requests if changes else 0
        was = _fate(logged)
        for change, now in changes.items():
            found[change][logged.key or "(none)", logged.model, was, now].append((logged.requests, logged.latest_id))
    total = counted(sum(group.requests for group in groups), "logged request")
    emit(f"{changed:,} of {total} would be treated differently.\n" if changed else f"No change for {total}.\n")
    for change, lines in found.items():
        rows = [
            [key, model, sum(count for count, _ in parts), was, now, max(id for _, id in parts)]
            for (key, model, was, now), parts in sorted(lines.items())
        ]
        if rows:
            colour = "red" if change in (Change.LEAVES, Change.REFUSED) else "yellow"
            emit(f"\n{styled(change.value, bold=True, fg=colour)}\n")
            columns = ("key", "model", "requests", "was", "now", "latest")
            print_rows("table", columns, [rows], whole=("now", "latest"), optional=("latest",))


def _hold(logged: Routed, trial: Trial) -> Hold:
    """Under the new file. Where the content was not searched, a guard of the same name is taken to match again."""
    if logged.latest_id in trial.deciders:
        guard = trial.deciders[logged.latest_id]
    else:
        name = logged.held_by[1] if logged.held_by else None
        guard = strictest([each for each in guards_for(trial.guards, logged.key, logged.team) if each.name == name])
    return (guard.action, guard.name) if guard else None


def _fate(logged: Routed) -> str:
    if logged.destination:
        return _named([logged.destination], logged)
    return "refused" if logged.was_refused else "answered"


def _changes(
    logged: Routed, old: Config | None, new: Config, stored: ManagedKey | None, hold: Hold
) -> dict[Change, str]:
    """How the request would fare differently, each with where it would go or why it would not."""
    destination = logged.destination
    if stored and stored.stored.revoked_at:
        return {}  # no file brings it back
    # A managed key's own rules are not the file's to change, so both sides get those that it has now.
    managed = stored.key if stored else None
    if managed is None and logged.key and old and old.managed_keys and not _key_in(old, logged):
        managed = Key(name=logged.key, team=logged.team)
    stages, reason = _stages(new, logged, managed, hold)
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
        changes[Change.ALLOWED] = _named(targets, logged)
    else:
        # What was passed over then, being down, full or unfit, is taken to be passed over again.
        passed_over = _ahead_of(destination, before)
        remaining = ([each for each in stage if each[:2] not in passed_over] for stage in stages)
        targets = next(filter(None, remaining), stages[0])
        if destination[:2] not in [each[:2] for each in targets]:
            changes[Change.REROUTED] = _named(targets, logged)
    # Upstreams outside that it reached, or by the old rules could as well have.
    peers = next((stage for stage in before if destination in stage), [destination] if destination else [])
    known = {each.upstream for each in peers if not each.is_private}
    if leaving := [each for each in targets if not each.is_private and each.upstream not in known]:
        changes = {Change.LEAVES: _named(leaving, logged)}
    known.update(each.upstream for stage in (*before, targets) for each in stage if not each.is_private)
    if backups := [each for stage in stages for each in stage if not each.is_private and each.upstream not in known]:
        changes[Change.MAY_LEAVE] = _named(backups, logged)
    return changes


def _key_in(config: Config, logged: Routed) -> Key | None:
    return next((key for key in config.keys or () if key.name == logged.key), None)


def _rules(config: Config, logged: Routed, managed: Key | None) -> list[Rules] | str:
    """The rules of the request's key and team, or the reason that its key would not be accepted."""
    if not config.requires_key:
        return []
    if logged.key is None:
        return "a key is needed"
    key = _key_in(config, logged)
    if key is None and config.managed_keys:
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


def _stages(config: Config, logged: Routed, managed: Key | None, hold: Hold) -> tuple[Stages, str]:
    """Where the rules send the request, or else why they refuse it."""
    rules = _rules(config, logged, managed)
    if isinstance(rules, str):
        return [], f"401: {rules}"
    action, guard = hold or (None, None)
    if action == "block":
        return [], f"403: the guard '{guard}' blocks it"
    found = plan(config, logged.model, rules, logged.also, guard)
    if not found.stages:
        refusal = found.refusal()
        if found.is_drained:
            return [], f"{refusal.status}: no upstream that serves the model is enabled"
        reasons = dict.fromkeys(each.reason for each in found.exclusions if each.is_for_this_key)
        return [], f"{refusal.status}: {'; '.join(reasons) or 'no upstream serves the model'}"
    return [
        [Destination(upstream.name, settings.name, bool(upstream.private)) for _, upstream, settings in stage]
        for stage in found.stages
    ], ""


def _ahead_of(destination: Destination, stages: Stages) -> set[tuple[str, str]]:
    position = next((index for index, stage in enumerate(stages) if destination in stage), 0)
    return {each[:2] for stage in stages[:position] for each in stage}


def _named(destinations: list[Destination], logged: Routed) -> str:
    return ", ".join(
        each.upstream + ("" if each.model == logged.model else f" ({each.model})") for each in destinations
    )
