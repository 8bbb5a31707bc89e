"""Values on their way to and from PostgreSQL. Outside this folder, they look the same whichever store they are in."""

from collections.abc import Iterable
from datetime import UTC, date, datetime
from typing import Any

import asyncpg

from gateway.core.jsonio import Json, dumps


def storable(text: str) -> str:
    """A text column cannot hold NUL, so it has U+2400 there. Content is stored as JSON, which keeps it as an escape."""
    return text.encode().replace(b"\0", "\u2400".encode()).decode()  # `encode` refuses a lone surrogate, as SQLite does


def storable_json(value: Any) -> str:
    """JSON whose strings are `storable`. Escaped backslashes are respelt, so that only a real escape is replaced."""
    encoded = dumps(value)
    if rb"\u0000" in encoded:
        encoded = encoded.replace(rb"\\", rb"\u005c").replace(rb"\u0000", rb"\u2400")
    return encoded.decode()


def moment(timestamp: str) -> datetime:
    return datetime.fromisoformat(timestamp).replace(tzinfo=UTC)


def first_day(day_or_month: str) -> date:
    return date.fromisoformat(f"{day_or_month}-01"[:10])


def as_timestamp(time: datetime) -> str:
    return time.replace(tzinfo=None).isoformat(" ", "microseconds")


def objects(rows: Iterable[asyncpg.Record]) -> list[Json]:
    return [{name: _plain(value) for name, value in row.items()} for row in rows]


def _plain(value: Any) -> Any:
    if type(value) is datetime:
        return as_timestamp(value)
    return int(value) if type(value) is bool else value
