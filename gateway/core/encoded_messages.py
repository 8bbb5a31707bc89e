"""Spares a long conversation a second encoding: what the record has encoded is copied into the upstream's request."""

from itertools import chain
from typing import Any

from gateway.core.jsonio import verbatim

_IMMUTABLE = frozenset((str, type(None)))
_UNEQUAL = object()


def snapshots_of(messages: list[Any]) -> list[Any]:
    """For each message, a value that it equals only for as long as its JSON stays the same.

    A shallow copy can vouch only for a message that holds no list or object, nor a number, since 1 equals true.
    """
    if {dict}.issuperset(map(type, messages)):
        values = chain.from_iterable(map(dict.values, messages))
        if _IMMUTABLE.issuperset(map(type, values)):
            return list(map(dict.copy, messages))
    return [
        message.copy() if type(message) is dict and _IMMUTABLE.issuperset(map(type, message.values())) else _UNEQUAL
        for message in messages
    ]


class EncodedMessages:
    """An encoding is reused only for a message that still equals what was encoded, so no edit can get lost."""

    __slots__ = ("_encodings", "_snapshots")

    def __init__(self, snapshots: list[Any], encodings: list[bytes]) -> None:
        self._snapshots = snapshots
        self._encodings = encodings

    def reuse_in(self, messages: list[Any]) -> list[Any]:
        """A list that encodes to the same JSON as `messages`."""
        if messages == self._snapshots:
            return list(map(verbatim, self._encodings))
        if len(messages) != len(self._snapshots):
            return messages
        return [
            verbatim(encoding) if message == snapshot else message
            for message, snapshot, encoding in zip(messages, self._snapshots, self._encodings, strict=True)
        ]
