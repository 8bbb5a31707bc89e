"""`gateway key`. Its commands need no running gateway, and of the file's secrets only the seal's key."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import yaml

from gateway.audit.end_users import disabled_digests
from gateway.cli.database import AuditLog, is_yet_to_be_made, opened, system_user
from gateway.cli.options import config_option, format_option
from gateway.cli.output import emit, json_line, money, print_rows, visible
from gateway.config.load import load_key_settings
from gateway.config.schema import Config, key_digest
from gateway.core.errors import ApiError, UserError
from gateway.core.jsonio import Json, dumps
from gateway.db.connection import Access
from gateway.keys.editor import Author, KeyEditor, new_secret, refuse_reserved
from gateway.keys.listing import all_keys, describe
from gateway.keys.managed import ManagedKeys, decoded
from gateway.keys.rules import Nodes, node_of_yaml, nodes_of_json
from gateway.keys.store import KeyStore, key_activity, keys_changed_since

_COLUMNS = ("name", "source", "state", "team", "last_used", "spent_today", "spent_this_month", "rules")

_set_option = click.option(
    "--set", "settings", metavar="RULE=YAML", multiple=True, help="A rule as in the file, such as 'budget={day: 5}'."
)
_team_option = click.option("--team", metavar="NAME", help="One of the file's teams.")
_expires_option = click.option(
    "--expires", metavar="WHEN", help="A date, through which it is valid in UTC, a time, or an age such as 90d."
)


@click.group()
def key() -> None:
    """Make, list, change and revoke keys for clients."""


@key.command()
@click.argument("name")
def new(name: str) -> None:
    """Print a new key, and the entry for it that goes in the file."""
    if not name or not name.isprintable():
        raise UserError("A key's name must be printable text.")
    try:
        refuse_reserved(name)
    except ApiError as error:
        raise UserError(error.message) from None
    secret = new_secret()
    entry = yaml.safe_dump([{"name": name, "key_sha256": key_digest(secret)}], sort_keys=False, allow_unicode=True)
    click.echo(f"The key, shown only this once:\n\n  {secret}\n\nIts entry in the configuration file:\n\nkeys:")
    click.echo("\n".join(f"  {line}" for line in entry.splitlines()))


@key.command()
@click.argument("name")
@_team_option
@_expires_option
@_set_option
@click.option(
    "--reuse-name", is_flag=True, help="Take over the log and spend of a revoked or removed key of this name."
)
@config_option
def add(name: str, settings: tuple[str, ...], reuse_name: bool, config_path: Path, **options: str | None) -> None:
    """Make a managed key, and print its secret."""
    with _editing(config_path, "create") as editor:
        click.echo(editor.add(name, _nodes(settings, options), reuse_name).secret)
    click.echo(f"Made the key '{name}'. Its secret is shown only this once.", err=True)


@key.command("list")
@format_option
@config_option
def list_keys(format: str, config_path: Path) -> None:
    """List the file's keys and the managed ones, with their last use and spend."""
    config, activities, disabled = load_key_settings(config_path), {}, frozenset[str]()
    if not is_yet_to_be_made(config.audit.database):
        with opened(config.audit.database) as db:
            activities, disabled = key_activity(db), disabled_digests(db)
    listed = all_keys(config, managed_keys_of(config).by_name.values())
    keys = [describe(each, config, activities, disabled) for each in listed]
    if format == "jsonl":
        emit("".join(map(json_line, keys)))
    else:
        rows = [_row(each, is_for_people=format == "table") for each in keys]
        print_rows(format, _COLUMNS, [rows], whole=("name",), optional=("rules", "source"))


@key.command("set")
@click.argument("name")
@_team_option
@_expires_option
@_set_option
@config_option
def set_rules(name: str, settings: tuple[str, ...], config_path: Path, **options: str | None) -> None:
    """Change a managed key's rules. Each one given is replaced whole, and RULE=null removes it."""
    with _editing(config_path) as editor:
        nodes = _nodes(settings, options)
        given = {rule: node for rule, node in nodes.items() if node.tag != "tag:yaml.org,2002:null"}
        editor.set(name, given, nodes.keys() - given.keys())
    click.echo(f"Changed the key '{name}'.", err=True)


@key.command()
@click.argument("name")
@click.option("--grace", type=float, default=0, metavar="SECONDS", help="How long the old secret lasts. [default: 0]")
@config_option
def rotate(name: str, grace: float, config_path: Path) -> None:
    """Give a managed key a new secret, and print it."""
    with _editing(config_path) as editor:
        click.echo(editor.rotate(name, grace).secret)
    old = f"lasts {grace:,.0f} s more" if grace else "has ended"
    click.echo(f"The new secret of '{name}' is shown only this once. The old one {old}.", err=True)


@key.command()
@click.argument("name")
@config_option
def revoke(name: str, config_path: Path) -> None:
    """End a managed key for good, and its running requests."""
    with _editing(config_path) as editor:
        editor.revoke(name)
    click.echo(f"Revoked the key '{name}'.", err=True)


def managed_keys_of(config: Config) -> ManagedKeys:
    if not config.stores_keys or is_yet_to_be_made(config.audit.database):
        return ManagedKeys()
    # A file is checked before its log is upgraded. The keys' table is in every log but the first release's.
    with opened(config.audit.database, may_be_older=True) as db:
        return ManagedKeys(decoded(keys_changed_since(db, 0)) if db.version() > 1 else ())


@contextmanager
def _editing(config_path: Path, access: Access = "write") -> Iterator[KeyEditor]:
    config = load_key_settings(config_path)
    if not config.stores_keys:
        raise UserError(f"{config_path} needs `managed_keys: true`. For a key in the file, use `gateway key new`.")
    log = AuditLog(config_path)
    with log.adding_events(access) as db:
        try:
            yield KeyEditor(KeyStore(db, log.seal_key), config, socket.gethostname(), Author(system_user(), "command"))
        except ApiError as error:
            raise UserError(visible(error.message)) from None


def _nodes(settings: tuple[str, ...], options: dict[str, str | None]) -> Nodes:
    nodes = nodes_of_json({name: value for name, value in options.items() if value is not None})
    for setting in settings:
        rule, _, text = setting.partition("=")
        node = node_of_yaml(text, f"The value of `{rule}`")
        if node is None:  # as from a shell variable that is not set, which must not lift a limit
            raise UserError("--set takes RULE=YAML, such as requests_per_minute=60. RULE=null removes a rule.")
        if nodes.setdefault(rule, node) is not node:
            raise UserError(f"`{rule}` is given twice.")
    return nodes


def _row(described: Json, is_for_people: bool) -> list[object]:
    last_used, spent = described["last_used"], [described["spent"][period] for period in ("day", "month")]
    if is_for_people:
        last_used, spent = last_used and last_used[:19], list(map(money, spent))
    rules = {rule: value for rule, value in described["rules"].items() if rule != "team"}
    rules |= {name: described[name] for name in ("owner", "label") if described.get(name)}
    return [*(described[name] for name in _COLUMNS[:4]), last_used, *spent, dumps(rules).decode() if rules else None]
