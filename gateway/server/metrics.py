"""Prometheus metrics. A request only adds to plain numbers; prometheus_client meets them when it is scraped."""

import asyncio
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from aiohttp import web

from gateway import __version__
from gateway.audit.record import Record
from gateway.config.schema import Config
from gateway.core.errors import ApiError
from gateway.routing.catalog import named_in
from gateway.server.responder import error_response
from gateway.server.state import Gateway

if TYPE_CHECKING:
    from prometheus_client import Metric

_BOUNDS_MS = (5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000, 120_000, 300_000, 600_000)
_BOUND_LABELS = (*(str(bound / 1000) for bound in _BOUNDS_MS), "+Inf")
_HEALTH_STATES = ("up", "degraded", "resting", "down")

_Samples = dict[tuple[str, ...], float]


class _Histogram:
    __slots__ = ("counts", "sum_ms")

    def __init__(self) -> None:
        self.counts = [0] * len(_BOUND_LABELS)
        self.sum_ms = 0.0

    def add(self, milliseconds: float | None) -> None:
        if milliseconds is not None:
            self.counts[bisect_left(_BOUNDS_MS, milliseconds)] += 1
            self.sum_ms += milliseconds


class _Timings:
    __slots__ = ("duration", "first_token", "queue")

    def __init__(self) -> None:
        self.duration, self.first_token, self.queue = _Histogram(), _Histogram(), _Histogram()


class _Tally:
    __slots__ = ("cached", "completion", "cost", "prompt", "requests")

    def __init__(self) -> None:
        self.requests = self.prompt = self.completion = self.cached = 0
        self.cost = 0.0


class Metrics:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._config: Config | None = None
        self._models: dict[str, None] = {}
        self._tallies: defaultdict[tuple[str | None, str, str | None, str, str, int | None], _Tally]
        self._tallies = defaultdict(_Tally)
        self._timings: defaultdict[tuple[str, str], _Timings] = defaultdict(_Timings)
        self._attempts: defaultdict[tuple[str, str, str | None], int] = defaultdict(int)

    def observe(self, record: Record) -> None:
        if self._config is not self._gateway.config:
            self._config = self._gateway.config
            self._models = named_in(self._config)
        # The model is the one label that a client chooses.
        model = record.model if record.model in self._models else "other"
        tally = self._tallies[record.key_name, model, record.upstream, record.endpoint, record.outcome, record.status]
        tally.requests += 1
        if record.upstream is None:
            return
        tally.prompt += record.prompt_tokens or 0
        tally.completion += record.completion_tokens or 0
        tally.cached += record.cached_tokens or 0
        tally.cost += record.cost or 0
        timings = self._timings[model, record.upstream]
        timings.duration.add(record.duration_ms)
        timings.first_token.add(record.first_token_ms)
        timings.queue.add(record.queue_ms)
        for attempt in record.attempts:
            self._attempts[attempt.upstream, attempt.outcome, attempt.error_code] += 1

    async def handle(self, request: web.Request) -> web.StreamResponse:
        try:
            key, _ = self._gateway.access.authenticate(request)
            if key and not {"metrics", "admin"} & set(key.roles):
                raise ApiError(403, "This key needs the `metrics` or `admin` role", "role_required")
        except ApiError as error:
            return error_response(error, {})
        from prometheus_client import ProcessCollector, generate_latest

        # The numbers are read here, where nothing changes them meanwhile. Writing them out is the slow part.
        scrape = _Scrape([*self._traffic(), *self._present(), *ProcessCollector(registry=None).collect()])
        body = await asyncio.to_thread(generate_latest, scrape)
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8", "Cache-Control": "no-store"}
        return web.Response(body=body, headers=headers)

    def _traffic(self) -> Iterator["Metric"]:
        from prometheus_client.core import HistogramMetricFamily

        requests: _Samples = {}
        tokens: _Samples = defaultdict(float)
        cost: _Samples = defaultdict(float)
        for (key, model, upstream, endpoint, outcome, status), tally in self._tallies.items():
            route = (key or "", model, upstream or "")
            requests[*route, endpoint, outcome, str(status)] = tally.requests
            if upstream:
                cost[route] += tally.cost
                for kind in ("prompt", "completion", "cached"):
                    tokens[*route, kind] += getattr(tally, kind)
        attempts: _Samples = {(name, outcome, code or ""): n for (name, outcome, code), n in self._attempts.items()}
        by = "key model upstream"
        yield _family("requests_total", "Requests that have ended.", requests, f"{by} endpoint outcome status")
        yield _family("tokens_total", "Tokens. The cached ones are a part of the prompt's.", tokens, f"{by} kind")
        yield _family("cost_total", "Cost, in the currency of the models' prices.", cost, by)
        yield _family("attempts_total", "Calls to upstreams.", attempts, "upstream outcome error_code")
        for field, name, meaning in (
            ("duration", "request_duration", "From a request's arrival to its end."),
            ("first_token", "first_token", "From a streamed request's arrival to its first content."),
            ("queue", "queue_wait", "How long a request waited for a slot."),
        ):
            family = HistogramMetricFamily(f"gateway_{name}_seconds", meaning, labels=("model", "upstream"))
            for labels, timings in self._timings.items():
                histogram = getattr(timings, field)
                buckets = list(zip(_BOUND_LABELS, accumulate(histogram.counts), strict=True))
                family.add_metric(labels, buckets, histogram.sum_ms / 1000)
            yield family

    def _present(self) -> Iterator["Metric"]:
        gateway, writer = self._gateway, self._gateway.writer
        health: _Samples = {}
        active: _Samples = {}
        limit: _Samples = {}
        waiting: _Samples = {}
        loaded: _Samples = {}
        for name, backend in gateway.router.backends.items():
            health |= {(name, state): state == backend.health.state for state in _HEALTH_STATES}
            active[name,], waiting[name,] = backend.slots.active, backend.slots.waiting
            if backend.slots.limit is not None:
                limit[name,] = backend.slots.limit
            loaded |= {(name, model): state == "loaded" for model, state in backend.adapter.model_states().items()}
        yield _family("upstream_state", "1 for the state that an upstream is in.", health, "upstream state")
        yield _family("upstream_active_requests", "Slots in use.", active, "upstream")
        yield _family("upstream_slots", "An upstream's slots, where it has a limit.", limit, "upstream")
        yield _family("upstream_waiting_requests", "Requests that wait for this upstream.", waiting, "upstream")
        yield _family("model_loaded", "1 while a model that the gateway starts is loaded.", loaded, "upstream model")
        yield _family("build_info", "The gateway's version.", {(__version__,): 1}, "version")
        for name, meaning, value in (
            ("active_requests", "Requests in progress, the waiting ones included.", len(gateway.flights)),
            ("queued_requests", "Requests that wait for a slot.", len(gateway.router.queue)),
            ("audit_writable", "0 while the audit log cannot be written.", writer.failure is None),
            ("audit_lag_seconds", "How long the oldest unwritten change has waited.", writer.lag_seconds),
            ("audit_failed_commits_total", "Commits to the audit log that failed.", writer.failed_commits),
            ("audit_unrecorded_requests_total", "Requests that got no row.", writer.unrecorded_total),
        ):
            yield _family(name, meaning, {(): value})


class _Scrape:
    """A collector, in prometheus_client's sense, of one moment's numbers."""

    def __init__(self, families: list["Metric"]) -> None:
        self._families = families

    def collect(self) -> list["Metric"]:
        return self._families


def _family(name: str, meaning: str, samples: _Samples, labels: str = "") -> "Metric":
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"gateway_{name}", meaning, labels=labels.split())
    for values, number in samples.items():
        family.add_metric(values, number)
    return family
