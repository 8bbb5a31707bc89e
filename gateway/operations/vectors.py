"""Gives vectors the size and encoding that were asked for, since many servers ignore one or both."""

import base64
import math
import struct
from collections.abc import Sequence

from gateway.core.jsonio import Json

_FLOAT_BYTES = 4


def conform_vectors(items: list[Json], dimensions: int | None, encoding: str | None) -> list[str]:
    """Change `items` in place, and return the parameters that could not be honoured.

    Raises ValueError or TypeError where they are not vectors.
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
