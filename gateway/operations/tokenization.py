"""A text, and its tokens."""

from typing import Any

from gateway.core.fields import BOOLEAN, STRING, expect
from gateway.core.jsonio import Json
from gateway.core.validate import COMMON_FIELDS
from gateway.operations.passthrough import Passthrough


class Tokenization(Passthrough):
    path = "/tokenize"
    plural = "tokenizing"
    fields = COMMON_FIELDS | dict.fromkeys(("add_special", "parse_special", "with_pieces"), BOOLEAN)
    is_billed = False

    def check_input(self, body: Json) -> None:
        expect(body.get("content"), STRING, "content")

    def conversation(self, body: Json) -> list[Any]:
        return [body["content"]]

    def estimate_prompt_tokens(self, body: Json) -> int:
        return 0

    def read_reply(self, answer: Any, model: str, sent: Json, asked: Json) -> Json:
        if type(answer["tokens"]) is not list:
            raise TypeError("not a list of tokens")
        return {"body": answer, "logged": {"object": "tokenization", "input_tokens": len(answer["tokens"])}}


OPERATION = Tokenization()
