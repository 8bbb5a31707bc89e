"""Search finds the same on both stores, with the index and without it."""

import asyncio
import base64
import itertools
import json
import random
import re
import sqlite3
from contextlib import closing

import pytest

from gateway.audit.body import Body
from gateway.audit.reading.filters import Filters
from gateway.audit.reading.requests import request_page
from gateway.audit.record import AttemptRecord, Record
from gateway.audit.search import building, finding
from gateway.audit.search.folding import fold
from gateway.audit.search.matches import Match, find_matches
from gateway.audit.upkeep.erasure import Subject, erase
from gateway.audit.upkeep.retention import prune
from gateway.config.schema import Audit
from testbed.harness import ROOT
from tests.support.audit_log import bytes_on_disk, record
from tests.support.stores import AnyLog

IMAGE = base64.b64encode(random.Random(0).randbytes(600)).decode()


@pytest.fixture(params=["sqlite", "postgres"])
async def log(request, tmp_path, postgres, monkeypatch):
    monkeypatch.setattr(finding, "_FEW_REQUESTS", 0)  # so that even a small log is searched through its index
    opened = await AnyLog(tmp_path / "gateway.db" if request.param == "sqlite" else postgres.create_database()).open()
    yield opened
    await opened.close()


async def found(log, text, limit=1000, **filters):
    """Oldest first."""
    return [row["id"] for row in reversed((await log.read(request_page, Filters(text=text, **filters), limit)).rows)]


async def matches(log, ids, text):
    return await log.read(find_matches, ids, text)


def segments(log):
    return log.query("SELECT first_request, last_request, state FROM search_segment ORDER BY 1")


def with_dropped_part():
    """As a Responses request is logged: `input` has an item that its messages lack."""
    shell_call = {"type": "local_shell_call", "action": {"command": ["rm", "-rf", "/srv/ledger"]}}
    sent = {"model": "chat", "input": [{"role": "user", "content": "Tidy"}, shell_call], "instructions": "Be terse"}
    logged = record()
    logged.body = Body(sent, ("input",))
    logged.body.set_conversation(sent["input"][:1], sent)
    return logged


async def test_what_is_found(log):
    attempt = AttemptRecord("gpu", "llama", True, error="Answered 400", error_detail="no such adapter")
    attempt.upstream_request_id = "up-7731"
    images = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{IMAGE}"}},
        {"type": "document", "source": {"type": "base64", "data": IMAGE}, "title": "Floor plan"},
    ]
    tool_use = {"type": "server_tool_use", "input": {"id": "cust-88", "data": "hunter2"}}
    names = "\n".join(f"patient_{number}" for number in range(40))
    logged = {
        "accents": record("My re\u0301sume\u0301"),
        "german": record("Die Straße", reply="\uff26\uff55ll \ufb01le"),
        "quotes": record("I don\u2019t say \u201cnever\u201d"),
        "spaces": record("refund\n  policy\u00a0today"),
        "turkish": record("İSTANBUL \u0131ş\u0131k"),
        "greek": record("οδός ΚΟΣΜΟΣ"),
        "chinese": record("我们的合同很长"),
        "images": record({"role": "user", "content": images}),
        "error": record("x", outcome="failed", error="All failed", error_detail="over quota", attempts=[attempt]),
        "bodiless": Record("/v1/messages", outcome="rejected", error="No key", client_request_id="trace-5150"),
        "dropped": with_dropped_part(),
        "tool": record({"role": "assistant", "content": [tool_use]}),
        "escaped": record({"role": "tool", "content": json.dumps({"city": "Zürich"})}),
        "nested": record({"role": "tool", "content": json.dumps({"body": json.dumps({"town": "Malmö"})})}),
        "schema": record("x", extra={"tools": [{"properties": {"id": {"description": "A passport number"}}}]}),
        "list": record({"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": names}}]}),
        "variables": record("x", extra={"chat_template_kwargs": {"role": "surgeon"}}),
        "cited": record("x"),
        "large": record("lorem " * 9000 + "sentinel\0end"),
    }
    logged["cited"].reply_json = b'{"choices": [], "citations": ["https://wiki.example/leave"]}'
    await log.write(*logged.values())
    expected = {
        "RÉSUMÉ": "accents", "STRASSE": "german", "full FILE": "german", "don't": "quotes", '"never"': "quotes",
        " refund policy today ": "spaces", "istanbul": "turkish", "IŞIK": "turkish", "ΟΔΌΣ": "greek",
        "κοσμος": "greek", "ΚΟΣ": "greek", "合同": "chinese", "同": "chinese", "floor plan": "images",
        IMAGE[100:112]: None, "failed: over quota": "error", "no such adapter": "error", "up-7731": "error",
        "no key": "bodiless", "trace-5150": "bodiless", logged["greek"].id: "greek", "/srv/ledger": "dropped",
        "be terse": "dropped", "cust-88": "tool", "hunter2": "tool", "zürich": "escaped", "m sentinel\0e": "large",
        "zü": "escaped", "content": None, "assistant": None, "%": None, "policy refund": None, "\ud800x": None,
        "malmö": "nested", "passport": "schema", "patient_7": "list", "surgeon": "variables", "wiki.example": "cited",
    }  # fmt: skip
    for _ in ("read", "indexed"):
        actual = {text: await found(log, text) for text in expected}
        assert actual == {text: [logged[name].id] if name else [] for text, name in expected.items()}
        await log.index()
    assert segments(log) == [(0, len(logged), "whole")]


async def test_a_match_says_where_and_keeps_the_spelling(log):
    logged = [
        record("STRASSE", "Hi", "x" * 99 + " in der\nStraße 5"),
        record("Where?", reply="Hauptstraße"),
        record("x", outcome="failed", error="Refused", error_detail="strasse"),
        record("x", client_request_id="strasse-1"),
        record("x", extra={"tools": [{"description": "A Strasse"}]}),
        record(r"C:\new\strasse"),
        record(json.dumps({"to": "A\nStraße"})),
        record("Nothing"),
    ]
    await log.write(*logged)
    assert await matches(log, [each.id for each in logged] + ["req_none"], "strasse") == {
        logged[0].id: Match("message", 2, "…" + "x" * 52 + " in der ", "Straße", " 5"),
        logged[1].id: Match("reply", None, "Haupt", "straße", ""),
        logged[2].id: Match("error", None, "Refused: ", "strasse", ""),
        logged[3].id: Match("id", None, "", "strasse", "-1"),
        logged[4].id: Match("request", None, "A ", "Strasse", ""),
        logged[5].id: Match("message", 0, "C:\\new\\", "strasse", ""),
        logged[6].id: Match("message", 0, '{"to": "A ', "Straße", '"}'),
    }


async def test_random_conversations_are_found_exactly_through_erasure_and_retention(log, monkeypatch):
    monkeypatch.setattr(building, "_MOST_REQUESTS", 25)
    monkeypatch.setattr(building, "SLOT_BYTES", 150)
    monkeypatch.setattr(building, "_BYTES_PER_READ", 2000)
    chance = random.Random(1)
    words = ["".join(chance.choices("abcdeßİ合", k=5)) for _ in range(300)]
    histories = {f"u{n}": ["Shared rules"] for n in range(6)}
    said, times = {}, {}

    async def talk(count, **fields):
        records = []
        for _ in range(count):
            user = chance.choice(list(histories)[: 6 if len(said) < 40 else 4])
            question, answer = (" ".join(chance.choices(words, k=chance.choice([2, 2, 40]))) for _ in "qa")
            texts = histories[user] = [*histories[user][: chance.choice([1, 9, 9, 9])], question]
            records.append(record(*texts, reply=answer, end_user=user, **fields))
            said[records[-1].id] = (user, [*texts, answer], fields)
            times[records[-1].id] = records[-1].started_at
        await log.write(*records)

    async def check():
        phrases = [chance.choice(each[1])[3:90] for each in chance.sample(list(said.values()), 2)]
        middle = chance.choice(list(said))
        for text in ["shared rules", *chance.sample(words, 2), *phrases]:
            expected = [id for id, (_, texts, _) in said.items() if any(fold(text) in fold(each) for each in texts)]
            assert await found(log, text) == expected
            assert await found(log, text, until=times[middle]) == [id for id in expected if times[id] < times[middle]]
            assert await found(log, text, 3, user="u1") == [id for id in expected if said[id][0] == "u1"][-3:]

    await talk(40, days_ago=9)
    await talk(80)
    await log.index()
    await talk(10)
    await check()
    await log.maintain(erase, Subject("user", "u5"), "test", 5)
    said = {id: each for id, each in said.items() if each[0] != "u5"}
    await check()
    await log.index()
    await check()
    await log.maintain(prune, Audit(keep_days=5), "test")
    said = {id: each for id, each in said.items() if not each[2]}
    await check()
    await talk(30)
    await log.index()
    await check()
    assert log.query("SELECT count(*) FROM messages") == [(sum(len(texts) - 1 for _, texts, _ in said.values()),)]


async def test_a_rare_word_is_found_without_reading_the_rest(log, monkeypatch):
    noise = random.Random(0)
    first = await log.add("zeppelin")
    await log.write(*(record(noise.randbytes(300).hex(), reply=noise.randbytes(9).hex() + "é") for _ in range(600)))
    again = await log.add("zeppelin", "And?")
    await log.index()
    read, says = [], finding.says
    monkeypatch.setattr(finding, "says", lambda *arguments: read.append(1) or says(*arguments))
    assert await found(log, "Zeppelin") == await found(log, "zep") == [first.id, again.id]
    assert len(read) < 200


async def test_what_a_request_gains_after_it_was_indexed_is_found(log):
    running, ended = await log.add("a", outcome="running", reply="Late reply"), await log.add("b")
    await log.index()
    running.outcome = "ok"
    ended.outcome, ended.error = "cancelled", "The client left"
    await log.write(running, ended)
    assert (await found(log, "late reply"), await found(log, "client left")) == ([running.id], [ended.id])


async def test_the_newest_requests_wait_until_there_are_enough_and_they_have_ended(log, monkeypatch):
    monkeypatch.setattr(building, "_DUE_BYTES", 1000)
    await log.add("Short")
    await log.index(is_eager=False)
    assert segments(log) == []
    await log.write(record("Long " * 300), record("Running", outcome="running"), record("Later " * 300))
    await log.index(is_eager=False)
    assert segments(log) == [(0, 2, "whole")]


async def test_an_erasure_voids_a_segment_that_is_being_built_and_others_keep_out(log):
    await log.write(record("SECRET " * 3000, end_user="ann"), record("Kept"))
    loop, seen = asyncio.get_running_loop(), []

    def interfere():
        if not seen:
            asyncio.run_coroutine_threadsafe(log.index(), loop).result()
            seen.append(segments(log))
            erase = log.run("erase", "--user", "ann", "--yes")
            asyncio.run_coroutine_threadsafe(erase, loop).result()

    await log.index(breathe=interfere)
    assert seen == [[(0, 2, "building")]] and segments(log) == [(0, 2, "whole")]
    assert log.query("SELECT count(*) FROM search_slot") == log.query("SELECT count(*) FROM search_piece") == [(1,)]


@pytest.mark.parametrize("writes", [1, 3])
async def test_an_erasure_between_a_segments_writes_leaves_none_of_them(log, monkeypatch, writes):
    await log.write(record("SECRET " * 3000, end_user="ann"), record("Kept"))
    loop, under_claim, begun = asyncio.get_running_loop(), building._under_claim, itertools.count()

    def interfere(*arguments, **options):
        if next(begun) == writes:
            asyncio.run_coroutine_threadsafe(log.run("erase", "--user", "ann", "--yes"), loop).result()
        return under_claim(*arguments, **options)

    monkeypatch.setattr(building, "_under_claim", interfere)
    await log.index()
    assert segments(log) == [(0, 2, "whole")] and len(await found(log, "kept")) == 1
    for table in ("search_shelf", "search_slot", "search_piece", "search_use"):
        assert log.query(f"SELECT DISTINCT segment FROM {table}") == log.query("SELECT id FROM search_segment")


async def test_the_claim_of_a_dead_gateway_runs_out(log):
    await log.add("Hello")
    log.change("INSERT INTO search_segment (first_request, last_request, state, claimed_at)"
               " VALUES (0, 1, 'building', '2020-01-01 00:00:00')")  # fmt: skip
    await log.index()
    assert segments(log) == [(0, 1, "whole")]


async def test_the_documented_query_names_who_asked(log):
    (query,) = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/guides/search.md").read_text(), re.DOTALL)
    await log.write(
        record("A Refund, please", end_user="ann"),
        record("A Refund, please", {"role": "assistant", "content": "No refund"}, "Why?", end_user="ann"),
        record("Hello", end_user="bob"),
    )
    assert await log.rows("sql", query) == [{"key_name": "app", "end_user": "ann", "text": "A Refund, please"}]


async def test_a_released_gateway_that_deletes_and_reuses_a_piece_id_leaves_search_true(tmp_path, monkeypatch):
    monkeypatch.setattr(finding, "_FEW_REQUESTS", 0)
    log = await AnyLog(tmp_path / "gateway.db").open()
    await log.write(record("Kept"), record("Old words"))
    await log.index()
    log.change("DELETE FROM body WHERE request = 2")
    log.change("DELETE FROM piece WHERE id = 2")
    new = await log.add("New words")
    assert log.query("SELECT max(id) FROM piece") == [(2,)]
    for _ in ("stale", "rebuilt"):
        assert (await found(log, "new words"), await found(log, "old words")) == ([new.id], [])
        await log.index()
    await log.close()


async def test_erasure_leaves_no_filter_on_disk_and_copies_can_be_searched(tmp_path, postgres_url, monkeypatch):
    monkeypatch.setattr(finding, "_FEW_REQUESTS", 0)
    log = await AnyLog(tmp_path / "gateway.db").open()
    await log.add(IMAGE * 2 + " ".join(map(str, range(3000))), end_user="ann")
    kept = await log.add("Kept", end_user="bob")
    await log.index()
    with closing(sqlite3.connect(log.location)) as connection:
        marks = [bits[100:300] for (bits,) in connection.execute("SELECT bits FROM search_shelf")]
    assert any(mark in bytes_on_disk(log.location) for mark in marks[:3])
    await log.run("erase", "--user", "ann", "--yes")
    on_disk = bytes_on_disk(log.location)
    assert not any(mark in on_disk for mark in marks)
    await log.index()
    await log.close()
    await log.run("backup", tmp_path / "copy.db")
    await log.run("copy-log", postgres_url)
    for copy in (AnyLog(tmp_path / "copy.db"), AnyLog(postgres_url)):
        await copy.index()
        assert await found(copy, "kept") == [kept.id] and segments(copy) == [(0, 2, "whole")]
