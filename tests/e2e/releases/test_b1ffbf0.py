"""What release b1ffbf0 wrote and promised still works: its database, its example file and its Python names."""

import csv
import html
import json
import re
import shutil
import sqlite3
import sys
from contextlib import closing

import pytest

from testbed.harness import HELLO, GatewayProcess, run_command
from testbed.scripted import ANSWER, TOKENS, failure, reply
from tests.support.faults import origin, refusal, said, trail
from tests.support.release_b1ffbf0 import ERASED_TEXT, ERASED_USER, EXAMPLE_ENV, FOLDER, VIEWS, configuration

EXPECTED = json.loads((FOLDER / "expected.json").read_text())
IDS = EXPECTED["ids"]
ROWS = {row["client_request_id"]: row for row in EXPECTED["views"]["requests"]}


def as_released(rows, released_rows):
    """The rows without the columns that were added later, in an order that does not depend on the query plan."""
    return sorted(({column: row[column] for column in released_rows[0]} for row in rows), key=json.dumps)


def assert_same(rows, released_rows):
    assert as_released(rows, released_rows) == as_released(released_rows, released_rows)


def output_of(folder, *arguments):
    result = run_command(*arguments, cwd=folder)
    assert result.returncode == 0, result.stderr
    return result.stdout


def rows_of(folder, *arguments):
    return [json.loads(line) for line in output_of(folder, *arguments, "--format", "jsonl").splitlines()]


async def page_of(gateway, path):
    page = await gateway.get(path, "sk-ops")
    assert page.status == 200, page.body
    return html.unescape(page.body.decode())


@pytest.fixture
async def gateway_with(tmp_path):
    """`gateway_with(config)` gives a gateway that has not started yet."""
    gateways = []

    def make(config, **options):
        gateways.append(GatewayProcess(tmp_path, config, **options))
        return gateways[-1]

    yield make
    for gateway in gateways:
        await gateway.close()
        assert gateway.process is None or "Traceback" not in gateway.log, gateway.log


class TestDatabase:
    @pytest.fixture
    async def cloud(self, scripted):
        return await scripted()

    @pytest.fixture
    async def gateway(self, gateway_with, scripted, cloud):
        gateway = gateway_with(configuration(await scripted(), cloud))
        shutil.copyfile(FOLDER / "gateway.db", gateway.database)
        return gateway

    async def test_a_file_with_managed_keys_is_checked_before_the_upgrade(self, gateway):
        gateway.write_config(gateway.config | {"managed_keys": True})
        assert "0 managed keys" in output_of(gateway.folder, "check")

    async def test_every_view_reads_as_it_did(self, gateway):
        await gateway.start()
        for view in VIEWS:
            released, rows = EXPECTED["views"][view], gateway.sql(f"SELECT * FROM {view}")
            if view == "events":  # this start has added its own
                rows = [row for row in rows if row["at"] <= released[-1]["at"]]
            assert_same(rows, released)
            assert list(rows[0])[: len(released[0])] == list(released[0]), "new columns go after the released ones"
        assert gateway.sql("PRAGMA integrity_check") == [{"integrity_check": "ok"}]

    async def test_a_logged_conversation_goes_on(self, gateway):
        await gateway.start()
        sent = json.loads(ROWS["streamed"]["request_json"])
        sent["messages"] += [{"role": "assistant", "content": ANSWER}, *said("And then?")]
        row = await gateway.row((await gateway.post("/v1/chat/completions", sent, "sk-support")).id)
        assert (json.loads(row["request_json"]), row["response_text"]) == (sent, ANSWER)
        assert_same(gateway.sql("SELECT * FROM requests WHERE id != ?", row["id"]), EXPECTED["views"]["requests"])

    @pytest.mark.parametrize("has_served", [False, True], ids=["migrated", "after_a_start"])
    async def test_the_commands_read_it(self, gateway, has_served):
        if has_served:
            await gateway.start()
            await gateway.stop()
        else:
            output_of(gateway.folder, "migrate")
        folder = gateway.folder
        assert_same(rows_of(folder, "logs", "--all"), EXPECTED["logs"])
        # The release counted refused and free requests as without a cost, and every other one has a price.
        by_key = [row | {"without_cost": 0} for row in EXPECTED["usage_by_key"]]
        assert_same(rows_of(folder, "usage", "--by", "key"), by_key)
        assert_same(rows_of(folder, "sql", "SELECT * FROM messages"), EXPECTED["views"]["messages"])
        found = csv.DictReader(output_of(folder, "logs", "--text", "REFUND", "--format", "csv").splitlines())
        assert [row["id"] for row in found] == [IDS["plain"], IDS["streamed"]]
        shown = output_of(folder, "show", IDS["failover"])
        assert [
            part for part in ("Is anyone there?", ANSWER, "box", "cloud", "Loading model") if part not in shown
        ] == []
        assert "Oslo" in output_of(folder, "show", IDS["tool_call"])

        output_of(folder, "check", "--against-log")
        output_of(folder, "backup", "copy.db")
        copied = rows_of(folder, "sql", "--database", "copy.db", "SELECT * FROM requests")
        assert_same(copied, EXPECTED["views"]["requests"])

    async def test_the_dashboard_reads_it(self, gateway):
        await gateway.start()
        await page_of(gateway, "/ui")
        listing = await page_of(gateway, "/ui/requests")
        assert [label for label, request_id in IDS.items() if request_id not in listing] == []
        pages = {label: await page_of(gateway, f"/ui/requests/{request_id}") for label, request_id in IDS.items()}
        for message in EXPECTED["views"]["messages"]:
            [label] = [label for label, request_id in IDS.items() if request_id == message["request_id"]]
            assert message["text"] in pages[label]
        assert [label for label, row in ROWS.items() if (row["response_text"] or "") not in pages[label]] == []
        assert "Loading model" in pages["failover"] and "Oslo" in pages["tool_call"]
        for name in ("request", "response"):
            download = await gateway.get(f"/ui/requests/{IDS['plain']}/{name}.json", "sk-ops")
            assert download.json == json.loads(ROWS["plain"][f"{name}_json"])

    async def test_the_spent_budget_still_refuses(self, gateway, cloud):
        # Move the spending to today in the release's own table, before any migration. Tomorrow covers midnight.
        with closing(sqlite3.connect(gateway.database)) as connection, connection:
            connection.execute("UPDATE spend SET day = date('now')")
            connection.execute("INSERT INTO spend SELECT date(day, '+1 day'), key_name, cost FROM spend")
        await gateway.start()
        assert refusal(await gateway.chat("sk-spender", model="paid")) == (429, "budget_exceeded")
        assert not cloud.requests
        assert origin(await gateway.chat("sk-spender")) == "box"
        assert origin(await gateway.chat("sk-saver", model="paid")) == "cloud"

    async def test_the_erased_request_stays_erased(self, gateway):
        await gateway.start()
        row = await gateway.row(IDS["erased"])
        assert (row["key_name"], row["outcome"]) == ("support", "ok")
        assert {row[name] for name in ("end_user", "client_ip", "request_json", "response_json")} == {None}
        assert gateway.sql("SELECT * FROM messages WHERE request_id = ?", row["id"]) == []
        shown = await page_of(gateway, f"/ui/requests/{row['id']}") + output_of(gateway.folder, "show", row["id"])
        stored = b"".join(path.read_bytes() for path in gateway.folder.glob("gateway.db*"))
        for erased in (ERASED_TEXT, ERASED_USER):
            assert erased not in shown and erased.encode() not in stored

    async def test_erasure_reaches_what_the_release_wrote(self, gateway):
        assert b"Where is my refund?" in gateway.database.read_bytes()
        await gateway.start()
        output_of(gateway.folder, "erase", "--user", "u-1", "--yes")
        await gateway.stop()
        assert b"Where is my refund?" not in gateway.database.read_bytes()
        kept = rows_of(gateway.folder, "sql", "SELECT text FROM messages")
        assert {row["text"] for row in kept} == {"Spend it", "Once more"}


class TestExampleFile:
    """Its addresses are not ours, so it is never served or probed."""

    @pytest.fixture
    def run(self, tmp_path):
        shutil.copyfile(FOLDER / "config.example.yaml", tmp_path / "config.yaml")
        (tmp_path / "models").mkdir()
        (tmp_path / "models" / "small.gguf").touch()
        return lambda *arguments: run_command(*arguments, cwd=tmp_path, env=EXAMPLE_ENV)

    def test_it_is_valid(self, run):
        checked = run("check")
        assert checked.returncode == 0, checked.stderr
        summary, warning = checked.stdout.splitlines()  # its `qwen/*` has list prices now, beside the one that it types
        assert "5 upstreams, 2 keys" in summary and "both from the file and from the catalogue" in warning

    @pytest.mark.parametrize("released", EXPECTED["routes"], ids=lambda route: f"{route['model']}-{route['key']}")
    def test_it_routes_as_it_did(self, run, released):
        def decision(stdout, stderr):
            tried = re.findall(r"^ *(\d+)\. (\S+): (\S+), (private|not private)", stdout, re.MULTILINE)
            return tried, re.findall(r"\b4\d\d \w+", stderr)

        routed = run("route", released["model"], "--key", released["key"])
        assert any(decision(released["stdout"], released["stderr"]))
        assert decision(routed.stdout, routed.stderr) == decision(released["stdout"], released["stderr"])


class TestPythonNames:
    @pytest.fixture
    def start_extended(self, gateway_with):
        def start(*upstreams):
            config = {"upstreams": list(upstreams), "routing": {"retries": 0, "cooldown": 0}}
            return gateway_with(config, command=[sys.executable, FOLDER / "extensions.py"]).start()

        return start

    async def test_the_say_adapter(self, start_extended, scripted):
        box, spare = await scripted(default=reply({"text": "Said."})), await scripted()
        gateway = await start_extended({"name": "box", "type": "say", "url": box.url}, spare.config("spare"))

        whole = await gateway.chat(messages=said([{"type": "text", "text": "Well?"}]))
        assert (box.requests[0].path, box.requests[0].body) == ("/say", {"text": "user: Well?"})
        assert whole.text == (await gateway.row(whole.id))["response_text"] == "Said."
        streamed = await gateway.chat(stream=True, seed=1)
        assert (streamed.text, streamed.events[-1]) == ("Said.", "[DONE]")
        assert streamed.headers["x-gateway-dropped-params"] == "seed"

        tools = [{"type": "function", "function": {"name": "weather"}}]
        assert await trail(gateway, await gateway.chat(tools=tools)) == [("spare", "ok")]
        spare.script = [reply({"choices": [{"index": 0, "text": "Done.", "finish_reason": "stop"}]})]
        completed = await gateway.post("/v1/completions", {"model": "chat", "prompt": "Well?"})
        assert await trail(gateway, completed) == [("spare", "ok")]
        box.script = [failure(503), reply(b"not JSON")]
        for cause in ("unavailable", "bad_reply"):
            assert await trail(gateway, await gateway.chat()) == [("box", cause), ("spare", "ok")]

    async def test_the_ask_dialect(self, start_extended, scripted):
        broken, upstream = await scripted(default=failure(503)), await scripted()
        gateway = await start_extended(broken.config("broken"), upstream.config())
        sent = {"model": "chat", "question": "Well?", "mood": "calm"}
        asked = await gateway.post("/ask", sent)
        assert (asked.json, asked.headers["x-gateway-dropped-params"]) == ({"answer": ANSWER}, "mood")
        assert upstream.requests[0].body["messages"] == said("Well?")
        assert await trail(gateway, asked) == [("broken", "unavailable"), ("up", "ok")]
        row = await gateway.row(asked.id)
        assert (row["endpoint"], json.loads(row["request_json"]), row["response_text"]) == ("/ask", sent, ANSWER)
        assert gateway.sql("SELECT role, text FROM messages") == [{"role": "user", "text": "Well?"}]

        refused = await gateway.post("/ask", {"model": "chat", "question": 1})
        assert (refused.status, refused.json["error"]["param"]) == (400, "question")

    async def test_the_two_examples_together(self, start_extended, scripted):
        box = await scripted(default=reply({"text": "Said."}))
        gateway = await start_extended({"name": "box", "type": "say", "url": box.url})
        assert (await gateway.post("/ask", {"model": "chat", "question": "Well?"})).json == {"answer": "Said."}

    async def test_an_adapter_that_streams(self, start_extended, scripted):
        spare = await scripted()
        gateway = await start_extended(spare.config("speller", type="spell"), spare.config("spare"))
        streamed = await gateway.chat(messages=said("abc"), stream=True)
        assert list(filter(None, (choice["delta"].get("content") for choice in streamed.choices))) == ["a", "b", "c"]
        assert (await gateway.chat(messages=said("abc"))).text == "abc"

        cut = await gateway.chat(messages=said("cut"), stream=True)
        assert "error" in cut.events[-1] and (await gateway.row(cut.id))["outcome"] == "truncated"
        busy = await gateway.chat(messages=said("busy"))
        assert await trail(gateway, busy) == [("speller", "unavailable"), ("spare", "ok")]
        assert "is busy: try later" in (await gateway.attempts(busy.id))[0]["error"]

    async def test_a_dialect_that_streams(self, start_extended, scripted):
        gateway = await start_extended((await scripted()).config())
        sent = {"model": "chat", "messages": HELLO}
        pieces = await gateway.post("/pieces", sent)
        assert pieces.events == [*({"piece": token} for token in TOKENS), {"whole": ANSWER}]
        assert (await gateway.post("/verbatim", sent)).text == ANSWER

        refused = await gateway.post("/pieces", sent | {"messages": "Hello"})
        assert (refused.status, refused.json["error"]["param"]) == (400, "messages")
