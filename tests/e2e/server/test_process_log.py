"""The process log, and its examples in the manual."""

import json
import re

import pytest
import yaml

from testbed.harness import ROOT, until
from testbed.scripted import ANSWER, failure

MANUAL = (ROOT / "docs/guides/monitoring.md").read_text()


def example(language):
    return re.search(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)[1]


@pytest.mark.parametrize("log_format", ["text", "json"])
async def test_each_request_has_one_line_without_text_or_secrets(start_gateway, scripted, log_format):
    upstream = await scripted(failure(400, "cannot parse 'the launch code'"))
    keys = [{"name": "support", "key": "sk-support"}]
    gateway = await start_gateway(upstream.config(api_key="sk-upstream"), keys=keys, log_format=log_format)
    messages = [{"role": "user", "content": "the launch code"}]
    replies = [
        await gateway.chat("sk-support", messages=messages),
        await gateway.chat("sk-support", messages=messages, stream=True),
        await gateway.chat("sk-wrong", messages=messages),
        await gateway.chat("sk-support", messages=[{"role": "the launch code"}]),
        await gateway.post("/v1/chat/completions", b'{"messages": the launch code', "sk-support"),
        await gateway.chat("sk-support", model="x\nforged \x1b[2J line"),
    ]
    await gateway.stop()
    lines = gateway.log.splitlines()
    assert [sum(reply.id in line for line in lines) for reply in replies] == [1] * len(replies)
    for unwanted in ("launch code", ANSWER, "sk-", "\x1b", "\nforged"):
        assert unwanted not in gateway.log
    if log_format == "json":
        entries = [json.loads(line) for line in lines]
        assert all(entry.keys() >= {"at", "level", "message"} for entry in entries)
        assert [entry["status"] for entry in entries if "id" in entry] == [reply.status for reply in replies]


@pytest.mark.parametrize("log_format", ["text", "json"])
async def test_the_manual_shows_real_settings_and_real_lines(start_gateway, scripted, log_format):
    settings = yaml.safe_load(example("yaml")) | {"log_format": log_format}
    env = {"OPS_KEY": "sk-ops", "PROMETHEUS_KEY": "sk-prometheus"}
    gateway = await start_gateway((await scripted()).config("gpu-1"), env=env, **settings)
    reply = await gateway.chat("sk-ops")
    (line,) = await until(lambda: [line for line in gateway.log.splitlines() if reply.id in line])

    def shape(text):
        return re.sub(r"req_\w+|\d{4}-[\d :.-]+\d|\d+\.\d+", "_", text.strip())

    assert shape(line) == shape(example(log_format))
    assert (await gateway.get("/metrics", "sk-prometheus")).status == 200
