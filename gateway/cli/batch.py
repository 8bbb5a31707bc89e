"""`gateway batch`."""

from pathlib import Path

import click

from gateway.batches.store import cancel_batch, list_batches
from gateway.cli.database import changing, database_option, locate, reading
from gateway.cli.log import log_options
from gateway.cli.options import config_option
from gateway.cli.output import one_line, print_rows
from gateway.config.database import Database
from gateway.core.errors import ApiError, UserError
from gateway.core.jsonio import loads

_COLUMNS = ("id", "started_at", "key_name", "endpoint", "model", "status", "total", "completed", "failed")


@click.group()
def batch() -> None:
    """List and cancel batches and replays."""


@batch.command("list")
@log_options
@click.option("--limit", type=click.IntRange(1, 10**6), default=50, show_default=True, help="Only the newest so many.")
def list_(config_path: Path, database: Database | None, format: str, limit: int) -> None:
    """List the newest batches, with their progress."""
    with reading(locate(config_path, database)) as db:
        found = list_batches(db, limit)[::-1]
    rows = [
        each._asdict() | {"started_at": each.started_at[:19], "model": ", ".join(loads(each.models))} for each in found
    ]
    cells = [[row[name] for name in _COLUMNS] for row in rows]
    print_rows(format, _COLUMNS, [cells], whole=("id", "status"), optional=("endpoint", "started_at", "model"))


@batch.command()
@click.argument("id")
@config_option
@database_option
def cancel(id: str, config_path: Path, database: Database | None) -> None:
    """Cancel a batch. The results that it has are kept."""
    with changing(locate(config_path, database)) as db:
        try:
            cancel_batch(db, id)
        except ApiError as error:
            raise UserError(f"{one_line(id)}: {error}.") from None
        when = "" if db.living_runs() else " It ends when a gateway next runs."
    click.echo(f"Cancelled {id}.{when}", err=True)
