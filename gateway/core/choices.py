"""The two forms of a reply's choice: a chat's message, which streams as deltas, and a completion's text."""

from typing import ClassVar

from gateway.core.jsonio import Json
from gateway.core.normalise import complete_tool_call, normalise_finish_reason, normalise_message
from gateway.core.tool_calls import CallNumbering


class ChoiceForm:
    """Methods that normalise work in place, and raise one of `normalise.MALFORMED` for a value of the wrong type."""

    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    delta_field: ClassVar[str]  # the field of a streamed choice that holds what is said
    text_fields: ClassVar[tuple[str, ...]]

    def delta_of(self, choice: Json) -> Json:
        """The object of a streamed choice that holds its `text_fields`."""
        raise NotImplementedError

    def with_text(self, text: str, field: str | None = None) -> Json:
        """The fields of a streamed choice that says `text`: as its answer, or else in `field`."""
        raise NotImplementedError

    def carries(self, choice: Json, role_counts: bool = True) -> bool:
        """Whether a streamed choice says anything."""
        raise NotImplementedError

    def normalise_streamed(self, choice: Json, is_first: bool, calls: CallNumbering) -> bool:
        """Normalise a streamed choice, but for its finish reason, and say whether it changed."""
        raise NotImplementedError

    def normalise_finish(self, choice: Json, called_tools: bool) -> bool:
        return normalise_finish_reason(choice, called_tools)

    def normalise_whole(self, choice: Json) -> None:
        raise NotImplementedError

    def to_whole(self, choice: Json) -> None:
        """Turn the sum of a choice's deltas into a whole choice."""

    def to_streamed(self, choice: Json) -> None:
        """Turn a whole choice into a streamed one."""

    def as_message(self, choice: Json) -> Json:
        """What a whole choice says, as a chat message."""
        raise NotImplementedError

    def _finish_whole(self, choice: Json, called_tools: bool) -> None:
        choice.setdefault("logprobs", None)
        # A whole body cannot have been cut, so a missing reason is only an omission.
        choice["finish_reason"] = choice.get("finish_reason") or ("tool_calls" if called_tools else "stop")
        self.normalise_finish(choice, called_tools)


class _Message(ChoiceForm):
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    delta_field = "delta"
    text_fields = ("content", "reasoning_content", "reasoning")

    def delta_of(self, choice: Json) -> Json:
        delta: Json = choice["delta"]
        return delta

    def with_text(self, text: str, field: str | None = None) -> Json:
        return {"delta": {field or "content": text} if text else {}}

    def carries(self, choice: Json, role_counts: bool = True) -> bool:
        return any(value for name, value in choice["delta"].items() if role_counts or name != "role")

    def normalise_streamed(self, choice: Json, is_first: bool, calls: CallNumbering) -> bool:
        changed = choice.get("delta") is None
        delta: Json = choice.get("delta") or {}
        choice["delta"] = delta
        changed |= normalise_message(delta)
        if is_first and delta.get("role") != "assistant":
            delta["role"] = "assistant"
            changed = True
        elif not is_first and "role" in delta:
            del delta["role"]  # the SDKs' stream helpers would join the repeats
            changed = True
        for tool_call in delta.get("tool_calls", ()):
            changed |= calls.number(tool_call)
        return _normalise_logprobs(choice) or changed

    def normalise_whole(self, choice: Json) -> None:
        if choice.get("message") is None and choice.get("finish_reason") not in (None, "stop"):
            choice["message"] = {}  # a filter has left nothing
        message = choice["message"]
        normalise_message(message)
        message["role"] = "assistant"
        message.setdefault("content", None)
        message.setdefault("refusal", None)
        for tool_call in message.get("tool_calls", ()):
            complete_tool_call(tool_call)
        _normalise_logprobs(choice)
        self._finish_whole(choice, called_tools=bool(message.get("tool_calls")))

    def to_whole(self, choice: Json) -> None:
        message = choice["message"] = {"role": "assistant", "content": None, "refusal": None}
        message.update(choice.pop("delta"))
        if message.get("tool_calls") and not message["content"]:
            message["content"] = None

    def to_streamed(self, choice: Json) -> None:
        delta = choice["delta"] = choice.pop("message")
        for index, tool_call in enumerate(delta.get("tool_calls", ())):
            tool_call["index"] = index

    def as_message(self, choice: Json) -> Json:
        message: Json = choice["message"]
        return message


class _Text(ChoiceForm):
    reply_object = chunk_object = "text_completion"
    delta_field = "text"
    text_fields = ("text",)

    def delta_of(self, choice: Json) -> Json:
        return choice

    def with_text(self, text: str, field: str | None = None) -> Json:
        return {"text": text}

    def carries(self, choice: Json, role_counts: bool = True) -> bool:
        return bool(choice["text"])

    def normalise_streamed(self, choice: Json, is_first: bool, calls: CallNumbering) -> bool:
        if type(choice.get("text")) is str:
            return choice.get("logprobs") is not None
        if choice.get("text"):
            raise TypeError("the text is not a string")
        choice["text"] = ""
        return True

    def normalise_finish(self, choice: Json, called_tools: bool) -> bool:
        changed = super().normalise_finish(choice, called_tools)
        if choice["finish_reason"] in ("tool_calls", "function_call"):
            choice["finish_reason"] = "stop"
            return True
        return changed

    def normalise_whole(self, choice: Json) -> None:
        if type(choice["text"]) is not str:
            raise TypeError("the text is not a string")
        self._finish_whole(choice, called_tools=False)

    def as_message(self, choice: Json) -> Json:
        return {"role": "assistant", "content": choice.get("text")}


MESSAGE = _Message()
TEXT = _Text()


def _normalise_logprobs(choice: Json) -> bool:
    logprobs = choice.get("logprobs")
    if logprobs is None:
        return False
    logprobs.setdefault("refusal", None)
    for token in logprobs.setdefault("content", None) or ():
        token["top_logprobs"] = token.get("top_logprobs") or []
        for entry in (token, *token["top_logprobs"]):
            entry.setdefault("bytes", None)
            if entry.get("logprob") is None:
                entry["logprob"] = -9999.0  # OpenAI's value for "very unlikely"; JSON has no -Infinity
    return True
