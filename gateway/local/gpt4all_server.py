"""The gpt4all child: streamed completions and embeddings in OpenAI's format, for the gateway alone.

Chat templates and stop sequences are applied by gateway/upstreams/gpt4all.py.
"""

import argparse
import asyncio
import hmac
import os
import sys
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path
from threading import Event

from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.core.jsonio import Json, dumps, loads
from gateway.core.sse import encode_event
from gateway.local.gpt4all_model import Gpt4AllModel, Refusal

Work = Callable[[Json, Callable[[Json], None], Event], None]


def build_app(model: Gpt4AllModel, key: str) -> web.Application:
    worker = ThreadPoolExecutor(1)

    async def results_of(work: Work, request: web.Request) -> AsyncGenerator[Json]:
        body, loop, abandoned = loads(await request.read()), asyncio.get_running_loop(), Event()
        results: asyncio.Queue[Json | None] = asyncio.Queue()

        def send(result: Json) -> None:
            loop.call_soon_threadsafe(results.put_nowait, result)

        job = loop.run_in_executor(worker, work, body, send, abandoned)
        job.add_done_callback(lambda _: results.put_nowait(None))
        try:
            while (result := await results.get()) is not None:
                yield result
            await job
        finally:
            abandoned.set()
            job.cancel()

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if not hmac.compare_digest(ascii(request.headers.get("Authorization")), ascii(f"Bearer {key}")):
                raise Refusal(401, "wrong key")
            return await handler(request)
        except (Refusal, RuntimeError) as error:
            return _json({"error": {"message": str(error)}}, getattr(error, "status", 500))

    async def describe(request: web.Request) -> web.Response:
        return _json({"context_length": model.context_size, "tokenizer": model.tokenizer})

    async def complete(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        async with aclosing(results_of(model.complete, request)) as chunks:
            try:
                async for chunk in chunks:
                    await response.prepare(request)  # not before the first, so that a refusal gets its status
                    await response.write(encode_event(chunk))
                await response.write(b"data: [DONE]\n\n")
            except ConnectionError:
                pass  # the gateway saw a stop sequence, or its client left
        return response

    async def embed(request: web.Request) -> web.Response:
        (reply,) = [result async for result in results_of(model.embed, request)]
        return _json(reply)

    app = web.Application(middlewares=[guard], client_max_size=2**30)
    app.add_routes(
        [web.get("/info", describe), web.post("/v1/completions", complete), web.post("/v1/embeddings", embed)]
    )
    return app


def _json(value: Json, status: int = 200) -> web.Response:
    return web.Response(body=dumps(value), status=status, content_type="application/json")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--context-size", type=int, default=2048)
    parser.add_argument("--gpu-layers", type=int, default=-1)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--device")
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    options = parser.parse_args()
    try:
        model = Gpt4AllModel(options.model, options.context_size, options.gpu_layers, options.threads, options.device)
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(str(error))
    app = build_app(model, os.environ["API_KEY"])
    # With nothing to save, a signal may end it at once.
    web.run_app(app, host=options.host, port=options.port, handler_cancellation=True, handle_signals=False, print=None)


if __name__ == "__main__":
    main()
