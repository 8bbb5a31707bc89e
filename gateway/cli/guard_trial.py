"""For `check --against-log`: what a file's guards would have found in the logged requests."""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import click

from gateway.audit.store import Detail, Filters, ReadableStore
from gateway.cli.database import result
from gateway.cli.output import counted, emit, print_rows, styled
from gateway.config.schema import Guard
from gateway.core.jsonio import loads_or_none
from gateway.guards.fields import Fragment, fields_of
from gateway.guards.verdict import Hit, guards_for, strictest

if TYPE_CHECKING:
    from gateway.guards.scanner import Scanner

_PAGE_ROWS = 1000


@dataclass
class Trial:
    guards: tuple[Guard, ...]
    searched: int = 0
    without_content: int = 0
    has_older: bool = False
    # By id, the guard that would decide each searched request that a guard decides, or did.
    deciders: dict[str, Guard | None] = field(default_factory=dict)
    caught: Counter[tuple[Hit, str]] = field(default_factory=Counter)  # by key
    latest: dict[tuple[Hit, str], str] = field(default_factory=dict)


def try_guards(reader: ReadableStore, guards: tuple[Guard, ...], limit: int) -> Trial:
    """On the latest `limit` requests."""
    from gateway.guards.scanner import Scanner

    trial, scanner = Trial(guards), Scanner(guards)
    ids = list(_latest_ids(reader, limit + 1))
    trial.has_older = len(ids) > limit
    with click.progressbar(ids[:limit], label="Trying guards", file=sys.stderr, hidden=not sys.stderr.isatty()) as bar:
        for request_id in bar:
            detail = result(reader.detail(request_id))
            if detail and detail.request["request_json"] is not None:
                _try_on(detail, trial, scanner)
            else:
                trial.without_content += 1
    return trial


def report_trial(trial: Trial) -> None:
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


def _latest_ids(reader: ReadableStore, count: int) -> Iterator[str]:
    cursor = None
    while count > 0:
        rows, cursor = result(reader.page(Filters(), min(count, _PAGE_ROWS), cursor))
        yield from (row["id"] for row in rows)
        count = count - len(rows) if cursor else 0


def _try_on(detail: Detail, trial: Trial, scanner: "Scanner") -> None:
    request = detail.request
    guards = {guard.name: guard for guard in guards_for(trial.guards, request["key_name"], request["team"])}
    hits = {hit for part in _parts(detail) for hit in scanner.scan(Fragment.of(part))} if guards else set()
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


def _parts(detail: Detail) -> Iterator[object]:
    """The messages in the inner form, and the request as it came, in the fragments that later requests repeat."""
    yield from (message["json"] for message in detail.messages)
    sent = loads_or_none(detail.request["request_json"])
    for _, fragments in fields_of(sent) if type(sent) is dict else ():
        yield from fragments
