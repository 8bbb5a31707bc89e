"""No record, no request."""

import asyncio
import json
import os
import signal
import subprocess
from unittest.mock import Mock

from gateway.audit.commit import open_committer
from gateway.audit.record import Record
from gateway.audit.writer import Writer
from gateway.config.schema import Audit
from testbed.harness import HELLO, GatewayProcess, until
from testbed.scripted import ANSWER, FOREVER, ROLE, after, answer, completion, reply, sse, text

COLUMNS = {
    "requests": "id started_at node key_name end_user client_ip user_agent client_request_id endpoint model stream"
    " status outcome error upstream upstream_model finish_reason prompt_tokens completion_tokens cached_tokens"
    " usage_estimated cost queue_ms first_token_ms duration_ms response_text request_json response_json"
    " team conversation_id waited_for content_missing cost_source request_masked reply_masked cached_from"
    " batch_id replay_of",
    "attempts": "request_id number upstream upstream_model upstream_request_id private started_at duration_ms status"
    " outcome error_code error changes resumed_at cost billed",
    "messages": "request_id position role text json",
    "events": "at node kind detail",
}


async def test_the_views_have_their_columns_and_find_one_request_by_index(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config(), node="first")
    row = await gateway.row((await gateway.chat()).id)
    assert (row["node"], row["client_ip"], row["endpoint"]) == ("first", "127.0.0.1", "/v1/chat/completions")
    assert gateway.sql("SELECT id FROM requests WHERE started_at BETWEEN datetime('now', '-1 minute') AND '9'")
    for view, columns in COLUMNS.items():
        assert " ".join(gateway.sql(f"SELECT * FROM {view}")[0]) == columns
    for view, column in (("requests", "id"), ("attempts", "request_id"), ("messages", "request_id")):
        steps = [
            step["detail"] for step in gateway.sql(f"EXPLAIN QUERY PLAN SELECT * FROM {view} WHERE {column} = 'a'")
        ]
        assert not [step for step in steps if step.startswith("SCAN") and "VIRTUAL TABLE" not in step]


async def test_the_stock_shell_reads_the_views_while_the_gateway_runs(start_gateway, scripted, sqlite_shell):
    gateway = await start_gateway((await scripted()).config())
    await gateway.row((await gateway.chat()).id)
    query = "SELECT text, response_text, request_json ->> 'model' FROM requests JOIN messages ON request_id = id"
    assert subprocess.check_output([sqlite_shell, gateway.database, query], text=True) == f"Hello|{ANSWER}|chat\n"


async def test_rows_are_committed_before_the_upstream_is_contacted(start_gateway, scripted):
    seen = []

    async def look_at_the_log(request, body):
        joined = "requests JOIN attempts a ON a.request_id = id JOIN messages m ON m.request_id = id"
        seen.extend(gateway.sql(f"SELECT a.outcome FROM {joined} WHERE text = ?", body["messages"][0]["content"]))
        return await answer(request, body)

    gateway = await start_gateway((await scripted(default=look_at_the_log)).config())
    await asyncio.gather(*(gateway.chat(messages=[{"role": "user", "content": f"{n}"}]) for n in range(30)))
    assert seen == [{"outcome": "running"}] * 30


async def test_kill_9_leaves_a_row_that_the_next_start_closes(start_gateway, scripted):
    upstream = await scripted(after(FOREVER))
    gateway = await start_gateway(upstream.config())
    waiting = asyncio.create_task(gateway.chat())
    await until(lambda: upstream.requests)
    await gateway.stop(signal.SIGKILL)
    await asyncio.gather(waiting, return_exceptions=True)
    await gateway.start()
    row = await gateway.row()
    assert (row["outcome"], row["upstream"], json.loads(row["request_json"])["messages"]) == (
        "interrupted",
        "up",
        HELLO,
    )
    assert [(attempt["upstream"], attempt["outcome"]) for attempt in await gateway.attempts()] == [
        ("up", "interrupted")
    ]


async def test_a_second_gateway_leaves_the_first_ones_requests_running(start_gateway, scripted, tmp_path):
    release = asyncio.Event()
    upstream = await scripted(after(release))
    first = await start_gateway(upstream.config())
    waiting = asyncio.create_task(first.chat())
    await until(lambda: upstream.requests)
    second = GatewayProcess(tmp_path, first.config | {"audit": {"database": str(first.database)}})
    try:
        await second.start()
        assert (await first.row((await second.chat()).id))["outcome"] == "ok"
        assert len(first.sql("SELECT id FROM requests WHERE outcome = 'running'")) == 1
        release.set()
        assert (await first.row((await waiting).id))["outcome"] == "ok"
    finally:
        await second.close()


async def test_a_client_that_leaves_closes_the_upstream_call(start_gateway, scripted):
    upstream = await scripted(sse(ROLE, text("So far"), FOREVER), after(FOREVER))
    gateway = await start_gateway(upstream.config())
    async with gateway.open_stream() as response:
        await response.content.readuntil(b"So far")
        response.close()
    row = await gateway.row(response.headers["x-request-id"])
    assert (row["outcome"], row["response_text"], row["finish_reason"]) == ("cancelled", "So far", None)
    buffered = asyncio.create_task(gateway.chat())
    await until(lambda: len(upstream.requests) == 2)
    buffered.cancel()
    await until(lambda: all(seen.was_abandoned for seen in upstream.requests))
    assert [attempt["outcome"] for attempt in await gateway.attempts()] == ["cancelled"]


async def test_awkward_text_is_recorded_exactly(start_gateway, scripted):
    awkward = "'; DROP TABLE request; -- \"\\u0000\\\n\u2028😀"
    upstream = await scripted(reply(completion({"content": f"a\0{awkward}"})))
    gateway = await start_gateway(upstream.config())
    parts = [{"type": "text", "text": "one"}, {"type": "image_url", "image_url": {}}, {"type": "text", "text": "two"}]
    messages = [{"role": "user", "content": content} for content in (awkward, "before\0after", parts, None, awkward)]
    row = await gateway.row((await gateway.chat(messages=messages, user=awkward)).id)
    assert json.loads(row["request_json"])["messages"] == messages
    assert (row["end_user"], row["response_text"]) == (awkward, f"a␀{awkward}")
    stored = gateway.sql("SELECT * FROM messages ORDER BY position")
    assert [message["text"] for message in stored] == [awkward, "before␀after", "one\ntwo", None, awkward]
    assert [json.loads(message["json"]) for message in stored] == messages


async def test_a_header_that_is_not_utf8_costs_no_row(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    reader, writer = await asyncio.open_connection(*gateway.url.removeprefix("http://").split(":"))
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nUser-Agent: caf\xe9\r\nContent-Length: 0\r\n\r\n")
    assert b"400" in await reader.readline()
    writer.close()
    assert (await gateway.row())["user_agent"] == "caf?"


async def test_a_setting_that_is_not_utf8_does_not_stop_the_log(start_gateway, scripted):
    upstream = (await scripted()).config() | {"deny": ["${DENIED}"]}
    gateway = await start_gateway(upstream, env={"DENIED": os.fsdecode(b"caf\xe9")})
    assert (await asyncio.wait_for(gateway.chat(), 10)).status == 200
    assert "start" in [row["kind"] for row in gateway.sql("SELECT kind FROM events")]


async def test_an_unforeseen_fault_in_a_commit_is_reported_and_passes(tmp_path, monkeypatch):
    writer = Writer(await open_committer(Audit(database=tmp_path / "gateway.db"), "node"))
    with monkeypatch.context() as patch:
        patch.setattr("gateway.audit.commit.sqlite_writes.add_event", Mock(side_effect=RuntimeError("unforeseen")))
        writer.add_event("start", {})
        assert not await asyncio.wait_for(writer.commit(Record("/a")), 10)
        assert (writer.failure, writer.troubles[0]) == ("unforeseen", "unwritable")
    assert await writer.commit(Record("/b"))
    assert writer.failure is None
    await writer.close(is_complete=False)


async def test_the_wal_is_checkpointed_and_starts_again_under_steady_load(tmp_path, monkeypatch):
    monkeypatch.setattr("gateway.audit.commit.sqlite_writes._CHECKPOINT_BYTES", 2**20)
    audit = Audit(database=tmp_path / "gateway.db")
    writer = Writer(await open_committer(audit, "node"))
    restarts = set()
    while len(restarts) < 4:
        assert await writer.commit(Record("/a"))
        await asyncio.sleep(0)  # as any request does between its commits
        with (tmp_path / "gateway.db-wal").open("rb") as wal:
            restarts.add(wal.read(24)[16:])  # its salt, which changes each time
    await writer.close(is_complete=False)
