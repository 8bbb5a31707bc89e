"""Runs the examples of docs/guides/clients.md as they are written."""

import asyncio
import json
import subprocess
import sys

import pytest

from testbed.scripted import ANSWER
from tests.support.clients import KEY, bare_environment, example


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
