"""A chat request, and how many tokens its prompt has. The reply is `{"input_tokens": …}`."""

from typing import Any

from gateway.core.jsonio import Json
from gateway.core.normalise import is_count
from gateway.core.operation import Operation
from gateway.operations.chat import OPERATION as CHAT


class TokenCount(Operation):
    plural = "counting tokens"
    fields = CHAT.fields
    is_billed = False
    can_estimate_reply = True

    def check_input(self, body: Json) -> None:
        CHAT.check_input(body)

    def estimate_reply(self, body: Json) -> Json:
        return {"input_tokens": CHAT.likely_prompt_tokens(body)}

    def estimate_usage(self, body: Json, reply: Json | None = None) -> Json:
        return {"prompt_tokens": 0, "total_tokens": 0}

    def normalise_usage(self, usage: Any) -> Json | None:
        return None

    def normalise_reply(self, reply: Json, model: str, request_id: str, sent: Json, asked: Json) -> list[str]:
        if not is_count(reply["input_tokens"]):
            raise TypeError("the count is not a number")
        return []


OPERATION = TokenCount()
