"""Runs the examples of docs/clients.md as they are written."""

import asyncio
import json
import os
import re
import subprocess
import sys

import pytest

from testbed.harness import ROOT
from testbed.scripted import ANSWER
from tests.support.dialect_checks import call, streamed

KEY = "a-key-for-the-client-examples"
AGENTS = os.environ.get("GATEWAY_TEST_AGENTS")
needs_agents = pytest.mark.skipif(not AGENTS, reason="GATEWAY_TEST_AGENTS does not name a folder with the programs")


def example(heading, gateway):
    section = (ROOT / "docs" / "clients.md").read_text().split(f"\n## {heading}\n")[1]
    return re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1].replace("http://127.0.0.1:4000", gateway.url)


async def run(command, home):
    """With an empty home and environment, so that no setting or credential of the developer's takes part."""
    env = {"PATH": os.pathsep.join(filter(None, (AGENTS, os.environ["PATH"]))), "HOME": str(home), "GATEWAY_KEY": KEY}
    options = {"cwd": home, "env": env, "stdin": subprocess.DEVNULL, "text": True, "timeout": 100}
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


def assert_one_tool_loop(upstream):
    first, second = (seen.body["messages"] for seen in upstream.requests)
    assert second[: len(first)] == first  # so an upstream's prompt cache works
    assert second[len(first)]["reasoning_content"] == "I should look."
    assert "forty-two" in next(message["content"] for message in second if message["role"] == "tool")


@needs_agents
async def test_claude_code_reads_a_file(gateway, upstream, tmp_path):
    note = tmp_path / "note.txt"
    note.write_text("forty-two")
    reading = call(0, json.dumps({"file_path": str(note)}), "Read")
    upstream.script = [streamed({"reasoning_content": "I should look."}, reading)]
    printed = await run(["sh", "-c", example("Claude Code", gateway) + "claude -p 'Read note.txt'"], tmp_path)
    assert printed.strip() == ANSWER
    assert_one_tool_loop(upstream)


@needs_agents
async def test_codex_runs_a_command(gateway, upstream, tmp_path):
    (tmp_path / "note.txt").write_text("forty-two")
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex" / "config.toml").write_text(example("Codex", gateway))
    reading = call(0, json.dumps({"cmd": "cat note.txt"}), "exec_command")
    upstream.script = [streamed({"reasoning_content": "I should look."}, reading)]
    assert (await run(["codex", "exec", "--skip-git-repo-check", "Read note.txt"], tmp_path)).strip() == ANSWER
    assert_one_tool_loop(upstream)
