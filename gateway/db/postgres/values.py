"""Values on their way to and from PostgreSQL. Outside this folder, they look the same on either engine."""

from datetime import datetime, timedelta
from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Loader
from psycopg.pq import Format
from psycopg.types.numeric import NumericBinaryLoader
from psycopg.types.string import TextBinaryLoader, TextLoader

from gateway.core.jsonio import dumps

_EPOCH = datetime(2000, 1, 1)  # PostgreSQL's


def storable(text: str) -> str:
    """A text column cannot hold NUL, so it has U+2400 there. Content is stored as JSON, which keeps it as an escape."""
    return text.encode().replace(b"\0", "\u2400".encode()).decode()  # `encode` refuses a lone surrogate, as SQLite does


def storable_json(value: Any) -> str:
    """JSON whose strings are `storable`. Escaped backslashes are respelt, so that only a real escape is replaced."""
    encoded = dumps(value)
    if rb"\u0000" in encoded:
        encoded = encoded.replace(rb"\\", rb"\u005c").replace(rb"\u0000", rb"\u2400")
    return encoded.decode()


def as_array(numbers: Any) -> str:
    """A list of numbers, or of lists of them."""
    return dumps(numbers).decode().replace("[", "{").replace("]", "}")


def bound(value: Any) -> Any:
    """Text has no type until the query gives it one, so it serves for a time, a day and an array too."""
    if type(value) is str:
        return storable(value)
    if type(value) in (list, tuple):
        return list(map(storable, value)) if value and type(value[0]) is str else as_array(value)
    return value


class _Timestamp(Loader):
    format = Format.BINARY

    def load(self, data: Buffer) -> str:
        microseconds = int.from_bytes(data, signed=True)
        try:
            return (_EPOCH + timedelta(microseconds=microseconds)).isoformat(" ", "microseconds")
        except OverflowError:  # no gateway wrote it, but `verify` must be able to say so
            return str(microseconds)


class _Boolean(Loader):
    format = Format.BINARY

    def load(self, data: Buffer) -> int:
        return data[0]


class _WholeNumber(NumericBinaryLoader):
    """The sum of integers is a `numeric`."""

    def load(self, data: Buffer) -> Any:
        return int(super().load(data))


ADAPTERS = AdaptersMap(psycopg.adapters)
ADAPTERS.register_loader("timestamptz", _Timestamp)
ADAPTERS.register_loader("bool", _Boolean)
ADAPTERS.register_loader("numeric", _WholeNumber)
ADAPTERS.register_loader("json", TextBinaryLoader)
ADAPTERS.register_loader("json", TextLoader)
ADAPTERS.register_loader("jsonb", TextLoader)
