"""`gateway dashboard`."""

import socket

import click

from gateway.audit.dashboard_links import LINK_EVENT, latest_address, new_link
from gateway.audit.upkeep.deletion import Deleter
from gateway.cli.database import AuditLog, log_options
from gateway.core.errors import UserError


@click.command()
@log_options
def dashboard(log: AuditLog) -> None:
    """Print a link that opens the dashboard of a gateway without keys, for 12 hours.

    Only someone who can write the audit log gets one. Where there are keys, it leads to the form for signing in.
    """
    node = socket.gethostname()
    with log.changing() as db:
        address = latest_address(db, node)
        if not (address and db.living_runs()):
            raise UserError(f"No gateway is running on {log.location}. Start one with `gateway serve`.")
        link, detail = new_link(address)
        deleter = Deleter(db, node, log.seal_key)
        with db.transaction():
            deleter.note_event(LINK_EVENT, detail)
    click.echo(link)
