"""Routes whose reply is passed on in the upstream's own format: what all share, and reranking and images."""

import re
from collections.abc import Callable
from typing import Any, ClassVar

from gateway.core.call import Call
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.core.media import describe_inline
from gateway.core.validate import check_request
from gateway.dialects.base import Dialect

# Shorter base64 could as well be a name or a word.
_INLINE_MEDIA = re.compile(r"data:[\w.+-]{1,60}/[^,]{1,200},|[A-Za-z0-9+/]{256}")
_NAMES = ("model", "user")


class PassthroughDialect(Dialect):
    kind: ClassVar[str]
    # What a model reads as text. The log keeps it, whatever it looks like.
    text_fields: ClassVar[tuple[str, ...]] = ()

    def parse(self, body: Json, callable_models: Callable[[], list[str]]) -> Call:
        check_request(self.kind, body)
        return Call(self.kind, body)

    def reply(self, reply: Json) -> Json | bytes:
        body: Json = reply["body"]
        return body

    def without_media(self, sent: Any) -> Any:
        """Servers take a voice to clone, or an image to start from, under names of their own."""
        try:
            return self._described(sent, is_text=False)
        except RecursionError:
            raise ApiError(400, "The body is nested too deeply") from None

    def _described(self, value: Any, is_text: bool) -> Any:
        if type(value) is dict:
            return {
                name: self._described(each, name in self.text_fields or name in _NAMES) for name, each in value.items()
            }
        if type(value) is list:
            return [self._described(each, is_text) for each in value]
        is_media = type(value) is str and not is_text and _INLINE_MEDIA.match(value)
        return describe_inline(value) if is_media else value


class Rerank(PassthroughDialect):
    """As Cohere and Jina have it."""

    kind = "rerank"
    repeated_fields = ("query", "documents")
    counted_lists = ("query", "documents", "messages")
    text_fields = ("query", "documents", "text")
    has_media = True  # Jina's documents can be images. Those are refused, but a refused request is logged too

    def parse(self, body: Json, callable_models: Callable[[], list[str]]) -> Call:
        if type(body.get("documents")) is list:
            body = body | {"documents": list(map(_as_text, body["documents"]))}
        return super().parse(body, callable_models)


def _as_text(document: Any) -> Any:
    return document["text"] if type(document) is dict and document.keys() == {"text"} else document


class Generations(PassthroughDialect):
    """OpenAI's route for making images."""

    kind = "image_generation"
    repeated_fields = ("prompt",)
    text_fields = ("prompt", "negative_prompt")
    has_media = True
