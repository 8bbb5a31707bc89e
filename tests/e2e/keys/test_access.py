"""Keys, origins, client addresses and the list of models."""

import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import quote

from gateway.config.schema import key_digest
from gateway.pipeline.access import UNAUTHENTICATED_ROWS_PER_MINUTE
from gateway.pipeline.features import FEATURES
from testbed.harness import free_port
from testbed.scripted import failure
from tests.support.schemas import validate

PAGE = "https://chat.example"


async def test_keys(start_gateway, scripted):
    upstream = await scripted()
    keys = [{"name": "team", "key": ["sk-old", "sk-new"]}, {"name": "hashed", "key_sha256": key_digest("sk-h").upper()}]
    gateway = await start_gateway(upstream.config(), keys=keys)
    for headers, name in [
        ({"Authorization": "Bearer sk-old"}, "team"),
        ({"Authorization": "bearer sk-new", "Cookie": "a=b"}, "team"),
        ({"x-api-key": "sk-h"}, "hashed"),
    ]:
        assert (await gateway.row((await gateway.chat(headers=headers)).id))["key_name"] == name
    assert not any({"Authorization", "x-api-key", "Cookie"} & {*seen.headers} for seen in upstream.requests)
    for key in (None, "sk-wrong", key_digest("sk-h")):
        reply = await gateway.chat(key=key)
        assert (reply.status, reply.json["error"]["code"]) == (401, "invalid_api_key")
        row = await gateway.row(reply.id)
        assert (row["outcome"], row["key_name"], row["request_json"]) == ("rejected", None, None)
    assert (await gateway.get("/v1/models")).status == 401
    assert (await gateway.get("/health")).json == {"status": "ok"}
    assert len(upstream.requests) == 3


async def sign_in(gateway, key):
    return (await gateway.post("/ui/requests?text=private", f"key={key}".encode())).status


async def test_a_wrong_key_gets_a_row_on_every_route(start_gateway, scripted):
    keys = [{"name": "boss", "key": "sk-right", "roles": ["admin"]}, {"name": "old", "key": "sk-old", "enabled": False}]
    gateway = await start_gateway((await scripted()).config(), keys=keys)
    routes = [
        route.split()[1].replace(":.+", "").replace(":[^/]+", "").replace(":rotate", "")
        for entry in FEATURES.values()
        for route in entry.routes
        if route.startswith(("GET", "*")) and "/ui" not in route
    ]
    assert {"/metrics", "/admin/keys", "/v1/models", "/v1/files/{id}/content", "/v1/batches"} < {*routes}
    expected = []
    for route in (*routes, "/ui"):
        path = route.format(id="private", name="private", action="rotate")
        for key, name in (("sk-guess", None), ("sk-old", "old")):
            assert (await gateway.get(path, key=key)).status == 401
            expected.append((route, name))
        if route != "/mcp/{name}":  # which is like a model's route
            assert (await gateway.get(path)).status == 401
        assert (await gateway.get(path, key="sk-right")).status != 401
    assert [await sign_in(gateway, key) for key in ("sk-guess", "sk-old")] == [401, 401]
    assert (await gateway.get(f"/ui/requests/{(await gateway.row())['id']}", key="sk-right")).status == 200
    await gateway.stop()
    rows = gateway.sql("SELECT * FROM requests ORDER BY id")
    assert [(row["endpoint"], row["key_name"]) for row in rows] == [*expected, ("/ui", None), ("/ui", "old")]
    assert {(row["status"], row["outcome"], row["client_ip"]) for row in rows} == {(401, "rejected", "127.0.0.1")}
    assert not any(word in json.dumps([*map(dict, rows)]) for word in ("sk-", "private"))


async def test_a_flood_of_wrong_keys_is_counted_and_locks_nobody_out(start_gateway, scripted):
    keys = [{"name": "boss", "key": "sk-right", "roles": ["admin"]}]
    gateway = await start_gateway((await scripted()).config(), keys=keys)
    sent = UNAUTHENTICATED_ROWS_PER_MINUTE * 2 + 12
    for _ in range(sent // 3):
        await gateway.chat(key="sk-wrong")
        await gateway.get("/metrics", key="sk-wrong")
        await sign_in(gateway, "sk-wrong")
    assert (await gateway.get("/ui", key="sk-right")).status == 200
    await gateway.stop()
    events = gateway.sql("SELECT detail FROM events WHERE kind = 'unrecorded'")
    counted = sum(json.loads(event["detail"])["count"] for event in events)
    assert counted >= 10
    assert counted + len(gateway.sql("SELECT id FROM requests")) == sent


async def test_no_credential_or_address_is_stored_printed_or_returned(start_gateway, scripted):
    upstream = await scripted()
    upstream.default = failure(400, f"sk-upstream-key and header-secret are no good at {upstream.url}/v1")
    settings = upstream.config(api_key="sk-upstream-key", headers={"X-Token": "header-secret"})
    gateway = await start_gateway(settings, keys=[{"name": "team", "key": "sk-client-key"}])
    reply = await gateway.chat(key="sk-client-key")
    assert reply.json["error"]["message"].endswith("[redacted] and [redacted] are no good at [upstream]/v1")
    assert upstream.requests[0].headers["X-Token"] == "header-secret"
    await gateway.stop()
    kept = gateway.database.read_bytes() + gateway.log.encode()
    assert not [secret for secret in (b"sk-upstream-key", b"header-secret", b"sk-client-key") if secret in kept]


async def test_without_keys_other_web_pages_are_refused(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config(), cors_origins=PAGE)
    for headers in ({"Origin": "https://other.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}):
        reply = await gateway.chat(headers=headers)
        assert reply.status == (await gateway.get("/v1/models", headers=headers)).status == 403
        assert "Access-Control-Allow-Origin" not in reply.headers
    assert upstream.requests == []
    for fields in ({}, {"stream": True}, {"messages": []}):
        reply = await gateway.chat(headers={"Origin": PAGE}, **fields)
        assert reply.headers["Access-Control-Allow-Origin"] == PAGE
        assert "x-request-id" in reply.headers["Access-Control-Expose-Headers"]


async def test_preflight_needs_no_key(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config(), cors_origins=[PAGE], keys=[{"name": "a", "key": "k"}])
    asking = {"Access-Control-Request-Headers": "authorization, x-stainless-os"}
    reply = await gateway.post("/v1/chat/completions", headers=asking | {"Origin": PAGE}, method="OPTIONS")
    assert (reply.status, reply.headers["Access-Control-Allow-Headers"]) == (204, "authorization, x-stainless-os")
    reply = await gateway.post("/v1/chat/completions", headers={"Origin": "https://other.example"}, method="OPTIONS")
    assert reply.status == 403


async def test_only_trusted_proxies_name_the_client(start_gateway, scripted):
    settings = (await scripted()).config()
    direct = await start_gateway(settings)
    behind = await start_gateway(settings, allow_anonymous=True, trusted_proxies=["127.0.0.1", "198.51.100.0/24"])
    for gateway, forwarded, address in [
        (direct, "203.0.113.9", "127.0.0.1"),
        (behind, "192.0.2.66, 203.0.113.9, 198.51.100.4", "203.0.113.9"),
        (behind, "not an address", "127.0.0.1"),
    ]:
        reply = await gateway.chat(headers={"X-Forwarded-For": forwarded})
        assert (await gateway.row(reply.id))["client_ip"] == address


async def test_end_user(start_gateway, scripted):
    keys = [{"name": "webui", "key": "k", "user_header": "X-User"}]
    gateway = await start_gateway((await scripted()).config(), keys=keys)
    for headers, fields, user in [
        ({"X-User": "from-header"}, {"user": "from-body"}, "from-header"),
        ({}, {"user": "from-body", "metadata": {"user_id": "from-metadata"}}, "from-body"),
        ({}, {"metadata": {"user_id": "from-metadata"}}, "from-metadata"),
        ({}, {"safety_identifier": "from-newer-field"}, "from-newer-field"),
        ({}, {"metadata": {"user_id": 0}}, "0"),
        ({"X-User": "Jörg"}, {}, "Jörg"),
        ({}, {"metadata": {"user_id": '{"device_id":"d1","account_uuid":"","session_id":"5e"}'}}, "d1"),
        ({}, {"metadata": {"user_id": '{"device_id":"d1","account_uuid":"a-1","session_id":"5e"}'}}, "a-1"),
        ({}, {"metadata": {"user_id": "user_d1_account__session_5e"}}, "d1"),
        ({}, {"metadata": {"user_id": "user_d1_account_a-1_session_5e"}}, "a-1"),
    ]:
        assert (await gateway.row((await gateway.chat("k", headers, **fields)).id))["end_user"] == user
    with closing(HTTPConnection(gateway.url.removeprefix("http://"))) as client:  # which sends headers in Latin-1
        client.request("POST", "/v1/chat/completions", b"{}", {"x-api-key": "k", "X-User": "Jörg"})
        refusal = client.getresponse()
        assert refusal.status == 400 and b"X-User must be in UTF-8" in refusal.read()


async def test_models_are_the_configured_and_reported_names_that_the_key_may_call(start_gateway, scripted):
    upstream = await scripted()
    upstream.models = ["org/small:q4", "org/big-70b", "behind", "unlisted"]
    absent = {"name": "absent", "type": "openai", "url": f"http://127.0.0.1:{free_port()}"}
    model = {"name": "behind", "capabilities": {"context_length": 4096}}
    gateway = await start_gateway(
        upstream.config(allow=["ORG/*"], deny=["*-70b"], models={"chat": model}),
        absent,
        keys=[{"name": "all", "key": "all"}, {"name": "some", "key": "some", "allow": "chat"}],
    )
    listing = (await gateway.get("/v1/models", "all")).json
    assert [(model["id"], model.get("context_length")) for model in listing["data"]] == [
        ("chat", 4096),
        ("org/small:q4", None),
    ]
    assert [model.id async for model in gateway.openai("some").models.list()] == ["chat"]
    for name in ("org/small:q4", quote("org/small:q4", safe="")):
        assert (await gateway.get(f"/v1/models/{name}", "all")).json["id"] == "org/small:q4"
    assert (await gateway.get("/v1/models/org/small:q4", "some")).json["error"]["code"] == "model_not_found"
    validate("ListModelsResponse", listing)
