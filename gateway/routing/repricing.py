"""What a logged attempt costs at the prices of a file."""

from gateway.audit.reading.repricing import Billed
from gateway.config.schema import Config
from gateway.prices import catalogue
from gateway.prices.addresses import catalogues_of
from gateway.prices.price_list import PriceList
from gateway.upstreams.providers.table import reports_costs


class Repricer:
    def __init__(self, config: Config) -> None:
        catalogue.load(catalogues_of(config))
        self.as_logged = 0  # attempts whose cost could not be worked out again
        self.from_token_totals = 0
        self._fallbacks = config.routing.fallbacks
        self._upstreams = {upstream.name: (upstream, PriceList(upstream)) for upstream in config.upstreams}

    def __call__(self, attempt: Billed) -> float | None:
        if attempt.upstream not in self._upstreams:
            return self._keep(attempt)
        upstream, prices = self._upstreams[attempt.upstream]
        # The log has the name that was asked for, and the attempt may have been for one of its fallbacks.
        names = (attempt.model, *self._fallbacks.get(attempt.model, ()))
        aliases = (name for name in names if name in upstream.models)
        name = next((name for name in aliases if upstream.models[name].name == attempt.upstream_model), None)
        name = name or attempt.upstream_model
        if not attempt.has_all_counts:
            price = (tariff := prices.tariff(name)) and tariff.price_at(attempt.started_at)
            units = price and (price.per_minute, price.per_million_characters, price.per_image, price.per_search)
            # Its cost may have been reported, or be for what was not counted.
            if not units or any(units) or (reports_costs(upstream.type) and attempt.cost is not None):
                return self._keep(attempt)
            self.from_token_totals += 1
        cost = prices.cost(name, attempt.calls, attempt.started_at)
        return cost.amount if cost else None

    def _keep(self, attempt: Billed) -> float | None:
        self.as_logged += attempt.cost is not None
        return attempt.cost
