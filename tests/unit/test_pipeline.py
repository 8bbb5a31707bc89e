"""Calls that take the pipeline's steps in this process, with no HTTP server for the gateway."""

import asyncio
import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from gateway.audit.commit import open_committer
from gateway.keys.principal import ANONYMOUS
from gateway.pipeline.features import FEATURES, Entry, Feature
from gateway.pipeline.in_process import InProcessClient
from gateway.pipeline.state import Gateway
from gateway.server.configuration import parse_config
from gateway.upstreams.exchange import Answer
from testbed.scripted import ROLE, TOKENS, after, completion, failure, sse, text
from tests.support.guard_samples import CARD

CHAT, COUNT = "/v1/chat/completions", "/v1/messages/count_tokens"
SECRET = "sk-the-secret-of-the-app"
GUARD = {"name": "cards", "detect": ["card"], "action": "block"}


class Embedded:
    """A gateway with one upstream, and one key that has `rules`."""

    def __init__(self, folder, upstream):
        self.folder, self.upstream, self.gateway = folder, upstream, None

    def config(self, **rules):
        settings = {
            "upstreams": [self.upstream.config(models={"chat": {"price": {"input": 1, "output": 1}}})],
            "keys": [{"name": "app", "key": SECRET} | rules],
            "guards": [GUARD],
            "routing": {"retries": 0},
        }
        return parse_config(json.dumps(settings).encode(), "test", self.folder)

    async def start(self, **rules):
        config = self.config(**rules)
        self.gateway = Gateway(config, "here", await open_committer(config.audit, "here"))
        await self.gateway.start()
        self.principal = await self.gateway.access.authenticate({"Authorization": f"Bearer {SECRET}"})

    def client(self, content="Hello", **fields):
        body = {"model": "chat", "messages": [{"role": "user", "content": content}]} | fields
        return InProcessClient(self.gateway, self.principal, json.dumps(body).encode())

    async def call(self, endpoint=CHAT, **fields):
        client = self.client(**fields)
        await client.call(endpoint)
        return client

    def row(self, client, columns):
        """It is committed by the time that the call returns."""
        with closing(sqlite3.connect(self.gateway.config.audit.database)) as log:
            id = client.reply_headers["x-request-id"]
            (row,) = log.execute(f"SELECT {columns} FROM requests WHERE id = ?", [id])
        return row


@pytest.fixture
async def embedded(tmp_path, scripted):
    embedded = Embedded(tmp_path, await scripted())
    yield embedded
    await embedded.gateway.close()


class Canned(Feature):
    """Answers early, as a cache would."""

    asked = 0

    async def answer(self, request, call):
        self.asked += 1
        return Answer(completion(), [])


def code_of(client):
    return json.loads(client.reply)["error"]["code"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_is_answered_and_recorded(embedded, stream):
    await embedded.start()
    client = await embedded.call(stream=stream)
    if stream:
        *events, end = client.reply.decode().removesuffix("\n\n").split("\n\n")
        deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
        said = "".join(delta.get("content") or "" for delta in deltas)
        assert end == "data: [DONE]"
    else:
        said = json.loads(client.reply)["choices"][0]["message"]["content"]
    assert (client.status, said) == (200, "".join(TOKENS))
    row = embedded.row(client, "key_name, endpoint, stream, outcome, upstream, response_text, cost > 0")
    assert row == ("app", CHAT, stream, "ok", "up", said, True)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failure_is_told_and_recorded(embedded, stream):
    await embedded.start()
    embedded.upstream.script = [sse(ROLE, text("Half")) if stream else failure(500)]
    client = await embedded.call(stream=stream)
    expected = (200, "truncated") if stream else (502, "failed")
    assert embedded.row(client, "status, outcome") == expected
    assert client.status == expected[0] and b"upstream_error" in client.reply


REFUSALS = [
    ({"allow": ["other"]}, {}, 403, "model_not_allowed"),
    ({"deny": ["chat"]}, {}, 403, "model_not_allowed"),
    ({}, {"content": CARD}, 403, "blocked_by_guard"),
    ({}, {"model": "unknown"}, 404, "model_not_found"),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("rules", "fields", "status", "code"), REFUSALS)
async def test_a_refused_call_is_recorded_and_not_sent(embedded, stream, rules, fields, status, code):
    await embedded.start(**rules)
    client = await embedded.call(stream=stream, **fields)
    assert (client.status, code_of(client), embedded.upstream.requests) == (status, code, [])
    assert embedded.row(client, "key_name, status, outcome") == ("app", status, "rejected")


async def test_a_principal_is_checked_again_for_each_call(embedded):
    await embedded.start()
    await embedded.gateway.reconfigure(embedded.config(enabled=False))
    assert embedded.row(await embedded.call(), "key_name, status, error") == ("app", 401, "The API key is disabled")
    embedded.principal = ANONYMOUS
    assert embedded.row(await embedded.call(), "key_name, status") == (None, 401)
    assert embedded.upstream.requests == []


async def test_authentication_may_wait_while_other_calls_go_on(embedded):
    await embedded.start()
    client, verified = embedded.client(), asyncio.Future()
    client.authenticate = lambda: verified
    waiting = asyncio.create_task(client.call(CHAT))
    assert (await embedded.call()).status == 200 and not waiting.done()
    verified.set_result(embedded.principal)
    await waiting
    assert embedded.row(client, "key_name, outcome") == ("app", "ok")


async def test_a_call_can_be_cancelled(embedded):
    await embedded.start()
    embedded.upstream.default = after(60)
    client = embedded.client()
    running = asyncio.create_task(client.call(CHAT))
    while not embedded.upstream.requests:
        await asyncio.sleep(0.01)
    await embedded.gateway.cancel(embedded.principal, client.reply_headers["x-request-id"])
    await running
    assert (code_of(client), embedded.row(client, "outcome")) == ("request_cancelled", ("cancelled",))


@pytest.mark.parametrize(("rules", "fields", "status", "code"), REFUSALS)
async def test_no_early_answer_comes_before_the_rules(embedded, monkeypatch, rules, fields, status, code):
    monkeypatch.setitem(FEATURES, "canned", Entry(f"{__name__}:Canned", lambda config: True, answerer="answer"))
    await embedded.start(**rules)
    assert code_of(await embedded.call(**fields)) == code
    assert embedded.gateway.features.get(Canned).asked == 0


@pytest.mark.parametrize(("rules", "fields", "status", "code"), REFUSALS)
async def test_no_estimate_of_tokens_comes_before_the_rules(embedded, rules, fields, status, code):
    await embedded.start(**rules)
    assert (await embedded.call(COUNT, **fields)).status == status


@pytest.mark.parametrize("endpoint", [CHAT, COUNT])
@pytest.mark.parametrize(
    "rules",
    [
        {"requests_per_minute": 1},
        # With a budget, a user's limits are otherwise applied only once an upstream is chosen.
        {"requests_per_minute": 9, "budget": {"day": 1}, "per_user": {"requests_per_minute": 1}},
    ],
)
async def test_an_early_answer_counts_towards_the_rates(embedded, monkeypatch, endpoint, rules):
    if endpoint == CHAT:
        monkeypatch.setitem(FEATURES, "canned", Entry(f"{__name__}:Canned", lambda config: True, answerer="answer"))
    await embedded.start(**rules)
    first, second = await embedded.call(endpoint), await embedded.call(endpoint)
    assert (first.status, second.status, embedded.upstream.requests) == (200, 429, [])
    assert embedded.row(first, "outcome, upstream") == ("ok", None)


def modules_after_importing(*names):
    program = f"import sys, {', '.join(names)}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_the_pipeline_imports_nothing_of_the_http_server():
    own = [entry.path.partition(":")[0] for entry in FEATURES.values() if entry.path.startswith("gateway.pipeline.")]
    assert not {"aiohttp.web", "gateway.server"} & modules_after_importing("gateway.pipeline.in_process", *own)


def test_the_server_imports_no_feature_and_no_dialect():
    optional = {entry.path.partition(":")[0] for entry in FEATURES.values()}
    optional |= {"gateway.dialects.anthropic", "gateway.dialects.responses", "gateway.guards"}
    assert not optional & modules_after_importing("gateway.server.lifecycle")
