"""Splits a request into pieces that are stored once, since chat clients resend the whole conversation every turn."""

from collections.abc import Iterable
from hashlib import sha256
from operator import methodcaller
from typing import Any

from gateway.audit.conversation import EarlierTurn
from gateway.core.jsonio import dumps

Digest = bytes

_digest_of = methodcaller("digest")


class Body:
    __slots__ = ("earlier_turns", "fields", "messages", "pieces", "rest", "size")

    def __init__(self, sent: Any, repeated_fields: Iterable[str]) -> None:
        """`sent` is the client's JSON. Each item of a field in `repeated_fields` is a piece, but `tools` is one."""
        self.pieces: dict[Digest, bytes] = {}
        self.fields: dict[str, Digest | list[Digest]] = {}
        self.messages: list[Digest] = []
        self.earlier_turns: list[EarlierTurn] | None = None  # None unless the request is a turn of a conversation
        self.size = 0
        if type(sent) is dict:
            sent = sent.copy()
            for name in repeated_fields:
                if sent.get(name):
                    value = sent.pop(name)
                    has_items = type(value) is list and name != "tools" and type(value[0]) in (dict, str)
                    self.fields[name] = self._add(value) if has_items else self._add([value])[0]
        self.rest = dumps(sent)
        self.size += len(self.rest)

    def set_conversation(self, messages: list[Any], sent: Any) -> None:
        """Note the conversation in the inner form, which often is the very list that the client sent."""
        known = self.fields.get("messages")
        self.messages = known if type(known) is list and messages is sent.get("messages") else self._add(messages)

    def set_conversation_if_readable(self, sent: Any) -> None:
        """For a request that was refused as malformed: its messages are searchable all the same."""
        messages = sent.get("messages")
        if type(messages) is list and all(type(message) is dict for message in messages):
            self.set_conversation(messages, sent)

    def encoded_messages(self) -> list[bytes]:
        return list(map(self.pieces.__getitem__, self.messages))

    def _add(self, values: list[Any]) -> list[Digest]:
        encoded = list(map(dumps, values))
        digests = list(map(_digest_of, map(sha256, encoded)))
        self.pieces.update(zip(digests, encoded, strict=True))
        self.size += sum(map(len, encoded))
        return digests
