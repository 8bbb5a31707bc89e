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
from gateway.upstreams.base import CAN_PREFILL, Report
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.openai import OpenAi
from gateway.upstreams.text import take_prefill_flags

_OWN_NAMES = {"repeat_penalty_num": "repeat_last_n", "repetition_penalty": "repeat_penalty"}
# It answers these with 500, though it is healthy and the request is at fault.
_UNSUPPORTED = re.compile(r"(image|audio) input is not supported|requires --jinja|prefill is incompatible with")
_CLIENT_FAULT = re.compile(r"Failed to parse (messages|tools|tool call arguments)|Jinja Exception|Failed to load image")


class LlamaCpp(OpenAi):
    is_self_hosted = True
    routes_start_at_root = True
    prefix = "/v1"

    def capabilities_of(self, model: Model) -> Capabilities:
        return CAN_PREFILL

    def cannot(self, kind: str, features: set[str], model: Model) -> str | None:
        return "files" if "files" in features else None

    def answer(self, exchange: Exchange) -> Coroutine[Any, Any, None]:
        if exchange.call.reports_stop and self._can_match_stops(exchange.body):
            return OpenAi.answer(_Stopping(self, stops_of(exchange.body)), exchange)
        return super().answer(exchange)

    def _can_match_stops(self, body: Json) -> bool:
        """The operator's settings can rule out one stream of plain text with running counts."""
        is_plain = (body.get("n") or 1) == 1 and not body.get("logprobs")
        return is_plain and {"stream", "timings_per_token"}.isdisjoint(self.config.drop_params)

    def prepare(self, exchange: Exchange) -> None:
        body = exchange.body
        if exchange.call.kind == "chat":
            take_prefill_flags(exchange)
            _rephrase_chat(body)
            if exchange.is_prefill and not body.get("stream") and body["messages"][-1]["role"] == "assistant":
                exchange.expect_echo()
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
        capabilities = Capabilities(
            context_length=_field(props, int, "default_generation_settings", "n_ctx") or None,
            tools=_field(props, bool, "chat_template_caps", "supports_tools"),
            images=_field(props, bool, "modalities", "vision"),
            audio=_field(props, bool, "modalities", "audio"),
        )
        return Report(_field(props, int, "total_slots") or None, capabilities)


class _Stopping(LlamaCpp):
    """Serves one chat whose client is told which stop sequence matched.

    The server's chat route never says, so it is given none. The gateway finds them in the stream, takes the usage from
    the running counts, and ends the generation by closing the connection.
    """

    def __init__(self, adapter: LlamaCpp, stops: list[str]) -> None:
        self.config, self.http = adapter.config, adapter.http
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

    def _take(self, frames: list[bytes], exchange: Exchange) -> bool:
        take = super()._take
        return any(take([frame], exchange) or self._is_over for frame in frames)


def _rephrase_chat(body: Json) -> None:
    """Say in another way what the server would ignore without a word."""
    choice = body.get("tool_choice")
    if type(choice) is dict and (name := _field(choice, str, "function", "name")):
        named = [tool for tool in body.get("tools") or () if _field(tool, str, "function", "name") == name]
        if named:
            body["tools"], body["tool_choice"] = named, "required"
    if body.get("response_format") == {"type": "json_object"}:
        body.setdefault("json_schema", {"type": "object"})
    last = body["messages"][-1]
    if last["role"] != "assistant":
        return
    if len(body["messages"]) > 1 and not any(value for name, value in last.items() if name != "role"):
        body["messages"] = body["messages"][:-1]  # it would open no turn for the assistant at all
    elif not (body.get("logprobs") and body.get("tools")):
        # It continues that message. A whole reply would repeat its start, and a stream does not. It refuses to stream
        # logprobs beside tools.
        body["stream"] = True


def _field(value: Any, kind: type, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if type(value) is kind else None
