"""What only a shared ledger and shared slots must do, on a real PostgreSQL."""

import asyncio
import socket

import pytest
from msgspec.structs import replace

from gateway.audit.ownership import Owner, Scope
from gateway.config.postgres_url import PostgresUrl
from gateway.config.schema import Budget, Quota, key_digest
from gateway.core.account import Account, user_digest
from gateway.core.call import Priority
from gateway.core.errors import ApiError
from gateway.db.connection import StoreError
from gateway.db.postgres import parameters
from gateway.db.postgres.async_connection import AsyncConnection
from gateway.limits.ledger import Charge, Reservation, exceeded
from gateway.routing.queue import Queue
from gateway.upstreams.slots import Waiter
from testbed.harness import until
from testbed.postgres import query, running_postgres
from tests.support.audit_log import today
from tests.support.nodes import running_nodes

KEY = Account("key", "a")
QUOTA = Quota(max_concurrency=1, tokens_per_minute=1000, budget=Budget(day=10))
RESERVATION = Reservation(KEY, QUOTA, is_start=True, tokens=100, cost=4)
ADD_ROW = """
    INSERT INTO request (id, run, started_at, node, key_name, end_user, endpoint, stream, outcome)
    VALUES ($1, $2, now(), 'node', 'a', 'ann', '/route', false, 'running')
"""
# As the writer does it: the request's cost and the spend in one transaction.
CHARGE_ROW = """
    WITH before AS (SELECT coalesce(cost, 0) AS cost FROM request WHERE id = $1),
    after AS (UPDATE request SET cost = $2, outcome = $3, prompt_tokens = 7 WHERE id = $1 RETURNING request AS whole)
    SELECT add_spend(charges_of(whole, $2 - before.cost)) FROM before, after
"""
COUNT_LOOKS = """
    CREATE FUNCTION tally_of(demand, text) RETURNS tally LANGUAGE sql
    AS $$ SELECT nextval('looks'); SELECT true_tally_of($1, $2) $$
"""


@pytest.fixture
async def nodes(postgres_url):
    async with running_nodes(postgres_url, 3) as running:
        yield running


def settle(node, request_id, cost=0, tokens=0):
    node.ledger.settle(request_id, [(KEY, QUOTA)], Charge(today(), tokens, cost))


async def money(node):
    balance = await node.ledger.balance(KEY)
    return balance.spent_today, balance.reserved_cost


async def wait_for(slots, seconds=30, max_queue=100, priority=Priority.NORMAL):
    """As routing does it."""
    free = await slots.ask("model", priority) if slots.must_ask else None
    return free or await Queue().wait(Waiter("client", "model", [slots], seconds, priority=priority), max_queue, 30)


def lose_next_answer(monkeypatch, channel):
    async def commit_and_break(*arguments, **options):
        monkeypatch.undo()
        await AsyncConnection.fetch_row(channel._connection, *arguments, **options)
        raise ConnectionResetError

    monkeypatch.setattr(channel._connection, "fetch_row", commit_and_break)


@pytest.mark.parametrize("is_settled_first", [False, True])
async def test_a_cost_is_always_either_reserved_or_spent(nodes, postgres_url, is_settled_first):
    one, other, _ = nodes
    await one.ledger.take("req_1", [RESERVATION])
    query(postgres_url, ADD_ROW, "req_1", one.lease.id)
    assert await money(other) == (0, 4)
    query(postgres_url, CHARGE_ROW, "req_1", 1.0, "running")  # an attempt that failed
    assert await money(other) == (1, 3)
    (own,) = await one.ledger.take("req_1", [Reservation(KEY, QUOTA, cost=5, billed=1)])
    assert (own.spent_today, own.reserved_cost, await money(other)) == (0, 0, (1, 4))

    if is_settled_first:
        settle(one, "req_1", cost=3, tokens=7)
        await one.quiet()
    else:
        query(postgres_url, CHARGE_ROW, "req_1", 3.0, "ok")
    (seen,) = await other.ledger.take("req_2", [replace(RESERVATION, cost=0)])
    assert (seen.active, seen.tokens.used, seen.reserved_tokens, await money(other)) == (0, 7, 0, (3, 0))

    query(postgres_url, CHARGE_ROW, "req_1", 3.0, "ok")
    settle(one, "req_1", cost=3, tokens=7)
    await one.quiet()
    assert await money(other) == (3, 0)
    query(postgres_url, "SELECT sweep_shared()")
    assert query(postgres_url, "SELECT request_id FROM holding") == [{"request_id": "req_2"}]


async def test_a_take_is_one_round_and_a_request_without_limits_none(nodes):
    ledger = nodes[0].ledger
    ledger.settle("req_0", [(KEY, Quota())], Charge(today(), 5, 5))
    assert nodes[0].slots(None).has_room("model")
    nodes[0].slots(None).take("model").release()
    await asyncio.sleep(0.1)
    assert ledger.rounds == nodes[0].peers._slots.rounds == 0
    await ledger.take("req_1", [RESERVATION, replace(RESERVATION, account=Account("team", "t"))])
    assert ledger.rounds == 1


async def test_a_round_looks_at_a_keys_running_requests_once(nodes, postgres_url):
    query(postgres_url, "CREATE SEQUENCE looks")
    query(postgres_url, "ALTER FUNCTION tally_of RENAME TO true_tally_of")
    query(postgres_url, COUNT_LOOKS)
    one, reservation = nodes[0], replace(RESERVATION, quota=Quota(budget=Budget(day=1000)))
    await asyncio.gather(*(one.ledger.take(f"req_{number}", [reservation]) for number in range(50)))
    for number in range(50):
        settle(one, f"req_{number}", cost=1)
    await one.quiet()
    assert query(postgres_url, "SELECT last_value FROM looks") == [{"last_value": 2}]


@pytest.mark.parametrize("turns", range(4))
async def test_a_cancelled_take_or_ask_leaks_nothing(nodes, postgres_url, turns):
    one, slots = nodes[0], nodes[0].slots(1)
    tasks = [asyncio.create_task(job) for job in (one.ledger.take("req_1", [RESERVATION]), slots.ask("model"))]
    for _ in range(turns):
        await asyncio.sleep(0)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    settle(one, "req_1")
    await one.quiet()
    assert query(postgres_url, "SELECT FROM holding UNION ALL SELECT FROM slot_share WHERE held + wanted > 0") == []


async def test_a_lost_answer_leaks_nothing_and_doubles_nothing(nodes, monkeypatch):
    one, other, _ = nodes
    lose_next_answer(monkeypatch, one.ledger)
    with pytest.raises(ApiError, match="cannot be reached"):
        await one.ledger.take("req_1", [RESERVATION])
    settle(one, "req_1")
    (balance,) = await one.ledger.take("req_2", [RESERVATION])
    assert balance.active == 0

    lose_next_answer(monkeypatch, one.ledger)
    settle(one, "req_2", cost=9, tokens=7)
    await until(lambda: one.thresholds)
    (balance,) = await other.ledger.take("req_3", [RESERVATION])
    assert (balance.spent_today, balance.tokens.used, len(one.thresholds)) == (9, 7, 1)

    lose_next_answer(monkeypatch, one.peers._slots)
    with pytest.raises(ApiError, match="cannot be reached"):
        await one.slots(1).ask("model")
    assert await wait_for(other.slots(1))


async def test_a_ledger_tries_again_although_its_timer_ran_out_during_the_round_that_failed(nodes, monkeypatch):
    one = nodes[0]
    one.serves_alone = True
    await one.ledger.take("req_1", [RESERVATION])

    async def stall_and_break(*arguments, **options):
        monkeypatch.undo()
        settle(one, "req_1")
        await asyncio.sleep(0.1)
        raise TimeoutError

    monkeypatch.setattr(one.ledger._connection, "fetch_row", stall_and_break)
    await one.ledger.take("req_2", [RESERVATION])
    assert one.ledger.is_down
    await until(lambda: not one.ledger.is_down)


async def test_nobody_waits_for_a_database_that_is_known_not_to_answer(nodes, monkeypatch):
    one, tries = nodes[0], []

    async def time_out(link, query, *values, seconds):
        tries.append(query)
        raise TimeoutError

    monkeypatch.setattr(AsyncConnection, "fetch_row", time_out)
    with pytest.raises(StoreError):
        await one.lease.renew()
    for number in range(3):
        for refused in (one.ledger.take(f"req_{number}", [RESERVATION]), one.slots(1).ask("model")):
            with pytest.raises(ApiError, match="cannot be reached"):
                await refused
    assert (tries.count(one.ledger.statement), tries.count(one.peers._slots.statement)) == (1, 1)
    monkeypatch.undo()
    await one.lease.renew()
    assert await one.slots(1).ask("model")


async def test_a_stopping_node_sends_all_its_settlements(nodes):
    for number in range(250):
        settle(nodes[0], f"req_{number}", cost=1)
    await nodes[0].ledger.close()
    assert await money(nodes[1]) == (250, 0)


async def test_a_value_that_the_database_refuses_does_not_stop_the_ledger(nodes):
    ledger = nodes[0].ledger
    await ledger.take("req_1", [RESERVATION])
    ledger.settle("req_1", [(KEY, QUOTA)], Charge("no day", 1, 1))
    await nodes[0].quiet()
    assert (await ledger.balance(KEY)).active == 0


async def test_what_a_node_holds_dies_with_its_lease_and_a_frozen_node_puts_it_back(nodes, postgres_url):
    one, other, _ = nodes
    await one.ledger.take("req_1", [RESERVATION])
    await one.slots(1).ask("model")
    waiting = asyncio.create_task(wait_for(other.slots(1)))
    await until(lambda: query(postgres_url, "SELECT FROM slot_share WHERE wanted = 1"))

    async with one.lease._turn:  # so that its heartbeat stands still
        query(postgres_url, "SELECT end_run($1)", one.lease.id)
        assert await money(other) == (0, 0)
        (await waiting).release()

    (balance,) = await one.ledger.take("req_2", [RESERVATION])  # which finds the lease gone
    assert (exceeded(RESERVATION, balance), balance.reserved_cost) == ("max_concurrency", 4)
    await one.quiet()
    assert await other.slots(1).ask("model") is None


async def test_erasure_and_retention_reach_a_users_counts(nodes, postgres_url):
    user, quota = KEY._replace(user=user_digest("ann")), Quota(requests_per_minute=5, budget=Budget(day=1))
    ledger = nodes[0].ledger
    await ledger.take("req_1", [Reservation(user, quota, is_start=True, cost=1)])
    ledger.settle("req_1", [(user, quota)], Charge(today(), 0, 1))
    await nodes[0].quiet()
    query(postgres_url, ADD_ROW, "req_1", 0)
    counts = "SELECT (SELECT count(*) FROM threshold) AS announced, (SELECT count(*) FROM minute_entry) AS counted"
    assert query(postgres_url, counts) == [{"announced": 2, "counted": 1}]
    query(postgres_url, "DELETE FROM spend")
    query(postgres_url, "UPDATE request SET end_user = NULL")
    assert query(postgres_url, counts) == [{"announced": 0, "counted": 0}]


async def test_a_free_slot_takes_no_place_or_time_in_the_queue(nodes):
    taken = [await wait_for(node.slots(2), seconds=0, max_queue=0) for node in nodes]
    assert [slot is not None for slot in taken] == [True, True, False]
    with pytest.raises(ApiError, match="Too many requests are waiting"):
        await wait_for(nodes[2].slots(2), max_queue=0)
    assert await wait_for(nodes[2].slots(2, "another"), seconds=0)


async def test_a_freed_slot_wakes_another_node_which_does_not_poll(nodes, postgres_url):
    slot = await wait_for(nodes[0].slots(1))
    waiting = asyncio.create_task(wait_for(nodes[1].slots(1)))
    await until(lambda: query(postgres_url, "SELECT FROM slot_share WHERE wanted = 1"))
    await asyncio.sleep(0.3)
    await nodes[1].quiet()
    rounds = nodes[1].peers._slots.rounds
    await asyncio.sleep(0.6)
    assert not waiting.done() and nodes[1].peers._slots.rounds == rounds
    slot.release()
    assert await waiting


async def test_a_new_limit_counts_at_once_although_a_node_only_holds_its_slot(nodes):
    await wait_for(nodes[0].slots(1))
    waiting = asyncio.create_task(wait_for(nodes[1].slots(2), seconds=5))
    await until(lambda: nodes[1].slots(2).waiting)
    await nodes[1].quiet()
    nodes[0].slots(2)
    assert await waiting


async def test_nodes_take_turns_and_never_exceed_the_slots(nodes, postgres_url):
    served, running, most = [], set(), 0

    async def request(number):
        nonlocal most
        slot = await wait_for(nodes[number].slots(2))
        served.append(number)
        running.add(slot)
        most = max(most, len(running))
        await asyncio.sleep(0.003)
        running.remove(slot)
        slot.release()

    blockers = [await wait_for(nodes[0].slots(2)) for _ in range(2)]
    requests = asyncio.gather(*map(request, [0] * 60 + [1] * 5 + [2] * 5))
    await until(lambda: query(postgres_url, "SELECT sum(wanted) FROM slot_share") == [{"sum": 70}])
    for slot in blockers:
        slot.release()
    await requests
    assert most <= 2 and set(served[30:]) == {0}


async def test_priority_holds_across_nodes(nodes, postgres_url):
    served = []

    async def request(number, priority):
        slot = await wait_for(nodes[number].slots(1), priority=priority)
        served.append(priority)
        slot.release()

    blocker = await wait_for(nodes[0].slots(1))
    high, normal, low = Priority
    asked = [(0, low), (0, low), (1, low), (1, normal), (1, normal), (2, normal), (2, high), (2, high), (0, normal)]
    requests = asyncio.gather(*(request(*each) for each in asked))
    await until(lambda: query(postgres_url, "SELECT sum(wanted) FROM slot_share") == [{"sum": len(asked)}])
    blocker.release()
    await requests
    assert served == sorted(priority for _, priority in asked)


async def test_cancelling_reaches_only_the_node_and_key_that_it_names(nodes, postgres_url):
    one, other, third = nodes
    for request_id in ("req_1", "req_2"):
        query(postgres_url, ADD_ROW, request_id, one.lease.id)
    of_a, of_b, of_nobody = (Scope(owner=Owner(key_name)).has for key_name in ("a", "b", None))
    for request_id, is_allowed in (("req_1", of_b), ("req_3", of_a), ("\0\udcff", of_a)):
        assert not await other.peers.cancel("id", request_id, is_allowed)
    assert not await other.peers.cancel("endpoint", "/route", of_nobody)
    assert await other.peers.cancel("id", "req_1", of_a)
    await until(lambda: one.cancelled == ["req_1"])
    assert await other.peers.cancel("endpoint", "/route", of_a)
    await until(lambda: "req_2" in one.cancelled and not query(postgres_url, "SELECT FROM cancellation"))
    assert other.cancelled == third.cancelled == []


async def test_a_sign_in_holds_everywhere_until_it_ends(nodes, postgres_url):
    one, other, _ = (node.peers.sign_ins for node in nodes)
    digest = "ab" * 32
    await one.add("cookie", digest, "admin", 60)
    await one.add("stale", digest, "admin", -1)
    assert [await other.find(cookie) for cookie in ("cookie", "stale", "\udcff")] == [digest, None, None]
    assert digest not in str(query(postgres_url, "SELECT row::text FROM dashboard_session AS row"))
    await other.remove([key_digest("cookie")])
    assert await one.find("cookie") is None


async def test_those_who_wait_for_a_slot_learn_of_the_databases_death():
    with running_postgres() as server:
        async with running_nodes(server.url(), 3) as (holder, strict, lenient):
            lenient.serves_alone = True
            await holder.slots(1).ask("model")
            waiting = asyncio.gather(*(wait_for(node.slots(1)) for node in (strict, lenient)))
            await until(lambda: len(query(server.url(), "SELECT FROM slot_share WHERE wanted = 1")) == 2)
            await asyncio.gather(strict.quiet(), lenient.quiet())
            server.kill()
            dismissed, served = await asyncio.wait_for(waiting, 10)
            assert dismissed is None and served


async def test_a_host_that_does_not_answer_is_passed_over(postgres_url, monkeypatch):
    monkeypatch.setattr(parameters, "CONNECT_SECONDS", 2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = postgres_url.replace("@", f"@127.0.0.1:{silent.getsockname()[1]},") + "?target_session_attrs=primary"
        (await AsyncConnection(PostgresUrl(url)).connected()).close()


async def test_a_statement_has_its_own_time_and_an_idle_connection_is_kept(postgres_url):
    link = AsyncConnection(PostgresUrl(postgres_url))
    backend = await link.fetch_row("SELECT pg_backend_pid()", seconds=0.5)
    await asyncio.sleep(0.6)
    assert await link.fetch_row("SELECT pg_backend_pid()", seconds=30) == backend
    with pytest.raises(TimeoutError):
        await link.fetch_row("SELECT pg_sleep(5)", seconds=0.05)
    assert await link.fetch_row("SELECT pg_backend_pid()", seconds=30) != backend
    link.close()


async def test_through_the_databases_death():
    with running_postgres() as server:
        async with running_nodes(server.url(), 2) as (strict, lenient):
            lenient.serves_alone = True
            await lenient.ledger.take("req_0", [RESERVATION])
            settle(lenient, "req_0", cost=2)
            await lenient.ledger.take("req_1", [Reservation(KEY, QUOTA, cost=0)])
            await strict.ledger.take("req_2", [RESERVATION])
            await strict.slots(2).ask("model")
            await strict.peers.sign_ins.add("cookie", "ab" * 32, "ops", 1)  # a commit that waits for all before it
            server.kill()

            for refused in (strict.ledger.take("req_3", [RESERVATION]), wait_for(strict.slots(2))):
                with pytest.raises(ApiError, match="cannot be reached"):
                    await refused
            settle(strict, "req_3")
            balances = [(await lenient.ledger.take(id, [RESERVATION]))[0] for id in ("req_4", "req_5")]
            assert [(each.active, each.spent_today) for each in balances] == [(0, 2), (1, 2)]
            settle(lenient, "req_4", cost=3)
            assert await wait_for(lenient.slots(2), seconds=0)

            await asyncio.to_thread(server.start)
            await until(lambda: not any(each.is_down for node in (strict, lenient) for each in node.peers._channels))
            assert await money(strict) == (5, 4)
            assert await strict.slots(2).ask("model") is None
