"""What the log keeps of each account's spend and each key's use, and what deletes it."""

from contextlib import closing

import pytest

from gateway.audit.record import AttemptRecord, timestamp
from gateway.audit.runs import close_dead_runs
from gateway.audit.spend import period_starts, spend_of, spend_since
from gateway.audit.upkeep.erasure import Subject, requests_of
from gateway.audit.upkeep.retention import prune
from gateway.audit.upkeep.tidying import tidy
from gateway.config.schema import Audit
from gateway.core.account import Account, user_digest
from gateway.keys.store import KeyActivity, key_activity
from tests.support.audit_log import Log, bytes_on_disk, record

KEY, TEAM = Account("key", "app"), Account("team", "research")


def budgets_of(user, key="app"):
    return Account("key", key, user_digest(user)), Account("team", "research", user_digest(user))


def add(log, user, key="app", **fields):
    return log.add("Hello", key_name=key, team="research", end_user=user, user_budgets=budgets_of(user, key), **fields)


def spent(log):
    return {account: cost for _, account, cost in log.read(spend_since, "")}


def test_each_account_is_charged_once(log):
    request = add(log, "ann", outcome="running")
    request.outcome, request.cost = "ok", 0.5
    log.write(request)
    request.outcome = "cancelled"
    log.write(request)
    add(log, "ann", cost=0.25)
    add(log, "bob")
    assert spent(log) == dict.fromkeys((KEY, TEAM, *budgets_of("ann")), 0.75)
    assert log.query("SELECT DISTINCT team FROM requests") == [("research",)]
    assert log.query("SELECT DISTINCT user_budgets FROM request") == [(None,)]


def test_users_come_last_and_oldest_first(log):
    days = [add(log, user, cost=1, days_ago=age).started_at[:10] for user, age in (("a", 0), ("b", 2), ("c", 1))]
    add(log, "d", cost=1, days_ago=5)
    found = list(log.read(spend_since, min(days)))
    assert [spend.account for spend in found[:6]] == [KEY] * 3 + [TEAM] * 3
    assert [spend.day for spend in found[6:]] == sorted(days * 2)


@pytest.mark.parametrize("account", [KEY, TEAM, *budgets_of("ann")])
def test_one_accounts_spend(log, account):
    days = [add(log, "ann", cost=cost, days_ago=age).started_at[:10] for age, cost in ((3, 1), (2, 2), (0, 3))]
    log.add(
        "Hello", key_name="other", team="sales", cost=9, user_budgets=(Account("key", "other", account.user or "x"),)
    )
    assert log.read(spend_of, account, days[1]) == [(days[1], 2), (days[2], 3)]


def test_a_dead_gateways_request_is_charged_to_every_account(log, tmp_path):
    with closing(Log(tmp_path)) as dead:
        add(dead, "ann", outcome="running", attempts=[AttemptRecord("cloud", "gpt", False, cost=0.25)])
    expected = dict.fromkeys((KEY, TEAM, *budgets_of("ann")), 0.25)
    assert {account: cost for _, account, cost in log.maintain(close_dead_runs).spend} == expected
    assert spent(log) == expected


@pytest.mark.parametrize("subject", [("--user", "ann"), ("--key", "app")])
def test_erasure_reaches_a_users_counters_and_a_running_request_does_not_restore_them(log, subject):
    add(log, "ann", cost=1)
    add(log, "bob", key="other", cost=2)
    running = add(log, "ann", outcome="running")
    log.run("erase", *subject, "--yes")
    running.outcome, running.cost = "ok", 4
    log.write(running)
    assert spent(log) == {KEY: 5, TEAM: 7, Account("key", "other"): 2, **dict.fromkeys(budgets_of("bob", "other"), 2)}
    on_disk = bytes_on_disk(log.path)
    assert user_digest("ann").encode() not in on_disk
    assert user_digest("bob").encode() in on_disk


def test_a_users_counters_are_erased_after_their_requests_are_gone(log):
    add(log, "ann", cost=1, days_ago=2)
    log.maintain(prune, Audit(keep_days=1), "test")
    assert log.read(requests_of, Subject("user", "ann")) == []
    log.run("erase", "--user", "ann", "--yes")
    assert spent(log) == {KEY: 1, TEAM: 1}


def test_users_counters_of_past_months_are_deleted(log):
    add(log, "ann", cost=1, days_ago=38)
    add(log, "bob", cost=1)
    log.maintain(tidy)
    assert [spend.account for spend in log.read(spend_since, "")] == [KEY, KEY, TEAM, TEAM, *budgets_of("bob")]


@pytest.mark.parametrize(("today", "kept"), [("2027-01-03", ["2026-12-28"]), ("2027-01-04", [])])
def test_users_counters_outlast_their_month_until_the_week_is_over(log, monkeypatch, today, kept):
    days = [(day, "key", "app", "digest", 1) for day in ("2026-12-27", "2026-12-28")]
    log.maintain(lambda db: db.insert("user_spend (day, owner, name, user, cost)", days))
    monkeypatch.setattr("gateway.audit.spend.timestamp", lambda: today)
    log.maintain(tidy)
    assert [spend.day for spend in log.read(spend_since, "")] == kept


def test_key_activity_outlasts_pruning(log):
    idle = log.add("Hello", key_name="idle", cost=8, days_ago=40)
    log.add("Hello", cost=1)
    log.add("Hello", key_name="idle", status=401, outcome="rejected")
    log.add("Hello", key_name=None)
    log.maintain(prune, Audit(keep_days=30), "test")
    latest = log.add("Hello", cost=2)
    earlier = record("Hello", cost=4)
    earlier.started_at = f"{timestamp()[:7]}-01 00:00:00"
    log.write(earlier)
    assert log.read(key_activity) == {
        "idle": KeyActivity(idle.started_at, 0, 0, 0),
        "app": KeyActivity(
            latest.started_at, *(7 if day <= earlier.started_at else 3 for day in period_starts().values())
        ),
    }
