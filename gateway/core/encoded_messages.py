"""Spares a long conversation a second encoding: what the record has encoded is copied into the upstream's request."""

from itertools import chain
from typing import Any

from gateway.core.jsonio import Json, verbatim

_IMMUTABLE = frozenset((str, type(None)))


class EncodedMessages:
    """An encoding is reused only for a message that still equals what was encoded, so no edit can get lost."""

    __slots__ = ("_copies", "_encodings")

    def __init__(self, messages: list[Json], encodings: list[bytes]) -> None:
        self._copies = list(map(dict.copy, messages))
        self._encodings = encodings

    def reuse_in(self, messages: list[Any]) -> list[Any]:
        """A list that encodes to the same JSON as `messages`."""
        if messages != self._copies:
            return messages
        # The copies are shallow, so they vouch only for messages that hold no list or object.
        if _IMMUTABLE.issuperset(map(type, chain.from_iterable(map(dict.values, messages)))):
            return list(map(verbatim, self._encodings))
        return [
            verbatim(encoding) if _IMMUTABLE.issuperset(map(type, message.values())) else message
            for message, encoding in zip(messages, self._encodings, strict=True)
        ]
