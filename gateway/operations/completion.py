"""A raw prompt, and the text that follows it."""

from typing import Any

from gateway.core.choices import TEXT
from gateway.core.fields import BOOLEAN, INTEGER, STRING
from gateway.core.jsonio import Json
from gateway.core.validate import COMMON_FIELDS
from gateway.operations.generation import Generation
from gateway.operations.texts import check_texts, count_texts, estimate_texts, readable_texts


class Completion(Generation):
    path = "/completions"
    plural = "completions"
    fields = COMMON_FIELDS | {"best_of": INTEGER, "echo": BOOLEAN, "logprobs": INTEGER, "suffix": STRING}
    form = TEXT
    id_prefix = "cmpl"

    def check_input(self, body: Json) -> None:
        check_texts(body.get("prompt"), "prompt")

    def conversation(self, body: Json) -> list[Any]:
        return readable_texts(body["prompt"])

    def estimate_prompt_tokens(self, body: Json) -> int:
        return estimate_texts(body["prompt"])

    def likely_prompt_tokens(self, body: Json) -> int:
        suffixes = estimate_texts(body.get("suffix") or "") * count_texts(body["prompt"])
        return self.estimate_prompt_tokens(body) + suffixes

    def count_choices(self, body: Json) -> int:
        return super().count_choices(body) * count_texts(body["prompt"])


OPERATION = Completion()
