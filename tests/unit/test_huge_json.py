import asyncio
import json
import random
import threading

import pytest

from gateway.core import huge_json
from gateway.core.huge_json import ThreadPacer, dumps_in_slices, json_slices, loads_in_slices
from gateway.core.jsonio import UNREADABLE, dumps
from gateway.core.pacing import in_thread_to_its_end, join_with_pauses
from gateway.core.usage import estimate_tokens


@pytest.fixture(autouse=True)
def without_pauses(monkeypatch):
    monkeypatch.setattr(ThreadPacer, "sleep", lambda self: None)


def made_up(rng, depth=0):
    text = "".join(rng.choices('\\\\""/u0\n\0[{é中\N{GRINNING FACE}', k=rng.randrange(30)))
    if depth == 4 or rng.random() < 0.3:
        return rng.choice([text, text, 2**70, 1.5, None, True])
    items = [made_up(rng, depth + 1) for _ in range(rng.randrange(4))]
    return items if rng.random() < 0.5 else {f"{text}{number}": item for number, item in enumerate(items)}


async def test_slices_give_what_one_call_would_wherever_they_are_cut(monkeypatch):
    rng = random.Random(1)
    for _ in range(500):
        value = made_up(rng)
        monkeypatch.setattr(huge_json, "_SLICE_LENGTH", rng.choice([1, 2, 3, 7, 13]))
        sent = json.dumps(value, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        assert dumps(loads_in_slices(f" {sent}\n".encode())) == dumps(value)
        assert dumps_in_slices(value, ThreadPacer()) == await join_with_pauses(json_slices(value)) == dumps(value)


@pytest.mark.parametrize("fault", [rb"\ud83d", rb"\ude00", rb"\x", b"\xff", b"\xe4\xb8", b"\n", b'"'])
def test_a_fault_is_found_wherever_it_lies(monkeypatch, fault):
    monkeypatch.setattr(huge_json, "_SLICE_LENGTH", 5)
    for place in range(21):
        with pytest.raises(UNREADABLE):
            loads_in_slices(b'{"a": ["%b"]}' % (b"a" * place + fault + b"a" * (20 - place)))


def test_a_huge_text_is_estimated_nearly_as_if_it_were_encoded():
    text = "Grüße aus 東京 \N{GRINNING FACE}\n" * 400_000
    assert estimate_tokens(text) == pytest.approx(len(text.encode()) / 4, rel=0.01)


async def test_a_cancelled_request_waits_for_the_step_that_changes_it():
    has_begun, may_end, changes = threading.Event(), threading.Event(), []

    def step():
        has_begun.set()
        may_end.wait(10)
        changes.append("made")

    begun, queued = (asyncio.create_task(in_thread_to_its_end(step)) for _ in range(2))
    await asyncio.to_thread(has_begun.wait)
    for _ in range(2):
        begun.cancel(), queued.cancel()
        await asyncio.sleep(0.02)
    assert queued.cancelled() and not begun.done()
    may_end.set()
    await asyncio.wait([begun])
    assert begun.cancelled() and changes == ["made"]
