import random
from contextlib import closing

import pytest

from bench.log_size import measure
from gateway.audit.reading.filters import Filters
from gateway.audit.reading.requests import request_detail, request_page
from gateway.audit.reading.times import parse_time
from gateway.audit.reading.usage import report
from gateway.db import connect
from testbed.scripted import completion, reply
from tests.support.audit_log import Log, record


async def test_a_conversation_of_200_turns_takes_under_4_mb(start_gateway, scripted):
    noise = random.Random(0)
    answers = [noise.randbytes(1024).hex() for _ in range(200)]
    upstream = await scripted(*(reply(completion({"content": answer})) for answer in answers))
    gateway = await start_gateway(upstream.config())
    messages = []
    for _ in answers:
        messages.append({"role": "user", "content": noise.randbytes(1024).hex()})
        last = await gateway.chat(messages=messages)
        messages.append({"role": "assistant", "content": last.text})
        upstream.requests.clear()
    await gateway.stop()

    assert sum(file.stat().st_size for file in gateway.folder.glob("gateway.db*")) < 4e6
    stored = gateway.sql("SELECT text FROM messages WHERE request_id = ? ORDER BY position", last.id)
    assert [row["text"] for row in stored] == [message["content"] for message in messages[:-1]]


@pytest.mark.parametrize(
    "ask",
    [
        lambda db, id: request_detail(db, id),
        lambda db, id: request_page(db, Filters(), 50),
        lambda db, id: request_page(db, Filters(key="app", since=parse_time("1d")), 50),
        lambda db, id: report(db, Filters(since=parse_time("1d")), ["model"]).groups,
    ],
)
def test_the_work_does_not_grow_with_the_log(tmp_path, ask):
    """Counted in SQLite's own instructions, which a busy machine does not change."""
    steps = []
    for old in (100, 3000):
        (tmp_path / str(old)).mkdir()
        with closing(Log(tmp_path / str(old))) as log, connect(log.path) as db:
            log.write(*(record(f"Old {n}", days_ago=9) for n in range(old)))
            id = [log.add(f"New {n}") for n in range(60)][-1].id
            counted = []
            db.driver.set_progress_handler(lambda counted=counted: counted.append(1), 10)
            assert ask(db, id)
            steps.append(len(counted))
    assert steps[1] < steps[0] * 1.2


def test_the_benchmark_runs():
    results = measure(300, runs=1)
    assert results["`show ID`"].endswith(" s") and results["`PRAGMA quick_check` afterwards"] == "ok"
