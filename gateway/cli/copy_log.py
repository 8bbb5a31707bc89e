"""`gateway copy-log`."""

import socket
from pathlib import Path

import click

from gateway.audit.runs import close_dead_runs
from gateway.audit.seal.chain import chain_if_sealed
from gateway.audit.upkeep.copying import Copy
from gateway.cli.database import AuditLog, log_options, opened, parse_database
from gateway.cli.output import counted, progress_bar
from gateway.config.postgres_url import PostgresUrl
from gateway.core.errors import UserError


@click.command("copy-log")
@click.argument("url")
@log_options
def copy(url: str, log: AuditLog) -> None:
    """Copy the audit log into an empty PostgreSQL database.

    Stop the gateway first. A copy that is interrupted leaves nothing behind, and can be run again.
    """
    source, target = log.location, parse_database(url)
    if not isinstance(target, PostgresUrl):
        raise UserError("URL must start with postgresql://")
    if not isinstance(source, Path):
        raise UserError(f"The log is already in PostgreSQL, at {source}. Name the SQLite file with --database FILE.")
    with log.changing() as old:
        chain_if_sealed(old, log.seal_key)
        close_dead_runs(old)
        log.record_reading("copy")
        with old.snapshot():
            copying = Copy(old)
            progress = progress_bar(sum(copying.sizes.values()), update_min_steps=1000)
            with opened(target, "create") as new, progress:
                copied = copying.into(new, socket.gethostname(), log.seal_key, progress.update)
    requests = counted(copied.rows.get("request", 0), "request")
    if copied.is_new:
        click.echo(f"Copied {requests} to {target}. The counts of all {counted(len(copied.rows), 'table')} match.")
    else:
        click.echo(f"The log, with its {requests}, had already been copied to {target}.")
    click.echo(f"Now put that URL in audit.database. `erase` and retention then no longer reach {source}.")
