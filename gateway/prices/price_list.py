"""Which price is in force for a model at an upstream, and what an attempt there costs."""

import re
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from gateway.config.schema import Model, Price, Upstream
from gateway.core.counts import Cost, Counts
from gateway.core.patterns import first_match
from gateway.prices.addresses import REGION_FACTOR, catalogue_of, is_regional
from gateway.prices.cost import cost_of

if TYPE_CHECKING:
    from gateway.prices.catalogue import Listing

_FIND = "gateway.prices.catalogue:find"  # named, so that only a file with a cloud upstream imports it
_DECORATION = r"^.*anthropic[./]|[-@]\d{8}|-v\d+(:\d+)?$"  # a date, and what clouds add to a name
_MAX_TARIFFS = 4096  # clients can invent names
_DEARER_REGIONS = ("us",)  # as a reply names them


class Tariff:
    """One model's prices: the file's, the catalogue's, or both."""

    def __init__(self, upstream: Upstream, model: Model, own: Price | None, listing: "Listing | None") -> None:
        self.own = own
        self.listing = listing
        self.source: Literal["file", "catalogue"] = "file" if own else "catalogue"
        self.is_free = own.is_free if own else bool(listing and listing.periods[-1].by_tier[""].is_free)
        # A price in the file is for whatever the file itself asks for: its address, and a tier or region that it sets.
        self.factor = REGION_FACTOR if not own and is_regional(upstream, model.name) else 1
        asked = model.defaults | model.overrides
        self._included = [asked.get(name) for name in ("service_tier", "speed", "inference_geo")] if own else []
        # The two rates, where they are all that plain tokens cost. Nearly every call has only those.
        self._flat = (own.input or 0, own.output or 0) if own and not (own.above or own.per_request) else None

    def price_at(self, timestamp: str, tier: str | None = None) -> Price:
        return self.own or self._listed(timestamp, tier)

    def cost(self, counts: Counts, timestamp: str) -> float:
        if (flat := self._flat) and counts == Counts(counts.prompt, counts.completion):
            return (counts.prompt * flat[0] + counts.completion * flat[1]) / 1e6
        price, factor = self.price_at(timestamp, counts.tier), self.factor
        if counts.region and counts.region not in self._included:
            factor = price.factors.get(counts.region, REGION_FACTOR if counts.region in _DEARER_REGIONS else factor)
        if self.own and counts.tier and counts.tier not in self._included:
            factor *= price.factors.get(counts.tier, self._listed_factor(timestamp, counts.tier))
        if self.own and counts.web_searches and price.per_web_search is None and not self.is_free:
            price = replace(price, per_web_search=self._listed(timestamp).per_web_search)
        return cost_of(counts, price, factor)

    def _listed(self, timestamp: str, tier: str | None = None) -> Price:
        by_tier = self.listing.at(timestamp) if self.listing else {"": Price()}
        return by_tier.get(tier or "") or by_tier[""]

    def _listed_factor(self, timestamp: str, tier: str) -> float:
        standard, other = self._listed(timestamp).input, self._listed(timestamp, tier).input
        return other / standard if standard and other else 1


class PriceList:
    def __init__(self, upstream: Upstream) -> None:
        self.catalogue = catalogue_of(upstream)
        self._upstream = upstream
        self._tariffs: dict[str, Tariff | None] = {}

    def tariff(self, name: str) -> Tariff | None:
        """For a name that a client uses, or one of the upstream's own. None where no price is known."""
        if name not in self._tariffs:
            if len(self._tariffs) >= _MAX_TARIFFS:
                self._tariffs.clear()
            model = self._upstream.models.get(name) or Model(name=name)
            own = price_in_file(self._upstream, name)
            listing = resolve_name(_FIND)(self.catalogue, model.name) if self.catalogue else None
            self._tariffs[name] = Tariff(self._upstream, model, own, listing) if own or listing else None
        return self._tariffs[name]

    def cost(self, name: str, calls: list[Counts], timestamp: str) -> Cost | None:
        """The upstream's own figure, else each call at its model's price, else unknown."""
        if calls[0].reported_cost is not None:
            return Cost(calls[0].reported_cost, "reported")
        if (tariff := self.tariff(name)) is None:
            return None
        amount, is_guess = 0.0, False
        for call in calls:
            its_own = self.tariff(call.model) if call.model and not self._is_same(name, call.model) else tariff
            amount += (its_own or tariff).cost(call, timestamp)
            is_guess |= its_own is None
        return Cost(amount, tariff.source, is_guess)

    def _is_same(self, name: str, reported: str) -> bool:
        sent = self._upstream.models[name].name if name in self._upstream.models else name
        return re.sub(_DECORATION, "", sent.lower()) == re.sub(_DECORATION, "", reported.lower())


def price_in_file(upstream: Upstream, name: str) -> Price | None:
    """The model's own, then its own under another case, a pattern's, and that of an alias for it."""
    model = upstream.models.get(name) or Model(name=name)
    if model.price:
        return model.price
    priced = {alias: each for alias, each in upstream.models.items() if each.price}
    if name not in upstream.models:
        for alias, each in priced.items():
            if alias.lower() == name.lower():
                return each.price
    most_literal_first = sorted(upstream.prices, key=lambda each: each.count("*") + each.count("?") - len(each))
    pattern = first_match(most_literal_first, model.name, name)
    if pattern is not None:
        return upstream.prices[pattern]
    # An alias with overrides may have a price for just those, such as for one size of image.
    same = (each for each in priced.values() if each.name.lower() == model.name.lower() and not each.overrides)
    return next((each.price for each in same), None)
