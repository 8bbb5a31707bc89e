"""The real command with `audit.seal_key`."""

import asyncio
import re
import shutil
import signal

import pytest

from testbed.harness import run_command, until
from testbed.scripted import failure
from tests.support import release_b1ffbf0 as release
from tests.support.faults import paused
from tests.support.own_verifier import verified_head
from tests.support.sealed_log import KEY, SealedLog

KEYS = [{"name": "ops", "key": "sk-ops", "roles": ["admin"]}]


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
async def test_a_served_log_verifies(store, request, tmp_path, scripted, start_gateway):
    log = SealedLog(tmp_path / "sealed.db" if store == "sqlite" else request.getfixturevalue("postgres_url"))
    upstream = await scripted(failure(503))
    audit = {"database": str(log.location), "seal_key": KEY}
    gateway = await start_gateway(upstream.config(), keys=KEYS, managed_keys=True, audit=audit)
    first = await gateway.chat("sk-ops", user="ann")
    history = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": first.text}] * 2
    await gateway.chat("sk-ops", {"x-conversation-id": "talk"}, messages=history, stream=True)
    assert (await gateway.chat("sk-ops", messages="malformed")).status == 400
    assert (await gateway.chat("sk-wrong")).status == 401
    assert (await gateway.post("/admin/keys", {"name": "web"}, "sk-ops")).status < 300
    await until(lambda: log.query("SELECT count(*) FROM seal_link WHERE kind = 'request'") == [(4,)])
    assert (await gateway.command("key", "revoke", "web")).returncode == 0
    await gateway.stop()
    head = re.findall(r"The seal's head is (\w+:\w+)", gateway.log)[-1]
    assert await log.head() == head == verified_head(log, KEY)
    assert KEY not in gateway.log


async def test_a_release_log_is_sealed_and_survives_a_kill(tmp_path, scripted, start_gateway):
    log = SealedLog(shutil.copy(release.FOLDER / "gateway.db", tmp_path / "old.db"))
    await log.run("migrate")
    assert "has no seal" in await log.problems()
    upstream = await scripted(paused(asyncio.Event()))
    audit = {"database": str(log.location), "seal_key": KEY}
    gateway = await start_gateway(upstream.config(), audit=audit)
    async with gateway.open_stream():
        await gateway.stop(signal.SIGKILL)
    await (await start_gateway(upstream.config(), audit=audit)).stop()
    assert "From before the seal" in await log.intact()
    assert verified_head(log, KEY) == await log.head()


async def test_only_commands_that_write_need_the_key(tmp_path):
    log = await SealedLog(tmp_path / "gateway.db").open()
    await log.add("Hello", days_ago=9)
    await log.seal()
    await log.close()
    settings = "managed_keys: true\nupstreams: [{name: up, type: llamacpp, url: 'http://127.0.0.1:1'}]\naudit:\n"
    (tmp_path / "config.yaml").write_text(f"{settings}  keep_days: 1\n  seal_key: ${{SEAL_KEY}}\n")
    (tmp_path / "keyless.yaml").write_text(f"{settings}  keep_days: 1\n")
    head = await log.head()
    for arguments in (["logs"], ["key", "list"]):
        assert run_command(*arguments, cwd=tmp_path).returncode == 0
    assert "SEAL_KEY" in run_command("prune", cwd=tmp_path).stderr
    for arguments in (["prune"], ["key", "add", "web"]):
        assert "needs its key" in run_command(*arguments, "--config", "keyless.yaml", cwd=tmp_path).stderr
    for command in ("check", "verify"):
        refusal = run_command(command, cwd=tmp_path, env={"SEAL_KEY": "too-brief"}).stderr
        assert "at least 32 characters" in refusal and "too-brief" not in refusal
    assert await log.head() == head
    assert "Deleted 1 request" in run_command("prune", cwd=tmp_path, env={"SEAL_KEY": KEY}).stdout
    await log.intact("--head", head)
