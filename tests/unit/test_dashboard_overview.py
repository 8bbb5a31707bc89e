"""The overview's numbers and the charts' geometry."""

from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.audit.reading import overview as module
from gateway.dashboard.charts import charts
from gateway.dashboard.overview import summary
from gateway.dashboard.rendering import compact, duration, money, render
from gateway.keys.principal import ANONYMOUS
from gateway.keys.viewer import Viewer
from tests.support.audit_log import record


def test_each_request_counts_once_in_the_bucket_of_its_time(log):
    log.write(*(record("a", days_ago=0.5, first_token_ms=n, prompt_tokens=2, cost=0.5) for n in range(1, 101)))
    log.write(*(record("a", outcome=outcome, key_name=None) for outcome in ("failed", "truncated", "rejected")))
    log.write(record("a", days_ago=0.999, first_token_ms=5000), record("a", days_ago=1.001, cost=99))
    found = log.read(module.overview, 86400, 1800)
    expected = {"requests": 104, "failed": 2, "rejected": 1, "prompt_tokens": 200, "cost": 50, "with_cost": 100}
    assert found.total.items() >= (expected | {"p50": 51, "p95": 96}).items()
    for bucket in found.buckets:
        query = "SELECT count(*), count(first_token_ms) > 0 FROM requests WHERE started_at >= ? AND started_at < ?"
        assert log.query(query, bucket["since"], bucket["until"]) == [(bucket["requests"], bucket["p50"] is not None)]
    assert [(row["name"], row["requests"]) for row in found.rankings["key"]] == [("app", 101), (None, 3)]
    assert found.sample_size is None


def test_a_busy_period_samples_its_percentiles_but_never_its_money(log, monkeypatch):
    monkeypatch.setattr(module, "SAMPLE_ABOVE", 1000)
    monkeypatch.setattr(module, "_SAMPLE_SIZE", 999)
    log.write(*(record("a", key_name="app" if n % 4 else "batch", first_token_ms=n) for n in range(4000)))
    log.add("a", key_name="rare", cost=70)
    sampled, exact = (log.read(summary, Viewer.of(ANONYMOUS), query) for query in ({}, {"exact": "1"}))
    assert sampled["total"]["requests"] == 4001
    assert sampled["total"]["p95"] == pytest.approx(3800, rel=0.01)
    ranking = [(row["name"], row["requests"], row["cost"]) for row in sampled["leaders"]["key"]]
    assert ranking == [("rare", 1, 70), ("app", 3000, 0), ("batch", 1000, 0)]
    assert (exact["total"]["p95"], exact["sample_size"]) == (3799, None)
    frame = {
        "live": {"upstreams": [], "active": 0, "queued": 0, "audit_failure": None, "is_partial": False, "gateways": []}
    }
    assert "estimated from a sample of 1,001" in render("overview.html", frame | sampled).decode()


@pytest.mark.parametrize("limit, shown", [(None, "no limit"), (0, "no model loaded"), (4, "0 of 4")])
def test_the_live_panel_tells_no_limit_from_no_model(limit, shown):
    upstream = {"name": "gpu", "type": "llamacpp", "private": True, "state": "up", "local_models": {}, "models": []}
    upstream |= {
        "active": 0,
        "waiting": 0,
        "limit": limit,
        "enabled": True,
        "reason": "",
        "last_error": None,
        "seen_by": [],
    }
    live = {
        "upstreams": [upstream],
        "active": 0,
        "queued": 0,
        "audit_failure": None,
        "is_partial": False,
        "gateways": [],
    }
    page = render("live.html", {"live": live}).decode()
    assert [text for text in ("no limit", "no model loaded", "0 of 4") if text in page] == [shown]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 10**12), st.integers(0, 10**12), st.floats(0, 1e15)), min_size=1, max_size=5))
def test_bars_stay_inside_the_plot(values):
    times = {"since": "2026-01-31 14:00:00.000000", "until": "2026-01-31 14:30:00.000000"}
    buckets = [
        times
        | {"requests": a, "prompt_tokens": a, "completion_tokens": b, "failed": a, "rejected": b}
        | {"cost": cost, "p50": None, "p95": cost}
        for a, b, cost in values
    ]
    for chart in charts(buckets, 86400).values():
        for column in chart.columns:
            assert all(top >= 0 and height > 0 and top + height < 100.02 for _, top, height in column.marks)


@pytest.mark.parametrize(
    ("highest", "labels"),
    [
        (2.5e-9, ["0.0000000030", "0.0000000015"]),
        (0.000095, ["0.00010", "0.00005"]),
        (0.019, ["0.02", "0.01"]),
        (0.045, ["0.050", "0.025"]),
        (0.11, ["0.12", "0.06"]),
        (0.9, ["1.00", "0.50"]),
        (1100, ["1,200", "600"]),
    ],
)
def test_the_cost_axis_has_just_the_decimals_that_it_needs(highest, labels):
    times = {"since": "2026-01-31 14:00:00.000000", "until": "2026-01-31 14:30:00.000000"}
    assert charts([defaultdict(int, times, cost=highest)], 86400)["cost"].scale == [*labels, "0"]


def test_numbers_are_short_and_small_costs_do_not_round_to_nothing():
    assert [compact(number) for number in (0, 999, 1234, 999_999, 2.5e9)] == ["0", "999", "1.23k", "1M", "2.5B"]
    assert [money(cost) for cost in (0, 0.000036, 0.05, 1234.5)] == ["0.00", "0.000036", "0.050", "1,234.50"]
    assert [duration(ms) for ms in (0.2, 999.7, 1500, 600_000)] == ["0 ms", "1 s", "1.5 s", "10.0 min"]
