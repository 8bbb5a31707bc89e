"""A conversation, and the assistant's next message."""

from typing import Any

from gateway.core.choices import MESSAGE
from gateway.core.errors import invalid
from gateway.core.fields import ARRAY, BOOLEAN, expect
from gateway.core.jsonio import Json, dumps
from gateway.core.usage import estimate_conversation_tokens, estimate_tokens
from gateway.core.validate import COMMON_FIELDS
from gateway.operations.generation import Generation

_TOKENS_PER_MESSAGE = 4  # the role and the template's markers


class Chat(Generation):
    path = "/chat/completions"
    plural = "chat"
    fields = COMMON_FIELDS | {"logprobs": BOOLEAN}
    form = MESSAGE
    id_prefix = "chatcmpl"

    def check_input(self, body: Json) -> None:
        if not expect(body.get("messages"), ARRAY, "messages"):
            raise invalid("messages", "must not be empty")

    def conversation(self, body: Json) -> list[Any]:
        messages: list[Any] = body["messages"]
        return messages

    def estimate_prompt_tokens(self, body: Json) -> int:
        tools = estimate_tokens(dumps(body["tools"]).decode()) if body.get("tools") else 0
        return tools + estimate_conversation_tokens(body["messages"]) + _TOKENS_PER_MESSAGE * len(body["messages"])


OPERATION = Chat()
