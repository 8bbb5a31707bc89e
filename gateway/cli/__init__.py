"""The `gateway` command. Each subcommand's module is imported only when it runs, which keeps the start quick."""

import gc
from pkgutil import resolve_name
from typing import Any

import click

from gateway import __version__
from gateway.core.errors import UserError

_COMMANDS = {
    "init": "setup:init",
    "check": "setup:check",
    "key": "keys:key",
    "user": "user:user",
    "serve": "serve:serve",
    "dashboard": "dashboard:dashboard",
    "alert": "alert:alert",
    "route": "route:route",
    "prices": "prices:prices",
    "mcp": "mcp:mcp",
    "pull": "pull:pull",
    "logs": "log:logs",
    "show": "log:show",
    "usage": "usage:usage",
    "export": "export:export",
    "sql": "log:sql",
    "batch": "batch:batch",
    "replay": "replay:replay",
    "migrate": "upkeep:migrate",
    "prune": "upkeep:prune",
    "erase": "upkeep:erase",
    "backup": "upkeep:backup",
    "verify": "seal:verify",
    "reseal": "seal:reseal",
    "copy-log": "copy_log:copy",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        gc.disable()  # importing makes many objects and little garbage
        try:
            return resolve_name(f"gateway.cli.{_COMMANDS[cmd_name]}") if cmd_name in _COMMANDS else None
        finally:
            gc.enable()

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """One OpenAI-compatible endpoint over many backends, with every request recorded in SQLite or PostgreSQL."""
