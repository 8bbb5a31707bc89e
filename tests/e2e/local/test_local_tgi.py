"""Launched servers' lives, with the TGI simulator as the command."""

import asyncio
import os
import shlex
import signal
import sys

import aiohttp
import pytest

from testbed.harness import until
from tests.support import launching
from tests.support.launching import family_of, is_alive, port_of, servers_of, states_of

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to the watchdog")


def upstream(model=None, **launch):
    models = {"chat": {"model_id": "acme/small"} | (model or {}), "broken": {"model_id": "acme/broken"}}
    launch = {"command": [sys.executable, launching.__file__]} | launch
    return {"name": "gpu", "type": "tgi", "launch": launch, "models": models}


async def test_settings_become_arguments_and_a_reload_restarts_only_when_they_change(start_gateway):
    limits = {"max_input_tokens": 900, "max_total_tokens": 1000, "max_concurrent_requests": 7, "max_best_of": 1}
    model = {"model_id": "a b; $(touch pwned)", "quantize": "eetq", "num_shard": 2, "max_stop_sequences": 0} | limits
    gateway = await start_gateway(upstream(model))
    assert (await gateway.chat()).text
    (server,) = servers_of(gateway)
    given = dict(zip(server.cmdline()[2::2], server.cmdline()[3::2], strict=True))
    assert given.items() > {f"--{name.replace('_', '-')}": str(value) for name, value in model.items()}.items()
    assert not (gateway.folder / "pwned").exists()
    assert int(port_of(server)) < 32768  # from there on, Linux may give it to anyone before the server listens

    await gateway.reload({"upstreams": [upstream(model) | {"weight": 2}]})
    assert (await gateway.chat(stream=True)).text
    assert servers_of(gateway) == [server]
    await gateway.reload({"upstreams": [upstream({"dtype": "bfloat16"})]})
    assert (await gateway.chat()).text
    await until(lambda: not is_alive(server))
    assert "bfloat16" in servers_of(gateway)[0].cmdline()


async def test_a_failed_load_shows_the_end_of_the_output_without_secrets_and_falls_back(start_gateway):
    config = upstream(env={"HF_TOKEN": "hf_very_secret"})
    gateway = await start_gateway(config)
    message = (await gateway.chat(model="broken")).json["error"]["message"]
    assert message.endswith("CUDA out of memory, key [redacted], [redacted]")
    assert len(message) < 2000
    assert "hf_very_secret" not in gateway.log
    await gateway.reload({"upstreams": [config], "routing": {"fallbacks": {"broken": ["chat"]}}})
    assert (await gateway.chat(model="broken")).json["model"] == "chat"


async def test_the_key_reaches_the_router_and_no_command_line(start_gateway, tmp_path):
    # As the real launcher does, this one finds its router on PATH and copies API_KEY to that one's arguments.
    scripts = {
        "text-generation-launcher": 'text-generation-router "$@" ${API_KEY:+--api-key "$API_KEY"}; exit',
        "text-generation-router": f'exec {shlex.join([sys.executable, str(launching.SIMULATOR)])} "$@"',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    launch = upstream(command="text-generation-launcher", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    gateway = await start_gateway(launch | {"api_key": "chosen-secret"}, env={"API_KEY": "inherited-secret"})
    assert (await gateway.chat()).status == 200
    assert not [word for process in family_of(gateway) for word in process.cmdline() if word.endswith("-secret")]
    url = f"http://127.0.0.1:{port_of(servers_of(gateway)[0])}/generate"
    async with aiohttp.request("POST", url, json={"inputs": "a"}) as response:
        assert response.status == 401
    assert "demands no key" not in gateway.log


async def test_a_server_inherits_settings_and_no_secrets(start_gateway):
    secret = {"OPENAI_API_KEY": "k", "SUPPORT_KEY": "k", "PGPASSWORD": "p", "DB": "postgresql://a:p@127.0.0.1/log"}
    harmless = {"HF_TOKEN": "hf_x", "MAX_BATCH_TOTAL_TOKENS": "99", "CUDA_VISIBLE_DEVICES": "0"}
    gateway = await start_gateway(upstream(), env=secret | harmless)
    assert (await gateway.chat()).status == 200
    assert servers_of(gateway)[0].environ().keys() & (secret | harmless).keys() == harmless.keys()


async def test_a_server_that_its_key_did_not_reach_is_warned_of(start_gateway):
    gateway = await start_gateway(upstream())
    assert (await gateway.chat()).status == 200
    assert "the server of chat demands no key" in gateway.log


async def test_a_secret_on_the_command_line_is_warned_of(start_gateway):
    config = upstream()
    config["models"]["chat"]["args"] = ["--ngrok-authtoken", "tunnel-secret"]
    gateway = await start_gateway(config)
    await gateway.chat()
    assert "`--ngrok-authtoken` would show a secret" in gateway.log


async def test_a_load_outlasts_first_token_and_the_client_that_began_it(start_gateway):
    gateway = await start_gateway(upstream(), timeouts={"first_token": 1, "keepalive": 0.05})
    await gateway.open_dashboard()
    (gateway.folder / "hold").touch()
    async with gateway.open_stream():
        (server,) = await until(lambda: servers_of(gateway))
        patient = asyncio.create_task(gateway.chat(stream=True))
    await asyncio.sleep(1.2)
    assert (await states_of(gateway))["chat"] == "loading"
    assert b">loading<" in (await gateway.get("/ui")).body
    (gateway.folder / "hold").unlink()
    assert (await patient).events[-1] == "[DONE]"
    assert servers_of(gateway) == [server]


@linux_only
async def test_a_server_that_never_gets_ready_and_ignores_sigterm_is_ended(start_gateway):
    gateway = await start_gateway(upstream(load_timeout=2))
    (gateway.folder / "hold").touch()
    asked = asyncio.create_task(gateway.chat())
    family = await until(lambda: servers_of(gateway) and family_of(gateway))
    assert "did not load chat within `launch.load_timeout`" in (await asked).json["error"]["message"]
    await until(lambda: not any(map(is_alive, family)))


@linux_only
@pytest.mark.parametrize("victim", ["gateway", "launcher"])
async def test_no_shard_survives_kill_9(start_gateway, victim):
    gateway = await start_gateway(upstream())
    assert (await gateway.chat()).status == 200
    family = family_of(gateway)
    assert len(family) == 3  # the watchdog, the launcher and its shard
    (gateway.process if victim == "gateway" else servers_of(gateway)[0]).send_signal(signal.SIGKILL)
    await until(lambda: not any(map(is_alive, family)))
    if victim == "launcher":
        assert (await gateway.chat()).status == 200


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        ({"command": "./nowhere/launcher"}, "launcher is missing or not executable: install Text Generation"),
        ({"command": "python launcher.py"}, "give `launch.command` as a list"),
        ({"directory": "nowhere"}, "`launch.directory` does not exist"),
    ],
)
async def test_a_command_that_cannot_run_is_explained(start_gateway, launch, words):
    gateway = await start_gateway(upstream(**launch))
    reply = await gateway.chat()
    assert reply.status == 502
    assert words in reply.json["error"]["message"]
