"""The commands that read the audit log: `logs`, `show` and `sql`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import click

from gateway.audit.reading.export import followed
from gateway.audit.reading.filters import Filters, matching
from gateway.audit.reading.requests import Summary, request_detail, request_page, summaries_in_batches
from gateway.audit.readings import What, ids_of
from gateway.audit.record import COLUMNS
from gateway.audit.search.matches import find_matches
from gateway.cli.database import AuditLog, log_options, note_missing_tool_calls
from gateway.cli.filters import filter_options, one_value
from gateway.cli.options import format_option
from gateway.cli.output import emit, in_batches, json_line, money, one_line, print_rows
from gateway.cli.spool import Spool
from gateway.cli.transcript import print_conversation, print_transcript
from gateway.core.errors import UserError
from gateway.core.jsonio import Json, dumps
from gateway.db.connection import Connection

_DEFAULT_LIMIT = 50
_EXCERPT_CHARACTERS = 100
_LEAD_CHARACTERS = 15  # before a match, so that a terminal's edge does not cut it off
_LOG_TABLE: dict[str, Callable[[Json], Any]] = {
    "time (UTC)": lambda row: row["started_at"][5:19],
    "id": lambda row: row["id"],
    "key": lambda row: row["key_name"],
    "model": lambda row: row["model"],
    "upstream": lambda row: row["upstream"],
    "outcome": lambda row: row["outcome"],
    "status": lambda row: row["status"],
    "in": lambda row: row["prompt_tokens"],
    "out": lambda row: row["completion_tokens"],
    "cost": lambda row: money(row["cost"]),
    "ms": lambda row: row["duration_ms"] and round(row["duration_ms"]),
}


@click.command()
@log_options
@format_option
@click.option("-n", "--limit", type=click.IntRange(0), help="How many of the newest to list.  [default: 50]")
@click.option("--all", "is_unlimited", is_flag=True, help="List every request that passes the filters.")
@click.option("-f", "--follow", is_flag=True, help="Go on listing requests as they end.")
@filter_options
def logs(log: AuditLog, format: str, limit: int | None, is_unlimited: bool, follow: bool, **wanted: Any) -> None:
    """List recent requests, newest last."""
    if follow and wanted["outcome"] == "running":
        raise UserError("--follow lists requests once they have ended, so --outcome running would list none.")
    if is_unlimited and limit is not None:
        raise UserError("Give --all or --limit, not both.")
    filters = Filters(**wanted)
    count = None if is_unlimited else _DEFAULT_LIMIT if limit is None else limit
    with log.reading() as db:
        if filters.tool:
            note_missing_tool_calls(db)
        what: What = "search" if filters.text else "list"
        if follow:
            log.record_reading(what)
            with suppress(KeyboardInterrupt):
                _print_requests(format, db, filters.text, followed(db, filters, count))
            return
        found = matching(db, filters, None if count is None else count + 1)
        has_older = count is not None and len(found) > count
        listed = found[1:] if has_older else found
        if listed or filters.text:
            log.record_reading(what, ids_of(db, listed))
        _print_requests(format, db, filters.text, summaries_in_batches(db, listed))
        if has_older and limit is None:
            click.echo(f"These are the newest {count}. --limit or --all lists more.", err=True)


@click.command()
@click.argument("request_id", metavar="[ID]", required=False)
@click.option("--conversation", metavar="ID", multiple=True, callback=one_value, help="Show all its turns instead.")
@log_options
@format_option
def show(request_id: str | None, conversation: str | None, log: AuditLog, format: str) -> None:
    """Show one request with its attempts, or a whole conversation.

    ID is a reply's x-request-id, or `last`.
    """
    if (request_id is None) == (conversation is None):
        raise click.UsageError("Give either a request's ID or --conversation ID.")
    with log.reading() as db:
        if conversation:
            if turns := matching(db, Filters(conversation=conversation)):
                log.record_reading("conversation", ids_of(db, turns))
            print_conversation(db, conversation, format)
            return
        if request_id == "last":
            request_id = next((row["id"] for row in request_page(db, Filters(), 1).rows), "")
        detail = request_detail(db, request_id or "")
    if detail is None:
        named = f"The log has no request {one_line(request_id or '')}".rstrip()
        raise UserError(f"{named}. `gateway logs` lists them.")
    log.record_reading("request", [detail.request["id"]])
    lists = {"attempts": detail.attempts, "findings": detail.findings, "tool_calls": detail.tool_calls}
    if format == "table":
        print_transcript(detail)
    elif format == "jsonl":
        emit(json_line({**detail.request, "messages": detail.messages, **lists}))
    else:
        nested = {name: dumps(rows).decode() for name, rows in lists.items()}
        print_rows(format, [*detail.request, *nested], [[[*detail.request.values(), *nested.values()]]])


@click.command()
@click.argument("query")
@log_options
@format_option
def sql(query: str, log: AuditLog, format: str) -> None:
    """Run a read-only SQL query.

    The views are requests, attempts, messages, conversations, findings, tool_calls and events.
    With - as QUERY, it is read from standard input.
    """
    if query == "-":
        query = sys.stdin.buffer.read().decode(errors="replace")
    spool = Spool()
    with log.reading() as db:
        log.record_reading("sql")
        columns, rows = db.query_read_only(query)
        print_rows(format, columns, in_batches(rows), spool.write, whole=("id", "request_id"))
    spool.drain()


def _print_requests(format: str, db: Connection, text: str | None, pages: Iterator[list[Summary]]) -> None:
    if format == "table":
        rows = (_table_rows(db, text, page) for page in pages)
        optional: tuple[str, ...]
        if text:
            last, optional = "found in", ("status", "in", "out", "cost", "ms", "upstream", "model", "found in")
        else:
            last, optional = "prompt", ("status", "in", "out", "cost", "prompt", "ms", "upstream")
        print_rows(format, [*_LOG_TABLE, last], rows, whole=("time (UTC)", "id", "outcome"), optional=optional)
    else:
        columns = (*COLUMNS, "preview")
        print_rows(format, columns, ([[row[name] for name in columns] for row in page] for page in pages))


def _table_rows(db: Connection, text: str | None, page: list[Summary]) -> list[list[Any]]:
    """Each ends with the words that a search found, or else with how its last message starts."""
    matches = find_matches(db, [row["id"] for row in page], text) if text else {}
    rows = []
    for row in page:
        excerpt = str(row["preview"] or "")
        if match := matches.get(row["id"]):
            before = match.before if len(match.before) <= _LEAD_CHARACTERS else f"…{match.before[-_LEAD_CHARACTERS:]}"
            excerpt = f"{match.place}: {before}{match.words}{match.after}"
        rows.append([*(cell(row) for cell in _LOG_TABLE.values()), " ".join(excerpt.split())[:_EXCERPT_CHARACTERS]])
    return rows
