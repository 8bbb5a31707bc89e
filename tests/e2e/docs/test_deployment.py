"""The files in deploy/, and the example in docs/guides/routing.md."""

import asyncio
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gateway.config.schema import Limits, Timeouts
from testbed.harness import ROOT, free_port, is_listening, run_command, until, url_of
from testbed.scripted import ANSWER, FOREVER, ScriptedUpstream, after
from tests.support.faults import keys, origin, paused, refusal, rest_of, said, secret

UNIT = (ROOT / "deploy" / "gateway.service").read_text()
SNIPPET = (ROOT / "deploy" / "nginx.conf").read_text()


def number_after(name, text):
    return int(re.search(rf"^\s*{name}[ =](\d+)", text, re.MULTILINE)[1])


@pytest.fixture
async def put_behind_nginx(tmp_path):
    program = shutil.which("nginx")
    if program is None:
        assert not os.environ.get("CI"), "nginx is not on PATH"
        pytest.skip("nginx is not on PATH")
    processes = []

    async def start(gateway):
        port = free_port()
        folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        location = SNIPPET.replace("http://127.0.0.1:4000", gateway.url)
        (tmp_path / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; events {}\n"
            f"http {{ access_log off; {folders} server {{ listen 127.0.0.1:{port};\n{location} }} }}"
        )
        processes.append(subprocess.Popen([program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]))
        await until(lambda: is_listening(port))
        gateway.url = f"http://127.0.0.1:{port}"

    yield start
    for process in processes:
        process.kill()
        process.wait()


async def test_through_real_nginx(start_gateway, scripted, put_behind_nginx):
    gate = asyncio.Event()
    upstream = await scripted(paused(gate), after(FOREVER))
    gateway = await start_gateway(upstream.config(), keys=keys("a"), trusted_proxies=["127.0.0.1"])
    await put_behind_nginx(gateway)
    key = secret("a")

    async with gateway.open_stream(key) as response:
        await response.content.readuntil(b"Hello")  # while the upstream holds the rest back
        gate.set()
        assert (await rest_of(response)).events[-1] == "[DONE]"

    leaving = asyncio.create_task(gateway.chat(key))
    await until(lambda: len(upstream.requests) == 2)
    leaving.cancel()
    await until(lambda: upstream.requests[1].was_abandoned)

    large = await gateway.chat(key, {"X-Forwarded-For": "192.0.2.7"}, messages=said("x" * 3 * 2**20))
    assert large.text == ANSWER and (await gateway.row(large.id))["client_ip"] == "192.0.2.7"
    oversized = bytes(Limits().max_body_bytes + 1)
    assert refusal(await gateway.post("/v1/chat/completions", io.BytesIO(oversized), key)) == (413, "request_too_large")


async def test_a_token_with_hundreds_of_groups_passes_nginx(start_gateway, scripted, put_behind_nginx):
    sso = {"issuer": f"http://127.0.0.1:{free_port()}", "client_id": "id", "public_url": "http://127.0.0.1"}
    gateway = await start_gateway((await scripted()).config(), sso=sso | {"groups": {"staff": {}}})
    await put_behind_nginx(gateway)
    assert refusal(await gateway.chat("x" * 60_000)) == (401, "invalid_api_key")


def test_the_numbers_fit_the_gateways_defaults():
    timeouts = Timeouts()
    assert number_after("client_max_body_size", SNIPPET) > max(Limits().max_body_mb, Limits().max_file_mb)
    assert number_after("proxy_read_timeout", SNIPPET) > timeouts.queue + timeouts.total
    assert number_after("send_timeout", SNIPPET) == number_after("client_body_timeout", SNIPPET) == timeouts.idle
    assert number_after("TimeoutStopSec", UNIT) >= timeouts.shutdown + 30


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not on PATH")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "gateway.service"
    unit.write_text(UNIT.replace("/opt/gateway/bin", str(Path(sys.executable).parent)))
    verified = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert verified.returncode == 0 and "gateway.service" not in verified.stderr, verified.stderr


async def test_a_new_gateway_takes_the_port_while_the_old_one_finishes(start_gateway, scripted):
    gate = asyncio.Event()
    upstream, listen = await scripted(paused(gate)), f"127.0.0.1:{free_port()}"
    old = await start_gateway(upstream.config(), listen=listen, timeouts={"shutdown": 100})

    async with old.open_stream() as response:
        old.process.terminate()
        await until(lambda: "Stopping" in old.log)
        new = await start_gateway(upstream.config(), listen=listen, audit={"database": str(old.database)})
        later = await new.chat()
        gate.set()
        earlier = await rest_of(response)

    assert [(await old.row(reply.id))["response_text"] for reply in (earlier, later)] == [ANSWER] * 2


async def test_the_two_boxes_and_cloud_example(start_gateway, scripted, aiohttp_server):
    page = (ROOT / "docs/guides/routing.md").read_text()
    config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    command, output = re.search(r"```console\n\$ gateway (.*?)\n(.*?)```", page, re.DOTALL).groups()
    env = {"STAFF_KEY": secret("staff"), "LEGAL_KEY": secret("legal"), "CLOUD_KEY": secret("cloud")}
    boxes, cloud = [], await scripted()
    for upstream in config["upstreams"][:2]:
        boxes.append(await aiohttp_server(ScriptedUpstream().app()))
        upstream["url"] = url_of(boxes[-1])
    config["upstreams"][2]["url"] = cloud.url
    gateway = await start_gateway(*config.pop("upstreams"), env=env, **config)

    async def origins(name):
        return {origin(await gateway.chat(secret(name))) for _ in range(4)}

    assert await origins("staff") == {"gpu-1", "gpu-2"}
    await boxes[0].close()
    assert await origins("staff") == await origins("legal") == {"gpu-2"}
    await boxes[1].close()
    assert (await gateway.chat(secret("legal"))).status == 502 and not cloud.requests
    assert await origins("staff") == {"cloud"}
    assert (await gateway.row())["cost"] > 0
    assert run_command(*command.split(), cwd=gateway.folder, env=env).stdout == output
