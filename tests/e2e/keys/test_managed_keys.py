"""Keys that are made at run time, by command and over HTTP."""

import asyncio
import json
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from urllib.parse import quote, urlencode

import pytest

from gateway.config.schema import expiry_of
from testbed.harness import ROOT, GatewayProcess, until
from testbed.scripted import after
from tests.support.faults import keys, refusal, secret

OPS = secret("ops")
SETTINGS = {"managed_keys": True, "keys": keys("ops", roles=["admin"]), "teams": [{"name": "lab"}]}


@pytest.fixture
async def upstream(scripted):
    return await scripted()


@pytest.fixture
async def gateway(start_gateway, upstream):
    return await start_gateway(upstream.config(), **SETTINGS)


async def admin(gateway, method, path="", body=None, key=OPS):
    return await gateway.post(f"/admin/keys{path}", body, key, method=method)


async def made(gateway, name, **rules):
    reply = await admin(gateway, "POST", body={"name": name} | rules)
    assert reply.status == 201, reply.body
    return reply.json["key"]


async def store_rules(gateway, name, **rules):
    """As an earlier release could, which checked less."""
    await gateway.stop()
    with closing(sqlite3.connect(gateway.database)) as connection, connection:
        connection.execute("UPDATE managed_key SET rules = ? WHERE name = ?", (json.dumps(rules), name))
    await gateway.start()


def refused(reply, status, words):
    return reply.status == status and words in reply.json["error"]["message"]


async def test_a_keys_life_over_http(gateway):
    name = "ann/{é} <b>"
    path = f"/{quote(name, safe='')}"
    first = await made(gateway, name, team="lab", deny="${HOME}", budget={"day": 5})
    assert (await gateway.row((await gateway.chat(first)).id))["team"] == "lab"
    changed = await admin(gateway, "PATCH", path, {"allow": ["other"], "budget": None})
    assert changed.json["rules"] == {"team": "lab", "deny": ["${HOME}"], "allow": ["other"]}
    assert (await gateway.chat(first)).status == 403
    await admin(gateway, "PATCH", path, {"allow": None})

    second = (await admin(gateway, "POST", f"{path}/rotate", {"grace": 600})).json["key"]
    assert [(await gateway.chat(each)).status for each in (first, second)] == [200, 200]
    third = (await admin(gateway, "POST", f"{path}/rotate")).json["key"]
    assert [(await gateway.chat(each)).status for each in (first, second, third)] == [401, 401, 200]
    listing = await admin(gateway, "GET")
    assert [(key["name"], key["source"], bool(key["last_used"])) for key in listing.json["data"]] == [
        ("ops", "file", True),
        (name, "managed", True),
    ]
    assert b"sk-" not in listing.body

    assert (await admin(gateway, "DELETE", path)).json["state"] == "revoked"
    reply = await gateway.chat(third)
    assert refused(reply, 401, "revoked") and (await gateway.row(reply.id))["key_name"] == name
    assert refused(await admin(gateway, "POST", body={"name": name}), 409, "inherit")
    assert refused(await admin(gateway, "POST", f"{path}/rotate"), 409, "revoked")
    assert [(event["action"], event["by"], event["via"]) for event in gateway.events("key")] == [
        (action, "ops", "api") for action in ("add", "set", "set", "rotate", "rotate", "revoke")
    ]
    stored = b"".join(file.read_bytes() for file in gateway.folder.iterdir())
    assert not any(each.encode() in stored for each in (first, second, third))


async def test_what_http_may_not_do(gateway):
    plain = await made(gateway, "plain")
    assert (await gateway.command("key", "add", "boss", "--set", "roles=admin")).returncode == 0
    for method, path, body, status, words in [
        ("POST", "", {"name": "a", "roles": ["admin"]}, 403, "roles"),
        ("POST", "", {"name": "a", "key": "mine"}, 403, "key"),
        ("PATCH", "/plain", {"bodies": None}, 403, "bodies"),
        ("PATCH", "/plain", {"<<": {"roles": "admin"}}, 400, "is not a setting"),
        ("PATCH", "/boss", {"enabled": False}, 403, "has roles"),
        ("POST", "/boss/rotate", None, 403, "has roles"),
        ("DELETE", "/ops", None, 409, "in the file"),
        ("DELETE", "/nobody", None, 404, "no key"),
        ("POST", "", {"name": "ops"}, 409, "The file has"),
        ("POST", "", {"name": "plain"}, 409, "already"),
        ("POST", "", {"name": ".."}, 400, "name:"),
        ("POST", "", [], 400, "JSON object"),
        ("POST", "", {"name": "a", "team": "lap"}, 400, "did you mean 'lab'"),
        ("POST", "", {"name": "a", "allow": []}, 400, "must not be empty"),
        ("PATCH", "/plain", {"budget": {"day": -1}}, 400, "budget.day: must be"),
        ("PATCH", "/plain", {"name": "other"}, 400, "keeps its name"),
        ("POST", "/plain/rotate", {"grace": -1}, 400, "grace"),
        ("PUT", "/plain", {}, 405, "PATCH"),
    ]:
        reply = await admin(gateway, method, path, body)
        assert refused(reply, status, words), (method, path, body, reply.body)
    assert [(await admin(gateway, "GET", key=key)).status for key in (None, plain)] == [401, 403]
    assert len(gateway.events("key")) == 2


async def test_http_cannot_change_whether_a_keys_prompts_are_logged(start_gateway, upstream):
    teams = [{"name": "lab"}, {"name": "hr", "bodies": False}]
    gateway = await start_gateway(upstream.config(), **SETTINGS | {"teams": teams})
    await made(gateway, "plain")
    await made(gateway, "clerk", team="hr")
    assert (await gateway.command("key", "add", "quiet", "--set", "bodies=false")).returncode == 0
    for method, path, body, status in [
        ("PATCH", "/plain", {"team": "hr"}, 403),
        ("PATCH", "/clerk", {"team": None}, 403),
        ("POST", "/quiet/rotate", None, 403),
        ("PATCH", "/plain", {"team": "lab"}, 200),
        ("PATCH", "/quiet", {"team": "hr"}, 200),
        ("POST", "/clerk/rotate", None, 200),
    ]:
        assert (await admin(gateway, method, path, body)).status == status, (path, body)
    assert (await gateway.command("key", "set", "plain", "--set", "team=hr")).returncode == 0


async def test_managed_keys_are_refused_once_the_database_is_replaced(start_gateway, upstream):
    gateway = await start_gateway(upstream.config(), **SETTINGS, audit={"on_failure": "serve"})
    boss = (await gateway.command("key", "add", "boss", "--set", "roles=admin")).stdout.strip()
    await admin(gateway, "GET")  # which catches up with the command
    assert (await gateway.chat(boss)).status == 200
    await gateway.command("backup", "copy.db")
    (gateway.folder / "copy.db").replace(gateway.folder / "gateway.db")
    await until(lambda: "Managed keys are refused" in gateway.log)

    assert refusal(await gateway.chat(boss)) == (503, "audit_unavailable")
    for path in ("/v1/models", "/v1/usage", "/admin/keys", "/ui/live"):
        assert (await gateway.get(path, boss)).status == 503, path
    assert (await gateway.post("/ui", urlencode({"key": boss}).encode())).status == 503
    assert (await gateway.chat(OPS)).status == 200


async def test_the_requests_filter_suggests_managed_keys(gateway):
    await made(gateway, "ann")
    assert b'<option value="ops"><option value="ann">' in (await gateway.get("/ui/requests", OPS)).body


async def test_commands_on_keys_that_have_changed(start_gateway, upstream):
    gateway = await start_gateway(upstream.config(private=False, allow=["chat", "gpt-*"]), **SETTINGS)
    for name, change in {"off": {"enabled": False}, "narrow": {"allow": "other"}}.items():
        await gateway.chat(await made(gateway, name))
        await admin(gateway, "PATCH", f"/{name}", change)
    await made(gateway, "sly")
    await store_rules(gateway, "sly", budget={"day": 1}, allow=["gpt-\x1b]0;title\x07\nline"], deny=["x*"])
    printed = (await gateway.command("check", "--against-log")).stdout
    assert "No change for 2 logged requests." in printed
    assert r"'gpt-\x1b]0;title\x07\nline'" in printed


async def test_running_requests_end_with_their_key(start_gateway, scripted):
    upstream = await scripted(default=after(asyncio.Event()))
    gateway = await start_gateway(upstream.config(), **SETTINGS)
    names = ("revoked", "disabled", "rotated", "spared")
    asked = {name: asyncio.create_task(gateway.chat(await made(gateway, name))) for name in names}
    await until(lambda: upstream.active == 4)
    await gateway.command("key", "revoke", "revoked")
    await admin(gateway, "PATCH", "/disabled", {"enabled": False})
    await admin(gateway, "POST", "/rotated/rotate", {"grace": 1})
    await admin(gateway, "POST", "/spared/rotate", {"grace": 600})
    for name in names[:3]:
        assert refused(await asyncio.wait_for(asked[name], 15), 401, name)
    assert not asked["spared"].done()
    asked["spared"].cancel()


async def test_reloads_keep_names_apart_and_authentication_on(start_gateway, upstream):
    gateway = await start_gateway(upstream.config(), **SETTINGS | {"managed_keys": False})
    assert [(await admin(gateway, method)).status for method in ("GET", "POST")] == [200, 404]
    base = gateway.config | {"managed_keys": True}
    await gateway.reload(base | {"keys": [*base["keys"], *keys("former")]})
    await gateway.row((await gateway.chat(secret("former"))).id)
    ann = await made(gateway, "ann", team="lab")

    await gateway.reload(base | {"keys": keys("ann")})
    await gateway.reload({"upstreams": base["upstreams"]})
    assert "name of a managed key" in gateway.log and "authentication off" in gateway.log

    (gateway.folder / "token").write_text("first-secret\n")
    base |= {"teams": [{"name": "hr"}], "upstreams": [upstream.config(api_key="${file:token}")]}
    await gateway.reload(base)
    assert refused(await gateway.chat(ann), 401, "team no longer exists")
    assert refused(await admin(gateway, "POST", body={"name": "former"}), 409, "inherit")
    assert (await gateway.command("key", "add", "former", "--reuse-name")).returncode == 0
    (gateway.folder / "token").write_text("second-secret\n")
    await gateway.reload(base)
    await gateway.chat(OPS)
    assert upstream.requests[-1].headers["Authorization"] == "Bearer second-secret"
    before, last = gateway.events("reload")[-2:]
    assert before["teams"] == {"added": ["hr"], "removed": ["lab"], "changed": []}
    assert (before["keys"]["removed"], last["upstreams"]["changed"]) == (["former"], [upstream.config()["name"]])
    assert "-secret" not in json.dumps([before, last])


async def test_forms_need_their_token_and_a_sign_in_ends_for_good(gateway):
    async def sign_in():
        reply = await gateway.post("/ui/keys", urlencode({"key": OPS}).encode())
        return {"Cookie": reply.headers["Set-Cookie"].partition(";")[0]}

    async def add(headers, **fields):
        form = urlencode({"action": "add", "name": "ann"} | fields).encode()
        return (await gateway.post("/ui/keys", form, headers=headers)).status

    own, other = await sign_in(), await sign_in()
    token = re.search(r'name="token" value="(\w+)"', (await gateway.get("/ui/keys", headers=own)).body.decode())[1]
    assert [await add(own), await add(other, token=token), await add({}, token=token)] == [403, 403, 401]
    assert await add(own | {"Sec-Fetch-Site": "same-site"}, token=token) == 403
    assert await add(own, token=token, rules="<<: {roles: admin}") == 403
    assert await add(own, token=token) == 200

    config = gateway.config
    await gateway.reload(config | {"keys": []})
    await gateway.reload(config)
    assert (await gateway.get("/ui/keys", headers=own)).status == 401


async def test_the_guide_from_nothing_to_two_teams(tmp_path, upstream):
    page = (ROOT / "docs/guides/teams.md").read_text()
    [file], (before, while_serving) = (
        re.findall(rf"^```{kind}\n(.*?)^```", page, re.M | re.S) for kind in ("yaml", "sh")
    )
    (tmp_path / "config.yaml").write_text(file.replace("http://127.0.0.1:8080", upstream.url))

    async def run(script):
        command = ["bash", "-euc", f'gateway() {{ {sys.executable} -m gateway "$@"; }}\n{script}']
        return await asyncio.to_thread(subprocess.check_output, command, cwd=tmp_path, text=True)

    assert "3 managed keys" in await run(before.removesuffix("gateway serve\n"))
    gateway = GatewayProcess(tmp_path, None, ["--listen", "127.0.0.1:0"])
    try:
        await gateway.start()
        output = await run(while_serving.replace("http://127.0.0.1:4000", gateway.url))
        assert re.search(r"webui +managed +active +support", output) and "1. local" in output
        assert gateway.sql("SELECT key_name, team FROM requests WHERE cost > 0") == [
            {"key_name": "ann", "team": "research"}
        ]
        assert [event["action"] for event in gateway.events("key")] == [*["add"] * 4, "set", "rotate", "revoke"]
    finally:
        await gateway.close()


async def test_a_list_typed_as_one_name_never_means_no_rule(gateway):
    assert refused(await admin(gateway, "POST", body={"name": "app", "deny": "chat, o3"}), 400, "[first, second]")
    command = await gateway.command("key", "add", "app", "--set", "deny=chat, o3")
    assert command.returncode == 1 and "[first, second]" in command.stderr

    stored_earlier = await made(gateway, "app")
    await store_rules(gateway, "app", deny=["o3, chat"])
    assert (await gateway.chat(stored_earlier)).status == 403


@pytest.mark.parametrize("status, headers", [(413, {}), (415, {"Content-Encoding": "compress"})])
async def test_a_body_that_is_refused_unread_counts_towards_the_rate(start_gateway, upstream, status, headers):
    limited = keys("app", requests_per_minute=2)
    gateway = await start_gateway(upstream.config(), keys=limited, limits={"max_body_mb": 0.001})
    sent = {"headers": headers, "user": "x" * (2000 if status == 413 else 1)}
    assert [(await gateway.chat(secret("app"), **sent)).status for _ in range(3)] == [status, status, 429]


async def test_a_key_that_is_given_an_age_keeps_the_time_at_which_it_ends(gateway):
    await gateway.command("key", "add", "visitor", "--expires", "90d")
    await made(gateway, "guest", expires="2 weeks")
    listed = map(json.loads, (await gateway.command("key", "list", "--format", "jsonl")).stdout.splitlines())
    ends = {key["name"]: key["rules"]["expires"] for key in listed if key["source"] == "managed"}
    days = {name: round((expiry_of(end) - time.time()) / 86400, 2) for name, end in ends.items()}
    assert days == {"visitor": 90, "guest": 14}
    for unclear in ("3M", "90", "90d ago", "99999y"):
        refused = await admin(gateway, "POST", body={"name": "other", "expires": unclear})
        assert refused.status == 400 and "an age, such as 90d" in refused.json["error"]["message"]
