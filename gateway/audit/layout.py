"""Reads which pieces a stored request is made of.

A *piece* is a message, a prompt or a list of tools. It is stored once, however many requests send it. The table `body`
lists a request's pieces as JSON in SQLite, and as places in one array in PostgreSQL.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import msgspec

from gateway.core.jsonio import dumps, loads
from gateway.db.connection import LARGEST, ByEngine, Connection

Piece = TypeVar("Piece", bytes, int)  # its digest, or its id

# To follow `body` in a FROM clause: a row for each piece that it names, as `item.atom`.
EACH_PIECE = ByEngine(
    sqlite="json_tree('[' || fields || ',' || messages || ']') AS item",
    postgres="unnest(pieces) AS item (atom)",
)
_LAYOUTS = ByEngine(
    # Any column can be made to hold bytes.
    sqlite="""
        SELECT request, iif(typeof(fields) = 'text', fields, ''), iif(typeof(messages) = 'text', messages, ''), 0, 0
        FROM body WHERE request IN :seqs
    """,
    postgres="""
        SELECT request, fields::text, pieces::text, first_message, last_message FROM body WHERE request IN :seqs
    """,
)

_PieceId = Annotated[int, msgspec.Meta(ge=0, le=LARGEST)]
_read_fields = msgspec.json.Decoder(dict[str, _PieceId | list[_PieceId]]).decode
_read_ids = msgspec.json.Decoder(list[_PieceId]).decode


class Layout(NamedTuple):
    fields: dict[str, int | list[int]]  # the request's fields that are made of pieces
    messages: list[int]  # the conversation in OpenAI's format, whatever the dialect

    @property
    def pieces(self) -> list[int]:
        """All of them."""
        pieces = self.messages.copy()
        for value in self.fields.values():
            if value != self.messages:
                pieces += value if isinstance(value, list) else [value]
        return pieces


UNREADABLE = Layout({}, [])


class ArrayLayout(NamedTuple, Generic[Piece]):
    """PostgreSQL's columns. Places count from 1."""

    pieces: list[Piece]
    fields: list[list[Any]]
    first_message: int
    last_message: int


def layouts(db: Connection, seqs: Sequence[int]) -> dict[int, Layout]:
    """Of those requests that have content. One that no gateway can have written is UNREADABLE."""
    found = {}
    for seq, fields, ids, first, last in db.many_rows(5, _LAYOUTS, seqs=seqs):
        try:
            found[seq] = _from_json(fields, ids) if db.engine == "sqlite" else _from_array(fields, ids, first, last)
        except (msgspec.MsgspecError, TypeError, ValueError):
            found[seq] = UNREADABLE
    return found


def piece_sizes(db: Connection, ids: Sequence[int]) -> dict[int, int]:
    rows = db.many_rows(2, "SELECT id, octet_length(json) FROM piece WHERE id IN :ids", ids=ids)
    return {row[0]: row[1] for row in rows}


def piece_texts(db: Connection, ids: Sequence[int]) -> dict[int, str]:
    """Their JSON."""
    return dict(db.rows("SELECT id, json FROM piece WHERE id IN :ids", ids=ids))


def as_array_layout(fields: Mapping[str, Piece | list[Piece]], messages: list[Piece]) -> ArrayLayout[Piece]:
    """The conversation is usually one of the fields, and is then listed only once."""
    pieces: list[Piece] = []
    places: list[list[Any]] = []
    first_message = None
    for name, value in fields.items():
        first = len(pieces) + 1
        if isinstance(value, list):
            pieces += value
            places.append([name, first, len(pieces)])
            if value == messages:
                first_message = first
        else:
            pieces.append(value)
            places.append([name, first])
    if first_message is None:
        first_message = len(pieces) + 1
        pieces += messages
    return ArrayLayout(pieces, places, first_message, first_message + len(messages) - 1)


def _from_json(fields: str, messages: str) -> Layout:
    layout = Layout(_read_fields(fields), _read_ids(messages))
    # Of a name that stands twice, the views would show both values.
    return layout if dumps(layout.fields).decode() == fields else UNREADABLE


def _from_array(places: str, array: str, first_message: int, last_message: int) -> Layout:
    pieces = _read_ids(array.replace("{", "[").replace("}", "]"))
    fields: dict[str, int | list[int]] = {}
    listed = loads(places)
    for field in listed if type(listed) is list else [None]:
        match field:
            case [str(name), int(first), int(last)] if 0 < first <= last and name not in fields:
                fields[name] = pieces[first - 1 : last]
            case [str(name), int(place)] if 0 < place <= len(pieces) and name not in fields:
                fields[name] = pieces[place - 1]
            case _:
                return UNREADABLE
    return Layout(fields, pieces[max(first_message - 1, 0) : max(last_message, 0)])
