import json
import random
import re
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from gateway.audit.record import AttemptRecord
from gateway.audit.upkeep.deletion import Deleter, free_space
from gateway.audit.upkeep.retention import prune
from gateway.config.schema import Audit
from gateway.db import connect
from gateway.db.connection import StoreError
from gateway.db.sqlite.files import checkpoint
from gateway.db.sqlite.wal import Patience
from tests.support.audit_log import bytes_on_disk, record


def test_erases_a_user_and_keeps_what_others_also_sent(log):
    failure = AttemptRecord("gpu", "llama", True, outcome="failed", error="answered 400", error_detail="bad SECRET-1")
    tools = {"tools": [{"type": "function", "function": {"name": "SECRET-2"}}], "user": "SECRET-ann"}
    ann = {"end_user": "SECRET-ann", "client_ip": "192.0.2.77"}
    log.add("Be brief.", "SECRET-3", reply="SECRET-4" * 5000, extra=tools, cost=0.5, attempts=[failure], **ann)
    log.add("SECRET-5", error="Refused", error_detail="SECRET-6", **ann)
    bob = log.add("Be brief.", "Hello", end_user="bob")
    before = log.query("SELECT * FROM requests WHERE id = ?", bob.id)

    output = log.run("erase", "--user", "SECRET-ann", "--yes").stdout

    assert "Erased 2 requests and 2 messages" in output and "Kept 1 message " in output
    assert not re.search(rb"SECRET|192\.0\.2\.77", bytes_on_disk(log.path))
    assert log.query("SELECT * FROM requests WHERE id = ?", bob.id) == before
    assert log.query("SELECT request_id, text FROM messages") == [(bob.id, "Be brief."), (bob.id, "Hello")]
    assert log.query("SELECT count(*), sum(cost), count(request_json) FROM requests") == [(3, 0.5, 1)]
    ((detail,),) = log.query("SELECT detail FROM events WHERE kind = 'erase'")
    expected = {"by": "user", "requests": 2, "messages_erased": 2, "messages_kept": 1, "complete": True}
    assert json.loads(detail) == expected


def test_an_erased_message_can_be_sent_again(log):
    first = log.add("Again")
    log.run("erase", "--request", first.id, "--yes")
    log.add("Other")
    again = log.add("Again")
    assert log.query("SELECT text FROM messages WHERE request_id = ?", again.id) == [("Again",)]


def test_a_request_in_flight_does_not_bring_its_content_back(log):
    running = log.add("SECRET", outcome="running", reply="SECRET reply", end_user="SECRET user")
    log.run("erase", "--key", "app", "--yes")
    running.outcome, running.error, running.error_detail = "truncated", "Cut", "SECRET detail"
    log.write(running)
    assert log.query("SELECT outcome, error FROM requests") == [("truncated", "Cut")]
    assert b"SECRET" not in bytes_on_disk(log.path)


def test_asks_first_and_needs_one_subject(log):
    log.add("Mine")
    assert "--yes" in log.run("erase", "--key", "app", succeeds=False).stderr
    log.run("erase", "--key", "app", input="n\n", succeeds=False)
    for subjects in ([], ["--key", "app", "--user", "x"], ["--key", "app", "--key", "other"]):
        assert "exactly one" in log.run("erase", *subjects, "--yes", succeeds=False).stderr
    assert "Nothing was erased" in log.run("erase", "--key", "%", "--yes", succeeds=False).stderr
    assert "no request in the log matches" in log.run("erase", "--user", "%", succeeds=False).stderr
    assert log.query("SELECT text FROM messages") == [("Mine",)]
    log.run("erase", "--key", "app", input="y\n")
    assert log.query("SELECT text FROM messages") == []


def test_says_so_when_a_reader_keeps_it_from_finishing(log):
    log.add("SECRET", end_user="ann")
    with closing(sqlite3.connect(log.path, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM requests").fetchall()
        assert "NOT finished" in log.run("erase", "--user", "ann", "--yes", "--wait", "0.2", succeeds=False).stderr
    assert b"SECRET" in bytes_on_disk(log.path)

    log.run("erase", "--user", "ann", "--yes")  # which now matches no request

    assert b"SECRET" not in bytes_on_disk(log.path)
    assert log.query("SELECT detail ->> 'complete' FROM events") == [(0,), (1,)]
    assert "Nothing was erased" in log.run("erase", "--user", "ann", "--yes", succeeds=False).stderr


def test_names_an_id_that_differs_only_in_case(log):
    log.add("Mine", end_user="Jörg")
    assert "Did you mean Jörg?" in log.run("erase", "--user", "JÖRG", "--yes", succeeds=False).stderr
    assert "Did you mean app?" in log.run("erase", "--key", "App", "--yes", succeeds=False).stderr
    assert log.query("SELECT kind FROM events") == []


def test_the_wal_cannot_restart_as_a_checkpoint_begins(log, monkeypatch):
    """Older versions of SQLite would then skip commits at the next checkpoint."""
    log.add("Hello")
    connect, was_kept = sqlite3.connect, []

    def try_to_restart(statement):
        if "wal_checkpoint" in statement:
            with closing(connect(log.path, timeout=0)) as other:
                was_kept.append(other.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()[0][0])

    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(try_to_restart)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    assert checkpoint(log.path).is_complete
    assert was_kept == [1]


class Workload:
    """Requests of mixed sizes that end out of order, so that rows grow and pages are rebalanced."""

    def __init__(self, log, seed):
        self.log, self.random, self.running, self.sent = log, random.Random(seed), [], {}

    def step(self, users):
        user = self.random.choice(users)

        def text():
            return f"<{user}>{self.random.random()}" * self.random.choice([1, 1, 2, 5, 20, 60, 300])

        texts = ["Shared", text(), f"Common {self.random.randrange(200)}"]
        new = record(*texts, reply=text(), outcome="running", end_user=f"<{user}>", extra={"user": f"<{user}>"})
        self.sent[new.id] = (user, texts)
        self.running.append(new)
        ended = [self.running.pop(self.random.randrange(40))] if len(self.running) > 40 else []
        for each in ended:
            each.outcome, each.error, each.error_detail = "failed", "x" * self.random.randrange(300), each.end_user
        self.log.write(new, *ended)


def test_secure_delete_alone_would_leave_bytes_behind(log, monkeypatch):
    """The reason for gateway/db/sqlite/scrub.py, and proof that this workload can catch its absence."""
    workload = Workload(log, 0)
    for _ in range(1500):
        workload.step(["ann", "bob"])
    with connect(log.path, "write") as db:
        deleter = Deleter(db, "test")
        for batch in deleter.batches_of_requests(db.numbers("SELECT seq FROM request WHERE end_user = '<ann>'")):
            with db.transaction():
                deleter.delete_content(batch, "erased")
        db.execute("UPDATE request SET end_user = NULL WHERE end_user = '<ann>'")
        deleter.sweep_pieces()
        monkeypatch.setattr("gateway.audit.upkeep.deletion.scrub", lambda db, patience: True)
        assert free_space(db, Patience(1))
    assert b"<ann>" in bytes_on_disk(log.path)


def test_retention_leaves_no_scraps_and_keeps_the_locks_of_its_process(log):
    workload = Workload(log, 0)
    for _ in range(1500):
        workload.step(["ann", "bob"])
    with connect(log.path, "write") as db:
        db.execute("UPDATE request SET started_at = '2020-01-01', outcome = 'ok' WHERE end_user = '<ann>'")
        assert prune(db, Audit(keep_days=1), "test").is_complete
    # While the gateway has its lock, the last connection of another process leaves the write-ahead log alone.
    program = "import sqlite3, sys; log = sqlite3.connect(sys.argv[1]); log.execute('PRAGMA user_version'); log.close()"
    subprocess.run([sys.executable, "-c", program, log.path], check=True)
    assert log.path.with_name(f"{log.path.name}-wal").exists()
    assert b"<ann>" not in bytes_on_disk(log.path)
    assert log.query("PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("seed, lock_seconds", [(0, 0.1), (1, 0.001)])
def test_no_byte_survives_a_random_workload_with_a_busy_writer(log, seed, lock_seconds):
    workload = Workload(log, seed)
    for _ in range(1500):
        workload.step(["ann", "bob", "eve"])
    stop, failures = threading.Event(), []

    def keep_writing():
        try:
            while not stop.wait(0.002):
                workload.step(["bob"])
        except StoreError as error:
            failures.append(error)

    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        for user in ("ann", "eve"):
            # Short transactions make a small file take many, as a large one does.
            shorten = f"import gateway.db.sqlite.scrub as scrub; scrub._LOCK_SECONDS = {lock_seconds}"
            program = f"{shorten}; import gateway.cli; gateway.cli.main()"
            arguments = ["erase", "--user", f"<{user}>", "--yes", "--database", log.path]
            subprocess.run([sys.executable, "-c", program, *arguments], check=True, capture_output=True)
            assert f"<{user}>".encode() not in bytes_on_disk(log.path)
    finally:
        stop.set()
        writer.join()

    assert not failures
    log.store.checkpoint()
    assert not re.search(b"<ann>|<eve>", bytes_on_disk(log.path))
    assert log.query("PRAGMA integrity_check") == [("ok",)]
    kept = {}
    for id, text in log.query("SELECT request_id, text FROM messages ORDER BY request_id, position"):
        kept.setdefault(id, []).append(text)
    assert kept == {id: texts for id, (user, texts) in workload.sent.items() if user == "bob"}


@pytest.mark.parametrize("is_gateway_busy", [False, True])
def test_programs_that_poll_the_file_do_not_make_it_fail(log, is_gateway_busy):
    """Their reads overlap, so that there is no moment without one."""
    log.add("SECRET", end_user="ann")
    stop = threading.Event()

    def poll(delay):
        stop.wait(delay)
        while not stop.is_set():
            with closing(sqlite3.connect(log.path, isolation_level=None)) as reader:
                reader.execute("BEGIN")
                reader.execute("SELECT count(*) FROM requests").fetchall()
                stop.wait(0.3)

    def serve():
        while is_gateway_busy and not stop.wait(0.01):
            log.add("Hello")

    with ThreadPoolExecutor(4) as threads:
        others = [threads.submit(serve), *(threads.submit(poll, delay) for delay in (0, 0.1, 0.2))]
        try:
            log.run("erase", "--user", "ann", "--yes")
            assert b"SECRET" not in bytes_on_disk(log.path)
        finally:
            stop.set()
    assert [other.exception() for other in others] == [None] * 4
    assert log.query("PRAGMA integrity_check") == [("ok",)]


def test_every_checkpoint_of_a_deletion_has_the_guard(log):
    log.add("Old", days_ago=9)
    with connect(log.path, "write") as db:
        statements = []
        db.driver.set_trace_callback(statements.append)
        prune(db, Audit(keep_days=1), "test")
        assert db.value("PRAGMA wal_autocheckpoint") == 0
    assert statements and not [statement for statement in statements if "wal_checkpoint" in statement]
    assert b"Old" not in log.path.with_name("gateway.db-wal").read_bytes()


def test_inner_names_in_changes_are_erased_and_do_not_come_back(log):
    attempt = AttemptRecord("gpu", "llama", True, changes='["seed","messages.SECRET"]')
    running = log.add("Hello", outcome="running", attempts=[attempt])
    log.run("erase", "--key", "app", "--yes")
    running.outcome = "ok"
    log.write(running)
    assert log.query("SELECT changes FROM attempts") == [('["seed","messages.*"]',)]
    assert b"SECRET" not in bytes_on_disk(log.path)
