"""Totals by several things, and the filters that only the command spells, on both stores."""

import pytest

from gateway.audit.reading.filters import Filters
from gateway.audit.reading.usage import totals
from gateway.audit.record import AttemptRecord, Finding
from tests.support.audit_log import record
from tests.support.stores import AnyLog


@pytest.fixture(params=["sqlite", "postgres"])
async def log(request, tmp_path, postgres):
    opened = await AnyLog(tmp_path / "gateway.db" if request.param == "sqlite" else postgres.create_database()).open()
    yield opened
    await opened.close()


async def test_totals_by_several_things(log):
    spent = [("02", "red", 1.0), ("01", "red", 2.0), ("01", "blue", 0.5), ("01", "red", 4.0), ("02", None, 8.0)]
    records = [record("Hi", team=team, cost=cost, conversation_name=team) for _, team, cost in spent]
    for each, (month, _, _) in zip(records, spent, strict=True):
        each.started_at = f"2026-{month}-15 12:00:00.000000"
    await log.write(*records)
    rows = await log.rows("usage", "--by", "month", "--by", "team", "--by", "month")
    assert [(row["month"], row["team"], row["cost"]) for row in rows] == [
        ("2026-01", "red", 6.0),
        ("2026-01", "blue", 0.5),
        ("2026-02", None, 8.0),
        ("2026-02", "red", 1.0),
    ]
    rows = await log.read(totals, Filters(), "conversation", "month")
    assert [(row["conversation"], row["cost"]) for row in rows] == [(None, 8), ("blue", 0.5), ("red", 6), ("red", 1)]
    table = (await log.run("usage", "--by", "team", "--by", "key", "--conversation", "red")).stdout
    assert [line.split()[:3] for line in table.splitlines()] == [
        ["team", "key", "requests"],
        ["red", "app", "3"],
        ["total", "3", "3"],
    ]


async def test_filters_for_attempts_guards_and_what_is_missing(log):
    attempts = [AttemptRecord("cloud", "big", False, outcome="failed"), AttemptRecord("gpu", "llama", True)]
    alike = {"outcome": "truncated", "key_name": None, "attempts": attempts}
    alike["findings"] = (Finding("pii", "email", "record", 0),)
    differences = [{"outcome": "ok"}, {"key_name": "app"}, {"end_user": "ann"}, {"attempts": []}, {"findings": ()}]
    await log.write(*(record("Hi", **alike | difference) for difference in differences))
    wanted = await log.add("Hi", **alike)
    filters = ["--tried", "cloud", "--guard", "pii", "--outcome", "error", "--without", "key", "--without", "user"]
    assert [row["id"] for row in await log.rows("logs", *filters)] == [wanted.id]
    (shown,) = await log.rows("show", wanted.id)
    assert [finding["detector"] for finding in shown["findings"]] == ["email"]
