"""The gpt4all child: streamed completions and embeddings in OpenAI's format, for the gateway alone.

Chat templates and stop sequences are applied by gateway/upstreams/gpt4all.py.
"""

import argparse
import asyncio
import codecs
import hmac
import os
import sys
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path
from threading import Event
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from gpt4all._pyllmodel import LLModel  # type: ignore[import-untyped, import-not-found, unused-ignore]

from gateway.core.jsonio import Json, dumps, loads
from gateway.core.sse import encode_event
from gateway.local.gguf import read_metadata

# llama-server's defaults, so that a model behaves alike under both.
_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1.0, "repeat_last_n": 64}
# gpt4all stops only at the end-of-text token, and many chat models end their turn with another.
_END_OF_TURN = ("<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>")
_ERROR_TOKEN = -1
Work = Callable[[Json, Callable[[Json], None], Event], None]


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Gpt4AllModel:
    """For one thread at a time. It uses the lower layer of gpt4all 2.8.2, which counts tokens and cannot download."""

    def __init__(self, path: Path, context_size: int, gpu_layers: int, threads: int | None, device: str | None) -> None:
        metadata = read_metadata(path)
        tokens = metadata.get("tokenizer.ggml.tokens", [])
        self._end_tokens = {number for number, token in enumerate(tokens) if token in _END_OF_TURN}
        self._makes_embeddings = metadata.get("general.architecture") in ("bert", "nomic-bert")
        self.context_size = context_size
        # In the form of a tokenizer_config.json.
        self.tokenizer = {
            "chat_template": metadata.get("tokenizer.chat_template"),
            "add_bos_token": metadata.get("tokenizer.ggml.add_bos_token"),
        }
        for name in ("bos_token", "eos_token"):
            number = metadata.get(f"tokenizer.ggml.{name}_id", len(tokens))
            self.tokenizer[name] = tokens[number] if number < len(tokens) else ""

        if sys.platform == "darwin":
            backend, gpu = "cpu" if device == "cpu" else "auto", None
        else:
            backend = "cuda" if (device or "").startswith("cuda") else "kompute"
            gpu = None if device in (None, "cpu") else "gpu" if device == backend else device
        self._model = LLModel(str(path), context_size, 100 if gpu_layers < 0 else gpu_layers, backend)
        if gpu:
            self._model.init_gpu(gpu.removeprefix(f"{backend}:"))
        if not self._model.load_model():
            raise ValueError(f"gpt4all cannot load {path.name}")
        if threads:
            self._model.set_thread_count(threads)
        # Its own decoder skips the tokens that end inside a character, which would spoil the count.
        self._model._callback_decoder = lambda callback: callback

    def complete(self, body: Json, send: Callable[[Json], None], abandoned: Event) -> None:
        """Send a chunk for each token, and a last one. Each has the usage so far, as the reader may stop at any."""
        if self._makes_embeddings:
            raise Refusal(501, "this model only makes embeddings")
        _check_texts([body["prompt"]])
        limit = min(body.get("max_tokens", self.context_size), self.context_size)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        read = written = 0
        errors = []

        def send_text(text: str, finish_reason: str | None = None) -> None:
            choice = {"index": 0, "text": text, "finish_reason": finish_reason}
            send({"choices": [choice], "usage": {"prompt_tokens": read, "completion_tokens": written}})

        def on_prompt_token(_: int) -> bool:
            nonlocal read
            read += 1
            return not abandoned.is_set()

        def on_token(token: int, piece: bytes) -> bool:
            nonlocal written
            if token == _ERROR_TOKEN:
                errors.append(piece.decode(errors="replace"))
            if errors or token in self._end_tokens or abandoned.is_set():
                return False
            written += 1
            if text := decoder.decode(piece):
                send_text(text)
            # Past the context's end, gpt4all would silently forget most of the prompt and go on.
            return read + written < self.context_size

        sampling: dict[str, Any] = {name: body.get(name, default) for name, default in _SAMPLING.items()}
        sampling["temp"] = sampling.pop("temperature")
        self._model._prompt_callback = on_prompt_token
        self._model.prompt_model(
            body["prompt"], "%1%2", on_token, n_predict=limit, n_batch=128, reset_context=True, special=True, **sampling
        )
        if errors and "context window" in errors[0]:
            raise Refusal(400, f"the prompt exceeds the context of {self.context_size} tokens")
        if errors:
            raise Refusal(500, errors[0])
        # It holds back tokens that could begin one of its own stop sequences, so its count can be higher.
        written = max(written, self._model.context.n_past - read)
        is_cut = written >= limit or read + written >= self.context_size
        send_text(decoder.decode(b"", final=True), "length" if is_cut else "stop")

    def embed(self, body: Json, send: Callable[[Json], None], abandoned: Event) -> None:
        if not self._makes_embeddings:
            raise Refusal(501, "gpt4all makes embeddings only with a BERT model")
        texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
        _check_texts(texts)
        vectors, tokens = [], 0
        for text in texts:
            if abandoned.is_set():
                return
            result = self._model.generate_embeddings(text, None, -1, True, False, None)
            vectors.append({"embedding": result["embeddings"]})
            tokens += result["n_prompt_tokens"]
        send({"data": vectors, "usage": {"prompt_tokens": tokens}})


def _check_texts(texts: list[str]) -> None:
    # It would cut a text at a NUL, and continue the previous caller's text from an empty prompt.
    if any(not text or "\0" in text for text in texts):
        raise Refusal(400, "gpt4all cannot take an empty text, or one with a NUL character")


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
