"""`gateway prices`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from msgspec import to_builtins

from gateway.audit.record import timestamp
from gateway.cli.options import config_option, format_option
from gateway.cli.output import print_rows
from gateway.config.schema import Upstream
from gateway.core.errors import UserError
from gateway.core.jsonio import Json
from gateway.prices import catalogue
from gateway.prices.addresses import catalogues_of
from gateway.prices.price_list import PriceList, Tariff
from gateway.routing.policy import is_served, settings_at
from gateway.server.configuration import load_config
from gateway.upstreams.providers.table import reports_costs

_MAIN_RATES = ("input", "output", "cached_input", "cache_write")
_COLUMNS = ("upstream", "model", "upstream_model", "source", *_MAIN_RATES, "other")


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@config_option
@format_option
def prices(models: tuple[str, ...], config_path: Path, format: str) -> None:
    """List the price in force for each model, and its source.

    Rates are for a million tokens. Without MODEL, it lists the file's models and patterns, and those of the catalogue
    that the file allows.
    """
    config, _ = load_config(config_path)
    catalogue.load(catalogues_of(config))
    for model in models:
        if not is_served(config, model):
            raise UserError(f"No upstream serves the model '{model}'.")
    rows = [row for upstream in config.upstreams for row in _rows(upstream, models)]
    if format != "jsonl":
        rows = [[*row[:-1], _as_text(row[-1]) or None] for row in rows]
    optional = ("other", "cache_write", "upstream_model", "cached_input")
    print_rows(format, _COLUMNS, [rows], whole=("model", "source"), optional=optional)


def _rows(upstream: Upstream, asked: tuple[str, ...]) -> Iterator[list[Any]]:
    price_list = PriceList(upstream)
    patterns = () if asked else upstream.prices
    for name in dict.fromkeys(asked or _names(upstream, price_list)):
        settings = settings_at(upstream, name)
        if isinstance(settings, str) and name not in patterns:
            continue
        tariff = price_list.tariff(name)
        source: str = tariff.source if tariff else "none"
        if reports_costs(upstream.type):
            source = f"reported, else {source}" if tariff else "reported"
        rates = _rates(tariff) if tariff else {}
        main = [rates.pop(rate, None) for rate in _MAIN_RATES]
        yield [upstream.name, name, name if isinstance(settings, str) else settings.name, source, *main, rates]


def _names(upstream: Upstream, price_list: PriceList) -> Iterator[str]:
    yield from upstream.models
    yield from upstream.prices
    listed = [each.name for each in catalogue.listings_of(price_list.catalogue)] if price_list.catalogue else []
    allowed = upstream.allow or ("*",)
    # For a pattern, the catalogue's models say more than the pattern itself.
    yield from (name for name in allowed if not (listed and ("*" in name or "?" in name)))
    yield from filter(price_list.tariff, listed)


def _rates(tariff: Tariff) -> Json:
    now = timestamp()
    rates: Json = to_builtins(tariff.price_at(now), str_keys=True)
    if tariff.factor != 1:
        rates["region_factor"] = tariff.factor
    if tariff.listing and not tariff.own:
        by_tier = tariff.listing.at(now)
        others = {tier: price for tier, price in by_tier.items() if price != by_tier[catalogue.STANDARD]}
        if others:
            rates["tiers"] = to_builtins(others, str_keys=True)
    return rates


def _as_text(rates: Json) -> str:
    """As a file would have them. Of tiers only the names, which is all that fits."""
    parts = []
    for name, value in rates.items():
        if name == "tiers":
            parts.append(f"tiers: {' '.join(value)}")
        else:
            parts.append(f"{name}: {{{_as_text(value)}}}" if isinstance(value, dict) else f"{name}: {value:g}")
    return ", ".join(parts)
