"""Queries are written once, as coroutines. On a blocking connection, they run without an event loop."""

from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


def result(read: Awaitable[T]) -> T:
    """A blocking reader never suspends, so its first step is its last. Importing asyncio would slow every command."""
    try:
        next(read.__await__())
    except StopIteration as finished:
        value: T = finished.value
        return value
    raise RuntimeError("A blocking reader suspended")
