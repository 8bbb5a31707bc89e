"""A description, and images of it."""

from typing import Any

from gateway.core.counts import Counts
from gateway.core.errors import ApiError, invalid
from gateway.core.fields import STRING, expect_filled
from gateway.core.jsonio import Json
from gateway.core.media import UNKNOWN_TYPE, as_part, describe_inline
from gateway.core.normalise import expect_text
from gateway.core.usage import estimate_tokens
from gateway.core.validate import COMMON_FIELDS
from gateway.operations.passthrough import Passthrough, logged_answer

MAX_IMAGES = 100
_RESERVED_TOKENS_PER_IMAGE = 4000
_TYPE_BY_BASE64_START = {"iVBORw0KGg": "image/png", "/9j/": "image/jpeg", "UklGR": "image/webp"}


class ImageGeneration(Passthrough):
    path = "/images/generations"
    plural = "image generation"
    fields = COMMON_FIELDS | {"response_format": STRING, "size": STRING, "quality": STRING}
    must_be_named = True

    def check_input(self, body: Json) -> None:
        expect_filled(body.get("prompt"), STRING, "prompt")
        if _count(body) > MAX_IMAGES:
            raise invalid("n", f"must be at most {MAX_IMAGES}")
        if body.get("stream"):
            raise ApiError(400, "Images cannot be streamed: leave out 'stream'", "unsupported_feature", param="stream")

    def conversation(self, body: Json) -> list[Any]:
        return [body["prompt"]]

    def estimate_prompt_tokens(self, body: Json) -> int:
        return estimate_tokens(body["prompt"])

    def likely_answer_tokens(self, body: Json, context_length: int | None = None) -> int:
        return _count(body) * _RESERVED_TOKENS_PER_IMAGE

    def count_units(self, body: Json, reply: Json | None = None) -> Counts:
        return Counts(images=len(reply["body"]["data"]) if reply else _count(body))

    def read_reply(self, answer: Any, model: str, sent: Json, asked: Json) -> Json:
        if not 0 < len(answer["data"]) <= MAX_IMAGES:
            raise ValueError("no images")
        logged = logged_answer("image_generation", *map(_logged_parts, answer["data"]))
        return {"body": answer, "logged": logged, "usage": answer.get("usage")}

    def normalise_reply(self, reply: Json, model: str, request_id: str, sent: Json, asked: Json) -> list[str]:
        return ["n"] if len(reply["body"]["data"]) < _count(sent) else []


def _count(body: Json) -> int:
    return int(body.get("n") or 1)


def _logged_parts(image: Json) -> list[Json]:
    source = expect_text(image.get("b64_json") or image["url"])
    if image.get("b64_json") or source.startswith("data:"):
        types = (kind for start, kind in _TYPE_BY_BASE64_START.items() if source.startswith(start))
        description = describe_inline(source, next(types, UNKNOWN_TYPE))
    else:
        description = {"url": source[:2000].partition("?")[0]}  # the query is what lets anyone fetch it
    revised = image.get("revised_prompt")
    texts = [{"type": "text", "text": revised}] if revised and type(revised) is str else []
    return [*texts, as_part("image", description)]


OPERATION = ImageGeneration()
