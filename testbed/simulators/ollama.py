"""A simulator of Ollama's own API, for what the real server's small test model cannot do: tools, images, thinking."""

from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from testbed.simulators.common import ANSWER_TOKENS, SeenRequest, compact_json, record_into


@dataclass
class OllamaSimulator:
    """It has one model, `able:latest`. Set attributes at any time."""

    version: str = "0.24.0"
    digest: str = "1" * 64
    capabilities: list[str] = field(default_factory=lambda: ["completion", "tools", "vision", "thinking", "insert"])
    messages: list[dict[str, Any]] = field(default_factory=lambda: [{"content": token} for token in ANSWER_TOKENS])
    ending: dict[str, Any] | None = field(
        default_factory=lambda: {"done": True, "done_reason": "stop", "prompt_eval_count": 9, "eval_count": 7}
    )
    efforts: list[str] | None = None  # the only ones that its chat template takes
    context: int = 2**20  # characters
    requests: list[SeenRequest] = field(default_factory=list)

    def app(self) -> web.Application:
        app = web.Application(middlewares=[record_into(self.requests)])
        app.add_routes(
            [
                web.get("/api/version", self._version),
                web.get("/api/tags", self._tags),
                web.get("/api/ps", self._loaded),
                web.post("/api/show", self._show),
                web.post("/api/chat", self._generate),
                web.post("/api/generate", self._generate),
            ]
        )
        return app

    @property
    def prompts(self) -> list[dict[str, Any]]:
        """The bodies of the requests for an answer."""
        return [request.body for request in self.requests if request.path in ("/api/chat", "/api/generate")]

    async def _version(self, request: web.Request) -> web.Response:
        return web.json_response({"version": self.version})

    async def _tags(self, request: web.Request) -> web.Response:
        return web.json_response({"models": [{"name": "able:latest", "model": "able:latest", "digest": self.digest}]})

    async def _loaded(self, request: web.Request) -> web.Response:
        return web.json_response({"models": []})

    async def _show(self, request: web.Request) -> web.Response:
        name = (await request.json())["model"]
        if name.removesuffix(":latest") != "able":
            return web.json_response({"error": f"model '{name}' not found"}, status=404)
        return web.json_response({"capabilities": self.capabilities, "parameters": f'{"stop":30} "<|end|>"'})

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        for name, capability in (("tools", "tools"), ("think", "thinking"), ("suffix", "insert")):
            if body.get(name) and capability not in self.capabilities:
                return web.json_response({"error": f'"{body["model"]}" does not support {capability}'}, status=400)

        think = body.get("think")
        if type(think) is str and think not in ("low", "medium", "high", *["max"] * (self.version >= "0.30")):
            return web.json_response({"error": f'invalid think value: "{think}"'}, status=400)
        if type(think) is str and self.efforts and think not in self.efforts:
            words = f"Unexpected reasoning effort {think}. Supported types are {', '.join(self.efforts)}."
            return web.json_response({"error": words}, status=500)
        if len(compact_json(body)) > self.context:
            overflow = {"code": 400, "message": "request exceeds the available context size"}
            words = compact_json({"error": overflow | {"type": "exceed_context_size_error"}})
            earlier_words = "the input length exceeds the context length"
            return web.json_response({"error": words if self.version >= "0.30" else earlier_words}, status=400)

        def event(message: dict[str, Any]) -> dict[str, Any]:
            message = {"role": "assistant", "content": ""} | message
            said = {"message": message} if request.path == "/api/chat" else {"response": message["content"]}
            return {"model": body["model"], "done": False} | said

        events = [*map(event, self.messages)]
        if self.ending:
            events.append(self.ending if "error" in self.ending else event({}) | self.ending)
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(request)
        for each in events:
            await response.write(f"{compact_json(each)}\n".encode())
        return response
