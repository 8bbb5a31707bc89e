"""Tokens as API keys."""

import asyncio
import time
import uuid

import aiohttp
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from testbed.harness import free_port, until
from testbed.issuer import Issuer
from testbed.mcp_servers import ScriptedServer
from testbed.scripted import FOREVER, after
from tests.support.batches import line, results_of, start_batch
from tests.support.faults import refusal


@pytest.fixture
async def issuer(serve):
    issuer = Issuer()
    issuer.url = await serve(issuer.app())
    return issuer


async def test_only_a_true_access_token_is_a_key(start, issuer):
    gateway = await start(issuer.settings())
    guids = [str(uuid.uuid4()) for _ in range(600)]
    for token in (
        issuer.token(),
        issuer.token(groups=[*guids, "research"]),
        issuer.token(groups="research", aud=["other", "api"], header={"x5c": ["A" * 3000], "vendor": 1}),
        issuer.token(aud=["gateway", "api"], header={"typ": "at+jwt"}),
    ):
        row = await gateway.row((await gateway.chat(token, user="someone else")).id)
        assert (row["status"], row["key_name"], row["team"], row["end_user"]) == (200, "sso", "research", "ann")
    assert (await gateway.chat(headers={"x-api-key": issuer.token()})).status == 200
    for token, cause in (
        (issuer.token(exp=time.time() - 120), "expired"),
        (issuer.token(exp=None), "exp"),
        (issuer.token(nbf=time.time() + 600), "valid"),
        (issuer.token(sub=None), "sub"),
        (issuer.token(iss="https://other.example.com"), "sso.issuer"),
        (issuer.token(aud="other"), "sso.api_audience"),
        (issuer.token(aud=None), "sso.api_audience"),
        (issuer.token(aud="gateway", nonce="n"), "sso.api_audience"),
        (issuer.token(aud=["gateway", "api"]), "ID token"),
        (issuer.token(nonce="n"), "ID token"),
        (issuer.token(key=ec.generate_private_key(ec.SECP256R1())), "not signed"),
        (issuer.token(algorithm="none"), "not signed"),
        (issuer.token(algorithm="HS256", key="a shared secret of thirty-two bytes"), "not signed"),
        ("eyJ.é.!", "not signed"),
        ("eyJhbGciOltdfQ.e30.e30", "not signed"),
    ):
        reply = await gateway.chat(token)
        assert reply.status == 401 and cause in reply.json["error"]["message"], reply.body
    for groups, code in ((None, "group_required"), (["other"], "group_required"), (["finance"], "team_required")):
        assert refusal(await gateway.chat(issuer.token(groups=groups))) == (403, code)
    for path in ("/ui", "/ui/me", "/admin/keys", "/metrics"):  # a token carries no role
        assert (await gateway.get(path, issuer.token())).status == 403
    await gateway.reload(gateway.config | {"sso": issuer.settings(api_audience=None)})
    assert (await gateway.chat(issuer.token())).status == 401


async def test_id_tokens_are_keys_only_by_choice(start, issuer):
    gateway = await start(issuer.settings(api_audience="gateway", accept_id_tokens=True))
    tokens = [issuer.token(aud=audience, nonce="n", at_hash="h") for audience in ("gateway", "other")]
    assert [(await gateway.chat(token)).status for token in tokens] == [200, 401]


async def test_a_large_token_fits_after_a_reload_that_adds_sso(start, issuer):
    gateway = await start(None)
    await gateway.reload(gateway.config | {"sso": issuer.settings()})
    headers = {"Authorization": f"Bearer {issuer.token(groups=['research', *map(str, range(5000))])}"}
    async with aiohttp.request("GET", f"{gateway.url}/v1/usage", headers=headers) as reply:  # on a new connection
        assert reply.status == 200


async def test_claims_are_found_by_name_or_path_and_an_email_must_be_verified(start, issuer):
    gateway = await start(issuer.settings(user_claim="email", groups_claim="https://example.com/access.roles"))
    person = {"email": "ann@example.com", "https://example.com/access.roles": ["research"]}
    assert (await gateway.chat(issuer.token(**person, email_verified=True))).status == 200
    for verified in (False, None, "false"):
        assert b"verified" in (await gateway.chat(issuer.token(**person, email_verified=verified))).body
    await gateway.reload(gateway.config | {"sso": issuer.settings(groups_claim="realm_access.roles")})
    assert (await gateway.chat(issuer.token(realm_access={"roles": ["research"]}))).status == 200
    assert b"sso.groups_claim" in (await gateway.chat(issuer.token())).body


async def test_a_new_key_is_fetched_and_invented_ones_cause_no_flood(start, issuer):
    gateway = await start(issuer.settings())
    await until(lambda: issuer.fetches == 1)
    old, stranger = issuer.token(), issuer.keys.pop("first")
    issuer.keys["second"] = ec.generate_private_key(ec.SECP256R1())
    assert (await gateway.chat(issuer.token(header={"kid": "second"}))).status == 200
    invented = [old, *(issuer.token(header={"kid": f"invented-{number}"}, key=stranger) for number in range(50))]
    assert {reply.status for reply in await asyncio.gather(*map(gateway.chat, invented))} == {401}
    assert issuer.fetches <= 3


async def test_keys_work_while_the_provider_is_down(start, issuer):
    gateway = await start(issuer.settings(issuer=f"http://127.0.0.1:{free_port()}"))
    assert refusal(await gateway.chat(issuer.token())) == (503, "sso_unavailable")
    assert (await gateway.chat("sk-app")).status == 200
    page = await gateway.get("/ui/sso")
    assert page.status == 503 and b"sso.issuer" in page.body and b'name="key"' in page.body
    signed_in = await gateway.post("/ui/sso", b"key=sk-root")
    assert (signed_in.status, signed_in.headers["Location"]) == (303, "/ui")


async def test_people_share_nothing_but_the_name(start, issuer, upstream, audit):
    teams = [{"name": "research", "per_user": {"requests_per_minute": 100}}]
    gateway = await start(issuer.settings(), audit=audit, teams=teams)
    ann, bob = issuer.token("ann"), issuer.token("bob")
    stored = (await gateway.post("/v1/responses", {"model": "chat", "input": "Hi"}, ann)).json["id"]
    follow_up = {"model": "chat", "input": "?", "previous_response_id": stored, "user": "ann"}
    assert [(await gateway.get(f"/v1/responses/{stored}", each)).status for each in (ann, bob)] == [200, 404]
    assert [(await gateway.post("/v1/responses", follow_up, each)).status for each in (ann, bob)] == [200, 400]
    usages = [(await gateway.get("/v1/usage", each)).json for each in (ann, bob)]
    assert [(each["user"], each["spent"]["day"], each["requests_per_minute"]) for each in usages] == [
        ("ann", 3.2, 100),
        ("bob", 0, 100),
    ]

    upstream.default = after(FOREVER)
    running = asyncio.create_task(gateway.chat(ann))
    await until(lambda: upstream.active)
    id = (await gateway.command("logs", "--outcome", "running", "--format", "csv")).stdout.splitlines()[1].split(",")[0]
    await gateway.reload(gateway.config)  # which ends the requests whose keys have gone
    assert [(await gateway.post(f"/v1/requests/{id}/cancel", None, each)).status for each in (bob, ann)] == [404, 200]
    assert (await running).status == 499


async def test_one_persons_refused_requests_leave_room_for_anothers(start, issuer):
    gateway = await start(issuer.settings())
    refused = {"model": "unknown", "messages": [{"role": "user", "content": "x" * 3 * 2**20}]}
    for person in ("ann", "ann", "bob"):
        await gateway.row((await gateway.chat(issuer.token(person), **refused)).id)
    rows = gateway.sql("SELECT request_json IS NOT NULL AS is_kept FROM requests ORDER BY id")
    assert [row["is_kept"] for row in rows] == [1, 0, 1]


async def test_an_older_key_named_sso_keeps_working_and_the_feature_says_why_it_cannot(start, issuer):
    gateway = await start(None, keys=[{"name": "sso", "key": "sk-old"}])
    assert (await gateway.row((await gateway.chat("sk-old", user="ann")).id))["end_user"] == "ann"
    gateway.write_config(gateway.config | {"sso": issuer.settings()})
    assert "`sso` needs the name of the key 'sso'" in (await gateway.command("check")).stderr


async def test_a_batch_is_its_persons_alone(start, issuer):
    gateway = await start(issuer.settings())
    ann, bob = gateway.openai(issuer.token()), gateway.openai(issuer.token("bob"))
    batch = await start_batch(ann, [line("Hi", user="bob")])
    row = await gateway.row((await results_of(ann, batch))["Hi"]["response"]["request_id"])
    assert (row["status"], row["key_name"], row["team"], row["end_user"]) == (200, "sso", "research", "ann")
    assert (await bob.files.list()).data == (await bob.batches.list()).data == []
    assert "2 lines in the files of batches" in (await gateway.command("user", "show", "ann")).stdout
    assert "Replaying 1 request" in (await gateway.command("replay", "--model", "chat", "--outside")).stderr


async def test_a_token_has_its_teams_tools_and_its_persons_sessions(start, issuer, serve):
    server = ScriptedServer("read", "write")
    server.url = await serve(server.app())
    teams = [{"name": "research", "mcp": ["tickets/read"]}]
    gateway = await start(issuer.settings(), teams=teams, mcp_servers=[server.config()])

    def send(person, method, headers=None, **params):
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return gateway.post("/mcp/tickets", message, issuer.token(person), headers)

    session = {"Mcp-Session-Id": (await send("ann", "initialize")).headers["Mcp-Session-Id"]}
    assert (await send("bob", "tools/call", session, name="read")).status == 404
    assert (await send("ann", "tools/call", session, name="write")).json["result"]["isError"]
    row = await gateway.row((await send("ann", "tools/call", session, name="read")).id)
    assert (row["key_name"], row["end_user"], row["response_text"]) == ("sso", "ann", "Did read")
    assert len(server.calls) == 1 and not any("Authorization" in seen.headers for seen in server.requests)
