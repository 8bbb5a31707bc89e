"""`gateway init` and `check`."""

import asyncio
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name

import click
from msgspec.structs import asdict

from gateway.cli.against_log import report_against_log
from gateway.cli.keys import managed_keys_of
from gateway.cli.options import config_option
from gateway.cli.output import counted, one_line
from gateway.config.schema import Config, Key, Upstream
from gateway.core.errors import UpstreamError, UserError
from gateway.db import connection_class
from gateway.local.engines import ENGINES
from gateway.prices import catalogue
from gateway.prices.addresses import catalogues_of
from gateway.prices.price_list import PriceList
from gateway.routing.policy import is_served, serves
from gateway.routing.unpriced import budget_warnings
from gateway.server.configuration import load_config
from gateway.upstreams import TYPES, adapter_class
from gateway.upstreams.connections import Connections
from gateway.upstreams.providers.table import is_unknown_server

_LOOKUP_SECONDS = 30
_STARTER = """\
listen: 127.0.0.1:4000

# Without keys, anyone on this machine may use the gateway. `gateway key new NAME` prints an entry for this list.
# keys:

upstreams:  # tried in this order
  - name: local
    type: llamacpp
    url: http://127.0.0.1:8080

  # - name: cloud
  #   type: openai    # reads OPENAI_API_KEY
  #   allow: ["gpt-*"]
"""


@click.command()
@config_option
def init(config_path: Path) -> None:
    """Write a starter configuration file."""
    try:
        with config_path.open("x", encoding="utf-8") as file:
            file.write(_STARTER)
    except FileExistsError:
        raise UserError(f"{config_path} already exists, and is not overwritten.") from None
    except OSError as error:
        raise UserError(f"{config_path} cannot be written: {error.strerror}") from None
    click.echo(f"Wrote {config_path}. Set the upstream's url, then run `gateway check --probe` and `gateway serve`.")


@click.command()
@config_option
@click.option(
    "--probe", is_flag=True, help="Also ask each upstream whether it is up and has its models, and try `sso`."
)
@click.option("--against-log", is_flag=True, help="List the logged requests that this file would treat differently.")
@click.option(
    "--guard-requests",
    type=click.IntRange(min=1),
    default=20_000,
    show_default=True,
    metavar="N",
    help="With --against-log, try the guards on this many of the latest requests.",
)
def check(config_path: Path, probe: bool, against_log: bool, guard_requests: int) -> None:
    """Validate the configuration file."""
    config, _ = load_config(config_path)
    connection_class(config.audit.database)  # which fails without its driver
    catalogue.load(catalogues_of(config))
    managed = managed_keys_of(config)
    managed.refuse_collisions(config)
    in_file, live = config.keys or (), [key for key, stored in managed.by_name.values() if not stored.revoked_at]
    keys = counted(len(in_file), "key") if config.requires_key else "no keys, so no authentication"
    if config.stores_keys:
        keys += f" in the file, {counted(len(live), 'managed key')}"
    click.echo(f"{config_path} is valid: {counted(len(config.upstreams), 'upstream')}, {keys}.")
    for warning in _warnings(config, [*in_file, *live]):
        click.echo(f"Warning: {one_line(warning)}.")
    if against_log:
        report_against_log(config, guard_requests)
    if probe:
        failed = [counted(failures, "upstream")] if (failures := asyncio.run(_probe_all(config))) else []
        if config.sso and not _report("sso", *asyncio.run(resolve_name("gateway.sso.sign_on:probe")(config.sso))):
            failed.append("`sso`")
        if failed:
            raise UserError(f"{' and '.join(failed)} failed the probe.")


def _warnings(config: Config, keys: list[Key]) -> Iterator[str]:
    """What is valid, but does not do what it seems to."""
    for name in dict.fromkeys(name for names in config.routing.fallbacks.values() for name in names):
        if not is_served(config, name):
            yield f"no upstream serves the fallback '{name}'"
    for upstream in config.upstreams:
        engine, has_command = ENGINES.get(upstream.type), upstream.launch and upstream.launch.command
        if engine and not has_command and (missing := engine.missing()):
            yield f"'{upstream.name}' cannot start its server, as {missing}"
        for name, model in upstream.models.items():
            if model.template and not resolve_name(TYPES[upstream.type]).uses_templates:
                yield f"the `template` of '{name}' is not used, since '{upstream.name}' applies its own"
    for guard in config.guards:
        for name in sorted(set(guard.keys or ()) - {key.name for key in keys}):
            yield f"the guard '{guard.name}' names the key '{name}', which does not exist"
        if guard.action == "keep_private" and not any(upstream.private for upstream in config.upstreams):
            yield f"no upstream is private, so the guard '{guard.name}' refuses whatever it would keep private"
    teams = {team.name for team in config.teams}
    for key in keys:
        if key.team and key.team not in teams:
            yield f"the managed key '{key.name}' is refused, since its team '{key.team}' is not in the file"
    yield from budget_warnings(config, [key for key in keys if key.team is None or key.team in teams])
    if _has_both_sources(config):
        yield (
            "prices come both from the file and from the catalogue, which is in US dollars. If the file's are in"
            " another currency, set `catalogue: false` on each upstream"
        )


def _has_both_sources(config: Config) -> bool:
    in_file = [
        price
        for upstream in config.upstreams
        for price in (*upstream.prices.values(), *(model.price for model in upstream.models.values()))
    ]
    return any(price and not price.is_free for price in in_file) and any(map(_uses_catalogue, config.upstreams))


def _uses_catalogue(upstream: Upstream) -> bool:
    prices = PriceList(upstream)
    listed = catalogue.listings_of(prices.catalogue) if prices.catalogue else []
    names = (*upstream.models, *(upstream.allow or ()), *(each.name for each in listed))
    tariffs = (prices.tariff(name) for name in names if serves(upstream, name))
    return any(tariff and tariff.source == "catalogue" for tariff in tariffs)


async def _probe_all(config: Config) -> int:
    connections = Connections()
    results = await asyncio.gather(*(_probe(upstream, config, connections) for upstream in config.upstreams))
    await connections.close(1)
    return sum(not _report(upstream.name, *result) for upstream, result in zip(config.upstreams, results, strict=True))


def _report(name: str, is_up: bool, words: str) -> bool:
    printable = "".join(character if character.isprintable() else " " for character in words)
    click.echo(f"{'ok    ' if is_up else 'FAILED'}  {name}  {printable}".rstrip())
    return is_up


async def _probe(upstream: Upstream, config: Config, connections: Connections) -> tuple[bool, str]:
    adapter = adapter_class(upstream)(upstream, connections)
    try:
        async with asyncio.timeout(upstream.timeouts.get("connect", config.timeouts.connect)):
            report = await adapter.probe()
        async with asyncio.timeout(_LOOKUP_SECONDS):
            missing = await adapter.missing_models()
    except UpstreamError as error:
        return False, str(error)
    except TimeoutError:
        return False, "did not answer in time"
    finally:
        await adapter.close()
    if missing:
        # A server of an unknown kind may answer to any name, whatever it lists.
        if is_unknown_server(upstream):
            return True, f"does not list the model {_quoted(missing)}, which may not exist"
        return False, f"the model {_quoted(missing)} does not exist"
    known = {"slots": report.slots} | asdict(report.capabilities)
    return True, ", ".join(f"{name} {str(value).lower()}" for name, value in known.items() if value is not None)


def _quoted(names: list[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)
