"""Every metric, in prometheus_client's own types."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from gateway import __version__
from gateway.access.ledger import Threshold
from gateway.audit.record import Record
from gateway.server.state import Gateway

_BUCKET_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_HEALTH_STATES = ("up", "degraded", "resting", "down")
_TOKEN_KINDS = ("prompt", "completion", "cached")
_labels_of_request = attrgetter("key_name", "team", "upstream", "endpoint", "outcome", "status")
_labels_of_attempt = attrgetter("upstream", "outcome", "error_code", "resumed_at")

T = TypeVar("T")

disable_created_metrics()  # type: ignore[no-untyped-call]


class _RouteSeries(NamedTuple):
    """The series of one key, model and upstream."""

    prompt_tokens: Counter
    completion_tokens: Counter
    cached_tokens: Counter
    duration: Histogram
    first_token: Histogram
    queue_wait: Histogram


class Traffic:
    """The counters and histograms of the requests that have ended."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        counter = functools.partial(Counter, namespace="gateway", registry=self.registry)
        histogram = functools.partial(
            Histogram,
            labelnames=("model", "upstream"),
            namespace="gateway",
            unit="seconds",
            buckets=_BUCKET_SECONDS,
            registry=self.registry,
        )
        route = ("key", "model", "upstream")
        requests = counter("requests", "Requests that have ended.", (*route, "endpoint", "outcome", "status"))
        self._tokens = counter("tokens", "Tokens. The cached ones are a part of the prompt's.", (*route, "kind"))
        cost = counter("cost", "Cost, in the currency of the models' prices.", route)
        attempts = counter("attempts", "Calls to upstreams.", ("upstream", "outcome", "error_code"))
        self._resumed = counter("resumed_streams", "Attempts to continue a broken stream.", ("upstream", "outcome"))
        team_requests = counter("team_requests", "A team's requests that have ended.", ("team", "outcome"))
        team_tokens = counter("team_tokens", "A team's tokens.", ("team", "kind"))
        team_cost = counter("team_cost", "A team's cost.", ("team",))
        self._thresholds = counter(
            "budget_thresholds",
            "Times that spend reached a share of a budget.",
            ("owner", "name", "scope", "period", "percent"),
        )
        self._findings = counter("guard_findings", "What guards found.", ("key", "guard", "detector", "action"))
        self._duration = histogram("request_duration", "From a request's arrival to its end.")
        self._first_token = histogram("first_token", "From a streamed request's arrival to its first content.")
        self._queue_wait = histogram("queue_wait", "How long a request waited for a slot.")
        # Finding a series by its labels costs more than adding to it.
        self._requests = functools.cache(requests.labels)
        self._attempts = functools.cache(attempts.labels)
        self._cost_of = functools.cache(cost.labels)
        self._team_requests = functools.cache(team_requests.labels)
        self._team_tokens = functools.cache(team_tokens.labels)
        self._team_cost = functools.cache(team_cost.labels)
        self._route = functools.cache(self._route_series)

    def add(self, records: list[Record], model: str) -> None:
        """Adding to a series costs far more than a sum, so requests with the same labels are added together."""
        for (key_name, team, upstream, endpoint, outcome, status), alike in _grouped(records, _labels_of_request):
            key = key_name or ""
            self._requests(key, model, upstream or "", endpoint, outcome, status).inc(len(alike))
            if team:
                self._add_to_team(team, outcome, alike)
            for finding in chain.from_iterable(map(attrgetter("findings"), alike)):
                self._findings.labels(key, finding.guard, finding.detector, finding.action).inc()
            if upstream is not None:
                self._add_to_route(self._route(key, model, upstream), alike)
                self._add_attempts(key, model, alike)

    def add_threshold(self, threshold: Threshold) -> None:
        owner, name, user = threshold.account
        self._thresholds.labels(owner, name, "user" if user else "all", threshold.period, threshold.percent).inc()

    def _add_to_team(self, team: str, outcome: str, records: list[Record]) -> None:
        self._team_requests(team, outcome).inc(len(records))
        for kind in _TOKEN_KINDS:
            self._team_tokens(team, kind).inc(_total(records, f"{kind}_tokens"))
        self._team_cost(team).inc(_total(records, "cost"))

    def _add_to_route(self, series: _RouteSeries, records: list[Record]) -> None:
        series.prompt_tokens.inc(_total(records, "prompt_tokens"))
        series.completion_tokens.inc(_total(records, "completion_tokens"))
        series.cached_tokens.inc(_total(records, "cached_tokens"))
        for histogram, name in (
            (series.duration, "duration_ms"),
            (series.first_token, "first_token_ms"),
            (series.queue_wait, "queue_ms"),
        ):
            for milliseconds in map(attrgetter(name), records):
                if milliseconds is not None:
                    histogram.observe(milliseconds / 1000)

    def _add_attempts(self, key: str, model: str, records: list[Record]) -> None:
        attempts = chain.from_iterable(map(attrgetter("attempts"), records))
        for (upstream, outcome, error_code, resumed_at), alike in _grouped(attempts, _labels_of_attempt):
            self._attempts(upstream, outcome, error_code or "").inc(len(alike))
            if cost := _total(alike, "cost"):
                self._cost_of(key, model, upstream).inc(cost)
            if resumed_at is not None:
                self._resumed.labels(upstream, outcome).inc(len(alike))

    def _route_series(self, key: str, model: str, upstream: str) -> _RouteSeries:
        self._cost_of(key, model, upstream)  # so that the series starts at 0
        return _RouteSeries(
            self._tokens.labels(key, model, upstream, "prompt"),
            self._tokens.labels(key, model, upstream, "completion"),
            self._tokens.labels(key, model, upstream, "cached"),
            self._duration.labels(model, upstream),
            self._first_token.labels(model, upstream),
            self._queue_wait.labels(model, upstream),
        )


def _grouped(items: Iterable[T], labels_of: Callable[[T], Any]) -> Iterable[tuple[Any, list[T]]]:
    groups = defaultdict(list)
    for item in items:
        groups[labels_of(item)].append(item)
    return groups.items()


def _total(items: Iterable[object], name: str) -> float:
    total: float = sum(filter(None, map(attrgetter(name), items)))
    return total


def present_state(gateway: Gateway) -> CollectorRegistry:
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
            health.labels(name, state).set(state == backend.health.state)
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
    if condition := writer.committer.condition:
        displaced = gauge("audit_displaced", "1 once the audit log's file has been deleted, moved or replaced.")
        displaced.set(condition.displacement is not None)
        gauge("audit_disk_free_bytes", "Free space on the audit log's disk.").set(condition.free_bytes)
        gauge("audit_wal_bytes", "The size of the audit log's write-ahead log.").set(condition.wal_bytes)
    gauge("audit_lag_seconds", "How long the oldest unwritten change has waited.").set(writer.lag_seconds)
    counter("audit_failed_commits", "Commits to the audit log that failed.").inc(writer.failed_commits)
    counter("audit_unrecorded_requests", "Requests that got no row.").inc(writer.unrecorded_total)
    return registry
