"""Folding, highlighting and the filters, on random text of awkward characters."""

import asyncio
import random
import time
from contextlib import closing, suppress

import pytest

from gateway.audit.search import building, folding
from gateway.audit.search.folding import fold, spans
from gateway.audit.search.signature import as_bytes, filter_of, rows_for
from gateway.audit.upkeep import chores
from gateway.config.schema import Audit
from gateway.db.pool import Pool
from tests.support.audit_log import Log, record

AWKWARD = [*"aeIi sS'.\n\tßİ\u0131Σς合\u00a0\u0301\u0307\u2019\u00ad\ufb01\uff21\u00a8\u1100\u1161\uff76\uff9e", "  "]


@pytest.mark.parametrize(
    "text, wanted, expected",
    [
        ("Straße und STRASSE", "strasse", ["Straße", "STRASSE"]),
        ("Maße", "mas", ["Maß"]),
        ("A re\u0301sume\u0301 here", "RÉSUMÉ", ["re\u0301sume\u0301"]),
        ("x" * 60 + " refund \n\t policy  now", "Refund Policy ", ["refund \n\t policy"]),
        ("İİ don\u2019t", "don't", ["don\u2019t"]),
        ("a.b", ".", ["."]),
        ("Anything", " ", []),
    ],
)
def test_spans_are_in_the_original_spelling(text, wanted, expected):
    assert [text[start:end] for start, end in spans(text, wanted)] == expected


def test_whatever_a_search_matches_has_a_span_that_holds_it():
    chance = random.Random(0)
    for _ in range(400):
        text = "".join(chance.choices(AWKWARD, k=chance.randrange(1, 200)))
        start = chance.randrange(len(text))
        needle = fold(text[start : start + chance.randrange(1, 9)])
        found = list(spans(text, needle))
        assert bool(found) == bool(needle and needle in fold(text))
        assert all(fold(needle) in fold(text[start:end]) for start, end in found[:1]), (text, needle)


def test_a_long_text_is_folded_in_blocks_to_the_same_result(monkeypatch):
    text = "".join(random.Random(0).choices(AWKWARD, k=30_000)) + " " * 5000 + "end "
    in_blocks = fold(text)
    monkeypatch.setattr(folding, "_LONGEST_AT_ONCE", len(text))
    assert in_blocks == fold(text)


def test_a_filter_has_the_bits_of_every_part_of_its_text():
    chance = random.Random(0)
    for segment in range(250, 260):
        text = fold("".join(chance.choices(AWKWARD + [" "] * (segment % 2 * 10), k=60)))
        bits = filter_of(as_bytes(text), segment)
        for part in [text[start : start + length] for start in range(len(text)) for length in (3, 4, 11)]:
            assert all(bits[row] for row in rows_for(part, segment))


def test_a_search_asks_for_the_bits_that_stored_indexes_have():
    assert [sum(rows_for("où est mon remboursement?", segment)) for segment in (1, 300)] == [3342542, 3566389]


def test_a_filter_rules_out_a_phrase_whose_words_it_has():
    bits = filter_of(b"our refund is late, and the policy says so", 1)
    assert not all(bits[row] for row in rows_for("refund policy", 1))


async def test_indexing_waits_while_the_process_is_busy_and_then_catches_up(tmp_path, monkeypatch):
    monkeypatch.setattr(chores, "_QUIET_CHECK_SECONDS", 0.01)
    monkeypatch.setattr(building, "_DUE_REQUESTS", 1)
    with closing(Log(tmp_path)) as log:
        log.write(record("Hello"))
        pool = Pool(log.path)
        with monkeypatch.context() as busy:
            busy.setattr(time, "process_time", time.monotonic)
            task = asyncio.create_task(chores._keep_indexed(pool, Audit))
            await asyncio.sleep(0.3)
            assert log.query("SELECT state FROM search_segment") == []
        async with asyncio.timeout(20):
            while log.query("SELECT state FROM search_segment") != [("whole",)]:
                await asyncio.sleep(0.02)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        await pool.close()


async def test_nothing_is_indexed_until_the_index_is_switched_on(tmp_path, monkeypatch):
    monkeypatch.setattr(chores, "_QUIET_CHECKS", 0)
    monkeypatch.setattr(chores, "_REST_SECONDS", 0.01)
    monkeypatch.setattr(building, "_DUE_REQUESTS", 1)
    with closing(Log(tmp_path)) as log:
        log.write(record("Hello"))
        pool, settings = Pool(log.path), [Audit(search_index=False)]
        task = asyncio.create_task(chores._keep_indexed(pool, lambda: settings[-1]))
        await asyncio.sleep(0.3)
        assert log.query("SELECT state FROM search_segment") == []
        settings.append(Audit())
        async with asyncio.timeout(20):
            while log.query("SELECT state FROM search_segment") != [("whole",)]:
                await asyncio.sleep(0.02)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        await pool.close()


def test_indexing_that_has_begun_is_put_off_and_gives_up_its_claim(tmp_path, monkeypatch):
    monkeypatch.setattr(building, "_DUE_REQUESTS", 1)
    monkeypatch.setattr(building, "_WINDOW_SECONDS", 0)
    monkeypatch.setattr(time, "process_time", lambda: 3 * time.monotonic())
    with closing(Log(tmp_path)) as log:
        log.write(record("Hello " * 9000))
        log.maintain(building.catch_up_while_idle, 0.6, lambda: False)
        assert log.query("SELECT state FROM search_segment") == [("stale",)]
