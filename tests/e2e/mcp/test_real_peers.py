"""The official SDK and conformance suite, and the real Claude Code and Codex, set up as docs/guides/tools.md says."""

import asyncio
import json
import re

import pytest
from mcp import MCPError, types

from testbed import mcp_servers
from testbed.harness import ROOT, free_port
from testbed.provision import mcp_conformance
from testbed.scripted import ANSWER
from tests.support.clients import KEY, claude_code, codex
from tests.support.dialect_checks import call, streamed

GUIDE = ROOT / "docs/guides/tools.md"


@pytest.fixture
def server():
    return mcp_servers.tickets()


@pytest.fixture
async def model(scripted):
    return await scripted()


@pytest.fixture
async def gateway(start_gateway, model, server):
    async with mcp_servers.running(server) as url:
        keys = [{"name": "agent", "key": KEY, "mcp": ["tickets/*"], "max_concurrency": 2}]
        servers = [{"name": "tickets", "url": url, "deny": ["delete_*"]}]
        yield await start_gateway(model.config(), keys=keys, mcp_servers=servers)


def example(language, gateway):
    block = re.search(rf"```{language}\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1]
    return block.replace("http://127.0.0.1:4000", gateway.url)


def calls_of(gateway):
    return gateway.sql("SELECT model, outcome, response_text FROM requests WHERE endpoint = '/mcp/tickets' ORDER BY id")


OPENED_AND_REFUSED = [
    {"model": "tickets/open_ticket", "outcome": "ok", "response_text": "Opened ticket 1"},
    {"model": "tickets/delete_ticket", "outcome": "rejected", "response_text": None},
]


async def test_the_sdk_in_both_eras(gateway, server):
    async def note(done, total, message):
        progress.append((done, total))

    for number, (mode, version) in enumerate({"legacy": "2025-11-25", "auto": "2026-07-28"}.items(), 1):
        progress = []
        async with mcp_servers.sdk_client(f"{gateway.url}/mcp/tickets", KEY, mode=mode) as client:
            assert (client.protocol_version, client.instructions) == (version, "Open a ticket for each fault.")
            assert [tool.name for tool in (await client.list_tools()).tools] == ["open_ticket", "assign"]
            result = await client.call_tool("open_ticket", {"title": "Disk full"}, progress_callback=note)
            assert (result.content[0].text, progress) == (f"Opened ticket {number}", [(1, 2)])
            refused = await client.call_tool("delete_ticket", {"number": 1})
            assert refused.is_error and refused.content[0].text.startswith("The tool did not run. The gateway does not")
            with pytest.raises(MCPError, match="only tools"):
                await client.read_resource("tickets://all")
    assert server.opened == ["Disk full"] * 2
    assert calls_of(gateway)[:2] == OPENED_AND_REFUSED and len(calls_of(gateway)) == 4
    assert not gateway.sql("SELECT * FROM events WHERE kind = 'tool_changed'")


async def test_a_servers_question_and_its_answer_are_recorded(gateway):
    async def answer(context, params):
        return types.ElicitResult(action="accept", content={"username": "ann", "email": "ann@example.com"})

    options = {"mode": "legacy", "elicitation_callback": answer}
    async with mcp_servers.sdk_client(f"{gateway.url}/mcp/tickets", KEY, **options) as client:
        results = await asyncio.gather(client.call_tool("assign"), client.call_tool("assign"))  # all that the key may
    assert [result.content[0].text for result in results] == ["Assigned to ann"] * 2
    called, _, answered, _ = gateway.sql("SELECT * FROM requests ORDER BY model DESC")
    assert json.loads(called["response_json"])["server_messages"][0]["params"]["message"] == "Who?"
    assert answered["model"] == "tickets" and "ann@example.com" in answered["request_json"]


async def test_claude_code(gateway, model, server, tmp_path):
    model.script += [streamed(call(0, '{"title": "Disk full"}', "mcp__tickets__open_ticket"))]
    (tmp_path / "servers.json").write_text(example("json", gateway))
    agent = claude_code(gateway, tmp_path)
    agent.settings += "export ENABLE_TOOL_SEARCH=false"
    assert await agent.run("Report it", "--mcp-config", "servers.json", "--allowedTools", "mcp__tickets") == ANSWER
    check_agents_turns(gateway, model, server)


async def test_codex(gateway, model, server, tmp_path):
    model.script += [streamed(call(0, '{"title": "Disk full"}', "mcp__tickets__open_ticket"))]
    agent = codex(gateway, tmp_path)
    agent.settings += example("toml", gateway) + 'default_tools_approval_mode = "approve"\n'
    assert await agent.run("Report it") == ANSWER
    check_agents_turns(gateway, model, server)
    (conversation,) = gateway.sql("SELECT id FROM conversations")
    shown = (await gateway.command("show", "--conversation", conversation["id"])).stdout
    assert "3 turns" in shown and "A call of a tool" in shown and "tool (reply)" in shown
    assert "does not repeat" not in shown


def check_agents_turns(gateway, model, server):
    first, last = model.requests[0].body, model.requests[-1].body
    offered = [tool["function"]["name"] for tool in first["tools"]]
    assert "mcp__tickets__open_ticket" in offered and "mcp__tickets__delete_ticket" not in offered
    assert server.opened == ["Disk full"]
    assert "Opened ticket 1" in json.dumps([each for each in last["messages"] if each["role"] == "tool"])
    assert calls_of(gateway) == OPENED_AND_REFUSED[:1]
    joined = "SELECT a.name AS asked, b.name AS run FROM tool_calls a JOIN tool_calls b USING (call_id)"
    assert gateway.sql(f"{joined} WHERE a.source = 'model' AND b.source = 'mcp'") == [
        {"asked": "mcp__tickets__open_ticket", "run": "open_ticket"}
    ]


async def conformance(url, folder):
    """The checks that pass, as (scenario, check)."""
    command = [*mcp_conformance(), "server", "--url", url, "--suite", "all", "--timeout", "10000", "-o", folder]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.DEVNULL)
    await process.wait()
    return {
        (re.fullmatch(r"server-(.*)-\d{4}-\d\d-\d\dT.*", path.parent.name)[1], check["id"])
        for path in folder.glob("*/checks.json")
        for check in json.loads(path.read_text())
        if check["status"] == "SUCCESS"
    }


@pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning")
async def test_the_conformance_suite(start_gateway, model, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    async with mcp_servers.running(mcp_servers.conformance_fixture()) as url:
        settings = {"listen": address, "cors_origins": [f"http://{address}"]}
        gateway = await start_gateway(model.config(), mcp_servers=[{"name": "all", "url": url}], **settings)
        direct, through = await asyncio.gather(
            conformance(url, tmp_path / "direct"), conformance(f"{gateway.url}/mcp/all", tmp_path / "through")
        )
    # The guide says why these are refused.
    refused = re.compile("resource|prompts|subscription|notification-filter")
    assert {check for check in direct - through if not refused.search(" ".join(check))} == set()
    called = ("simple-text", "image", "audio", "error", "with-progress", "sampling", "elicitation")
    assert {(f"tools-call-{name}",) * 2 for name in called} <= through
