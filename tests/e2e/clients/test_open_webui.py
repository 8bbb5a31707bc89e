"""Runs the real Open WebUI with the settings of docs/guides/clients.md, through its own HTTP API."""

import subprocess
from base64 import b64decode
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web

from testbed.harness import HELLO, free_port, is_listening, until
from testbed.scripted import ANSWER, answer
from tests.support.clients import KEY, bare_environment, example, needs_program
from tests.support.media import HELLO_WAV, form

pytestmark = needs_program("open-webui")

REQUESTS_PER_MINUTE = 12
MODELS = ("chat", "embedder", "ranker", "whisper-1", "tts-1", "dall-e-3")
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
FOR_A_TEST = {
    "OFFLINE_MODE": "true",
    "ENABLE_VERSION_UPDATE_CHECK": "false",
    "ANONYMIZED_TELEMETRY": "false",
    "ENABLE_OLLAMA_API": "false",
    "ENABLE_EVALUATION_ARENA_MODELS": "false",
    "BYPASS_MODEL_ACCESS_CONTROL": "true",
    "BYPASS_PYDUB_PREPROCESSING": "true",  # which needs ffmpeg
}


async def serve_every_route(request, body):
    match request.path.removeprefix("/v1/"):
        case "embeddings":
            data = [{"index": index, "embedding": [1.0, 0.5]} for index, _ in enumerate(body["input"])]
            return web.json_response({"data": data})
        case "rerank":
            results = [{"index": index, "relevance_score": 0.75} for index, _ in enumerate(body["documents"])]
            return web.json_response({"results": results})
        case "audio/transcriptions":
            return web.json_response({"text": "Good morning."})
        case "audio/speech":
            return web.Response(body=HELLO_WAV, content_type="audio/wav")
        case "images/generations":
            return web.json_response({"created": 1, "data": [{"b64_json": PIXEL}]})
    return await answer(request, body)


@asynccontextmanager
async def open_webui(gateway, home):
    """Yields a session with it."""
    port, log = free_port(), home / "open-webui.log"
    settings = example("Open WebUI", gateway) + example("Documents, voice and images", gateway)
    command = ["sh", "-c", f"{settings}exec open-webui serve --host 127.0.0.1 --port {port}"]
    env = bare_environment(home) | FOR_A_TEST | {"DATA_DIR": str(home)}
    with (
        log.open("wb") as output,
        subprocess.Popen(command, cwd=home, env=env, stdout=output, stderr=output) as process,
    ):
        try:
            await until(lambda: is_listening(port) or process.poll() is not None, 100)
            assert process.poll() is None, log.read_text()
            async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as session:
                yield session
        finally:
            process.kill()


class Person:
    def __init__(self, session, account=None):
        self.session = session
        self.id = account and account["id"]
        self.headers = {"Authorization": f"Bearer {account['token']}"} if account else {}

    async def call(self, path, body=None, method="POST", **options):
        async with self.session.request(method, path, json=body, headers=self.headers, **options) as response:
            return await (response.json() if response.content_type == "application/json" else response.read())

    async def register(self, path, name):
        account = {"name": name, "email": f"{name}@example.com", "password": "only-for-a-test", "role": "user"}
        return Person(self.session, await self.call(path, account))

    async def chat(self, **options):
        return await self.call("/api/chat/completions", {"model": "chat", "messages": HELLO}, **options)


async def test_open_webui(scripted, start_gateway, tmp_path):
    upstream = await scripted(default=serve_every_route)
    limits = {"requests_per_minute": REQUESTS_PER_MINUTE}
    gateway = await start_gateway(
        upstream.config(models={name: {} for name in MODELS}),
        keys=[{"name": "webui", "key": KEY, "user_header": "X-OpenWebUI-User-Id", "per_user": limits}],
    )
    async with open_webui(gateway, tmp_path) as session:
        ann = await Person(session).register("/api/v1/auths/signup", "ann")
        bob = await ann.register("/api/v1/auths/add", "bob")
        assert [model["id"] for model in (await ann.call("/api/models", method="GET"))["data"]] == ["chat"]

        chat_id = "temporary:one"  # a saved chat needs the state that a browser keeps
        for content in ("Hello", "Something else"):
            turn = {"model": "chat", "messages": [{"role": "user", "content": content}], "stream": True}
            await ann.call("/api/chat/completions", turn | {"chat_id": chat_id})
            row = await gateway.row()
            assert (row["conversation_id"], row["stream"], row["response_text"]) == (chat_id, 1, ANSWER)

        document = await ann.call("/api/v1/retrieval/process/text", {"name": "note", "content": "Paris is in France."})
        query = {"collection_names": [document["collection_name"]], "query": "Where is Paris?"}
        found = await ann.call("/api/v1/retrieval/query/collection", query)
        assert (found["documents"], found["distances"]) == ([["Paris is in France."]], [[0.75]])
        assert (await ann.call("/api/v1/audio/transcriptions", data=form()))["text"] == "Good morning."
        assert await ann.call("/api/v1/audio/speech", {"input": "Hello"}) == HELLO_WAV
        (image,) = await ann.call("/api/v1/images/generations", {"prompt": "A dot"})
        assert await ann.call(image["url"], method="GET") == b64decode(PIXEL)
        await gateway.row()
        rows = gateway.sql("SELECT DISTINCT model, end_user, outcome FROM requests")
        assert {tuple(row.values()) for row in rows} == {(model, ann.id, "ok") for model in MODELS}

        for _ in range(REQUESTS_PER_MINUTE):
            await bob.chat()
        assert "requests a minute" in (await bob.chat(raise_for_status=False))["error"]["message"]
        assert (await ann.chat())["choices"][0]["message"]["content"] == ANSWER
