"""A conversation, and the assistant's next message."""

from gateway.core.choices import MESSAGE
from gateway.core.fields import ARRAY, BOOLEAN, expect_filled
from gateway.core.jsonio import Json
from gateway.core.usage import estimate_conversation_tokens, estimate_json_tokens
from gateway.core.validate import COMMON_FIELDS
from gateway.operations.generation import Generation

_TOKENS_PER_MESSAGE = 4  # the role and the template's markers
_RESERVED_PER_ATTACHMENT = 1600  # an image, a sound or a file, whose size in bytes says little


class Chat(Generation):
    path = "/chat/completions"
    plural = "chat"
    fields = COMMON_FIELDS | {"logprobs": BOOLEAN}
    is_turn = True
    form = MESSAGE
    id_prefix = "chatcmpl"

    def check_input(self, body: Json) -> None:
        expect_filled(body.get("messages"), ARRAY, "messages")

    def estimate_prompt_tokens(self, body: Json) -> int:
        return _prompt_tokens(body, tokens_per_attachment=0)

    def likely_prompt_tokens(self, body: Json) -> int:
        schemas = estimate_json_tokens(body.get("functions")) + estimate_json_tokens(body.get("response_format"))
        return schemas + _prompt_tokens(body, _RESERVED_PER_ATTACHMENT)


def _prompt_tokens(body: Json, tokens_per_attachment: int) -> int:
    messages = body["messages"]
    tools = estimate_json_tokens(body["tools"]) if "tools" in body else 0
    return tools + estimate_conversation_tokens(messages, tokens_per_attachment) + _TOKENS_PER_MESSAGE * len(messages)


OPERATION = Chat()
