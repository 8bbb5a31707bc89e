"""`gateway user`: what the log holds on an end user, and refusing them."""

import socket

import click

from gateway.audit.end_users import as_end_user, disabled_digests, requests_by_key, sent_by
from gateway.audit.readings import readers_of
from gateway.audit.upkeep.batch_files import count_lines_of
from gateway.cli.database import AuditLog, log_options, system_user
from gateway.cli.output import counted, emit, json_line, money, one_line
from gateway.core.account import user_digest
from gateway.core.errors import UserError
from gateway.core.jsonio import Json
from gateway.db.connection import Connection
from gateway.keys.disabled_users import set_disabled
from gateway.keys.people import count_sign_ins
from gateway.keys.store import KeyStore


def _checked_id(_context: click.Context, _argument: click.Parameter, id: str) -> str:
    if not id:
        raise UserError("ID is empty.")
    return as_end_user(id)


_id_argument = click.argument("id", callback=_checked_id)


@click.group()
def user() -> None:
    """Show, disable and enable an end user. ID is as in the log's `end_user`."""


@user.command()
@_id_argument
@click.option("--format", type=click.Choice(("table", "jsonl")), default="table", show_default=True)
@log_options
def show(id: str, format: str, log: AuditLog) -> None:
    """Say what is held on them, and who has read it. `gateway export --user ID` gives the content."""
    with log.reading() as db, db.snapshot():
        held = _held(db, id)
    if format == "jsonl":
        emit(json_line(held))
    else:
        emit("".join(f"{one_line(line)}\n" for line in _lines(held)))


@user.command()
@_id_argument
@log_options
def disable(id: str, log: AuditLog) -> None:
    """Refuse them under every key, and end their sign-ins and running requests."""
    is_changed = _set(id, True, log)
    click.echo(f"The user {one_line(id)} {'is now' if is_changed else 'was already'} disabled.", err=True)


@user.command()
@_id_argument
@log_options
def enable(id: str, log: AuditLog) -> None:
    """Undo `disable`."""
    if not _set(id, False, log):
        raise UserError(f"The user {one_line(id)} is not disabled. Letter case counts.")
    click.echo(f"The user {one_line(id)} is enabled again.", err=True)


def _set(id: str, is_disabled: bool, log: AuditLog) -> bool:
    with log.adding_events() as db:
        return set_disabled(db, id, is_disabled, system_user(), socket.gethostname(), log.seal_key)


def _held(db: Connection, id: str) -> Json:
    return {
        "user": id,
        "disabled": user_digest(id) in disabled_digests(db),
        "sign_ins": count_sign_ins(db, id),
        "keys": [
            {"name": key.name, "label": key.rules["label"], "created_at": key.created_at, "revoked_at": key.revoked_at}
            for key in KeyStore(db).keys_of(id)
        ],
        "requests": requests_by_key(db, id),
        "batch_lines": count_lines_of(db, id),
        "readers": [reader._asdict() for reader in readers_of(db, sent_by(db, id), {"user": id})],
    }


def _lines(held: Json) -> list[str]:
    keys = [
        f"{key['name']} '{key['label']}', made {key['created_at'][:19]}{', revoked' if key['revoked_at'] else ''}"
        for key in held["keys"]
    ]
    requests = [
        f"{each['requests']:,} with the key {each['key'] or '(none)'}, {each['with_content']:,} of them with content,"
        f" from {each['first'][:19]} to {each['last'][:19]}, cost {money(each['cost']) or 'unknown'}"
        for each in held["requests"]
    ]
    readers = [
        f"{each['by'] or 'someone with a link'}: {each['what']} by {each['via']}, last at {each['at'][:19]},"
        f" {'may have been any' if each['requests'] is None else counted(len(each['requests']), 'request')}"
        for each in held["readers"]
    ]
    lines = [f"{held['user']}: {'disabled' if held['disabled'] else 'enabled'}, {counted(held['sign_ins'], 'sign-in')}"]
    for heading, items in (("Personal keys", keys), ("Requests", requests), ("Readers", readers)):
        lines += [f"{heading}:", *(f"  {item}" for item in items or ["none"])]
    if held["batch_lines"]:
        lines.append(f"{counted(held['batch_lines'], 'line')} in the files of batches, with results")
    return lines
