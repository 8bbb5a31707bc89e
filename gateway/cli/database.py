"""How the commands find and open the audit log."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from gateway.audit.blocking import result as result
from gateway.audit.opening import open_blocking_reader, open_key_store, open_seal_store, open_upkeep
from gateway.audit.seal import KEY_VARIABLE
from gateway.audit.store import ReadableStore, StoreError, Upkeep
from gateway.config import database as location
from gateway.config.database import MIN_SEAL_KEY_LENGTH, SHORT_SEAL_KEY, Database
from gateway.core.errors import UserError
from gateway.keys.store import KeyStore

if TYPE_CHECKING:
    from gateway.config.schema import Config
    from gateway.keys.managed import ManagedKeys

T = TypeVar("T")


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
def reading(database: Database) -> Iterator[ReadableStore]:
    """Take its answers with `result` and `results`."""
    with explained(database), open_blocking_reader(database) as reader:
        yield reader


@contextmanager
def maintaining(database: Database) -> Iterator[Upkeep]:
    with explained(database):
        upkeep = open_upkeep(database)
        upkeep.check_files()
        yield upkeep


@contextmanager
def changing(database: Database, seal_key: str | None) -> Iterator[Upkeep]:
    """As `maintaining`, but a sealed log needs its key."""
    with explained(database):
        upkeep = open_upkeep(database, seal_key=seal_key)
        upkeep.check_files()
        upkeep.check_key()
        yield upkeep


@contextmanager
def changing_keys(database: Database, seal_key: str | None) -> Iterator[KeyStore]:
    with explained(database):
        upkeep = open_upkeep(database, seal_key=seal_key)
        if not is_yet_to_be_made(database):
            upkeep.check_files()
        with closing(open_key_store(database, True, seal_key)) as store:
            is_sealed = upkeep.check_key()
            yield store
        if is_sealed and seal_key:
            _seal_now(database, seal_key)


def _seal_now(database: Database, seal_key: str) -> None:
    """No gateway may be running to do it."""
    from gateway.audit.seal.format import SealKey
    from gateway.audit.seal.sealing import Sealer

    with suppress(StoreError), open_seal_store(database) as store:
        Sealer(store, SealKey(seal_key)).catch_up(seconds=1)


def is_yet_to_be_made(database: Database) -> bool:
    return isinstance(database, Path) and not database.exists()


def managed_keys_of(config: "Config") -> "ManagedKeys":
    """Neither creates nor migrates the log."""
    from gateway.keys.managed import ManagedKeys, decoded

    database = config.audit.database
    if not config.managed_keys or is_yet_to_be_made(database):
        return ManagedKeys()
    with explained(database), closing(open_key_store(database, is_writable=False)) as store:
        return ManagedKeys(decoded(store.changed_since(0)))


def results(reads: AsyncIterator[T]) -> Iterator[T]:
    with suppress(StopAsyncIteration):
        while True:
            yield result(anext(reads))
