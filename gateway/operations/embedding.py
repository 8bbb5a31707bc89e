"""Texts, and a vector for each."""

import base64
import math
import struct
from collections.abc import Sequence
from typing import Any

from gateway.core.errors import invalid
from gateway.core.fields import ARRAY, INTEGER, STRING, expect_filled
from gateway.core.jsonio import Json
from gateway.core.normalise import normalise_usage
from gateway.core.operation import Operation
from gateway.core.validate import COMMON_FIELDS
from gateway.operations.texts import check_texts, count_texts, estimate_texts, readable_texts

_FLOAT_BYTES = 4


class Embedding(Operation):
    path = "/embeddings"
    plural = "embeddings"
    fields = COMMON_FIELDS | {"dimensions": INTEGER, "encoding_format": STRING}

    def check_input(self, body: Json) -> None:
        if body.get("encoding_format") not in (None, "float", "base64"):
            raise invalid("encoding_format", "must be 'float' or 'base64'")
        check_texts(body.get("input"), "input")
        expect_filled(body["input"], STRING + ARRAY, "input")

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


def conform_vectors(items: list[Json], dimensions: int | None, encoding: str | None) -> list[str]:
    """Give `items` the size and encoding that were asked for, since many servers ignore one or both.

    Returns the parameters that could not be honoured. Raises ValueError or TypeError where they are not vectors.
    """
    dropped = []
    try:
        for item in items:
            vector = item["embedding"]
            if dimensions is None and (type(vector) is str) == (encoding == "base64"):
                continue
            numbers = _decode(vector) if type(vector) is str else vector
            if dimensions and len(numbers) > dimensions:
                numbers = _shorten(numbers, dimensions)
            elif dimensions and len(numbers) < dimensions:
                dropped = ["dimensions"]
            item["embedding"] = _encode(numbers) if encoding == "base64" else numbers
            item.pop("encoding_format", None)  # llama.cpp's own note, which may no longer be true
    except (struct.error, OverflowError):
        raise ValueError("not a vector of 32-bit floats") from None
    return dropped


def _shorten(vector: Sequence[float], dimensions: int) -> list[float]:
    """The first numbers, scaled back to length 1, as OpenAI does it."""
    start = vector[:dimensions]
    length = math.hypot(*start) or 1
    return [number / length for number in start]


def _decode(text: str) -> list[float]:
    data = base64.b64decode(text, validate=True)
    return list(struct.unpack(f"<{len(data) // _FLOAT_BYTES}f", data))


def _encode(vector: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


OPERATION = Embedding()
