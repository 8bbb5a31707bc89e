"""Any server that speaks OpenAI's format. Everything passes, but for what its provider is known to refuse."""

import re
from collections.abc import Container
from contextlib import suppress
from functools import cached_property, partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from msgspec.structs import replace

from gateway.config.schema import Capabilities, Model, Upstream
from gateway.core.call import text_of
from gateway.core.errors import Fault, Repair, UpstreamError, not_in_format
from gateway.core.fields import typed_at, value_at
from gateway.core.jsonio import Json, dumps, loads_or_none
from gateway.core.normalise import MALFORMED, normalise_message
from gateway.core.reasoning import TaggedReasoning
from gateway.core.signed_reasoning import SignedReasoning
from gateway.core.sse import parse_event
from gateway.upstreams.base import MAX_REMEMBERED_MODELS, Adapter
from gateway.upstreams.connections import Connections
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.http import (
    Endpoint,
    parse_object,
    read_body,
    read_error,
    read_some,
    retry_after_of,
    stream_frames,
)
from gateway.upstreams.http_connection import Response
from gateway.upstreams.ollama.detection import OllamaDetector
from gateway.upstreams.provider_defaults import ProviderDefaults
from gateway.upstreams.providers.faults import discount_quotation, reclassify
from gateway.upstreams.providers.repairs import Repairs
from gateway.upstreams.providers.table import GENERIC_TYPE, PROVIDERS, Provider, provider_of
from gateway.upstreams.strict_turns import apply_repair_for_turns, repair_for_turns

if TYPE_CHECKING:
    from gateway.upstreams.responses.api import ResponsesApi

# The last of these points to /v1/completions, wrongly.
_ASKS_FOR_RESPONSES = re.compile(
    r"(use( the)?|only supported in) /?v1/responses|This is not a chat model", re.IGNORECASE
)
_TO_RESPONSES = "responses"
_STATUS_OF_ERROR_TYPE = {"invalid_request_error": 400, "rate_limit_error": 429, "overloaded_error": 503}
_PREFILLS = {known: Capabilities(prefill=known) for known in (True, False, None)}
_LENGTH_FIELDS = ("context_length", "max_model_len", "context_window", "max_context_length")


class OpenAi(Adapter):
    routes_start_at_root = False
    uses_templates = False
    prefix = ""
    main_routes: tuple[str, ...] = (
        "/chat/completions",
        "/responses",
        "/embeddings",
        "/rerank",
        "/audio/speech",
        "/audio/transcriptions",
        "/images/generations",
    )
    kinds: Container[str] = (
        "chat", "completion", "embedding", "rerank", "transcription", "translation", "speech", "image_generation",
    )  # fmt: skip

    def __init__(self, config: Upstream, connections: Connections) -> None:
        super().__init__(config, connections)
        self.own_routes = ("/v1/responses",) if self.has_two_apis(config) else ()
        self._moved: set[str] = set()  # the models for which a refusal has asked for Responses
        self._ollama = OllamaDetector(config, connections)

    @classmethod
    def provider_defaults_of(cls, config: Upstream) -> ProviderDefaults | None:
        has_defaults = config.type in PROVIDERS and (config.type != GENERIC_TYPE or config.url is None)
        return PROVIDERS[config.type].defaults if has_defaults else None

    @classmethod
    def with_defaults(cls, config: Upstream) -> Upstream:
        if config.type == GENERIC_TYPE and config.url is None and config.capabilities.prefill is None:
            # Not in the row, which also serves files that spell this address out: their requests go on being sent.
            config = replace(config, capabilities=replace(config.capabilities, prefill=False))
        return super().with_defaults(config)

    @cached_property
    def provider(self) -> Provider:
        return provider_of(self.config.type, self.config.url)

    @cached_property
    def repairs(self) -> Repairs:
        return Repairs(self.provider)

    @cached_property
    def _root(self) -> Endpoint:
        """For a provider's routes that are not under /v1."""
        return Endpoint(self.config, self.http.connections, True, self.key_headers)

    @cached_property
    def _responses(self) -> "ResponsesApi":
        return resolve_name("gateway.upstreams.responses.api:ResponsesApi")(self)  # type: ignore[no-any-return]

    @classmethod
    def has_two_apis(cls, config: Upstream) -> bool:
        return config.type in PROVIDERS

    def uses_own_routes(self, model: Model) -> bool:
        api = model.api or self.config.api
        return api == "responses" if api else model.name in self._moved

    def cannot(self, kind: str, features: set[str], model: Model) -> str | None:
        is_responses = kind == "chat" and (model.api or self.config.api) == "responses"
        return "n" if is_responses and "n" in features else None

    def capabilities_of(self, model: Model) -> Capabilities:
        if model.name.startswith(self.provider.never_prefills) or self.uses_own_routes(model):
            return _PREFILLS[False]
        return _PREFILLS[True if self.provider.prefill else None]

    async def answer(self, exchange: Exchange) -> None:
        if exchange.call.operation.is_passthrough:
            self.repairs.apply(exchange)
            await self.pass_through(exchange, self.prefix + exchange.call.operation.path)
            return
        if self._ollama.is_possible and await self._ollama.answer(exchange):
            return
        if self._goes_to_responses(exchange):
            await self._answer_by_responses(exchange)
            return
        apply_repair_for_turns(exchange)
        self.prepare(exchange)
        prefill = self.repairs.apply(exchange)
        if prefill and prefill.echoes:
            exchange.expect_echo()
        elif prefill and prefill.may_be_ignored:
            exchange.allow_echo()
        http, prefix = (self._root, prefill.path) if prefill and prefill.path else (self.http, self.prefix)
        response = await http.post(prefix + exchange.call.operation.path, exchange.body, exchange)
        try:
            if not 200 <= response.status < 300:
                raise await self.refusal(response, exchange)
            # Servers mislabel their replies, so the first bytes decide what this is.
            start = await read_some(response)
            while start.isspace():
                start = await read_some(response)
            if start.startswith(b"{") or start.lstrip().startswith(b"{") or not exchange.call.operation.can_stream:
                self._take_reply(parse_object(await read_body(response, exchange.max_bytes, start)), exchange)
            else:
                await self._take_stream(response, start, exchange)
        finally:
            response.release()
        self._ollama.has_answered = True
        if exchange.repairs:
            self.repairs.remember(exchange)

    async def _answer_by_responses(self, exchange: Exchange) -> None:
        try:
            await self._responses.answer(exchange)
        except UpstreamError as error:
            if error.fault is Fault.NOT_FOUND:  # a proxy can pass the refusal on, and lack the route
                self._moved.discard(exchange.model.name)
            raise
        self._ollama.has_answered = True

    def _goes_to_responses(self, exchange: Exchange) -> bool:
        if (original := exchange.call.original) and original.route in self.own_routes:  # routing lets it pass through
            return True
        if exchange.call.kind != "chat" or not self.uses_own_routes(exchange.model):
            return False
        # A model that was moved may still take on chat what Responses lacks, such as several choices.
        is_settled = exchange.model.api or self.config.api or _TO_RESPONSES in exchange.repairs
        return bool(is_settled) or self._responses.can_carry(exchange)

    def _asks_for_responses(self, exchange: Exchange, error: UpstreamError) -> bool:
        is_refused_chat = exchange.call.kind == "chat" and error.status in (400, 404)
        words = _ASKS_FOR_RESPONSES.search(error.detail or "") if is_refused_chat else None
        # An error can quote the request, and one client's words must not change another's requests.
        return bool(self.own_routes and words and words[0] not in dumps(exchange.body).decode())

    async def pass_through(self, exchange: Exchange, path: str) -> None:
        # Loaded on first use, as the operations that need it are.
        await resolve_name("gateway.upstreams.passthrough:pass_through")(self, exchange, path)

    async def list_models(self) -> dict[str, int | None]:
        models = listed_models(await self.http.lookup(self.prefix + "/models"), self.provider.listed_prefix)
        if path := self.provider.loaded_models_path:
            with suppress(UpstreamError):  # older versions lack the route
                models |= loaded_models(await self._root.lookup(path))
        return models

    async def missing_models(self) -> list[str]:
        lists_models = self.config.type in PROVIDERS and self.provider.lists_models and not self.is_at_cloud
        if not (self.config.models and lists_models):
            return []
        listed = await self.list_models()
        return [name for name in self.mapped_names if not await self._has_model(name, listed)]

    async def _has_model(self, name: str, listed: dict[str, int | None]) -> bool:
        name = name.removeprefix(self.provider.listed_prefix)
        if not listed.keys().isdisjoint((name, f"{name}:latest", name.partition(":")[0] if "/" in name else name)):
            return True
        try:  # an alias is served without being listed
            entry = await self.http.lookup(f"{self.prefix}/models/{quote(name, safe='')}")
        except UpstreamError:
            return False
        return isinstance(entry, dict) and "id" in entry

    def prepare(self, exchange: Exchange) -> None:
        """Make the last changes to the body."""
        body = exchange.body
        if body.get("stream") and "stream_options" not in self.config.drop_params:
            body["stream_options"] = (body.get("stream_options") or {}) | {"include_usage": True}

    def normalise(self, data: Json, exchange: Exchange) -> bool:
        """Normalise a whole reply or a chunk in this server's own way, and say whether it changed."""
        return False

    def error(self, status: int, body: Any, retry_after: float | None = None) -> UpstreamError:
        error = self.http.error(status, body, retry_after)
        reclassify(error, body)
        return error

    async def refusal(self, response: Response, exchange: Exchange) -> UpstreamError:
        body = await read_error(response)
        return self._with_repair(self.error(response.status, body, retry_after_of(response)), body, exchange)

    def _with_repair(self, error: UpstreamError, body: Any, exchange: Exchange) -> UpstreamError:
        discount_quotation(error, body, exchange.body)
        if exchange.call.operation.is_passthrough:
            return error  # repairs are for the inner form
        if self._asks_for_responses(exchange, error):  # first, since another repair would cost the reply a feature
            error.fault = Fault.UNSUPPORTED
            if not (exchange.model.api or self.config.api) and len(self._moved) < MAX_REMEMBERED_MODELS:
                self._moved.add(exchange.model.name)
                error.repair = Repair(_TO_RESPONSES)
            return error
        error.repair = repair_for_turns(exchange, error)
        if error.repair is None:
            self.repairs.find(exchange, error, body)
        return error

    def _take_reply(self, reply: Json, exchange: Exchange) -> None:
        self.raise_any_error(reply, exchange)
        self.normalise(reply, exchange)
        try:
            if self.provider.overflows_silently and exchange.call.kind == "chat" and _is_empty(reply):
                raise _silent_overflow()
            if exchange.call.is_translated:
                _translate_reasoning(reply, exchange)
        except MALFORMED:
            raise not_in_format("OpenAI's") from None
        exchange.set_reply(reply)

    async def _take_stream(self, response: Response, start: bytes, exchange: Exchange) -> None:
        stream = exchange.stream
        if exchange.call.is_translated:
            stream.tagged_reasoning, stream.signed_reasoning = _tagged_reasoning(exchange), SignedReasoning()
        rest = await stream_frames(response, exchange, partial(self._take, exchange), start)
        if rest and (event := parse_event(rest)) and (event.data.strip() == b"[DONE]" or loads_or_none(event.data)):
            self._take(exchange, [rest])
        if self.provider.overflows_silently and not stream.has_content and not stream.usage:
            raise _silent_overflow()

    def raise_any_error(self, data: Json, exchange: Exchange, is_error: bool = False) -> None:
        if "x_groq" in data and type(data["x_groq"]) is dict and data["x_groq"].get("error"):
            data = data["x_groq"]  # why the stream ends early, in a chunk that may well have a finish reason
        if is_error or data.get("error") or data.get("object") == "error":
            fields = data["error"] if isinstance(data.get("error"), dict) else data
            code = str(fields.get("code"))
            status = int(code) if re.fullmatch("[45][0-9][0-9]", code) else None
            error = self.error(status or _STATUS_OF_ERROR_TYPE.get(str(fields.get("type")), 500), data)
            raise self._with_repair(error.as_reported(), data, exchange)

    def _take(self, exchange: Exchange, frames: list[bytes]) -> bool:
        """Add the chunks in `frames`, and say whether the stream has ended."""
        stream = exchange.stream
        position = 0
        while (position := position + stream.add_repeats(frames, position)) < len(frames):
            frame = frames[position]
            position += 1
            event = parse_event(frame)
            if event is None or event.name == "ping" or not event.data.strip():
                continue
            if event.data.startswith(b"[DONE]"):
                exchange.note_end_marker()
                return True
            chunk = parse_object(event.data)
            self.raise_any_error(chunk, exchange, event.name == "error")
            if self.normalise(chunk, exchange) or b"\n" in event.data:
                stream.add(chunk)
            else:
                stream.add(chunk, event.data, frame)
        return False


def _tagged_reasoning(exchange: Exchange) -> TaggedReasoning | None:
    if exchange.call.wants_prefill:
        return None  # a continuation starts in the middle of an answer, where a tag is only text
    messages = exchange.body["messages"]
    return TaggedReasoning(
        lambda tag: any(tag in text_of(one) for one in messages if one["role"] in ("system", "user"))
    )


def _translate_reasoning(reply: Json, exchange: Exchange) -> None:
    for choice in reply["choices"]:
        if message := choice.get("message"):
            normalise_message(message)
            if tagged := _tagged_reasoning(exchange):
                tagged.move(message, is_last=True)
            SignedReasoning().carry(message)


def _is_empty(reply: Json) -> bool:
    messages = (choice.get("message") or {} for choice in reply.get("choices") or ())
    says_something = any(value for message in messages for name, value in message.items() if name != "role")
    return not says_something and not (reply.get("usage") or {}).get("prompt_tokens")


def _silent_overflow() -> UpstreamError:
    return UpstreamError(Fault.CONTEXT, "read no prompt and said nothing, as it does when a prompt is too long")


def listed_models(listing: Any, prefix: str = "") -> dict[str, int | None]:
    """Each name in a reply to /models, with its context length where that is given."""
    entries = listing.get("data") if isinstance(listing, dict) else listing
    if not isinstance(entries, list):
        raise not_in_format("OpenAI's", "a list of models")
    return {entry["id"].removeprefix(prefix): _context_length(entry) for entry in _named(entries)}


def loaded_models(listing: Any) -> dict[str, int | None]:
    """The context that each instance was loaded with, which can be far less than its model was trained for."""
    models = typed_at(listing, list, "models") or ()
    instances = (instance for model in models for instance in _named(value_at(model, "loaded_instances")))
    return {instance["id"]: _context_length(instance.get("config")) for instance in instances}


def _named(entries: Any) -> list[Json]:
    return [entry for entry in entries if type(value_at(entry, "id")) is str] if type(entries) is list else []


def _context_length(entry: Any) -> int | None:
    lengths = (value_at(entry, name) for name in _LENGTH_FIELDS)
    return next((length for length in lengths if type(length) is int), None)
