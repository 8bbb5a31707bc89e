"""Teams in what is made from requests' records: the commands, the dashboard, the metrics and the process log."""

import json

from gateway.dashboard import listing, overview
from gateway.dashboard import request as request_page
from gateway.dashboard.rendering import render
from gateway.db import connect
from gateway.keys.principal import ANONYMOUS
from gateway.keys.viewer import Viewer
from gateway.server.logs import ProcessLog
from gateway.server.prometheus import Traffic
from tests.support.audit_log import record

LIVE = {"live": {"upstreams": [], "active": 0, "queued": 0, "audit_failure": None, "gateways": [], "is_partial": False}}


def traffic():
    return [
        record("a", key_name="ann", team="r&d", cost=1, prompt_tokens=10, completion_tokens=3),
        record("b", key_name="bob", team="r&d", cost=2, prompt_tokens=20, cached_tokens=5),
        record("c", key_name="cat", team="sales", outcome="rejected", status=429, upstream=None),
        record("d", cost=0.5),
    ]


def test_the_commands(log):
    log.write(*traffic())
    listed = log.rows("logs", "--team", "r&d")
    assert [(row["key_name"], row["team"]) for row in listed] == [("ann", "r&d"), ("bob", "r&d")]
    totals = [(row["team"], row["requests"], row["cost"]) for row in log.rows("usage", "--by", "team")]
    assert totals == [("r&d", 2, 3), (None, 1, 0.5), ("sales", 1, None)]
    assert [row["key"] for row in log.rows("usage", "--by", "key", "--team", "sales")] == ["cat"]
    assert "key ann, team r&d" in log.run("show", listed[0]["id"]).stdout


def test_the_overview_lists_every_team(log):
    log.write(*(record("a", key_name=f"key-{number}", team=f"team-{number}") for number in range(12)))
    leaders = log.read(overview.summary, Viewer.of(ANONYMOUS), {})["leaders"]
    assert (len(leaders["team"]), len(leaders["key"])) == (12, 10)


def test_the_dashboard_shows_teams_only_where_there_are_some(log):
    def shown(teams, **query):
        with connect(log.path) as db:
            viewer = Viewer.of(ANONYMOUS)
            listed = listing.requests(db, viewer, query)
            contexts = {
                "overview.html": overview.summary(db, viewer, {}) | LIVE,
                "requests.html": listed | {"known": {"team": teams, "guard": []}},
                "request.html": request_page.page(db, viewer, {"id": listed["rows"][0]["id"]}),
            }
        return [render(name, context | {"viewer": viewer}).decode() for name, context in contexts.items()]

    log.add("Hello")
    assert not any("team" in page.lower() for page in shown([]))
    log.write(*traffic())
    summary, requests, request = shown(["r&d", "sales"], team="r&d")
    assert "By team" in summary and 'team=r%26d">r&amp;d</a>' in summary
    assert 'name="team" value="r&amp;d"' in requests and '<option value="sales">' in requests
    assert [key for key in ("ann", "bob", "cat", "app") if f">{key}<" in requests] == ["ann", "bob"]
    assert 'team=r%26d">r&amp;d</a>' in request


def test_the_metrics():
    counted = Traffic()
    counted.add(traffic(), "chat")
    counted.count(counted.take_sums())

    def metric(name, **labels):
        return counted.registry.get_sample_value(f"gateway_team_{name}_total", labels)

    assert metric("requests", team="r&d", outcome="ok") == 2
    assert metric("requests", team="sales", outcome="rejected") == 1
    assert [metric("tokens", team="r&d", kind=kind) for kind in ("prompt", "completion", "cached")] == [30, 3, 5]
    assert [metric("cost", team=team) for team in ("r&d", "sales", "", "None")] == [3, 0, None, None]


async def test_the_process_log(capsys):
    process_log = ProcessLog("json")
    for each in traffic():
        process_log.note_request(each)
    process_log.flush()
    lines = map(json.loads, capsys.readouterr().err.splitlines())
    assert [line.get("team") for line in lines] == ["r&d", "r&d", "sales", None]
