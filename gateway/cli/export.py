"""`gateway export`: the log as JSON lines, for a collector that must get each request once."""

from typing import Any

import click

from gateway.audit.reading.export import exported, exported_events
from gateway.audit.reading.filters import Filters
from gateway.audit.reading.requests import InvalidCursor
from gateway.cli.database import AuditLog, log_options
from gateway.cli.filters import filter_options, one_value
from gateway.cli.output import emit, json_line
from gateway.core.errors import UserError


@click.command()
@log_options
@click.option("--after", metavar="CURSOR", multiple=True, callback=one_value, help="Go on after the line with this.")
@click.option("-f", "--follow", is_flag=True, help="Go on writing requests as they end.")
@click.option("--no-bodies", is_flag=True, help="Leave out prompts, replies and whatever can quote them.")
@click.option("--events", is_flag=True, help="Write the log's events in place of its requests.")
@filter_options
def export(log: AuditLog, after: str | None, follow: bool, no_bodies: bool, events: bool, **wanted: Any) -> None:
    """Write each finished request as a line of JSON."""
    if events:
        since, until = wanted.pop("since"), wanted.pop("until")
        if after or follow or any(wanted.values()):
            raise UserError("--events can only be narrowed by --since and --until, and has no --after or --follow.")
        with log.reading() as db:
            for lines in exported_events(db, since, until):
                emit("".join(map(json_line, lines)))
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
