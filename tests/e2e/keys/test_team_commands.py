"""Teams in `route`, `check --against-log` and the metrics."""

from contextlib import closing

import yaml

from gateway.audit.events import Event
from gateway.audit.record import timestamp
from gateway.audit.rules import rules_of
from gateway.cli.against_log import report_against_log
from gateway.server.configuration import parse_config
from tests.e2e.cli.test_against_log import LEAVES, REFUSED, REROUTED, changes
from tests.e2e.server.test_metrics import PRICED, Scrape
from tests.support.audit_log import Log, run

KEY = {"name": "app", "key": "app-secret-0123456789", "team": "hr"}
TEAM = {"name": "hr", "private_only": True}
UPSTREAMS = [
    {"name": "cloud", "type": "openai", "url": "http://127.0.0.1:1/v1", "private": False},
    {"name": "gpu", "type": "openai", "url": "http://127.0.0.1:2/v1", "private": True},
]


def test_route_applies_a_teams_rules(tmp_path):
    teams = [TEAM, {"name": "open"}, {"name": "closed", "enabled": False}]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"upstreams": UPSTREAMS, "keys": [KEY], "teams": teams}))

    def route(*options, succeeds=True):
        done = run("route", "chat", *options, cwd=tmp_path, succeeds=succeeds)
        return done.stdout if succeeds else done.stderr

    assert "cloud: not `private`, and the team is `private_only`" in route("--key", "app")
    assert "1. gpu" in route("--team", "hr")
    assert "1. cloud" in route("--key", "app", "--team", "open")
    assert "The team 'closed' is disabled" in route("--team", "closed", succeeds=False)
    assert "has no team 'opne'" in route("--team", "opne", succeeds=False)


def test_route_refuses_what_has_expired(tmp_path):
    past = {"expires": "2020-01-01"}
    keys = [KEY | {"expires": "2999-01-01"}, {"name": "old", "key": "old-secret-0123456789"} | past]
    (tmp_path / "config.yaml").write_text(
        yaml.safe_dump({"upstreams": UPSTREAMS, "keys": keys, "teams": [TEAM | past]})
    )
    for key, subject in {"old": "key 'old'", "app": "team 'hr'"}.items():
        done = run("route", "chat", "--key", key, cwd=tmp_path, succeeds=False)
        assert f"401 invalid_api_key: The {subject} has expired" in done.stderr


async def test_against_log_knows_teams_and_disabled_upstreams(start_gateway, scripted, capfd):
    upstream = await scripted()
    cloud, off = upstream.config("cloud", private=False), {"enabled": False}
    gpu, spare = (upstream.config(name, private=True) for name in ("gpu", "spare"))
    gateway = await start_gateway(cloud, spare | off, gpu, keys=[KEY], teams=[TEAM])
    assert (await gateway.row((await gateway.chat(KEY["key"])).id))["team"] == "hr"

    def now(text):
        return [["app", "chat", "1", "gpu", text]]

    assert changes(capfd, gateway) == {}
    assert changes(capfd, gateway, teams=[{"name": "hr"}]) == {LEAVES: now("cloud")}
    assert changes(capfd, gateway, cloud, spare, gpu) == {REROUTED: now("spare")}
    assert changes(capfd, gateway, gpu | off) == {REFUSED: now("503: no upstream that serves the model is enabled")}
    assert changes(capfd, gateway, teams=[TEAM | off]) == {REFUSED: now("401: the key's team is disabled")}
    assert changes(capfd, gateway, keys=[KEY | off]) == {REFUSED: now("401: the key is disabled")}


def test_against_log_holds_a_managed_key_to_its_teams_rules(tmp_path, capfd):
    def config(**changed):
        document = {"upstreams": UPSTREAMS, "managed_keys": True, "teams": [TEAM]} | changed
        return parse_config(yaml.safe_dump(document).encode(), "config.yaml", tmp_path)

    def report(**changed):
        report_against_log(config(**changed))
        return capfd.readouterr().out

    with closing(Log(tmp_path)) as log:
        log.store.write([], [Event(timestamp(0), "rules", rules_of(config()))], lock_timeout=3)
        log.add("Hello", key_name="made-later", team="hr", model="llama")
    assert report() == "No change for 1 logged request.\n"
    assert LEAVES in report(teams=[{"name": "hr"}])
    assert "401: the key's team is not in the file" in report(teams=[])
    assert "401: the key is not in the file" in report(managed_keys=False, keys=[KEY])


async def test_budget_thresholds_are_counted_without_naming_users(start_gateway, scripted):
    # Each request costs 0.016.
    key = KEY | {"roles": ["metrics"], "per_user": {"budget": {"day": 0.018}}}
    teams = [{"name": "hr", "budget": {"month": 0.03}}]
    gateway = await start_gateway((await scripted()).config(models=PRICED), keys=[key], teams=teams)
    for user in ("ann", "bob"):
        await gateway.row((await gateway.chat(KEY["key"], user=user)).id)
    metric = Scrape(await gateway.get("/metrics", KEY["key"]))
    crossed = {
        tuple(sample.labels[name] for name in ("owner", "name", "scope", "period", "percent")): sample.value
        for sample in metric.samples
        if sample.name == "gateway_budget_thresholds_total"
    }
    assert crossed == {
        ("key", "app", "user", "day", "80"): 2,
        ("team", "hr", "all", "month", "80"): 1,
        ("team", "hr", "all", "month", "100"): 1,
    }
    assert metric("team_requests_total", team="hr", outcome="ok") == 2
    assert gateway.sql("SELECT count(*) AS n FROM user_spend")[0]["n"] == 2
