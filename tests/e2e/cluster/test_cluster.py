"""Real gateways on one PostgreSQL, and the handover of a port. tests/unit/test_sharing.py has the finer cases."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter

import pytest
import yaml

from gateway.server.configuration import parse_config
from testbed.chaos import cluster as chaos_cluster
from testbed.harness import ROOT, free_port, until
from testbed.postgres import query, running_postgres
from testbed.scripted import ANSWER, FOREVER, after
from tests.support.faults import origin, paused, refusal, rest_of

PRICED = {"chat": {"price": {"input": 100_000, "output": 200_000}}}  # a scripted answer then costs 1.6
KEYS = [
    {"name": "admin", "key": "sk-admin", "roles": ["admin"]},
    {"name": "rate", "key": "sk-rate", "requests_per_minute": 5},
    {"name": "single", "key": "sk-single", "max_concurrency": 1},
    {"name": "budget", "key": "sk-budget", "budget": {"month": 4}},
]


@pytest.fixture
def start_pair(start_gateway):
    def start(url, *upstreams, **settings):
        settings = {"keys": KEYS, "audit": {"database": url}} | settings
        return asyncio.gather(*(start_gateway(*upstreams, node=name, **settings) for name in ("one", "two")))

    return start


async def sign_in(gateway):
    signed_in = await gateway.post("/ui", b"key=sk-admin")
    gateway._session.cookie_jar.clear()
    return {"Cookie": signed_in.headers["Set-Cookie"].partition(";")[0]}


async def test_limits_and_slots_hold_across_gateways(start_pair, scripted, postgres_url):
    upstream = await scripted(default=after(0.02))
    pair = await start_pair(postgres_url, upstream.config(models=PRICED, max_concurrency=2))

    burst = await asyncio.gather(*(node.chat(key) for node in pair * 8 for key in ("sk-rate", "sk-admin")))
    assert Counter(reply.status for reply in burst) == {200: 5 + 16, 429: 11}
    assert upstream.most_active <= 2

    # Whoever has its answer has released its place, whichever gateway it asks next.
    assert [(await node.chat("sk-single")).status for node in pair * 5] == [200] * 10

    assert [(await node.chat("sk-budget")).status for node in pair * 2] == [200, 200, 200, 429]
    usage = (await pair[1].get("/v1/usage", "sk-budget")).json
    assert (usage["spent"]["month"], usage["reserved"]) == (4.8, 0)
    announced = "SELECT (detail ->> 'percent')::int AS percent FROM events WHERE kind = 'budget' ORDER BY 1"
    await until(lambda: query(postgres_url, announced) == [{"percent": 80}, {"percent": 100}])


async def test_a_pool_without_a_queue_fills_up_and_then_refuses(start_pair, scripted, postgres_url):
    gate = asyncio.Event()
    boxes = [await scripted(default=after(gate)) for _ in range(2)]
    pool = [box.config(f"box-{number}", pool="boxes", max_concurrency=1) for number, box in enumerate(boxes)]
    pair = await start_pair(postgres_url, *pool, timeouts={"queue": 0}, limits={"max_queue": 0})
    running = asyncio.gather(*(node.chat("sk-admin") for node in pair))
    await until(lambda: all(box.active for box in boxes))
    assert refusal(await pair[0].chat("sk-admin")) == (429, "queue_timeout")
    gate.set()
    assert [reply.text for reply in await running] == [ANSWER] * 2


async def test_a_pool_with_shared_slots_keeps_its_weights_and_conversations(start_gateway, scripted, postgres_url):
    upstream = await scripted()
    pool = [upstream.config("big", pool="p", weight=2, max_concurrency=4), upstream.config("small", pool="p")]
    gateway = await start_gateway(*pool, audit={"database": postgres_url})
    openings = [[{"role": "user", "content": str(number)}] for number in range(6)]
    homes = [origin(await gateway.chat(messages=opening)) for opening in openings]
    assert Counter(homes) == {"big": 4, "small": 2}
    more = [{"role": "assistant", "content": ANSWER}, {"role": "user", "content": "Go on"}]
    assert [origin(await gateway.chat(messages=opening + more)) for opening in openings[1:]] == homes[1:]


async def test_cancelling_and_signing_in_work_from_any_gateway(start_pair, scripted, postgres_url):
    upstream = await scripted(paused(asyncio.Event()), after(FOREVER))
    one, two = await start_pair(postgres_url, upstream.config())

    async with one.open_stream("sk-single") as response:
        cancel = f"/v1/requests/{response.headers['x-request-id']}/cancel"
        assert refusal(await two.post(cancel, None, "sk-rate")) == (404, "request_not_found")
        assert (await two.post(cancel, None, "sk-single")).json["cancelled"]
        assert (await rest_of(response)).events[-1]["error"]["code"] == "request_cancelled"
    assert (await two.post(cancel, None, "sk-single")).status == 404

    asked = asyncio.create_task(
        one.post("/goinfer/completion", {"prompt": "Hi", "model": {"name": "chat"}}, "sk-single")
    )
    await until(lambda: len(upstream.requests) == 2)
    assert [(await two.get("/goinfer/completion/abort", key)).status for key in ("sk-rate", "sk-single")] == [202, 204]
    assert (await asked).status == 499

    cookie = await sign_in(one)
    assert (await two.get("/ui/live", headers=cookie)).status == 200
    await two.post("/ui", b"sign_out=1", headers=cookie)
    assert (await one.get("/ui/live", headers=cookie)).status == 401

    # A sign-in does not come back with its key.
    cookie, config = await sign_in(one), one.config
    await one.reload(config | {"keys": KEYS[1:]})
    await one.reload(config)
    assert [(await node.get("/ui/live", headers=cookie)).status for node in (one, two)] == [401, 401]


async def test_a_key_made_at_one_gateway_works_and_ends_at_the_other(start_pair, scripted, postgres_url):
    upstream = await scripted(paused(asyncio.Event()))
    one, two = await start_pair(postgres_url, upstream.config(), managed_keys=True)
    cookie = await sign_in(one)
    token = re.search(r'name="token" value="(\w+)"', (await one.get("/ui/keys", headers=cookie)).body.decode())[1]
    assert (await two.post("/ui/keys", f"action=add&name=ann&token={token}".encode(), headers=cookie)).status == 200
    secret = (await one.post("/admin/keys/ann/rotate", {}, "sk-admin")).json["key"]
    while (await two.get("/v1/usage", secret)).status == 401:
        await asyncio.sleep(0.05)
    async with two.open_stream(secret) as response:
        assert (await one.command("key", "revoke", "ann")).returncode == 0
        assert (await rest_of(response)).events[-1]["error"]["code"] == "invalid_api_key"


async def test_a_killed_gateways_slot_and_place_are_freed(start_pair, scripted, postgres_url):
    upstream = await scripted(paused(asyncio.Event()))
    one, two = await start_pair(postgres_url, upstream.config(max_concurrency=1))
    async with one.open_stream("sk-single"):
        await one.stop(signal.SIGKILL)
    assert refusal(await two.chat("sk-single")) == (429, "concurrency_limit_exceeded")
    waiting = asyncio.create_task(two.chat("sk-admin"))
    await until(lambda: query(postgres_url, "SELECT FROM slot_share WHERE wanted = 1"))
    # In place of ten seconds' wait.
    query(postgres_url, "UPDATE uptime SET reachable_since = pg_postmaster_start_time()")
    query(postgres_url, "SELECT end_run(id) FROM run WHERE node = 'one'")
    assert (await waiting).text == (await two.chat("sk-single")).text == ANSWER


async def test_what_is_held_outlasts_the_databases_death(start_pair, scripted):
    gate = asyncio.Event()
    upstream = await scripted(paused(gate))
    with running_postgres() as server:
        one, two = await start_pair(server.url(), upstream.config(max_concurrency=1), timeouts={"queue": 0})
        cookie = await sign_in(one)
        async with one.open_stream("sk-single") as response:
            server.kill()
            for key in ("sk-single", "sk-admin"):
                assert refusal(await two.chat(key)) == (503, "audit_unavailable")
            assert (await two.post("/v1/requests/req_1/cancel", None, "sk-admin")).status == 503
            assert (await two.get("/ui/live", headers=cookie)).status == 503
            await asyncio.to_thread(server.start)
            await until(lambda: len(query(server.url(), "SELECT FROM channel")) == 4)
            assert refusal(await two.chat("sk-single")) == (429, "concurrency_limit_exceeded")
            assert refusal(await two.chat("sk-admin")) == (429, "queue_timeout")
            gate.set()
            assert (await rest_of(response)).events[-1] == "[DONE]"
        # A gateway whose log is still failing lets a stream end before its row does.
        held = "SELECT FROM slot_share WHERE held > 0 UNION ALL SELECT FROM request WHERE outcome = 'running'"
        await until(lambda: "written again" in two.log and not query(server.url(), held))
        assert (await two.chat("sk-single")).text == ANSWER
        await asyncio.gather(one.stop(), two.stop())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems share a port differently")
@pytest.mark.parametrize("store", ["sqlite", "postgresql"])
async def test_an_upgrade_drops_no_request(start_gateway, scripted, postgres_url, tmp_path, store):
    gate, replies = asyncio.Event(), []
    upstream = await scripted(paused(gate))
    database = postgres_url if store == "postgresql" else str(tmp_path / "log.db")
    settings = {"listen": f"127.0.0.1:{free_port()}", "reuse_port": True, "audit": {"database": database}}
    old = await start_gateway(upstream.config("old"), **settings)

    async def keep_asking(headers):
        while old.process.poll() is None:
            replies.append(await old.chat(headers=headers))
            await asyncio.sleep(0.01)

    async with old.open_stream() as response:
        clients = asyncio.gather(*map(keep_asking, [{}, {}, {"Connection": "close"}, {"Connection": "close"}]))
        await start_gateway(upstream.config("new"), **settings)
        old.process.terminate()
        await until(lambda: "Stopping" in old.log)
        gate.set()
        assert (await rest_of(response)).events[-1] == "[DONE]"
    await clients

    assert {reply.status for reply in replies} == {200} and old.process.returncode == 0
    assert {reply.headers["x-gateway-upstream"] for reply in replies} == {"old", "new"}


def test_the_pages_example_and_the_deployment_files_agree(monkeypatch):
    page = (ROOT / "docs/guides/cluster.md").read_text()
    monkeypatch.setenv("DATABASE_URL", "postgresql://gateway@127.0.0.1/gateway")
    monkeypatch.setenv("APP_KEY", "sk-app")
    assert parse_config(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1].encode(), "page", ROOT).keys

    single, several = (
        set(re.findall(r"^\s*(\w+ [^#{;]*);", (ROOT / "deploy" / name).read_text(), re.MULTILINE))
        for name in ("nginx.conf", "nginx-cluster.conf")
    )
    assert single - several == {"proxy_pass http://127.0.0.1:4000", "proxy_next_upstream off"}
    services = yaml.safe_load((ROOT / "deploy" / "compose.yaml").read_text())["services"]
    assert {line.split()[1] for line in several if line.startswith("server")} == {
        f"{name}:4000" for name in services["nginx"]["depends_on"]
    }
    assert f"trusted_proxies: [{services['nginx']['networks']['default']['ipv4_address']}]" in page


def test_the_local_cluster():
    output = subprocess.check_output([sys.executable, "-m", "testbed.demos.cluster", "--once"], cwd=ROOT, text=True)
    assert re.findall(r"node-\d  (\d+)", output) == ["200"] * 4 + ["429"] * 2 and "Paris" in output


@pytest.mark.skipif(not shutil.which("nginx") and not os.environ.get("CI"), reason="nginx is not on PATH")
async def test_the_chaos_scripts_traffic_breaks_no_promise(tmp_path):
    """Without its accidents, each of which takes a lease's length. The tests above have one of each kind."""
    figures, findings = await chaos_cluster.run(tmp_path, accidents=0, seed=1)
    assert {name: cases for name, cases in findings.items() if cases} == {}
    assert figures["calls that took an upstream's last slot"] > 0
    assert figures["alerts"] > 0 and figures["batches"] > 0
