"""A simulator of Text Generation Inference 2.0.0 to 3.3.7. As a program, it stands in for text-generation-launcher."""

import argparse
import asyncio
import os
import sys
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from aiohttp import web

if not __package__:  # run by file path
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from testbed.simulators.common import (
    ANSWER_TOKENS,
    SeenRequest,
    compact_json,
    drop_connection,
    open_event_stream,
    record_into,
    tokenize,
)
from testbed.simulators.tgi_chat import Chat
from testbed.simulators.tgi_rules import (
    PARAMETER_TYPES,
    Generation,
    Limits,
    Release,
    TgiError,
    check_grammar_shape,
    check_types,
    validate,
)

ROUTES_WITHOUT_KEY = {"/health", "/info", "/chat_tokenize"}
FAULT_MESSAGES = {
    "generation": "Request failed during generation: Server error: CUDA out of memory",
    "overloaded": "Model is overloaded",
    "incomplete_generation": "Incomplete generation",
}


class ConnectionCut(Exception):
    pass


@dataclass
class TgiSimulator:
    """Set attributes at any time."""

    version: str = "3.3.7"
    model_id: str = "acme/simulated"
    dtype: str = "float16"
    limits: Limits = field(default_factory=Limits)
    api_key: str | None = None  # ignored before 2.3.0, which had none
    has_chat_template: bool = True
    has_fast_tokenizer: bool = True
    healthy: bool = True

    tokens: list[str] = field(default_factory=lambda: list(ANSWER_TOKENS))  # `eos_token` follows them
    eos_token: str = "</s>"
    special_tokens: set[str] = field(default_factory=lambda: {"<s>", "<unk>"})
    tool_name: str | None = None  # the first one offered, unless set
    tool_arguments: dict[str, Any] = field(default_factory=lambda: {"city": "Paris"})
    declines_tools: bool = False  # answer in prose where the choice is `auto`

    start_delay: float = 0
    token_delay: float = 0
    keep_alive_interval: float = 15
    fault: str | None = None  # a key of FAULT_MESSAGES, `cut` (drop the connection) or `eof` (end the body early)
    fault_after: int = 0  # tokens generated before it

    requests: list[SeenRequest] = field(default_factory=list)
    generations: list[Generation] = field(default_factory=list)
    active: int = 0

    @property
    def release(self) -> Release:
        return tuple(map(int, self.version.split(".")))

    def app(self) -> web.Application:
        app = web.Application(middlewares=[record_into(self.requests), self._guard], client_max_size=2_000_000)
        app.add_routes(
            [
                web.get("/health", self._health),
                web.get("/info", self._info),
                web.post("/tokenize", self._tokenize),
                web.post("/chat_tokenize", self._chat_tokenize),
                web.post("/", self._native),
                web.post("/generate", self._native),
                web.post("/generate_stream", self._native),
                web.post("/v1/chat/completions", self._chat),
            ]
        )
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler):
        needs_key = self.api_key and self.release >= (2, 3, 0) and request.path not in ROUTES_WITHOUT_KEY
        if needs_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.Response(status=401)
        try:
            return await handler(request)
        except TgiError as error:
            return error.response()
        except ConnectionCut:
            await drop_connection(request)
            return web.Response()

    async def _health(self, request: web.Request) -> web.Response:
        if not self.healthy:
            raise TgiError("unhealthy", "healthcheck")
        return web.Response()

    async def _info(self, request: web.Request) -> web.Response:
        release = self.release
        info = {"model_id": self.model_id, "model_pipeline_tag": "text-generation", "version": self.version}
        info |= dict.fromkeys(("model_sha", "sha", "docker_label")) | asdict(self.limits) | {"validation_workers": 2}
        if release < (2, 1, 0):
            info["max_input_length"] = info.pop("max_input_tokens")
        if release >= (2, 0, 1):
            info["max_client_batch_size"] = 4
        if release >= (2, 0, 3):
            info["router"] = "text-generation-router"
        if release < (2, 3, 0):
            info |= {
                "model_dtype": f"torch.{self.dtype}",
                "model_device_type": "cuda",
                "waiting_served_ratio": 1.2,
                "max_batch_total_tokens": 16000,
                "max_waiting_tokens": 20,
                "max_batch_size": None,
            }
        return web.json_response(info)

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await _read_json(request)
        check_types(body, {"inputs": "string"}, required=("inputs",))
        if not self.has_fast_tokenizer and self.release <= (2, 4, 0):
            error = {"error": "No fast tokenizer or tokenizer.json for this model", "error_type": "no fast tokenizer"}
            return web.json_response(error, status=404)
        return web.json_response(_token_spans(body["inputs"]))

    async def _chat_tokenize(self, request: web.Request) -> web.Response:
        if self.release < (2, 3, 0):
            raise web.HTTPNotFound(text="")
        prompt = (await self._read_chat(request)).prompt()
        return web.json_response({"tokenize_response": _token_spans(prompt), "templated_text": prompt})

    async def _native(self, request: web.Request) -> web.StreamResponse:
        body = await _read_json(request)
        check_types(body, {"inputs": "string", "parameters": "map"}, required=("inputs",))
        prompt, parameters = body["inputs"], body.get("parameters", {"do_sample": True})
        check_types(parameters, PARAMETER_TYPES)
        check_grammar_shape(parameters.get("grammar"), self.release)

        if request.path == "/generate_stream" or (request.path == "/" and body.get("stream")):
            steps = self._generate(prompt, parameters, self.tokens, stream=True)
            return await self._stream(request, steps, self._native_events, lambda error: [error.body()])

        generation = await self._generate_whole(prompt, parameters, self.tokens)
        reply: dict[str, Any] = {"generated_text": _returned_text(generation)}
        if parameters.get("details") or parameters.get("decoder_input_details"):
            filled = parameters.get("decoder_input_details") and self.release < (3, 0, 0)
            prefill = [{"id": _token_id(text), "text": text, "logprob": -1.0} for text in tokenize(prompt) if filled]
            reply["details"] = _details(generation) | {"prefill": prefill, "tokens": generation.tokens}
        headers = {"x-prompt-tokens": str(generation.prompt_tokens), "x-generated-tokens": str(len(generation.tokens))}
        return web.json_response([reply] if request.path == "/" else reply, headers=headers)

    def _native_events(self, generation: Generation) -> list[dict[str, Any]]:
        text = details = None
        if generation.finish_reason:
            text = _returned_text(generation)
            if generation.parameters.get("details"):
                details = _details(generation)
                if self.release >= (2, 3, 0):
                    details["input_length"] = generation.prompt_tokens
        token = generation.tokens[-1]
        return [{"index": len(generation.tokens), "token": token, "generated_text": text, "details": details}]

    async def _read_chat(self, request: web.Request) -> Chat:
        chat = Chat(await _read_json(request), self.release, self.model_id)
        chat.choose_tool(self.tool_name, self.tool_arguments, self.declines_tools)
        if not self.has_chat_template:
            raise TgiError("Template error: template not found", "template_error")
        return chat

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        chat = await self._read_chat(request)
        tokens = chat.tool_tokens() if chat.tool else self.tokens
        if chat.body.get("stream"):
            steps = self._generate(chat.prompt(), chat.parameters(), tokens, stream=True)
            return await self._stream(request, steps, chat.chunks, chat.error_events, done=self.release >= (2, 2, 0))
        return web.json_response(chat.reply(await self._generate_whole(chat.prompt(), chat.parameters(), tokens)))

    async def _generate_whole(self, prompt: str, parameters: dict[str, Any], tokens: list[str]) -> Generation:
        steps = [generation async for generation in self._generate(prompt, parameters, tokens, stream=False)]
        return steps[-1]

    async def _generate(
        self, prompt: str, parameters: dict[str, Any], tokens: list[str], stream: bool
    ) -> AsyncIterator[Generation | None]:
        """Yield the generation after each new token, and None when a keep-alive is due."""
        if self.active >= self.limits.max_concurrent_requests:
            raise TgiError(FAULT_MESSAGES["overloaded"], "overloaded")
        generation = validate(prompt, parameters, self.limits, self.release, stream)
        self.generations.append(generation)
        self.active += 1
        try:
            for position, text in enumerate([*tokens, self.eos_token]):
                pause = self.token_delay + (0 if position else self.start_delay)
                while pause > self.keep_alive_interval:
                    await asyncio.sleep(self.keep_alive_interval)
                    pause -= self.keep_alive_interval
                    yield None
                await asyncio.sleep(pause)
                if self.fault and position == self.fault_after:
                    if self.fault in ("cut", "eof"):
                        raise ConnectionCut
                    raise TgiError(FAULT_MESSAGES[self.fault], self.fault)
                self._append_token(generation, text)
                yield generation
                if generation.finish_reason:
                    return
        except (asyncio.CancelledError, GeneratorExit):
            generation.abandoned = not generation.finish_reason
            raise
        finally:
            self.active -= 1

    def _append_token(self, generation: Generation, text: str) -> None:
        special = text == self.eos_token or text in self.special_tokens
        generation.tokens.append({"id": _token_id(text), "text": text, "logprob": -0.25, "special": special})
        if len(generation.tokens) >= generation.max_new_tokens:
            generation.finish_reason = "length"
        elif text == self.eos_token:
            generation.finish_reason = "eos_token"
        elif (stops := generation.parameters.get("stop")) and generation.text.endswith(tuple(stops)):
            generation.finish_reason = "stop_sequence"

    async def _stream(
        self,
        request: web.Request,
        steps: AsyncIterator[Generation | None],
        token_events: Callable[[Generation], list[dict[str, Any]]],
        error_events: Callable[[TgiError], list[dict[str, Any]]],
        done: bool = False,
    ) -> web.StreamResponse:
        response = await open_event_stream(request)  # 200 before anything is validated
        prefix = "data: " if self.release >= (2, 1, 0) else "data:"

        async def send(events: list[dict[str, Any]]) -> None:
            for event in events:
                await response.write(f"{prefix}{compact_json(event)}\n\n".encode())

        try:
            async with aclosing(steps):
                async for generation in steps:
                    await (send(token_events(generation)) if generation else response.write(b":\n\n"))
        except TgiError as error:
            await send(error_events(error))
        except ConnectionCut:
            if self.fault == "cut":
                await drop_connection(request)
            return response
        if done:
            await response.write(f"{prefix}[DONE]\n\n".encode())
        return response


async def _read_json(request: web.Request) -> Any:
    if request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(text="Expected request with `Content-Type: application/json`")
    try:
        return await request.json()
    except ValueError as error:
        raise web.HTTPBadRequest(text=f"Failed to parse the request body as JSON: {error}") from None


def _token_id(text: str) -> int:
    return zlib.crc32(text.encode()) % 32000


def _token_spans(text: str) -> list[dict[str, Any]]:
    spans, start = [], 0
    for token in tokenize(text):
        spans.append({"id": _token_id(token), "text": token, "start": start, "stop": start + len(token)})
        start += len(token)
    return spans


def _returned_text(generation: Generation) -> str:
    return (generation.prompt if generation.parameters.get("return_full_text") else "") + generation.text


def _details(generation: Generation) -> dict[str, Any]:
    seed = generation.parameters.get("seed", 42) if generation.sampling else None
    return {"finish_reason": generation.finish_reason, "generated_tokens": len(generation.tokens), "seed": seed}


def main() -> None:
    parser = argparse.ArgumentParser(prog="text-generation-launcher", allow_abbrev=False)
    parser.add_argument("--model-id", required=True)
    parser.add_argument("--hostname", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--num-shard", type=int)
    precision = parser.add_mutually_exclusive_group()
    precision.add_argument("--quantize")
    precision.add_argument("--dtype", choices=["float16", "bfloat16"])
    for name in asdict(Limits()):
        parser.add_argument(f"--{name.replace('_', '-')}", type=int)
    options = parser.parse_args()

    given = {name: value for name in asdict(Limits()) if (value := getattr(options, name)) is not None}
    given.setdefault("max_total_tokens", given.get("max_input_tokens", Limits.max_input_tokens) + 1)
    given.setdefault("max_input_tokens", given["max_total_tokens"] - 1)
    if given["max_input_tokens"] >= given["max_total_tokens"]:
        parser.error("`max_input_tokens` must be < `max_total_tokens`")

    simulator = TgiSimulator(
        version=os.environ.get("SIMULATED_TGI_VERSION", TgiSimulator.version),
        model_id=options.model_id,
        dtype=options.dtype or TgiSimulator.dtype,
        limits=Limits(**given),
        api_key=os.environ.get("API_KEY"),
    )
    web.run_app(simulator.app(), host=options.hostname, port=options.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
