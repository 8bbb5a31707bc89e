"""`gateway alert`."""

import asyncio
import socket
from pathlib import Path

import click

from gateway.alerts.messages import Alert
from gateway.alerts.sending import Failure, host_of, post
from gateway.audit.record import timestamp
from gateway.cli.options import config_option
from gateway.core.errors import UserError
from gateway.server.configuration import load_config


@click.group()
def alert() -> None:
    """Try the addresses that alerts are sent to."""


@alert.command()
@config_option
def test(config_path: Path) -> None:
    """Send one alert to each address in the file."""
    config, _ = load_config(config_path)
    if not config.alerts:
        raise UserError(f"{config_path} has no `alerts`.")
    message = Alert("test", timestamp(), config.node or socket.gethostname(), {})

    async def send_all() -> list[Failure | None]:
        return await asyncio.gather(*(post(receiver, message) for receiver in config.alerts))

    failures = asyncio.run(send_all())
    for position, (receiver, failure) in enumerate(zip(config.alerts, failures, strict=True)):
        click.echo(f"alerts[{position}]: {host_of(receiver)} {failure.reason if failure else 'took it'}")
    if any(failures):
        raise UserError("Not every address took the alert.")
