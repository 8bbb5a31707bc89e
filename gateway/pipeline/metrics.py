"""Collects ended requests for the Prometheus metrics.

Importing prometheus_client takes about 15 ms of CPU time. Requests are therefore counted in batches, a moment after
they end, so that neither the start nor the first answer waits for the import.
"""

import asyncio
from collections import defaultdict

from gateway.audit.record import Record
from gateway.config.schema import Config
from gateway.limits.ledger import Threshold
from gateway.pipeline.features import Feature
from gateway.pipeline.state import Gateway
from gateway.routing.catalog import named_in

_BATCH_SECONDS = 0.1


class Metrics(Feature):
    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway)
        self._models: dict[str, None] = {}
        self._batch: defaultdict[str, list[Record]] = defaultdict(list)  # by model
        gateway.observers.append(self._observe)
        gateway.budget_thresholds.append(self._note_threshold)

    def configure(self, config: Config) -> None:
        self._models = named_in(config)

    def count_batch(self) -> None:
        batch, self._batch = self._batch, defaultdict(list)
        for model, records in batch.items():
            self._gateway.features.load("prometheus").traffic.add(records, model)

    def _observe(self, record: Record) -> None:
        if not self._batch:
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self.count_batch)
        # The model is the one label that a client chooses.
        self._batch[record.model if record.model in self._models else "other"].append(record)

    def _note_threshold(self, threshold: Threshold) -> None:
        self._gateway.features.load("prometheus").traffic.add_threshold(threshold)
