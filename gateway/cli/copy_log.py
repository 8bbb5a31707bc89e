"""`gateway copy-log`."""

import socket
import sys
from pathlib import Path

import click

from gateway.audit.runs import close_dead_runs
from gateway.audit.seal.chain import chain_if_sealed
from gateway.audit.upkeep.copying import Copy
from gateway.cli.database import (
    changing,
    database_option,
    explained,
    locate,
    parse_database,
    record_reading,
    seal_key_of,
)
from gateway.cli.options import config_option
from gateway.cli.output import counted
from gateway.config.database import Database
from gateway.config.postgres_url import PostgresUrl
from gateway.core.errors import UserError
from gateway.db import connect


@click.command("copy-log")
@click.argument("url")
@config_option
@database_option
def copy(url: str, config_path: Path, database: Database | None) -> None:
    """Copy the audit log into an empty PostgreSQL database.

    Stop the gateway first. A copy that is interrupted leaves nothing behind, and can be run again.
    """
    source, target = locate(config_path, database), parse_database(url)
    if not isinstance(target, PostgresUrl):
        raise UserError("URL must start with postgresql://")
    if not isinstance(source, Path):
        raise UserError(f"The log is already in PostgreSQL, at {source}. Name the SQLite file with --database FILE.")
    seal_key = seal_key_of(config_path, database)
    with changing(source) as old:
        chain_if_sealed(old, seal_key)
        close_dead_runs(old)
        record_reading(config_path, database, "copy")
        with old.snapshot():
            copying = Copy(old)
            rows, is_hidden = sum(copying.sizes.values()), not sys.stderr.isatty()
            progress = click.progressbar(length=rows, file=sys.stderr, hidden=is_hidden, update_min_steps=1000)
            with explained(target), connect(target, "create") as new, progress:
                copied = copying.into(new, socket.gethostname(), seal_key, progress.update)
    requests = counted(copied.rows.get("request", 0), "request")
    if copied.is_new:
        click.echo(f"Copied {requests} to {target}. The counts of all {counted(len(copied.rows), 'table')} match.")
    else:
        click.echo(f"The log, with its {requests}, had already been copied to {target}.")
    click.echo(f"Now put that URL in audit.database. `erase` and retention then no longer reach {source}.")
