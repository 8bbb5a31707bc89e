"""Totals by several things, and the filters that only the command spells, on both stores."""

import asyncio
import json

import pytest

from gateway.audit.events import Event
from gateway.audit.ownership import Scope
from gateway.audit.reading.filters import Filters
from gateway.audit.reading.overview import overview
from gateway.audit.reading.usage import report
from gateway.audit.record import AttemptRecord, Finding, timestamp
from gateway.audit.upkeep import kept_totals
from gateway.audit.upkeep.retention import prune
from gateway.config.schema import Audit
from gateway.db.postgres.async_connection import AsyncConnection
from tests.support.audit_log import record
from tests.support.sealed_log import SealedLog
from tests.support.stores import AnyLog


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
    rows = (await log.read(report, Filters(), ["conversation", "month"])).groups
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


async def test_totals_are_kept_across_batches_and_prunings(log, monkeypatch):
    monkeypatch.setattr(kept_totals, "_ROWS_PER_EVENT", 5)
    await log.write(*(record("Hi", days_ago=n % 9, model=f"m{n % 7}", cost=0.25) for n in range(1100)))
    before = (await log.read(report, Filters(), ["day", "model"])).groups
    for days in (1.5, 0.5):
        await asyncio.gather(*(log.maintain(prune, Audit(keep_days=days), node) for node in "ab"))
        after = await log.read(report, Filters(), ["day", "model"])
        assert (after.groups, after.whole_from) == (before, None)
    assert after.deleted_requests == 1100 - len(log.query("SELECT 1 FROM requests")) > 900
    assert (await log.read(overview, 7 * 86400, 86400)).whole_from
    assert not (await log.read(overview, 3600, 60)).whole_from


async def test_pruning_reads_no_totals_that_are_older_than_every_request(log):
    await log.write(events=[Event("2020-01-31 12:00:00.000000", "totals", {"unreadable": True})])
    await log.add("Hi", days_ago=3)
    assert (await log.maintain(prune, Audit(keep_days=1), "test")).requests == 1


@pytest.mark.parametrize("knows_of_its_end", [True, False])
async def test_an_end_that_is_written_again_after_it_was_pruned_counts_once(postgres_url, knows_of_its_end):
    log = await AnyLog(postgres_url).open()
    request = await log.add("Hi", days_ago=3, cost=1.25)
    if knows_of_its_end:  # as when it is corrected
        await log.write(events=[Event(timestamp(), "reload", {})])
    else:  # the answer to its commit was lost
        request.is_settled = False
    for _ in range(2):
        await log.maintain(prune, Audit(keep_days=1), "test")
        assert not log.query("SELECT 1 FROM requests")
        await log.write(request)
        assert [(row["requests"], row["cost"]) for row in await log.rows("usage")] == [(1, 1.25)]
        assert log.query("SELECT cost FROM spend") == [(1.25,)]
    await log.close()


async def test_a_first_write_that_is_pruned_before_it_is_retried_is_charged_once(postgres_url, monkeypatch):
    log = await AnyLog(postgres_url).open()
    await log.add("Before", days_ago=3)
    fetch_row = AsyncConnection.fetch_row

    async def lose_the_answer(connection, query, *values, **options):
        row = await fetch_row(connection, query, *values, **options)
        if "write_batch" not in query:
            return row
        monkeypatch.undo()
        await log.maintain(prune, Audit(keep_days=1), "test")
        raise ConnectionResetError

    monkeypatch.setattr(AsyncConnection, "fetch_row", lose_the_answer)
    await log.add("Hi", days_ago=3, cost=1.25)
    assert [(row["requests"], row["cost"]) for row in await log.rows("usage")] == [(2, 1.25)]
    assert log.query("SELECT cost FROM spend") == [(1.25,)]
    await log.close()


async def test_each_upstream_has_the_cost_that_it_bills(log, tmp_path):
    def attempt(upstream, outcome, cost):
        billed = '[{"prompt":1000000}]'
        return AttemptRecord(
            upstream, f"{upstream}-1", False, outcome=outcome, prompt_tokens=9, cost=cost, billed=billed
        )

    def request(*attempts):
        last = {"upstream": attempts[-1].upstream, "upstream_model": attempts[-1].upstream_model, "prompt_tokens": 9}
        return record("Hi", days_ago=3, attempts=list(attempts), cost=sum(each.cost or 0 for each in attempts), **last)

    slow = attempt("slow", "failed", 1.0)
    await log.write(request(slow, attempt("quick", "ok", 2.0)), request(slow, attempt("odd", "ok", None)))
    await log.write(request(attempt("quick", "ok", 2.0)))
    expected = {"quick": (2, 4.0, 0), "slow": (0, 2.0, 0), "odd": (1, None, 1)}
    config = tmp_path / "config.yaml"
    prices = {"slow": {"*": {"input": 1}}, "quick": {"*": {"input": 2}}, "odd": {}}
    upstreams = [
        {"name": name, "type": "openai", "url": "http://127.0.0.1:1", "prices": prices[name]} for name in prices
    ]
    config.write_text(json.dumps({"upstreams": upstreams}))

    def figures(rows, name="upstream"):
        return {row[name]: (row["requests"], row["cost"], row["without_cost"]) for row in rows}

    assert figures(await log.rows("usage", "--by", "upstream", "--reprice", "--config", str(config))) == expected
    for _ in ("before retention", "after"):
        assert figures((await log.read(report, Filters(), ["upstream"])).groups) == expected
        assert figures((await log.read(report, Filters(), ["key"])).groups, "key") == {"app": (3, 6.0, 1)}
        assert figures((await log.read(report, Filters(upstream="slow"), ["key"])).groups, "key") == {"app": (0, 2, 0)}
        month = await log.read(overview, 30 * 86400, 86400)
        ranked = [row | {"cost": row["cost"] if row["with_cost"] else None} for row in month.rankings["upstream"]]
        assert figures(ranked, "name") == expected
        assert (month.total["cost"], month.total["without_cost"], month.whole_from) == (6, 1, None)
        assert sum(bucket["cost"] for bucket in month.buckets) == 6
        await log.maintain(prune, Audit(keep_days=1), "test")


async def test_kept_totals_hold_no_name_that_was_never_served_and_obey_a_scope(log):
    refused = {"outcome": "rejected", "upstream": None, "upstream_model": None, "days_ago": 3, "team": "red"}
    await log.write(record("Hi", model="Ann has flu", **refused), record("Hi", **refused), record("Hi", team="blue"))
    await log.maintain(prune, Audit(keep_days=1), "test")
    assert "Ann" not in str(log.query("SELECT detail FROM event"))
    for team, counts in {"red": {"chat": 1, None: 1}, "blue": {"chat": 1}}.items():
        found = await log.read(report, Filters(scope=Scope(teams=(team,))), ["model"])
        assert ({row["model"]: row["requests"] for row in found.groups}, found.whole_from) == (counts, None)


async def test_a_log_that_was_pruned_before_totals_were_kept_says_from_when_it_is_whole(log):
    await log.write(events=[Event("2026-03-31 12:00:00.000000", "prune", {"requests": 9, "keep_days": 30})])
    await log.add("Hi", days_ago=3)
    await log.maintain(prune, Audit(keep_days=1), "test")
    assert "whole only from 2026-03-01 12:00:00 UTC" in (await log.run("usage")).stdout
    assert "whole" not in (await log.run("usage", "--since", "2026-03-02")).stdout


async def test_the_seal_covers_kept_totals_and_a_copy_has_them(tmp_path, postgres_url):
    log = await SealedLog(tmp_path / "gateway.db").open()
    await log.add("Hi", days_ago=3, cost=1.25)
    await log.seal()
    await log.maintain(prune, Audit(keep_days=1), "test")
    await log.close()
    await log.intact()
    assert (await log.command("copy-log", postgres_url))[0] == 0
    assert [row["cost"] for row in await AnyLog(postgres_url).rows("usage")] == [1.25]
    log.change("UPDATE event SET detail = replace(detail, '1.25', '0.25') WHERE kind = 'totals'")
    assert "changed" in await log.problems()


async def test_repricing_requests_from_before_their_counts_were_kept(log, tmp_path):
    def old(upstream, model):
        attempt = AttemptRecord(upstream, model, False, outcome="ok", prompt_tokens=10**6, cost=9.0)
        counts = {"prompt_tokens": 10**6, "completion_tokens": 10**6, "cached_tokens": 500_000}
        return record("Hi", model=model, upstream=upstream, attempts=[attempt], cost=9.0, **counts)

    await log.write(old("cloud", "chat"), old("cloud", "whisper"), old("gone", "other"))
    prices = "{chat: {input: 2, cached_input: 1, output: 3}, whisper: {per_minute: 1}}"
    config = tmp_path / "config.yaml"
    config.write_text(f"upstreams: [{{name: cloud, type: openai, url: 'http://127.0.0.1:1', prices: {prices}}}]")
    rows = await log.rows("usage", "--reprice", "--config", str(config))
    assert {row["model"]: row["cost"] for row in rows} == {"chat": 4.5, "whisper": 9, "other": 9}
