"""`gateway export`: the log as JSON lines, for a collector that must get each request once."""

from pkgutil import resolve_name
from typing import Any

import click

from gateway.audit.reading.export import exported
from gateway.audit.reading.filters import Filters
from gateway.audit.reading.requests import InvalidCursor
from gateway.cli.database import AuditLog, log_options
from gateway.cli.filters import filter_options, one_value
from gateway.cli.output import emit, json_line
from gateway.core.errors import UserError

# The exports besides that of requests, with their filters. Batches would bring much of the server into every export.
_OTHERS = {
    "events": ("gateway.audit.reading.export:exported_events", ("since", "until")),
    "files": ("gateway.batches.export:exported_files", ("key", "user", "since", "until")),
    "batches": ("gateway.batches.export:exported_batches", ("key", "team", "user", "since", "until")),
}


@click.command()
@log_options
@click.option("--after", metavar="CURSOR", multiple=True, callback=one_value, help="Go on after the line with this.")
@click.option("-f", "--follow", is_flag=True, help="Go on writing requests as they end.")
@click.option("--no-bodies", is_flag=True, help="Leave out prompts, replies and whatever can quote them.")
@click.option("--events", is_flag=True, help="Write the log's events in place of its requests.")
@click.option("--files", is_flag=True, help="Write the lines of batches' files in place of requests.")
@click.option("--unmasked", is_flag=True, help="With --files, add the text of uploads, which may hold secrets.")
@click.option("--batches", is_flag=True, help="Write the batches in place of requests.")
@filter_options
def export(log: AuditLog, after: str | None, follow: bool, no_bodies: bool, unmasked: bool, **wanted: Any) -> None:
    """Write each finished request as a line of JSON."""
    if unmasked and not wanted["files"]:
        raise UserError("--unmasked is only for --files. What was masked in a request is not stored.")
    if others := [name for name in _OTHERS if wanted.pop(name)]:
        given = wanted | {"after": after, "follow": follow} | dict.fromkeys(others[1:], True)
        _export_others(log, others[0], no_bodies, given, **({"is_unmasked": True} if unmasked else {}))
        return
    if wanted["outcome"] == "running":
        raise UserError("Requests are exported once they have ended, so --outcome running would give none.")
    with log.reading() as db:
        if not no_bodies or wanted["text"]:
            log.record_reading("export")
        try:
            for lines in exported(db, Filters(**wanted), after, not no_bodies, follow):
                emit("".join(map(json_line, lines)))
        except InvalidCursor as error:
            raise UserError(f"The cursor {error}. Without --after, the export starts from the beginning.") from None
        except KeyboardInterrupt:
            if not follow:  # then the export is unfinished, which the exit status must say
                raise


def _export_others(log: AuditLog, what: str, no_bodies: bool, given: dict[str, Any], **options: bool) -> None:
    reader, filter_names = _OTHERS[what]
    filters = {name: given.pop(name) for name in filter_names}
    has_content = what != "events"
    if any(given.values()) or (no_bodies and has_content):
        *names, last = (f"--{name}" for name in filters)
        raise UserError(f"--{what} can only be narrowed by {', '.join(names)} and {last}, and takes no other option.")
    with log.reading() as db:
        if has_content:
            log.record_reading("export")
        for lines in resolve_name(reader)(db, Filters(**filters), **options):
            emit("".join(map(json_line, lines)))
