"""When a key's sign-in ends, and that it counts as a use of the key."""

import asyncio
import json

from testbed.harness import until
from testbed.postgres import query, running_postgres

ADMIN = {"name": "admin", "key": "sk-admin", "roles": ["admin"]}


async def sign_in(gateway, key="sk-admin"):
    signed_in = await gateway.post("/ui", f"key={key}".encode())
    return {"Cookie": signed_in.headers["Set-Cookie"].partition(";")[0]}


async def test_a_sign_in_does_not_come_back_with_its_key_after_a_restart(start_gateway, scripted, postgres_url):
    keys = [ADMIN, ADMIN | {"name": "other", "key": "sk-other"}]
    audit = {"database": postgres_url}
    gateway = await start_gateway((await scripted()).config(), keys=keys, managed_keys=True, audit=audit)
    managed = (await gateway.command("key", "add", "made", "--set", "roles=admin")).stdout.strip()
    await gateway.get("/admin/keys", "sk-admin")
    cookies = [await sign_in(gateway, key) for key in ("sk-admin", managed, "sk-other")]
    await gateway.stop()
    for is_enabled in ("false", "true"):
        await gateway.command("key", "set", "made", "--set", f"enabled={is_enabled}")
    gateway.write_config(gateway.config | {"keys": [ADMIN | {"enabled": False}, keys[1]]})
    await gateway.start()
    await gateway.reload(gateway.config | {"keys": keys})
    assert [(await gateway.get("/ui/live", headers=cookie)).status for cookie in cookies] == [401, 401, 200]


async def test_signing_out_holds_although_the_database_is_away(start_gateway, scripted):
    with running_postgres() as server:
        gateway = await start_gateway((await scripted()).config(), keys=[ADMIN], audit={"database": server.url()})
        cookie = await sign_in(gateway)
        server.kill()
        signed_out = await gateway.post("/ui", b"sign_out=1", headers=cookie)
        assert signed_out.status == 303 and "Max-Age=0" in signed_out.headers["Set-Cookie"]
        assert (await gateway.get("/ui/live", headers=cookie)).status == 401
        await asyncio.to_thread(server.start)
        await until(lambda: not query(server.url(), "SELECT FROM dashboard_session"))
        await gateway.stop()


async def test_the_dashboard_the_admin_api_and_the_metrics_are_uses_of_a_key(start_gateway, scripted):
    paths = {"page": "/ui", "api": "/admin/keys", "scraper": "/metrics", "idle": None}
    keys = [{"name": name, "key": f"sk-{name}", "roles": ["admin"]} for name in paths]
    gateway = await start_gateway((await scripted()).config(), keys=keys)
    for name, path in paths.items():
        assert not path or (await gateway.get(path, f"sk-{name}")).status == 200
    listed = (await gateway.get("/admin/keys", "sk-api")).json["data"]
    assert [bool(key["last_used"]) for key in listed] == [True, True, True, False]
    await until(lambda: len(gateway.sql("SELECT * FROM key_use")) == 3)
    lines = (await gateway.command("key", "list", "--format", "jsonl")).stdout.splitlines()
    assert [bool(json.loads(line)["last_used"]) for line in lines] == [True, True, True, False]
