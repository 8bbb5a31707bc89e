"""How the commands find and open the audit log."""

from collections.abc import AsyncIterator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from gateway.audit import location
from gateway.audit.blocking import result as result
from gateway.audit.key_store import KeyStore
from gateway.audit.location import Database
from gateway.audit.opening import open_blocking_reader, open_key_store, open_upkeep
from gateway.audit.store import ReadableStore, StoreError, Upkeep
from gateway.core.errors import UserError

if TYPE_CHECKING:
    from gateway.access.managed import ManagedKeys
    from gateway.config.schema import Config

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
def changing_keys(database: Database) -> Iterator[KeyStore]:
    with explained(database):
        if not is_yet_to_be_made(database):
            open_upkeep(database).check_files()
        with closing(open_key_store(database, is_writable=True)) as store:
            yield store


def is_yet_to_be_made(database: Database) -> bool:
    return isinstance(database, Path) and not database.exists()


def managed_keys_of(config: "Config") -> "ManagedKeys":
    """Neither creates nor migrates the log."""
    from gateway.access.managed import ManagedKeys, decoded

    database = config.audit.database
    if not config.managed_keys or is_yet_to_be_made(database):
        return ManagedKeys()
    with explained(database), closing(open_key_store(database, is_writable=False)) as store:
        return ManagedKeys(decoded(store.changed_since(0)))


def results(reads: AsyncIterator[T]) -> Iterator[T]:
    with suppress(StopAsyncIteration):
        while True:
            yield result(anext(reads))
