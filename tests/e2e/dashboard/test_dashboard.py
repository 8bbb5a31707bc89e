"""The dashboard over HTTP: who gets in, and what odd input and odd rows do to it."""

import html
import os
import pty
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from http.cookies import SimpleCookie
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest

from gateway.config.schema import key_digest
from testbed.harness import COMMAND, HELLO, free_port

KEYS = [
    {"name": "ops", "key": "sk-ops", "roles": ["admin"]},
    {"name": "scraper", "key": "sk-scraper", "roles": ["metrics"]},
    {"name": "support", "key": "sk-support"},
    {"name": "discreet", "key": "sk-discreet", "bodies": False},
]


async def text_of(gateway, path, status=200):
    reply = await gateway.get(path, "sk-ops")
    assert reply.status == status, reply.body
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", reply.body.decode())).split())


async def sign_in(gateway, headers=None):
    reply = await gateway.post("/ui/requests?key=support", b"key=sk-ops", headers=headers)
    assert (reply.status, reply.headers["Location"]) == (303, "/ui/requests?key=support")
    [cookie] = SimpleCookie(reply.headers["Set-Cookie"]).values()
    return cookie


async def status_with(gateway, cookie, path="/ui"):
    return (await gateway.get(path, headers={"Cookie": f"gateway_session={cookie}"})).status


async def test_every_page_needs_an_admin_key_and_has_the_strict_headers(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config("secret-gpu"), keys=KEYS, node="secret-node")
    one = f"/ui/requests/{(await gateway.row((await gateway.chat('sk-support')).id))['id']}"
    lists = ("/ui/requests", "/ui/conversations", f"/ui/conversation?id={one.rpartition('/')[2]}")
    for path in ("/ui", "/ui/", "/ui/live", *lists, one, f"{one}/request.json", f"{one}/response.json"):
        for key, status in {None: 401, "sk-wrong": 401, "sk-support": 403, "sk-scraper": 403, "sk-ops": 200}.items():
            reply = await gateway.get(path, key)
            assert reply.status == status, (path, key)
            assert reply.headers["Cache-Control"] == "no-store"
            policy = reply.headers["Content-Security-Policy"]
            assert policy.startswith("default-src 'none'") and "unsafe" not in policy
            assert status == 200 or not re.search(b"secret-|Hello|sk-", reply.body)
    for form, status in {b"key=sk-wrong": 401, b"key=sk-scraper": 403, b"\xff=%ff": 401, b"": 400}.items():
        reply = await gateway.post("/ui", form)
        assert (reply.status, "Set-Cookie" in reply.headers) == (status, False)
    assert (await gateway.post("/ui", b"key=" + b"x" * 100_000)).status == 400
    assert (await gateway.post("/ui", b"key=sk-ops", headers={"Sec-Fetch-Site": "cross-site"})).status == 403
    assert (await gateway.post(one, key="sk-ops", method="DELETE")).status == 405


async def test_the_cookie_is_no_key_and_ends_with_the_key_or_its_role(start_gateway, scripted):
    config = {"upstreams": [(await scripted()).config()]}
    gateway = await start_gateway(*config["upstreams"], keys=KEYS)
    cookie = await sign_in(gateway)
    assert (cookie["httponly"], cookie["samesite"], cookie["path"], cookie["secure"]) == (True, "Lax", "/ui", "")
    assert (await sign_in(gateway, {"Origin": "https://gateway.example"}))["secure"]
    assert await status_with(gateway, cookie.value) == 200
    assert await status_with(gateway, cookie.value, "/v1/models") == (await gateway.chat(cookie.value)).status == 401
    assert await status_with(gateway, "sk-ops") == await status_with(gateway, key_digest("sk-ops")) == 401
    await gateway.reload(config | {"keys": KEYS[:2]})
    assert await status_with(gateway, cookie.value) == 200
    await gateway.post("/ui", b"sign_out=1", headers={"Cookie": f"gateway_session={cookie.value}"})
    assert await status_with(gateway, cookie.value) == 401

    for changed in (KEYS[1], KEYS[0] | {"roles": ["metrics"]}, KEYS[0] | {"key": "sk-rotated"}):
        await gateway.reload(config | {"keys": KEYS})
        cookie = await sign_in(gateway)
        await gateway.reload(config | {"keys": [changed]})
        assert await status_with(gateway, cookie.value) == 401


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
async def test_without_keys_it_takes_a_link_that_the_log_does_not_give_away(start_gateway, scripted, request, engine):
    database = request.getfixturevalue("postgres_url") if engine == "postgres" else "gateway.db"
    gateway = await start_gateway((await scripted()).config(), audit={"database": database, "seal_key": "s" * 32})
    one = f"/ui/requests/{(await gateway.chat()).id}"
    token = (await gateway.dashboard_link()).removeprefix(f"{gateway.url}/ui?token=")
    for path in ("/ui", "/ui/live", one, f"{one}/request.json", "/ui?token=%ff", f"/ui?token={key_digest(token)}"):
        reply = await gateway.get(path)
        assert reply.status == 403 and b"gateway dashboard" in reply.body and b"Hello" not in reply.body
    reply = await gateway.get(f"{one}?upto=1&token={token}")
    assert (reply.status, reply.headers["Location"]) == (303, f"{one}?upto=1")
    [cookie] = SimpleCookie(reply.headers["Set-Cookie"]).values()
    assert (await status_with(gateway, cookie.value, one), await status_with(gateway, "guess")) == (200, 403)
    events = (await gateway.command("sql", "SELECT detail FROM events")).stdout
    assert key_digest(token) in events and token not in events and "token=" not in gateway.log
    await gateway.stop()
    assert "No gateway is running" in (await gateway.command("dashboard")).stderr
    assert (await gateway.command("verify")).returncode == 0


async def test_a_link_expires(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    path = (await gateway.dashboard_link()).removeprefix(gateway.url)
    with closing(sqlite3.connect(gateway.database)) as log, log:
        log.execute("UPDATE event SET detail = json_set(detail, '$.expires', at) WHERE kind = 'dashboard_link'")
    assert (await gateway.get(path)).status == 403


def test_serve_prints_a_link_to_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    arguments = ["serve", "--llamacpp", f"http://127.0.0.1:{free_port()}", "--listen", "127.0.0.1:0"]
    with subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path, stderr=theirs) as process, open(ours) as terminal:
        os.close(theirs)
        try:
            link = next(line for line in terminal if "dashboard" in line).split()[-1]
            with build_opener(ProxyHandler({}), HTTPCookieProcessor()).open(link) as page:
                assert page.url == link.partition("?")[0]
        finally:
            process.terminate()


def test_a_link_is_in_the_log_before_it_is_printed(tmp_path):
    ours, theirs = pty.openpty()
    upstream = f"{{name: box, type: llamacpp, url: 'http://127.0.0.1:{free_port()}'}}"
    (tmp_path / "config.yaml").write_text(f"audit: {{database: log.db, sync: full}}\nupstreams: [{upstream}]")
    command = [*COMMAND, "serve", "--config", "config.yaml", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=theirs) as process, open(ours) as terminal:
        os.close(theirs)
        try:
            next(line for line in terminal if "Listening" in line)
        finally:
            process.kill()
    with closing(sqlite3.connect(tmp_path / "log.db")) as log:
        assert {kind for (kind,) in log.execute("SELECT kind FROM event")} >= {"start", "rules", "dashboard_link"}


async def test_without_keys_only_this_machine_gets_in(start_gateway, scripted):
    upstream = (await scripted()).config()
    gateway = await start_gateway(upstream)
    await gateway.open_dashboard()
    welcome = [{}, {"Host": "localhost:4000"}, {"Host": "[::1]:4000"}, {"X-Forwarded-For": "127.0.0.1"}]
    refused = [
        *({"Host": host} for host in ("rebound.example", "localhost.example", "127.0.0.1.example", "[")),
        *({"X-Forwarded-For": chain} for chain in ("192.0.2.7", "127.0.0.1, 192.0.2.7", "unknown")),
        {"X-Real-IP": "192.0.2.7"},
        {"Forwarded": "for=192.0.2.7"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "empty"},
    ]
    for proxies in ([], ["127.0.0.1"]):
        await gateway.reload({"upstreams": [upstream], "trusted_proxies": proxies, "allow_anonymous": True})
        for headers in welcome + refused:
            status = (await gateway.get("/ui/requests", headers=headers)).status
            assert status == (200 if headers in welcome else 403), headers


async def test_the_list_filters_pages_and_explains_bad_input(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config(allow=["chat"]), keys=KEYS)
    assert "No requests yet" in await text_of(gateway, "/ui/requests")
    for period in ("1h", "24h", "7d", "30d"):
        assert "No requests in this period" in await text_of(gateway, f"/ui?period={period}")
    plain = [(await gateway.chat("sk-support")).id for _ in range(52)][::-1]
    special = (await gateway.chat("sk-ops", messages=[{"role": "user", "content": "50% & more"}], user="u 1")).id
    refused = (await gateway.row((await gateway.chat("sk-ops", model="nope")).id))["id"]

    async def listed(query):
        page = (await gateway.get(f"/ui/requests?{query}", "sk-ops")).body.decode()
        older = re.search(r'\?([^"]*)">Older', page)
        return re.findall(r"/ui/requests/(req_\w+)", page) + (await listed(html.unescape(older[1])) if older else [])

    assert await listed("key=support&model=") == plain
    assert await listed("text=50%25+%26") == await listed("user=u+1") == [special]
    assert await listed("outcome=rejected") == await listed("model=nope&since=1h") == [refused]
    assert await listed("upstream=up") == [special, *plain]
    assert await listed("until=1h") == await listed("key='+OR+1--") == await listed("text=%ff%00") == []
    for period in ("1h", "24h", "7d", "30d"):
        assert f"54 in the last {period}" in await text_of(gateway, f"/ui?period={period}")
    for path, status, cause in (
        ("/ui/requests?since=soon", 400, "'soon' is not a time"),
        ("/ui/requests?outcome=fine", 400, "must be one of running"),
        (f"/ui/requests?before={'9' * 30}", 400, "whole number"),
        (f"/ui/requests/{special}?upto=-1", 400, "whole number"),
        ("/ui/requests?without=1%3D1", 400, "must be one of key"),
        ("/ui/requests?since=now&until=1h", 400, "is not after"),
        ("/ui/conversations?since=soon", 400, "'soon' is not a time"),
        ("/ui/conversation?id=%ff%00", 404, "no conversation with that id"),
        (f"/ui/conversation?id={special}&turn={'9' * 18}", 404, "no such turn"),
        ("/ui?rank=luck", 400, "one of requests"),
        ("/ui?period=1y", 400, "must be one of 1h"),
        ("/ui/requests/%ff%00", 404, "no request with that id"),
        ("/ui/base.html", 404, "no such page"),
    ):
        assert cause in await text_of(gateway, path, status)


async def test_a_request_page_copes_with_any_content_or_none(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config(), keys=KEYS)

    async def page_of(reply, query=""):
        return await text_of(gateway, f"/ui/requests/{(await gateway.row(reply.id))['id']}{query}")

    huge = [{"role": "user", "content": "x" * 2_000_000}]
    reply = await gateway.chat("sk-support", messages=huge)
    page = await page_of(reply)
    assert len(page) < 25_000 and "1,980,000 more characters" in page
    assert (await gateway.get(f"/ui/requests/{reply.id}/request.json", "sk-ops")).json["messages"] == huge

    reply = await gateway.chat("sk-support", messages=[{"role": "user", "content": f"<{n}>"} for n in range(1, 501)])
    for query, first, last in (("", 461, 500), ("?upto=460", 421, 460), ("?upto=9", 1, 9), ("?message=99", 80, 119)):
        page = await page_of(reply, query)
        assert re.findall(r"<(\d+)>", page) == [str(number) for number in range(first, last + 1)]
        assert ("Hello there!" in page) == (last == 500)

    odd_parts = [7, None, {"type": []}, {"type": "image_url", "image_url": 3}, {"text": "still here"}]
    odd = [{"role": {}, "content": odd_parts, "tool_calls": [1, {"function": 2}]}, {"content": {"a": 1}}, 5, None]
    assert "No upstream was contacted" in await page_of(await gateway.chat("sk-support", messages=odd))
    for path, body, shown in (
        ("/v1/chat/completions", [1, "a list"], "a list"),
        ("/v1/chat/completions", b"{not json", "it was refused before its body was kept"),
        ("/v1/chat/completions", {"model": "chat", "messages": "a string"}, "a string"),
        ("/v1/chat/completions", {"model": "c", "messages": [{"role": "user", "content": "a\0\u202eb"}]}, r"\u202eb"),
        ("/v1/completions", {"model": "chat", "prompt": "Once upon"}, "Once upon"),
        ("/v1/embeddings", {"model": "chat", "input": [[11, 22]]}, "[11,22]"),
        ("/v1/messages", {"model": "chat", "max_tokens": 5, "system": "Be brief", "messages": HELLO}, "Be brief"),
    ):
        assert shown in await page_of(await gateway.post(path, body, "sk-support")), body

    assert "`bodies: false` applied to it" in await page_of(await gateway.chat("sk-discreet"))
    reply = await gateway.chat("sk-support", messages=[{"role": "user", "content": "forget me"}])
    assert "forget me" in await page_of(reply)
    assert (await gateway.command("erase", "--request", reply.id, "--yes")).returncode == 0
    assert "no content for this request: it was erased" in await page_of(reply)
    assert "does not hold" in await text_of(gateway, f"/ui/requests/{reply.id}/request.json", 404)
    assert "forget me" not in await text_of(gateway, "/ui/requests")


def test_the_server_starts_without_importing_the_dashboard_or_prometheus():
    code = "import sys, gateway.server.lifecycle; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"gateway.dashboard.routes", "prometheus_client", "psycopg"} & set(modules)
