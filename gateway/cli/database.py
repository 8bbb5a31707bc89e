"""How the commands find and open the audit log."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import click

from gateway.audit.database import open_for_reading
from gateway.core.errors import UserError

database_option = click.option(
    "--database", type=click.Path(path_type=Path), metavar="FILE", help="The audit log, in place of a configuration."
)


def locate(config_path: Path, database: Path | None) -> Path:
    if database:
        return database
    from gateway.config.load import load_audit

    if config_path == Path("config.yaml") and not config_path.exists():
        if Path("gateway.db").exists():
            return Path("gateway.db")  # where `serve` without a file keeps it
        raise UserError("There is no config.yaml or gateway.db here. Give --config FILE or --database FILE.")
    return load_audit(config_path).database


@contextmanager
def explained(database: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # as after `| head`; click ends quietly
    except UnicodeEncodeError:
        raise UserError("An argument is not valid UTF-8 text.") from None
    except sqlite3.Error as error:
        raise UserError(f"{database}: {error}") from None
    except OSError as error:
        raise UserError(f"{error.filename or 'The command failed'}: {error.strerror}") from None


@contextmanager
def reading(database: Path) -> Iterator[sqlite3.Connection]:
    with explained(database), closing(open_for_reading(database)) as connection:
        yield connection
