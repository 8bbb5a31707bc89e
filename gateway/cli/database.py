"""How the commands find and open the audit log."""

import getpass
import math
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property, wraps
from pathlib import Path

import click

from gateway.audit.reading.tools import BACKLOG_NOTICE, backlog
from gateway.audit.readings import Reading, What, add_readings
from gateway.audit.seal import KEY_VARIABLE
from gateway.audit.seal.chain import chain_if_sealed
from gateway.audit.seal.sealing import Sealer
from gateway.cli.options import Command, config_option, is_config_given
from gateway.config import database as location
from gateway.config.database import MIN_SEAL_KEY_LENGTH, SHORT_SEAL_KEY, Database
from gateway.config.load import load_audit, load_seal_key
from gateway.core.errors import UserError
from gateway.db import connect
from gateway.db.connection import Access, Connection, StoreError

_RECORDING_SECONDS = 5


def parse_database(text: str) -> Database:
    try:
        return location.parse_database(text)
    except ValueError as error:
        raise UserError(f"The database {error}") from None


class AuditLog:
    """The log that a command was pointed to: by --database, or else by the file."""

    def __init__(self, config_path: Path, database: Database | None = None) -> None:
        self.config_path = config_path
        self._database = database

    @cached_property
    def location(self) -> Database:
        if self._database:
            return self._database
        if self.config_path == Path("config.yaml") and not self.config_path.exists():
            if Path("gateway.db").exists():
                return Path("gateway.db")  # where `serve` without a file keeps it
            raise UserError("There is no config.yaml or gateway.db here. Give --config FILE or --database FILE.")
        return load_audit(self.config_path).database

    @cached_property
    def seal_key(self) -> str | None:
        """For commands that write or verify. Beside --database, only a file that --config names is read."""
        if key := key_from_variable(KEY_VARIABLE):
            return key
        if not is_config_given() and (self._database or not self.config_path.exists()):
            return None
        return _long_enough(load_seal_key(self.config_path), "audit.seal_key")

    def reading(self) -> AbstractContextManager[Connection]:
        return opened(self.location)

    def changing(self) -> AbstractContextManager[Connection]:
        return opened(self.location, "write")

    @contextmanager
    def adding_events(self, access: Access = "write", patience: float = math.inf) -> Iterator[Connection]:
        """Seals them afterwards, since no gateway may be running to do so."""
        seal_key = self.seal_key
        with opened(self.location, access) as db:
            db.patience = patience
            chain = chain_if_sealed(db, seal_key)
            yield db
            if chain:
                with suppress(StoreError):
                    Sealer(chain.tables, chain.key).catch_up(seconds=1)

    def record_reading(self, what: What, requests: Sequence[str] | None = None) -> None:
        """Before content is printed or copied. Whoever can open the log can read it, so a failure stops nothing."""
        try:
            with self.adding_events(patience=_RECORDING_SECONDS) as db:
                reading = Reading(system_user(), "command", what, requests)
                add_readings(db, [reading], socket.gethostname(), self.seal_key)
        except UserError as error:
            cause = str(error).partition("\n")[0]
            click.echo(f"This reading is not recorded in the log. {cause}", err=True)


def log_options(command: Command) -> Command:
    """Adds --config and --database, which the command gets as `log`."""

    @config_option
    @click.option("--database", metavar="FILE|URL", help="The audit log, in place of a configuration.")
    @wraps(command)
    def with_log(config_path: Path, database: str | None, **others: object) -> None:
        command(log=AuditLog(config_path, None if database is None else parse_database(database)), **others)

    return with_log


def key_from_variable(name: str) -> str | None:
    return _long_enough(os.environ.get(name) or None, name)


def _long_enough(key: str | None, source: str) -> str | None:
    if key and len(key) < MIN_SEAL_KEY_LENGTH:
        raise UserError(f"{source} {SHORT_SEAL_KEY}.")
    return key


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
def opened(database: Database, access: Access = "read", may_be_older: bool = False) -> Iterator[Connection]:
    with explained(database), connect(database, access, may_be_older) as db:
        yield db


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
