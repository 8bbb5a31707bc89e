"""Reads requests' content as digests. A piece that many requests share is read once."""

from collections.abc import Sequence
from itertools import repeat

from gateway.audit.seal.format import Content, outline_of
from gateway.audit.seal.store import SealStore, StoredBody

_MAX_KNOWN_PIECES = 200_000
_MISSING = bytes(32)


class ContentReader:
    def __init__(self, store: SealStore) -> None:
        self._store = store
        self._digests: dict[int, bytes] = {}

    def read(self, seqs: Sequence[int]) -> dict[int, Content]:
        bodies, replies, details = self._store.contents(seqs)
        wanted: set[int] = set()
        for body in bodies.values():
            wanted.update(body.messages)
            for _, value in body.fields:
                wanted.update(value if isinstance(value, list) else [value])
        if len(self._digests) > _MAX_KNOWN_PIECES:
            self._digests = {}
        self._digests |= self._store.piece_digests(sorted(id for id in wanted if id not in self._digests))
        outlines = {seq: self._outline(body) for seq, body in bodies.items()}
        return {seq: Content(outlines.get(seq), replies.get(seq), details.get(seq, {})) for seq in seqs}

    def _outline(self, body: StoredBody) -> list[object]:
        fields = [
            (name, self._digests_of(value) if isinstance(value, list) else self._digests.get(value, _MISSING))
            for name, value in body.fields
        ]
        return outline_of(fields, self._digests_of(body.messages), body.rest)

    def _digests_of(self, ids: list[int]) -> list[bytes]:
        return list(map(self._digests.get, ids, repeat(_MISSING)))
