"""`check --against-log`: how a file's routes and guards would treat the requests in the log. Nothing is sent."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from gateway.audit.reading.filters import Filters, matching
from gateway.audit.reading.requests import Detail, request_detail, summaries_in_batches
from gateway.audit.reading.routing_history import RequestGroup, routing_history
from gateway.audit.rules import config_of
from gateway.cli.database import is_yet_to_be_made, opened
from gateway.cli.keys import managed_keys_of
from gateway.cli.output import counted, emit, print_rows, progress_bar, styled
from gateway.config.schema import Config, Guard
from gateway.core.jsonio import loads_or_none
from gateway.db.connection import Connection
from gateway.guards.fields import Fragment, fields_of
from gateway.guards.verdict import PATTERN, Hit, guards_for, strictest
from gateway.routing.comparison import Change, GuardVerdict, changes_of, named

if TYPE_CHECKING:
    from gateway.guards.scanner import Scanner


@dataclass
class _Trial:
    guards: tuple[Guard, ...]
    searched: int = 0
    without_content: int = 0
    has_older: bool = False
    # By id, the guard that would decide each searched request that a guard decides, or did.
    deciders: dict[str, Guard | None] = field(default_factory=dict)
    caught: Counter[tuple[Hit, str]] = field(default_factory=Counter)  # by key
    latest: dict[tuple[Hit, str], str] = field(default_factory=dict)


def report_against_log(config: Config, guard_requests: int = sys.maxsize) -> None:
    """The file's guards are tried on the latest `guard_requests`."""
    path = config.audit.database
    if is_yet_to_be_made(path):
        emit(f"There is no log at {path} to compare with.\n")
        return
    with opened(path) as db:
        trial = _try_guards(db, config.guards, guard_requests) if config.guards else _Trial(())
        groups = routing_history(db, list(trial.deciders))
    _report_routes(config, groups, trial)
    if config.guards:
        _report_trial(trial)


def _report_routes(config: Config, groups: list[RequestGroup], trial: _Trial) -> None:
    old_configs = {rules: config_of(rules) for rules in {group.rules for group in groups} if rules}
    # For each change, and within it each key, model, old and new route: the groups' sizes and latest ids.
    found: dict[Change, dict[tuple[str, ...], list[tuple[int, str]]]] = {change: defaultdict(list) for change in Change}
    changed = 0
    managed = managed_keys_of(config).by_name
    for logged in groups:
        old = old_configs[logged.rules] if logged.rules else None
        changes = changes_of(logged, old, config, managed.get(logged.key or ""), _verdict(logged, trial))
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


def _verdict(logged: RequestGroup, trial: _Trial) -> GuardVerdict:
    """Under the new file. Where the content was not searched, a guard of the same name is taken to match again."""
    if logged.latest_id in trial.deciders:
        guard = trial.deciders[logged.latest_id]
    else:
        name = logged.held_by[1] if logged.held_by else None
        guard = strictest([each for each in guards_for(trial.guards, logged.key, logged.team) if each.name == name])
    return (guard.action, guard.name) if guard else None


def _fate(logged: RequestGroup) -> str:
    if logged.destination:
        return named([logged.destination], logged)
    return "refused" if logged.was_refused else "answered"


def _try_guards(db: Connection, guards: tuple[Guard, ...], limit: int) -> _Trial:
    """On the latest `limit` requests."""
    trial, scanner = _Trial(guards), resolve_name("gateway.guards.scanner:Scanner")(guards)  # which loads RE2
    newest_first = matching(db, Filters(), limit + 1)[::-1]
    ids = [row["id"] for rows in summaries_in_batches(db, newest_first) for row in rows]
    trial.has_older = len(ids) > limit
    with progress_bar(len(ids[:limit]), iterable=ids[:limit], label="Trying guards") as bar:
        for request_id in bar:
            detail = request_detail(db, request_id)
            if detail and detail.request["request_json"] is not None:
                _try_on(detail, trial, scanner)
            else:
                trial.without_content += 1
    return trial


def _report_trial(trial: _Trial) -> None:
    searched = counted(trial.searched, "request")
    emit(f"\n{styled(f'What the guards would find in {searched}', bold=True)}\n")
    rows: list[list[object]] = []
    for guard in trial.guards:
        own = [
            [guard.name, hit.detector, guard.action, key, count, trial.latest[hit, key]]
            for (hit, key), count in sorted(trial.caught.items())
            if hit.guard == guard.name
        ]
        rows += own or [[guard.name, None, guard.action, None, 0, None]]
    print_rows("table", ("guard", "detector", "action", "key", "requests", "latest"), [rows], whole=("latest",))
    if trial.without_content:
        emit(f"\nNot searched, since the log has no content: {counted(trial.without_content, 'request')}.\n")
    if trial.has_older:
        emit("\nOlder requests were not searched. Raise --guard-requests to include them.\n")


def _try_on(detail: Detail, trial: _Trial, scanner: "Scanner") -> None:
    request = detail.request
    guards = {guard.name: guard for guard in guards_for(trial.guards, request["key_name"], request["team"])}
    hits = {hit for part in _parts(detail) for hit in scanner.scan(Fragment.of(part))} if guards else set()
    if request["request_masked"]:
        hits |= _masked_hits(detail, guards)
    trial.searched += 1
    for hit in hits:
        if hit.guard in guards:
            row = hit, request["key_name"] or "(none)"
            trial.caught[row] += 1
            trial.latest.setdefault(row, request["id"])
    names = {hit.guard for hit in hits}
    decider = strictest([guard for name, guard in guards.items() if name in names])
    if decider or any(finding["action"] != "record" for finding in detail.findings):
        trial.deciders[request["id"]] = decider


def _masked_hits(detail: Detail, guards: dict[str, Guard]) -> set[Hit]:
    """What was found stands, since its text is gone. Of a pattern, only for a guard of the same name."""
    return {
        Hit(name, finding["detector"])
        for finding in detail.findings
        for name, guard in guards.items()
        if finding["detector"] in guard.detect
        or (finding["detector"] == PATTERN and guard.pattern and name == finding["guard"])
    }


def _parts(detail: Detail) -> Iterator[object]:
    """The messages in the inner form, and the request as it came, in the fragments that later requests repeat."""
    yield from (message["json"] for message in detail.messages)
    sent = loads_or_none(detail.request["request_json"])
    for _, fragments in fields_of(sent) if type(sent) is dict else ():
        yield from fragments
