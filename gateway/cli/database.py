"""How the commands find and open the audit log."""

import getpass
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from gateway.audit.reading.tools import BACKLOG_NOTICE, backlog
from gateway.audit.readings import Reading, What, add_readings
from gateway.audit.seal import KEY_VARIABLE
from gateway.audit.seal.chain import Chain, chain_if_sealed
from gateway.audit.seal.sealing import Sealer
from gateway.config import database as location
from gateway.config.database import MIN_SEAL_KEY_LENGTH, SHORT_SEAL_KEY, Database
from gateway.core.errors import UserError
from gateway.db import connect
from gateway.db.connection import Connection, StoreError

_RECORDING_SECONDS = 5


def parse_database(text: str) -> Database:
    try:
        return location.parse_database(text)
    except ValueError as error:
        raise UserError(f"The database {error}") from None


database_option = click.option(
    "--database",
    callback=lambda _context, _option, text: None if text is None else parse_database(text),
    metavar="FILE|URL",
    help="The audit log, in place of a configuration.",
)


def locate(config_path: Path, database: Database | None) -> Database:
    if database:
        return database
    from gateway.config.load import load_audit

    if config_path == Path("config.yaml") and not config_path.exists():
        if Path("gateway.db").exists():
            return Path("gateway.db")  # where `serve` without a file keeps it
        raise UserError("There is no config.yaml or gateway.db here. Give --config FILE or --database FILE.")
    return load_audit(config_path).database


def seal_key_of(config_path: Path, database: Database | None = None) -> str | None:
    """For commands that write or verify. Beside --database, only a file that --config names is read."""
    if key := key_from_variable(KEY_VARIABLE):
        return key
    if config_path == Path("config.yaml") and (database or not config_path.exists()) and not _is_config_given():
        return None
    from gateway.config.load import load_seal_key

    return _long_enough(load_seal_key(config_path), "audit.seal_key")


def key_from_variable(name: str) -> str | None:
    return _long_enough(os.environ.get(name) or None, name)


def _long_enough(key: str | None, source: str) -> str | None:
    if key and len(key) < MIN_SEAL_KEY_LENGTH:
        raise UserError(f"{source} {SHORT_SEAL_KEY}.")
    return key


def _is_config_given() -> bool:
    return click.get_current_context().get_parameter_source("config_path") is not click.core.ParameterSource.DEFAULT


@contextmanager
def explained(database: Database) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # as after `| head`; click ends quietly
    except UnicodeEncodeError:
        raise UserError("An argument is not valid UTF-8 text.") from None
    except StoreError as error:
        raise UserError(f"{database}: {error}") from None
    except OSError as error:
        raise UserError(f"{error.filename or 'The command failed'}: {error.strerror}") from None


@contextmanager
def reading(database: Database) -> Iterator[Connection]:
    with explained(database), connect(database) as db:
        yield db


@contextmanager
def changing(database: Database) -> Iterator[Connection]:
    with explained(database), connect(database, "write") as db:
        yield db


def record_reading(
    config_path: Path, database: Database | None, what: What, requests: Sequence[str] | None = None
) -> None:
    """Before content is printed or copied. Whoever can open the log can read it anyway, so a failure stops nothing."""
    try:
        seal_key = seal_key_of(config_path, database)
        with changing(locate(config_path, database)) as db:
            db.patience = _RECORDING_SECONDS
            chain = chain_if_sealed(db, seal_key)
            add_readings(db, [Reading(system_user(), "command", what, requests)], socket.gethostname(), seal_key)
            seal_now(chain)
    except UserError as error:
        cause = str(error).partition("\n")[0]
        click.echo(f"This reading is not recorded in the log. {cause}", err=True)


def seal_now(chain: Chain | None) -> None:
    """No gateway may be running to seal what a command has added."""
    if chain:
        with suppress(StoreError):
            Sealer(chain.tables, chain.key).catch_up(seconds=1)


def system_user() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"


def note_missing_tool_calls(db: Connection) -> None:
    if backlog(db) is not None:
        click.echo(BACKLOG_NOTICE, err=True)


def is_yet_to_be_made(database: Database) -> bool:
    return isinstance(database, Path) and not database.exists()
