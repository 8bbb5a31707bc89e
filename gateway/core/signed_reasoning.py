"""OpenRouter's `reasoning_details`, which a model must get back with its calls, and which only chat clients return.

For other clients they travel in a call's id. Their text does not, since those clients return it as reasoning.
"""

from itertools import groupby
from zlib import crc32

from gateway.core.call_ids import Detail, pack, unpack
from gateway.core.jsonio import Json
from gateway.core.reasoning import REASONING_FIELDS

_TEXT_FIELDS = {"reasoning.text": "text", "reasoning.summary": "summary"}


class SignedReasoning:
    """Of one answer."""

    def __init__(self) -> None:
        self._fragments: list[Json] = []  # since the last call
        self._texts: list[str] = []
        self._placed = 0  # where in the text the last detail ended

    def carry(self, said: Json) -> bool:
        """Take a normalised delta or a whole message, and say whether that changed an id in it."""
        if text := _reasoning_of(said):
            self._texts.append(text)
        if type(said.get("reasoning_details")) is list:
            self._fragments += (_scalars_of(each) for each in said["reasoning_details"] if type(each) is dict)
        call = next((call for call in said.get("tool_calls") or () if call.get("id")), None)
        if call is None:
            return False
        fragments, self._fragments = self._fragments, []
        if not any(each.get("signature") or each.get("data") for each in fragments):
            return False
        reasoning = "".join(self._texts)
        details = [self._without_text(each, reasoning) for each in _joined(fragments)]
        call["id"] = pack(*unpack(call["id"])._replace(details=details))
        return True

    def _without_text(self, detail: Json, reasoning: str) -> Detail:
        if not (name := _text_field(detail)):
            return Detail(detail)
        text = detail.pop(name)
        start = max(reasoning.find(text, self._placed), self._placed)
        self._placed = start + len(text)
        return Detail(detail, start, self._placed, crc32(text.encode()))


def details_in(message: Json) -> list[Detail]:
    return [detail for call in message.get("tool_calls") or () for detail in unpack(str(call.get("id"))).details or ()]


def restored(details: list[Detail], message: Json) -> list[Json]:
    """Without any whose text has changed, as by masking: its signature would fail the whole request."""
    reasoning, whole, done = _reasoning_of(message), [], 0
    for fields, start, end, checksum in details:
        if not (name := _text_field(fields)):
            whole.append(fields)
        elif done <= start <= end:
            text, done = reasoning[start:end], end
            if crc32(text.encode()) == checksum:
                whole.append(fields | {name: text})
    return whole


def _joined(fragments: list[Json]) -> list[Json]:
    """A stream sends a text in pieces, and its signature last."""
    details: list[Json] = []
    for (name, _), run in groupby(fragments, lambda each: (_text_field(each), each.get("index"))):
        pieces = list(run)
        if name:
            fields = {field: value for piece in pieces for field, value in piece.items() if value not in (None, "")}
            pieces = [fields | {name: "".join(str(piece.get(name) or "") for piece in pieces)}]
        details += pieces
    return details


def _scalars_of(detail: Json) -> Json:
    return {name: value for name, value in detail.items() if value is None or type(value) in (str, int)}


def _text_field(detail: Json) -> str | None:
    return _TEXT_FIELDS.get(str(detail.get("type")))


def _reasoning_of(said: Json) -> str:
    return next((text for name in REASONING_FIELDS if (text := said.get(name)) and type(text) is str), "")
