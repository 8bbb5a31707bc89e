import csv
import io
import json
import os
import pty
import re
import signal
import sqlite3
import subprocess
import time
from contextlib import closing, contextmanager, suppress

import pytest
from rich.cells import cell_len

from gateway.audit.reading.filters import Filters
from gateway.audit.reading.requests import request_page
from gateway.audit.reading.times import parse_time
from gateway.audit.record import AttemptRecord
from gateway.core.errors import UserError
from gateway.db import connect
from testbed.harness import COMMAND
from tests.support.audit_log import Log, record, run

CONTROL = "a\x1b]0;title\x07\x1b[2J\x9b31m\rb\x08\x7f\u202ez"
FOREVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


@pytest.fixture
def log(tmp_path):
    with closing(Log(tmp_path)) as log:
        yield log


@contextmanager
def started(log, *arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    with subprocess.Popen([*COMMAND, *arguments, "--database", log.path], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def in_terminal(log, *arguments, columns):
    ours, theirs = pty.openpty()
    output = b""
    with started(log, *arguments, stdout=theirs, env={"COLUMNS": str(columns), "TERM": "xterm"}):
        os.close(theirs)
        with suppress(OSError):
            while data := os.read(ours, 65536):
                output += data
    os.close(ours)
    return output.decode().replace("\r\n", "\n")


def test_logs_filters(log):
    old = log.add("Invoice 7", days_ago=3, key_name="billing", end_user="ann").id
    failed = log.add("Hi", model="big", upstream="cloud", outcome="failed").id
    new = log.add("Hello", reply="Your INVOICE is due").id
    for options, expected in {
        "": [old, failed, new],
        "--limit 2": [failed, new],
        "--key billing --user ann --until 2d": [old],
        "--model big --upstream cloud --outcome failed": [failed],
        "--since 1h --text invoice": [new],
        "--key nobody": [],
    }.items():
        assert [row["id"] for row in log.rows("logs", *options.split())] == expected, options


@pytest.mark.parametrize(
    "text, expected",
    [
        ("ПРИВЕТ", [0]),
        ('say "hi"\\', [1]),
        ("100%", [1]),
        ("1_0", []),
        ("ünï", [2]),
        ("你好", [2]),
        ("oslo", [3]),
        ("user", []),
        ("content", []),
        ("chatcmpl", []),
        ("' OR 1 --", []),
    ],
)
def test_text_search_reads_what_was_said_not_its_json(log, text, expected):
    call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": '"Oslo"'}}]}
    added = [log.add("привет", "Next"), log.add('Say "hi"\\ 100%'), log.add("x", reply="ÜNÏ 你好"), log.add(call)]
    found = log.read(request_page, Filters(text=text), 50).rows
    assert [row["id"] for row in found] == [added[index].id for index in expected]


@pytest.mark.parametrize("text", ["ZÜRICH", "東京", "🙂", 'the "old" town', r"c:\new"])
def test_text_search_reads_the_json_inside_tool_calls_and_results(log, text):
    escaped = json.dumps({"places": ["Zürich", "東京 🙂", 'the "old" town', r"C:\new", "\ud800"]})
    call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": escaped}}]}
    added = [log.add(call), log.add("Go", reply=call), log.add({"role": "tool", "content": escaped})]
    log.add(json.dumps("Genève"))
    found = log.read(request_page, Filters(text=text), 50).rows
    assert [row["id"] for row in reversed(found)] == [each.id for each in added]


def test_a_message_with_a_field_named_choices_is_searched_whole(log):
    log.add({"role": "user", "content": "Pick one", "choices": ["a", "b"]})
    assert log.read(request_page, Filters(text="pick"), 50).rows


@pytest.mark.parametrize("count", [3, 30, 300])
def test_pages_cover_every_match_once(log, count):
    log.write(*(record(f"{word} {n}") for n in range(count) for word in ("needle", "hay")))
    seen, cursor = [], None
    while not seen or cursor:
        rows, cursor = log.read(request_page, Filters(text="needle", since=parse_time("1d")), 30, cursor)
        seen += [row["preview"] for row in rows]
    assert seen == [f"needle {n}" for n in reversed(range(count))]


def test_a_nul_does_not_end_the_preview(log):
    text = "\0Hidden \\u0000"
    log.add(text)
    log.add({"role": "user", "content": [{"type": "text", "text": text}]})
    assert [row["preview"] for row in log.rows("logs")] == ["\u2400Hidden \\u0000"] * 2


def test_times():
    assert parse_time("2026-01-31") == "2026-01-31 00:00:00.000000"
    assert parse_time("2026-01-31T14:05+02:00") == "2026-01-31 12:05:00.000000"
    assert parse_time("9" * 400 + "w").startswith("1970")
    assert parse_time("yesterday") < parse_time("today") <= parse_time("0s")
    with pytest.raises(UserError, match="not a time"):
        parse_time("soon")


def test_follow_lists_each_request_once_in_its_final_state(log):
    slow = log.add("Slow", outcome="running", upstream=None)
    log.add("Skipped")
    last = log.add("Last")
    with started(log, "logs", "-f", "-n", "1", "--upstream", "gpu", "--text", "l", "--format", "jsonl") as process:
        assert json.loads(process.stdout.readline())["id"] == last.id
        log.add("Elsewhere", upstream="cloud")
        log.add("No match")
        quick = log.add("Quickly")
        assert json.loads(process.stdout.readline())["id"] == quick.id
        slow.outcome, slow.upstream, slow.completion_tokens = "truncated", "gpu", 7
        log.write(slow)
        row = json.loads(process.stdout.readline())
        assert (row["id"], row["outcome"], row["completion_tokens"]) == (slow.id, "truncated", 7)
        process.send_signal(signal.SIGINT)
        assert process.communicate() == (b"", b"") and process.returncode == 0


def test_show(log):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    picture = {"role": "user", "content": [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {}}]}
    attempts = [
        AttemptRecord("gpu", "llama", True, outcome="failed", error_code="timeout", error="timed out"),
        AttemptRecord("cloud", "gpt", False, outcome="ok", status=200),
    ]
    reply = {"role": "assistant", "content": None, "reasoning_content": "Hmm", "tool_calls": [call]}
    id = log.add("One\nassistant (reply)", picture, reply=reply, attempts=attempts).id

    page = log.run("show", id).stdout
    assert "user\n│ One\n│ assistant (reply)\n" in page and "│ Look\n│ [image_url" in page
    assert '│ [reasoning] Hmm\n│ [tool call call_1] weather({"city":"Oslo"})' in page
    assert re.search(r"1 +gpu +llama +yes +failed +timeout\n +2 +cloud +gpt +no +200 +ok", page)
    (row,) = log.rows("show", "last")
    assert (row["id"], row["messages"][1]["json"], len(row["attempts"])) == (id, picture, 2)
    assert next(csv.DictReader(io.StringIO(log.run("show", id, "--format", "csv").stdout)))["id"] == id


def test_show_has_names_links_and_function_calls(log):
    pictures = [{"type": "image_url", "image_url": {"url": url}} for url in ("https://a.test/b.png", "data:,AAAA")]
    reply = {"role": "assistant", "content": None, "function_call": {"name": "pay", "arguments": '{"sum":5}'}}
    log.add({"role": "user", "name": "ann", "content": pictures}, reply=reply)
    page = log.run("show", "last").stdout
    assert "│ [name] ann\n│ [image_url] https://a.test/b.png\n│ [image_url, " in page and "AAAA" not in page
    assert '│ [function call] pay({"sum":5})' in page


def test_usage_says_how_many_requests_had_no_cost(log):
    log.add("a", key_name="paid", cost=0.25, prompt_tokens=1000, completion_tokens=5)
    outside = [AttemptRecord("gpu", "llama", False, outcome="failed")]
    log.add("b", key_name="paid", prompt_tokens=500, outcome="failed", attempts=outside)
    log.add("c", key_name="free", prompt_tokens=0, days_ago=2)
    paid, free = log.rows("usage", "--by", "key")
    assert (paid["key"], paid["requests"], paid["failed"], paid["prompt_tokens"]) == ("paid", 2, 1, 1500)
    assert (paid["cost"], paid["without_cost"], free["cost"]) == (0.25, 1, None)
    assert [row["requests"] for row in log.rows("usage", "--by", "day")] == [1, 2]
    table = log.run("usage", "--by", "upstream").stdout
    assert re.search(r"total +3 .* 1,500 .* 0.250000", table) and "No cost is known for 1 of 3 requests" in table


@pytest.mark.parametrize("format", ["table", "csv", "jsonl"])
def test_control_sequences_never_come_out(log, format):
    failure = AttemptRecord("gpu", CONTROL, True, outcome="failed", error="said", error_detail=CONTROL)
    fields = dict.fromkeys(["model", "end_user", "user_agent", "client_request_id", "error", "reply"], CONTROL)
    log.add({"role": CONTROL, "content": CONTROL}, attempts=[failure], **fields)
    for command in (["logs"], ["show", "last"], ["usage"], ["sql", f'SELECT *, 1 AS "{CONTROL}" FROM messages']):
        output = log.run(*command, "--format", format).stdout
        assert "title" in output and not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", output), command
    if format == "jsonl":
        assert log.rows("sql", "SELECT text FROM messages") == [{"text": CONTROL}]


def test_csv_defuses_formulas_but_not_numbers(log):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "  =1"]
    log.add(*texts, 'a,"b"\n=c')
    output = log.run("sql", 'SELECT text AS "=x", -1 AS n FROM messages', "--format", "csv").stdout
    expected = [["'=x", "n"], *(["'" + text, "-1"] for text in texts), ['a,"b"\n=c', "-1"]]
    assert list(csv.reader(io.StringIO(output))) == expected


@pytest.mark.parametrize("columns", [80, 120, 200])
def test_a_table_fits_the_terminal(log, columns):
    id = log.add("你好 " * 200, model="a-long-model-name" * 5, cost=0.1, prompt_tokens=12345).id
    output = in_terminal(log, "logs", columns=columns)
    assert id in output and "\x1b[32mok" in output
    assert all(cell_len(line) <= columns for line in re.sub(r"\x1b\[\d+m", "", output).splitlines())


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM request",
        "DELETE FROM requests",
        "WITH x AS (SELECT 1) UPDATE request SET model = 'x' RETURNING 1",
        "DROP VIEW requests",
        "CREATE TEMP TABLE t (a)",
        "ATTACH 'other.db' AS other",
        "VACUUM",
        "VACUUM INTO 'other.db'",
        "PRAGMA user_version = 9",
        "PRAGMA journal_mode = DELETE",
        "PRAGMA wal_checkpoint(TRUNCATE)",
        "PRAGMA query_only = OFF",
        "BEGIN IMMEDIATE",
        "UPDATE sqlite_master SET sql = ''",
        "SELECT 1; DELETE FROM request",
        "",
    ],
)
def test_sql_cannot_write(log, tmp_path, monkeypatch, statement):
    monkeypatch.chdir(tmp_path)
    log.add("Hello")
    before = {file: file.stat().st_size for file in tmp_path.iterdir()}
    with pytest.raises(UserError), connect(log.path) as db:
        list(db.query_read_only(statement).rows)
    assert {file: file.stat().st_size for file in tmp_path.iterdir()} == before
    assert log.query("SELECT model FROM requests") == [("chat",)]


def test_sql_reads_any_value(log):
    query = "SELECT x'00ff' AS a, NULL AS a, CAST(x'ff' AS TEXT) AS b, count(*) AS c FROM pragma_table_info('events')"
    assert log.rows("sql", query) == [{"a": "00ff", "a_2": None, "b": "\ufffd", "c": 4}]
    assert log.run("sql", "-", "--format", "csv", input="SELECT id FROM requests;\n").stdout == "id\n"


@pytest.mark.parametrize("command", [["sql", "SELECT * FROM requests"], ["logs", "--all"]])
def test_a_stalled_pipe_does_not_hold_a_read_open(log, command):
    log.write(*(record(f"{n} " + "text " * 50) for n in range(1500)))
    with started(log, *command, "--format", "jsonl") as process:
        first = process.stdout.readline()
        log.add("Later")
        with closing(sqlite3.connect(log.path, timeout=20)) as connection:
            assert connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall() == [(0, 0, 0)]
        assert process.poll() is None
        assert len({json.loads(line)["id"] for line in [first, *process.stdout]}) == 1500


def test_output_streams_and_ends_quietly_when_the_pipe_closes(log):
    with started(log, "sql", f"{FOREVER} SELECT i FROM n") as process:
        assert [process.stdout.readline().strip() for _ in range(3)] == [b"i", b"1", b"2"]
        process.stdout.close()
        assert process.stderr.read() == b""


def test_ctrl_c_stops_a_long_query(log):
    with started(log, "sql", f"{FOREVER} SELECT i FROM n WHERE i < 300", "--format", "csv") as process:
        process.stdout.readline()
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=20)[1]


def test_finds_the_log_without_the_files_secrets(log, tmp_path):
    id = log.add("Hello").id
    assert id in run("logs", cwd=tmp_path).stdout
    (tmp_path / "etc").mkdir()
    assert "--database" in run("logs", cwd=tmp_path / "etc", succeeds=False).stderr
    (tmp_path / "etc/c.yaml").write_text("audit: {database: ../gateway.db}\nkeys:\n  - key: ${UNSET}")
    assert id in run("logs", "--config", tmp_path / "etc/c.yaml").stdout


def test_mistakes_get_one_clear_message(log, tmp_path):
    for arguments, reason in [
        (["show", "req_0"], "no request req_0"),
        (["logs", "--since", "soon"], "not a time"),
        (["logs", "--all", "--limit", "3"], "not both"),
        (["logs", "--user", ""], "--user is empty"),
        (["usage", "--key", "app", "--key", "hr"], "--key only once"),
        (["erase", "--user", "", "--yes"], "--user is empty"),
        (["logs", "--key", b"\xff"], "UTF-8"),
        (["sql", "SELECT * FROM logs"], "names the views"),
        (["sql", "SELECT json('{')"], "malformed JSON"),
    ]:
        assert reason in log.run(*arguments, succeeds=False).stderr
    (tmp_path / "text").write_text("Not a database, though long enough to be taken for one. " * 9)
    assert "not a database" in run("usage", "--database", tmp_path / "text", succeeds=False).stderr
    assert "does not exist" in run("logs", "--database", tmp_path / "none", succeeds=False).stderr
    assert not (tmp_path / "none").exists()
