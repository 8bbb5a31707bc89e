"""Runs the examples of docs/guides/clients.md as they are written."""

import asyncio
import json
import subprocess
import sys
from itertools import pairwise
from uuid import UUID

import pytest

from testbed.scripted import ANSWER
from tests.support.clients import KEY, bare_environment, example, needs_program
from tests.support.dialect_checks import call, streamed

SECRET = "made0up1for2this3test4only"


async def run(command, home):
    options = {"cwd": home, "env": bare_environment(home), "stdin": subprocess.DEVNULL, "text": True, "timeout": 100}
    result = await asyncio.to_thread(subprocess.run, command, capture_output=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
async def upstream(scripted):
    return await scripted()


@pytest.fixture
async def gateway(start_gateway, upstream):
    return await start_gateway(upstream.config(models={"chat": "behind"}), keys=[{"name": "team", "key": KEY}])


async def test_the_curl_example(gateway, tmp_path):
    printed = await run(["sh", "-c", example("curl", gateway)], tmp_path)
    assert json.loads(printed)["choices"][0]["message"]["content"] == ANSWER


async def test_the_python_examples(gateway, tmp_path):
    # One interpreter for all, as importing the libraries takes most of the time.
    headings = ("OpenAI SDK", "Anthropic SDK", "OpenAI Agents SDK", "LangChain")
    program = "\n".join(example(heading, gateway) for heading in headings)
    assert (await run([sys.executable, "-c", program], tmp_path)).replace("\n", "") == ANSWER * 5
    await gateway.row()
    rows = gateway.sql("SELECT endpoint FROM requests WHERE key_name = 'team' AND outcome = 'ok' ORDER BY id")
    chat, responses = "/v1/chat/completions", "/v1/responses"
    assert [row["endpoint"] for row in rows] == [chat, responses, "/v1/messages", responses, chat]


class AgentsTask:
    """A cloud's model has the agent read a note, list the folder and read `.env`. A private one must finish."""

    def __init__(self, gateway, cloud, private):
        self.gateway, self.cloud, self.private = gateway, cloud, private

    def script(self, *tool_calls):
        for number, (name, arguments) in enumerate(tool_calls):
            delta = call(0, json.dumps(arguments), name)
            delta["tool_calls"][0]["id"] = f"call_{number}"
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


@needs_program("claude")
async def test_claude_code(task, tmp_path):
    task.script(
        ("Read", {"file_path": str(tmp_path / "note.txt")}),
        ("Bash", {"command": "ls"}),
        ("Read", {"file_path": str(tmp_path / ".env")}),
    )
    settings = example("Claude Code", task.gateway) + 'export ANTHROPIC_CUSTOM_HEADERS="X-User: ann"\n'
    for command in ("claude -p 'Read note.txt'", "claude --continue -p 'Thanks'"):
        assert (await run(["sh", "-c", settings + command], tmp_path)).strip() == ANSWER
    assert (await task.check())["end_user"] == "ann"


@needs_program("codex")
async def test_codex(task, tmp_path):
    task.script(*(("exec_command", {"cmd": command}) for command in ("cat note.txt", "ls", "cat .env")))
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex" / "config.toml").write_text(example("Codex", task.gateway))
    for arguments in (["Read note.txt"], ["resume", "--last", "Thanks"]):
        assert (await run(["codex", "exec", "--skip-git-repo-check", *arguments], tmp_path)).strip() == ANSWER
    await task.check()
