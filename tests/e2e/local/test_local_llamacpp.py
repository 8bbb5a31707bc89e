"""The gateway starting llama-server: the real one, and a stand-in for what must happen on cue."""

import asyncio
import hashlib
import signal
import sys

import aiohttp
import pytest
from aiohttp import web

from testbed.harness import until
from testbed.provision import llama_server, small_model
from tests.support import launching
from tests.support.launching import FRANCE, family_of, is_alive, port_of, servers_of, states_of

ENDLESS = {"max_tokens": 400, "ignore_eos": True}


def upstream(launch=None, **models):
    small = {"file": str(small_model()), "context_size": 512, "threads": 1, "defaults": {"max_tokens": 8}}
    models = {name: small | settings for name, settings in (models or {"chat": {}}).items()}
    launch = {"command": str(llama_server())} | (launch or {})
    return {"name": "laptop", "type": "llamacpp", "launch": launch, "models": models}


async def test_the_first_requests_download_the_file_and_start_one_server(start_gateway, serve):
    downloads = []

    async def send(request):
        downloads.append(request.path)
        return web.FileResponse(small_model())

    app = web.Application()
    app.router.add_get("/m.gguf", send)
    chat = {
        "file": "models/small.gguf",
        "download_url": f"{await serve(app)}/m.gguf",
        "sha256": hashlib.sha256(small_model().read_bytes()).hexdigest(),
        "gpu_layers": 0,
        "args": ["--parallel", "1"],
    }
    gateway = await start_gateway(upstream(chat=chat, twin=chat), timeouts={"keepalive": 0.05})
    (listed, _) = (await gateway.get("/v1/models")).json["data"]
    assert (listed["state"], listed["context_length"], downloads, family_of(gateway)) == ("unloaded", 512, [], [])

    asked = [gateway.chat(model=name, messages=FRANCE, temperature=0, stream=True) for name in ("chat", "twin", "chat")]
    for reply in await asyncio.gather(*asked):
        assert reply.body.startswith(b":")
        assert "Paris" in reply.text
    assert (await gateway.attempts(reply.id))[0]["private"] == 1
    assert await states_of(gateway) == {"chat": "loaded", "twin": "loaded"}
    assert downloads == ["/m.gguf"]
    (server,) = servers_of(gateway)
    command = " ".join(server.cmdline())
    assert "--ctx-size 512 --n-gpu-layers 0 --threads 1 --parallel 1 --host 127.0.0.1" in command
    assert server.environ()["LLAMA_API_KEY"] not in command
    async with aiohttp.request("POST", f"http://127.0.0.1:{port_of(server)}/v1/completions", json={}) as direct:
        assert direct.status == 401

    completion = await gateway.post("/v1/completions", {"model": "chat", "prompt": "1, 2, 3,", "temperature": 0})
    assert completion.json["choices"][0]["text"].startswith(" 4")
    tools = await gateway.chat(tools=[{"type": "function", "function": {"name": "f"}}])
    assert (tools.status, "tools" in tools.json["error"]["message"]) == (400, True)
    assert (await gateway.chat(model="other")).status == 404

    family = family_of(gateway)
    assert await gateway.stop() == 0
    assert not any(map(is_alive, family))
    (gateway.folder / "models" / "small.gguf").unlink()


async def test_a_swap_waits_for_the_running_answer_and_an_idle_model_is_stopped(start_gateway):
    gateway = await start_gateway(upstream({"ttl": 1}, chat={}, other={"context_size": 256}))
    async with gateway.open_stream(max_tokens=30, ignore_eos=True) as running:
        await running.content.readany()
        (first,) = servers_of(gateway)
        waiting = asyncio.create_task(gateway.chat(model="other"))
        assert (await running.read()).endswith(b"data: [DONE]\n\n")
    assert (await waiting).status == 200
    assert not is_alive(first)
    assert await states_of(gateway) == {"chat": "unloaded", "other": "loaded"}
    await until(lambda: "unloaded other" in gateway.log)
    assert family_of(gateway) == []


async def test_a_crash_is_reported_and_the_next_request_starts_afresh(start_gateway):
    gateway = await start_gateway(upstream(), routing={"resume": "never"})
    async with gateway.open_stream(**ENDLESS) as running:
        await running.content.readany()
        servers_of(gateway)[0].kill()
        last_event = (await running.read()).strip().splitlines()[-1]
    assert b"was killed by SIGKILL" in last_event
    assert b"127.0.0.1" not in last_event
    (attempt,) = await gateway.attempts()
    assert (attempt["outcome"], attempt["error_code"]) == ("truncated", "launch_failed")
    assert "slot" in attempt["error"]

    async with gateway.open_stream(**ENDLESS) as running:
        assert running.status == 200
        family = family_of(gateway)
        await gateway.stop(signal.SIGKILL)
    await until(lambda: not any(map(is_alive, family)))


async def test_a_file_that_is_no_model_gives_the_servers_own_words(start_gateway):
    gateway = await start_gateway(upstream(chat={"file": "config.yaml"}))
    reply = await gateway.chat()
    assert reply.status == 502
    assert "could not load chat: the server exited with status 1" in reply.json["error"]["message"]
    assert "failed to load model" in reply.json["error"]["message"]


def stand_in(launch=None, **models):
    models = {name: {"file": "config.yaml", "args": [name]} | settings for name, settings in models.items()}
    return upstream({"command": [sys.executable, launching.__file__]} | (launch or {}), **models)


def complete(gateway, model="a", prompt="Hi", key=None):
    return gateway.post("/v1/completions", {"model": model, "prompt": prompt}, key)


async def test_a_reload_restarts_only_the_changed_model_and_keeps_to_max_loaded(start_gateway):
    gateway = await start_gateway(stand_in({"max_loaded": 2}, a={}, b={}))
    await asyncio.gather(complete(gateway, "a"), complete(gateway, "b"))
    a, b = sorted(servers_of(gateway), key=lambda server: "b" in server.cmdline())
    await gateway.reload({"upstreams": [stand_in({"max_loaded": 2}, a={"price": {"input": 1}}, b={"threads": 2})]})
    await until(lambda: "unloaded b" in gateway.log)
    assert (await gateway.row((await complete(gateway)).id))["cost"] > 0
    assert (servers_of(gateway), is_alive(b)) == ([a], False)

    (gateway.folder / "hold").touch()
    async with gateway.open("/v1/completions", {"model": "a", "prompt": "Hi", "stream": True}) as running:
        await gateway.reload({"upstreams": [stand_in(a={"threads": 2})]})
        waiting = asyncio.create_task(complete(gateway))
        await asyncio.sleep(0.5)
        assert servers_of(gateway) == [a]
        (gateway.folder / "hold").unlink()
        assert (await running.read()).endswith(b"[DONE]\n\n")
    assert ((await waiting).status, is_alive(a)) == (200, False)


async def test_a_crashs_output_goes_to_the_log_and_to_no_client_who_shared_the_server(start_gateway):
    keys = [{"name": name, "key": name * 8} for name in ("one", "two")]
    gateway = await start_gateway(stand_in(a={}), keys=keys, routing={"retries": 0})
    alone = await complete(gateway, prompt="fatal", key="one" * 8)
    assert alone.json["error"]["message"].endswith("exited with status 3: prompt: fatal")
    assert (await complete(gateway, prompt="my diary", key="two" * 8)).status == 200
    shared = await complete(gateway, prompt="fatal", key="one" * 8)
    assert "exited with status 3" in shared.json["error"]["message"]
    assert "diary" not in f"{shared.body} {await gateway.attempts(shared.id)}"
    await until(lambda: "prompt: my diary" in gateway.log)


async def test_a_crashs_output_is_kept_nowhere_without_bodies(start_gateway):
    gateway = await start_gateway(stand_in(a={}), audit={"bodies": False}, routing={"retries": 0})
    assert (await complete(gateway, prompt="my diary")).status == 200
    assert "prompt: my diary" in (await complete(gateway, prompt="fatal")).json["error"]["message"]
    await until(lambda: "withheld" in gateway.log)
    await gateway.stop()
    assert b"diary" not in gateway.log.encode() + gateway.database.read_bytes()


async def test_a_request_right_behind_a_crash_gets_a_new_server(start_gateway):
    gateway = await start_gateway(stand_in(a={}), routing={"retries": 0})
    await complete(gateway)
    (server,) = servers_of(gateway)
    watchdog = server.parent()
    watchdog.suspend()  # so that the gateway does not know yet
    try:
        server.kill()
        await until(lambda: not is_alive(server))
        asked = asyncio.create_task(complete(gateway))
        await until(lambda: len(gateway.sql("SELECT 1 FROM attempts")) == 2)
        await asyncio.sleep(0.1)
    finally:
        watchdog.resume()
    assert (await asked).status == 200


async def test_requests_wait_for_a_servers_slots_and_its_api_key_can_be_chosen(start_gateway):
    gateway = await start_gateway(stand_in(a={}) | {"api_key": "chosen-key"}, routing={"retries": 0})
    (gateway.folder / "hold").touch()
    asked = asyncio.gather(complete(gateway), complete(gateway))
    await until(lambda: "loaded a" in gateway.log)
    await asyncio.sleep(0.3)
    (gateway.folder / "hold").unlink()
    assert [reply.status for reply in await asked] == [200, 200]
    (server,) = servers_of(gateway)
    assert (server.environ()["LLAMA_API_KEY"], "chosen-key" in str(server.cmdline())) == ("chosen-key", False)


@pytest.mark.parametrize("wanted", ["a", "b"], ids=["a slot", "a swap"])
async def test_a_wait_for_other_requests_ends_at_the_queue_timeout_and_rests_nothing(start_gateway, scripted, wanted):
    local = stand_in(a={}, b={})
    gateway = await start_gateway(local, timeouts={"queue": 0.2, "total": 20})
    (gateway.folder / "hold").touch()
    async with gateway.open("/v1/completions", {"model": "a", "prompt": "Hi", "stream": True}) as running:
        refused = await complete(gateway, wanted)
        assert (refused.status, refused.json["error"]["code"]) == (429, "queue_timeout")
        assert "Retry-After" in refused.headers
        await gateway.reload(gateway.config | {"upstreams": [local, (await scripted()).config(name="cloud")]})
        for _ in range(4):
            moved = await gateway.chat(model=wanted)
            attempts = [(each["upstream"], each["error_code"]) for each in await gateway.attempts(moved.id)]
            assert attempts == [("cloud", None)]  # nothing was sent to the laptop
            assert (await gateway.row(moved.id))["queue_ms"] >= 190
        (gateway.folder / "hold").unlink()
        assert (await running.read()).endswith(b"[DONE]\n\n")
    await until(lambda: f": loaded {wanted}" in gateway.log)
    assert (await complete(gateway, wanted)).headers["x-gateway-upstream"] == "laptop"
    assert "Resting" not in gateway.log


async def test_loading_and_swapping_out_an_idle_model_are_not_queueing(start_gateway):
    gateway = await start_gateway(upstream(chat={}, other={"context_size": 256}), timeouts={"queue": 0})
    for model in ("chat", "other"):
        reply = await gateway.chat(model=model)
        assert (reply.status, (await gateway.row(reply.id))["queue_ms"]) == (200, 0)
    async with gateway.open_stream(model="other", **ENDLESS) as running:
        await running.content.readany()
        assert (await gateway.chat()).status == 429


async def test_a_pool_shares_one_queue_timeout(start_gateway):
    pool = [stand_in(a={}) | {"name": name, "pool": "desks"} for name in ("one", "two")]
    gateway = await start_gateway(*pool, timeouts={"queue": 1})
    (gateway.folder / "hold").touch()
    asked = {"model": "a", "prompt": "Hi", "stream": True}
    async with gateway.open("/v1/completions", asked), gateway.open("/v1/completions", asked):
        refused = await complete(gateway)
        assert (refused.status, await gateway.attempts(refused.id)) == (429, [])
        assert 990 <= (await gateway.row(refused.id))["queue_ms"] < 1900


@pytest.mark.parametrize("is_loaded", [False, True], ids=["cold", "loaded"])
async def test_max_queue_the_metrics_and_the_dashboard_know_a_launched_models_line(start_gateway, is_loaded):
    gateway = await start_gateway(stand_in(a={}), limits={"max_queue": 2})
    await gateway.open_dashboard()
    if is_loaded:
        await complete(gateway)
    (gateway.folder / "hold").touch()
    asked = [asyncio.create_task(complete(gateway)) for _ in range(12)]
    await until(lambda: sum(task.done() for task in asked) == 9 and "loaded a" in gateway.log)

    metrics = (await gateway.get("/metrics")).body.decode()
    assert "gateway_queued_requests 2.0" in metrics
    for name, value in {"slots": 1, "active_requests": 1, "waiting_requests": 2}.items():
        assert f'gateway_upstream_{name}{{upstream="laptop"}} {value}.0' in metrics
    page = (await gateway.get("/ui")).body.decode()
    assert ("2 queued" in page, "1 of 1" in page, "no limit" in page) == (True, True, False)

    (gateway.folder / "hold").unlink()
    replies = await asyncio.gather(*asked)
    assert sorted(reply.json.get("error", {}).get("code", "ok") for reply in replies) == ["ok"] * 3 + ["queue_full"] * 9


async def test_a_person_does_not_wait_for_a_batch_at_a_launched_model(start_gateway):
    keys = [{"name": name, "key": name * 8} for name in ("batch", "person")]
    gateway = await start_gateway(stand_in(a={}), keys=keys)
    (gateway.folder / "hold").touch()
    asked = []
    for name in ["batch"] * 5 + ["person"]:
        asked.append(asyncio.create_task(complete(gateway, key=name * 8)))
        await until(lambda: len(gateway.sql("SELECT 1 FROM requests")) == len(asked))
    (gateway.folder / "hold").unlink()
    await asyncio.gather(*asked)
    served = gateway.sql("SELECT key_name FROM attempts JOIN requests ON id = request_id ORDER BY attempts.started_at")
    assert [row["key_name"] for row in served].index("person") == 2
