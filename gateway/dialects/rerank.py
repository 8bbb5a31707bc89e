"""Reranking, as Cohere and Jina have it."""

from collections.abc import Callable
from typing import Any

from gateway.core.call import Call
from gateway.core.jsonio import Json
from gateway.dialects.passthrough import PassthroughDialect


class Rerank(PassthroughDialect):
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
