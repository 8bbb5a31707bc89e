"""Splits a request's fields into those that later requests are likely to repeat, and the rest."""

import secrets
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from gateway.audit.body import Digest
from gateway.core.jsonio import Json, dumps

# These only decide what is remembered as one fragment. Every other field is searched too.
_RESENT = frozenset(("messages", "input", "prompt", "system", "instructions", "tools", "documents", "input_extra"))
_SEED = secrets.randbits(64)


def quick_digests(encodings: Iterable[bytes]) -> list[Digest]:
    """For what the log has not hashed. They stay in this process, and SHA-256 would be most of a guard's cost."""
    return list(map(xxh3_128_digest, encodings, repeat(_SEED)))


class Fragment(NamedTuple):
    """A part of a request that is likely to come again, such as a message."""

    value: object
    digest: Digest | None  # None, like the size, for a value that JSON cannot hold
    size: int | None

    @classmethod
    def of(cls, value: object) -> "Fragment":
        try:
            encoded = dumps(value)
        except (TypeError, UnicodeEncodeError):
            return cls(value, None, None)
        return cls(value, quick_digests([encoded])[0], len(encoded))


class Field(NamedTuple):
    name: str | None  # None for the rest, which also holds the names of all fields
    fragments: list[Any]


def fields_of(body: Json) -> Iterator[Field]:
    """A field is split as the record's `Body` splits it."""
    rest = dict.fromkeys(body)
    for name, value in body.items():
        if name in _RESENT and value:
            has_items = type(value) is list and name != "tools" and type(value[0]) in (dict, str)
            yield Field(name, value if has_items else [value])
        elif name != "seed" or type(value) is not int:  # a random seed can pass for a card's number
            rest[name] = value
    yield Field(None, [rest])
