"""Remake docs/guides/dashboard.png: `python -m testbed.demos.screenshot [FOLDER]`.
With a folder, it saves every page there instead.

Made-up traffic goes through the real gateway to scripted upstreams. Its rows are then spread over the past day, so
that the charts have a day to show.
"""

import asyncio
import json
import math
import random
import sqlite3
import sys
import tempfile
import time
from contextlib import AsyncExitStack, closing
from itertools import product
from pathlib import Path

from gateway.audit.record import timestamp
from testbed import scripted
from testbed.browser import chromium, sign_in
from testbed.harness import ROOT, GatewayProcess, serve_app, until
from testbed.simulators import tgi

REQUESTS = 3000
QUESTIONS = {
    "support": ["Draft a reply about a late delivery.", "Is order 4821 still under warranty?"],
    "batch": ["Classify this ticket: the invoice shows the wrong address.", "Summarise the attached call notes."],
    "ide": ["Why does this test fail only on Mondays?", "Rewrite this loop as a comprehension."],
}
MODELS = {"support": ["chat"] * 7 + ["large"], "batch": ["chat"], "ide": ["coder"] * 5 + ["large"]}
AGENT = [{"role": "system", "content": "You are a coding agent. Read before you edit, and run the tests afterwards."}]
AGENT_STEPS = [
    ("read_file", {"path": "billing/week.py"}, "def week_start(day):\n    return day - timedelta(day.weekday() or 7)"),
    ("read_file", {"path": ".env"}, "TZ=Europe/Zürich\nALERTS_TO=oncall@example.com"),
    (
        "write_file",
        {
            "path": "billing/week.py",
            "text": 'def week_start(day):\n    """Monday."""\n    return day - timedelta(day.weekday())',
        },
        "Wrote 3 lines.",
    ),
    ("shell", {"command": "pytest tests/test_week.py -q"}, "....\n4 passed in 0.21s"),
]
VIEWS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 390, "height": 844}}
chance = random.Random(1)


def model_server(seconds):
    async def behave(request, body):
        if body.get("user") == "unlucky":
            return await scripted.failure(500, "CUDA out of memory")(request, body)
        usage = {"prompt_tokens": chance.randint(400, 4000), "completion_tokens": chance.randint(100, 1100)}
        wait = scripted.FOREVER if body.get("user") == "patient" else seconds * chance.lognormvariate(0, 0.35)
        words = scripted.text("Yes. It was delivered 14 months ago, so it is covered for another 10.")
        ending = (scripted.chunk(finish_reason="stop"), scripted.chunk(choices=[], usage=usage), scripted.DONE)
        return await scripted.sse(wait, scripted.ROLE, words, 0.05, *ending)(request, body)

    return scripted.ScriptedUpstream(default=behave)


def configuration(first, second, cloud):
    def priced(name, price):
        return {"name": name, "price": {"input": price, "output": price * 4}}

    own = {"chat": priced("llama-3.1-8b", 0.1), "coder": priced("qwen2.5-coder-14b", 0.2)}
    gpu = {"type": "llamacpp", "pool": "gpus", "max_concurrency": 16, "models": own}
    local = {"small": {"model_id": "smollm2-135m"}, "medium": {"model_id": "smollm2-1.7b"}}
    launch = {"command": [sys.executable, tgi.__file__]}
    return {
        "node": "gateway-1",
        "routing": {"retries": 0, "cooldown": 0},
        "guards": [{"name": "personal-data", "detect": ["email"], "action": "record"}],
        "keys": [{"name": name, "key": f"{name}-key", "budget": {"week": 5}} for name in QUESTIONS]
        + [{"name": "ops", "key": "ops-key", "roles": ["admin"]}],
        "upstreams": [
            first.config("gpu-1", **gpu),
            second.config("gpu-2", **gpu),
            {"name": "workstation", "type": "tgi", "launch": launch, "max_concurrency": 4, "models": local},
            cloud.config("cloud", models={"large": priced("llama-3.3-70b", 0.9)}),
        ],
    }


def moments():
    """Times in the past day: a wave that follows office hours in UTC, and a burst in the night."""
    minutes = [time.time() - 60 * index for index in range(1, 24 * 60)]
    hours = [minute / 3600 % 24 for minute in minutes]
    weights = [1.2 - math.cos((hour - 2) / 24 * math.tau) + 0.9 * (1 < hour < 2.5) for hour in hours]
    return sorted(minute + chance.uniform(-30, 30) for minute in chance.choices(minutes, weights, k=REQUESTS))


async def send_traffic(gateway):
    room = asyncio.Semaphore(30)

    async def send(index, moment):
        key = chance.choices(list(QUESTIONS), (5, 3, 2))[0]
        fields = {"model": "gpt-4" if chance.random() < 0.008 else chance.choice(MODELS[key])}
        if chance.random() < (0.12 if 0.55 < index / REQUESTS < 0.61 else 0.004):
            fields["user"] = "unlucky"
        messages = [{"role": "user", "content": chance.choice(QUESTIONS[key])}]
        async with room:
            reply = await gateway.chat(f"{key}-key", messages=messages, stream=True, **fields)
        return timestamp(moment), reply.id

    sent = await asyncio.gather(*(send(index, moment) for index, moment in enumerate(moments())))
    await until(lambda: not gateway.sql("SELECT 1 FROM requests WHERE outcome = 'running'"))
    with closing(sqlite3.connect(gateway.database)) as connection, connection:
        connection.executemany("UPDATE request SET started_at = ? WHERE id = ?", sent)


async def run_agent(gateway, servers):
    """A tool loop with a failover and a compacted history. Returns the id of its longest request."""

    async def turn(history, answer, fails_first=False):
        usage = {"prompt_tokens": 1800 + 420 * len(history), "completion_tokens": chance.randint(30, 200)}
        script = [scripted.after(0.2, scripted.reply(scripted.completion(answer, usage=usage)))]
        script[:0] = [scripted.after(0.1, scripted.failure(503, "Loading model"))] * fails_first
        for server in servers:
            server.script = script  # one list, whichever member of the pool is asked
        named = {"x-conversation-id": "fix-week-start"}
        return await gateway.chat("ide-key", named, model="coder", messages=history, user="dana", temperature=0.2)

    history = [*AGENT, {"role": "user", "content": QUESTIONS["ide"][0]}]
    for number, (name, arguments, result) in enumerate(AGENT_STEPS, 1):
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"role": "assistant", "tool_calls": [{"id": f"call_{number}", "type": "function", "function": function}]}
        longest = await turn(history, call | {"content": None}, fails_first=number == len(AGENT_STEPS))
        history += [call, {"role": "tool", "tool_call_id": f"call_{number}", "content": result}]
    summary = {"role": "user", "content": "So far: week_start went back seven days on a Monday, and has been changed."}
    await turn([*AGENT, summary, *history[-2:]], {"content": "Fixed. Monday's weekday is 0, which `or 7` made a week."})
    return longest.id


async def save_every_page(page, url, request_id, folder):
    paths = {
        "overview": "",
        "requests": "/requests?since=2h",
        "search": "/requests?text=weekday",
        "mistake": "/requests?since=teatime&tried=gpu-1",
        "request": f"/requests/{request_id}?text=weekday",
        "conversations": "/conversations",
        "conversation": "/conversation?id=fix-week-start",
        "tools": "/tools",
        "batches": "/batches",
        "budgets": "/budgets",
        "readings": "/readings",
        "keys": "/keys",
        "key": "/keys?name=ide",
    }
    for name, path in paths.items():
        await page.goto(f"{url}/ui{path}")
        for (view, size), scheme in product(VIEWS.items(), ("light", "dark")):
            await page.set_viewport_size(size)
            await page.emulate_media(color_scheme=scheme)
            await page.screenshot(path=folder / f"{name}-{view}-{scheme}.png", full_page=True)


async def main(folder):
    async with AsyncExitStack() as stack:
        servers = [model_server(0.12), model_server(0.15), model_server(0.3)]
        for server in servers:
            runner, server.url = await serve_app(server.app())
            stack.push_async_callback(runner.cleanup)
        gateway = GatewayProcess(Path(stack.enter_context(tempfile.TemporaryDirectory())), configuration(*servers))
        stack.push_async_callback(gateway.close)
        await gateway.start()
        await send_traffic(gateway)
        await gateway.stop()  # or the live panel would take the whole day's failures for recent ones
        await gateway.start()
        for model in ("small", "large"):
            await gateway.chat("support-key", model=model, stream=True)
        request_id = await run_agent(gateway, servers[:2])
        for number, model in enumerate(["chat"] * 13 + ["large"] * 2):
            fields = {"model": model, "user": "patient", "messages": [{"role": "user", "content": f"Ticket {number}"}]}
            stack.callback(asyncio.create_task(gateway.chat("batch-key", stream=True, **fields)).cancel)
        await until(lambda: sum(server.active for server in servers) == 15)

        browser = await stack.enter_async_context(chromium())
        page = await browser.new_page(viewport=VIEWS["desktop"], device_scale_factor=1 if folder else 1.5)
        await sign_in(page, f"{gateway.url}/ui", "ops-key")
        if folder is None:
            await page.screenshot(path=ROOT / "docs/guides/dashboard.png", full_page=True)
        else:
            await save_every_page(page, gateway.url, request_id, folder)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]) if sys.argv[1:] else None))
