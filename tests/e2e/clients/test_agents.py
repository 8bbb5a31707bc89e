"""The real Claude Code and Codex, set up as docs/guides/clients.md says."""

import json
from itertools import pairwise
from uuid import UUID

import pytest

from gateway.dialects.responses.compaction import INSTRUCTION
from testbed.scripted import ANSWER
from testbed.simulators.responses import REASONER, ResponsesSimulator
from tests.support.clients import KEY, claude_code, codex
from tests.support.dialect_checks import call, streamed

SECRET = "made0up1for2this3test4only"


class AgentsTask:
    """A cloud's model has the agent read a note, list the folder and read `.env`. A private one must finish."""

    def __init__(self, gateway, cloud, private):
        self.gateway, self.cloud, self.private = gateway, cloud, private

    def script(self, *tool_calls):
        for name, arguments in tool_calls:
            delta = call(0, json.dumps(arguments), name)  # each is `call_0`, as some models have it
            self.cloud.script.append(streamed({"reasoning_content": "I should look."}, delta))

    async def check(self):
        """After the task, and one more message in the same session."""
        histories = [seen.body["messages"] for seen in self.cloud.requests + self.private.requests]
        for earlier, later in pairwise(histories[:4]):
            assert later[: len(earlier)] == earlier  # so an upstream's prompt cache works
            assert later[len(earlier)]["reasoning_content"] == "I should look."
        assert "forty-two" in next(message["content"] for message in histories[1] if message["role"] == "tool")
        assert [SECRET in json.dumps(history) for history in histories] == [False, False, False, True, True]

        last = await self.gateway.row()
        rows = self.gateway.sql("SELECT upstream, conversation_id FROM requests ORDER BY id")
        assert [row["upstream"] for row in rows] == ["cloud"] * 3 + ["private"] * 2
        assert {row["conversation_id"] for row in rows} == {last["conversation_id"]}
        assert UUID(last["conversation_id"])  # the agent's own name for it
        shown = (await self.gateway.command("show", "--conversation", last["conversation_id"])).stdout
        assert (shown.count("forty-two"), shown.count("guard secrets found")) == (1, 2)
        return last


@pytest.fixture
async def task(start_gateway, scripted, tmp_path):
    (tmp_path / "note.txt").write_text("forty-two")
    (tmp_path / ".env").write_text(f"PAYMENTS_API_KEY={SECRET}\n")
    cloud, private = await scripted(), await scripted()
    gateway = await start_gateway(
        cloud.config("cloud", private=False, models={"chat": "behind"}),
        private.config("private", private=True, models={"chat": "behind"}),
        keys=[{"name": "team", "key": KEY, "user_header": "X-User"}],
        guards=[{"name": "secrets", "detect": ["secrets"], "action": "keep_private"}],
    )
    return AgentsTask(gateway, cloud, private)


async def test_claude_code(task, tmp_path):
    task.script(
        ("Read", {"file_path": str(tmp_path / "note.txt")}),
        ("Bash", {"command": "ls"}),
        ("Read", {"file_path": str(tmp_path / ".env")}),
    )
    agent = claude_code(task.gateway, tmp_path)
    agent.settings += 'export ANTHROPIC_CUSTOM_HEADERS="X-User: ann"'
    assert await agent.run("Read note.txt") == await agent.run("--continue", "Thanks") == ANSWER
    assert (await task.check())["end_user"] == "ann"


async def test_claude_codes_compaction_is_told_as_one(task, tmp_path):
    task.script(("Read", {"file_path": str(tmp_path / "note.txt")}), ("Bash", {"command": "ls"}))
    agent = claude_code(task.gateway, tmp_path)
    await agent.run("Read note.txt")
    task.cloud.script.append(streamed({"content": "<analysis>Hm.</analysis>\n<summary>\nIt read a note.\n</summary>"}))
    await agent.run("--continue", "/compact")
    await agent.run("--continue", "And now?")
    name = (await task.gateway.row())["conversation_id"]
    lines = (await task.gateway.command("show", "--conversation", name, "--format=jsonl")).stdout.splitlines()
    # It asks for the summary without the last answer, which it keeps whole.
    assert [json.loads(line)["kind"] for line in lines] == ["opening", "continued", "continued", "edited", "compacted"]


async def test_codex(task, tmp_path):
    task.script(*(("exec_command", {"cmd": command}) for command in ("cat note.txt", "ls", "cat .env")))
    agent = codex(task.gateway, tmp_path)
    assert await agent.run("Read note.txt") == await agent.run("resume", "--last", "Thanks") == ANSWER
    await task.check()


async def test_codex_that_takes_the_gateway_for_openai(start_gateway, scripted, tmp_path):
    """It then tries a WebSocket, searches for its tools, and has its provider compact the conversation."""
    nearly_full = {"prompt_tokens": 64_000, "completion_tokens": 10}
    upstream = await scripted(
        streamed(call(0, '{"query": "spawn agent"}', "tool_search"), usage=nearly_full),
        streamed({"content": "I found the tools."}),
    )
    gateway = await start_gateway(upstream.config(), keys=[{"name": "team", "key": KEY}])
    agent = codex(gateway, tmp_path)
    agent.settings = agent.settings.replace('"Gateway"', '"OpenAI"\nsupports_websockets = true')
    assert await agent.run("--model=gpt-5.5", "Find a helper") == ANSWER

    searching, compacting, going_on = (seen.body for seen in upstream.requests)
    *_, found, instruction = compacting["messages"]
    name = found["content"].rpartition(" ")[2]
    assert (found["role"], instruction["content"]) == ("tool", INSTRUCTION)
    offered = [name in [tool["function"]["name"] for tool in body["tools"]] for body in (searching, compacting)]
    assert offered == [False, True]
    assert "tool" not in [message["role"] for message in going_on["messages"]]
    assert going_on["messages"][-1]["content"].endswith("I found the tools.")


async def test_codex_on_a_responses_upstream(start_gateway, serve, tmp_path):
    account = ResponsesSimulator(context=10**6)
    url = await serve(account.app())
    upstream = {
        "name": "gpt",
        "type": "openai",
        "url": f"{url}/v1",
        "api_key": account.key,
        "models": {"chat": REASONER},
    }
    agent = codex(await start_gateway(upstream, keys=[{"name": "team", "key": KEY}]), tmp_path)
    assert await agent.run("Name a city") == account.text
    reasoning, asked, result = account.requests[-1].body["input"][-3:]
    assert reasoning["encrypted_content"] and asked["call_id"] == result["call_id"]
