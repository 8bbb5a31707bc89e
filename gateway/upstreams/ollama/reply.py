"""Reads Ollama's streams: a JSON object on each line. A value of the wrong type raises one of `normalise.MALFORMED`."""

from collections.abc import AsyncIterator
from typing import Any

from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.http import read_some
from gateway.upstreams.http_connection import Response
from gateway.upstreams.logprobs import TextLogprobs
from gateway.upstreams.text import TextAnswer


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
            raise UpstreamError(Fault.BAD_REPLY, "sent a reply larger than limits.max_body_mb")


class Reply:
    """One choice, from /api/chat or /api/generate."""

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
            self.answer.add(_text(event["response"]), self._text_logprobs.of(tokens) if tokens else None)
        if event.get("done"):
            self.counts = event.get("prompt_eval_count"), event.get("eval_count", 0)
            self._finish(event.get("done_reason"))
        elif self.answer.has_stopped:
            self._finish("stop")

    def _take_message(self, message: Json, logprobs: Json | None) -> None:
        if thinking := message.get("thinking"):
            self._add({"reasoning": _text(thinking)})
        self.answer.add(_text(message.get("content") or ""), logprobs)
        if self.answer.has_stopped:
            return
        for call in message.get("tool_calls") or ():
            self.answer.release_held()
            function = {"name": _text(call["function"]["name"]), "arguments": call["function"].get("arguments") or {}}
            self._add({"tool_calls": [{"index": self._calls, "id": call.get("id"), "function": function}]})
            self._calls += 1

    def _finish(self, reason: Any) -> None:
        if reason not in ("stop", "length"):  # it gives none when its runner has gone
            raise UpstreamError(Fault.RESET, "ended its stream before the answer was finished")
        self.answer.finish(reason == "length", called_tools=self._calls > 0)

    def _add(self, delta: Json) -> None:
        self._exchange.stream.add({"choices": [{"index": 0, "delta": delta, "logprobs": None}]})


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("not a string")
    return value
