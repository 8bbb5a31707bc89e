"""Spares a long conversation a second encoding: what the record has encoded is copied into the upstream's request."""

from collections.abc import Iterable
from itertools import chain, compress, count
from operator import eq, not_
from typing import Any

from gateway.core.jsonio import verbatim

_IMMUTABLE = frozenset((str, type(None)))
_UNEQUAL = object()


def snapshots_of(messages: list[Any]) -> list[Any]:
    """For each message, a value by which `changed_places` tells whether its JSON is still the same.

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


def changed_places(messages: list[Any], snapshots: list[Any]) -> list[int]:
    """Where the JSON may differ, as far as both lists go. Equal dicts can have their keys in another order."""
    are_equal = list(map(eq, messages, snapshots))
    if _keys_of(compress(messages, are_equal)) != _keys_of(compress(snapshots, are_equal)):
        return list(range(len(are_equal)))
    return list(compress(count(), map(not_, are_equal)))


def _keys_of(messages: Iterable[Any]) -> list[str]:
    return list(chain.from_iterable(messages))


class EncodedMessages:
    """An encoding is reused only for a message that still equals what was encoded, so no edit can get lost."""

    __slots__ = ("_encodings", "_snapshots")

    def __init__(self, snapshots: list[Any], encodings: list[bytes]) -> None:
        self._snapshots = snapshots
        self._encodings = encodings

    def reuse_in(self, messages: list[Any]) -> list[Any]:
        """A list that encodes to the same JSON as `messages`."""
        if len(messages) != len(self._snapshots):
            return messages
        reused: list[Any] = list(map(verbatim, self._encodings))
        for place in changed_places(messages, self._snapshots):
            reused[place] = messages[place]
        return reused
