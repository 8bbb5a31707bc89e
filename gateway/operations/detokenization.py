"""Tokens, and their text."""

from typing import Any

from gateway.core.fields import ARRAY, INTEGER, expect, expect_items
from gateway.core.jsonio import Json
from gateway.core.normalise import expect_text
from gateway.core.validate import COMMON_FIELDS
from gateway.operations.passthrough import Passthrough, logged_answer


class Detokenization(Passthrough):
    path = "/detokenize"
    plural = "detokenizing"
    fields = COMMON_FIELDS
    is_billed = False

    def check_input(self, body: Json) -> None:
        expect_items(expect(body.get("tokens"), ARRAY, "tokens"), INTEGER, "tokens")

    def conversation(self, body: Json) -> list[Any]:
        return []

    def estimate_prompt_tokens(self, body: Json) -> int:
        return 0

    def read_reply(self, answer: Any, model: str, sent: Json, asked: Json) -> Json:
        return {"body": answer, "logged": logged_answer("detokenization", expect_text(answer["content"]))}


OPERATION = Detokenization()
