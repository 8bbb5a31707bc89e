"""The input of a completion or an embedding: one text, a list of texts, or token ids in place of either."""

from typing import Any

from gateway.core.fields import ARRAY, INTEGER, STRING, expect, expect_filled, expect_items
from gateway.core.usage import estimate_tokens


def check_texts(given: Any, param: str) -> None:
    if type(expect(given, STRING + ARRAY, param)) is list:
        expect_filled(given, ARRAY, param)
        expect_items(given, STRING if type(given[0]) is str else INTEGER + ARRAY, param)


def count_texts(given: str | list[Any]) -> int:
    return 1 if type(given) is str or type(given[0]) is int else len(given)


def readable_texts(given: str | list[Any]) -> list[str]:
    return [given] if isinstance(given, str) else [item for item in given if isinstance(item, str)]


def estimate_texts(given: str | list[Any]) -> int:
    if isinstance(given, str):
        return estimate_tokens(given)
    if given and type(given[0]) is int:
        return len(given)
    return sum(len(item) if type(item) is list else estimate_tokens(str(item)) for item in given)
