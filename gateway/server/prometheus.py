"""Every metric, in prometheus_client's own types, and `/metrics`."""

import asyncio
import functools
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from operator import attrgetter
from typing import Any

from aiohttp import web
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from gateway import __version__
from gateway.audit.record import Record
from gateway.core.errors import ApiError
from gateway.keys.viewer import Viewer
from gateway.limits.ledger import Threshold
from gateway.pipeline.features import Feature
from gateway.pipeline.key_uses import KeyUses
from gateway.pipeline.metrics import Metrics
from gateway.pipeline.state import Gateway
from gateway.pipeline.wrong_keys import authenticate
from gateway.server.client import error_response

_BUCKET_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_BUCKET_LABELS = (*(str(float(seconds)) for seconds in _BUCKET_SECONDS), "+Inf")
_HEALTH_STATES = ("up", "degraded", "resting", "down")
_labels_of = attrgetter("key_name", "team", "upstream", "endpoint", "outcome", "status")

disable_created_metrics()  # type: ignore[no-untyped-call]


@dataclass(slots=True)
class _Sum:
    count: int = 0
    cost: float = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


class Sums:
    """Of requests and of attempts, by their labels. A counter costs far more than a sum, so it waits for a scrape."""

    def __init__(self) -> None:
        self.requests: defaultdict[tuple[str, Any], _Sum] = defaultdict(_Sum)
        self.attempts: defaultdict[tuple[Any, ...], _Sum] = defaultdict(_Sum)


@dataclass(slots=True)
class _Buckets:
    counts: list[int] = field(default_factory=lambda: [0] * len(_BUCKET_LABELS))
    seconds: float = 0


class _Histogram(Collector):
    """Of times, by model and upstream. The library's own takes locks, and costs several times as much."""

    def __init__(self, name: str, description: str, registry: CollectorRegistry) -> None:
        self._name = f"gateway_{name}_seconds"
        self._description = description
        self._series: defaultdict[tuple[str, str], _Buckets] = defaultdict(_Buckets)
        registry.register(self)

    def observe(self, labels: tuple[str, str], milliseconds: float | None) -> None:
        buckets = self._series[labels]  # so that the series starts at 0
        if milliseconds is not None:
            seconds = milliseconds / 1000
            buckets.counts[bisect_left(_BUCKET_SECONDS, seconds)] += 1
            buckets.seconds += seconds

    def collect(self) -> Iterator[HistogramMetricFamily]:
        """Any thread may do this."""
        family = HistogramMetricFamily(self._name, self._description, labels=("model", "upstream"))
        for labels, buckets in self._series.copy().items():
            counts = list(zip(_BUCKET_LABELS, accumulate(buckets.counts), strict=True))
            family.add_metric(labels, counts, buckets.seconds)
        yield family


class Traffic:
    """The counters and histograms of the requests that have ended."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        counter = functools.partial(Counter, namespace="gateway", registry=self.registry)
        histogram = functools.partial(_Histogram, registry=self.registry)
        route = ("key", "model", "upstream")
        self._requests = counter("requests", "Requests that have ended.", (*route, "endpoint", "outcome", "status"))
        self._tokens = counter("tokens", "Tokens. The cached ones are a part of the prompt's.", (*route, "kind"))
        self._cost = counter("cost", "Cost, in the currency of the models' prices.", route)
        self._attempts = counter("attempts", "Calls to upstreams.", ("upstream", "outcome", "error_code"))
        self._resumed = counter("resumed_streams", "Attempts to continue a broken stream.", ("upstream", "outcome"))
        self._team_requests = counter("team_requests", "A team's requests that have ended.", ("team", "outcome"))
        self._team_tokens = counter("team_tokens", "A team's tokens.", ("team", "kind"))
        self._team_cost = counter("team_cost", "A team's cost.", ("team",))
        self._thresholds = counter(
            "budget_thresholds",
            "Times that spend reached a share of a budget.",
            ("owner", "name", "scope", "period", "percent"),
        )
        self._findings = counter("guard_findings", "What guards found.", ("key", "guard", "detector", "action"))
        self._duration = histogram("request_duration", "From a request's arrival to its end.")
        self._first_token = histogram("first_token", "From a streamed request's arrival to its first content.")
        self._queue_wait = histogram("queue_wait", "How long a request waited for a slot.")
        self._sums = Sums()

    def add(self, records: list[Record], model: str) -> None:
        sums = self._sums
        for record in records:
            total = sums.requests[model, _labels_of(record)]
            total.count += 1
            total.cost += record.cost or 0
            total.prompt_tokens += record.prompt_tokens or 0
            total.completion_tokens += record.completion_tokens or 0
            total.cached_tokens += record.cached_tokens or 0
            for each in record.attempts:
                is_resumed = each.resumed_at is not None
                total = sums.attempts[record.key_name, model, each.upstream, each.outcome, each.error_code, is_resumed]
                total.count += 1
                total.cost += each.cost or 0
            for finding in record.findings:
                self._findings.labels(record.key_name or "", finding.guard, finding.detector, finding.action).inc()
            if record.upstream is not None:
                labels = model, record.upstream
                self._duration.observe(labels, record.duration_ms)
                self._first_token.observe(labels, record.first_token_ms)
                self._queue_wait.observe(labels, record.queue_ms)

    def take_sums(self) -> Sums:
        sums, self._sums = self._sums, Sums()
        return sums

    def count(self, sums: Sums) -> None:
        """Any thread may do this."""
        for (model, (key_name, team, upstream, endpoint, outcome, status)), total in sums.requests.items():
            route = key_name or "", model, upstream or ""
            tokens = {
                "prompt": total.prompt_tokens,
                "completion": total.completion_tokens,
                "cached": total.cached_tokens,
            }
            self._requests.labels(*route, endpoint, outcome, status).inc(total.count)
            if upstream is not None:
                self._cost.labels(*route)  # so that the series starts at 0
                for kind, count in tokens.items():
                    self._tokens.labels(*route, kind).inc(count)
            if team:
                self._team_requests.labels(team, outcome).inc(total.count)
                self._team_cost.labels(team).inc(total.cost)
                for kind, count in tokens.items():
                    self._team_tokens.labels(team, kind).inc(count)
        for (key_name, model, upstream, outcome, error_code, is_resumed), total in sums.attempts.items():
            self._attempts.labels(upstream, outcome, error_code or "").inc(total.count)
            if total.cost:
                self._cost.labels(key_name or "", model, upstream).inc(total.cost)
            if is_resumed:
                self._resumed.labels(upstream, outcome).inc(total.count)

    def add_threshold(self, threshold: Threshold) -> None:
        owner, name, user = threshold.account
        self._thresholds.labels(owner, name, "user" if user else "all", threshold.period, threshold.percent).inc()


class Prometheus(Feature):
    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway)
        self.traffic = Traffic()
        self._writing_out = threading.Lock()

    async def scrape(self, request: web.Request) -> web.StreamResponse:
        try:
            viewer = Viewer.of(await authenticate(self._gateway, request))
            viewer.require_metrics()
        except ApiError as error:
            return error_response(error, {})
        self._gateway.features.get(KeyUses).note(viewer.name)
        self._gateway.features.get(Metrics).count_batch()
        traffic, sums, state = self.traffic, self.traffic.take_sums(), _present_state(self._gateway)

        def write_out() -> bytes:
            with self._writing_out:  # so that this scrape has the sums that an earlier one took
                traffic.count(sums)
                return generate_latest(traffic.registry) + generate_latest(state)

        body = await asyncio.shield(asyncio.to_thread(write_out))  # the sums must be counted even if the client leaves
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8", "Cache-Control": "no-store"}
        return web.Response(body=body, headers=headers)


def _present_state(gateway: Gateway) -> CollectorRegistry:
    """The gateway at this moment. Made anew for each scrape, so that what a reload removed does not linger."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    gauge = functools.partial(Gauge, namespace="gateway", registry=registry)
    counter = functools.partial(Counter, namespace="gateway", registry=registry)

    health = gauge("upstream_state", "1 for the state that an upstream is in.", ("upstream", "state"))
    active = gauge("upstream_active_requests", "Slots in use.", ("upstream",))
    slots = gauge("upstream_slots", "An upstream's slots, where it has a limit.", ("upstream",))
    waiting = gauge("upstream_waiting_requests", "Requests that wait for this upstream.", ("upstream",))
    loaded = gauge("model_loaded", "1 while a model that the gateway starts is loaded.", ("upstream", "model"))
    for name, backend in gateway.router.backends.items():
        for state in _HEALTH_STATES:
            health.labels(name, state).set(state == backend.state)
        active.labels(name).set(backend.slots.active)
        waiting.labels(name).set(backend.slots.waiting)
        if backend.slots.limit is not None:
            slots.labels(name).set(backend.slots.limit)
        for model, state in backend.adapter.model_states().items():
            loaded.labels(name, model).set(state == "loaded")

    writer = gateway.writer
    gauge("build_info", "The gateway's version.", ("version",)).labels(__version__).set(1)
    gauge("active_requests", "Requests in progress, the waiting ones included.").set(len(gateway.running))
    gauge("queued_requests", "Requests that wait for a slot.").set(len(gateway.router.queue))
    gauge("audit_writable", "0 while the audit log cannot be written.").set(writer.failure is None)
    if status := writer.committer.file_status:
        displaced = gauge("audit_displaced", "1 once the audit log's file has been deleted, moved or replaced.")
        displaced.set(status.displacement is not None)
        gauge("audit_disk_free_bytes", "Free space on the audit log's disk.").set(status.free_bytes)
        gauge("audit_wal_bytes", "The size of the audit log's write-ahead log.").set(status.wal_bytes)
    gauge("audit_lag_seconds", "How long the oldest unwritten change has waited.").set(writer.lag_seconds)
    counter("audit_failed_commits", "Commits to the audit log that failed.").inc(writer.failed_commits)
    counter("audit_unrecorded_requests", "Requests that got no row.").inc(writer.unrecorded_total)
    return registry
