"""`gateway copy-log`."""

import socket
import sys
from pathlib import Path

import click

from gateway.audit.opening import copy_log, open_upkeep, read_tables
from gateway.cli.database import database_option, explained, locate, parse_database, seal_key_of
from gateway.cli.options import config_option
from gateway.cli.output import counted
from gateway.config.database import Database
from gateway.config.postgres_url import PostgresUrl
from gateway.core.errors import UserError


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
    with explained(source):
        open_upkeep(source, seal_key=seal_key).check_key()
    with explained(source), read_tables(source) as tables, explained(target):
        rows = sum(table.size for table in tables)
        with click.progressbar(length=rows, file=sys.stderr, hidden=not sys.stderr.isatty()) as progress:
            copied = copy_log(tables, target, socket.gethostname(), progress.update, seal_key)
    requests = counted(copied.rows.get("request", 0), "request")
    if copied.is_new:
        click.echo(f"Copied {requests} to {target}. The counts of all {counted(len(copied.rows), 'table')} match.")
    else:
        click.echo(f"The log, with its {requests}, had already been copied to {target}.")
    click.echo(f"Now put that URL in audit.database. `erase` and retention then no longer reach {source}.")
