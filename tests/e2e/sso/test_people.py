"""Signing in at a real OpenID provider, personal keys, and a person's rights."""

import asyncio
import html
import json
import re
import sqlite3
from contextlib import closing
from urllib.parse import urlencode

import pytest

from gateway.server.configuration import parse_config
from testbed.agents import ClaudeCode, Codex
from testbed.harness import ROOT, until
from testbed.identity_provider import GROUPS, PEOPLE
from testbed.scripted import ANSWER, FOREVER, after
from tests.support.faults import refusal
from tests.support.pages import words_of

RESEARCHER = "researcher@example.com"


async def text(gateway, cookie, path):
    return words_of((await gateway.get(path, headers=cookie)).body.decode())


async def submit(gateway, cookie, path="/ui/me", **fields):
    token = re.search(rb'name="token" value="(\w+)"', (await gateway.get(path, headers=cookie)).body)[1]
    return await gateway.post(path, urlencode({"token": token} | fields).encode(), headers=cookie)


async def new_key(gateway, cookie, **fields):
    """Its secret and its name."""
    secret = re.search(r"sk-gw-[\w-]+", (await submit(gateway, cookie, action="add", **fields)).body.decode())[0]
    return secret, (await gateway.get("/v1/usage", secret)).json["key"]


async def status_becomes(wanted, ask):
    async with asyncio.timeout(15):
        while (await ask()).status != wanted:
            await asyncio.sleep(0.05)


async def events(gateway):
    return (await gateway.command("sql", "SELECT * FROM events", "--format", "jsonl")).stdout


def test_the_guides_file_is_valid(monkeypatch):
    monkeypatch.setenv("SSO_SECRET", "secret")
    section = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/guides/people.md").read_text(), re.DOTALL)[1]
    config = parse_config(
        f"{section}upstreams: [{{name: up, type: llamacpp, url: 'http://127.0.0.1:1'}}]".encode(), "", ROOT
    )
    assert config.requires_key and config.sso.groups.keys() == GROUPS.keys()


async def test_a_sign_in_and_a_key_hold_at_every_gateway(start, provider, postgres_url):
    settings = {"audit": {"database": postgres_url}}
    one, two = await asyncio.gather(*(start(provider.settings(), node=node, **settings) for node in "ab"))
    cookie = await provider.cookie("researcher", one.url, two.url)
    secret, _ = await new_key(one, cookie)
    await status_becomes(200, lambda: two.chat(secret))
    await two.post("/ui", b"sign_out=1", headers=cookie)
    assert (await one.get("/ui/me", headers=cookie)).status == 401


async def test_the_providers_access_token_is_a_key_and_its_id_token_is_not(start, provider):
    gateway, tokens = await start(provider.settings()), await provider.tokens("researcher")
    assert (await gateway.row((await gateway.chat(tokens["access_token"])).id))["end_user"] == RESEARCHER
    assert (await gateway.chat(tokens["id_token"])).status == 401


async def test_a_sign_in_returns_only_to_a_page_and_belongs_to_its_browser(start, provider):
    gateway = await start(provider.settings())
    for target, reached in (("/ui/requests?key=a%20b", "/ui/requests?key=a%20b"), ("//example.com/ui", "/ui/me")):
        reply = await provider.sign_in("researcher", gateway.url, target=target)
        assert reply.headers["Location"] == reached
    begun = await gateway.get("/ui/sso")
    cookie = {"Cookie": begun.headers["Set-Cookie"].partition(";")[0]}
    state = re.search(r"state=([\w-]+)", begun.headers["Location"])[1]
    for query, headers, said in (
        (f"state={state}&code=x", None, "not begun in this browser"),
        ("state=other&code=x", cookie, "not begun in this browser"),
        (f"state={state}&code=x&iss=https://other.example.com", cookie, "sso.issuer"),
        (f"state={state}&code=x", cookie, "invalid_grant"),
        (f"state={state}&error=invalid_scope", cookie, "sso.scopes"),
    ):
        reply = await gateway.get(f"/ui/sso/callback?{query}", headers=headers)
        assert reply.status == 401 and said in reply.body.decode() and "Set-Cookie" not in reply.headers


async def test_a_wrong_setting_is_named(start, provider):
    gateway = await start(provider.settings())
    probed = await gateway.command("check", "--probe")
    assert probed.returncode == 0 and f"{provider.public_url}/ui/sso/callback" in probed.stdout
    for wrong, named in (
        ({"client_secret": "wrong"}, "sso.client_secret"),
        ({"groups_claim": "teams"}, "sso.groups_claim"),
        ({"user_claim": "oid"}, "sso.user_claim"),
        ({"groups": {"other": {}}}, "sso.groups"),
    ):
        await gateway.reload(gateway.config | {"sso": provider.settings(**wrong)})
        reply = await provider.sign_in("researcher", gateway.url)
        assert reply.status >= 400 and f"`{named}`" in await reply.text()
    for wrong, named in (
        ({"client_secret": "wrong"}, "sso.client_secret"),
        ({"client_id": "wrong"}, "sso.client_id"),
        ({"issuer": f"{provider.url}/"}, f"calls itself: {provider.url}"),
        ({"issuer": f"{provider.url}/realm"}, "`sso.issuer` has no discovery document"),
        ({"issuer": "http://login.example.com"}, "sso.issuer: must be an https://"),
        ({"public_url": "https://gateway.example.com/ui"}, "sso.public_url: must have no path"),
        ({"api_audience": "gateway"}, "sso.api_audience: must differ"),
        ({"scopes": ["email"]}, "sso.scopes: must include openid"),
        ({"groups": {"leads": {"roles": ["team_admin"]}}}, "`team_admin` needs a `team`"),
        ({"groups": {"staff": {"team": "reserch"}}}, "sso.groups.staff.team: is not the name of a team"),
    ):
        gateway.write_config(gateway.config | {"sso": provider.settings(**wrong)})
        probed = await gateway.command("check", "--probe")
        assert probed.returncode == 1 and named in probed.stdout + probed.stderr, probed


async def test_more_keys_do_not_mean_more_budget_and_only_the_owner_has_their_secrets(start, provider, audit):
    teams = [{"name": "research", "per_user": {"budget": {"day": 3}}, "user_header": "X-User"}, {"name": "sales"}]
    gateway = await start(provider.settings(), audit=audit, teams=teams)
    owner, lead = [await provider.cookie(login, gateway.url) for login in ("researcher", "lead")]
    (first, name), (second, _) = await new_key(gateway, owner, label="<laptop>"), await new_key(gateway, owner)
    token = (await provider.tokens("researcher"))["access_token"]
    stored = (await gateway.post("/v1/responses", {"model": "chat", "input": "Hi"}, first)).json["id"]
    assert (await gateway.get(f"/v1/responses/{stored}", token)).status == 200
    replies = [await gateway.chat(key, {"X-User": key[-5:]}, user=key[-5:]) for key in (second, first, token)]
    assert [reply.status for reply in replies] == [200, 429, 429]
    page = await text(gateway, owner, "/ui/me")
    assert "Today 3.20 of 3.00" in page and "<laptop>" in page

    for action in ("rotate", "set", "revoke"):
        assert (await submit(gateway, lead, action=action, name=name)).status == 404
    assert refusal(await gateway.post(f"/admin/keys/{name}/rotate", {}, "sk-root")) == (403, "personal_key")
    assert refusal(await gateway.post(f"/admin/keys/{name}", {"team": "sales"}, "sk-root", method="PATCH"))[0] == 403
    assert (await gateway.command("key", "set", name, "--set", "roles=admin")).returncode == 1
    assert (await gateway.command("key", "set", name, "--set", "deny=chat")).returncode == 0
    assert (await submit(gateway, owner, action="set", name=name, label="desk", rules="deny: []")).status == 303
    assert (await submit(gateway, owner, action="set", name=name, expires="soon")).status == 400
    assert (await submit(gateway, owner, action="set", name=name, expires="never")).status == 303
    rotated = re.search(r"sk-gw-[\w-]+", (await submit(gateway, owner, action="rotate", name=name)).body.decode())[0]
    assert [(await gateway.chat(key)).status for key in (first, rotated)] == [401, 403]
    assert (await submit(gateway, owner, action="revoke", name=name)).status == 303
    assert (await gateway.chat(rotated)).status == 401
    assert not re.search("researcher|laptop|desk", await events(gateway))
    assert (await gateway.command("verify")).returncode == 0


async def test_an_owner_can_only_bring_forward_an_expiry_that_another_set(start, provider):
    gateway = await start(provider.settings())
    owner = await provider.cookie("researcher", gateway.url)
    secret, name = await new_key(gateway, owner, expires="2090-01-01")

    async def admin_sets(**rules):
        assert (await gateway.post(f"/admin/keys/{name}", rules, "sk-root", method="PATCH")).status == 200

    async def owner_sets(*dates):
        return [(await submit(gateway, owner, action="set", name=name, expires=date)).status for date in dates]

    await admin_sets(expires="2090-01-01", max_concurrency=1)  # as the form sends it, unchanged
    assert await owner_sets("") == [303]
    await admin_sets(expires="2080-01-01")
    assert await owner_sets("", "2080-01-02", "2070-01-01", "2080-01-01") == [403, 403, 303, 303]
    assert (await gateway.get("/v1/usage", secret)).json["expires"] == "2080-01-01"
    await admin_sets(expires=None)
    assert await owner_sets("2095-01-01", "") == [303, 303]


async def test_a_new_secret_is_shown_even_where_the_rest_of_the_page_cannot_be_read(start, provider):
    gateway = await start(provider.settings())
    cookie = await provider.cookie("researcher", gateway.url)
    token = re.search(rb'name="token" value="(\w+)"', (await gateway.get("/ui/me", headers=cookie)).body)[1]
    with closing(sqlite3.connect(gateway.database, isolation_level=None)) as db:
        db.execute("ALTER TABLE key_use RENAME TO gone")
    made = await gateway.post("/ui/me", b"action=add&token=" + token, headers=cookie)
    assert (await gateway.chat(re.search(r"sk-gw-[\w-]+", made.body.decode())[0])).status == 200


async def test_a_key_follows_its_owner_and_lapses(start, provider):
    groups = GROUPS | {"sales": {"team": "sales"}}
    gateway = await start(provider.settings(groups=groups))
    earlier = await provider.cookie("researcher", gateway.url)
    secret, _ = await new_key(gateway, earlier)

    async def team_after_signing_in(*groups):
        provider.set_people(PEOPLE | {"researcher": groups})
        await provider.sign_in("researcher", gateway.url)
        return (await gateway.get("/v1/usage", secret)).json.get("team")

    assert await team_after_signing_in("sales") == "sales"
    assert "Team sales" in await text(gateway, earlier, "/ui/me")
    assert await team_after_signing_in("finance") is None
    assert (await submit(gateway, earlier, action="add")).status == 403
    assert await team_after_signing_in("sales", "research") == "research"
    assert await team_after_signing_in() is None
    assert (await gateway.get("/ui/me", headers=earlier)).status == 401
    assert await team_after_signing_in("research") == "research"
    await gateway.reload(gateway.config | {"sso": provider.settings(key_days=1e-9)})
    assert b"lapsed" in (await gateway.chat(secret)).body
    await gateway.reload(gateway.config | {"sso": None, "managed_keys": True})
    assert (await gateway.chat(secret)).status == 401


async def test_a_lead_leads_only_the_team_of_the_group_that_says_so(start, provider):
    groups = GROUPS | {"sales-leads": {"team": "sales", "roles": ["team_admin"]}}
    provider.set_people(PEOPLE | {"lead": ["research", "sales-leads"]})
    gateway = await start(provider.settings(groups=groups))
    _, name = await new_key(gateway, await provider.cookie("researcher", gateway.url))
    lead = await provider.cookie("lead", gateway.url)
    assert (await gateway.get(f"/ui/keys?name={name}", headers=lead)).status == 404


async def test_a_person_has_their_own_rows_and_sees_their_readers(start, provider, audit):
    gateway = await start(provider.settings(), audit=audit)
    owner, auditor = [await provider.cookie(login, gateway.url) for login in ("researcher", "auditor")]
    secret, _ = await new_key(gateway, owner)
    own = (await gateway.chat(secret, messages=[{"role": "user", "content": "My plan"}])).id
    named = (await gateway.chat("sk-app", user=RESEARCHER, messages=[{"role": "user", "content": "Their plan"}])).id
    for path in ("/ui/me", "/ui/requests?text=plan", f"/ui/requests/{own}", f"/ui/conversation?id={own}"):
        page = await text(gateway, owner, path)
        assert "My plan" in page and "Their" not in page
    assert (await gateway.get(f"/ui/requests/{named}", headers=owner)).status == 404
    await gateway.get(f"/ui/requests/{named}", "sk-root")
    assert "No reading is on record" in await text(gateway, owner, "/ui/me")

    await gateway.get(f"/ui/requests/{own}", headers=auditor)
    for cookie, path in ((owner, "/ui/me"), (owner, f"/ui/requests/{own}"), (auditor, "/ui/readings")):
        assert "auditor@example.com opened" in await text(gateway, cookie, path)
    assert "auditor@example.com opened" not in await text(gateway, auditor, "/ui/readings?by=root")
    held = json.loads((await gateway.command("user", "show", RESEARCHER, "--format", "jsonl")).stdout)
    assert (held["sign_ins"], len(held["keys"]), [each["with_content"] for each in held["requests"]]) == (1, 1, [1, 1])
    assert [(each["by"], each["requests"]) for each in held["readers"]] == [
        ("auditor@example.com", [own]),
        ("root", [named]),
    ]
    assert "auditor@example.com: request by dashboard" in (await gateway.command("user", "show", RESEARCHER)).stdout


async def test_whoever_reads_a_replay_or_an_export_is_a_reader_of_the_original(start, provider, audit):
    gateway = await start(provider.settings(), audit=audit)
    owner, auditor = [await provider.cookie(login, gateway.url) for login in ("researcher", "auditor")]
    own = (await gateway.chat((await new_key(gateway, owner))[0])).id
    await gateway.command("export")
    assert "exported the log" in await text(gateway, owner, f"/ui/requests/{own}")
    await gateway.command("replay", "--model", "chat", "--outside")
    listed = await gateway.get("/ui/requests?key=replay", "sk-root")
    await gateway.get(re.search(r"/ui/requests/req_\w+", listed.body.decode())[0], headers=auditor)
    for path in ("/ui/me", f"/ui/requests/{own}"):
        assert "auditor@example.com opened" in await text(gateway, owner, path)


@pytest.mark.parametrize(("client", "agent"), [("Claude Code", ClaudeCode), ("Codex", Codex)])
async def test_a_real_agent_works_with_the_settings_on_the_page(start, own_provider, tmp_path, client, agent):
    gateway = await start(own_provider.settings(), listen=own_provider.public_url.removeprefix("http://"))
    page = (await submit(gateway, await own_provider.cookie("researcher", gateway.url), action="add")).body.decode()
    settings = html.unescape(re.search(rf"{client}</summary>\s*<code[^>]*>(.*?)</code>", page, re.DOTALL)[1])
    (home := tmp_path / "home").mkdir()
    assert await agent(home, re.search(r"sk-gw-[\w-]+", page)[0], settings).run("Hello") == ANSWER
    assert (await gateway.row())["end_user"] == RESEARCHER


async def test_a_disabled_person_is_refused_everywhere_until_enabled(start, provider, upstream, audit):
    gateway = await start(provider.settings(), audit=audit)
    cookie = await provider.cookie("researcher", gateway.url)
    (secret, _), token = await new_key(gateway, cookie), (await provider.tokens("researcher"))["access_token"]
    upstream.script.append(after(FOREVER))
    running = asyncio.create_task(gateway.chat(secret))
    await until(lambda: upstream.active)
    assert (await gateway.command("user", "disable", RESEARCHER)).returncode == 0
    refused = [await running, await gateway.chat(token), await gateway.get("/v1/usage", secret)]
    assert set(map(refusal, [*refused, await gateway.chat("sk-app", user=RESEARCHER)])) == {(403, "user_disabled")}
    assert (await provider.sign_in("researcher", gateway.url)).status == 403
    assert "owner_disabled" in (await gateway.command("key", "list")).stdout
    assert b"owner_disabled" in (await gateway.get("/admin/keys", "sk-root")).body
    assert b"owner disabled" in (await gateway.get("/ui/keys", "sk-root")).body
    assert (await gateway.command("user", "enable", RESEARCHER)).returncode == 0
    await status_becomes(200, lambda: gateway.chat(secret))
    assert "owner_disabled" not in (await gateway.command("key", "list")).stdout
    assert (await gateway.get("/ui/me", headers=cookie)).status == 401
    assert "researcher" not in await events(gateway) and (await gateway.command("verify")).returncode == 0


async def test_disabling_needs_no_sso_nor_a_known_id_and_outlasts_a_restart(start_gateway, upstream):
    gateway = await start_gateway(upstream.config())
    await gateway.stop()
    assert (await gateway.command("user", "disable", "never seen")).returncode == 0
    await gateway.start()
    assert [(await gateway.chat(user=user)).status for user in ("never seen", "other")] == [403, 200]
    assert "is not disabled" in (await gateway.command("user", "enable", "Never seen")).stderr


@pytest.mark.parametrize("has_called", [True, False])
async def test_erasing_a_person_reaches_their_sign_ins_and_keys(start, provider, audit, has_called):
    gateway = await start(provider.settings(), audit=audit)
    cookie = await provider.cookie("researcher", gateway.url)
    (secret, _), (_, revoked) = [await new_key(gateway, cookie, label="Private label") for _ in range(2)]
    await submit(gateway, cookie, action="revoke", name=revoked)
    if has_called:
        await gateway.chat(secret)
    erased = await gateway.command("erase", "--user", RESEARCHER, "--yes")
    assert erased.returncode == 0 and "2 personal keys" in erased.stdout, erased
    await status_becomes(401, lambda: gateway.get("/v1/usage", secret))
    assert (await gateway.get("/ui/me", headers=cookie)).status == 401
    held = [(await gateway.command("sql", f"SELECT * FROM {name}")).stdout for name in ("managed_key", "sign_in")]
    held += [path.read_bytes().decode(errors="replace") for path in gateway.folder.glob("gateway.db*")]
    assert not re.search("researcher@|Private label", "".join(held))
    assert (await gateway.command("verify")).returncode == 0


async def test_people_are_copied_to_postgresql(start, provider, postgres_url):
    old = await start(provider.settings())
    cookie = await provider.cookie("researcher", old.url)
    secret, _ = await new_key(old, cookie)
    await old.stop()
    await old.command("user", "disable", "gone")
    assert (await old.command("copy-log", postgres_url)).returncode == 0
    new = await start(provider.settings(), audit={"database": postgres_url})
    assert (await new.get("/ui/me", headers=cookie)).status == (await new.chat(secret)).status == 200
    assert (await new.chat("sk-app", user="gone")).status == 403


async def test_a_cache_that_a_lead_gives_a_personal_key_takes_effect(start, provider):
    gateway = await start(provider.settings())
    owner, lead = [await provider.cookie(login, gateway.url) for login in ("researcher", "lead")]
    secret, name = await new_key(gateway, owner)
    page = f"/ui/keys?name={name}"
    revision = re.search(rb'name="revision" value="(\d+)"', (await gateway.get(page, headers=lead)).body)[1]
    form = {"name": name, "revision": revision, "team": "research", "rules": "cache: {seconds: 60}"}
    assert (await submit(gateway, lead, page, action="set", **form)).status == 303
    assert [(await gateway.chat(secret)).headers.get("x-gateway-cache") == "hit" for _ in range(2)] == [False, True]


async def test_a_teams_cache_keeps_its_people_apart(start, provider):
    gateway = await start(provider.settings(), teams=[{"name": "research", "cache": {"seconds": 60}}])
    researcher, lead = [(await provider.tokens(login))["access_token"] for login in ("researcher", "lead")]
    replies = [await gateway.chat(token, user=RESEARCHER) for token in (researcher, lead, researcher, lead)]
    origins = [(await gateway.row(reply.id))["cached_from"] for reply in replies]
    assert origins == [None, None, replies[0].id, replies[1].id]
