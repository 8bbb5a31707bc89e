"""How `gateway.db` and `expected.json` were made. The tests do not run this.

python -m venv /tmp/b1ffbf0
/tmp/b1ffbf0/bin/pip install "git+file://$PWD@b1ffbf0"
.venv/bin/python -m tests.support.release_b1ffbf0.make /tmp/b1ffbf0/bin/python
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from testbed.harness import GatewayProcess, serve_app
from testbed.scripted import CUT, ROLE, ScriptedUpstream, completion, failure, reply, sse, text
from tests.support.faults import said
from tests.support.release_b1ffbf0 import ERASED_TEXT, ERASED_USER, EXAMPLE_ENV, FOLDER, VIEWS, configuration

# `gateway erase` records the host's name, which does not belong in a fixture.
PROGRAM = "import socket; socket.gethostname = lambda: 'release'; from gateway.cli import main; main()"
COMMAND = [sys.argv[1], "-c", PROGRAM]
SYSTEM = {"role": "system", "content": "Answer briefly."}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
TOOL_CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
ROUTED_MODELS = ("chat", "big", "small", "qwen/qwen3-32b", "qwen/qwen3-max", "llama-3.1-8b", "unknown")


async def send_traffic(gateway, box):
    """Returns each request's id, by what it shows."""
    ids = {}

    async def send(label, status, body, path="/v1/chat/completions", key="sk-support", user="u-1", behaviour=None):
        box.script = [behaviour] if behaviour else []
        headers = {"X-User": user, "User-Agent": "fixture", "x-request-id": label}
        answer = await gateway.post(path, {"model": "chat"} | body, key, headers)
        assert answer.status == status, (label, answer.body)
        ids[label] = (await gateway.row(answer.id))["id"]

    first_turn = [SYSTEM, *said("Where is my refund? Grüße 🙂")]
    second_turn = [
        *first_turn,
        {"role": "assistant", "content": "Hello there!"},
        *said([{"type": "text", "text": "Go"}]),
    ]
    calls_a_tool = reply(completion({"content": None, "tool_calls": [TOOL_CALL]}, "tool_calls"))
    vector = {"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}
    embeds = reply({"object": "list", "data": [vector], "usage": {"prompt_tokens": 2, "total_tokens": 2}})
    completes = reply(completion(choices=[{"index": 0, "text": " a time", "finish_reason": "length"}]))
    breaks_off = sse(ROLE, text("Half an"), CUT)

    await send("plain", 200, {"messages": first_turn, "temperature": 0.5})
    await send("streamed", 200, {"messages": second_turn, "stream": True})
    await send("tool_call", 200, {"messages": said("Is it raining?"), "tools": TOOLS}, behaviour=calls_a_tool)
    await send("failover", 200, {"messages": said("Is anyone there?")}, behaviour=failure(503, "Loading model"))
    await send("truncated", 200, {"messages": said("Go on"), "stream": True}, behaviour=breaks_off)
    await send("failed", 400, {"messages": said("Odd")}, behaviour=failure(400, "Cannot parse 'Odd'"))
    await send("completion", 200, {"prompt": "Once upon"}, "/v1/completions", behaviour=completes)
    await send("embedding", 200, {"model": "embed", "input": ["Two words"]}, "/v1/embeddings", behaviour=embeds)
    await send("anthropic", 200, {"messages": said("By Messages"), "max_tokens": 9}, "/v1/messages")
    await send("responses", 200, {"input": "By Responses"}, "/v1/responses")
    await send("without_bodies", 200, {"messages": said("Never stored")}, key="sk-discreet")
    await send("wrong_key", 401, {"messages": said("Let me in")}, key="sk-wrong")
    await send("erased", 200, {"messages": [SYSTEM, *said(ERASED_TEXT)]}, user=ERASED_USER)
    await send("spent", 200, {"model": "paid", "messages": said("Spend it")}, key="sk-spender")
    await send("over_budget", 429, {"model": "paid", "messages": said("Once more")}, key="sk-spender")
    return ids


def run(folder, *arguments, check=True):
    env = os.environ | EXAMPLE_ENV
    return subprocess.run([*COMMAND, *arguments], cwd=folder, env=env, capture_output=True, text=True, check=check)


def read(folder, *arguments):
    return [json.loads(line) for line in run(folder, *arguments, "--format", "jsonl").stdout.splitlines()]


def routes_of_the_example(folder):
    shutil.copy(FOLDER / "config.example.yaml", folder)
    (folder / "models").mkdir()
    (folder / "models" / "small.gguf").touch()
    for model in ROUTED_MODELS:
        for key in ("admin", "support"):
            routed = run(folder, "route", model, "--key", key, "--config", "config.example.yaml", check=False)
            yield {"model": model, "key": key, "stdout": routed.stdout, "stderr": routed.stderr}


async def main():
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        box, cloud = ScriptedUpstream(), ScriptedUpstream()
        for upstream in (box, cloud):
            runner, upstream.url = await serve_app(upstream.app())
            stack.push_async_callback(runner.cleanup)
        gateway = GatewayProcess(folder, configuration(box, cloud), command=COMMAND)
        stack.push_async_callback(gateway.close)
        await gateway.start()
        ids = await send_traffic(gateway, box)
        await gateway.reload(gateway.config)
        run(folder, "erase", "--user", ERASED_USER, "--yes")
        await gateway.stop()

        shutil.copyfile(gateway.database, FOLDER / "gateway.db")
        expected = {
            "ids": ids,
            "views": {view: read(folder, "sql", f"SELECT * FROM {view}") for view in VIEWS},
            "logs": read(folder, "logs", "--all"),
            "usage_by_key": read(folder, "usage", "--by", "key"),
            "routes": list(routes_of_the_example(folder)),
        }
        (FOLDER / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    asyncio.run(main())
