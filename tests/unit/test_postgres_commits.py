"""What only a database across a network can do to a commit: lose its answer, or let it overtake another."""

import asyncio
from urllib.parse import urlsplit

import pytest

from gateway.audit.commit.postgres_batch import WriteBatch
from gateway.audit.reading.filters import Filters
from gateway.audit.record import AttemptRecord
from gateway.audit.writer import Writer
from gateway.core.account import Account, user_digest
from testbed.harness import until
from testbed.postgres import session
from tests.support.audit_log import record
from tests.support.stores import AnyLog, following


class Network:
    """Relays to the test's own PostgreSQL, and can lose the answer to a commit."""

    def __init__(self, port):
        self.round_trips = 0
        self.is_down = False
        self.on_next_commit = None  # "blip" loses its answer, and "outage" also whatever follows
        self._port = port

    async def relay(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        is_doomed = False

        async def forward():
            nonlocal is_doomed
            while (data := await from_client.read(2**16)) and not self.is_down:
                if b'"endpoint"' in data:
                    self.round_trips += 1
                    is_doomed = self.on_next_commit is not None
                to_server.write(data)
            to_server.close()

        forwarding = asyncio.create_task(forward())
        while data := await from_server.read(2**16):
            if is_doomed:
                self.is_down, self.on_next_commit = self.on_next_commit == "outage", None
                break
            to_client.write(data)
        forwarding.cancel()
        to_client.close()
        to_server.close()


@pytest.fixture
async def log(postgres_url):
    opened = await AnyLog(postgres_url).open()
    yield opened
    await opened.close()


@pytest.fixture
async def networked(postgres, postgres_url):
    network = Network(postgres.port)
    async with await asyncio.start_server(network.relay, "127.0.0.1", 0) as server:
        address = urlsplit(postgres_url).netloc.rpartition("@")[2]
        url = postgres_url.replace(address, f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
        writer = Writer((await AnyLog(f"{url}?sslmode=disable").open()).committer)
        yield network, writer, AnyLog(postgres_url)
        await writer.close(is_complete=True)


def running(**fields):
    return record("Hello", outcome="running", attempts=[AttemptRecord("gpu", "llama", True, cost=0.25)], **fields)


async def test_a_batch_is_one_statement(networked):
    network, writer, log = networked
    await writer.committer.commit([record("Shared", str(n), cost=1.0) for n in range(20)], [], is_failing=False)
    assert (network.round_trips, log.query("SELECT count(*) FROM messages")) == (1, [(40,)])


async def test_a_commit_whose_answer_was_lost_is_not_doubled(networked):
    network, writer, log = networked
    network.on_next_commit = "blip"
    writer.add_event("reload", {})
    assert await writer.commit(record("Hello", cost=1.0))
    assert network.round_trips == 2
    assert log.query("SELECT count(*) FROM messages") == log.query("SELECT count(*) FROM events") == [(1,)]
    assert log.query("SELECT cost FROM spend") == [(1.0,)]


async def test_a_commit_in_doubt_is_not_taken_for_done_and_its_row_is_ended_later(networked):
    network, writer, log = networked
    network.on_next_commit = "outage"
    doubted = running()
    writer.add_event("reload", {})
    writer.count_unrecorded("overloaded")
    assert not await writer.commit(doubted)
    assert log.query("SELECT outcome FROM requests") == [("running",)]
    doubted.outcome = "rejected"
    assert not any(await asyncio.gather(writer.commit(doubted), writer.commit(running())))
    network.is_down = False
    await until(lambda: writer.failure is None)
    assert log.query("SELECT id, outcome FROM requests") == [(doubted.id, "rejected")]
    events = "SELECT kind, detail ->> 'reason' AS reason, detail ->> 'count' AS count FROM events ORDER BY 1, 2"
    assert log.query(events) == [
        ("reload", None, None),
        ("unrecorded", "log_unwritable", "1"),
        ("unrecorded", "overloaded", "1"),
    ]


def write_directly(connection, log, number, *records):
    batch, lease = WriteBatch(records, [], {}), log.committer.lease
    arguments = lease.id, lease.restart, number, batch.digests, batch.contents, batch.records
    connection.execute("SELECT FROM write_batch($1, $2, $3, 'on', NULL, $4, $5, $6, '[]')", arguments)


async def test_a_batch_that_was_given_up_on_cannot_undo_a_later_one(log):
    ended, stale = record("Hello", cost=1.0), running()
    stale.id = ended.id
    connection = session(log.location)
    write_directly(connection, log, 2, ended)
    write_directly(connection, log, 1, stale)
    connection.close()
    assert log.query("SELECT outcome FROM requests") == log.query("SELECT outcome FROM attempts") == [("ok",)]


async def test_follow_misses_no_row_that_commits_late(log):
    other = await AnyLog(log.location).open("other")
    connection, late = session(log.location), record("Late")
    connection.execute("BEGIN")
    write_directly(connection, other, 1, late)
    first = await log.add("First")
    async with following(log, Filters(), 10) as next_ids:
        assert await next_ids() == [first.id]
        second = await log.add("Second")
        assert await next_ids() == [second.id]
        connection.execute("COMMIT")
        assert await next_ids() == [late.id]
    connection.close()
    await other.close()


@pytest.mark.parametrize("true_cost", [1.0, 0.125, None])
async def test_a_true_end_replaces_interrupted_and_its_charge(log, true_cost):
    started = running(team="lab", user_budgets=(Account("key", "app", user_digest("ann")),))
    await log.write(started)
    log.query(f"SELECT end_run({log.committer.lease.id})")
    assert log.query("SELECT cost FROM spend") == [(0.25,)] * 3
    started.outcome, started.attempts[0].outcome, started.cost = "ok", "ok", true_cost
    await log.write(started)
    assert log.query("SELECT outcome, error, cost, response_text FROM requests") == [("ok", None, true_cost, "Fine.")]
    assert log.query("SELECT outcome, error FROM attempts") == [("ok", None)]
    assert log.query("SELECT cost FROM spend") == [(true_cost or 0,)] * 3


async def test_gateways_that_share_messages_and_accounts_do_not_deadlock(log):
    other = await AnyLog(log.location).open("other")
    for round in range(10):
        texts = [f"{round} {number}" for number in range(30)]
        await asyncio.gather(
            *(
                each.write(*(record(text, key_name=text[2:], cost=1.0) for text in order))
                for each, order in ((log, texts), (other, texts[::-1]))
            )
        )
    await other.close()
    assert log.query("SELECT DISTINCT cost FROM spend") == [(20.0,)]
    assert log.query("SELECT count(*) FROM piece") == [(300,)]
