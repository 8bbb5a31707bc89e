"""Feeds ended requests to the Prometheus metrics, and serves `/metrics`.

Importing prometheus_client takes about 15 ms of CPU time. Requests are therefore counted in batches, a moment after
they end, so that neither the start nor the first answer waits for the import.
"""

import asyncio
import functools
import threading
from collections import defaultdict
from typing import TYPE_CHECKING

from aiohttp import web

from gateway.audit.record import Record
from gateway.config.schema import Config
from gateway.core.errors import ApiError
from gateway.limits.ledger import Threshold
from gateway.routing.catalog import named_in
from gateway.server.responder import error_response
from gateway.server.state import Gateway

if TYPE_CHECKING:
    from gateway.server.instruments import Traffic

_BATCH_SECONDS = 0.1


class Metrics:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._config: Config | None = None
        self._models: dict[str, None] = {}
        self._batch: defaultdict[str, list[Record]] = defaultdict(list)  # by model
        self._writing_out = threading.Lock()
        gateway.budget_thresholds.append(self._note_threshold)

    def observe(self, record: Record) -> None:
        if self._config is not self._gateway.config:
            self._config = self._gateway.config
            self._models = named_in(self._config)
        if not self._batch:
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self._count_batch)
        # The model is the one label that a client chooses.
        self._batch[record.model if record.model in self._models else "other"].append(record)

    async def handle(self, request: web.Request) -> web.StreamResponse:
        try:
            key = self._gateway.access.key_of(request)
            if key and not {"metrics", "admin"} & set(key.roles):
                raise ApiError(403, "This key needs the `metrics` or `admin` role", "role_required")
        except ApiError as error:
            return error_response(error, {})
        from prometheus_client import generate_latest

        from gateway.server.instruments import present_state

        self._count_batch()
        traffic, sums, state = self._traffic, self._traffic.take_sums(), present_state(self._gateway)

        def write_out() -> bytes:
            with self._writing_out:  # so that this scrape has the sums that an earlier one took
                traffic.count(sums)
                return generate_latest(traffic.registry) + generate_latest(state)

        body = await asyncio.shield(asyncio.to_thread(write_out))  # the sums must be counted even if the client leaves
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8", "Cache-Control": "no-store"}
        return web.Response(body=body, headers=headers)

    @functools.cached_property
    def _traffic(self) -> "Traffic":
        from gateway.server.instruments import Traffic

        return Traffic()

    def _note_threshold(self, threshold: Threshold) -> None:
        self._traffic.add_threshold(threshold)

    def _count_batch(self) -> None:
        batch, self._batch = self._batch, defaultdict(list)
        for model, records in batch.items():
            self._traffic.add(records, model)
