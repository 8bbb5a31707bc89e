"""Turns an upstream's chunks into a well-formed OpenAI stream."""

from gateway.core import tool_names
from gateway.core.accumulate import ENVELOPE, Accumulator
from gateway.core.choices import ChoiceForm
from gateway.core.chunks import Chunk, ParsedChunk, TextShape
from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json
from gateway.core.normalise import MALFORMED, normalise_envelope, normalise_message, normalise_usage
from gateway.core.reasoning import TaggedReasoning
from gateway.core.repetition import Repetition
from gateway.core.signed_reasoning import SignedReasoning
from gateway.core.tool_calls import CallNumbering

# A server that puts a changing field in every chunk, other than OpenAI's padding, has no shape to learn.
_LEARNING_TRIES = 3
_FILTER_FIELDS = ("content_filter_results", "content_filter_result", "content_filter_offsets")


class ChunkStream:
    """Guarantees one id, the role first, and one `finish_reason` for each choice.

    Chunks that are ready to send gather in `ready`. Finishing chunks and usage are held for `ending`, so that a
    stream that fails at the last moment never looks whole.
    """

    def __init__(self, form: ChoiceForm, identity: Json, max_bytes: int) -> None:
        self.form = form
        self.identity = identity
        self.ready: list[Chunk] = []
        self.has_content = False
        self.is_finishing = False
        self.is_filtered = False  # a content filter has objected, though the choice may have no finish yet
        self.usage: Json | None = None
        self.accumulator = Accumulator(form, max_bytes)
        self.expected_choices = 1
        self.repetition: Repetition | None = None  # what the answer has to start with, and the client must not get
        self.tagged_reasoning: TaggedReasoning | None = None  # for an only choice, until its answer proper begins
        self.signed_reasoning: SignedReasoning | None = None  # for an only choice
        self.tool_names: dict[str, str] | None = None  # the client's, by those that the upstream was given
        self._tool_calls: dict[int, CallNumbering] = {}  # for each choice that has begun
        self._finishes: dict[int, ParsedChunk] = {}
        self._extras: Json = {}  # unknown fields of chunks without choices, which travel with the next chunk
        self._shape: TextShape | None = None
        self._learning_tries = _LEARNING_TRIES

    @property
    def finished_choices(self) -> int:
        """How many choices there were, once all that began have finished; otherwise 0."""
        return len(self._finishes) if len(self._finishes) == len(self._tool_calls) else 0

    def add_repeats(self, frames: list[bytes], start: int) -> int:
        """Take the SSE frames from `start` that repeat the last text chunk's shape, and return how many."""
        shape = self._shape
        if shape is None or (run := shape.match(frames, start)) is None:
            return 0
        self._learning_tries = _LEARNING_TRIES
        self.accumulator.add_texts(shape.field, run.texts)
        self.ready.append(run)
        return len(run.texts)

    def add(self, data: Json, payload: bytes | None = None, frame: bytes | None = None) -> None:
        """Take a chunk. `payload` is its JSON as it came, if unchanged, and `frame` the whole SSE event."""
        self._shape = None
        is_repeatable = frame is not None and not self.repetition and not self._extras and not data.get("usage")
        chunk = None
        try:
            chunk = self._normalise(data, payload)
            if chunk is None:
                return
            self.accumulator.add(data)
        except MALFORMED:
            # If a part of it was accumulated, the reply so far is no longer what the client has.
            problem = "sent a chunk that is not in OpenAI's format"
            raise UpstreamError(Fault.BAD_REPLY, problem, resumable=chunk is None) from None
        self.ready.append(chunk)
        is_plain = self.has_content and not self._finishes and not self.tagged_reasoning
        if frame and is_repeatable and self._learning_tries and is_plain:
            self._learning_tries -= 1
            self._shape = TextShape.learn(self.form, frame, chunk)

    def add_whole(self, reply: Json) -> None:
        """Take a normalised reply that did not come as a stream."""
        self.expected_choices = len(reply["choices"])
        for choice in reply["choices"]:
            self.form.to_streamed(choice)
            self.add(reply | {"choices": [choice]})

    def ending(self, usage: Json | None) -> list[Chunk]:
        """The finishing chunks, then a usage chunk if `usage` is given."""
        chunks = list(self._finishes.values())
        if usage is not None:
            envelope = {name: value for name, value in chunks[-1].data.items() if name in ENVELOPE}
            chunks.append(ParsedChunk(envelope | {"choices": [], "usage": usage}))
        if self._extras:
            chunks[-1] = ParsedChunk(chunks[-1].data | self._extras)
        return [*chunks]

    def settle(self) -> None:
        """Count the held chunks into the whole reply, once the stream is known to be complete."""
        for chunk in self._finishes.values():
            self.accumulator.add(chunk.data)
        self.accumulator.envelope.update(self._extras)

    def _normalise(self, data: Json, payload: bytes | None) -> ParsedChunk | None:
        if not self._tool_calls and type(data.get("id")) is str and data["id"]:
            self.identity["id"] = data["id"]
        changed = normalise_envelope(data, self.identity)
        if data.get("usage") is not None:
            self.usage = normalise_usage(data.pop("usage")) or self.usage
            changed = True
        choices = data.get("choices") or []
        sendable = []
        for choice in choices:
            changed |= self._normalise_choice(choice)
            if choice["finish_reason"] is None and choice["index"] not in self._finishes:
                sendable.append(choice)
            elif choice["index"] not in self._finishes and len(choices) == 1 and not self.form.carries(choice):
                self._hold(choice["index"], ParsedChunk(data, None if changed else payload))
                return None
            else:
                changed = True
                self._hold_finish(data, choice)
                if self.form.carries(choice):
                    sendable.append(choice)
        if not sendable:
            self.accumulator.count_extras(data)
            self._extras.update({name: value for name, value in data.items() if name not in ENVELOPE})
            return None
        data["choices"] = sendable
        if self._extras:
            data.update(self._extras | data)
            self._extras = {}
            changed = True
        if not self.has_content:
            self.has_content = any(self.form.carries(choice, role_counts=False) for choice in sendable)
        return ParsedChunk(data, None if changed else payload)

    def _hold(self, index: int, finish: ParsedChunk) -> None:
        if len(self._finishes) >= self.expected_choices:  # an upstream can invent any number of them
            self.accumulator.count_held(finish.data)
        self._finishes[index] = finish

    def _hold_finish(self, data: Json, choice: Json) -> None:
        """Move a choice's finish into a chunk of its own, so that what else it carries can go now."""
        if choice["index"] not in self._finishes:
            finish = {name: value for name, value in choice.items() if name != "logprobs"}
            finish |= self.form.with_text("")
            self._hold(choice["index"], ParsedChunk(data | {"choices": [finish]}))
        else:
            self._amend_finish(choice)
        choice["finish_reason"] = None

    def _amend_finish(self, late: Json) -> None:
        """A filter that runs behind the text gives its verdict after the finish, and so can a last tool call."""
        held = self._finishes[late["index"]]
        finish = held.data["choices"][0]
        if finish["finish_reason"] == "content_filter" and late["finish_reason"] != "content_filter":
            return
        finish.update({name: late[name] for name in _FILTER_FIELDS if late.get(name)})
        if late["finish_reason"] == "content_filter":
            finish.pop("native_finish_reason", None)
            finish.update({name: late[name] for name in ("finish_reason", "native_finish_reason") if name in late})
        self.form.normalise_finish(finish, self._tool_calls[late["index"]].count > 0)
        held.payload = None

    def _normalise_choice(self, choice: Json) -> bool:
        changed = False
        if tagged := self.tagged_reasoning:
            delta = choice["delta"] = choice.get("delta") or {}
            normalise_message(delta)
            tagged.move(delta, is_last=bool(choice.get("finish_reason")))
            self.tagged_reasoning = None if tagged.is_over else tagged
            changed = True
        if self.tool_names and choice.get("delta"):
            tool_names.restore([choice["delta"]], self.tool_names)
            changed = True
        if self.repetition and choice.get(self.form.delta_field) is not None:
            normalise_message(self.form.delta_of(choice))
            self.repetition.cut(choice)
            changed = True
        index = choice.get("index")
        if type(index) is not int or (index and self.expected_choices == 1):
            index = choice["index"] = 0
            changed = True
        is_first = index not in self._tool_calls
        if is_first:
            self._tool_calls[index] = CallNumbering()
        calls = self._tool_calls[index]
        changed |= self.form.normalise_streamed(choice, is_first, calls)
        if self.signed_reasoning:
            changed |= self.signed_reasoning.carry(self.form.delta_of(choice))
        if results := choice.get("content_filter_results"):
            self.is_filtered |= _has_filtered(results)
        if choice.get("finish_reason"):
            changed |= self.form.normalise_finish(choice, calls.count > 0)
            self.is_finishing = True
        elif choice.get("finish_reason", "") is not None:
            choice["finish_reason"] = None
            changed = True
        return changed


def _has_filtered(results: object) -> bool:
    return type(results) is dict and any(type(each) is dict and each.get("filtered") for each in results.values())
