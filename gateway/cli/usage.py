"""`gateway usage`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import click

from gateway.audit.reading.filters import GROUPS, PERIODS, Filters
from gateway.audit.reading.repricing import repriced
from gateway.audit.reading.usage import TOTALS, Report, report, totals_for
from gateway.cli.database import AuditLog, log_options, note_missing_tool_calls
from gateway.cli.filters import filter_options
from gateway.cli.options import format_option
from gateway.cli.output import counted, emit, in_batches, money, print_rows
from gateway.core.jsonio import Json

if TYPE_CHECKING:
    from gateway.routing.repricing import Repricer


@click.command()
@log_options
@format_option
@click.option(
    "--by", type=click.Choice(list(GROUPS)), multiple=True, default=["model"], help="Repeatable.  [default: model]"
)
@click.option("--reprice", is_flag=True, help="Total at the prices now in force. The log is not changed.")
@filter_options
def usage(log: AuditLog, format: str, by: tuple[str, ...], reprice: bool, **wanted: Any) -> None:
    """Total the requests, tokens and cost."""
    by, filters = tuple(dict.fromkeys(by)), Filters(**wanted)
    repricer = _repricer(log.config_path) if reprice else None
    with log.reading() as db:
        found = report(db, filters, by, partial(repriced, price=repricer) if repricer else None)
        if filters.tool or "tool" in by:
            note_missing_tool_calls(db)
    if format == "table":
        _print_table(by, found.groups)
    else:
        print_rows(format, [*by, *totals_for(by)], in_batches(list(group.values()) for group in found.groups))
    for note in _notes(found, repricer):
        if format == "table":
            emit(f"\n{note}\n")
        else:
            click.echo(note, err=True)


def _repricer(config_path: Path) -> "Repricer":
    """Only this needs the whole file, and with it the upstreams' modules and the environment's secrets."""
    config, _ = resolve_name("gateway.server.configuration:load_config")(config_path)
    repricer: Repricer = resolve_name("gateway.routing.repricing:Repricer")(config)
    return repricer


def _print_table(by: tuple[str, ...], groups: list[Json]) -> None:
    total: Json = {name: sum(group[name] or 0 for group in groups) for name in TOTALS}
    if all(group["cost"] is None for group in groups):
        total["cost"] = None
    rows = [[*(group[name] or "(none)" for name in by), *_figures(group)] for group in groups]
    if "tool" not in by:  # a request counts for each of its tools, so their sum would mislead
        rows.append(["total", *[""] * (len(by) - 1), *_figures(total)])
    optional = ("cached_tokens", "ok", "rejected", "without_cost")
    print_rows("table", [*by, *totals_for(by)], [rows], whole=("conversation", *PERIODS), optional=optional)
    if total["without_cost"] and "tool" not in by:
        emit(f"\nNo cost is known for {total['without_cost']:,} of {counted(total['requests'], 'request')}.\n")


def _figures(group: Json) -> list[str | None]:
    return [
        money(group[name]) if name == "cost" else f"{group[name]:,}" for name in ("calls", *TOTALS) if name in group
    ]


def _notes(found: Report, repricer: "Repricer | None") -> Iterator[str]:
    if found.whole_from:
        yield (
            f"Retention has deleted requests that these figures leave out. They are whole only from"
            f" {found.whole_from[:19]} UTC."
        )
    if repricer and found.deleted_requests:
        yield f"The cost is as logged for {counted(found.deleted_requests, 'request')} that retention has deleted."
    if repricer and repricer.as_logged:
        yield f"The cost is as logged for {counted(repricer.as_logged, 'attempt')} whose upstream or counts are gone."
    if repricer and repricer.from_token_totals:
        yield (
            f"For {counted(repricer.from_token_totals, 'attempt')} from an earlier version, only the prompt's, cached"
            " and answer's tokens are known and priced."
        )
