"""Joins a new attempt's answer to what the client has of a broken stream, so that it sees one stream."""

import copy
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from gateway.core.call import Call, stops_of, text_of
from gateway.core.choices import ChoiceForm
from gateway.core.chunks import Chunk, ParsedChunk
from gateway.core.jsonio import Json
from gateway.core.repetition import Repetition
from gateway.core.stream import ChunkStream
from gateway.core.usage import estimate_message_tokens
from gateway.upstreams.exchange import Answer

_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")
_REASONING = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks")
# No dialect shows these unless they are text, which an upstream's need not be.
_TEXT_FIELDS = ("reasoning_content", "reasoning", "refusal")
# A chunk of a stream is one token, unless the chunks are this many times longer than a token is on average.
_BATCHED = 2
_MAX_STOP_LENGTH = 1000  # that is looked for across the splice


class Delivered(NamedTuple):
    """What the client has of an answer."""

    form: ChoiceForm
    identity: Json  # the stream's `id`, `created` and `model`
    said: Json  # as one delta would say it
    tokens: int  # about as many as it took

    @classmethod
    def of(cls, form: ChoiceForm, partial: Json, chunks: int) -> "Delivered":
        """From a partial reply with one choice, which came in this many chunks."""
        choice = copy.deepcopy(partial["choices"][0])
        estimate = estimate_message_tokens(form.as_message(choice))
        form.to_streamed(choice)
        said = {
            name: value
            for name, value in form.delta_of(choice).items()
            if value and name not in ("index", "logprobs") and (type(value) is str or name not in _TEXT_FIELDS)
        }
        identity = {name: partial[name] for name in ("id", "created", "model")}
        return cls(form, identity, said, estimate if estimate > _BATCHED * chunks else chunks)

    @property
    def text(self) -> str:
        text: str = self.said.get(self.form.text_fields[0], "")
        return text

    @property
    def has_shown_text(self) -> bool:
        """False where the client has seen no more than a tool's name."""
        arguments = (call.get("function", {}).get("arguments") for call in self.said.get("tool_calls", ()))
        return any(map(self.said.get, (*self.form.text_fields, "refusal"))) or any(arguments)


def needs_prefill(call: Call) -> bool:
    """Any upstream that completes a prompt can complete a longer one. Not all can continue a message."""
    return call.kind == "chat"


def token_limits(body: Json) -> dict[str, int]:
    return {name: body[name] for name in _TOKEN_LIMITS if type(body.get(name)) is int and body[name] >= 0}


class Splice:
    """The attempt either continues the delivered text, or answers from the start, and has to repeat it."""

    def __init__(self, call: Call, delivered: Delivered, continues: bool, max_bytes: int) -> None:
        form = delivered.form
        # A client's own request could not hold the delivered text, and its events could not be compared with it.
        self.call = replace(call, original=None)
        self.delivered = delivered
        self._continues = continues
        self._prefix_tokens = 0
        self._stream = stream = ChunkStream(form, delivered.identity | {"object": form.chunk_object}, max_bytes)
        choice = {"index": 0, **form.with_text("")}
        form.delta_of(choice).update(copy.deepcopy(delivered.said))
        stream.add({"choices": [choice]})
        stream.ready.clear()
        stream.repetition = Repetition(form, delivered.said)

    def prepare(self, body: Json) -> None:
        """Make an attempt's body ask for the rest of the answer."""
        if not self._continues:
            return
        text = self.delivered.text
        # The upstream writes the end again: it would not see a stop sequence that began before its own answer.
        kept = _append_answer(self.call, body, _without_start_of_stop(text, stops_of(body)))
        self.call.wants_prefill |= needs_prefill(self.call) and bool(kept)
        again = text[len(kept) :]
        self._stream.repetition = Repetition(
            self._stream.form, {self._stream.form.text_fields[0]: again}, may_stop_early=True
        )
        self._prefix_tokens = max(self.delivered.tokens - bool(again), 0)
        body |= {name: max(limit - self._prefix_tokens, 1) for name, limit in token_limits(body).items()}
        if type(body.get("min_tokens")) is int:
            body["min_tokens"] = max(body["min_tokens"] - self._prefix_tokens, 0)

    def join(self, chunks: list[Chunk]) -> list[Chunk]:
        """What is new to the client in the attempt's next chunks. Raises where they differ from what it has."""
        stream = self._stream
        for data in chain.from_iterable(map(_as_data, chunks)):
            data["created"] = self.delivered.identity["created"]
            for choice in data["choices"] if self._continues else ():
                for name in _REASONING:  # thoughts about how to go on have no place in the middle of the text
                    stream.form.delta_of(choice).pop(name, None)
            stream.add(data)
        ready, stream.ready = stream.ready, []
        return [chunk for chunk in ready if any(map(stream.form.carries, chunk.choices()))]

    def conclude(self, answer: Answer) -> Answer:
        """The attempt's answer as the end of the client's."""
        news = self.join(answer.ending)
        self._stream.settle()
        reply = self.reply_so_far(answer.reply["usage"])
        return Answer(reply, news + self._stream.ending(reply["usage"] if self.call.wants_usage_chunk else None))

    def reply_so_far(self, attempts_usage: Json) -> Json:
        return self._stream.accumulator.reply() | {"usage": self._usage_of_one_answer(attempts_usage)}

    def count_chunks(self) -> int:
        # One chunk held all that was delivered.
        return self.delivered.tokens + self._stream.accumulator.content_chunks - 1

    def _usage_of_one_answer(self, usage: Json) -> Json:
        usage = {name: value for name, value in usage.items() if not name.startswith("cost")}  # that of one attempt
        if not self._continues:
            return usage
        # The upstream counted the delivered text, but not the reasoning before it, as a part of its prompt.
        said = self.delivered.said
        thought = len(said.get("reasoning_content") or said.get("reasoning") or "")
        in_prompt = round(self._prefix_tokens * len(self.delivered.text) / (len(self.delivered.text) + thought))
        prompt = max(usage["prompt_tokens"] - in_prompt, 0)
        completion = usage["completion_tokens"] + self._prefix_tokens
        details = {
            name: min(count, prompt)
            for name, count in usage.get("prompt_tokens_details", {}).items()
            if type(count) is int
        }
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return counts | {"prompt_tokens_details": details, "estimated": True}


def _append_answer(call: Call, body: Json, text: str) -> str:
    """Put the start of the answer into an attempt's body, and return the part of it that went in."""
    if not needs_prefill(call):
        body["prompt"] += text
        return text
    kept = text.rstrip()  # some upstreams trim a final message, and some refuse one that is not trimmed
    *earlier, last = body["messages"]
    if last["role"] == "assistant":
        body["messages"] = [*earlier, last | {"content": text_of(last) + kept}]
    elif kept:
        body["messages"] = [*earlier, last, {"role": "assistant", "content": kept}]
    return kept


def _as_data(chunk: Chunk) -> list[Json]:
    return [chunk.data] if isinstance(chunk, ParsedChunk) else [{"choices": [choice]} for choice in chunk.choices()]


def _without_start_of_stop(text: str, stops: list[str]) -> str:
    """The text without a last part that could be the start of a stop sequence."""
    longest = min(max(map(len, stops), default=0), _MAX_STOP_LENGTH)
    for start in range(max(len(text) - longest, 0), len(text)):
        if any(stop.startswith(text[start:]) for stop in stops):
            return text[:start]
    return text
