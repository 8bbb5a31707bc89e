"""What prices need before a file takes effect, and what a gateway says of them when it has."""

import asyncio
import logging
from pkgutil import resolve_name

from gateway.config.schema import Config
from gateway.pipeline.features import Feature
from gateway.prices.addresses import catalogues_of
from gateway.routing.unpriced import budget_warnings

log = logging.getLogger(__name__)


class Pricing(Feature):
    async def prepare(self, config: Config) -> None:
        if providers := catalogues_of(config):  # now, so that no request waits for it
            await asyncio.to_thread(resolve_name("gateway.prices.catalogue:load"), providers)

    def configure(self, config: Config) -> None:
        managed = [key for key, stored in self._gateway.keyring.managed.by_name.values() if not stored.revoked_at]
        for warning in budget_warnings(config, [*(config.keys or ()), *managed]):
            log.warning("%s", warning[0].upper() + warning[1:])
