"""Ollama, through its own API: the OpenAI-compatible one shortens a long prompt without a word."""

import re
from collections.abc import AsyncIterator
from typing import Any

from msgspec.structs import replace

from gateway.config.schema import Capabilities, Model, Upstream
from gateway.core.errors import Fault, Repair, UpstreamError, cut_short, not_in_format, too_large, unsupported
from gateway.core.jsonio import Json, loads_or_none
from gateway.core.normalise import MALFORMED, expect_text, is_count
from gateway.upstreams.base import Adapter, ProbeResult, require_features
from gateway.upstreams.connections import Connections
from gateway.upstreams.efforts import efforts_offered
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.http import parse_object, read_body, read_some
from gateway.upstreams.http_connection import Response
from gateway.upstreams.ollama.models import Description, entries_of, full_name, release_of
from gateway.upstreams.ollama.request import chat_body, embed_body, generate_body
from gateway.upstreams.parameters import prompts_of, take_prefill_flags
from gateway.upstreams.provider_defaults import ProviderDefaults
from gateway.upstreams.providers.faults import reclassify
from gateway.upstreams.text import TextAnswer, TextLogprobs, report_usage

_FIRST_WITH_TRUNCATE = (0, 12, 6)
_FIRST_WITH_MAX_EFFORT = (0, 30, 0)
_EFFORTS = ("low", "medium", "high")
_TEMPLATES_EFFORTS = "efforts"  # a repair
_MAX_DESCRIPTIONS = 1024
_MAX_DESCRIPTION_BYTES = 32 * 2**20
# Its statuses say little: a client's mistake can be a 500, and a model's limits are a 400.
_FAULTS = (
    (Fault.CONTEXT, re.compile(r"exceeds (the|maximum) context length|prompt (is )?too long")),
    (Fault.UNSUPPORTED, re.compile(r"does not support|is not supported for this model|^json: cannot unmarshal")),
    (Fault.NOT_FOUND, re.compile(r"^invalid model name")),
    (Fault.BAD_REQUEST, re.compile(r'^option "|^invalid (JSON schema in )?format|image: unknown format')),
)


class Ollama(Adapter):
    is_self_hosted = True
    main_routes = ("/api/chat",)
    uses_templates = False
    provider_defaults = ProviderDefaults("http://127.0.0.1:11434")

    def __init__(self, config: Upstream, connections: Connections) -> None:
        super().__init__(config, connections)
        self._release: tuple[int, ...] | None = None
        self._digests: dict[str, Any] = {}
        # By full name.
        self._descriptions: dict[str, Description] = {}
        self._contexts: dict[str, int] = {}  # as each model was last loaded

    def capabilities_of(self, model: Model) -> Capabilities:
        name = full_name(model.name)
        known = self._descriptions.get(name, Description()).capabilities
        return replace(known, context_length=self._contexts.get(name, known.context_length))

    def cannot(self, kind: str, features: set[str], model: Model) -> str | None:
        honoured = {"tools", "images", "response_format"} if kind == "chat" else {"response_format"}
        return min(features - honoured, default=None)

    async def probe(self) -> ProbeResult:
        self._release = release_of(await self.http.lookup("/api/version"))
        await self.list_models()
        self._require_recent_release()
        return ProbeResult()

    async def list_models(self) -> dict[str, int | None]:
        installed = entries_of(await self.http.lookup("/api/tags"))
        digests = {name: entry.get("digest") for name, entry in installed.items()}
        if digests != self._digests:  # a name may now stand for another model
            self._digests, self._descriptions, self._contexts = digests, {}, {}
        try:
            loaded = entries_of(await self.http.lookup("/api/ps"))
        except UpstreamError as error:
            if error.status is None:
                raise
            loaded = {}  # a hosted Ollama does not say
        for name, entry in loaded.items():
            if name in installed and is_count(length := entry.get("context_length")) and length:
                self._contexts[full_name(name)] = length
        return {name: self._contexts.get(full_name(name)) for name in installed}

    async def missing_models(self) -> list[str]:
        installed = set(map(full_name, await self.list_models()))
        local = (name for name in self.mapped_names if not name.endswith((":cloud", "-cloud")))
        return [name for name in local if full_name(name) not in installed]

    async def answer(self, exchange: Exchange) -> None:
        self._require_recent_release()
        if exchange.call.kind == "embedding":
            await self._embed(exchange)
            return
        model = await self._describe(exchange)
        if exchange.call.kind == "chat":
            require_features(exchange, self.config, model.capabilities)  # a text model would ignore images
            take_prefill_flags(exchange)
            replies = [await self._chat(exchange, model)]
        else:
            prompts, shared = prompts_of(exchange.body, takes_suffix=True), generate_body(exchange, model)
            if not all(prompts):
                raise unsupported("an empty prompt")  # it would only load the model
            replies = [
                await self._generate("/api/generate", shared | {"prompt": text}, Reply(exchange, index, text), exchange)
                for index, text in enumerate(prompts)
            ]
        report_usage(exchange, *(reply.counts for reply in replies))

    async def _chat(self, exchange: Exchange, model: Description) -> "Reply":
        has_max = self._release and self._release >= _FIRST_WITH_MAX_EFFORT
        of_release = (*_EFFORTS, "max") if has_max else _EFFORTS
        model = model._replace(efforts=exchange.repairs.get(_TEMPLATES_EFFORTS) or model.efforts or of_release)
        body = chat_body(exchange, model)
        try:
            reply = await self._generate("/api/chat", body, Reply(exchange), exchange)
        except UpstreamError as error:
            if type(body.get("think")) is str and (offered := efforts_offered(error.detail or "")):
                error.repair = Repair(_TEMPLATES_EFFORTS, offered)
            raise
        if _TEMPLATES_EFFORTS in exchange.repairs:
            self._descriptions[full_name(body["model"])] = model
        return reply

    def _require_recent_release(self) -> None:
        if self._release and self._release < _FIRST_WITH_TRUNCATE:
            raise UpstreamError(Fault.UNSUPPORTED, "is older than Ollama 0.12.6, and would shorten prompts silently")

    async def _describe(self, exchange: Exchange) -> Description:
        name = exchange.body["model"]
        if (known := self._descriptions.get(full_name(name))) is not None:
            return known
        # Unlike a GET, this is not sent again if a pooled connection turns out to be closed.
        asking = self.http.request("POST", "/api/show", {"model": name}, connect=exchange.timeouts.connect, fresh=True)
        async with await asking as response:
            await self.raise_for_status(response)
            description = Description.of(parse_object(await read_body(response, _MAX_DESCRIPTION_BYTES)))
        if len(self._descriptions) >= _MAX_DESCRIPTIONS:
            self._descriptions.clear()
        self._descriptions[full_name(name)] = description
        return description

    async def _generate(self, path: str, body: Json, reply: "Reply", exchange: Exchange) -> "Reply":
        """Leaving the stream unread ends the generation."""
        async with await self.http.post(path, body, exchange) as response:
            await self.raise_for_status(response)
            async for lines in read_lines(response, exchange.max_bytes):
                for line in filter(bytes.strip, lines):
                    try:
                        reply.take(self._checked(line))
                    except MALFORMED:
                        raise not_in_format("Ollama's") from None
                    if reply.answer.is_finished:
                        return reply
                await exchange.flush()
        raise cut_short()

    async def _embed(self, exchange: Exchange) -> None:
        async with await self.http.post("/api/embed", embed_body(exchange), exchange) as response:
            await self.raise_for_status(response)
            reply = self._checked(await read_body(response, exchange.max_bytes))
        if not isinstance(reply.get("embeddings"), list):
            raise not_in_format("Ollama's")
        data = [{"embedding": vector} for vector in reply["embeddings"]]
        exchange.set_reply({"data": data, "usage": {"prompt_tokens": reply.get("prompt_eval_count")}})

    def _checked(self, data: bytes) -> Json:
        event = parse_object(data)
        if event.get("error"):
            raise self.error(500, event).as_reported()
        return event

    def error(self, status: int, body: Any, retry_after: float | None = None) -> UpstreamError:
        # From 0.30 on, the error can be a string that holds llama-server's.
        if type(body) is dict and str(body.get("error")).startswith('{"'):
            body = loads_or_none(str(body["error"])) or body
        error = self.http.error(status, body, retry_after)
        reclassify(error, body)
        if error.fault in (Fault.BAD_REQUEST, Fault.SERVER_ERROR):
            error.fault = next((fault for fault, words in _FAULTS if words.search(error.detail or "")), error.fault)
        return error


async def read_lines(response: Response, max_bytes: int) -> AsyncIterator[list[bytes]]:
    """The whole lines of each network read."""
    unfinished = bytearray()
    while data := await read_some(response):
        whole, newline, rest = data.rpartition(b"\n")
        if newline:
            yield (bytes(unfinished) + whole).split(b"\n")
            unfinished.clear()
        unfinished += rest
        if len(unfinished) > max_bytes:
            raise too_large()


class Reply:
    """One choice, from /api/chat or /api/generate. A value of the wrong type raises one of `MALFORMED`."""

    def __init__(self, exchange: Exchange, index: int = 0, prompt: str = "") -> None:
        self._exchange = exchange
        self.answer = TextAnswer(exchange, index=index, prompt=prompt)
        self._text_logprobs = TextLogprobs(len(prompt))
        self._calls = 0
        self.counts: tuple[Any, Any] = None, None  # the tokens read and written

    def take(self, event: Json) -> None:
        tokens = event.get("logprobs")
        if self._exchange.call.kind == "chat":
            self._take_message(event["message"], {"content": tokens} if tokens else None)
        else:
            self.answer.add(expect_text(event["response"]), self._text_logprobs.of(tokens) if tokens else None)
        if event.get("done"):
            self.counts = event.get("prompt_eval_count"), event.get("eval_count", 0)
            self._finish(event.get("done_reason"))
        elif self.answer.has_stopped:
            self._finish("stop")

    def _take_message(self, message: Json, logprobs: Json | None) -> None:
        if thinking := message.get("thinking"):
            self._add({"reasoning": expect_text(thinking)})
        self.answer.add(expect_text(message.get("content") or ""), logprobs)
        if self.answer.has_stopped:
            return
        for call in message.get("tool_calls") or ():
            self.answer.release_held()
            function = {
                "name": expect_text(call["function"]["name"]),
                "arguments": call["function"].get("arguments") or {},
            }
            self._add({"tool_calls": [{"index": self._calls, "id": call.get("id"), "function": function}]})
            self._calls += 1

    def _finish(self, reason: Any) -> None:
        if reason not in ("stop", "length"):  # it gives none when its runner has gone
            raise cut_short()
        self.answer.finish(reason == "length", called_tools=self._calls > 0)

    def _add(self, delta: Json) -> None:
        self._exchange.stream.add({"choices": [{"index": 0, "delta": delta, "logprobs": None}]})
