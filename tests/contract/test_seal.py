"""The seal, on both stores."""

import asyncio
import os
from contextlib import nullcontext

import pytest

from gateway.audit.events import Event
from gateway.audit.record import AttemptRecord, Finding, timestamp
from gateway.audit.runs import close_dead_runs
from gateway.audit.seal import format, removals
from gateway.audit.upkeep.deletion import Deleter
from gateway.audit.upkeep.erasure import Subject, erase
from gateway.audit.upkeep.retention import prune
from gateway.config.schema import Audit
from gateway.core.errors import UserError
from gateway.db.postgres.async_connection import AsyncConnection
from testbed.postgres import query
from tests.support.audit_log import record
from tests.support.own_verifier import verified_head
from tests.support.sealed_log import KEY, SealedLog
from tests.support.stores import AnyLog

OTHER_KEY = "another key, of thirty-two characters"


@pytest.fixture(params=["sqlite", "postgres"])
async def empty(request, tmp_path):
    is_sqlite = request.param == "sqlite"
    log = SealedLog(tmp_path / "gateway.db" if is_sqlite else request.getfixturevalue("postgres_url"))
    yield log
    await log.close()


@pytest.fixture
async def log(empty):
    await empty.open()
    await empty.seal()
    return empty


def rich(text="Hello", **fields):
    """With something in every table, and the values that the stores keep differently."""
    failed = AttemptRecord("cloud", "big", False, outcome="error", error="It failed", error_detail="said \0 no")
    served = AttemptRecord("gpu", "llama", True, outcome="ok", changes='["messages.name","top_k"]', cost=0.1 + 0.2)
    fields = {
        "attempts": [failed, served],
        "findings": (Finding("secrets", "email", "record", 0),),
        "end_user": "ann",
        "conversation_name": "talk",
        "user_agent": "nul \0 \\u0000 é",
        "response_digest": os.urandom(32),
        "cache_digest": text,
        "provider_ids": ((b"second", "gpu"), (b"first", "cloud"), (b"first", "gpu")),
        "team": "lab",
        "cost": 1e-7,
        "queue_ms": 0.0,
        "usage_estimated": False,
        "extra": {"tools": [{"type": "function"}], "seed": 1},
    } | fields
    return record("Shared \0", text, **fields)


def running(text="Hello", **fields):
    estimate = {"prompt_tokens": 7, "cost": 0.25, "cost_source": "file"}
    attempts = [AttemptRecord("gpu", "llama", True, changes='["messages.name"]', **estimate)]
    return rich(text, outcome="running", attempts=attempts, **fields)


def end(request):
    request.attempts[-1].outcome = request.outcome = "ok"


def event(kind="start"):
    return Event(timestamp(), kind, {"version": "1"})


async def fill(log):
    requests = [rich("First"), rich("Second", end_user="bob"), rich("Third", end_user="cy")]
    await log.write(*requests, events=[event(), event("stop")])
    await log.seal()
    return [request.id for request in requests]


ERASED = "UPDATE request SET content_missing = 'erased' WHERE seq = 2"
SLIPPED_IN = """
    INSERT INTO request (seq, id, run, started_at, node, endpoint, stream, outcome)
    VALUES ({}, 'req_slipped', 1, '2020-01-01 00:00:00.000000', 'test', '/', false, 'ok')
"""
# Each with what `verify` then says, where {1} is the second request's id.
CHANGES = {
    "UPDATE request SET cost = 2e-7 WHERE seq = 2": "{1} was changed",
    "UPDATE request SET started_at = '2020-01-01 00:00:00.000000' WHERE seq = 2": "{1} was changed",
    "UPDATE request SET response_digest = NULL WHERE seq = 2": "{1} was changed",
    "UPDATE request SET end_user = NULL WHERE seq = 2": "{1} was changed: its end_user",
    "UPDATE request SET conversation_id = 'talk' WHERE seq = 2": "{1} was changed: its end_user",
    "UPDATE provider_id SET upstream = 'gpu' WHERE request = 2": "{1} was changed: its end_user",
    "DELETE FROM provider_id WHERE request = 2": "{1} was changed: its end_user",
    "INSERT INTO provider_id VALUES (2, (SELECT mac FROM seal), 'gpu')": "{1} was changed: its end_user",
    "UPDATE reply SET cache_digest = 'First' WHERE request = 2": "{1} was changed: its content",
    ERASED: "{1} was changed: its content",
    "UPDATE attempt SET private = true WHERE request = 2": "{1} was changed",
    "UPDATE attempt SET changes = 'junk' WHERE request = 2": "{1} was changed",
    """UPDATE attempt SET changes = '["messages.x","top_k"]' WHERE request = 2 AND number = 2""": "{1} was changed",
    "DELETE FROM attempt WHERE request = 2 AND number = 1": "{1} was changed",
    "DELETE FROM finding WHERE request = 2": "{1} was changed",
    "UPDATE error_detail SET text = 'yes' WHERE request = 2": "{1} was changed: its content",
    "UPDATE reply SET json = '[]' WHERE request = 2": "{1} was changed: its content",
    "UPDATE body SET rest = '[]' WHERE request = 2": "{1} was changed: its content",
    "UPDATE body SET fields = '[1]' WHERE request = 2": "{1} was changed: its content",
    "UPDATE piece SET json = '1' WHERE json LIKE '%Shared%'": "{1} was changed: its content",
    f"{ERASED}; DELETE FROM body WHERE request = 2; DELETE FROM reply WHERE request = 2;"
    " UPDATE request_proof SET content_salt = NULL WHERE request = 2": "{1} was changed: its content was removed",
    "DELETE FROM request_proof WHERE request = 2": "{1} was changed",
    "DELETE FROM request WHERE seq = 2": "{1} was removed",
    "UPDATE request SET seq = 9 WHERE seq = 2": "{1} was removed, or moved",
    SLIPPED_IN.format(-5): "req_slipped was added",
    SLIPPED_IN.format(-(2**63)): "req_slipped was added",
    "UPDATE event SET detail = '[]' WHERE kind = 'stop'": "event stop at",
    "DELETE FROM event WHERE kind = 'stop'": "was removed",
    "INSERT INTO event (at, node, kind, detail) SELECT at, node, kind, detail FROM event": "was added",
    "DELETE FROM request WHERE seq = 2; DELETE FROM seal_link WHERE number = 2": "Link 2 of the chain was removed",
    "DELETE FROM seal_link WHERE number > 3": "Links 4 to 5 of the chain were removed",
    "UPDATE seal_link SET kind = 'deleted' WHERE number = 2": "Link 2 of the chain, for {1}, was changed",
    "DELETE FROM seal": "has no seal",
    "UPDATE seal SET state = state || ' '": "`seal` was changed",
}
TABLES = (
    "request", "attempt", "finding", "body", "reply", "piece", "error_detail", "event", "seal", "seal_link",
    "request_proof", "provider_id",
)  # fmt: skip


def change(log, statements):
    if log.is_postgres:
        query(log.location, f"DO $$ BEGIN {'; '.join(statements)}; END $$")
    else:
        for statement in "; ".join(statements).split(";"):
            log.change(statement)


async def test_verify_names_each_change(log):
    ids = await fill(log)
    head = await log.head()
    assert verified_head(log, KEY) == head
    change(log, [f"CREATE TABLE kept_{table} AS SELECT * FROM {table}" for table in TABLES])
    for statement, expected in CHANGES.items():
        change(log, [statement])
        assert expected.format(*ids) in await log.problems(), statement
        if not log.is_postgres:
            with pytest.raises((AssertionError, ValueError, AttributeError)):
                verified_head(log, KEY)
        change(log, [f"DELETE FROM {table}; INSERT INTO {table} SELECT * FROM kept_{table}" for table in TABLES])
    assert await log.head() == head


async def test_every_column_is_covered_or_known_not_to_be(log):
    def columns(table):
        listing = "SELECT column_name FROM information_schema.columns WHERE table_name = '{}'"
        listing = listing if log.is_postgres else "SELECT name FROM pragma_table_info('{}')"
        return {name for (name,) in log.query(listing.format(table))}

    bookkeeping = {"seq", "run", "batch", "ended_in", "corrected_in", "user_budgets", "last_piece", "holds_erased"}
    assert columns("request") - bookkeeping == {*format.REQUEST_COLUMNS, *format.SENDER_COLUMNS, "content_missing"}
    assert columns("attempt") == {"request", *format.ATTEMPT_COLUMNS}
    assert columns("finding") == {"request", *format.FINDING_COLUMNS}
    assert columns("tool_call") == {"request", *format.TOOL_CALL_COLUMNS}
    assert columns("reply") == {"request", "json", "cache_digest"}
    assert columns("provider_id") == {"request", "digest", "upstream"}


async def test_only_authentic_rows_join_the_chain(log):
    changed, honest = rich(), rich()
    await log.write(changed, honest, events=[event()])
    await log.intact(unsealed=3)
    log.change("UPDATE request SET model = 'other' WHERE seq = 1")
    log.change(SLIPPED_IN.format(0))
    log.change("INSERT INTO event (at, node, kind, detail) SELECT at, node, kind, detail FROM event")
    log.change("INSERT INTO event_tag SELECT event + 1, tag FROM event_tag")
    await log.close()
    await log.open()
    await log.seal()
    assert log.query("SELECT kind, target FROM seal_link ORDER BY number") == [("request", 2), ("event", 1)]
    problems = await log.problems()
    assert changed.id in problems and "req_slipped" in problems and "event start" in problems
    assert honest.id not in problems


async def test_an_interrupted_request_is_sealed_only_if_it_was_authentic(log):
    honest, changed = running(), running()
    await log.write(honest, changed)
    await log.seal()
    await log.intact(unsealed=2)
    log.change("UPDATE attempt SET cost = 0 WHERE request = 2")
    await log.close()
    await log.open()
    await log.seal()
    assert log.query("SELECT outcome, cost_source FROM request") == [("interrupted", "file")] * 2
    assert log.query("SELECT name FROM seal_link") == [(honest.id,)]
    problems = await log.problems()
    assert changed.id in problems and honest.id not in problems


async def test_a_corrected_end_is_sealed_again_and_cannot_be_taken_back(log):
    request = running()
    await log.write(request)
    end(request)
    await log.write(request)
    log.change("CREATE TABLE first_proof AS SELECT * FROM request_proof")
    await log.seal()
    head = await log.head()
    request.outcome, request.error, request.error_detail = "cancelled", "The client left", "late"
    await log.write(request)
    await log.intact(unsealed=1)
    await log.seal()
    assert "corrected after it was sealed: 1 request" in await log.intact("--head", head)
    undo = "UPDATE request SET outcome = 'ok', error = NULL; DELETE FROM error_detail; DELETE FROM request_proof"
    change(log, [undo, "INSERT INTO request_proof SELECT * FROM first_proof"])
    await log.seal()
    assert request.id in await log.problems()


async def test_two_gateways_share_a_history_and_a_frozen_ones_true_end_joins_it(postgres_url):
    frozen, other = await SealedLog(postgres_url).open("a"), await SealedLog(postgres_url).open("b")
    request = running()
    await frozen.write(request)
    await other.write(*[rich() for _ in range(20)])
    other.change(f"SELECT end_run({frozen.committer.lease.id})")
    await asyncio.gather(frozen.seal(), other.seal())
    await other.intact()
    await frozen.write(request)
    await other.intact(unsealed=1)
    end(request)
    await frozen.write(request)
    await other.seal()
    assert "21 requests" in await other.intact()
    await frozen.close()
    await other.close()


async def test_earlier_rows_are_sealed_once_gateways_without_the_key_have_stopped(empty):
    keyless, unfinished = await SealedLog(empty.location).open(key=None), running()
    await keyless.write(rich(), rich(end_user="bob"), running(), unfinished, events=[event()])
    await keyless.maintain(erase, Subject("user", "bob"), "test", 1)
    assert keyless.query("SELECT count(*) FROM request_proof") == [(0,)]
    log = await empty.open()
    await log.write(rich())
    await log.seal()
    assert "not all sealed yet" in await log.problems()
    end(unfinished)
    await keyless.write(unfinished, events=[event("stop")])
    await keyless.close()
    await log.seal()
    await log.maintain(close_dead_runs)
    await log.seal()
    assert "taken as found: 4 requests" in await log.intact()
    for key, refusal in ((None, "needs its key"), (OTHER_KEY, "another key")):
        with pytest.raises(UserError, match=refusal):
            await SealedLog(log.location).open(key=key)


async def test_a_head_shows_a_log_that_was_cut_or_sealed_anew(log):
    await fill(log)
    log.change("CREATE TABLE old_seal AS SELECT * FROM seal")
    await log.write(rich())
    await log.seal()
    head = await log.head()
    cut = "DELETE FROM request WHERE seq = 4; DELETE FROM seal_link WHERE number > 5; DELETE FROM seal"
    change(log, [cut, "INSERT INTO seal SELECT * FROM old_seal"])
    await log.intact()
    assert "not part of the chain" in await log.problems("--head", head)
    await log.close()
    change(log, ["DELETE FROM seal; DELETE FROM seal_link"])
    await log.open()
    await log.seal()
    assert "not part of the chain" in await log.problems("--head", head)
    assert "A head is" in await log.problems("--head", "junk")


async def test_erasure_is_sealed_and_deletes_the_salts(log):
    await fill(log)
    head, unfinished = await log.head(), running("Secret")
    await log.write(unfinished, rich("Not sealed yet"))
    erase = "erase", "--user", "ann", "--yes"
    for key, refusal in (("", "needs its key"), (OTHER_KEY, "another key")):
        assert refusal in (await log.run(*erase, env=os.environ | {"GATEWAY_SEAL_KEY": key}, succeeds=False)).stderr
    await log.intact(unsealed=2)
    assert log.query("SELECT count(*) FROM request WHERE end_user = 'ann'") == [(3,)]
    await log.run(*erase, env=os.environ | {"GATEWAY_SEAL_KEY": KEY})
    await log.intact(unsealed=1)  # the command has sealed all but the running one
    end(unfinished)
    await log.write(unfinished)
    await log.seal()
    assert "Erased: 3 requests" in await log.intact("--head", head)
    assert verified_head(log, KEY) == await log.head()
    salted = "SELECT request FROM request_proof WHERE sender_salt IS NOT NULL OR content_salt IS NOT NULL ORDER BY 1"
    assert log.query(salted) == [(2,), (3,)]
    change(
        log, ["UPDATE request SET end_user = 'eve' WHERE seq = 1; INSERT INTO reply (request, json) VALUES (4, '[]')"]
    )
    assert len((await log.problems()).splitlines()) == 2


async def test_a_request_without_content_that_is_erased_while_it_runs_keeps_no_ids(log):
    request = running()
    request.body, request.keeps_content, request.content_missing = None, False, "not_kept"
    await log.write(request)
    await log.maintain(erase, Subject("user", "ann"), "test", 1)
    end(request)
    await log.write(request)
    await log.seal()
    assert log.query("SELECT count(*) FROM provider_id") == [(0,)]
    await log.intact()
    log.change("INSERT INTO provider_id VALUES (1, (SELECT mac FROM seal), 'gpu')")
    assert "although it was erased" in await log.problems()


async def test_retention_keeps_the_chain_short_and_hides_nothing(log, monkeypatch):
    monkeypatch.setattr(removals, "KEPT_LINKS", 0)
    await log.write(events=[event()])
    await log.seal()
    first_head = await log.head()
    await log.write(*[rich(days_ago=40) for _ in range(30)])
    await log.write(rich(days_ago=20), backdated := rich(days_ago=15), rich())
    await log.seal()
    head = await log.head()
    assert (await log.maintain(prune, Audit(keep_days=30, keep_bodies_days=18), "test"))[:2] == (30, 1)
    assert "Without their content, by retention: 1 request" in await log.intact("--head", head)
    assert verified_head(log, KEY) == await log.head()
    assert "cannot be checked" in await log.problems("--head", first_head)
    log.change(f"UPDATE request SET started_at = '2020-01-01 00:00:00.000000' WHERE id = '{backdated.id}'")
    assert (await log.maintain(prune, Audit(keep_days=1e-9), "test"))[:2] == (3, 0)
    assert await log.problems() == f"The request {backdated.id} was removed, or moved from its place.\n"
    assert log.query("SELECT count(*) FROM seal_link WHERE kind <> 'event'") == [(1,)]


async def test_reseal_changes_the_key_but_only_of_an_intact_log(log):
    await fill(log)
    assert "Stop it first" in (await log.command("reseal"))[1]
    await log.close()
    assert (await log.command("reseal", new_key=OTHER_KEY))[0] == 0
    assert "3 requests and 3 events" in await log.intact(key=OTHER_KEY)
    assert "another key" in await log.problems()
    log.change("UPDATE request SET cost = 5")
    assert (await log.command("reseal", key=OTHER_KEY, new_key=KEY))[0] == 1
    assert (await log.command("reseal", "--force", key=OTHER_KEY, new_key=KEY))[0] == 0
    await log.intact()
    assert (await log.command("reseal", "--off"))[0] == 0
    await log.open(key=None)


async def test_copies_and_added_columns_keep_the_head(tmp_path, postgres_url):
    log = await SealedLog(tmp_path / "gateway.db").open()
    await fill(log)
    await log.maintain(erase, Subject("user", "bob"), "test", 1)
    head = await log.head()
    await log.write(running())
    await log.close()
    assert (await log.command("backup", tmp_path / "copy.db", key=None))[0] == 0
    backup = SealedLog(tmp_path / "copy.db")
    backup.change("ALTER TABLE request ADD COLUMN later TEXT")
    await backup.intact("--head", head, unsealed=1)
    assert "needs its key" in (await log.command("copy-log", postgres_url, key=None))[1]
    assert (await log.command("copy-log", postgres_url))[0] == 0
    copied = await SealedLog(postgres_url).open()
    await copied.write(rich(), events=[event()])
    await copied.seal()
    assert "5 requests" in await copied.intact("--head", head)
    await copied.close()


async def test_a_copy_gives_no_new_request_the_number_of_a_deleted_one(tmp_path, postgres_url):
    log = await SealedLog(tmp_path / "gateway.db").open()
    await log.write(rich(days_ago=40), rich(days_ago=40))
    await log.seal()
    await log.close()
    assert (await log.maintain(prune, Audit(keep_days=30), "test"))[:2] == (2, 0)
    assert (await log.command("copy-log", postgres_url))[0] == 0
    copied = await SealedLog(postgres_url).open()
    await copied.write(rich())
    await copied.seal()
    await copied.close()
    assert "1 request and" in await copied.intact()


@pytest.mark.parametrize("key", [KEY, None])
async def test_an_erasure_notices_a_seal_that_began_after_it(empty, key, monkeypatch):
    await empty.open(key=None)
    await empty.write(rich())
    await empty.close()
    batches, loop = Deleter.batches_of_requests, asyncio.get_running_loop()

    async def switch_on():
        await empty.open()
        await empty.seal()

    def batches_once_sealed(*arguments, **options):
        monkeypatch.setattr(Deleter, "batches_of_requests", batches)
        asyncio.run_coroutine_threadsafe(switch_on(), loop).result()
        return batches(*arguments, **options)

    monkeypatch.setattr(Deleter, "batches_of_requests", batches_once_sealed)
    with nullcontext() if key else pytest.raises(UserError, match="needs its key"):
        await AnyLog(empty.location).maintain(erase, Subject("user", "ann"), "test", 1, key)
    assert ("Erased: 1 request" in await empty.intact()) == bool(key)


async def test_a_first_write_whose_answer_was_lost_is_repeated_with_its_body(postgres_url, monkeypatch):
    log, request = await SealedLog(postgres_url).open(), rich(outcome="running", attempts=[])
    await log.seal()
    fetch_row = AsyncConnection.fetch_row

    async def lose_the_answer(link, query, *values, **options):
        row = await fetch_row(link, query, *values, **options)
        if "write_batch" in query and request.outcome == "running":
            request.outcome, request.body = "cancelled", None  # as past the quota for refused requests
            raise ConnectionResetError
        return row

    monkeypatch.setattr(AsyncConnection, "fetch_row", lose_the_answer)
    await log.write(request)
    await log.seal()
    await log.close()
    assert log.query("SELECT outcome FROM request JOIN body ON body.request = seq") == [("cancelled",)]
    await log.intact()


def test_the_seal_still_covers_the_released_columns():
    at_start = "client_request_id endpoint id key_name model node outcome response_digest started_at stream team"
    at_end = """
        cached_tokens completion_tokens cost duration_ms error finish_reason first_token_ms prompt_tokens queue_ms
        status upstream upstream_model usage_estimated waited_for
    """
    of_attempt = """
        changes cost duration_ms error error_code number outcome private prompt_tokens resumed_at started_at status
        upstream upstream_model upstream_request_id
    """
    assert {*at_start.split(), "user_agent"} <= set(format.REQUEST_COLUMNS) - format.END_COLUMNS
    assert set(at_end.split()) <= set(format.REQUEST_COLUMNS) & format.END_COLUMNS
    assert set(of_attempt.split()) <= set(format.ATTEMPT_COLUMNS)
    assert format.SENDER_COLUMNS == ("end_user", "client_ip", "conversation_id")
    for columns in (format.REQUEST_COLUMNS, format.ATTEMPT_COLUMNS, format.FINDING_COLUMNS):
        assert list(columns) == sorted(columns)
