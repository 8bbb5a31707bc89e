"""The Vercel AI SDK's default OpenAI provider, which refers to earlier items by id instead of sending them again."""

import asyncio
import json
import os
import shutil
import subprocess
from hashlib import sha256

import pytest

from testbed.harness import ROOT
from testbed.provision import build_once, cache_directory
from testbed.scripted import completion, reply
from tests.support.dialect_checks import call, streamed

SOURCE = ROOT / "tests" / "support" / "vercel_ai"

pytestmark = pytest.mark.skipif(not (shutil.which("node") and shutil.which("npm")), reason="node or npm is not on PATH")


def installed_packages():
    def install(folder):
        folder.mkdir(exist_ok=True)
        shutil.copy(SOURCE / "package.json", folder)
        command = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"]
        subprocess.run(command, cwd=folder, check=True, timeout=300)

    version = sha256((SOURCE / "package.json").read_bytes()).hexdigest()[:8]
    return build_once(cache_directory() / f"vercel-ai-{version}", install) / "node_modules"


async def test_two_turns_with_tools_whole_and_streamed(start_gateway, scripted, tmp_path):
    (tmp_path / "node_modules").symlink_to(await asyncio.to_thread(installed_packages))
    shutil.copy(SOURCE / "tool_loop.mjs", tmp_path)
    steps = []
    for city in ("Oslo", "Rome"):
        asking = call(0, json.dumps({"city": city}), "weather")
        asking["tool_calls"][0]["id"] = f"functions.weather:{city}"
        steps += [{"reasoning_content": "Hm.", "content": "Looking."} | asking, {"content": f"Wet in {city}."}]
    upstream = await scripted(*[reply(completion(step)) for step in steps], *map(streamed, steps))
    gateway = await start_gateway(upstream.config())

    env = {"PATH": os.environ["PATH"], "OPENAI_BASE_URL": f"{gateway.url}/v1", "OPENAI_API_KEY": "unused"}
    options = {"cwd": tmp_path, "env": env, "capture_output": True, "text": True, "timeout": 100}
    result = await asyncio.to_thread(subprocess.run, ["node", "tool_loop.mjs"], **options)

    assert result.stdout.splitlines() == ["Wet in Oslo.", "Wet in Rome."] * 2, result.stderr
    whole, stream = (upstream.requests[last].body["messages"] for last in (3, 7))
    assert whole == stream
    assert [message["content"] for message in whole] == [
        "Be brief.", "Oslo?", "Looking.", "Rain in Oslo", "Wet in Oslo.", "Rome?", "Looking.", "Rain in Rome",
    ]  # fmt: skip
    assert (whole[2]["reasoning_content"], whole[3]["tool_call_id"]) == ("Hm.", "functions.weather:Oslo")
    assert "item_reference" in (await gateway.row())["request_json"]
