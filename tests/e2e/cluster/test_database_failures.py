"""What happens to real databases: a network that goes silent, a replica that is promoted, a pooler in between."""

import asyncio
import json
import signal
import subprocess
import time
from contextlib import asynccontextmanager

import pytest

from gateway.audit.record import timestamp
from testbed.harness import COMMAND, until
from testbed.network import running_network
from testbed.postgres import PGBOUNCER, USER, query, running_postgres, session
from testbed.scripted import ANSWER
from tests.support.faults import paused

KEY = {"name": "app", "key": "sk-app", "roles": ["admin"]}
PRICED = {"chat": {"price": {"input": 100_000, "output": 200_000}}}  # a scripted answer then costs 1.6
SEAL_KEY = "a seal's key that is long enough to be taken"
needs_pgbouncer = pytest.mark.skipif(not PGBOUNCER, reason="PgBouncer is not installed")


@pytest.fixture
def start_node(start_gateway):
    async def start(upstream, url, key=None, audit=None, slots=None, **settings):
        target = upstream.config(models=PRICED, **({"max_concurrency": slots} if slots else {}))
        return await start_gateway(
            target, keys=[KEY | (key or {})], audit={"database": url} | (audit or {}), **settings
        )

    return start


@pytest.fixture
def network(postgres):
    with running_network(postgres.port) as running:
        yield running


@pytest.fixture
def server():
    with running_postgres() as running:
        yield running


def spent(url):
    return query(url, "SELECT sum(cost) FROM spend")[0]["sum"]


def events(url, kind):
    return [json.loads(row["detail"]) for row in query(url, "SELECT detail FROM events WHERE kind = $1", kind)]


def with_own_role(url):
    """As a managed service gives it: no superuser."""
    name = url.rpartition("/")[2]
    password = url.partition("@")[0].rpartition(":")[2]
    query(url, f"CREATE ROLE {name} LOGIN PASSWORD '{password}'")
    query(url, f"ALTER DATABASE {name} OWNER TO {name}")
    return name, url.replace(f"//{USER}:", f"//{name}:")


async def answers_with(status, ask):
    deadline = time.monotonic() + 15
    while (reply := await ask()).status != status:
        assert time.monotonic() < deadline, reply.body
        await asyncio.sleep(0.1)
    return reply


@asynccontextmanager
async def following(url, *command):
    """Yields a function that waits for the id in the next line of the command."""
    process = await asyncio.create_subprocess_exec(*COMMAND, *command, "-f", "--database", url, stdout=subprocess.PIPE)

    async def next_id():
        return json.loads(await asyncio.wait_for(process.stdout.readline(), 25))["id"]

    try:
        yield next_id
        process.send_signal(signal.SIGINT)
        assert (await process.communicate())[0] == b"" and process.returncode == 0
    finally:
        if process.returncode is None:
            process.kill()


@pytest.mark.parametrize("statement", [b'"outcome":"ok"', b'"demands"', b'"asking":[0,1,0]'])
async def test_a_gateway_that_is_cut_off_within_a_statement_delays_nobody(
    start_node, scripted, postgres_url, network, statement
):
    upstream, limits = await scripted(), {"key": {"budget": {"day": 1e6}}, "slots": 5}
    sick, well = [await start_node(upstream, url, **limits) for url in (network.leading_to(postgres_url), postgres_url)]
    network.falls_silent_at = statement
    stuck = asyncio.create_task(sick.chat("sk-app"))
    await until(lambda: network.is_silent)
    assert [(await well.chat("sk-app")).status for _ in range(2)] == [200, 200]
    assert (await well.get("/health")).json == {"status": "ok"} and "CANNOT BE WRITTEN" not in well.log
    await sick.stop(signal.SIGKILL)
    await asyncio.gather(stuck, return_exceptions=True)


@pytest.mark.parametrize("role", ["the gateway's", "a superuser"])
async def test_an_erasure_that_stalls_within_a_statement_is_ended(start_node, scripted, postgres_url, network, role):
    _, url = with_own_role(postgres_url)
    gateway = await start_node(await scripted(), url)
    await gateway.chat("sk-app")
    network.falls_silent_at = b"DELETE FROM reply"
    erase, its_url = ["erase", "--key", "app", "--yes", "--database"], postgres_url if role == "a superuser" else url
    with subprocess.Popen([*COMMAND, *erase, network.leading_to(its_url)]) as stalled:
        try:
            await until(lambda: network.is_silent)
            await answers_with(200, lambda: gateway.chat("sk-app"))
        finally:
            stalled.kill()
    await until(lambda: role == "a superuser" or "Ended" in gateway.log)
    assert ("Ended 1 database session" in gateway.log) == (role == "the gateway's")  # otherwise the server ends it
    assert (await gateway.command(*erase, url)).returncode == 0
    assert query(url, "SELECT * FROM messages") == []


async def test_a_promoted_replica_brings_back_no_key(start_node, scripted, server):
    gateway = await start_node(await scripted(), server.url(), managed_keys=True)

    async def add(name):
        done = await gateway.command("key", "add", name)
        (secret,) = [word for word in done.stdout.split() if len(word) > 30]
        await answers_with(200, lambda: gateway.chat(secret))
        return secret

    first, leaked = await add("first"), await add("leaked")
    server.make_replica()
    second = await add("second")
    await gateway.command("key", "revoke", "leaked")
    await answers_with(401, lambda: gateway.chat(leaked))
    gateway.process.send_signal(signal.SIGSTOP)  # so that the next change is there before it has seen the loss
    try:
        server.fail_over()
        assert (await gateway.command("key", "revoke", "first")).returncode == 0
    finally:
        gateway.process.send_signal(signal.SIGCONT)
    await answers_with(401, lambda: gateway.chat(first))
    await until(lambda: sum(each["action"] == "restore" for each in events(server.url(), "key")) == 2)
    newcomer = await start_node(await scripted(), server.url(), managed_keys=True)
    for node in (gateway, newcomer):
        await answers_with(200, lambda node=node: node.chat(second))
        assert [(await node.chat(secret)).status for secret in (first, leaked)] == [401, 401]


async def test_a_revocation_that_was_lost_unseen_is_asked_for_again(start_node, scripted, server):
    def now():
        return timestamp()[:19]

    gateway = await start_node(await scripted(), server.url(), managed_keys=True)
    await gateway.command("key", "add", "leaked")
    stopped_at = now()
    await gateway.stop()
    server.make_replica()
    revoked_at = now()
    assert (await gateway.command("key", "revoke", "leaked")).returncode == 0
    server.fail_over()
    first, second = [await start_node(await scripted(), server.url(), managed_keys=True) for _ in range(2)]
    await second.stop()
    (noted,) = events(server.url(), "database_recovered")
    assert stopped_at <= noted["whole_until"] <= revoked_at
    assert f"after {noted['whole_until']} UTC. Repeat every erasure since then, and every revocation" in first.log


@pytest.mark.parametrize("command", [["export"], ["logs", "--format=jsonl"]], ids=["export", "logs"])
async def test_a_promotion_is_noted_and_the_seal_and_a_follower_go_on(start_node, scripted, server, command):
    gates, url = [asyncio.Event(), asyncio.Event()], server.url()
    upstream = await scripted(*map(paused, gates))
    gateway = await start_node(upstream, url, key={"budget": {"day": 1e6}}, audit={"seal_key": SEAL_KEY})
    async with following(url, *command) as next_id, gateway.open_stream("sk-app") as end_lost:
        # A sequence is saved 32 numbers ahead. Without those, the replica gives the lost requests' numbers again.
        query(url, "SELECT setval(pg_get_serial_sequence('request', 'seq'), max(seq)) FROM request")
        server.make_replica()
        gates[0].set()
        await end_lost.read()
        async with gateway.open_stream("sk-app") as across:
            lost = [end_lost.headers["x-request-id"], *[(await gateway.chat("sk-app")).id for _ in range(20)]]
            assert [await next_id() for _ in lost] == lost
            # One that was settled after the promotion would be charged without a row.
            await until(lambda: len(query(url, "SELECT FROM holding")) == 1)
            server.fail_over()
            (noted,) = await until(lambda: events(url, "commits_lost"))
            later = (await gateway.chat("sk-app")).id  # it takes the number of the one that is running
            gates[1].set()
            await across.read()
        running = across.headers["x-request-id"]
        corrected = [lost[0]] if command == ["export"] else []  # `logs` lists no request twice
        for id in (*corrected, later, running):
            assert await next_id() == id
    assert (noted["count"], set(noted["requests"])) == (22, {running, *lost})
    assert len(events(url, "database_recovered")) == 1
    await gateway.stop()
    rows = query(url, "SELECT outcome, content_missing, cost FROM requests ORDER BY started_at")
    assert [tuple(row.values())[:2] for row in rows] == [("interrupted", None), ("ok", "lost"), ("ok", None)]
    assert spent(url) == pytest.approx(sum(row["cost"] for row in rows))
    verified = await gateway.command("verify")
    assert verified.returncode == 0, verified.stdout + verified.stderr


async def test_an_export_outlasts_a_restart_and_a_silence(start_node, scripted, server):
    gateway = await start_node(await scripted(), server.url())

    async def answered():
        return (await answers_with(200, lambda: gateway.chat("sk-app"))).id

    with running_network(server.port) as network:
        async with following(network.leading_to(server.url()), "export") as next_id:
            assert await answered() == await next_id()
            server.stop()
            server.start()
            await answers_with(200, lambda: gateway.get("/health"))
            assert await answered() == await next_id()
            network.recover()
            assert await answered() == await next_id()
    assert events(server.url(), "commits_lost") == events(server.url(), "database_recovered") == []


async def test_a_limit_holds_at_any_default_isolation(start_node, scripted, postgres_url):
    name = postgres_url.rpartition("/")[2]
    query(postgres_url, f"ALTER DATABASE {name} SET default_transaction_isolation = 'repeatable read'")
    upstream = await scripted()
    nodes = [await start_node(upstream, postgres_url, key={"requests_per_minute": 1}) for _ in range(3)]
    with session(postgres_url) as holder:  # so that all three have begun before any is decided
        holder.execute("SELECT pg_advisory_lock(1280068936, hashtext('key app'))")
        replies = asyncio.gather(*(node.chat("sk-app") for node in nodes))
        waiting = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'"
        await until(lambda: len(query(postgres_url, waiting)) == 3)
    assert sorted(reply.status for reply in await replies) == [200, 429, 429]


async def test_a_request_that_was_pruned_while_it_ran_is_charged_and_counted_once(start_node, scripted, postgres_url):
    gate, budgets = asyncio.Event(), {"budget": {"day": 1e6}, "per_user": {"budget": {"day": 1e6}}}
    gateway = await start_node(await scripted(paused(gate)), postgres_url, key=budgets, audit={"seal_key": SEAL_KEY})
    async with gateway.open_stream("sk-app", user="ann") as stream:
        gateway.process.send_signal(signal.SIGSTOP)
        try:
            query(postgres_url, "SELECT end_run(id) FROM run")
            gateway.write_config(gateway.config | {"audit": gateway.config["audit"] | {"keep_days": 1e-9}})
            assert "Deleted 1 request" in (await gateway.command("prune")).stdout
        finally:
            gateway.process.send_signal(signal.SIGCONT)
        gate.set()
        await stream.read()
    await gateway.stop()
    assert query(postgres_url, "SELECT cost FROM spend") == [{"cost": pytest.approx(1.6)}] * 2
    for _ in ("with its new row", "after that is pruned too"):
        usage = json.loads((await gateway.command("usage", "--format", "jsonl")).stdout)
        assert (usage["requests"], usage["ok"], usage["failed"], usage["cost"]) == (1, 1, 0, pytest.approx(1.6))
        await gateway.command("prune")
    assert not query(postgres_url, "SELECT FROM requests")
    assert (await gateway.command("verify")).returncode == 0


async def test_health_fails_while_no_connection_can_be_had(start_node, scripted, postgres_url):
    role, url = with_own_role(postgres_url)
    gateway = await start_node(await scripted(), url, key={"requests_per_minute": 1000})
    query(postgres_url, f"ALTER ROLE {role} CONNECTION LIMIT 0")
    assert (await gateway.chat("sk-app")).status == 503
    assert (await gateway.get("/health")).status == 503
    query(postgres_url, f"ALTER ROLE {role} CONNECTION LIMIT -1")
    await answers_with(200, lambda: gateway.get("/health"))
    assert (await gateway.chat("sk-app")).status == 200


async def test_eight_connections_serve_every_feature_while_long_work_is_stuck(
    start_node, scripted, postgres_url, network
):
    gateway = await start_node(
        await scripted(),
        network.leading_to(postgres_url),
        key={"requests_per_minute": 100_000},
        audit={"seal_key": SEAL_KEY},
        slots=4,
        managed_keys=True,
    )
    (secret,) = [word for word in (await gateway.command("key", "add", "other")).stdout.split() if len(word) > 30]
    await answers_with(200, lambda: gateway.chat(secret))

    network.most_connections = 0  # the command has had one too

    async def converse():
        body = {"model": "chat", "input": "Hello"}
        for _ in range(3):
            reply = await gateway.post("/v1/responses", body, "sk-app")
            assert reply.status == 200, reply.body
            body["previous_response_id"] = reply.json["id"]

    with session(postgres_url) as holder:
        holder.execute("BEGIN; LOCK search_segment, key_use")  # which chores and these pages read
        await gateway.reload(gateway.config | {"audit": gateway.config["audit"] | {"keep_days": 30}})
        pages = asyncio.gather(*(gateway.get(path, "sk-app") for path in ["/ui/requests?text=Hello", "/ui/keys"] * 5))
        stuck = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'"
        await until(lambda: len(query(postgres_url, stuck)) >= 2)
        await asyncio.gather(*(converse() for _ in range(20)))
        await gateway.post("/admin/keys/other", key="sk-app", method="DELETE")
        assert (await gateway.chat(secret)).status == 401
        await until(lambda: not query(postgres_url, "SELECT FROM request_proof WHERE tag IS NOT NULL"))
        assert not pages.done()
    assert {page.status for page in await pages} == {200}
    assert network.most_connections == 8


@needs_pgbouncer
@pytest.mark.parametrize("mode", ["transaction", "session"])
async def test_gateways_share_everything_through_a_pooler(start_node, scripted, postgres, postgres_url, mode):
    upstream = await scripted(paused(asyncio.Event()))
    settings = {"key": {"budget": {"day": 1e6}}, "audit": {"seal_key": SEAL_KEY}, "slots": 1, "managed_keys": True}
    with postgres.pooled(postgres_url, mode) as url:
        one, other = [await start_node(upstream, url, **settings) for _ in range(2)]
        async with one.open_stream("sk-app") as stream:
            waiting = asyncio.create_task(other.chat("sk-app"))
            await until(lambda: query(postgres_url, "SELECT FROM slot_share WHERE wanted = 1"))
            cancelled = await other.post(f"/v1/requests/{stream.headers['x-request-id']}/cancel", {}, "sk-app")
            assert cancelled.status < 300
            assert (await asyncio.wait_for(waiting, 5)).text == ANSWER
        assert (await one.get("/ui/requests?text=Hello", "sk-app")).status == 200
        await asyncio.gather(one.stop(), other.stop())
        for command in (["key", "add", "new"], ["erase", "--key", "app", "--yes"], ["verify"], ["sql", "SELECT 1"]):
            assert (await one.command(*command)).returncode == 0
    assert "ERROR" not in one.log + other.log


@needs_pgbouncer
async def test_an_isolation_that_a_pooler_would_keep_is_refused(start_node, scripted, postgres, postgres_url):
    name = postgres_url.rpartition("/")[2]
    query(postgres_url, f"ALTER DATABASE {name} SET default_transaction_isolation = 'serializable'")
    with postgres.pooled(postgres_url) as url, pytest.raises(AssertionError, match="ALTER ROLE gateway SET default_tr"):
        await start_node(await scripted(), url)
