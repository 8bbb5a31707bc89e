"""Reloading, stopping and cancelling."""

import asyncio
import hashlib
import re
import signal
import sys
from importlib.util import find_spec

import aiohttp
import psutil
import pytest

from testbed.harness import GatewayProcess, until
from testbed.scripted import ANSWER, FOREVER, after
from testbed.simulators.replicate import ReplicateSimulator
from tests.support.faults import eventually, keys, launch, origin, paused, refusal, rest_of, secret


async def test_a_reload_changes_routes_and_keys_with_streams_unbroken(start_gateway, scripted):
    gate = asyncio.Event()
    old, new = await scripted(default=paused(gate)), await scripted()
    gateway = await start_gateway(old.config("old"), keys=keys("stays", "goes"))

    async with gateway.open_stream(secret("stays")) as kept, gateway.open_stream(secret("goes")) as removed:
        await gateway.reload({"upstreams": [new.config("new")], "keys": keys("stays", "comes")})
        cancelled = await rest_of(removed)
        assert origin(await gateway.chat(secret("comes"))) == "new"
        assert (await gateway.chat(secret("goes"))).status == 401
        await until(lambda: old.requests[1].was_abandoned)
        gate.set()
        whole = await rest_of(kept)

    assert (whole.text, whole.events[-1]) == (ANSWER, "[DONE]")
    assert cancelled.events[-1]["error"]["code"] == "invalid_api_key"
    assert (await gateway.row(cancelled.id))["outcome"] == "cancelled"
    assert gateway.events("reload")[0]["sha256"] == hashlib.sha256(gateway.config_path.read_bytes()).hexdigest()


async def test_a_reload_keeps_count_of_the_slots_in_use(start_gateway, scripted):
    gate = asyncio.Event()
    upstream = await scripted(default=after(gate))
    gateway = await start_gateway(upstream.config(max_concurrency=1))
    requests = [await launch(gateway) for _ in range(4)]

    await gateway.reload({"upstreams": [upstream.config(max_concurrency=2, models={"chat": "renamed"})]})
    await until(lambda: upstream.active == 2)
    gate.set()

    assert {reply.status for reply in await asyncio.gather(*requests)} == {200}
    assert upstream.most_active == 2


async def test_a_bad_file_is_reported_and_the_old_one_stays(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config(), keys=keys("a"))
    good = gateway.config_path.read_bytes()
    files = {
        "retires": good + b"routing: {retires: 2}\n",
        "line": good + b"routing: [\n",
        "authentication off": good.partition(b"keys:")[0],
        "NOT_SET_ANYWHERE": good + b"node: ${NOT_SET_ANYWHERE}\n",
        "config.yaml": b"\xff\xfe\x00",
        "upstreams": b"",
        "exist": None,
    }

    for cause, content in files.items():
        seen = len(gateway.log)
        gateway.config_path.unlink() if content is None else gateway.config_path.write_bytes(content)
        gateway.process.send_signal(signal.SIGHUP)
        await until(lambda seen=seen: "old configuration stays" in gateway.log[seen:])
        assert cause in gateway.log[seen:]
        assert [(await gateway.chat(key)).status for key in (secret("a"), None)] == [200, 401]
    assert len(gateway.events("reload_failed")) == len(files) and not gateway.events("reload")


async def test_a_setting_that_needs_a_restart_says_so(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config(), node="before")
    changes = {"listen": "127.0.0.1:1", "node": "after", "log_format": "json"}

    await gateway.reload(
        changes | {"audit": {"database": "other.db", "sync": "full"}, "upstreams": [upstream.config("renamed")]}
    )

    for name in (*changes, "audit.database", "audit.sync"):
        assert f"`{name}` needs a restart" in gateway.log
    row = await gateway.row((await gateway.chat()).id)
    assert (row["node"], row["upstream"]) == ("before", "renamed")


async def test_watch_follows_saves_in_place_and_by_rename(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config("first"), arguments=["--watch"])
    assert origin(await gateway.chat()) == "first"
    good = gateway.config_path.read_text()

    gateway.config_path.write_text("upstreams: [")
    await until(lambda: "old configuration stays" in gateway.log)
    gateway.config_path.write_text(good.replace("first", "second"))
    await eventually(gateway.chat, lambda reply: origin(reply) == "second")
    draft = gateway.folder / "draft"
    draft.write_text(good.replace("first", "third"))
    draft.replace(gateway.config_path)
    await eventually(gateway.chat, lambda reply: origin(reply) == "third")


async def test_sigterm_stops_accepting_and_lets_requests_finish(start_gateway, scripted):
    gate = asyncio.Event()
    gateway = await start_gateway((await scripted(paused(gate))).config(max_concurrency=1), timeouts={"shutdown": 100})

    async with gateway.open_stream() as response:
        waiting = await launch(gateway)
        assert (await gateway.get("/health")).status == 200  # leaves a connection open
        gateway.process.terminate()
        await until(lambda: "Stopping" in gateway.log)
        assert refusal(await gateway.chat()) == (503, "shutting_down")
        with pytest.raises(aiohttp.ClientConnectorError):
            await gateway.chat()
        gate.set()
        assert (await rest_of(response)).text == (await waiting).text == ANSWER

    await until(lambda: gateway.process.poll() is not None)
    assert gateway.process.returncode == 0
    assert [row["outcome"] for row in gateway.sql("SELECT * FROM requests ORDER BY id")] == ["ok", "ok", "rejected"]
    assert gateway.events("stop") == [{"interrupted": 0}]


@pytest.mark.parametrize("is_impatient", [False, True])
async def test_what_outlasts_the_shutdown_is_interrupted(start_gateway, scripted, is_impatient):
    upstream = await scripted(paused(asyncio.Event()), after(FOREVER))
    gateway = await start_gateway(
        upstream.config(max_concurrency=2), timeouts={"shutdown": 600 if is_impatient else 0.2}
    )

    async with gateway.open_stream() as response:
        buffered, waiting = await launch(gateway), await launch(gateway)
        await until(lambda: upstream.active == 2)
        if is_impatient:
            gateway.process.terminate()
            await until(lambda: "Stopping" in gateway.log)
        assert await gateway.stop() == 0
        streamed = await rest_of(response)

    assert streamed.events[-1]["error"]["code"] == "shutting_down"
    assert refusal(await buffered) == refusal(await waiting) == (503, "shutting_down")
    assert [row["outcome"] for row in gateway.sql("SELECT * FROM requests")] == ["interrupted"] * 3
    assert [row["outcome"] for row in gateway.sql("SELECT * FROM attempts")] == ["interrupted"] * 2
    assert (await gateway.row(streamed.id))["response_text"] == "Hello"


async def test_sigterm_cancels_replicate_predictions(start_gateway, serve):
    replicate = ReplicateSimulator(tokens=["word "] * 400, token_delay=0.2)
    cloud = {"name": "cloud", "type": "replicate", "url": await serve(replicate.app()), "api_key": replicate.token}
    cloud["models"] = {"chat": "meta/meta-llama-3-8b-instruct"}
    gateway = await start_gateway(cloud, timeouts={"shutdown": 0})

    async with gateway.open_stream() as response:
        buffered = await launch(gateway)
        await until(lambda: len(replicate.predictions) == 2)
        assert await gateway.stop() == 0
        assert (await rest_of(response)).events[-1]["error"]["code"] == "shutting_down"

    assert (await buffered).status == 503
    assert [prediction.status for prediction in replicate.predictions] == ["canceled"] * 2


async def test_only_a_dead_gateways_rows_are_marked_interrupted(start_gateway, scripted):
    upstream = await scripted(default=after(FOREVER))
    first = await start_gateway(upstream.config())
    request = await launch(first)
    await until(lambda: upstream.active)

    second = await start_gateway(upstream.config(), audit={"database": str(first.database)})
    assert first.sql("SELECT outcome FROM requests") == [{"outcome": "running"}]
    await first.stop(signal.SIGKILL)
    with pytest.raises(aiohttp.ClientError):
        await request
    await second.stop()
    await second.start()

    assert [attempt["outcome"] for attempt in await first.attempts()] == ["interrupted"]
    assert (await first.row())["outcome"] == "interrupted"


async def test_a_request_is_cancelled_by_its_own_key_or_an_admin(start_gateway, scripted):
    upstream = await scripted(default=paused(asyncio.Event()))
    gateway = await start_gateway(upstream.config(), keys=keys("owner", "other") + keys("boss", roles=["admin"]))

    for canceller in ("owner", "boss"):
        async with gateway.open_stream(secret("owner")) as response:
            path = f"/v1/requests/{response.headers['x-request-id']}/cancel"
            assert (await gateway.post(path)).status == 401
            assert refusal(await gateway.post(path, key=secret("other"))) == (404, "request_not_found")
            assert (await gateway.post(path, key=secret(canceller))).json["cancelled"] is True
            streamed = await rest_of(response)
        assert streamed.events[-1]["error"]["code"] == "request_cancelled"
        row = await gateway.row(streamed.id)
        assert (row["outcome"], row["response_text"]) == ("cancelled", "Hello")
        assert (await gateway.post(path, key=secret(canceller))).status == 404

    buffered = await launch(gateway, secret("owner"))
    (running,) = gateway.sql("SELECT id FROM requests WHERE outcome = 'running'")
    await gateway.post(f"/v1/requests/{running['id']}/cancel", key=secret("owner"))
    assert refusal(await buffered) == (499, "request_cancelled")
    await until(lambda: upstream.active == 0)


UNUSED_BY_DEFAULT = (
    *(f"gateway.{name}" for name in ("alerts", "batches", "cache", "dashboard", "guards", "local", "mcp", "prompts")),
    *(f"gateway.{name}" for name in ("sso", "tracing", "transcripts", "cluster.ledger", "prices.catalogue")),
    *(f"gateway.{name}" for name in ("db.postgres", "audit.seal.proving", "audit.upkeep.deletion", "server.admin")),
    *(f"gateway.{name}" for name in ("dialects.anthropic", "dialects.responses", "upstreams.anthropic")),
    *("jinja2", "re2", "psycopg", "opentelemetry", "cryptography", "botocore", "google", "azure"),
)


async def test_a_default_gateway_stays_small_and_imports_no_feature(tmp_path, scripted):
    """In a new interpreter, since a fork would have all that the fork server has imported."""
    upstream = await scripted()
    command = [sys.executable, "-v", "-m", "gateway"]
    gateway = GatewayProcess(tmp_path, {"upstreams": [upstream.config("only")]}, command=command)
    try:
        await gateway.start()
        assert [(await gateway.chat(stream=stream)).status for stream in (False, True)] == [200, 200]
        await until(lambda: "import 'gateway.audit.search.building'" in gateway.log, 60)  # the last chore to begin
        assert psutil.Process(gateway.process.pid).memory_info().rss < 80e6
    finally:
        await gateway.close()
    imported = set(re.findall(r"^import '([\w.]+)'", gateway.log, re.MULTILINE))
    assert "gateway.pipeline.steps" in imported
    assert sorted(imported.intersection(UNUSED_BY_DEFAULT)) == []
    assert all(find_spec(name) for name in UNUSED_BY_DEFAULT if name.startswith("gateway."))
