"""Reads TGI's replies, whole or event by event. A value of the wrong type raises one of `normalise.MALFORMED`."""

import re
from typing import Any

from gateway.core.errors import Fault, UpstreamError, too_large
from gateway.core.jsonio import Json, dumps, loads_or_none
from gateway.core.normalise import expect_text, new_tool_call_id
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.text import TextAnswer, report_usage
from gateway.upstreams.tgi.request import TgiInfo

_SPECIAL_TOKEN = re.compile(r"</?s>|<unk>|<pad>|<\|\w+\|>")
# Tools that TGI adds to the client's, so that the model can answer in prose: each with the argument that holds it.
_PROSE_TOOLS = {"no_tool": "content", "notify_error": "error"}


class NativeReply:
    """From /generate and /generate_stream."""

    def __init__(self, answer: TextAnswer) -> None:
        self.answer = answer
        self.prompt_tokens: int | None = None
        self.completion_tokens = 0

    def take_whole(self, reply: Json, prompt_tokens: str) -> None:
        details = reply["details"]
        tokens = details.get("tokens") or []
        if any(token["special"] and token["text"] in self.answer.stops for token in tokens):
            for token in tokens:  # `generated_text` does not show where that token was
                self._add(token)
        else:
            self.answer.add(expect_text(reply["generated_text"]))
        self.prompt_tokens = int(prompt_tokens) if prompt_tokens.isdecimal() else None
        self._finish(details)

    def take_event(self, event: Json) -> bool:
        """Say whether the rest of the stream is of no use."""
        self._add(event["token"])
        self.completion_tokens += 1
        if details := event.get("details"):
            self.prompt_tokens = details.get("input_length")
            self._finish(details)
        elif self.answer.has_stopped:
            self.answer.finish()
            return True
        return False

    def end(self) -> None:
        """The last event has already finished an answer that is whole."""

    def _add(self, token: Json) -> None:
        if not token["special"] or token["text"] in self.answer.stops:
            self.answer.add(expect_text(token["text"]))

    def _finish(self, details: Json) -> None:
        self.completion_tokens = details["generated_tokens"]
        self.answer.finish(details["finish_reason"] == "length")


class ChatReply:
    """From /v1/chat/completions."""

    def __init__(self, exchange: Exchange, answer: TextAnswer, info: TgiInfo, tools: list[Json]) -> None:
        self._exchange = exchange
        self._answer = answer
        self._leaks_special_tokens = info.release < (2, 0, 2)
        self._functions = [tool["function"] for tool in tools]
        self._fragments: list[str] = []
        self._room = exchange.max_bytes
        self._is_wrapped = False
        self._is_finished = False

    def take_whole(self, reply: Json, prompt_tokens: str) -> None:
        choice = reply["choices"][0]
        if calls := choice["message"].get("tool_calls"):
            function = calls[0]["function"]
            if "arguments" in function:
                self._whole_call(function["name"], function["arguments"])
            else:
                self._whole_call(None, function["parameters"])
        else:
            self._answer.add(expect_text(choice["message"].get("content") or ""), choice.get("logprobs"))
            self._answer.finish(choice["finish_reason"] == "length")
        self._take_usage(reply)

    def take_event(self, event: Json) -> bool:
        """Say whether the rest of the stream is of no use."""
        self._take_usage(event)
        if not event["choices"] or self._is_finished:
            return False
        choice = event["choices"][0]
        delta, reason = choice.get("delta") or {}, choice.get("finish_reason")
        if calls := delta.get("tool_calls"):
            self._take_fragment(calls, reason)
        elif text := expect_text(delta.get("content") or ""):
            is_special = self._leaks_special_tokens and (reason == "eos_token" or _SPECIAL_TOKEN.fullmatch(text))
            self._answer.add("" if is_special else text, choice.get("logprobs"))
        if not (reason or self._answer.has_stopped):
            return False
        self._is_finished = True
        if not self._fragments:
            self._answer.finish(reason == "length")
        elif not self._finish_call():
            if reason != "length":
                raise UpstreamError(Fault.BAD_REPLY, "sent a tool call that is not JSON")
            self._add({}, "length")
        return not reason

    def end(self) -> None:
        """From 3.2 a streamed tool call has no finish reason, so only its JSON shows that it is whole."""
        if self._fragments and not self._is_finished:
            self._is_finished = self._finish_call()

    def _take_usage(self, data: Json) -> None:
        if usage := data.get("usage"):
            report_usage(self._exchange, (usage.get("prompt_tokens"), usage.get("completion_tokens")))

    def _take_fragment(self, calls: Any, reason: str | None) -> None:
        # Through 3.1 the fragments spell a wrapper with the name inside, so nothing can go before the end.
        self._is_wrapped = isinstance(calls, dict)
        function = (calls if self._is_wrapped else calls[0])["function"]
        fragment = expect_text(function["arguments"])
        if not self._is_wrapped:
            if not self._fragments:
                self._begin_call(expect_text(function["name"]), fragment)
            elif reason not in ("stop", "eos_token") or not _SPECIAL_TOKEN.fullmatch(fragment):
                self._add({"tool_calls": [{"index": 0, "function": {"arguments": fragment}}]})
        self._fragments.append(fragment)
        self._room -= len(fragment) + 8
        if self._room < 0:
            raise too_large()

    def _finish_call(self) -> bool:
        text = "".join(self._fragments)
        call = loads_or_none(text[: text.rfind("}") + 1])  # the end-of-text token may follow
        if not isinstance(call, dict):
            return False
        if self._is_wrapped:
            arguments = call["function"]
            self._whole_call(arguments.pop("_name", None), arguments)
        else:
            self._add({}, "tool_calls")
        return True

    def _whole_call(self, name: str | None, arguments: Any) -> None:
        if name in _PROSE_TOOLS and all(function["name"] != name for function in self._functions):
            fields = loads_or_none(arguments) if isinstance(arguments, str) else arguments
            self._answer.add(expect_text(fields[_PROSE_TOOLS[name]]))
            self._answer.finish()
            return
        written = arguments if isinstance(arguments, str) else dumps(arguments).decode()
        self._begin_call(name or self._tool_that_takes(arguments), written)
        self._add({}, "tool_calls")

    def _tool_that_takes(self, arguments: Json) -> str:
        """TGI 2.0.0 does not say which tool was called."""
        names: list[str] = []
        for function in self._functions:
            schema = function["parameters"]
            fits = set(schema.get("required", ())) <= set(arguments) <= set(schema["properties"])
            if fits or len(self._functions) == 1:
                names.append(function["name"])
        if len(names) != 1:
            raise UpstreamError(Fault.UNSUPPORTED, "does not say which of several tools was called, before TGI 2.0.1")
        return names[0]

    def _begin_call(self, name: str, arguments: str) -> None:
        # TGI's own id is the same for every call.
        function = {"name": name, "arguments": arguments}
        self._add({"tool_calls": [{"index": 0, "id": new_tool_call_id(), "type": "function", "function": function}]})

    def _add(self, delta: Json, finish_reason: str | None = None) -> None:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        self._exchange.stream.add({"choices": [choice]})
