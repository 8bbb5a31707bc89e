"""Splits a request into pieces that are stored once, since chat clients resend the whole conversation every turn."""

from collections.abc import Iterable
from copy import copy
from hashlib import sha256
from typing import Any

from gateway.audit.conversation import EarlierTurn, earlier_turns
from gateway.audit.history_cache import Encoded, HistoryCache
from gateway.core.encoded_messages import EncodedMessages
from gateway.core.huge_json import ThreadPacer, dumps_in_slices
from gateway.core.jsonio import dumps, loads

Digest = bytes

HEAVY_BYTES = 4 * 2**20  # above this weight, a commit keeps others waiting noticeably
BYTES_PER_PIECE = 2048  # that take as long to write as a new piece's row and its place in the index

_encode = HistoryCache().encode


class Body:
    __slots__ = ("_encoded", "_is_huge", "_texts", "earlier_turns", "fields", "messages", "pieces", "rest", "size")

    def __init__(self, sent: Any, repeated_fields: Iterable[str], is_huge: bool = False) -> None:
        """`sent` is the client's JSON. Each item of a field in `repeated_fields` is a piece, but `tools` is one.

        One that `is_huge` is made, and given its conversation, on a thread.
        """
        self._is_huge = is_huge
        self.pieces: dict[Digest, bytes] = {}
        self.fields: dict[str, Digest | list[Digest]] = {}
        self.messages: list[Digest] = []
        self.earlier_turns: list[EarlierTurn] | None = None  # None unless the request is a turn of a conversation
        self.size = 0
        self._encoded: Encoded | None = None  # of the field `messages`
        self._texts: tuple[list[Any], list[Digest]] = [], []  # of the fields that are texts, and their digests
        if type(sent) is dict:
            sent = sent.copy()
            for name in repeated_fields:
                if sent.get(name):
                    value = sent.pop(name)
                    has_items = type(value) is list and name != "tools" and type(value[0]) in (dict, str)
                    encoded = self._add(items := value if has_items else [value])
                    self.fields[name] = encoded.digests if has_items else encoded.digests[0]
                    if name == "messages" and has_items:
                        self._encoded = encoded
                    elif {str}.issuperset(map(type, items)):
                        self._texts = self._texts[0] + items, self._texts[1] + encoded.digests
        self.rest = dumps_in_slices(sent, ThreadPacer()) if is_huge else dumps(sent)
        self.size += len(self.rest)

    @property
    def weight(self) -> int:
        return self.size + BYTES_PER_PIECE * len(self.pieces)

    def set_conversation(self, messages: list[Any], sent: Any) -> EncodedMessages | None:
        """Note the conversation in the inner form, which often is the very list that the client sent.

        For a long one, returns its encoding.
        """
        (texts, digests), self._texts = self._texts, ([], [])
        if texts and texts == messages:  # as a query and its documents are
            self.messages, self._encoded = digests, None
            return None
        encoded = self._encoded if self._encoded and messages is sent.get("messages") else self._add(messages)
        self.messages, self._encoded = encoded.digests, None
        return EncodedMessages(encoded.snapshots, encoded.encodings) if encoded.snapshots else None

    def set_conversation_if_readable(self, sent: Any) -> None:
        """For a request that was refused as malformed: its messages are searchable all the same."""
        messages = sent.get("messages")
        if type(messages) is list and all(type(message) is dict for message in messages):
            self.set_conversation(messages, sent)

    def rewritten(self, pieces: dict[Digest, bytes], rest: bytes) -> "Body":
        """With other JSON for these pieces and for the rest. It is the same object where that changes nothing."""
        if rest == self.rest and all(piece == self.pieces[digest] for digest, piece in pieces.items()):
            return self
        new = {digest: sha256(pieces[digest]).digest() if digest in pieces else digest for digest in self.pieces}
        body = copy(self)
        body.rest, body._encoded, body._texts = rest, None, ([], [])
        body.pieces = {new[digest]: piece for digest, piece in (self.pieces | pieces).items()}
        body.size = len(rest) + sum(map(len, body.pieces.values()))
        body.messages = [new[digest] for digest in self.messages]
        body.fields = {
            name: [new[digest] for digest in value] if isinstance(value, list) else new[value]
            for name, value in self.fields.items()
        }
        if self.earlier_turns:  # they are looked for in the log, where they were rewritten too
            body.earlier_turns = earlier_turns([loads(body.pieces[digest]) for digest in body.messages])
        return body

    def _add(self, values: list[Any]) -> Encoded:
        encoded = _encode_in_slices(values) if self._is_huge else _encode(values)
        self.pieces.update(zip(encoded.digests, encoded.encodings, strict=True))
        self.size += sum(map(len, encoded.encodings))
        return encoded


def _encode_in_slices(values: list[Any]) -> Encoded:
    encoded, pacer = Encoded([], []), ThreadPacer()
    for value in values:
        encoded.encodings.append(encoding := dumps_in_slices(value, pacer))
        encoded.digests.append(sha256(encoding).digest())
    return encoded
