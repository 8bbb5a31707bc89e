"""The code around a cursor, and what belongs there. It is llama.cpp's request, with `max_tokens` for `n_predict`."""

from typing import Any

from gateway.core.errors import invalid
from gateway.core.fields import ARRAY, INTEGER, OBJECT, STRING, expect, expect_items
from gateway.core.jsonio import Json
from gateway.core.normalise import expect_text
from gateway.core.usage import estimate_tokens
from gateway.core.validate import COMMON_FIELDS
from gateway.operations.completion import OPERATION as COMPLETION
from gateway.operations.passthrough import Passthrough, logged_answer

_OWN_FIELDS = {"input_extra": ARRAY, "n_cmpl": INTEGER, "prompt": STRING, "response_fields": ARRAY}


class Infill(Passthrough):
    path = "/infill"
    plural = "infill"
    fields = COMMON_FIELDS | _OWN_FIELDS

    def check_input(self, body: Json) -> None:
        expect(body.get("input_prefix"), STRING, "input_prefix")
        expect(body.get("input_suffix"), STRING, "input_suffix")
        expect_items(body.get("response_fields") or [], STRING, "response_fields")
        expect_items(body.get("input_extra") or [], OBJECT, "input_extra")
        for position, extra in enumerate(body.get("input_extra") or ()):
            expect(extra.get("text"), STRING, f"input_extra[{position}].text")
        for name in ("n", "n_cmpl"):
            if body.get(name) not in (None, 1):
                raise invalid(name, "must be 1")

    def conversation(self, body: Json) -> list[Any]:
        """In the order of the file: other files, what is before the cursor's line, that line so far, and the rest."""
        extras = [extra["text"] for extra in body.get("input_extra") or ()]
        return [text for text in (*extras, body["input_prefix"], body.get("prompt"), body["input_suffix"]) if text]

    def estimate_prompt_tokens(self, body: Json) -> int:
        return sum(map(estimate_tokens, self.conversation(body)))

    def likely_answer_tokens(self, body: Json, context_length: int | None = None) -> int:
        return COMPLETION.likely_answer_tokens(body, context_length)

    def read_reply(self, answer: Any, model: str, sent: Json, asked: Json) -> Json:
        reason = "length" if answer.get("stop_type") == "limit" else "stop"
        logged = logged_answer("infill", expect_text(answer["content"]), finish_reason=reason)
        usage = {
            "prompt_tokens": answer.get("tokens_evaluated"),
            "completion_tokens": answer.get("tokens_predicted"),
            "cached_tokens": (answer.get("timings") or {}).get("cache_n", answer.get("timings/cache_n")),
        }
        if "model" in answer:
            answer["model"] = model
        if wanted := set(asked.get("response_fields") or ()):
            answer = {name: value for name, value in answer.items() if name in wanted}
        return {"body": answer, "logged": logged, "usage": usage}


OPERATION = Infill()
