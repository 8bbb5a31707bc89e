"""What differs between the kinds of request. Each kind is one file in gateway/operations/."""

import functools
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, ClassVar

from gateway.core.counts import Counts
from gateway.core.fields import Types
from gateway.core.jsonio import Json
from gateway.core.normalise import normalise_usage
from gateway.core.stream import ChunkStream


class Operation:
    """Checks a kind of request, estimates it, completes its replies, and says what the log keeps of them."""

    path: ClassVar[str]  # of its route in OpenAI's API, after the base URL
    plural: ClassVar[str]  # for messages: "No upstream supports embeddings"
    fields: ClassVar[Mapping[str, Types]]  # the type of each parameter that the gateway knows
    can_stream: ClassVar[bool] = False
    is_billed: ClassVar[bool] = True
    is_turn: ClassVar[bool] = False  # of a conversation, which the log groups
    can_estimate_reply: ClassVar[bool] = False
    needs_recorded_reply: ClassVar[bool] = False  # its reply is withheld where the log cannot take it
    is_passthrough: ClassVar[bool] = False  # it is a `Passthrough`, of gateway/operations/passthrough.py
    streams_bytes: ClassVar[bool] = False  # its answer is not JSON, and is always passed on as it arrives
    # It reaches an upstream that is not private only for a name in that upstream's `models` or `prices`.
    must_be_named: ClassVar[bool] = False

    def check_input(self, body: Json) -> None:
        """Raise `ApiError` unless the model is given something to work on. The parameters' types are checked."""
        raise NotImplementedError

    def conversation(self, body: Json) -> list[Any]:
        """What the log keeps as the request's messages: chat messages, or bare strings."""
        messages: list[Any] = body["messages"]
        return messages

    def features(self, body: Json) -> set[str]:
        """What the request asks for that changes its answer's meaning, so that no upstream may ignore it."""
        return set()

    def estimate_reply(self, body: Json) -> Json:
        """With `can_estimate_reply`: the gateway's own reply, for when no upstream gives one."""
        raise NotImplementedError

    def estimate_prompt_tokens(self, body: Json) -> int:
        raise NotImplementedError

    def estimate_usage(self, body: Json, reply: Json | None = None) -> Json:
        """A reply's `usage` where the upstream counted nothing. Without a reply, that of the prompt alone."""
        raise NotImplementedError

    def likely_prompt_tokens(self, body: Json) -> int:
        """What to reserve for the prompt: the estimate, and a guess at whatever that leaves out."""
        return self.estimate_prompt_tokens(body)

    def likely_answer_tokens(self, body: Json, context_length: int | None = None) -> int:
        """What to reserve for the answer, before its true length is known."""
        return 0

    def count_units(self, body: Json, reply: Json | None = None) -> Counts:
        """What is charged for besides tokens. Without a reply, what the request is likely to come to."""
        return Counts()

    def normalise_usage(self, usage: Any) -> Json | None:
        """The upstream's usage with every required count, or None where it is not worth having."""
        return normalise_usage(usage)

    def normalise_reply(self, reply: Json, model: str, request_id: str, sent: Json, asked: Json) -> list[str]:
        """Complete a whole reply to OpenAI's schema, in place, and return the parameters that it does not honour.

        `sent` is the upstream's request and `asked` the client's. Raises one of `normalise.MALFORMED`.
        """
        raise NotImplementedError

    def open_stream(self, model: str, request_id: str, sent: Json, max_bytes: int) -> ChunkStream:
        raise NotImplementedError

    def logged_reply(self, reply: Json) -> Json:
        """What the log keeps of a reply: the very same object where it keeps all of it."""
        return reply


@functools.cache
def operation_for(kind: str) -> Operation:
    operation: Operation = resolve_name(f"gateway.operations.{kind}:OPERATION")
    return operation
