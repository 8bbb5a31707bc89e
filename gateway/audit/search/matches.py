"""Says where in a request a search's text is, and in which words."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from gateway.audit.layout import layouts
from gateway.audit.search.folding import fold, spans
from gateway.audit.search.tables import documents
from gateway.audit.search.texts import Kind, Stored, clue_of, texts_of
from gateway.db.connection import Connection

Where = Literal["message", "reply", "error", "id", "request"]

_CONTEXT_CHARACTERS = 60
_OWN_PLACES: dict[Kind, Where] = {"reply": "reply", "error": "error", "id": "id", "rest": "request"}


class Match(NamedTuple):
    where: Where  # "request" is anywhere else in what the client sent, such as a part that translation dropped
    position: int | None  # of the message
    # In the original spelling, with each run of white space as one space, and an ellipsis where the text goes on.
    before: str
    words: str
    after: str

    @property
    def place(self) -> str:
        """For people, who count messages from 1."""
        return self.where if self.position is None else f"message {self.position + 1}"


_Snippet = tuple[str, str, str]


def find_matches(db: Connection, request_ids: Sequence[str], text: str) -> dict[str, Match]:
    """By its id, one for each request that contains `text`: its last such message, or else the first other place."""
    found: dict[int, Match] = {}
    with db.snapshot(by_index=True):
        ids = dict(db.rows("SELECT seq, id FROM request WHERE id IN :ids", ids=request_ids))
        bodies = layouts(db, list(ids))
        in_piece = _snippets(db, "piece", sorted(set().union(*(layout.pieces for layout in bodies.values()))), text)
        for request, layout in bodies.items():
            if positions := [position for position, piece in enumerate(layout.messages) if piece in in_piece]:
                found[request] = Match("message", positions[-1], *in_piece[layout.messages[positions[-1]]])
        for kind, where in _OWN_PLACES.items():
            snippets = _snippets(db, kind, [request for request in ids if request not in found], text)
            found |= {request: Match(where, None, *snippet) for request, snippet in snippets.items()}
    for request, layout in bodies.items():
        if request not in found and (others := [piece for piece in layout.pieces if piece in in_piece]):
            found[request] = Match("request", None, *in_piece[others[0]])
    return {ids[request]: match for request, match in found.items()}


def _snippets(db: Connection, kind: Kind, ids: list[int], wanted: str) -> dict[int, _Snippet]:
    found: dict[int, _Snippet] = {}
    for id, stored in documents(db, kind, ids, clue_of(fold(wanted))):
        if id not in found and (snippet := _snippet(stored, wanted)):
            found[id] = snippet
    return found


def _snippet(stored: Stored, wanted: str) -> _Snippet | None:
    for text in texts_of(stored):
        for start, end in spans(text, wanted):
            first, last = max(0, start - _CONTEXT_CHARACTERS), end + _CONTEXT_CHARACTERS
            before = ("…" if first else "") + text[first:start]
            after = text[end:last] + ("…" if last < len(text) else "")
            return _on_one_line(before), _on_one_line(text[start:end]), _on_one_line(after)
    return None


def _on_one_line(text: str) -> str:
    return re.sub(r"\s+", " ", text)
