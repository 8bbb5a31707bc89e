"""Anthropic's replies and events in the inner form. A value of the wrong type raises one of `normalise.MALFORMED`."""

import re
from contextlib import suppress
from itertools import takewhile
from operator import attrgetter, itemgetter, methodcaller
from typing import NamedTuple

import msgspec

from gateway.core.chunks import VerbatimEvent
from gateway.core.errors import Fault, UpstreamError
from gateway.core.fields import without_nulls
from gateway.core.jsonio import UNREADABLE, Json, dumps
from gateway.core.provider_state import ids_given_in
from gateway.core.sse import encode_event
from gateway.upstreams.anthropic.untranslated import UntranslatedEvents, untranslated_in
from gateway.upstreams.anthropic.usage import is_free_refusal, usage_of
from gateway.upstreams.exchange import Exchange

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
THINKING = ("thinking", "redacted_thinking")
_MAX_ENDING_EVENTS = 100
_FRAME_START = b"event: content_block_delta\ndata: "
_HEAD = re.compile(
    re.escape(_FRAME_START)
    + rb'\{"type":"content_block_delta","index":(\d{1,9}),"delta":\{"type":"(text|thinking)_delta","\2":'
)
_MAX_FRAMES = 128  # so that one which cannot be read makes little work
_data_of = itemgetter(slice(len(_FRAME_START), None))


def whole_reply(message: Json, is_verbatim: bool = False) -> Json:
    """`is_verbatim` says that the client gets `message` itself, so that this is only for the log."""
    blocks = message["content"]
    said: Json = {"content": "".join(block["text"] for block in blocks if block["type"] == "text")}
    if thinking := [block for block in blocks if block["type"] in THINKING]:
        said["reasoning_content"] = "".join(block.get("thinking", "") for block in thinking)
        said["thinking_blocks"] = thinking  # with their signatures, for a client that sends them back
    if calls := [block for block in blocks if block["type"] == "tool_use"]:
        said["tool_calls"] = [_tool_call(block, dumps(block["input"]).decode()) for block in calls]
        said["content"] = said["content"] or None
    if is_verbatim and (others := untranslated_in(message)):
        said["provider_blocks"] = others
    choice = {"index": 0, "message": said, **_finish(message)}
    usage = usage_of(message.get("usage") or {}, any(map(is_free_refusal, (message, *blocks))))
    return {"id": message.get("id"), "choices": [choice], "usage": usage}


def provider_ids_in(message: Json) -> list[str]:
    """Of the message, its container, and the files that code has written there. `message` may be a part of one."""
    blocks = [block for block in message.get("content") or () if block["type"].endswith("code_execution_tool_result")]
    ids = (message.get("id"), *ids_given_in({"container": message.get("container"), "content": blocks}))
    return [id for id in ids if type(id) is str]


def refuse_discarded(stop: Json) -> None:
    """For a client that would not understand this stop reason, and would take the answer for whole."""
    if stop.get("stop_reason") == "schema_enforcement_failed":
        raise UpstreamError(Fault.SERVER_ERROR, "could not keep its answer to the schema")
    if stop.get("stop_reason") == "server_timeout":
        raise UpstreamError(Fault.SERVER_ERROR, "ran out of time before its answer was finished")


class EventTranslator:
    """Turns a stream's events into chunks."""

    def __init__(self) -> None:
        self.counts: Json = {}  # the usage so far, in Anthropic's terms
        self._is_refusal_free = False
        self._block: Json = {}
        self._pieces: list[str] = []  # of the open block's thinking or arguments
        self._calls = 0

    def chunk_for(self, event: Json) -> Json | None:
        match event["type"]:
            case "message_start":
                self._count(event["message"].get("usage"))
                return {"id": event["message"].get("id")} | _chunk({"role": "assistant", "content": ""})
            case "content_block_start":
                self._is_refusal_free |= is_free_refusal(event["content_block"])
                return self._open(event["content_block"])
            case "content_block_delta":
                return self._extend(event["delta"])
            case "content_block_stop":
                return self._close()
            case "message_delta":
                self._count(event.get("usage"))
                self._is_refusal_free |= is_free_refusal(event["delta"])
                finish = _finish(event["delta"]) if event["delta"].get("stop_reason") else {}
                return {
                    "choices": [{"index": 0, "delta": {}, **finish}] if finish else [],
                    "usage": usage_of(self.counts, self._is_refusal_free),
                }
        return None

    def _count(self, usage: Json | None) -> None:
        self.counts |= without_nulls(usage or {})

    def _open(self, block: Json) -> Json | None:
        self._block, self._pieces = block.copy(), []
        if block["type"] == "tool_use":
            self._calls += 1
            return _chunk({"tool_calls": [{"index": self._calls - 1, **_tool_call(block, "")}]})
        return _chunk({"content": block["text"]}) if block["type"] == "text" and block["text"] else None

    def _extend(self, delta: Json) -> Json | None:
        match delta["type"]:
            case "text_delta":
                return _chunk({"content": delta["text"]})
            case "thinking_delta":
                self._pieces.append(delta["thinking"])
                return _chunk({"reasoning_content": delta["thinking"]})
            case "signature_delta":
                self._block["signature"] = delta["signature"]
            case "input_json_delta" if self._block["type"] == "tool_use" and delta["partial_json"]:
                self._pieces.append(delta["partial_json"])
                return self._arguments(delta["partial_json"])
        return None

    def _close(self) -> Json | None:
        block = self._block
        if block["type"] == "thinking":
            block["thinking"] = "".join(self._pieces)
        if block["type"] in THINKING:
            return _chunk({"thinking_blocks": [block]})
        if block["type"] == "tool_use" and not self._pieces:
            return self._arguments(dumps(block.get("input") or {}).decode())
        return None

    def _arguments(self, text: str) -> Json:
        return _chunk({"tool_calls": [{"index": self._calls - 1, "function": {"arguments": text}}]})


def _chunk(delta: Json) -> Json:
    return {"choices": [{"index": 0, "delta": delta}]}


def _tool_call(block: Json, arguments: str) -> Json:
    return {"id": block["id"], "type": "function", "function": {"name": block["name"], "arguments": arguments}}


def _finish(stop: Json) -> Json:
    reason = stop.get("stop_reason")
    finish = {"finish_reason": _FINISH_REASONS.get(str(reason), "stop"), "native_finish_reason": reason}
    return finish | {"stop_reason": stop["stop_sequence"]} if stop.get("stop_sequence") else finish


class EventReader:
    """Hands an exchange the events of a stream: translated, or for a Messages client as they came."""

    def __init__(self, exchange: Exchange, is_verbatim: bool) -> None:
        self.has_ended = False
        self._has_started = False
        self._pings: int | None = None  # since the latest block began
        self._exchange = exchange
        self._is_verbatim = is_verbatim
        self._translator = EventTranslator()
        self._untranslated = UntranslatedEvents()
        self._ending: list[VerbatimEvent] = []  # held back, so that a stream that fails now never looks whole

    def take(self, event: Json, frame: bytes) -> None:
        kind = event["type"]
        chunk = self._translator.chunk_for(event)
        self.has_ended = kind == "message_stop"
        if kind == "content_block_start":
            self._pings = 0
        elif kind == "ping" and self._pings is not None:
            # It only pings while it thinks, runs a tool of its own, or prepares a tool's arguments.
            self._pings += 1
            self._exchange.deadline.note_work()
        if not self._is_verbatim:
            refuse_discarded(event["delta"] if kind == "message_delta" else {})
            if chunk:
                self._exchange.stream.add(chunk)
            elif self._exchange.stream.has_content:
                self._exchange.deadline.note_work()
            return
        self._has_started |= kind == "message_start"
        if not self._has_started and kind != "ping":
            raise UpstreamError(Fault.BAD_REPLY, "did not begin its stream with message_start")
        if chunk:
            self._exchange.add_for_the_record(chunk)
        if self._untranslated.take(event):
            self._exchange.stream.accumulator.count_held(event)
        if kind in ("message_start", "message_delta"):
            self._exchange.provider_ids += provider_ids_in(event["message" if kind == "message_start" else "delta"])
        elif kind == "content_block_start":
            self._exchange.provider_ids += provider_ids_in({"content": [event["content_block"]]})
        if kind == "message_start":
            event["message"]["model"] = self._exchange.public_name
            verbatim = VerbatimEvent(event, encode_event(event, kind))
        else:
            verbatim = VerbatimEvent(event, frame + b"\n\n")
        if self._ending or kind in ("message_delta", "message_stop"):
            self._hold(verbatim)
        else:
            # One ping comes at once. More mean a long wait, which the client would not sit out in silence.
            is_content = kind in ("content_block_delta", "content_block_stop") or (self._pings or 0) > 1
            self._exchange.add_verbatim(verbatim, is_content)

    def take_run(self, frames: list[bytes], start: int) -> int:
        """Take the frames from `start` that only add to one text, as one event, and return how many they are."""
        if not (self._is_verbatim and (run := DeltaRun.at(frames, start))) or self._ending:
            return 0
        self.take(run.event, b"\n\n".join(frames[start : start + run.length]))
        self._exchange.stream.accumulator.content_chunks += run.length - 1
        return run.length

    def close(self) -> None:
        """Called however the stream ends."""
        exchange = self._exchange
        if self._is_verbatim:
            stop = {"type": "message_stop"}
            missing = [] if self.has_ended else [VerbatimEvent(stop, encode_event(stop, stop["type"]))]
            exchange.verbatim_ending = [*self._ending, *missing]
            if blocks := self._untranslated.blocks():
                with suppress(UpstreamError):  # they have been counted towards the limit once already
                    exchange.stream.accumulator.add({"choices": [{"index": 0, "delta": {"provider_blocks": blocks}}]})
        if not exchange.has_every_finish and (partial := exchange.partial_reply()):
            # The first event counted the prompt exactly, with its cached part.
            counts = self._translator.counts | {"output_tokens": partial["usage"]["completion_tokens"]}
            if usage := exchange.call.operation.normalise_usage(usage_of(counts)):
                exchange.stream.usage = usage | {"estimated": True}

    def _hold(self, event: VerbatimEvent) -> None:
        self._ending.append(event)
        if len(self._ending) > _MAX_ENDING_EVENTS:
            raise UpstreamError(Fault.BAD_REPLY, "went on sending after the end of its answer")


class _Delta(msgspec.Struct, forbid_unknown_fields=True):
    type: str
    text: str = ""
    thinking: str = ""


class _Event(msgspec.Struct, forbid_unknown_fields=True):
    type: str
    index: int
    delta: _Delta


_decode = msgspec.json.Decoder(list[_Event]).decode


class DeltaRun(NamedTuple):
    """Many events in a row that are read at once, since each only adds to the same text."""

    length: int  # in frames
    event: Json  # one that says what they all do

    @classmethod
    def at(cls, frames: list[bytes], start: int) -> "DeltaRun | None":
        head = _HEAD.match(frames[start]) if start + 1 < len(frames) else None
        if head is None:
            return None
        alike = list(takewhile(methodcaller("startswith", head[0]), frames[start : start + _MAX_FRAMES]))
        try:
            # Each begins an event and no string spans a line break, so the counts agree only if each is one event.
            events = _decode(b"[%b]" % b",\n".join(map(_data_of, alike)))
        except UNREADABLE:
            return None
        if len(events) != len(alike):
            return None
        field = head[2].decode()
        delta = {"type": f"{field}_delta", field: "".join(map(attrgetter(f"delta.{field}"), events))}
        return cls(len(events), {"type": "content_block_delta", "index": int(head[1]), "delta": delta})
