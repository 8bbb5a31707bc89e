"""`gateway verify` and `gateway reseal`."""

import socket

import click

from gateway.audit.seal import KEY_VARIABLE, sealing
from gateway.audit.seal.chain import Head
from gateway.audit.seal.format import SealKey
from gateway.audit.seal.tables import SealTables
from gateway.audit.seal.verifying import Verification
from gateway.cli.database import AuditLog, key_from_variable, log_options
from gateway.cli.output import counted, one_line, progress_bar
from gateway.core.errors import UserError

_NEW_KEY_VARIABLE = "GATEWAY_NEW_SEAL_KEY"


@click.command()
@click.option("--head", metavar="HEAD", help="A head noted earlier, which must be part of the chain.")
@log_options
def verify(head: str | None, log: AuditLog) -> None:
    """Check that the sealed audit log is as it was written.

    Prints the chain's head last. Otherwise it names what was changed, removed or added, and exits with 1. The key is
    GATEWAY_SEAL_KEY, or else audit.seal_key. The gateway can go on serving.
    """
    noted = None if head is None else Head.parse(head)
    key = SealKey(_required_key(log))
    with log.reading() as db:
        verification, problems = _check(SealTables(db), key, noted)
    tally = verification.tally
    click.echo(f"The seal began at {verification.chain.state.began_at[:19]} UTC.")
    click.echo(f"Sealed and intact: {counted(tally.requests, 'request')} and {counted(tally.events, 'event')}.")
    if tally.files:
        click.echo(f"Of batches, sealed and intact: {counted(tally.files, 'file')}.")
    for count, wording in (
        (tally.earlier, "From before the seal, and taken as found"),
        (tally.corrected, "With an end that was corrected after it was sealed"),
        (tally.erased, "Erased"),
        (tally.pruned, "Without their content, by retention"),
        (tally.deleted, "Lately deleted by retention"),
    ):
        if count:
            click.echo(f"{wording}: {counted(count, 'request')}.")
    click.echo(f"Not yet sealed: {counted(tally.unsealed, 'recent row')}.")
    if problems:
        raise UserError(f"The log is NOT intact: {counted(problems, 'problem')}.")
    click.echo(f"The log is intact. Its head is\n{verification.chain.head}")


@click.command()
@click.option("--force", is_flag=True, help="Go on although the log is not intact, and take it as it is.")
@click.option("--off", is_flag=True, help="Remove the seal, and begin no new one.")
@log_options
def reseal(force: bool, off: bool, log: AuditLog) -> None:
    """Verify the audit log, and seal it anew, with the key in GATEWAY_NEW_SEAL_KEY if that is set.

    Stop every gateway first. Heads noted earlier are not part of the new chain.
    """
    secret = _required_key(log)
    key, new_key = SealKey(secret), SealKey(key_from_variable(_NEW_KEY_VARIABLE) or secret)
    with log.changing() as db:
        tables = SealTables(db)
        sealing.require_no_gateway(tables)
        verification, problems = _check(tables, key, None)
        if problems and not force:
            raise UserError("Nothing was changed: the log is NOT intact. --force takes it as it is.")
        click.echo(f"The old chain's last head is {verification.chain.head}")
        head = sealing.reseal(tables, key, None if off else new_key, socket.gethostname(), problems)
    if head:
        click.echo(f"The log is sealed anew. Its head is\n{head}")
    else:
        click.echo("The seal is removed. Take audit.seal_key out of the file, or the next start begins a new one.")


def _required_key(log: AuditLog) -> str:
    if key := log.seal_key:
        return key
    raise UserError(f"This needs the seal's key: `audit.seal_key` in the configuration file, or {KEY_VARIABLE}.")


def _check(tables: SealTables, key: SealKey, noted: Head | None) -> tuple[Verification, int]:
    """Prints each problem, and returns how many there were."""
    problems = 0
    with tables.db.snapshot(by_index=True):
        verification = Verification(tables, key)
        with progress_bar(verification.size()) as bar:
            for problem in verification.problems(noted, bar.update):
                problems += 1
                click.echo(one_line(problem))
    return verification, problems
