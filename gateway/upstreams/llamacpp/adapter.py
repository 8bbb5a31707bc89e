"""llama.cpp's server: OpenAI's format, with a few habits of its own."""

import re
from collections.abc import Coroutine
from typing import Any

from gateway.config.schema import Capabilities, Model
from gateway.core.call import stops_of
from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json
from gateway.core.normalise import MALFORMED, is_count
from gateway.prompts.stops import StopMatcher
from gateway.upstreams.base import CAN_PREFILL, Report, require_features
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.http import parse_object, read_body, read_error
from gateway.upstreams.llamacpp.completions import Mender, needs_mending
from gateway.upstreams.llamacpp.props import RoutedModels, capabilities_in, field
from gateway.upstreams.llamacpp.requests import count_body, rephrase_chat, rephrase_infill
from gateway.upstreams.openai import OpenAi

_NATIVE_KINDS = ("infill", "tokenization", "detokenization")  # their routes are not under /v1
_OWN_NAMES = {"repeat_penalty_num": "repeat_last_n", "repetition_penalty": "repeat_penalty"}
# Another upstream may be able to do these.
_UNSUPPORTED = re.compile(
    r"(image|audio) input is not supported|requires --jinja|prefill is incompatible with|schema conversion failed"
)
# From a router, as a 400.
_NO_MODEL = re.compile(r"model '.*' not found|model is not loaded", re.DOTALL)
# It answers these with 500, though it is healthy and the request is at fault.
_CLIENT_FAULT = re.compile(r"Failed to parse (messages|tools|tool call arguments)|Jinja Exception|Failed to load image")


class LlamaCpp(OpenAi):
    is_self_hosted = True
    routes_start_at_root = True
    prefix = "/v1"
    kinds = ("chat", "completion", "embedding", "token_count", "rerank", "transcription", *_NATIVE_KINDS)
    _routed: RoutedModels | None = None  # where the server is a router
    _is_asleep = False

    def capabilities_of(self, model: Model) -> Capabilities:
        return (self._routed and self._routed.known(model.name)) or CAN_PREFILL

    def cannot(self, kind: str, features: set[str], model: Model) -> str | None:
        return "files" if "files" in features else None

    def answer(self, exchange: Exchange) -> Coroutine[Any, Any, None]:
        if exchange.call.kind == "token_count":
            return self._count_tokens(exchange)
        if self._routed and exchange.body.get("tools") and not self._routed.known(exchange.body["model"]):
            return self._answer_once_described(self._routed, exchange)
        return self._answer(exchange)

    def _answer(self, exchange: Exchange) -> Coroutine[Any, Any, None]:
        if exchange.call.kind == "completion" and needs_mending(exchange.body):
            return OpenAi.answer(_Completing(self), exchange)
        if exchange.call.reports_stop and self._can_match_stops(exchange.body):
            return OpenAi.answer(_Stopping(self, stops_of(exchange.body)), exchange)
        return super().answer(exchange)

    async def relay(self, exchange: Exchange, path: str) -> None:
        call = exchange.call
        if call.kind == "infill":
            rephrase_infill(exchange)
        await super().relay(exchange, call.operation.path if call.kind in _NATIVE_KINDS else path)

    def _can_match_stops(self, body: Json) -> bool:
        """The operator's settings can rule out one stream of plain text with running counts."""
        is_plain = (body.get("n") or 1) == 1 and not body.get("logprobs")
        return is_plain and {"stream", "timings_per_token"}.isdisjoint(self.config.drop_params)

    def prepare(self, exchange: Exchange) -> None:
        body = exchange.body
        if exchange.call.kind == "chat":
            rephrase_chat(exchange)
        super().prepare(exchange)
        for name, own_name in _OWN_NAMES.items():
            if name in body:
                value = body.pop(name)
                if body.setdefault(own_name, value) != value:
                    exchange.dropped.append(name)

    def normalise(self, data: Json, exchange: Exchange) -> bool:
        timings = data.get("timings")
        if type(timings) is dict and not data.get("usage"):
            cached, read, written = timings.get("cache_n", 0), timings.get("prompt_n"), timings.get("predicted_n")
            if all(map(is_count, (cached, read, written))):
                details = {"cached_tokens": cached}
                usage = {"prompt_tokens": cached + read, "completion_tokens": written, "prompt_tokens_details": details}
                data["usage"] = usage
                return True
        return False

    def error(self, status: int, body: Any, retry_after: float | None = None) -> UpstreamError:
        error = super().error(status, body, retry_after)
        if status == 501 or (status in (400, 500) and _UNSUPPORTED.search(error.detail or "")):
            error.fault = Fault.UNSUPPORTED
        elif status == 400 and _NO_MODEL.fullmatch(error.detail or ""):
            error.fault = Fault.NOT_FOUND
        elif status == 500 and _CLIENT_FAULT.search(error.detail or ""):
            error.fault, error.status = Fault.BAD_REQUEST, 400
        return error

    async def probe(self) -> Report:
        await self.http.lookup("/health")
        try:
            props = await self.http.lookup("/props")
        except UpstreamError as error:
            if error.status is None or error.fault is Fault.UNAUTHORIZED:
                raise
            return Report()
        self._is_asleep = bool(field(props, bool, "is_sleeping"))
        if field(props, str, "role") != "router":
            self._routed = None
            return Report(field(props, int, "total_slots") or None, capabilities_in(props))
        self._routed = self._routed or RoutedModels(self.http)
        await self._routed.refresh()
        return Report()

    async def missing_models(self) -> list[str]:
        """A server with one model takes any name."""
        return [name for name in self.mapped_names if self._routed and not self._routed.has(name)]

    async def _answer_once_described(self, routed: RoutedModels, exchange: Exchange) -> None:
        """A model without tools would ignore them. Asking loads it, as this request is about to."""
        await routed.learn(exchange.body["model"], may_load=True, connect=exchange.timeouts.connect)
        require_features(exchange, self.config, self.capabilities_of(exchange.model))
        await self._answer(exchange)

    async def _count_tokens(self, exchange: Exchange) -> None:
        if self._is_asleep:
            raise UpstreamError(Fault.UNSUPPORTED, "would have to load its model to count tokens")
        url = self.http.url("/v1/messages/count_tokens").update_query(autoload="false")
        asking = self.http.request("POST", url, count_body(exchange), connect=exchange.timeouts.connect, fresh=True)
        exchange.was_sent = True
        async with await asking as response:
            exchange.status = response.status
            if response.status != 200:
                # The gateway then estimates. A refusal here must not count against the model's health.
                detail = self.error(response.status, await read_error(response)).detail
                raise UpstreamError(Fault.UNSUPPORTED, "did not count the tokens", detail, status=response.status)
            exchange.set_reply(parse_object(await read_body(response, exchange.max_bytes)))


class _Completing(LlamaCpp):
    """Serves one completion whose reply needs mending."""

    def __init__(self, adapter: LlamaCpp) -> None:
        vars(self).update(vars(adapter))

    def prepare(self, exchange: Exchange) -> None:
        self._mender = Mender(exchange.body)
        super().prepare(exchange)

    def normalise(self, data: Json, exchange: Exchange) -> bool:
        super().normalise(data, exchange)
        try:
            for choice in data.get("choices") or ():
                self._mender.mend(choice)
        except MALFORMED:
            raise UpstreamError(Fault.BAD_REPLY, "sent a reply that is not in OpenAI's format") from None
        return True


class _Stopping(LlamaCpp):
    """Serves one chat whose client is told which stop sequence matched.

    The server's chat route never says, so it is given none. The gateway finds them in the stream, takes the usage from
    the running counts, and ends the generation by closing the connection.
    """

    def __init__(self, adapter: LlamaCpp, stops: list[str]) -> None:
        vars(self).update(vars(adapter))
        self._matcher = StopMatcher(stops)
        self._is_over = False

    def prepare(self, exchange: Exchange) -> None:
        exchange.body.pop("stop", None)
        exchange.body.update(stream=True, timings_per_token=True)
        super().prepare(exchange)

    def normalise(self, data: Json, exchange: Exchange) -> bool:
        super().normalise(data, exchange)
        if self._matcher.matched is not None:
            data["choices"] = []  # read on only for the counts, which come with a token's last chunk
        try:
            for choice in data.get("choices") or ():
                self._cut(choice)
        except MALFORMED:
            raise UpstreamError(Fault.BAD_REPLY, "sent a reply that is not in OpenAI's format") from None
        self._is_over = self._matcher.matched is not None and bool(data.get("usage"))
        return True

    def _cut(self, choice: Json) -> None:
        matcher, part = self._matcher, "message" if "message" in choice else "delta"
        said = choice[part] = choice.get(part) or {}
        text = matcher.feed(said.get("content") or "")
        if matcher.matched is not None:
            choice.update(finish_reason="stop", stop_reason=matcher.matched)
            said.pop("tool_calls", None)
        elif choice.get("finish_reason") or said.get("tool_calls"):
            text += matcher.flush()
        if text or said.get("content"):
            said["content"] = text

    def _take(self, exchange: Exchange, frames: list[bytes]) -> bool:
        take = super()._take
        return any(take(exchange, [frame]) or self._is_over for frame in frames)
