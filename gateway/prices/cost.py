"""What tokens and other units cost at a price."""

from gateway.config.schema import Price
from gateway.core.operation import Units
from gateway.core.usage import Usage


def cost_of(usage: Usage, price: Price | None, units: Units | None = None) -> float | None:
    """The upstream's own figure, else the tokens and other units at the model's price, else unknown."""
    if usage.reported_cost is not None or price is None:
        return usage.reported_cost
    cached, written = usage.cached or 0, usage.cache_write or 0
    per_million = (
        (usage.prompt - cached - written) * price.input
        + cached * (price.input if price.cached_input is None else price.cached_input)
        + written * (price.input if price.cache_write is None else price.cache_write)
        + usage.completion * price.output
    )
    if units is None:
        return per_million / 1e6
    return (
        (per_million + units.characters * price.per_million_characters) / 1e6
        + units.seconds / 60 * price.per_minute
        + units.images * price.per_image
        + units.searches * price.per_search
    )
