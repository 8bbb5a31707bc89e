"""Texts, and a vector for each."""

from typing import Any

from gateway.core.errors import invalid
from gateway.core.fields import INTEGER, STRING
from gateway.core.jsonio import Json
from gateway.core.normalise import normalise_usage
from gateway.core.operation import Operation
from gateway.core.validate import COMMON_FIELDS
from gateway.operations.texts import check_texts, count_texts, estimate_texts, readable_texts
from gateway.operations.vectors import conform_vectors


class Embedding(Operation):
    path = "/embeddings"
    plural = "embeddings"
    fields = COMMON_FIELDS | {"dimensions": INTEGER, "encoding_format": STRING}

    def check_input(self, body: Json) -> None:
        if body.get("encoding_format") not in (None, "float", "base64"):
            raise invalid("encoding_format", "must be 'float' or 'base64'")
        check_texts(body.get("input"), "input")
        if not body["input"]:
            raise invalid("input", "must not be empty")

    def conversation(self, body: Json) -> list[Any]:
        return readable_texts(body["input"])

    def estimate_prompt_tokens(self, body: Json) -> int:
        return estimate_texts(body["input"])

    def estimate_usage(self, body: Json, reply: Json | None = None) -> Json:
        tokens = self.estimate_prompt_tokens(body)
        return {"prompt_tokens": tokens, "total_tokens": tokens, "estimated": True}

    def normalise_usage(self, usage: Any) -> Json | None:
        return normalise_usage(usage, has_completion=False)

    def normalise_reply(self, reply: Json, model: str, request_id: str, sent: Json, asked: Json) -> list[str]:
        reply.update(object="list", model=model)
        if len(reply["data"]) != count_texts(sent["input"]):
            raise ValueError("not one vector for each input")
        for position, item in enumerate(reply["data"]):
            if type(item["embedding"]) not in (list, str):
                raise TypeError("an embedding is not a vector")
            item["object"] = "embedding"
            item.setdefault("index", position)
        return conform_vectors(reply["data"], sent.get("dimensions"), asked.get("encoding_format"))

    def logged_reply(self, reply: Json) -> Json:
        return reply | {"data": [{"object": "embedding", "index": item["index"]} for item in reply["data"]]}


OPERATION = Embedding()
