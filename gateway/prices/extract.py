"""A program that prints the list prices of the providers that it is given, as `catalogue.py` reads them."""

import re
import sys
from datetime import UTC, date, datetime, time
from decimal import Decimal
from itertools import product

import msgspec
from genai_prices import types
from genai_prices.data import providers
from genai_prices.data_snapshot import find_provider_by_id

from gateway.config.schema import Price, Rates
from gateway.prices.catalogue import STANDARD, Extract, Listing, Period

# Each of our rates: the package's name for it, and how many of our units its own is.
_RATES = {
    "input": ("input_mtok", 1),
    "output": ("output_mtok", 1),
    "cached_input": ("cache_read_mtok", 1),
    "cache_write": ("cache_write_mtok", 1),
    "cache_write_1h": ("cache_write_1h_mtok", 1),
    "audio_input": ("input_audio_mtok", 1),
    "audio_output": ("output_audio_mtok", 1),
    "cached_audio": ("cache_audio_read_mtok", 1),
    "image_input": ("input_image_mtok", 1),
    "image_output": ("output_image_mtok", 1),
    "cached_image": ("cache_image_read_mtok", 1),
    "reasoning": ("output_reasoning_mtok", 1),
    "per_request": ("requests_kcount", 1000),
    "per_web_search": ("web_searches_kcount", 1000),
    "per_file_search": ("storage_searches_kcount", 1000),
    "per_minute": ("audio_hours", 60),
    "per_million_characters": ("input_mchars", 1),
}
_TIER_FIELDS = {"service_tier", "speed", "processing"}
_DEEPSEEK_PEAK = time(1)  # the package knows no days of the week, and this peak is only on working days


def listings_of(provider: types.Provider) -> list[Listing]:
    """Its own models, then those that it resells, which have only their standard tier."""
    resold = [each for name in provider.fallback_model_providers or () for each in providers if each.id == name]
    return [_listing(model, maker, maker is provider) for maker in (provider, *resold) for model in maker.models]


def _listing(model: types.ModelInfo, maker: types.Provider, has_tiers: bool) -> Listing:
    variants = [each for each in model.price_variants or () if has_tiers and each.when.keys() <= _TIER_FIELDS]
    contexts = {tier: each.when for each in variants for tier in each.when.values()}
    contexts[STANDARD] = {}
    days, times = {date.min}, {time()}
    conditions = [each.constraint for each in model.prices] if isinstance(model.prices, list) else []
    for condition in (*conditions, *(each.constraint for each in variants)):
        if isinstance(condition, types.StartDateConstraint):
            days.add(condition.start_date)
        elif condition:
            times |= {condition.start_time.replace(tzinfo=None), condition.end_time.replace(tzinfo=None)}
    periods = []
    for day, hour in product(sorted(days), sorted(times)):
        start = datetime.combine(day, hour, UTC)
        by_tier = {tier: _price(model.get_prices(start, context)) for tier, context in contexts.items()}
        periods.append(Period(day.isoformat(), hour.isoformat(), by_tier))
    is_priced = periods[-1].by_tier[STANDARD] != Price() or model.id.endswith(":free")  # no rates does not mean free
    has_peak = maker.id == "deepseek" and _DEEPSEEK_PEAK in times
    return Listing(_name(model), _expression(model.match), periods if is_priced else [], has_peak)


def _name(model: types.ModelInfo) -> str:
    """One that a request can use, which not every id is."""
    clauses = model.match.or_ if isinstance(model.match, types.ClauseOr) else [model.match]
    exact = (each.equals for each in clauses if isinstance(each, types.ClauseEquals))
    return model.id if model.is_match(model.id) else next(exact, model.id)


def _price(listed: types.ModelPrice) -> Price:
    given = {ours: (getattr(listed, theirs), units) for ours, (theirs, units) in _RATES.items()}
    lengths = {tier.start for rate, _ in given.values() if isinstance(rate, types.TieredPrices) for tier in rate.tiers}

    def rates_above(length: int) -> dict[str, float]:
        return {name: float(_above(rate, length) / units) for name, (rate, units) in given.items() if rate is not None}

    above = {length: Rates(**_of_tokens(rates_above(length))) for length in sorted(lengths)}
    return msgspec.structs.replace(Price(above=above), **rates_above(-1))


def _of_tokens(rates: dict[str, float]) -> dict[str, float]:
    return {name: rate for name, rate in rates.items() if not name.startswith("per_")}


def _above(rate: Decimal | types.TieredPrices, length: int) -> Decimal:
    if isinstance(rate, Decimal):
        return rate
    return next((tier.price for tier in reversed(rate.tiers) if tier.start <= length), rate.base)


def _expression(clause: types.MatchLogic) -> str:
    """To be matched at the start of a name."""
    match clause:
        case types.ClauseEquals(text):
            return re.escape(text.lower()) + r"\Z"
        case types.ClauseStartsWith(text):
            return re.escape(text.lower())
        case types.ClauseEndsWith(text):
            return ".*" + re.escape(text.lower()) + r"\Z"
        case types.ClauseContains(text):
            return ".*" + re.escape(text.lower())
        case types.ClauseRegex(expression):
            return f".*?(?:{expression})"
        case types.ClauseOr(clauses):
            return "|".join(map(_expression, clauses))
        case types.ClauseAnd(clauses):
            return "".join(f"(?={_expression(each)})" for each in clauses)


if __name__ == "__main__":
    found = {name: listings_of(each) for name in sys.argv[1:] if (each := find_provider_by_id(providers, name))}
    sys.stdout.buffer.write(msgspec.json.encode(Extract([each.id for each in providers], found)))
