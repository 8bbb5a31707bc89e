"""`gateway export` loses no request and repeats none, on both stores."""

import asyncio
import json
import random
import shutil
import signal
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from itertools import chain

import pytest

from gateway.audit.events import Event
from gateway.audit.reading import export
from gateway.audit.reading.filters import Filters
from gateway.audit.reading.requests import InvalidCursor
from gateway.audit.record import COLUMNS, AttemptRecord, Finding, timestamp
from gateway.audit.upkeep.retention import prune
from gateway.config.schema import Audit
from testbed.harness import COMMAND, ROOT
from testbed.postgres import session
from tests.support.audit_log import record
from tests.support.stores import AnyLog

# Of the last line that it exported from b1ffbf0's log, while the first three requests were running.
CURSOR_OF_373BD05 = "lKZTUUxpdGWQkw8PzigIkKGTkgEAkgIAkgMARzRIyg"


@pytest.fixture
async def open_log(tmp_path, postgres):
    logs = []

    async def open_log(store):
        location = tmp_path / f"{len(logs)}.db" if store == "sqlite" else postgres.create_database()
        logs.append(await AnyLog(location).open())
        return logs[-1]

    yield open_log
    for log in logs:
        await log.close()


@pytest.fixture(params=["sqlite", "postgres"])
async def log(request, open_log):
    return await open_log(request.param)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(export, "_BATCH_ENDS", 3)


async def batches(log, after=None, has_bodies=False, **filters):
    cursor = after and after["cursor"]
    return await log.read(lambda db: list(export.exported(db, Filters(**filters), cursor, has_bodies, False)))


async def lines(log, after=None, has_bodies=False, **filters):
    return [line for batch in await batches(log, after, has_bodies, **filters) for line in batch]


def ids(exported):
    return [line["id"] for line in exported]


async def resumes_from_every_line(log, exported, **filters):
    for number, line in enumerate(exported, 1):
        assert ids(await lines(log, line, **filters)) == ids(exported[number:])


async def test_a_line(log):
    failed = AttemptRecord("cloud", "big", False, outcome="failed", error="Refused", error_detail="SECRET said")
    failed.changes = '["messages.SECRET","seed"]'
    fields = {"outcome": "failed", "error": "No answer", "error_detail": "SECRET", "attempts": [failed]}
    added = await log.add("SECRET\u2028", reply="SECRET", findings=(Finding("pii", "email", "record", 0),), **fields)
    await log.add("Still running", outcome="running")

    (line,) = map(json.loads, (await log.run("export")).stdout.splitlines())
    content = ["response_text", "request_json", "response_json"]
    assert list(line) == [*COLUMNS, *content, "attempts", "findings", "tool_calls", "cursor"]
    assert json.loads(line["request_json"])["messages"][0]["content"] == "SECRET\u2028"
    assert datetime.fromisoformat(line["started_at"]) == datetime.fromisoformat(added.started_at).replace(tzinfo=UTC)
    (attempt,) = line["attempts"]
    assert attempt["private"] is False and line["stream"] is False and attempt["started_at"].endswith("Z")
    assert (line["error"], attempt["error"]) == ("No answer: SECRET", "Refused: SECRET said")
    assert line["findings"] == [
        {"request_id": added.id, "guard": "pii", "detector": "email", "action": "record", "position": 0}
    ]

    bare = (await log.run("export", "--no-bodies", "--guard", "pii")).stdout
    attempt |= {"error": "Refused", "changes": ["messages.*", "seed"]}
    expected = {name: value for name, value in line.items() if name not in content} | {"error": "No answer"}
    assert "SECRET" not in bare and json.loads(bare) == expected


async def test_events_and_with_them_the_totals_of_what_retention_deleted(log, small_batches):
    await log.add("Hi", days_ago=3, cost=1.25)
    await log.write(events=[Event(f"2026-01-0{day} 12:00:00.000000", "stop", {"day": day}) for day in range(1, 6)])
    await log.write(events=[Event(timestamp(), "rules", {})])
    await log.maintain(prune, Audit(keep_days=1), "test")

    events = list(map(json.loads, (await log.run("export", "--events")).stdout.splitlines()))
    assert [event["kind"] for event in events] == [*["stop"] * 5, "totals", "prune"]
    assert events[0] == {"at": "2026-01-01T12:00:00.000000Z", "node": "test", "kind": "stop", "detail": {"day": 1}}
    (row,), columns = events[5]["detail"]["rows"], events[5]["detail"]["columns"]
    assert [row[columns.index(name)] for name in ("key", "requests", "cost")] == ["app", 1, 1.25]
    assert await log.read(lambda db: [*chain(*export.exported_events(db, Filters()))]) == events
    some = await log.run("export", "--events", "--since", "2026-01-02", "--until", "2026-01-04")
    assert list(map(json.loads, some.stdout.splitlines())) == events[1:3]
    assert "--since" in (await log.run("export", "--events", "--key", "app", succeeds=False)).stderr


async def test_requests_that_end_in_any_order_come_once_and_corrections_again(log, small_batches):
    chance, running, ended, changes, collected = random.Random(1), [], [], [], []
    for _ in range(15):
        running += [record("Hi", outcome="running", key_name=chance.choice("ab")) for _ in range(4)]
        await log.write(*running[-4:])
        ending = [running.pop(chance.randrange(len(running))) for _ in range(chance.randrange(5))]
        for each in ending:
            each.outcome = "ok"
        if ended and chance.random() < 0.4:
            ending.append(ended.pop(0))
            ending[-1].outcome = "cancelled"
        await log.write(*ending)
        ended += [each for each in ending if each.outcome == "ok"]
        changes += [(each.id, each.outcome) for each in ending]
        collected += await lines(log, collected[-1] if collected else None)
    assert sorted((line["id"], line["outcome"]) for line in collected) == sorted(changes)
    assert len(dict(changes)) < len(changes)

    whole = await lines(log)
    assert sorted((line["id"], line["outcome"]) for line in whole) == sorted(dict(changes).items())
    some = await lines(log, key="a")
    assert ids(some) == [line["id"] for line in whole if line["key_name"] == "a"]
    assert ids(await lines(log, key="a", text="HI")) == ids(some) and await lines(log, text="absent") == []
    await resumes_from_every_line(log, some, key="a")


async def test_a_batch_holds_little_content(log, monkeypatch):
    monkeypatch.setattr(export, "_BATCH_CHARACTERS", 1500)
    await log.write(*(record("x" * 1000) for _ in range(5)))
    assert [len(batch) for batch in await batches(log, has_bodies=True)] == [2, 2, 1]


async def test_a_cursor_outlasts_the_pruning_of_its_line(log):
    await log.write(record("Old", days_ago=9), record("Old", days_ago=9))
    old = await lines(log)
    await log.maintain(prune, Audit(keep_days=1), "test")
    new = await log.add("New")
    assert ids(await lines(log, old[0])) == ids(await lines(log, old[1])) == [new.id]


async def test_a_foreign_or_broken_cursor_is_refused(log, open_log):
    await log.write(record("One"), record("Two"))
    own, other_store = ("postgres", "sqlite") if log.is_postgres else ("sqlite", "postgres")
    for store, complaint in ((own, "from another log"), (other_store, "from a log in")):
        other = await open_log(store)
        await other.write(*(record("Theirs") for _ in range(3)))
        for line in await lines(other):
            with pytest.raises(InvalidCursor, match=complaint):
                await lines(log, line)
    for cursor in ("7", "é", (await lines(log))[0]["cursor"][:-2]):
        with pytest.raises(InvalidCursor, match="not the whole"):
            await lines(log, {"cursor": cursor})
    assert "is not the whole `cursor`" in (await log.run("export", "--after", "7", succeeds=False)).stderr


async def test_follow(log):
    first, slow = await log.add("First"), await log.add("Slow", outcome="running")
    command = (*COMMAND, "export", "--follow", "--database", log.location)
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)

    async def next_line():
        line = json.loads(await asyncio.wait_for(process.stdout.readline(), 30))
        return line["id"], line["outcome"]

    try:
        assert await next_line() == (first.id, "ok")
        for slow.outcome in ("ok", "cancelled"):
            await log.write(slow)
            assert await next_line() == (slow.id, slow.outcome)
    finally:
        process.send_signal(signal.SIGINT)
    assert (await process.communicate())[0] == b"" and process.returncode == 0


async def test_transactions_that_commit_out_of_order(open_log, small_batches):
    log = await open_log("postgres")
    slow = [[await log.add("Slow", outcome="running") for _ in range(4)] for _ in range(2)]
    connections = [session(log.location) for _ in slow]
    try:
        for connection, records in zip(connections, slow, strict=True):
            connection.execute("BEGIN")
            ending = "UPDATE request SET outcome = 'ok', ended_in = pg_current_xact_id() WHERE id = ANY ($1)"
            connection.execute(ending, [[each.id for each in records]])
        quick = await log.add("Quick")
        collected = await lines(log)
        for connection in reversed(connections):
            connection.execute("COMMIT")
            collected += await lines(log, collected[-1])
    finally:
        for connection in connections:
            connection.close()
    last = await log.add("Last")
    collected += await lines(log, collected[-1])
    assert ids(collected) == [each.id for each in (quick, *slow[1], *slow[0], last)]
    for number, line in enumerate(collected, 1):
        assert sorted(ids(await lines(log, line))) == sorted(ids(collected[number:]))


async def test_rows_that_were_copied_or_restored(open_log, small_batches):
    log = await open_log("postgres")
    running, *old = [await log.add("Hi", outcome=outcome) for outcome in ("running", *["ok"] * 6)]
    # As after `copy-log`, and after restoring a dump of a server that had got further.
    log.query("UPDATE request SET ended_in = NULL WHERE seq < 4")
    log.query("UPDATE request SET ended_in = (pg_current_xact_id()::text::bigint + seq - 3)::text::xid8 WHERE seq >= 4")
    collected = await lines(log)
    running.outcome = "ok"
    await log.write(running)
    new = [await log.add("New") for _ in range(5)]
    collected += await lines(log, collected[-1])
    assert ids(collected) == [each.id for each in (*old, running, *new)]
    await resumes_from_every_line(log, collected)


async def test_a_cursor_of_the_last_release_outlasts_the_upgrade(tmp_path, small_batches):
    log = AnyLog(shutil.copy(ROOT / "tests/support/release_b1ffbf0/gateway.db", tmp_path / "gateway.db"))

    def set_outcome(outcome, *seqs):
        with closing(sqlite3.connect(log.location)) as connection, connection:
            connection.executemany("UPDATE request SET outcome = ? WHERE seq = ?", [(outcome, seq) for seq in seqs])

    set_outcome("running", 1, 2, 3)
    collected = [{"id": id} for (id,) in log.query("SELECT id FROM request WHERE seq > 3 ORDER BY seq")]
    collected[-1]["cursor"] = CURSOR_OF_373BD05
    set_outcome("ok", 1, 2)
    await log.open()
    set_outcome("interrupted", 3)
    await log.add("New")
    collected += await lines(log, collected[-1])
    await log.close()
    assert sorted(ids(collected)) == sorted(id for (id,) in log.query("SELECT id FROM requests"))
