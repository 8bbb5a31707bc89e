"""`check --against-log`: how a configuration would treat the requests in the log. Nothing is sent."""

import sqlite3
from collections import defaultdict
from enum import Enum
from typing import NamedTuple

from gateway.audit.rules import History
from gateway.cli.database import reading
from gateway.cli.output import counted, emit, print_rows, styled
from gateway.config.schema import Config
from gateway.core.jsonio import loads
from gateway.routing.policy import plan

# Requests that were refused for their form, a limit or a wrong key never came as far as the rules.
_ALIKE = """
    SELECT in_force(node, started_at), key_name, model, upstream, upstream_model,
        (SELECT private FROM attempt WHERE request = seq ORDER BY number DESC LIMIT 1),
        (SELECT json_extract(rest, '$.models') FROM body WHERE request = seq AND json_type(rest, '$.models') = 'array'),
        outcome = 'rejected', count(*), max(id)
    FROM request
    WHERE model IS NOT NULL AND (upstream IS NOT NULL OR status IN (200, 403, 404) AND outcome IN ('ok', 'rejected'))
    GROUP BY 1, 2, 3, 4, 5, 6, 7, 8
"""


class Change(Enum):
    LEAVES = "Would newly be sent to an upstream that is not private"
    MAY_LEAVE = "Could newly reach an upstream that is not private, on failover"
    REFUSED = "Would be refused"
    REROUTED = "Would be rerouted"
    ALLOWED = "Would no longer be refused"


class Place(NamedTuple):
    upstream: str
    model: str
    is_private: bool


class Logged(NamedTuple):
    key: str | None
    model: str
    also: list[str]  # the request's own `models`
    place: Place | None  # where it ended
    was_refused: bool


Stages = list[list[Place]]


def report_against_log(config: Config) -> None:
    path = config.audit.database
    if not path.exists():
        emit(f"There is no log at {path} to compare with.\n")
        return
    with reading(path) as connection:
        groups = _read(connection)
    # For each change, and within it each key, model, old and new route: the groups' sizes and latest ids.
    found: dict[Change, dict[tuple[str, ...], list[tuple[int, str]]]] = {change: defaultdict(list) for change in Change}
    changed = 0
    for logged, old, count, latest in groups:
        changes = _changes(logged, old, config)
        changed += count if changes else 0
        was = _named([logged.place], logged) if logged.place else "refused" if logged.was_refused else "answered"
        for change, now in changes.items():
            found[change][logged.key or "(none)", logged.model, was, now].append((count, latest))
    total = counted(sum(group[2] for group in groups), "logged request")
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


def _read(connection: sqlite3.Connection) -> list[tuple[Logged, Config | None, int, str]]:
    """Each kind of request, the rules that it came under, how many there are, and the latest one's id."""
    history = History(connection)
    connection.create_function("in_force", 2, history.in_force)
    groups = []
    for rules, key, model, upstream, name, private, also, refused, count, latest in connection.execute(_ALIKE):
        place = Place(upstream, name, bool(private)) if upstream else None
        names = [name for name in loads(also or "[]") if isinstance(name, str)]
        old = None if rules is None else history.configs[rules]
        groups.append((Logged(key, model, names, place, bool(refused)), old, count, latest))
    return groups


def _changes(logged: Logged, old: Config | None, new: Config) -> dict[Change, str]:
    """How the request would fare differently, each with where it would go or why it would not."""
    place = logged.place
    stages, reason = _stages(new, logged)
    if not stages:
        return {} if logged.was_refused and not place else {Change.REFUSED: reason}
    if not place and not logged.was_refused:
        return {}  # the gateway answered it by itself
    before = _stages(old, logged)[0] if old else []
    if stages == before:
        return {}
    changes = {}
    if place is None:
        targets = stages[0]
        changes[Change.ALLOWED] = _named(targets, logged)
    else:
        # What was passed over then, being down, full or unfit, is taken to be passed over again.
        passed_over = _ahead_of(place, before)
        remaining = ([each for each in stage if each[:2] not in passed_over] for stage in stages)
        targets = next(filter(None, remaining), stages[0])
        if place[:2] not in [each[:2] for each in targets]:
            changes[Change.REROUTED] = _named(targets, logged)
    # Upstreams outside that it reached, or by the old rules could as well have.
    peers = next((stage for stage in before if place in stage), [place] if place else [])
    known = {each.upstream for each in peers if not each.is_private}
    if leaving := [each for each in targets if not each.is_private and each.upstream not in known]:
        changes = {Change.LEAVES: _named(leaving, logged)}
    known.update(each.upstream for stage in (*before, targets) for each in stage if not each.is_private)
    if backups := [each for stage in stages for each in stage if not each.is_private and each.upstream not in known]:
        changes[Change.MAY_LEAVE] = _named(backups, logged)
    return changes


def _stages(config: Config, logged: Logged) -> tuple[Stages, str]:
    """Where the rules send the request, or else why they refuse it."""
    keys = [key for key in config.keys or () if key.name == logged.key]
    if config.keys and not keys:
        return [], "401: the key is not in the file" if logged.key else "401: a key is needed"
    found = plan(config, logged.model, keys, logged.also)
    if not found.stages:
        refusal = found.refusal()
        reasons = dict.fromkeys(each.reason for each in found.exclusions if each.is_for_this_key)
        return [], f"{refusal.status}: {'; '.join(reasons) or 'no upstream serves the model'}"
    return [
        [Place(upstream.name, settings.name, bool(upstream.private)) for _, upstream, settings in stage]
        for stage in found.stages
    ], ""


def _ahead_of(place: Place, stages: Stages) -> set[tuple[str, str]]:
    position = next((index for index, stage in enumerate(stages) if place in stage), 0)
    return {each[:2] for stage in stages[:position] for each in stage}


def _named(places: list[Place], logged: Logged) -> str:
    return ", ".join(each.upstream + ("" if each.model == logged.model else f" ({each.model})") for each in places)
