"""Everything that the gateway talks to, most of it faulty, and a file that has every feature on."""

import json
import random
from collections import Counter

from aiohttp import web

from testbed.harness import serve_app
from testbed.issuer import Issuer
from testbed.mcp_servers import ScriptedServer
from testbed.scripted import (
    CUT,
    DONE,
    ENDING,
    FOREVER,
    ROLE,
    ScriptedUpstream,
    after,
    completion,
    failure,
    reply,
    reset,
    sse,
    text,
)
from testbed.simulators.responses import events_of

CLOUDS = ("cloud", "cloud-responses")
MCP_SERVER, TOOL = "tickets", "open_ticket"
CARD, PROJECT = "4111111111111111", "PROJ-1234"  # the guards keep one private and mask it, and block the other
SEAL_KEY = "a key for the seal, of more than 32 characters"
ALERTS = ("upstream_down", "upstream_up", "spill", "budget", "guard", "node_lost")
KEYS = {
    "person": {"team": "staff", "cache": {"seconds": 60}},
    "urgent": {"priority": "high", "requests_per_minute": 3000},
    "nightly": {"priority": "low", "max_concurrency": 10},
    "private": {"private_only": True, "tokens_per_minute": 1_000_000},
}
_TOOLS = {"mcp": [f"{MCP_SERVER}/*"]}
_TEAM = {"name": "staff", "budget": {"month": 1000}, "per_user": {"max_concurrency": 6, "budget": {"day": 100}}}
_PRICES = {"prices": {"*": {"input": 1, "output": 2}}}
_GPU = _PRICES | {"pool": "gpus", "private": True, "allow": ["chat", "line-*"]}
_CLOUD = _PRICES | {"pool": "clouds", "allow": ["chat", "chat-next", "line-*"]}
_UPSTREAMS = {
    "gpu-1": _GPU | {"type": "llamacpp"},
    "gpu-2": _GPU,
    "gpu-lines": _GPU | {"allow": ["line-*"]},  # or batches would stand still for as long as the others are full
    "cloud": _CLOUD,
    "cloud-responses": _CLOUD | {"api": "responses"},
}
_DAY = 86400


def words_of(prompt):
    """The one right answer to this prompt."""
    return [f"{prompt}/{number} " for number in range(6)]


def prompt_in(body):
    """The first word of a request to any of the servers."""
    match body.get("messages") or body.get("input") or body["params"]["arguments"]["title"]:
        case str(said) | [{"content": str(said) | [{"text": said}, *_]}, *_]:
            return said.split()[0]


def _chat_answer(body, words):
    """Whole, and as a stream's opening, middle and ending."""
    return completion({"content": "".join(words)}), [ROLE], list(map(text, words)), ENDING


def _responses_answer(body, words):
    part = {"type": "output_text", "text": "".join(words), "annotations": []}
    item = {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": [part]}
    whole = {"id": "resp_1", "object": "response", "status": "completed", "error": None, "output": [item]}
    whole["usage"] = {"input_tokens": 10, "output_tokens": 3, "total_tokens": 13}
    events = list(events_of(whole))
    return whole, events[:4], events[4:-4], events[-4:]


def _tool_answer(body, words):
    whole = {"jsonrpc": "2.0", "id": body["id"], "result": {"content": [{"type": "text", "text": "".join(words)}]}}
    notes = [{"jsonrpc": "2.0", "method": "notifications/message", "params": {"data": word}} for word in words]
    return whole, [], notes, [whole]


class Servers:
    def __init__(self, seed):
        self.fault_share = 0.25
        self.upstreams = {
            name: ScriptedUpstream(default=self._faulty(name, _responses_answer if "api" in settings else _chat_answer))
            for name, settings in _UPSTREAMS.items()
        }
        self.tools = ScriptedServer(TOOL, default=self._faulty(MCP_SERVER, _tool_answer))
        self.issuer, self.listener = Issuer(), Listener()
        self.seen = Counter()  # how often each prompt reached each server
        self._seed = seed

    async def start(self, stack):
        for server in (*self.upstreams.values(), self.tools, self.issuer, self.listener):
            runner, server.url = await serve_app(server.app())
            stack.push_async_callback(runner.cleanup)

    def environment(self):
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.listener.url, "OTEL_BSP_SCHEDULE_DELAY": "200"}

    def config(self, slots, budgets, keep_seconds):
        """`budgets` is by the name of a key, whose secret leaves out what follows a dot."""
        keys = KEYS | {name: {"budget": {"month": budget}} for name, budget in budgets.items()}
        keys["operator"] = {"roles": ["admin"]}
        return {
            "upstreams": [
                upstream.config(name, max_concurrency=slots[name], **_UPSTREAMS[name])
                for name, upstream in self.upstreams.items()
            ],
            "mcp_servers": [self.tools.config(MCP_SERVER, private=True)],
            "keys": [
                {"name": name, "key": f"sk-{name.partition('.')[0]}", "user_header": "x-user"} | _TOOLS | rules
                for name, rules in keys.items()
            ],
            "teams": [_TEAM | _TOOLS],
            "managed_keys": True,
            "sso": self.issuer.settings(groups={"research": {"team": "staff"}}),
            "guards": [
                {"name": "cards", "detect": ["card", "secrets"], "action": "keep_private"},
                {"name": "projects", "pattern": r"PROJ-\d{4}", "action": "block"},
            ],
            "alerts": [{"url": f"{self.listener.url}/alerts"}],
            "audit": {
                "seal_key": SEAL_KEY,
                "keep_days": keep_seconds / _DAY,
                "keep_bodies_days": keep_seconds * 0.75 / _DAY,
            },
            "timeouts": {"queue": 0.2, "first_token": 0.4, "idle": 0.4, "total": 0.8, "keepalive": 0.1},
            "routing": {"cooldown": 0.2, "splits": {"chat": {"chat": 80, "chat-next": 20}}},
            "limits": {"max_queue": 12},
        }

    def _faulty(self, name, answer):
        async def behave(request, body):
            prompt = prompt_in(body)
            self.seen[prompt, name] += 1
            dice = random.Random(f"{self._seed} {name} {prompt} {self.seen[prompt, name]}")
            whole, opening, middle, ending = answer(body, words_of(prompt))
            steps = [step for event in middle for step in (event, dice.random() * 0.004)]
            if dice.random() >= self.fault_share:
                is_streamed = body.get("stream") or (name == MCP_SERVER and dice.random() < 0.5)
                return await (sse(*opening, *steps, *ending) if is_streamed else reply(whole))(request, body)
            breaks = [(CUT,), (), (DONE,), (b"data: {oops\n\n", *ending), ({"error": {"message": "oom"}}, *ending)]
            faults = [failure(status) for status in (400, 401, 404, 429, 500, 503)]
            faults += [sse(*opening, *steps[: dice.randrange(10)], *end) for end in (*breaks, (FOREVER,))]
            faults += [reset, after(FOREVER), reply(json.dumps(whole).encode()[:-20])]
            return await dice.choice(faults)(request, body)

        return behave


class Listener:
    """Takes alerts and traces."""

    def __init__(self):
        self.alerts = {}  # by id, since one may come twice
        self.traces = 0
        self.with_content = []

    def app(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/{path:.*}", self._take)
        return app

    async def _take(self, request):
        body = await request.read()
        if request.path == "/alerts":
            self.alerts[request.headers["webhook-id"]] = json.loads(body)
        else:
            self.traces += 1
        self.with_content += [(request.path, content) for content in (CARD, PROJECT) if content.encode() in body]
        response = web.Response()
        response.force_close()  # or it would look like a leak
        return response
