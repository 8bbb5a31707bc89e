"""`gateway batch`."""

import click

from gateway.batches.store import cancel_batch, list_batches
from gateway.cli.database import AuditLog, log_options
from gateway.cli.options import format_option
from gateway.cli.output import one_line, print_rows
from gateway.core.errors import ApiError, UserError
from gateway.core.jsonio import loads

_COLUMNS = ("id", "started_at", "key_name", "endpoint", "model", "status", "total", "completed", "failed")


@click.group()
def batch() -> None:
    """List and cancel batches and replays."""


@batch.command("list")
@log_options
@format_option
@click.option("--limit", type=click.IntRange(1, 10**6), default=50, show_default=True, help="Only the newest so many.")
def list_(log: AuditLog, format: str, limit: int) -> None:
    """List the newest batches, with their progress."""
    with log.reading() as db:
        found = list_batches(db, limit)[::-1]
    rows = [
        each._asdict() | {"started_at": each.started_at[:19], "model": ", ".join(loads(each.models))} for each in found
    ]
    cells = [[row[name] for name in _COLUMNS] for row in rows]
    print_rows(format, _COLUMNS, [cells], whole=("id", "status"), optional=("endpoint", "started_at", "model"))


@batch.command()
@click.argument("id")
@log_options
def cancel(id: str, log: AuditLog) -> None:
    """Cancel a batch. The results that it has are kept."""
    with log.changing() as db:
        try:
            cancel_batch(db, id)
        except ApiError as error:
            raise UserError(f"{one_line(id)}: {error}.") from None
        when = "" if db.living_runs() else " It ends when a gateway next runs."
    click.echo(f"Cancelled {id}.{when}", err=True)
