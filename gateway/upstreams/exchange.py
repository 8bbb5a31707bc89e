"""One attempt, as an adapter sees it: the call to make, its deadlines, and the place to put the answer."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from msgspec import Struct

from gateway.audit.recorder import AttemptRecorder
from gateway.config.schema import Model, Timeouts
from gateway.core import tool_names
from gateway.core.call import Call, text_of
from gateway.core.choices import MESSAGE
from gateway.core.chunks import Chunk, VerbatimEvent
from gateway.core.errors import Fault, UpstreamError, not_in_format
from gateway.core.jsonio import Json
from gateway.core.normalise import MALFORMED
from gateway.core.repetition import PossibleEcho, Repetition, could_recur
from gateway.core.stream import ChunkStream
from gateway.upstreams.deadline import Deadline
from gateway.upstreams.slots import Slot

# The repair for a pooled connection that turned out to be closed.
FRESH_CONNECTION = "fresh_connection"

_USAGE_WAIT_SECONDS = 5  # after the last finish_reason


class Answer(Struct, frozen=True):
    reply: Json  # all of it, with its usage
    ending: list[Chunk]  # the chunks of a stream that the client has yet to get
    # From an upstream that speaks the client's API: its own body, or its own last events in `ending`.
    verbatim: Json | None = None
    is_verbatim: bool = False


class Exchange(Struct, eq=False):
    """An adapter gives its answer in one of two ways, whichever the client asked for:

    - `set_reply(reply)` with a whole reply in OpenAI's format;
    - `stream.add(chunk)` for each chunk in OpenAI's format, and `await flush()` after each network read.

    Only `choices` is required in either. The rest is filled in, and usage is estimated where none is given.
    An answer that is not JSON goes to `pass_on` piece by piece, and `set_reply` then says that it is whole.
    """

    call: Call
    # The adapter's own shallow copy, with the model's settings applied and the upstream's name for the model.
    # Later attempts share its values, so an adapter replaces those that it changes.
    body: Json
    # Adapters add each parameter that they leave out or move into range, before they give any answer.
    dropped: list[str]
    # What earlier attempts at this upstream found out: the value of each `Repair`, by its name.
    repairs: dict[str, Any]
    model: Model
    public_name: str
    slot: Slot
    timeouts: Timeouts
    deadline: Deadline
    max_bytes: int
    recorder: AttemptRecorder
    deliver: Callable[[list[Chunk]], Awaitable[None]] | None  # None where the client wants a whole reply
    # Whether the upstream is known to continue the last message, and is to be asked to in its own way.
    is_prefill: bool
    is_resumed: bool = False
    is_preemptible: bool = False  # it may be abandoned for another request, which then waits for the upstream to notice
    deliver_at_once: Callable[[list[Chunk]], bool] | None = None  # does nothing where `deliver` would have to wait

    was_sent: bool = False  # the upstream may have the prompt
    status: int | None = None
    upstream_request_id: str | None = None
    # Tasks from `Connections.spawn` that undo an abandoned call. The next attempt waits for them.
    cleanups: list[asyncio.Task[Any]] = []
    # What a client that speaks the upstream's own API gets, in place of a translation of the inner form.
    verbatim_reply: Json | None = None
    verbatim_ending: list[Chunk] | None = None
    needs_original: bool = False  # what passed through has fields that a translation would lose
    provider_ids: list[str] = []  # of what the provider's account holds of that answer, which the key may name later
    passed_on: Callable[[], Json] | None = None  # the reply that describes what `pass_on` has had so far
    _echo: Callable[[], Repetition] | None = None
    _stream: ChunkStream | None = None
    _reply: Json | None = None
    _held_bytes: int = 0
    _held_chunks: int = 0
    _waits_for_usage: bool = False

    @property
    def stream(self) -> ChunkStream:
        if self._stream is None:
            request_id = self.recorder.request_id
            self._stream = self.call.operation.open_stream(self.public_name, request_id, self.body, self.max_bytes)
            if self._echo:
                self._stream.repetition = self._echo()
            self._stream.tool_names = self._original_tool_names()
        return self._stream

    @property
    def has_every_finish(self) -> bool:
        """Whether a streamed answer is whole, so that only usage or the end marker can still be missing."""
        return self._stream is not None and self._stream.finished_choices >= self._stream.expected_choices

    @property
    def is_answered(self) -> bool:
        return self._reply is not None or self.has_every_finish

    @property
    def asked(self) -> Json:
        """The request with the model's parameters, before any change by the adapter."""
        return self.model.defaults | self.call.body | self.model.overrides

    def expect_echo(self) -> None:
        """For an upstream whose answer repeats the message that it continues. The client gets only what follows."""
        self._echo = partial(Repetition, MESSAGE, {"content": text_of(self.body["messages"][-1])})

    def allow_echo(self) -> None:
        """For an upstream of which that is not known."""
        text = text_of(self.body["messages"][-1])
        if text and (self.is_resumed or not could_recur(text)):
            self._echo = partial(PossibleEcho, MESSAGE, text)

    def identify(self, upstream_request_id: str) -> None:
        """Record at once the upstream's id for work that goes on without the gateway."""
        self.upstream_request_id = upstream_request_id
        self.recorder.note_upstream_id(upstream_request_id)

    def set_reply(self, reply: Json) -> None:
        call = self.call
        if type(reply.get("id")) is str and reply["id"]:
            self.upstream_request_id = self.upstream_request_id or reply["id"]
        try:
            request_id = self.recorder.request_id
            self.dropped += call.operation.normalise_reply(reply, self.public_name, request_id, self.body, call.body)
        except MALFORMED:
            raise not_in_format("OpenAI's") from None
        if self.deliver and not self.passed_on:
            self.stream.add_whole(reply)
            return
        if names := self._original_tool_names():
            tool_names.restore((choice["message"] for choice in reply["choices"]), names)
        if self._echo:
            for choice in reply["choices"]:
                self._echo().cut({"delta": choice["message"], "finish_reason": "stop"})
        self._reply = reply

    def add_verbatim(self, event: VerbatimEvent, is_content: bool) -> None:
        self.stream.ready.append(event)
        self.stream.has_content |= is_content

    def add_for_the_record(self, chunk: Json) -> None:
        """Take the meaning of a verbatim event, which the log needs and the client does not."""
        waiting = len(self.stream.ready)
        self.stream.add(chunk)
        del self.stream.ready[waiting:]

    async def flush(self) -> None:
        """Pass on the chunks added so far. They are held until there is content, so that failover stays possible."""
        stream = self.stream
        if not stream.has_content:
            self._count_held(stream.ready)
        elif stream.ready:
            chunks, stream.ready = stream.ready, []
            self._waits_for_usage = False
            if self.deliver:
                self.deadline.pause()
                await self.deliver(chunks)
                self.deadline.expect_next_chunk()
        if stream.is_finishing and not self._waits_for_usage and self.deliver and self.has_every_finish:
            # Only chunks renew this wait. Comments would keep it open for ever, even past `timeouts.total`.
            self._waits_for_usage = True
            self.deadline.allow(min(self.timeouts.idle, _USAGE_WAIT_SECONDS))

    def flush_at_once(self) -> bool:
        """`flush`, in the middle of an answer whose client keeps up. Otherwise it does nothing, and returns False."""
        stream = self._stream
        if stream is None or stream.is_finishing or self.deliver_at_once is None:
            return False
        if stream.ready:
            if not self.deliver_at_once(stream.ready):
                return False
            stream.ready = []
            self.deadline.expect_next_chunk()
        return True

    async def pass_on(self, piece: Chunk) -> None:
        assert self.deliver is not None
        self.deadline.pause()
        await self.deliver([piece])
        self.deadline.expect_next_chunk()

    def note_end_marker(self) -> None:
        """The upstream says that its stream is over, which it may do after fewer choices than were asked for."""
        stream = self.stream
        if not 0 < stream.finished_choices < stream.expected_choices:
            return
        if self.deliver:  # the header that could name `n` may have left already
            raise UpstreamError(Fault.UNSUPPORTED, "gave fewer choices than were asked for")
        stream.expected_choices = stream.finished_choices
        self.dropped.append("n")

    async def flush_content(self) -> None:
        """Pass on content that arrived in the same read as a failure, so that the outcome does not depend on timing."""
        if self._stream is not None and self._stream.has_content:
            await self.flush()

    def conclude(self) -> Answer:
        """For an exchange that `is_answered`."""
        if self._reply is not None:
            usage = self.call.operation.normalise_usage(self._reply.get("usage"))
            return Answer(self._with_usage(self._reply, usage), [], verbatim=self.verbatim_reply)
        stream = self.stream
        stream.settle()
        reply = self._assembled()
        if self.verbatim_ending is not None:
            return Answer(reply, stream.ready + self.verbatim_ending, is_verbatim=True)
        return Answer(reply, stream.ready + stream.ending(reply["usage"] if self.call.wants_usage_chunk else None))

    def partial_reply(self) -> Json | None:
        """What had arrived of an answer that did not end well."""
        if self.passed_on:
            return self._with_usage(self.passed_on(), None)
        return self._assembled() if self._stream is not None and self._stream.has_content else None

    def count_content_chunks(self) -> int | None:
        """How many chunks of one unfinished choice have arrived. None once it has a verdict, or among several."""
        if self.passed_on:
            return None
        stream = self.stream
        is_judged = stream.is_finishing or stream.is_filtered
        return None if is_judged or stream.expected_choices > 1 else stream.accumulator.content_chunks

    def _original_tool_names(self) -> dict[str, str] | None:
        is_changed = tool_names.CHANGE in self.dropped and self.call.kind == "chat"
        return tool_names.originals(self.asked) if is_changed else None

    def _count_held(self, chunks: list[Chunk]) -> None:
        self._held_bytes += sum(len(chunk.encode()) for chunk in chunks[self._held_chunks :]) * 8
        self._held_chunks = len(chunks)
        if self._held_bytes > self.max_bytes + 65536:
            raise UpstreamError(Fault.BAD_REPLY, "sent chunk after chunk without content")

    def _assembled(self) -> Json:
        reply = self.stream.accumulator.reply()
        if self.recorder.request_id not in reply["id"]:
            self.upstream_request_id = self.upstream_request_id or reply["id"]
        return self._with_usage(reply, self.stream.usage)

    def _with_usage(self, reply: Json, usage: Json | None) -> Json:
        reply["usage"] = usage or self.call.operation.estimate_usage(self.body, reply)
        return reply
