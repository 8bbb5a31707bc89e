"""Hands an exchange the events of a Messages stream: translated, or for a Messages client as they came."""

from gateway.core.chunks import VerbatimEvent
from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json
from gateway.core.sse import encode_event
from gateway.upstreams.anthropic.delta_runs import DeltaRun
from gateway.upstreams.anthropic.reply import EventTranslator, refuse_discarded, usage_of
from gateway.upstreams.exchange import Exchange

_MAX_ENDING_EVENTS = 100


class EventReader:
    def __init__(self, exchange: Exchange, is_verbatim: bool) -> None:
        self.has_ended = False
        self._has_started = False
        self._exchange = exchange
        self._is_verbatim = is_verbatim
        self._translator = EventTranslator()
        self._ending: list[VerbatimEvent] = []  # held back, so that a stream that fails now never looks whole

    def take(self, event: Json, frame: bytes) -> None:
        kind = event["type"]
        chunk = self._translator.chunk_for(event)
        self.has_ended = kind == "message_stop"
        if not self._is_verbatim:
            refuse_discarded(event["delta"] if kind == "message_delta" else {})
            if chunk:
                self._exchange.stream.add(chunk)
            elif self._exchange.stream.has_content and self._exchange.deliver:
                self._exchange.deadline.expect_next_chunk()  # it pings while it prepares a tool's arguments
            return
        self._has_started |= kind == "message_start"
        if not self._has_started and kind != "ping":
            raise UpstreamError(Fault.BAD_REPLY, "did not begin its stream with message_start")
        if chunk:
            self._exchange.add_for_the_record(chunk)
        if kind == "message_start":
            event["message"]["model"] = self._exchange.public_name
            verbatim = VerbatimEvent(event, encode_event(event, kind))
        else:
            verbatim = VerbatimEvent(event, frame + b"\n\n")
        if self._ending or kind in ("message_delta", "message_stop"):
            self._hold(verbatim)
        else:
            self._exchange.add_verbatim(verbatim, is_content=kind in ("content_block_delta", "content_block_stop"))

    def take_run(self, frames: list[bytes], start: int) -> int:
        """Take the frames from `start` that only add to one text, as one event, and return how many they are."""
        if not (self._is_verbatim and (run := DeltaRun.at(frames, start))) or self._ending:
            return 0
        self.take(run.event, b"\n\n".join(frames[start : start + run.length]))
        self._exchange.stream.accumulator.pieces += run.length - 1
        return run.length

    def close(self) -> None:
        """Called however the stream ends."""
        exchange = self._exchange
        if self._is_verbatim:
            stop = {"type": "message_stop"}
            missing = [] if self.has_ended else [VerbatimEvent(stop, encode_event(stop, stop["type"]))]
            exchange.verbatim_ending = [*self._ending, *missing]
        if not exchange.has_every_finish and (partial := exchange.partial_reply()):
            # The first event counted the prompt exactly, with its cached part.
            counts = self._translator.counts | {"output_tokens": partial["usage"]["completion_tokens"]}
            if usage := exchange.call.operation.normalise_usage(usage_of(counts)):
                exchange.stream.usage = usage | {"estimated": True}

    def _hold(self, event: VerbatimEvent) -> None:
        self._ending.append(event)
        if len(self._ending) > _MAX_ENDING_EVENTS:
            raise UpstreamError(Fault.BAD_REPLY, "went on sending after the end of its answer")
