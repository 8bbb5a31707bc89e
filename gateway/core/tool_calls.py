"""Reads a tool call's arguments, and tells a streamed choice's calls apart."""

from typing import NamedTuple

from gateway.core.jsonio import Json, is_deeper_than, loads_or_none
from gateway.core.normalise import complete_tool_call

_MAX_ARGUMENT_DEPTH = 100


def parse_arguments(arguments: str | Json) -> Json | None:
    """None unless they are an object, and one that is shallow enough to be encoded again inside another."""
    parsed = loads_or_none(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    return parsed if type(parsed) is dict and not is_deeper_than(parsed, _MAX_ARGUMENT_DEPTH) else None


def arguments_object(arguments: str | Json) -> Json:
    """A tool call's arguments as an object. Anything else is wrapped, so that the tool can tell the model."""
    parsed = parse_arguments(arguments)
    return {"INVALID_JSON": arguments} if parsed is None else parsed


class _NumberedCall(NamedTuple):
    position: int
    id: str | None
    name: str | None


class CallNumbering:
    """Servers give all calls the index 0, start from 1, or give no index at all."""

    __slots__ = ("_calls", "count")

    def __init__(self) -> None:
        self.count = 0
        # By the upstream's index, by its id, and under None the latest.
        self._calls: dict[int | str | None, _NumberedCall] = {}

    def number(self, fragment: Json) -> bool:
        """Number a fragment from 0, leave the id, type and name to its call's first, and say whether it changed."""
        index, call_id, function = fragment.get("index"), fragment.get("id") or None, fragment.get("function", {})
        name = function.get("name")
        key = index if type(index) is int else call_id
        call = self._calls.get(key)
        if call is None or (name and (key is None or (call_id and call.id and call_id != call.id))):
            self._calls[key] = self._calls[call_id] = self._calls[None] = _NumberedCall(self.count, call_id, name)
            fragment["index"] = self.count
            self.count += 1
            complete_tool_call(fragment)
            return True
        fragment["index"] = call.position
        # The SDKs' stream helpers would join the repeats.
        repeats = [fragment.pop(field) for field in ("id", "type") if field in fragment]
        if name and name == call.name:
            repeats.append(function.pop("name"))
        return bool(repeats) or index != call.position
