"""When a fault is announced, and which gateway sends what, on both engines."""

import time
from types import SimpleNamespace

import pytest

from gateway.alerts import outbox
from gateway.alerts.faults import Fault, Faults
from gateway.alerts.messages import Alert, text_of
from gateway.alerts.outage import Outage
from gateway.alerts.outbox import Outbox
from gateway.alerts.watching import _why_down
from gateway.audit.events import Event, add_event
from gateway.audit.record import timestamp
from gateway.config.postgres_url import PostgresUrl
from gateway.config.schema import Receiver
from gateway.db import connect
from gateway.routing.observations import Observations

DOWN = Fault("upstream_down", "gpu")
RECEIVER = Receiver(url="http://127.0.0.1/hook")


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    is_sqlite = request.param == "sqlite"
    database = tmp_path / "log.db" if is_sqlite else PostgresUrl(request.getfixturevalue("postgres_url"))
    with connect(database, "create") as connection:
        yield connection


def told(db, seconds, is_down, well=(DOWN,)):
    """Two gateways look in turn. Returns each event with its second."""
    events = []
    for second in seconds:
        faults = Faults(db, "ab"[second % 2], None, 1e9 + second)
        faults.note({DOWN: {"upstream": "gpu"}} if is_down(second) else {})
        faults.end_calm(well)
        events += [(second, kind) for (kind,) in db.rows("SELECT kind FROM event ORDER BY at")[len(events) :]]
    return events


def add(db, kind, **detail):
    with db.transaction():
        add_event(db, "a", Event(timestamp(), kind, detail))


def test_a_fault_that_flaps_quickly_is_one_fault(db):
    events = told(db, range(0, 150, 5), lambda second: second <= 100 and second % 10 == 0)
    assert events == [(0, "upstream_down"), (120, "upstream_up")]


def test_a_fault_that_keeps_coming_back_must_stay_away_longer(db):
    events = told(db, range(0, 900, 25), lambda second: second <= 600 and second % 100 == 0)
    assert events == [(0, "upstream_down"), (25, "upstream_up"), (100, "upstream_down"), (725, "upstream_up")]


def test_what_nobody_knows_to_be_well_is_forgotten_without_a_word(db):
    events = told(db, (0, 100, 90_000, 90_001), lambda second: second in (0, 90_001), well=())
    assert events == [(0, "upstream_down"), (90_001, "upstream_down")]


def test_alerts_go_in_order_and_a_dead_gateways_claim_passes_on(db, monkeypatch):
    add(db, "spill", number=0)  # from before the receiver was in the file
    one, two = Outbox(RECEIVER), Outbox(RECEIVER)
    one.subscribe(db)
    for number, kind in enumerate(("spill", "reload", "tool_changed"), 1):
        add(db, kind, number=number)
    two.subscribe(db)
    first = one.claim(db)
    assert (first.alert.detail, two.claim(db)) == ({"number": 1}, None)
    monkeypatch.setattr(outbox, "shared_time", lambda db: time.time() + 60)
    again = two.claim(db)
    assert (again.alert, again.tries) == (first.alert, 2)
    two.settle(db, again, retry_in=None)
    assert one.claim(db).alert.detail == {"number": 3}


def test_the_budgets_of_many_users_give_one_alert_a_day(db):
    box = Outbox(RECEIVER)
    box.subscribe(db)
    for percent in (80, 80, 100, 80):
        add(db, "budget", key="app", per_user=True, percent=percent)
    sent = []
    while claim := box.claim(db):
        sent.append(claim.alert.detail["percent"])
        box.settle(db, claim, retry_in=None)
    assert sent == [80, 100]


@pytest.mark.parametrize(("older", "lasts", "seconds"), [(0, 60, [0, 76]), (1, 60, []), (1, 700, [600, 716])])
def test_a_younger_gateway_tells_only_of_a_long_outage(older, lasts, seconds):
    outage = Outage("a")
    said = [now for now in range(800) if outage.follow({"node": "a"} if now <= lasts else None, older, now)]
    assert said == seconds


def test_a_name_cannot_add_a_line():
    text = text_of(
        Alert("tool_changed", "", "a", {"server": "tickets", "change": "new", "tool": "find\n\x1b[2J\u202e"})
    )
    assert text.startswith("The tool 'find\ufffd\ufffd[2J\ufffd' of the MCP server 'tickets'")


def test_failed_requests_outweigh_a_passing_check_until_the_server_has_been_away():
    backend = SimpleNamespace(observed=Observations())
    for _ in range(3):
        assert _why_down(backend) is None
        backend.observed.note_failure("broke off its reply", is_unreachable=False)
    reasons = []
    for problem in (None, "could not be reached", None):
        backend.observed.note_check(problem)
        reasons.append(_why_down(backend))
    assert reasons == ["broke off its reply", "could not be reached", None]
