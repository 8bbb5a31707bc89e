"""One attempt, as an adapter sees it: the call to make, and the place to put the answer."""

import asyncio
import time
from typing import Any, Protocol

from gateway.config.schema import Model, Timeouts
from gateway.core import normalise
from gateway.core.call import Call
from gateway.core.chunks import AnyChunk
from gateway.core.embeddings import conform_vectors
from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json
from gateway.core.stream import ChunkStream
from gateway.core.usage import estimate_usage

_REPLY_OBJECT = {"chat": "chat.completion", "completion": "text_completion", "embedding": "list"}
_CHUNK_OBJECT = {"chat": "chat.completion.chunk", "completion": "text_completion"}
_USAGE_WAIT_SECONDS = 5  # after the last finish_reason


class Listener(Protocol):
    """The relay's side of an exchange."""

    caller: str  # the key's name, or else the client's address
    keeps_content: bool  # false where none of the request's text may be stored

    async def deliver(self, chunks: list[AnyChunk]) -> None: ...

    def identified(self, upstream_request_id: str) -> None: ...

    def restart_clock(self, seconds: float | None = None) -> None: ...

    def queue_seconds_left(self) -> float: ...

    def queued(self, seconds: float) -> None: ...


class Exchange:
    """An adapter gives its answer in one of two ways, whichever the client asked for:

    - `set_reply(reply)` with a whole reply in OpenAI's format;
    - `stream.add(chunk)` for each chunk in OpenAI's format, and `await flush()` after each network read.

    Only `choices` is required in either. The rest is filled in, and usage is estimated where none is given.
    """

    def __init__(
        self,
        call: Call,
        body: Json,
        dropped: list[str],
        model: Model,
        public_name: str,
        request_id: str,
        timeouts: Timeouts,
        max_bytes: int,
        listener: Listener,
    ) -> None:
        self.call = call
        # The adapter's own shallow copy, with the model's settings applied and the upstream's name for the model.
        # Replace a value, never edit it: later attempts share it, and `messages` may be encoded already.
        self.body = body
        # Adapters add each parameter that they leave out or move into range, before they give any answer.
        self.dropped = dropped
        self.model = model
        self.public_name = public_name
        self.request_id = request_id
        self.timeouts = timeouts
        self.max_bytes = max_bytes
        self.listener = listener
        self.needs_fresh_connection = False
        self.status: int | None = None
        self.upstream_request_id: str | None = None
        # Tasks from `Connections.spawn` that undo an abandoned call. The next attempt waits for them.
        self.cleanups: list[asyncio.Task[Any]] = []
        self._stream: ChunkStream | None = None
        self._reply: Json | None = None
        self._held_bytes = 0
        self._counted = 0
        self._waits_for_usage = False

    @property
    def stream(self) -> ChunkStream:
        if self._stream is None:
            self._stream = ChunkStream(self.call.kind, self._identity(_CHUNK_OBJECT), self.max_bytes)
            prompt = self.body.get("prompt") if self.call.kind == "completion" else None
            prompts = len(prompt) if isinstance(prompt, list) and not isinstance(prompt[0], int) else 1
            self._stream.expected_choices = (self.body.get("n") or 1) * prompts
        return self._stream

    @property
    def has_every_finish(self) -> bool:
        """Whether the answer is whole, so that only usage or the end marker can still be missing."""
        return self._stream is not None and self._stream.finished_choices >= self._stream.expected_choices

    @property
    def is_answered(self) -> bool:
        return self._reply is not None or self.has_every_finish

    def identify(self, upstream_request_id: str) -> None:
        """Record at once the upstream's id for work that goes on without the gateway."""
        self.upstream_request_id = upstream_request_id
        self.listener.identified(upstream_request_id)

    async def flush(self) -> None:
        """Pass on the chunks added so far. They are held until there is content, so that failover stays possible."""
        stream = self.stream
        if not stream.has_content:
            self._held_bytes += sum(len(chunk.encode()) for chunk in stream.ready[self._counted :]) * 8
            self._counted = len(stream.ready)
            if self._held_bytes > self.max_bytes + 65536:
                raise UpstreamError(Fault.BAD_REPLY, "sent chunk after chunk without content")
        elif stream.ready:
            chunks, stream.ready = stream.ready, []
            self._waits_for_usage = False
            await self.listener.deliver(chunks)
        if stream.is_finishing and not self._waits_for_usage and self.call.stream and self.has_every_finish:
            # Only chunks renew this wait. Comments would keep it open for ever, even past `timeouts.total`.
            self._waits_for_usage = True
            self.listener.restart_clock(min(self.timeouts.idle, _USAGE_WAIT_SECONDS))

    async def flush_content(self) -> None:
        """Pass on content that arrived in the same read as a failure, so that the outcome does not depend on timing."""
        if self._stream is not None and self._stream.has_content:
            await self.flush()

    def set_reply(self, reply: Json) -> None:
        kind = self.call.kind
        identity = self._identity(_REPLY_OBJECT)
        if type(reply.get("id")) is str and reply["id"]:
            identity["id"] = reply["id"]
            self.upstream_request_id = self.upstream_request_id or reply["id"]
        try:
            if kind == "embedding":
                normalise.normalise_embeddings(reply)
                self.dropped += conform_vectors(reply["data"], self.body, self.call.body.get("encoding_format"))
                reply["model"] = self.public_name
            else:
                normalise.normalise_envelope(reply, identity)
                normalise.normalise_choices(reply, kind)
        except normalise.MALFORMED:
            raise UpstreamError(Fault.BAD_REPLY, "sent a reply that is not in OpenAI's format") from None
        if self.call.stream:
            for chunk in _as_chunks(reply):
                self.stream.add(chunk)
            self.stream.expected_choices = len(reply["choices"])
        else:
            self._reply = reply

    def conclude(self) -> tuple[Json, list[AnyChunk]]:
        """The whole reply and the chunks still to send, once the adapter has ended."""
        ending: list[AnyChunk] = []
        if self._reply is not None:
            reply = self._with_usage(self._reply, normalise.normalise_usage(self._reply.get("usage"), self.call.kind))
        elif self.has_every_finish:
            self.stream.settle()
            reply = self._assembled()
            ending = self.stream.ready + self.stream.ending(reply["usage"] if self.call.wants_usage_chunk else None)
        else:
            raise UpstreamError(Fault.RESET, "ended its stream before the answer was finished")
        if len(reply.get("choices", ())) < (self.body.get("n") or 0):
            self.dropped.append("n")
        return reply, ending

    def partial_reply(self) -> Json | None:
        """What had arrived of an answer that did not end well."""
        return self._assembled() if self._stream is not None and self._stream.has_content else None

    def _assembled(self) -> Json:
        reply = self.stream.accumulator.reply()
        reply["object"] = _REPLY_OBJECT[self.call.kind]
        if self.request_id not in reply["id"]:
            self.upstream_request_id = self.upstream_request_id or reply["id"]
        return self._with_usage(reply, self.stream.usage)

    def _with_usage(self, reply: Json, usage: Json | None) -> Json:
        reply["usage"] = usage or estimate_usage(self.call.kind, self.body, reply)
        return reply

    def _identity(self, objects: Any) -> Json:
        kind = self.call.kind
        reply_id = f"{'chatcmpl' if kind == 'chat' else 'cmpl'}-{self.request_id}"
        return {"id": reply_id, "object": objects[kind], "created": int(time.time()), "model": self.public_name}


def _as_chunks(reply: Json) -> list[Json]:
    chunks = []
    for choice in reply["choices"]:
        if "message" in choice:
            delta = choice["delta"] = choice.pop("message")
            for index, tool_call in enumerate(delta.get("tool_calls", ())):
                tool_call["index"] = index
        chunks.append(reply | {"choices": [choice]})
    return chunks
