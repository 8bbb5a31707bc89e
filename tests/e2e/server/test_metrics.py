"""/metrics, read with Prometheus's own parser."""

import asyncio
import re
import sqlite3
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from testbed.harness import ROOT, free_port, until
from testbed.scripted import after, failure

PRICED = {"chat": {"price": {"input": 1000, "output": 2000}}}


class Scrape:
    def __init__(self, reply):
        assert reply.status == 200
        self.families = list(text_string_to_metric_families(reply.body.decode()))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the samples that have these labels. There must be some."""
        found = [s.value for s in self.samples if s.name == f"gateway_{name}" and s.labels.items() >= labels.items()]
        assert found, (name, labels)
        return sum(found)


async def scrape(gateway):
    return Scrape(await gateway.get("/metrics"))


async def test_counters_and_histograms_agree_with_the_audit_log(start_gateway, scripted):
    broken, good = await scripted(default=failure(404)), await scripted(after(0.06))
    gateway = await start_gateway(broken.config("broken"), good.config("good", models=PRICED))
    for stream in (True, False, True):
        await gateway.chat(stream=stream)
    await gateway.row((await gateway.chat(messages="no list")).id)
    metric, rows = await scrape(gateway), gateway.sql("SELECT * FROM requests WHERE outcome = 'ok'")

    assert metric("requests_total", model="chat", upstream="good", outcome="ok", status="200") == 3
    assert metric("requests_total", upstream="", outcome="rejected", status="400") == 1
    assert (metric("tokens_total", kind="prompt"), metric("tokens_total", kind="completion")) == (30, 9)
    assert metric("cost_total") == pytest.approx(3 * 0.016)
    assert metric("attempts_total", upstream="broken", outcome="failed", error_code="not_found") == 3
    assert metric("attempts_total", upstream="good", outcome="ok") == 3
    for name, column in {"request_duration": "duration", "first_token": "first_token", "queue_wait": "queue"}.items():
        seconds = [row[f"{column}_ms"] / 1000 for row in rows if row[f"{column}_ms"] is not None]
        assert metric(f"{name}_seconds_sum") == pytest.approx(sum(seconds))
        assert metric(f"{name}_seconds_count") == len(seconds) > 0
        for sample in metric.samples:
            if sample.name == f"gateway_{name}_seconds_bucket":
                assert sample.value == sum(value <= float(sample.labels["le"]) for value in seconds)

    documented = re.findall(
        r"^\| `(\w+)` \| (\w+) \|(.*?)\|", (ROOT / "docs/guides/monitoring.md").read_text(), re.MULTILINE
    )
    families = {family.name: family for family in metric.families if family.name.startswith("gateway_")}
    assert {name.removesuffix("_total"): kind for name, kind, _ in documented} == {
        name: family.type for name, family in families.items()
    }
    for name, _, labels in documented:
        for sample in families[name.removesuffix("_total")].samples:
            assert sample.labels.keys() - {"le"} == set(re.findall(r"\w+", labels))


async def test_clients_cannot_grow_the_label_set_but_a_reload_can(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config(allow=["*"]))

    async def invent(name):
        await gateway.chat(model=name, user=name, headers={"User-Agent": name})
        await gateway.post(f"/v1/requests/{name}/cancel")
        await gateway.post(f"/v1/{name}")
        return [(sample.name, sample.labels) for sample in (await scrape(gateway)).samples]

    first = await invent("invented")
    for number in range(5):
        assert await invent(f"invented-{number}") == first
    assert "invented" not in str(first)
    odd = 'a "quoted\\" name'
    await gateway.reload({"upstreams": [upstream.config(models={odd: {}})]})
    await gateway.chat(model=odd)
    metric = await scrape(gateway)
    assert metric("requests_total", model=odd) == 1
    assert metric("requests_total", model="other", outcome="ok") == 6


async def test_gauges_show_slots_the_queue_and_health(start_gateway, scripted):
    release = asyncio.Event()
    upstream = await scripted(default=after(release))
    dead = {"name": "dead", "type": "llamacpp", "url": f"http://127.0.0.1:{free_port()}", "allow": ["none"]}
    gateway = await start_gateway(upstream.config(max_concurrency=1), dead)
    calls = asyncio.gather(*(gateway.chat() for _ in range(3)))
    await until(lambda: len(gateway.sql("SELECT id FROM requests")) == 3 and "is down" in gateway.log)
    metric = await scrape(gateway)
    assert (metric("active_requests"), metric("queued_requests")) == (3, 2)
    names = ("active_requests", "slots", "waiting_requests")
    assert [metric(f"upstream_{name}", upstream="up") for name in names] == [1, 1, 2]
    assert metric("upstream_state", upstream="dead", state="down") == metric("upstream_state", state="up") == 1
    release.set()
    await calls
    assert (await scrape(gateway))("active_requests") == 0


async def test_an_unwritable_log_shows_in_the_metrics_and_on_the_dashboard(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    await gateway.open_dashboard()
    await gateway.row((await gateway.chat()).id)
    metric = await scrape(gateway)
    assert (metric("audit_writable"), metric("audit_failed_commits_total"), metric("audit_lag_seconds")) == (1, 0, 0)
    with closing(sqlite3.connect(gateway.database, isolation_level=None)) as lock:
        lock.execute("BEGIN IMMEDIATE")
        assert (await gateway.chat()).status == 503
        metric = await scrape(gateway)
        assert metric("audit_writable") == 0
        assert metric("audit_unrecorded_requests_total") == 1
        assert metric("audit_failed_commits_total") >= 1
        assert metric("audit_lag_seconds") > 0
        assert b"The audit log cannot be written" in (await gateway.get("/ui")).body


async def test_a_key_needs_a_role(start_gateway, scripted):
    roles = {"plain": [], "scraper": ["metrics"], "ops": ["admin"]}
    keys = [{"name": name, "key": f"sk-{name}", "roles": own} for name, own in roles.items()]
    gateway = await start_gateway((await scripted()).config(), keys=keys)
    await gateway.chat("sk-plain")
    replies = [await gateway.get("/metrics", key) for key in (None, "sk-wrong", "sk-plain", "sk-scraper", "sk-ops")]
    assert [reply.status for reply in replies] == [401, 401, 403, 200, 200]
    assert Scrape(replies[-1])("requests_total", key="plain") == 1
    assert b"sk-" not in replies[-1].body
