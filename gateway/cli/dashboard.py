"""`gateway dashboard`."""

import socket
from pathlib import Path

import click

from gateway.audit.dashboard_links import LINK_EVENT, latest_address, new_link
from gateway.audit.upkeep.deletion import Deleter
from gateway.cli.database import changing, database_option, locate, seal_key_of
from gateway.cli.options import config_option
from gateway.config.database import Database
from gateway.core.errors import UserError


@click.command()
@config_option
@database_option
def dashboard(config_path: Path, database: Database | None) -> None:
    """Print a link that opens the dashboard of a gateway without keys, for 12 hours.

    Only someone who can write the audit log gets one. Where there are keys, it leads to the form for signing in.
    """
    path, node = locate(config_path, database), socket.gethostname()
    with changing(path) as db:
        address = latest_address(db, node)
        if not (address and db.living_runs()):
            raise UserError(f"No gateway is running on {path}. Start one with `gateway serve`.")
        link, detail = new_link(address)
        deleter = Deleter(db, node, seal_key_of(config_path, database))
        with db.transaction():
            deleter.note_event(LINK_EVENT, detail)
    click.echo(link)
