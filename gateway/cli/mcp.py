"""`gateway mcp`: what MCP servers have changed, and its approval."""

import difflib
import json
import socket
import sys

import click

from gateway.audit.events import Author
from gateway.cli.database import AuditLog, log_options, system_user
from gateway.cli.output import counted, emit, one_line, styled
from gateway.core.errors import UserError
from gateway.mcp import pins
from gateway.mcp.pins import Pin

_COLOURS = {"+": "green", "-": "red"}


@click.group()
def mcp() -> None:
    """Review what MCP servers have changed since their tools were pinned."""


@mcp.command("list")
@log_options
def list_(log: AuditLog) -> None:
    """Show each server's pinned tools, and the differences that wait for approval."""
    with log.reading() as db:
        by_server = {server: pins.pins_of(db, server) for server in pins.servers(db)}
    if not by_server:
        emit("Nothing is pinned yet. A server's tools are pinned when a client first lists them.\n")
    for server, found in by_server.items():
        tools = sorted({pin.name for pin in found if pin.name and pin.pinned})
        waiting = counted(len({pin[1:3] for pin in found if pin.waiting}), "change")
        emit(f"{styled(one_line(server), bold=True)}: {counted(len(tools), 'tool')} pinned, {waiting} waiting\n")
        emit(f"  {one_line(', '.join(tools))}\n" if tools else "")
        _print_changes([pin for pin in found if pin.waiting], found)


@mcp.command()
@click.argument("name")
@log_options
@click.option("--tool", "tools", multiple=True, metavar="NAME", help="Only this tool. Repeatable.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first. Without a terminal, it never asks.")
def approve(name: str, log: AuditLog, tools: tuple[str, ...], yes: bool) -> None:
    """Show what waits at the server NAME, and pin it. Running gateways offer it at once."""
    with log.adding_events() as db:
        if not (found := pins.pins_of(db, name)):
            raise UserError(
                f"Nothing is pinned for a server '{one_line(name)}'. `gateway mcp list` shows those that are."
            )
        waiting = [pin for pin in found if pin.waiting and (not tools or pin.name in tools)]
        if missing := set(tools) - {pin.name for pin in waiting}:
            raise UserError(f"Nothing was approved: no change of the tool '{one_line(min(missing))}' waits.")
        _print_changes(waiting, found)
        if waiting and sys.stdin.isatty() and not yes:
            click.confirm("Approve?", abort=True, err=True)
        approved = pins.approve(db, waiting, system_user(), Author(socket.gethostname(), log.seal_key))
    emit(f"Approved {counted(len({pin[1:3] for pin in approved}), 'change')}.\n" if waiting else "Nothing waits.\n")
    if len(approved) < len(waiting):
        raise UserError("The server has changed more in the meantime, and that was not approved. Run this again.")


def _print_changes(waiting: list[Pin], found: list[Pin]) -> None:
    pinned = {pin[1:3]: pin.pinned for pin in found if pin.pinned}
    for kind, name, old, new in dict.fromkeys(
        (*pin[1:3], pin.pinned or pinned.get(pin[1:3]), pin.waiting) for pin in waiting
    ):
        subject = f"The tool {one_line(name)}" if kind == "tool" else "The instructions"
        emit(f"\n{styled(subject, bold=True)} ({'changed' if old else 'new'}):\n")
        for line in list(difflib.unified_diff(_lines(old), _lines(new), lineterm=""))[2:]:
            emit(styled(line, fg=_COLOURS.get(line[0])) + "\n")


def _lines(definition: str | None) -> list[str]:
    """In ASCII, so that no invisible character can hide from the reader."""
    return json.dumps(json.loads(definition), indent=2).split("\n") if definition else []
