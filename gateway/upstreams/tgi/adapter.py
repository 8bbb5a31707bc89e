"""Hugging Face's Text Generation Inference, 2.0 to 3.3."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gateway.config.schema import Capabilities, Model, Upstream
from gateway.core.call import text_of
from gateway.core.errors import ApiError, Fault, Repair, UpstreamError, not_in_format
from gateway.core.jsonio import Json, loads_or_none
from gateway.core.normalise import MALFORMED
from gateway.core.sse import parse_event
from gateway.core.usage import estimate_tokens
from gateway.prompts.templates import load_template
from gateway.prompts.turns import turns_of
from gateway.upstreams.base import CAN_PREFILL, Adapter, ProbeResult
from gateway.upstreams.connections import Connections
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.http import parse_object, read_body, read_frames
from gateway.upstreams.http_connection import Response
from gateway.upstreams.parameters import prompts_of, take_prefill_flags
from gateway.upstreams.strict_turns import apply_repair_for_turns, repair_for_turns
from gateway.upstreams.text import TextAnswer, report_usage
from gateway.upstreams.tgi.reply import ChatReply, NativeReply
from gateway.upstreams.tgi.request import TgiInfo, chat_body, native_parameters

_CHAT_ROUTE = "/v1/chat/completions"
_TOKENIZE_SECONDS = 2
_OLD_DEFAULT_LENGTH = 100
# The names of its repairs.
_EXACT_LENGTH, _UNSTREAMED = "exact_length", "unstreamed"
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
    kinds = ("chat", "completion")
    is_self_hosted = True
    main_routes = ("/generate", "/v1/chat/completions")

    def __init__(self, config: Upstream, connections: Connections) -> None:
        super().__init__(config, connections)
        self._info: TgiInfo | None = None

    def capabilities_of(self, model: Model) -> Capabilities:
        """The chat route's ability depends on the release, so `probe` reports that."""
        return CAN_PREFILL if model.template else super().capabilities_of(model)

    def cannot(self, kind: str, features: set[str], model: Model) -> str | None:
        is_native = kind == "completion" or model.template
        honoured = {"response_format"} if is_native else {"response_format", "tools", "images"}
        return min(features - honoured, default=None)

    async def answer(self, exchange: Exchange) -> None:
        info = self._info or await self._describe(exchange.timeouts.connect)
        apply_repair_for_turns(exchange)
        take_prefill_flags(exchange)
        try:
            if exchange.call.kind == "completion":
                await self._generate(exchange, info, prompts_of(exchange.body))
            elif exchange.model.template:
                template = load_template(exchange.model.template)
                prompt = template.render(turns_of(exchange.body["messages"], exchange.dropped))
                await self._generate(exchange, info, [prompt.removeprefix(template.bos)], template.stops)
            else:
                await self._chat(exchange, info)
        except UpstreamError as error:
            if error.fault in (Fault.CONNECT, Fault.RESET, Fault.BAD_REQUEST):
                self._info = None  # it may have been restarted as another version, or with other limits
            if error.fault is Fault.BAD_REQUEST:
                error.repair = repair_for_turns(exchange, error)
            raise

    async def probe(self) -> ProbeResult:
        await self.http.lookup("/health")
        info = await self._describe()
        capabilities = Capabilities(
            context_length=info.max_total_tokens or None,
            images=False if info.is_text_only else None,
            prefill=True if info.model_id and info.release >= (3, 0, 0) else None,
        )
        return ProbeResult(info.max_concurrent_requests or None, capabilities)

    async def list_models(self) -> dict[str, int | None]:
        info = await self._describe()
        return {info.model_id: info.max_total_tokens} if info.model_id else {}

    async def _describe(self, connect: float | None = None) -> TgiInfo:
        try:
            self._info = TgiInfo.described_by(await self.http.lookup("/info", connect))
        except UpstreamError as error:
            if error.fault not in (Fault.NOT_FOUND, Fault.FORBIDDEN, Fault.BAD_REQUEST):
                raise
            self._info = TgiInfo()  # a proxy in front may hide the route
        return self._info

    async def _generate(
        self, exchange: Exchange, info: TgiInfo, prompts: list[str], template_stops: tuple[str, ...] = ()
    ) -> None:
        shared = native_parameters(exchange)
        path = "/generate_stream" if exchange.body.get("stream") else "/generate"
        counts: list[tuple[Any, Any]] = []
        for index, prompt in enumerate(prompts):
            reply = NativeReply(TextAnswer(exchange, template_stops, index, prompt))
            parameters = shared | {"stop": reply.answer.stops[: info.max_stop_sequences]}
            prompt_tokens = None
            is_guess = _needs_length(info, parameters, "max_new_tokens")
            if is_guess and index:
                # A refusal could not be repaired now, since the client may have the earlier answers.
                prompt_tokens = await self._count_tokens(prompt, exchange)
            if is_guess:
                exact = None if index else exchange.repairs.get(_EXACT_LENGTH)
                parameters["max_new_tokens"] = exact or _guess_length(info, prompt_tokens or estimate_tokens(prompt))
            with _correcting_length(is_guess and not index):
                await self._call(path, {"inputs": prompt, "parameters": parameters}, exchange, reply)
            if not reply.answer.is_finished:
                return
            prompt_tokens = reply.prompt_tokens or prompt_tokens or await self._count_tokens(prompt, exchange)
            counts.append((prompt_tokens, reply.completion_tokens))
        report_usage(exchange, *counts)

    async def _chat(self, exchange: Exchange, info: TgiInfo) -> None:
        takes_images = exchange.model.capabilities.images or self.config.capabilities.images or not info.is_text_only
        body = chat_body(exchange, info, takes_images)
        answer = TextAnswer(exchange)
        if exchange.is_prefill:
            begun = text_of(exchange.body["messages"][-1])
            answer.trimmed = begun[len(begun.rstrip()) :]
        if answer.stops and "tools" not in body:  # TGI would also stop inside a call's arguments
            body["stop"] = answer.stops[: info.max_stop_sequences]
        if exchange.body.get("stream"):
            body |= {"stream": _UNSTREAMED not in exchange.repairs, "stream_options": {"include_usage": True}}
        if is_guess := _needs_length(info, body, "max_tokens"):
            estimate = exchange.call.operation.estimate_usage(exchange.body)["prompt_tokens"]
            body["max_tokens"] = exchange.repairs.get(_EXACT_LENGTH) or _guess_length(info, estimate)
        with _correcting_length(is_guess):
            await self._call(_CHAT_ROUTE, body, exchange, ChatReply(exchange, answer, info, body.get("tools", [])))

    async def _call(self, path: str, body: Json, exchange: Exchange, reply: NativeReply | ChatReply) -> None:
        async with await self.http.post(path, body, exchange) as response:
            await self.raise_for_status(response)
            try:
                if "application/json" in response.headers.get("Content-Type", "") or not exchange.body.get("stream"):
                    whole = self._checked(await read_body(response, exchange.max_bytes))
                    reply.take_whole(whole, response.headers.get("x-prompt-tokens", ""))
                    return
                is_silent = await self._read_events(response, exchange, reply)
            except MALFORMED:
                raise not_in_format("TGI's") from None
        if is_silent and body.get("stream"):
            # 2.4.0 leaves a stream's error out, and gives it only to a buffered call.
            raise UpstreamError(Fault.BAD_REPLY, "sent an empty stream", repair=Repair(_UNSTREAMED))

    async def _read_events(self, response: Response, exchange: Exchange, reply: NativeReply | ChatReply) -> bool:
        """Pass a stream on, and say whether it held nothing but its end marker."""
        size, is_done = 0, False
        async for frames in read_frames(response, exchange.max_bytes):
            size_before = size
            for event in filter(None, map(parse_event, frames)):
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

    async def _count_tokens(self, prompt: str, exchange: Exchange) -> int | None:
        """A stream gives the prompt's length only at its end, and only from 2.3. Asking sends the prompt again."""
        try:
            row = await exchange.recorder.begin_another()
        except ApiError:
            return None
        try:
            async with asyncio.timeout(_TOKENIZE_SECONDS):
                async with await self.http.request("POST", "/tokenize", {"inputs": prompt}) as response:
                    if response.status != 200:
                        raise await self.http.refusal(response)
                    tokens = loads_or_none(await read_body(response, 32 * 2**20))
        except TimeoutError:
            row.end("failed", None, error=UpstreamError(Fault.TIMEOUT, "did not count the prompt's tokens in time"))
        except UpstreamError as error:
            row.end("failed", error.status, error=error)
        else:
            row.end("ok", response.status)
            return len(tokens) if isinstance(tokens, list) else None
        return None

    def _checked(self, data: bytes) -> Json:
        reply = parse_object(data)
        if reply.get("error"):
            error = self.error(500, reply)
            raise error.as_reported() if error.message.startswith("answered") else error
        return reply

    def error(self, status: int, body: Any, retry_after: float | None = None) -> UpstreamError:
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


def _needs_length(info: TgiInfo, fields: Json, name: str) -> bool:
    """Before 3.0 an answer without a limit ends after 100 tokens, so the rest of the context is asked for instead."""
    return name not in fields and info.release < (3, 0, 0) and bool(info.max_total_tokens)


def _guess_length(info: TgiInfo, prompt_tokens: int) -> int:
    return max((info.max_total_tokens or 0) - prompt_tokens * 5 // 4 - 32, _OLD_DEFAULT_LENGTH)


@contextmanager
def _correcting_length(is_guess: bool) -> Iterator[None]:
    """The refusal of a guessed length says how much room there is, so another attempt can ask for exactly that."""
    try:
        yield
    except UpstreamError as error:
        numbers = _ROOM.search(error.detail or "") if is_guess and error.fault is Fault.CONTEXT else None
        if numbers and (room := int(numbers[1]) - int(numbers[2])) > 0:
            error.repair = Repair(_EXACT_LENGTH, room)
        raise
