"""An OpenAI-format upstream that does what a test tells it to.

A behaviour is `async (request, body) -> response`. Those in `script` are used once each, in order; then `default`.
"""

import asyncio
import json
from dataclasses import dataclass

from aiohttp import web

TOKENS = ("Hello", " there", "!")
ANSWER = "".join(TOKENS)
USAGE = {"prompt_tokens": 10, "completion_tokens": 3, "total_tokens": 13}
DONE = b"data: [DONE]\n\n"
CUT = object()
FOREVER = 3600


def chunk(delta=None, finish_reason=None, **fields):
    choices = [{"index": 0, "delta": delta or {}, "finish_reason": finish_reason}]
    envelope = {"id": "chatcmpl-up", "object": "chat.completion.chunk", "created": 1, "model": "behind"}
    return envelope | {"choices": choices} | fields


def text(content):
    return chunk({"content": content})


def completion(message=None, finish_reason="stop", **fields):
    message = {"role": "assistant"} | (message or {"content": ANSWER})
    choices = [{"index": 0, "message": message, "finish_reason": finish_reason}]
    envelope = {"id": "chatcmpl-up", "object": "chat.completion", "created": 1, "model": "behind"}
    return envelope | {"choices": choices, "usage": USAGE} | fields


ROLE = chunk({"role": "assistant", "content": None})
ENDING = (chunk(finish_reason="stop"), chunk(choices=[], usage=USAGE), DONE)


def sse(*steps):
    """Stream the steps: a dict is an event, bytes go as they are, a number pauses, an Event waits, CUT disconnects."""

    async def behave(request, body):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for step in steps:
            if step is CUT:
                await asyncio.sleep(0.1)  # aiohttp's client discards what it had not read when a connection is cut
                return await reset(request, body)
            if isinstance(step, asyncio.Event):
                await step.wait()
            elif isinstance(step, int | float):
                await asyncio.sleep(step)
            else:
                await response.write(step if isinstance(step, bytes) else f"data: {json.dumps(step)}\n\n".encode())
        await response.write_eof()
        return response

    return behave


def reply(data, status=200, headers=None):
    async def behave(request, body):
        return web.Response(body=data if isinstance(data, bytes) else json.dumps(data), status=status, headers=headers)

    return behave


def failure(status, message="it broke", headers=None, **fields):
    return reply({"error": {"message": message} | fields}, status, headers)


async def answer(request, body):
    behave = sse(ROLE, *map(text, TOKENS), *ENDING) if body.get("stream") else reply(completion())
    return await behave(request, body)


def after(wait, behaviour=answer):
    """Behave once `wait`, seconds or an Event, has passed."""

    async def behave(request, body):
        await (wait.wait() if isinstance(wait, asyncio.Event) else asyncio.sleep(wait))
        return await behaviour(request, body)

    return behave


async def reset(request, body):
    if request.transport:
        request.transport.abort()
    return web.Response()


@dataclass
class Seen:
    path: str
    headers: dict
    body: dict
    was_abandoned: bool = False


async def _form_of(request):
    """A file is its name, type and bytes, and a field that ends in [] is a list."""
    form = await request.post()
    fields = {name: form.getall(name) if name.endswith("[]") else value for name, value in form.items()}
    with form["file"].file as file:
        return fields | {"file": (form["file"].filename, form["file"].content_type, file.read())}


class ScriptedUpstream:
    def __init__(self, *script, default=answer):
        self.script = list(script)
        self.default = default
        self.requests = []
        self.active = self.most_active = 0
        self.models = ["behind"]
        # For use as a `llamacpp` upstream.
        self.health_status = 200
        self.props = {}
        self.url = None

    def config(self, name="up", **settings):
        return {"name": name, "type": "openai", "url": f"{self.url}/v1"} | settings

    def app(self):
        app = web.Application(client_max_size=2**28)
        app.router.add_post("/{path:.*}", self._post)
        app.router.add_get("/{path:.*}", self._get)
        return app

    async def _get(self, request):
        if request.path == "/health":
            return web.json_response({}, status=self.health_status)
        listing = {"object": "list", "data": [{"id": name} for name in self.models]}
        return web.json_response(self.props if request.path == "/props" else listing)

    async def _post(self, request):
        is_form = request.content_type == "multipart/form-data"
        seen = Seen(request.path_qs, request.headers, await (_form_of(request) if is_form else request.json()))
        self.requests.append(seen)
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        try:
            return await (self.script.pop(0) if self.script else self.default)(request, seen.body)
        except (asyncio.CancelledError, ConnectionError):
            seen.was_abandoned = True
            raise asyncio.CancelledError from None
        finally:
            self.active -= 1
