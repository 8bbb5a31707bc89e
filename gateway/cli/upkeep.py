"""The commands that look after the audit log: `migrate`, `prune`, `erase` and `backup`."""

import socket
import sys
from contextlib import suppress
from pathlib import Path

import click

from gateway.audit.reading.tools import BACKLOG_NOTICE, backlog
from gateway.audit.runs import close_dead_runs
from gateway.audit.seal.chain import chain_if_sealed
from gateway.audit.upkeep import earlier_tool_calls, erasure, retention
from gateway.audit.upkeep.batch_files import has_files
from gateway.audit.upkeep.deletion import unused_pieces, upgrade_copies
from gateway.audit.upkeep.erasure import Subject
from gateway.audit.upkeep.tidying import tidy
from gateway.cli.database import AuditLog, explained, log_options, opened, system_user
from gateway.cli.options import config_option
from gateway.cli.output import counted, one_line
from gateway.config.load import load_audit
from gateway.core.errors import UserError
from gateway.db import connection_class
from gateway.db.connection import Connection
from gateway.db.sqlite.copies import COPY_NOTICE
from gateway.keys.people import count_sign_ins, end_sign_ins_of
from gateway.keys.personal import PersonalKeys
from gateway.keys.store import KeyStore

_BACKLOG_SECONDS = 3  # no gateway may be running, so it leaves the rest to one


@click.command()
@log_options
def migrate(log: AuditLog) -> None:
    """Bring the audit log up to date, as `serve` does when it starts.

    A SQLite file is copied first. Commands that need the record refuse a log from an older version.
    """
    path = log.location
    engine = connection_class(path)
    with explained(path):
        engine.refuse_mixed_files(path)
        with engine(path, "write") as db:
            before, after, copy = db.migrate()
    if before == after:
        click.echo(f"{path} is up to date, at version {after}.")
    else:
        click.echo(f"Migrated {path} from version {before} to {after}." if before else f"Set up {path}.")
    if copy:
        click.echo(COPY_NOTICE.format(copy))
    with log.changing() as db:
        if backlog(db) is not None:
            with suppress(UserError):  # a sealed log needs its key, which a gateway has
                earlier_tool_calls.catch_up(db, log.seal_key, _BACKLOG_SECONDS)
        if backlog(db) is not None:
            click.echo(BACKLOG_NOTICE)


@click.command()
@config_option
def prune(config_path: Path) -> None:
    """Apply audit.keep_days and audit.keep_bodies_days now."""
    audit = load_audit(config_path)
    if audit.keep_days is None and audit.keep_bodies_days is None:
        click.echo(f"Nothing to prune: {config_path} sets neither audit.keep_days nor audit.keep_bodies_days.")
        return
    log = AuditLog(config_path)
    seal_key = log.seal_key
    with log.adding_events() as db:
        db.make_room()
        before = db.size()
        close_dead_runs(db)
        tidy(db)
        pruned = retention.prune(db, audit, socket.gethostname(), seal_key)
        click.echo(
            f"Deleted {counted(pruned.requests, 'request')}, and the content of {pruned.bodies:,} more."
            f" The database went from {_megabytes(before)} to {_megabytes(db.size())}."
        )
    _name_deleted(pruned.copies)
    if not pruned.is_complete:
        click.echo("Scraps are left on disk: another program holds a read open, or auto_vacuum is off.", err=True)


@click.command()
@log_options
@click.option("--key", metavar="NAME", multiple=True, help="Erase what this key sent.")
@click.option("--user", metavar="ID", multiple=True, help="Erase what this end user sent, under any key.")
@click.option("--request", metavar="ID", multiple=True, help="Erase one request.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@click.option(
    "--wait", type=click.FloatRange(0), default=10, show_default=True, metavar="SECONDS", help="For other readers."
)
def erase(
    log: AuditLog, key: tuple[str, ...], user: tuple[str, ...], request: tuple[str, ...], yes: bool, wait: float
) -> None:
    """Remove requests' content, end_user, client_ip and conversation_id for good.

    Their rows, tokens and cost stay. --user and --key also delete what was counted for users' budgets, and --user a
    person's sign-ins and keys. The gateway can go on serving.
    """
    subjects = [
        *(Subject("key", name) for name in key),
        *(Subject("user", name) for name in user),
        *(Subject("request", name) for name in request),
    ]
    if len(subjects) != 1:
        raise UserError("Give exactly one of --key NAME, --user ID and --request ID.")
    (subject,) = subjects
    if not subject.name:
        raise UserError(f"Nothing was erased: --{subject.kind} is empty.")
    path, seal_key = log.location, log.seal_key
    with log.changing() as db:
        chain_if_sealed(db, seal_key)
        db.make_room()
        count, whose = len(erasure.requests_of(db, subject)), f"{subject.kind} {one_line(subject.name)}"
        is_matched = count > 0 or _has_other_data(db, subject)
        # A user's id goes first, so this may be the second run of an erasure that did not finish.
        is_second_run = not is_matched and subject.kind == "user" and erasure.is_unfinished(db)
        mismatch = None
        if not (is_matched or is_second_run):
            mismatch = f"no request in the log matches {whose}.{_hints(db, subject)}"
            # A large request's messages are stored before its row, which a gateway that died may not have written.
            if subject.kind == "request" or not unused_pieces(db):
                raise UserError(f"Nothing was erased: {mismatch}")
        if is_second_run:
            click.echo(f"No request in the log matches {whose}. Finishing an earlier erasure.")
        elif not yes:
            copies = "".join(f", and delete {copy}" for copy in upgrade_copies(db))
            _confirm(f"Erase the content of {counted(count, 'request')} ({whose}){copies}? This cannot be undone.")
    with log.adding_events() as db:
        if _is_a_person(db, subject):  # first, so that its bytes are cleared with the rest
            end_sign_ins_of(db, subject.as_logged)
            keys = PersonalKeys(KeyStore(db, seal_key), socket.gethostname(), subject.as_logged).erase(system_user())
            click.echo(f"Ended their sign-ins, and revoked and erased {counted(keys, 'personal key')}.")
        erased = erasure.erase(db, subject, socket.gethostname(), wait, seal_key)
    click.echo(f"Erased {counted(erased.requests, 'request')} and {counted(erased.messages_erased, 'message')}.")
    click.echo(f"Kept {counted(erased.messages_kept, 'message')} that other requests also sent.")
    if erased.has_lines:
        click.echo("Erased their lines and results in the files of batches, whether run or not.")
    _name_deleted(erased.copies)
    for place in erased.not_erased:
        click.echo(f"Not erased: {place}.")
    if not erased.is_complete:
        raise UserError(
            "The erasure is NOT finished. No new query can find the text, but another program has held a read open on"
            f" {path} for {wait:g} s, so the bytes are still on disk. End that read, then run this command again."
        )
    if mismatch:
        raise UserError(f"Only messages that belong to no request were erased: {mismatch}")


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@log_options
def backup(file: Path, log: AuditLog) -> None:
    """Write a consistent copy of the audit log to FILE.

    The gateway can go on serving. `erase` and retention do not reach copies.
    """
    with opened(log.location, may_be_older=True) as db:
        log.record_reading("backup")
        db.backup(file)
        click.echo(f"Wrote {file} ({_megabytes(file.stat().st_size)}). `erase` and retention do not reach this copy.")


def _has_other_data(db: Connection, subject: Subject) -> bool:
    return erasure.has_spend(db, subject) or has_files(db, subject.kind, subject.as_logged) or _is_a_person(db, subject)


def _is_a_person(db: Connection, subject: Subject) -> bool:
    """One who has a sign-in or a personal key."""
    name = subject.as_logged
    return subject.kind == "user" and bool(count_sign_ins(db, name) or KeyStore(db).keys_of(name))


def _hints(db: Connection, subject: Subject) -> str:
    """For an erasure that matches nothing."""
    hints = [f" Did you mean {one_line(name)}? Letter case counts." for name in erasure.in_other_case(db, subject)]
    hints += [f" {copy}, a copy made before an upgrade, was not searched." for copy in upgrade_copies(db)]
    return "".join(hints)


def _name_deleted(copies: list[Path]) -> None:
    for copy in copies:
        click.echo(f"Deleted {copy}, a copy made before an upgrade.")


def _confirm(question: str) -> None:
    try:
        is_agreed = click.confirm(question, err=True)
    except click.Abort:
        is_agreed = False
        click.echo(err=True)
    if not is_agreed:
        raise UserError("Nothing was erased." + ("" if sys.stdin.isatty() else " --yes skips the question."))


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
