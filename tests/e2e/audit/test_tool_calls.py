"""Every call of a tool is a row, on both engines, and in the logs of a release too."""

import asyncio
import json
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
import yaml

from gateway.audit.tool_calls import arguments_at, calls_in, mcp_call
from gateway.core.call_ids import pack
from testbed.harness import HELLO
from testbed.mcp_servers import ScriptedServer
from testbed.postgres import query
from testbed.scripted import completion, reply
from tests.support import release_373bd05 as release
from tests.support.audit_log import Log
from tests.support.dialect_checks import call, streamed
from tests.support.installation import ENGINES, installed
from tests.support.own_verifier import verified_head
from tests.support.pages import text_of

CARD = "4111 1111 1111 1111"
SEAL_KEY = "5eal" * 16
FIELDS = ("name", "source", "server", "call_id", "arguments")


def asked(name, arguments, id="call_1"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def location_of(engine, postgres, folder):
    return postgres.create_database() if engine == "postgres" else str(folder / "gateway.db")


def change(location, statement):
    if location.endswith(".db"):
        with closing(sqlite3.connect(location)) as connection, connection:
            connection.execute(statement)
    else:
        query(location, statement)


async def calls(log):
    rows = await log.rows("sql", "SELECT * FROM tool_calls ORDER BY request_id, name")
    return [tuple(row[name] for name in FIELDS) for row in rows]


def check_by_the_manual(engine, location):
    assert verified_head(SimpleNamespace(is_postgres=engine == "postgres", location=location), SEAL_KEY)


@pytest.mark.parametrize("engine", ENGINES)
async def test_calls_are_rows_whose_names_outlast_their_arguments(engine, postgres, tmp_path, serve):
    server, location = ScriptedServer("read", "wipe"), location_of(engine, postgres, tmp_path)
    server.url = await serve(server.app())
    config = {
        "listen": "127.0.0.1:0",
        "audit": {"database": "${LOG}", "seal_key": "${SEAL_KEY}"},
        "upstreams": [{"name": "box", "type": "openai", "url": "${BOX}/v1", "prices": {"*": {"input": 1e5}}}],
        "mcp_servers": [server.config(deny=["wipe"])],
        "guards": [{"name": "cards", "detect": ["card"], "action": "record"}],
        "teams": [{"name": "ops", "mcp": ["*"]}],
        "keys": [
            {"name": "agent", "key": "sk-agent", "team": "ops"},
            {"name": "quiet", "key": "sk-quiet", "bodies": False},
            {"name": "viewer", "key": "sk-viewer", "roles": ["viewer"]},
        ],
    }
    async with installed(tmp_path, yaml.safe_dump(config), location) as log:
        gateway = await log.gateway.start()
        two = [asked("<b>pay", json.dumps({"card": CARD})), asked("look", "not JSON\0\\", "call_2")]
        log.box.script += [reply(completion({"tool_calls": two}, "tool_calls"))]
        log.box.script += [streamed(call(0, '{"a"', "look"), call(0, ": 1}"))] * 3
        first = await gateway.chat("sk-agent")
        await gateway.post("/v1/messages", {"model": "chat", "max_tokens": 9, "messages": HELLO}, "sk-agent")
        await gateway.post("/v1/responses", {"model": "chat", "input": "Hello", "stream": True}, "sk-agent")
        await gateway.chat("sk-quiet", stream=True)
        await gateway.chat("sk-agent")
        for name in ("read", "wipe"):
            params = {"name": name, "arguments": {"path": "C:\\a", "card": CARD}, "_meta": {"callId": "call_9"}}
            message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            await gateway.post("/mcp/tickets", message, "sk-agent")

        sent = r'{"path":"C:\\a","card":"[redacted:card]"}'
        expected = [
            ("<b>pay", "model", None, "call_1", '{"card": "[redacted:card]"}'),
            ("look", "model", None, "call_2", "not JSON\u2400\\"),
            *[("look", "model", None, "call_0", '{"a": 1}')] * 2,
            ("look", "model", None, "call_0", None),
            ("read", "mcp", "tickets", "call_9", sent),
            ("wipe", "mcp", "tickets", "call_9", sent),
        ]
        assert await calls(log) == expected
        exported = [each["arguments"] for line in await log.rows("export") for each in line["tool_calls"]]
        assert exported == [each[4] and each[4].replace("\u2400", "\0") for each in expected]
        assert "redacted" not in await log.output("export", "--no-bodies")

        assert [row["id"] for row in await log.rows("logs", "--tool", "<b>pay")] == [first.id]
        used = await log.rows("usage", "--by", "key", "--by", "tool", "--tool", "look")
        assert [(row["key"], row["tool"], row["calls"]) for row in used] == [("agent", "look", 3), ("quiet", "look", 1)]
        assert await log.rows("usage", "--by", "tool", "--reprice") == await log.rows("usage", "--by", "tool")
        assert "calls" in await log.output("usage", "--by", "tool")
        assert "No change for" in await log.output("check", "--against-log")
        page = await text_of(gateway, "/ui/tools?by=team", "sk-viewer")
        assert "<b>pay asked of the client" in page and "wipe through the gateway tickets 1 1 0" in page
        page = await text_of(gateway, f"/ui/requests/{first.id}", "sk-viewer")
        assert "<b>pay, look" in page and "not JSON" not in page
        await gateway.stop()
        check_by_the_manual(engine, location)

        await log.output("erase", "--key", "agent", "--yes")
        assert await calls(log) == [(*each[:4], None) for each in expected]
        assert "<b>pay, look" in await log.output("show", first.id)
        await log.output("verify")
        change(location, "UPDATE tool_call SET name = 'look!' WHERE name = 'wipe'")
        assert "tool calls are not as they were sealed" in (await log.run("verify")).stdout
        await log.prune_all("keep_days")
        assert await log.rows("sql", "SELECT * FROM tool_call") == []


@pytest.mark.parametrize("how", ["migrate", "serve", "prune"])
@pytest.mark.parametrize("engine", ENGINES)
async def test_a_releases_log_gets_its_rows_under_its_seal(engine, how, postgres, tmp_path):
    location, released = location_of(engine, postgres, tmp_path), release.expected(engine)
    release.restore_postgres(location) if engine == "postgres" else release.restore_sqlite(tmp_path / "gateway.db")
    replies = [row["response_json"] for row in released["views"]["requests"]]
    replies = [json.loads(each) if isinstance(each, str) else each for each in replies if "tool_calls" in str(each)]
    made = [each for one in replies for choice in one["choices"] for each in choice["message"].get("tool_calls") or ()]
    expected = [(each["function"]["name"], "model", None, each["id"], each["function"]["arguments"]) for each in made]
    assert expected
    head = released["verify"].splitlines()[-1]
    async with installed(tmp_path, release.CONFIG, location) as log:
        printed = await log.output("migrate", *([] if how == "migrate" else ["--database", location]))
        assert ("A running gateway adds them" in printed) == (how != "migrate")  # it had no key
        if how == "serve":
            assert "A running gateway adds them" in (await log.run("usage", "--by", "tool")).stderr
            await log.gateway.start()
            async with asyncio.timeout(30):
                while await log.rows("sql", "SELECT * FROM tool_call_backlog"):
                    await asyncio.sleep(0.1)
            await log.gateway.stop()
        elif how == "prune":
            await log.prune_all("keep_bodies_days")
            expected = [(*each[:4], None) for each in expected]
        assert sorted(await calls(log)) == sorted(expected)
        await log.output("verify", "--head", head)
        if how == "migrate":
            check_by_the_manual(engine, location)
            change(location, "DELETE FROM tool_call")
            assert "tool calls are not as they were sealed" in (await log.run("verify")).stdout


async def test_a_changed_reply_is_not_sealed_anew(tmp_path):
    location = str(tmp_path / "gateway.db")
    release.restore_sqlite(tmp_path / "gateway.db")
    change(location, """UPDATE reply SET json = replace(json, '"name":"', '"name":"x')""")
    async with installed(tmp_path, release.CONFIG, location) as log:
        await log.output("migrate")
        assert await calls(log) and not await log.rows("sql", "SELECT * FROM seal_link WHERE kind = 'tool_calls'")


def test_sqlite_joins_calls_by_their_id_through_an_index(tmp_path):
    with closing(Log(tmp_path)) as log:
        plan = log.query("EXPLAIN QUERY PLAN SELECT a.name FROM tool_calls a JOIN tool_calls b USING (call_id)")
    assert "call_id=?" in str(plan)


@pytest.mark.parametrize(("count", "last"), [(5000, ["a"]), (5001, ["a", "[more calls]"])])
def test_a_flood_of_calls_is_not_cut_silently(count, last):
    found = calls_in({"choices": [{"message": {"tool_calls": [asked("a", "{}")] * count}}] * 2})
    assert [each.name for each in found[9999:]] == last


@pytest.mark.parametrize("logged", ["functions.read:0", pack("functions.read:0", "signed thoughts")])
def test_a_call_has_the_models_own_id_however_it_was_packed(logged):
    (found,) = calls_in({"choices": [{"message": {"tool_calls": [asked("read", "{}", logged)]}}]})
    assert found.call_id == mcp_call("tickets", "read", pack("functions.read:0")).call_id == "functions.read:0"


def test_what_providers_ran_is_listed_once():
    message = {
        "tool_calls": [asked("open", "{}", "a"), {"id": "b", "custom": {"name": "patch", "input": "+1"}}, None],
        "function_call": {"name": "old", "arguments": "[]"},
        "provider_blocks": [
            {"type": "server_tool_use", "id": "c", "name": "web_search", "input": {"query": "q"}},
            {"type": "web_search_tool_result", "tool_use_id": "c"},
            {"type": "mcp_tool_use", "id": "d", "name": "echo", "server_name": "far", "input": {}},
            {"type": "tool_use", "id": "a", "caller": {"type": "code_execution"}},
        ],
        "output_items": [
            {"type": "function_call", "call_id": "a", "name": "open", "namespace": "mcp__tickets"},
            {"type": "code_interpreter_call", "id": "e", "code": "1 + 1"},
            {"type": "mcp_call", "id": "f", "name": "roll", "server_label": "dice", "arguments": "{}"},
            {"type": "mcp_list_tools", "server_label": "dice"},
            {"type": "local_shell_call", "id": "x", "call_id": "g", "action": {"command": ["ls"]}},
            {"type": "tool_search_call", "call_id": "h", "execution": "client"},
        ],
    }
    logged = {"choices": [{"message": message}, {"message": message | {"role": "tool"}}, {"text": "a"}]}
    assert [(*each[:4], arguments_at(each.path, logged)) for each in calls_in(logged)] == [
        ("web_search", "provider", None, "c", '{"query":"q"}'),
        ("echo", "provider", "far", "d", "{}"),
        ("code_interpreter", "provider", None, "e", "1 + 1"),
        ("roll", "provider", "dice", "f", "{}"),
        ("local_shell", "model", None, "g", '{"command":["ls"]}'),
        ("tool_search", "model", None, "h", None),
        ("mcp__tickets__open", "model", None, "a", "{}"),
        ("patch", "model", None, "b", "+1"),
        ("old", "model", None, None, "[]"),
    ]
