"""Runs what the pages on the audit log, its views, export and privacy show, and holds their lists to the code."""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import closing
from typing import get_args

import pytest

from gateway.audit.events import Event
from gateway.audit.reading.filters import OUTCOMES
from gateway.audit.record import AttemptRecord, Finding
from gateway.core.errors import Fault
from gateway.db import connect
from gateway.transcripts.conversation import Kind
from testbed.harness import COMMAND, ROOT
from tests.support.audit_log import Log, run

AUDIT = (ROOT / "docs/guides/audit.md").read_text()
PRIVACY = (ROOT / "docs/guides/privacy.md").read_text()
ROUTING = (ROOT / "docs/guides/routing.md").read_text()
VIEWS = (ROOT / "docs/reference/views.md").read_text()
QUERIES = dict(re.findall(r"([^\n]+):\n\n```sql\n(.*?)```", VIEWS, re.DOTALL))
ANSWERS = {
    "What went to upstreams": [("cloud", "support", "chat", 1)],
    "The p95": [("gpu", 190.0)],
    "Failovers by cause": [("gpu", "timeout", "cloud", 1)],
    "Who was refused": [("support", 403, "Not allowed", 1)],
}


@pytest.fixture
def log(tmp_path):
    with closing(Log(tmp_path)) as log:
        for n in range(1, 21):
            log.add("Hello", first_token_ms=10 * n, reply={"role": "assistant", "content": "Hi", "tool_calls": None})
        timeout = AttemptRecord("gpu", "llama", True, outcome="failed", error_code="timeout")
        log.add(
            "A refund, please",
            reply={"role": "assistant", "tool_calls": [{"function": {"name": "lookup"}}]},
            attempts=[timeout, timeout, AttemptRecord("cloud", "gpt", False, outcome="ok")],
            key_name="support",
            end_user="u-1042",
            conversation_name="ticket-881",
            findings=(Finding("pii", "email", "record", 0),),
            upstream="cloud",
            cost=0.25,
            prompt_tokens=100,
            cached_tokens=40,
            completion_tokens=10,
        )
        log.add("No", key_name="support", upstream=None, outcome="rejected", status=403, error="Not allowed")
        old = AttemptRecord("cloud", "gpt", False, "2020-01-01 00:00:00.000000", outcome="ok")
        log.add("An old refund", days_ago=400, cost=9.0, attempts=[old])
        log.store.write([], [Event("2026-01-31 14:05:09.123456", "start", {"sha256": "abc"})], 1)
        yield log


def column(text, heading, number=1):
    """The names in one column of the table whose header starts with `heading`."""
    table = text[text.index(f"\n| {heading}") :].split("\n\n")[0].splitlines()[3:]
    return [name for line in table for name in re.findall(r"`(\w+)`", line.split("|")[number])]


@pytest.mark.parametrize("title", QUERIES)
def test_query(log, title):
    (expected,) = [rows for start, rows in ANSWERS.items() if title.startswith(start)]
    with connect(log.path) as db:
        assert list(db.query_read_only(QUERIES[title]).rows) == expected
    if shutil.which("sqlite3"):
        output = subprocess.check_output(["sqlite3", "-json", log.path, QUERIES[title]])
        assert [pytest.approx(tuple(row.values())) for row in json.loads(output)] == expected


def test_the_lists_match_the_code(log):
    assert len(QUERIES) == len(ANSWERS)
    for view in ("requests", "attempts", "messages", "conversations", "findings", "tool_calls", "events"):
        columns = [name for (name,) in log.query("SELECT name FROM pragma_table_info(?)", view)]
        assert column(VIEWS[VIEWS.index(f"### `{view}`") :], "Column") == columns
    assert sorted(column(ROUTING, "The upstream | `error_code`", 2)) == sorted(Fault)
    assert column(VIEWS, "`outcome`, of") == list(OUTCOMES)
    assert column(AUDIT, "`kind` of a turn") == list(get_args(Kind))
    source = "".join(file.read_text() for file in (ROOT / "gateway").rglob("*.py"))
    kinds = set(re.findall(r'(?:add_event|add_event_now|note_event|Event)\((?:[\w.,* ]|\(\))*"(\w+)"', source))
    kinds.remove("rules")
    kinds.update(re.findall(r'[A-Z]_EVENT = "(\w+)"', source))
    assert set(column(VIEWS, "`kind` |")) == kinds


def test_commands(log, tmp_path, monkeypatch):
    monkeypatch.setenv("HR_KEY", "hr-key-0123456789")
    (settings,) = re.findall(r"```yaml\n(.*?)```", PRIVACY, re.DOTALL)
    (tmp_path / "config.yaml").write_text(settings + "upstreams: [{name: gpu, type: openai, url: 'http://localhost'}]")
    for block in re.findall(r"```sh\n(.*?)```", AUDIT + PRIVACY, re.DOTALL):
        for line in block.splitlines():
            program, *arguments = shlex.split(line)
            assert program == "gateway" and run(*arguments, cwd=tmp_path).stdout
    assert log.query("SELECT DISTINCT text FROM messages") == [("Hello",)]
    assert (tmp_path / "copy.db").exists()


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
def test_the_export_pages_script_adds_only_what_is_new(log, tmp_path):
    first, resuming = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/guides/export.md").read_text(), re.DOTALL)

    def shell(script):
        command = f'gateway() {{ {shlex.join(COMMAND)} "$@"; }}\n{script}'
        return subprocess.check_output(["sh", "-c", command], cwd=tmp_path)

    assert len(shell(first).splitlines()) == 22
    shell(resuming)
    log.add("One more")
    shell(resuming)
    exported = [json.loads(line)["id"] for line in (tmp_path / "requests.jsonl").read_text().splitlines()]
    assert sorted(exported) == [id for (id,) in log.query("SELECT id FROM requests ORDER BY id")]


def test_the_tracing_page_lists_every_attribute():
    def names(file, quote):
        return set(re.findall(rf"{quote}((?:gen_ai|gateway|http|error)\.[\w.]+){quote}", (ROOT / file).read_text()))

    assert names("docs/guides/tracing.md", "`") == names("gateway/tracing/spans.py", '"')
