"""What one call of a model costs at a price."""

from msgspec.structs import asdict, replace

from gateway.config.schema import Price, Rates
from gateway.core.counts import Counts

# What the providers that offer these lifetimes charge, as a multiple of `input`.
_WRITE_1H, _WRITE_12H = 2, 2.5
_CACHE_RATES = ("cached_input", "cache_write", "cache_write_1h", "cache_write_12h")


def cost_of(counts: Counts, price: Price, factor: float = 1) -> float:
    """`factor` is that of a tier or a region, which applies to tokens alone."""
    rates = _at_length(price, counts.prompt) if price.above else price
    return (
        (_cost_of_tokens(counts, rates) * factor + counts.characters * (rates.per_million_characters or 0)) / 1e6
        + counts.seconds / 60 * (rates.per_minute or 0)
        + counts.images * (rates.per_image or 0)
        + counts.searches * (rates.per_search or 0)
        + counts.web_searches * (rates.per_web_search or 0)
        + counts.file_searches * (rates.per_file_search or 0)
        + (rates.per_request or 0)
    )


def _cost_of_tokens(counts: Counts, rates: Rates) -> float:
    """In millionths."""
    fresh, output = rates.input or 0, rates.output or 0
    text_in, text_out, cost = counts.prompt, counts.completion, 0.0
    if counts.cached:
        cached = rates.cached_input
        text_in -= counts.cached
        cost += (counts.cached - counts.cached_audio - counts.cached_image) * _or(cached, fresh)
        cost += counts.cached_audio * _or(rates.cached_audio, _or(cached, _or(rates.audio_input, fresh)))
        cost += counts.cached_image * _or(rates.cached_image, _or(cached, _or(rates.image_input, fresh)))
    if counts.cache_write:
        written = _or(rates.cache_write, fresh)
        text_in -= counts.cache_write
        cost += (counts.cache_write - counts.cache_write_1h - counts.cache_write_12h) * written
        cost += counts.cache_write_1h * _or(rates.cache_write_1h, max(written, _WRITE_1H * fresh))
        cost += counts.cache_write_12h * _or(rates.cache_write_12h, max(written, _WRITE_12H * fresh))
    if counts.audio_input or counts.image_input:
        audio, image = counts.audio_input - counts.cached_audio, counts.image_input - counts.cached_image
        text_in -= audio + image
        cost += audio * _or(rates.audio_input, fresh) + image * _or(rates.image_input, fresh)
    if counts.reasoning or counts.audio_output or counts.image_output:
        text_out -= counts.reasoning + counts.audio_output + counts.image_output
        cost += counts.reasoning * _or(rates.reasoning, output)
        cost += counts.audio_output * _or(rates.audio_output, output)
        cost += counts.image_output * _or(rates.image_output, output)
    return cost + text_in * fresh + text_out * output


def _at_length(price: Price, prompt_tokens: int) -> Price:
    """A rate that `above` leaves out stays as it was, except that those of the cache rise with `input`."""
    rates = price
    for length in sorted(length for length in price.above if prompt_tokens > length):
        given = {name: rate for name, rate in asdict(price.above[length]).items() if rate is not None}
        rise = given.get("input", rates.input) / rates.input if rates.input else 1
        risen = {name: rate * rise for name in _CACHE_RATES if (rate := getattr(rates, name))}
        rates = replace(rates, **risen | given)
    return rates


def _or(rate: float | None, default: float) -> float:
    return default if rate is None else rate
