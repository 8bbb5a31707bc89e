"""Who may see what, on every route, and the record of what they read."""

import asyncio
import json
import re
import sqlite3
from contextlib import closing
from urllib.parse import urlencode

import pytest

from gateway.dashboard.routes import FORMS, PAGES
from gateway.dialects import ROUTES as MODEL_ROUTES
from gateway.pipeline.features import FEATURES
from testbed.harness import run_command, until
from testbed.identity_provider import running_identity_provider
from testbed.scripted import FOREVER, after, failure
from tests.support.batches import line, start_batch
from tests.support.pages import markup_of, text_of

ROLES = ("metrics", "viewer", "auditor", "team_admin", "operator", "admin")
KEYS = [
    *({"name": role, "key": f"sk-{role}", "roles": [role], "team": "research"} for role in ROLES),
    {"name": "plain", "key": "sk-plain", "team": "research"},
    {"name": "lab", "key": "sk-lab", "team": "research"},
    {"name": "foreign-key", "key": "sk-foreign", "team": "foreign-team"},
]
TEAMS = [
    {"name": "research", "user_header": "X-User"},
    {"name": "foreign-team"},
    {"name": "foreign-spenders", "budget": {"day": 9}},
]
SEAL_KEY = "a seal's key that is long enough to be taken"

EVERYONE, NOBODY = {*ROLES, "plain"}, set()
READERS = {"auditor", "admin"}
ALL_ROWS = {"viewer", "operator"} | READERS
SOME_ROWS = ALL_ROWS | {"team_admin"}
ALL_KEYS = {"operator", "admin"}
SOME_KEYS = ALL_KEYS | {"team_admin"}
PEOPLE = {"person"}  # anyone who has signed in, with any role or none. They have sent nothing

# For each route: what to ask of it, and who is not refused with 403 or 404. `ours` is a request of the team `research`,
# and `theirs` one of another team. Only READERS may be shown the word `private`, and only ALL_ROWS the word `foreign`.
WALK = {
    "GET /metrics": {"/metrics": {"metrics", "admin"}},
    "GET /v1/models": {"/v1/models": EVERYONE},
    "GET /v1/models/{id:.+}": {"/v1/models/chat": EVERYONE},
    "GET /v1/responses/{id}": {"/v1/responses/{response}": NOBODY},
    "GET /v1/usage": {"/v1/usage": EVERYONE},
    "POST /v1/requests/{id}/cancel": {"/v1/requests/{theirs}/cancel": NOBODY},
    "GET /goinfer/completion/abort": {"/goinfer/completion/abort": EVERYONE},
    "POST /v1/files": {"/v1/files": EVERYONE},
    "GET /v1/files": {"/v1/files": EVERYONE},
    "GET /v1/files/{id}": {"/v1/files/{file}": NOBODY},
    "DELETE /v1/files/{id}": {"/v1/files/{file}": NOBODY},
    "GET /v1/files/{id}/content": {"/v1/files/{file}/content": NOBODY},
    "POST /v1/batches": {"/v1/batches": EVERYONE},
    "GET /v1/batches": {"/v1/batches": EVERYONE},
    "GET /v1/batches/{id}": {"/v1/batches/{batch}": NOBODY},
    "POST /v1/batches/{id}/cancel": {"/v1/batches/{batch}/cancel": ALL_KEYS},
    "GET /ui/batches": {"/ui/batches": SOME_ROWS | PEOPLE},
    "GET /ui/replays/{id}": {"/ui/replays/{replay}": ALL_ROWS},
    **{f"{method} /mcp/{{name}}": {"/mcp/tickets": NOBODY} for method in ("POST", "GET", "DELETE")},
    "* /admin/keys": {"/admin/keys": SOME_KEYS},
    "* /admin/keys/{name:[^/]+}": {"DELETE /admin/keys/lab": SOME_KEYS, "DELETE /admin/keys/outside": ALL_KEYS},
    "* /admin/keys/{name:[^/]+}/{action:rotate}": {"POST /admin/keys/outside/rotate": ALL_KEYS},
    "* /ui{page:(?s:/.*)?}": {"/ui/nothing": NOBODY},
    "GET /ui": {"/ui": SOME_ROWS | PEOPLE},
    "GET /ui/tools": {"/ui/tools": SOME_ROWS | PEOPLE, "/ui/tools?by=team": SOME_ROWS | PEOPLE},
    "GET /ui/me": {"/ui/me": PEOPLE},
    "POST /ui/me": {"/ui/me?action=add": PEOPLE},
    "GET /ui/readings": {"/ui/readings": READERS},
    "GET /ui/live": {"/ui/live": ALL_ROWS},
    "GET /ui/keys": {"/ui/keys": SOME_KEYS, "/ui/keys?name=outside": ALL_KEYS},
    "POST /ui/keys": {"/ui/keys?action=rotate&name=outside": ALL_KEYS},
    "GET /ui/budgets": {"/ui/budgets": SOME_ROWS | PEOPLE},
    "GET /ui/requests": {
        "/ui/requests": SOME_ROWS | PEOPLE,
        "/ui/requests?outcome=error&scope=all": SOME_ROWS | PEOPLE,
        "/ui/requests?text=priv": READERS | PEOPLE,
    },
    "GET /ui/requests/{id}": {
        "/ui/requests/{ours}": SOME_ROWS,
        "/ui/requests/{failed}?text=priv": SOME_ROWS,
        "/ui/requests/{theirs}": ALL_ROWS,
    },
    "GET /ui/requests/{id}/{file}": {
        "/ui/requests/{ours}/request.json": READERS,
        "/ui/requests/{theirs}/response.json": READERS,
    },
    "GET /ui/conversations": {"/ui/conversations": SOME_ROWS | PEOPLE, "/ui/conversations?text=priv": READERS | PEOPLE},
    "GET /ui/conversation": {"/ui/conversation?id={ours}": READERS, "/ui/conversation?id={theirs}": READERS},
}


@pytest.fixture(params=["sqlite", "postgres"])
def audit(request):
    return {"seal_key": SEAL_KEY} | (
        {"database": request.getfixturevalue("postgres_url")} if request.param == "postgres" else {}
    )


@pytest.fixture
async def upstream(scripted):
    return await scripted()


@pytest.fixture
def start(start_gateway, upstream):
    def start(**settings):
        return start_gateway(
            upstream.config(models={"chat": {}}), keys=KEYS, teams=TEAMS, managed_keys=True, **settings
        )

    return start


async def say(gateway, key, text, **fields):
    return (await gateway.chat(key, messages=[{"role": "user", "content": text}], **fields)).id


async def readings(gateway):
    query = "SELECT detail FROM events WHERE kind = 'read' ORDER BY at"
    lines = (await gateway.command("sql", query, "--format", "jsonl")).stdout.splitlines()
    details = [json.loads(line)["detail"] for line in lines]
    details = [json.loads(detail) if isinstance(detail, str) else detail for detail in details]
    return [detail for detail in details if detail["what"] != "sql"]


def test_the_walk_knows_every_route():
    routes = {route for entry in FEATURES.values() for route in entry.routes}
    assert routes | {f"GET {path}" for path in PAGES} | {f"POST {path}" for path in FORMS} == set(WALK)
    assert not any(path.startswith(("/ui", "/admin")) for path in MODEL_ROUTES)  # those show only what they are sent


async def test_every_route_with_every_role(start, upstream, audit, tmp_path):
    groups = {role: {"team": "research", "roles": [role]} for role in SOME_ROWS} | {"none": {"team": "research"}}
    async with running_identity_provider(tmp_path, "http://127.0.0.1", {name: [name] for name in groups}) as provider:
        gateway = await start(audit=audit, sso=provider.settings(groups=groups))
        viewers = [({name, "person"}, await provider.cookie(name, gateway.url)) for name in groups]
    viewers += [({role}, {"Authorization": f"Bearer sk-{role}"}) for role in EVERYONE]
    await gateway.post("/admin/keys", {"name": "outside", "team": "foreign-team"}, "sk-admin")
    names = {
        "ours": await say(gateway, "sk-lab", "A private plan"),
        "theirs": await say(gateway, "sk-foreign", "A private offer", user="foreign-user"),
        "response": (await gateway.post("/v1/responses", {"model": "chat", "input": "private"}, "sk-lab")).json["id"],
    }
    batch = await start_batch(gateway.openai("sk-foreign"), [line("A private line")])
    replayed = await gateway.command("replay", "--model", "chat", "--key", "lab", "--outside")
    names |= {"batch": batch.id, "file": batch.input_file_id, "replay": replayed.stderr.split("/")[-1].strip()}
    upstream.script.append(failure(400, "I will not say 'A private word'"))
    names["failed"] = await say(gateway, "sk-lab", "A private word")
    assert "will not say" in await text_of(gateway, f"/ui/requests/{names['failed']}", "sk-auditor")

    for roles, headers in viewers:
        own_page = await gateway.get("/ui/me" if "person" in roles else "/ui/keys", headers=headers)
        token = re.search(rb'name="token" value="(\w+)"', own_page.body)
        for route, examples in WALK.items():
            for example, admitted in examples.items():
                method, _, path = example.format(**names).rpartition(" ")
                method, body = method or route.split()[0].replace("*", "GET"), None
                if route.startswith("POST /ui"):
                    path, _, form = path.partition("?")
                    body = f"{form}&{urlencode({'token': token[1] if token else ''})}".encode()
                reply = await gateway.post(path, body, headers=headers, method=method)
                where = f"{roles}: {method} {path} gave {reply.status}"
                if "person" in roles and not path.startswith("/ui"):
                    assert reply.status == 401, where  # a cookie is no key
                    continue
                assert reply.status < 500 and (reply.status not in (403, 404)) == bool(roles & admitted), where
                assert roles & READERS or not re.search(rb"(?i)a private|will not say", reply.body), where
                assert roles & (ALL_ROWS | {"metrics"}) or b"foreign" not in reply.body, where
    readers = {reading["by"] for reading in await readings(gateway) if reading["via"] != "command"}
    assert readers == READERS | {f"{each}@example.com" for each in READERS}
    assert (await gateway.command("verify")).returncode == 0


async def test_readings_are_recorded_once_and_hold_no_phrase(start, audit):
    gateway = await start(audit=audit)
    first = await say(gateway, "sk-lab", "A private plan", user="ann")
    for path in ("/ui/requests?user=ann", "/ui/requests?text=unheard", f"/ui/requests/{first}") * 3:
        await markup_of(gateway, path, "sk-auditor")
    second = await say(gateway, "sk-lab", "Another")
    for path in ("/ui/requests", f"/ui/requests/{first}/request.json", f"/ui/conversation?id={first}"):
        await markup_of(gateway, path, "sk-auditor")
    await markup_of(gateway, "/ui/requests", "sk-viewer")
    assert await readings(gateway) == [
        {"by": "auditor", "via": "dashboard"} | detail
        for detail in (
            {"what": "list", "requests": [first]},
            {"what": "search", "requests": []},
            {"what": "request", "request": first},
            {"what": "list", "requests": [second]},
            {"what": "download", "request": first},
            {"what": "conversation", "requests": [first]},
        )
    ]


async def test_content_is_not_shown_where_the_reading_cannot_be_recorded(start):
    gateway = await start()
    id = await say(gateway, "sk-lab", "A private plan")
    with closing(sqlite3.connect(gateway.database, isolation_level=None)) as db:
        db.execute("CREATE TRIGGER full BEFORE INSERT ON event BEGIN SELECT RAISE(FAIL, 'disk is full'); END")
        for path, status in (
            ("/ui/requests", 200),
            (f"/ui/requests/{id}", 200),
            ("/ui/requests?text=plan", 503),
            (f"/ui/requests/{id}/request.json", 503),
            (f"/ui/conversation?id={id}", 503),
        ):
            reply = await gateway.get(path, "sk-admin")
            assert reply.status == status and b"cannot be recorded" in reply.body and b"private plan" not in reply.body
        db.execute("DROP TRIGGER full")
    assert "A private plan" in await text_of(gateway, f"/ui/requests/{id}", "sk-admin")
    assert len(await readings(gateway)) == 1


async def test_commands_record_their_readings_or_say_that_they_cannot(start, audit):
    gateway = await start(audit=audit)
    id = await say(gateway, "sk-lab", "A private plan")
    for arguments in (["logs"], ["logs", "--text", "plan"], ["show", id], ["show", "--conversation", id], ["export"]):
        done = await gateway.command(*arguments)
        assert "private plan" in done.stdout and done.stderr == ""
    await gateway.command("export", "--no-bodies")
    await gateway.command("usage")
    recorded = await readings(gateway)
    assert [(each["via"], each["what"], each.get("request") or each["requests"]) for each in recorded] == [
        ("command", "list", [id]),
        ("command", "search", [id]),
        ("command", "request", id),
        ("command", "conversation", [id]),
        ("command", "export", None),
    ]
    database = audit.get("database", gateway.database)
    keyless = await asyncio.to_thread(run_command, "show", id, "--database", database)
    assert "private plan" in keyless.stdout and "This reading is not recorded" in keyless.stderr
    assert (await gateway.command("verify")).returncode == 0


async def test_a_teams_admin_gives_no_more_than_the_team_has(start):
    gateway = await start()
    await gateway.command("key", "add", "boss", "--team", "research", "--set", "roles=admin")

    async def status(method, path, body=None):
        return (await gateway.post(f"/admin/keys{path}", body, "sk-team_admin", method=method)).status

    assert (await gateway.post("/admin/keys", {"name": "new"}, "sk-team_admin")).json["team"] == "research"
    beyond_the_team = {"user_header": "X-Other"}, {"priority": "high"}
    for rules in ({"team": "foreign-team"}, {"team": None}, {"roles": ["viewer"]}, *beyond_the_team):
        assert await status("POST", "", {"name": "other"} | rules) == await status("PATCH", "/new", rules) == 403
    assert await status("DELETE", "/boss") == 403
    assert await status("DELETE", "/foreign-key") == 404
    assert await status("PATCH", "/new", {"budget": {"day": 1}}) == await status("DELETE", "/new") == 200
    for name in ("sso", "replay", "sso.mine"):
        assert await status("POST", "", {"name": name}) == 400


async def test_who_may_cancel_a_request_at_another_gateway(start, upstream, postgres_url):
    one, other = await asyncio.gather(*(start(node=node, audit={"database": postgres_url}) for node in "ab"))
    upstream.default = after(FOREVER)
    for sender, refused, admitted in (("lab", "auditor", "team_admin"), ("foreign", "team_admin", "operator")):
        for node in (one, other):
            running = asyncio.create_task(one.chat(f"sk-{sender}"))
            await until(lambda: upstream.active)
            listed = await markup_of(node, "/ui/requests?outcome=running", "sk-viewer")
            path = f"/v1/requests/{re.search('req_[0-9a-f]+', listed)[0]}/cancel"
            assert (await node.post(path, None, f"sk-{refused}")).status == 404
            assert (await node.post(path, None, f"sk-{admitted}")).status == 200
            assert (await running).status == 499
            await until(lambda: not upstream.active)


async def test_who_may_cancel_a_batch_is_not_shown_its_text(start, upstream):
    gateway = await start()
    upstream.default = after(FOREVER)
    batch = await start_batch(gateway.openai("sk-lab"), [line("Hi")], metadata={"about": "A private plan"})
    roles = ("auditor", "plain", "team_admin", "lab")
    replies = [await gateway.post(f"/v1/batches/{batch.id}/cancel", None, f"sk-{role}") for role in roles]
    assert [reply.status for reply in replies] == [404, 404, 200, 200]
    assert [b"private" in reply.body for reply in replies] == [False, False, False, True]


async def test_a_secret_from_an_operator_opens_nothing_older(start, audit):
    gateway = await start(audit=audit)

    async def rotated_by(role):
        return (await gateway.post("/admin/keys/app/rotate", {"grace": 60}, f"sk-{role}")).json["key"]

    async def store(key):
        return (await gateway.post("/v1/responses", {"model": "chat", "input": "Hi"}, key)).json["id"]

    async def opens(key, id):
        continued = await gateway.post(
            "/v1/responses", {"model": "chat", "input": "?", "previous_response_id": id}, key
        )
        fetched = await gateway.get(f"/v1/responses/{id}", key)
        assert (continued.status == 200) == (fetched.status == 200)
        return fetched.status == 200

    first = (await gateway.post("/admin/keys", {"name": "app"}, "sk-admin")).json["key"]
    earlier = await store(first)
    assert await opens(await rotated_by("admin"), earlier)
    operators = await rotated_by("operator")
    assert not await opens(operators, earlier) and await opens(operators, await store(operators))
    assert await opens(first, earlier)
    assert not await opens(await rotated_by("admin"), earlier)
