"""`gateway dashboard`."""

import socket

import click

from gateway.audit.dashboard_links import LINK_EVENT, latest_address, new_link
from gateway.audit.events import add_event_now
from gateway.cli.database import AuditLog, log_options
from gateway.core.errors import UserError


@click.command()
@log_options
def dashboard(log: AuditLog) -> None:
    """Print a link that opens the dashboard of a gateway without keys, for 12 hours.

    Only someone who can write the audit log gets one. Where there are keys, it leads to the form for signing in.
    """
    node = socket.gethostname()
    with log.adding_events() as db:
        address = latest_address(db, node)
        if not (address and db.living_runs()):
            raise UserError(f"No gateway is running on {log.location}. Start one with `gateway serve`.")
        link, detail = new_link(address)
        with db.transaction("events"):
            add_event_now(db, node, log.seal_key, LINK_EVENT, detail)
    click.echo(link)
