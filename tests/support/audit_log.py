"""Fills a log through the gateway's own store, for tests that need old, odd or many requests, and reads it back."""

import json
import sqlite3
import subprocess
import time
from contextlib import closing

from gateway.audit.body import Body
from gateway.audit.commit.sqlite_writes import SqliteWrites
from gateway.audit.record import AttemptRecord, Record, timestamp
from gateway.audit.tool_calls import calls_in
from gateway.db import connect
from testbed.harness import run_command


def today():
    return timestamp()[:10]


def record(*texts, reply="Fine.", days_ago=0, extra=None, **fields):
    """A finished chat request. Each of `texts` is a user's text or a whole message."""
    fields = {
        "key_name": "app",
        "model": "chat",
        "outcome": "ok",
        "status": 200,
        "upstream": "gpu",
        "upstream_model": "llama",
        "client_ip": "127.0.0.1",
        "duration_ms": 12.5,
        **fields,
    }
    messages = [text if isinstance(text, dict) else {"role": "user", "content": text} for text in texts]
    sent = {"model": fields["model"], "messages": messages, **(extra or {})}
    body = Body(sent, ("messages", "tools"))
    body.set_conversation(messages, sent)
    started_at = timestamp(time.time() - days_ago * 86400)
    if fields["upstream"] and "attempts" not in fields:
        fields["attempts"] = [AttemptRecord(fields["upstream"], "llama", True, started_at, outcome=fields["outcome"])]
    message = reply if isinstance(reply, dict) else {"role": "assistant", "content": reply}
    reply_json = json.dumps({"id": "chatcmpl-1", "choices": [{"index": 0, "message": message}]}).encode()
    fields["tool_calls"] = calls_in(json.loads(reply_json))
    return Record(
        "/v1/chat/completions", started_at=started_at, body=body, reply_json=reply_json, keeps_content=True, **fields
    )


class Log:
    """An open store, as a running gateway has."""

    def __init__(self, folder):
        self.path = folder / "gateway.db"
        self.store = SqliteWrites(self.path, "normal", "test")

    def close(self):
        self.store.close(is_complete=False)

    def write(self, *records):
        self.store.write(records, [], lock_timeout=3)

    def add(self, *texts, **fields):
        added = record(*texts, **fields)
        self.write(added)
        return added

    def query(self, sql, *values):
        with closing(sqlite3.connect(self.path)) as connection:
            return connection.execute(sql, values).fetchall()

    def read(self, work, *arguments):
        with connect(self.path) as db:
            return work(db, *arguments)

    def maintain(self, work, *arguments):
        with connect(self.path, "write") as db:
            return work(db, *arguments)

    def run(self, *arguments, succeeds=True, **options):
        return run(*arguments, "--database", self.path, succeeds=succeeds, **options)

    def rows(self, *arguments):
        return [json.loads(line) for line in self.run(*arguments, "--format", "jsonl").stdout.splitlines()]


def run(*arguments, succeeds=True, **options):
    done = run_command(*arguments, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert (done.returncode == 0) == succeeds, done.stderr + done.stdout
    return done


def bytes_on_disk(database):
    """Read by another process: closing the file in this one would drop the locks of its SQLite connections."""
    return subprocess.run(["cat", *database.parent.glob(f"{database.name}*")], capture_output=True).stdout
