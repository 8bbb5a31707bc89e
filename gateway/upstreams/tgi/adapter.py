"""Hugging Face's Text Generation Inference, 2.0 to 3.3."""

import asyncio
import re
from contextlib import suppress
from typing import Any

from gateway.config.schema import Capabilities, Model, Upstream
from gateway.core.call import Kind
from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json, loads_or_none
from gateway.core.normalise import MALFORMED, is_count
from gateway.core.sse import parse_event
from gateway.core.usage import estimate_prompt_tokens, estimate_tokens
from gateway.prompts.templates import load_template
from gateway.prompts.turns import turns_of
from gateway.upstreams.base import Adapter, Report
from gateway.upstreams.connections import Connections, Response
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.http import parse_object, read_blocks, read_body, read_error, retry_after_of
from gateway.upstreams.strict_turns import rearranged_turns
from gateway.upstreams.text import TextAnswer, prompts_of, report_usage
from gateway.upstreams.tgi.reply import ChatReply, NativeReply
from gateway.upstreams.tgi.request import Server, chat_body, native_parameters

_CHAT_ROUTE = "/v1/chat/completions"
_TOKENIZE_SECONDS = 2
_OLD_DEFAULT_LENGTH = 100
# The true status of each error: a stream gives 200 or 422 whatever the cause. It is found by type, or else by text.
_ERRORS = (
    (429, "overloaded", re.compile("Model is overloaded")),
    (424, "generation", re.compile("Request failed during generation")),
    (500, "incomplete_generation", re.compile("Incomplete generation|Stream serialization error")),
    (422, "validation", re.compile("Input validation error")),
    (422, "template_error", re.compile("Template error|Missing template va")),
    (422, "tool_error", re.compile("Tool error")),
)
_CONTEXT_OVERFLOW = re.compile(r"`inputs` must have less than|`inputs` tokens \+ `max_new_tokens` must be")
_ROOM = re.compile(r"must be <= (\d+)\. Given: (\d+) `inputs` tokens")
_NO_TEMPLATE = re.compile("Template error: template not found")


class Tgi(Adapter):
    is_self_hosted = True

    def __init__(self, config: Upstream, connections: Connections) -> None:
        super().__init__(config, connections)
        self._server: Server | None = None

    def cannot(self, kind: Kind, features: set[str], model: Model) -> str | None:
        if kind == "embedding":
            return "embeddings"
        is_native = kind == "completion" or model.template
        honoured = {"response_format"} if is_native else {"response_format", "tools", "images"}
        return min(features - honoured, default=None)

    async def answer(self, exchange: Exchange) -> None:
        server = self._server or await self._describe(exchange.timeouts.connect)
        try:
            if exchange.call.kind == "completion":
                await self._generate(exchange, server, prompts_of(exchange.body))
            elif exchange.model.template:
                template = load_template(exchange.model.template)
                prompt = template.render(turns_of(exchange.body["messages"], exchange.dropped))
                await self._generate(exchange, server, [prompt.removeprefix(template.bos)], template.stops)
            else:
                await self._chat(exchange, server)
        except UpstreamError as error:
            if error.fault in (Fault.CONNECT, Fault.RESET, Fault.BAD_REQUEST):
                self._server = None  # it may have been restarted as another version, or with other limits
            if error.fault is Fault.BAD_REQUEST:
                error.revision = rearranged_turns(exchange, error)
            raise

    async def probe(self) -> Report:
        await self.http.lookup("/health")
        server = await self._describe()
        capabilities = Capabilities(
            context_length=server.max_total_tokens or None, images=False if server.is_text_only else None
        )
        return Report(server.max_concurrent_requests or None, capabilities)

    async def list_models(self) -> dict[str, int | None]:
        server = await self._describe()
        return {server.model_id: server.max_total_tokens} if server.model_id else {}

    async def _describe(self, connect: float | None = None) -> Server:
        try:
            self._server = Server.described_by(await self.http.lookup("/info", connect))
        except UpstreamError as error:
            if error.fault not in (Fault.NOT_FOUND, Fault.FORBIDDEN, Fault.BAD_REQUEST):
                raise
            self._server = Server()  # a proxy in front may hide the route
        return self._server

    async def _generate(
        self, exchange: Exchange, server: Server, prompts: list[str], template_stops: tuple[str, ...] = ()
    ) -> None:
        shared = native_parameters(exchange)
        path = "/generate_stream" if exchange.body.get("stream") else "/generate"
        counts: list[tuple[Any, Any]] = []
        for index, prompt in enumerate(prompts):
            reply = NativeReply(TextAnswer(exchange, template_stops, index, prompt))
            parameters = shared | {"stop": reply.answer.stops[: server.max_stop_sequences]}
            length = _DefaultLength(server, parameters, "max_new_tokens", estimate_tokens(prompt))
            await self._call_within(length, path, {"inputs": prompt, "parameters": parameters}, exchange, reply)
            if not reply.answer.is_finished:
                return
            counts.append((reply.prompt_tokens or await self._count_tokens(prompt), reply.completion_tokens))
        if all(is_count(count) for pair in counts for count in pair):
            report_usage(exchange, sum(read for read, _ in counts), sum(written for _, written in counts))

    async def _chat(self, exchange: Exchange, server: Server) -> None:
        takes_images = exchange.model.capabilities.images or self.config.capabilities.images or not server.is_text_only
        body = chat_body(exchange, server, takes_images)
        answer = TextAnswer(exchange)
        if answer.stops and "tools" not in body:  # TGI would also stop inside a call's arguments
            body["stop"] = answer.stops[: server.max_stop_sequences]
        if exchange.body.get("stream"):
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        length = _DefaultLength(server, body, "max_tokens", estimate_prompt_tokens("chat", exchange.body))
        reply = ChatReply(exchange, answer, server, body.get("tools", []))
        await self._call_within(length, _CHAT_ROUTE, body, exchange, reply)

    async def _call_within(
        self, length: "_DefaultLength", path: str, body: Json, exchange: Exchange, reply: NativeReply | ChatReply
    ) -> None:
        try:
            await self._call(path, body, exchange, reply)
        except UpstreamError as error:
            if not length.correct(error):
                raise
            await self._call(path, body, exchange, reply)

    async def _call(self, path: str, body: Json, exchange: Exchange, reply: NativeReply | ChatReply) -> None:
        async with await self.http.post(path, body, exchange) as response:
            if response.status != 200:
                raise self._error(response.status, await read_error(response), retry_after_of(response))
            try:
                if "application/json" in response.headers.get("Content-Type", "") or not exchange.body.get("stream"):
                    whole = self._checked(await read_body(response, exchange.max_bytes))
                    reply.take_whole(whole, response.headers.get("x-prompt-tokens", ""))
                    return
                is_silent = await self._read_events(response, exchange, reply)
            except MALFORMED:
                raise UpstreamError(Fault.BAD_REPLY, "sent a reply that is not in TGI's format") from None
        if is_silent and body.get("stream"):
            # 2.4.0 leaves a stream's error out, and gives it only to a buffered call.
            await self._call(path, body | {"stream": False}, exchange, reply)

    async def _read_events(self, response: Response, exchange: Exchange, reply: NativeReply | ChatReply) -> bool:
        """Pass a stream on, and say whether it held nothing but its end marker."""
        size, is_done = 0, False
        async for blocks in read_blocks(response, exchange.max_bytes):
            size_before = size
            for event in filter(None, map(parse_event, blocks)):
                if event.data.strip() == b"[DONE]":
                    is_done = True
                    reply.end()
                elif event.data.strip():
                    size += len(event.data)
                    if reply.take_event(self._checked(event.data)):
                        response.release()  # which ends the generation
                        return False
            if size > size_before:
                await exchange.flush()
        reply.end()
        return is_done and not size

    async def _count_tokens(self, prompt: str) -> int | None:
        """A stream gives the prompt's length only at its end, and only from 2.3."""
        with suppress(UpstreamError, TimeoutError):
            async with asyncio.timeout(_TOKENIZE_SECONDS):
                async with await self.http.request("POST", "/tokenize", {"inputs": prompt}) as response:
                    tokens = loads_or_none(await read_body(response, 32 * 2**20))
                    return len(tokens) if response.status == 200 and isinstance(tokens, list) else None
        return None

    def _checked(self, data: bytes) -> Json:
        reply = parse_object(data)
        if reply.get("error"):
            error = self._error(500, reply)
            if error.message.startswith("answered"):
                error.message = "reported an error"
            raise error
        return reply

    def _error(self, status: int, body: Any, retry_after: float | None = None) -> UpstreamError:
        words = self.http.error(status, body).detail or ""
        kind = body.get("error_type") if isinstance(body, dict) else None
        meant = next((code for code, name, text in _ERRORS if kind == name or text.match(words)), status)
        if words.startswith("Tool error: Failed to parse generated text"):  # the model's fault, not the client's
            meant = 424
        error = self.http.error(meant, body, retry_after)
        error.message = f"answered {status}"
        if _NO_TEMPLATE.match(words):
            message = "has no chat template: set `template` for this model in the gateway's configuration"
            return UpstreamError(Fault.UNSUPPORTED, message, status=status)
        if kind == "template_error":
            error.detail = f"{words} (to replace the server's template, set `template` in the gateway's configuration)"
        if error.fault is Fault.BAD_REQUEST and _CONTEXT_OVERFLOW.search(words):
            error.fault = Fault.CONTEXT
        return error


class _DefaultLength:
    """Before 3.0 an answer without a limit ends after 100 tokens. This asks for the rest of the context instead."""

    def __init__(self, server: Server, fields: Json, name: str, estimated_prompt: int) -> None:
        self._fields, self._name = fields, name
        self._is_guess = False
        if name not in fields and server.release < (3, 0, 0) and server.max_total_tokens:
            self._is_guess = True
            fields[name] = max(server.max_total_tokens - estimated_prompt * 5 // 4 - 32, _OLD_DEFAULT_LENGTH)

    def correct(self, error: UpstreamError) -> bool:
        """Take the exact room from a refusal of the guess, and say whether there is any."""
        numbers = _ROOM.search(error.detail or "") if self._is_guess and error.fault is Fault.CONTEXT else None
        room = int(numbers[1]) - int(numbers[2]) if numbers else 0
        if room > 0:
            self._fields[self._name] = room
        return room > 0
