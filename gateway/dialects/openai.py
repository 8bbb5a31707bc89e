"""OpenAI's chat, completion and embedding routes. They are the inner form, so there is nothing to translate."""

from collections.abc import Callable
from typing import ClassVar

from gateway.core.call import Call
from gateway.core.jsonio import Json
from gateway.core.sse import DONE
from gateway.core.validate import check_request
from gateway.dialects.base import Dialect


class _OpenAi(Dialect):
    kind: ClassVar[str]

    def parse(self, body: Json, callable_models: Callable[[], list[str]]) -> Call:
        check_request(self.kind, body)
        return Call(self.kind, body)

    def stream_end(self, reply: Json) -> bytes:
        return DONE


class ChatCompletions(_OpenAi):
    kind = "chat"
    repeated_fields = ("messages", "tools")

    def parse(self, body: Json, callable_models: Callable[[], list[str]]) -> Call:
        call = super().parse(body, callable_models)
        # OpenAI answers a final assistant message with a new one. To have it continued, clients use vLLM's flag or
        # Mistral's.
        last = body["messages"][-1]
        is_asked = body.get("continue_final_message") is True or last.get("prefix") is True
        call.wants_prefill = is_asked and last["role"] == "assistant"
        return call


class Completions(_OpenAi):
    kind = "completion"
    repeated_fields = ("prompt",)


class Embeddings(_OpenAi):
    kind = "embedding"
    repeated_fields = ("input",)
