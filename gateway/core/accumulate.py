"""Builds a whole reply from its chunks, for buffered clients and for the record, partial replies included."""

from itertools import pairwise
from typing import Any

from gateway.core.choices import ChoiceForm
from gateway.core.errors import too_large
from gateway.core.jsonio import Json, dumps

ENVELOPE = frozenset(("id", "object", "created", "model", "choices", "usage", "system_fingerprint", "service_tier"))
# Strings that a later chunk repeats or replaces.
_WHOLE_STRINGS = frozenset(("role", "id", "type", "name", "finish_reason", "native_finish_reason", "stop_reason"))
# Strings that come in fragments. Of a field in neither set, only its values can tell which it is.
_TEXTS = frozenset(("content", "text", "refusal", "reasoning", "reasoning_content", "arguments", "input", "transcript"))
# What Python spends on holding one fragment, so that a flood of tiny ones also reaches the limit.
_FRAGMENT_BYTES = 56


class _Fragments(list[str]):
    __slots__ = ()


class _ToolCalls(dict[int, Json]):
    __slots__ = ()


class Accumulator:
    __slots__ = ("_choices", "_extra_sizes", "_form", "_room", "content_chunks", "envelope")

    def __init__(self, form: ChoiceForm, max_bytes: int) -> None:
        self._form = form
        self.envelope: Json = {}
        self.content_chunks = 0  # how many chunks said something
        self._choices: dict[int, Json] = {}
        self._extra_sizes: dict[str, int] = {}
        self._room = max_bytes + 65536

    def add(self, chunk: Json) -> None:
        self.envelope.update(chunk)
        if not ENVELOPE.issuperset(chunk):
            self.count_extras(chunk)
        self._room -= _FRAGMENT_BYTES
        for choice in chunk["choices"]:
            self._merge(self._choices.setdefault(choice["index"], {}), choice)
            self.content_chunks += self._form.carries(choice, role_counts=False)
        self._check_room()

    def count_extras(self, chunk: Json) -> None:
        """Count a chunk's unknown fields towards the limit. Only the latest value of each is kept."""
        for name in chunk.keys() - ENVELOPE:
            size = len(name) + len(dumps(chunk[name])) + _FRAGMENT_BYTES
            self._room -= size - self._extra_sizes.get(name, 0)
            self._extra_sizes[name] = size
        self._check_room()

    def count_held(self, chunk: Json) -> None:
        """Count a chunk that is kept elsewhere towards the limit."""
        self._room -= len(dumps(chunk)) + _FRAGMENT_BYTES
        self._check_room()

    def add_texts(self, field: str, texts: list[str]) -> None:
        """Extend a text field that the first choice already has."""
        text = "".join(texts)
        self._form.delta_of(self._choices[0])[field].append(text)
        self.content_chunks += len(texts)
        self._room -= len(text) + _FRAGMENT_BYTES * len(texts)  # a dialect may keep each one
        if self._room < 0:
            raise too_large()

    def reply(self) -> Json:
        choices = [_joined(self._choices[index]) for index in sorted(self._choices)]
        for choice in choices:
            choice.setdefault("logprobs", None)
            self._form.to_whole(choice)
        reply = {**self.envelope, "object": self._form.reply_object, "choices": choices}
        reply.pop("obfuscation", None)  # padding of one chunk
        return reply

    def _check_room(self) -> None:
        if self._room < 0:
            raise too_large()

    def _merge(self, whole: Json, part: Json) -> None:
        for name, value in part.items():
            kind, current = type(value), whole.get(name)
            if name not in whole:
                self._room -= len(name) + _FRAGMENT_BYTES
            if kind is str and name not in _WHOLE_STRINGS:
                if type(current) is not _Fragments:
                    current = whole[name] = _Fragments()
                current.append(value)
                self._room -= len(value)
            elif kind is dict:
                if type(current) is not dict:
                    current = whole[name] = {}
                self._merge(current, value)
            elif kind is list and name == "tool_calls" and all(map(_is_numbered, value)):
                if type(current) is not _ToolCalls:
                    current = whole[name] = _ToolCalls()
                for call in value:
                    self._merge(current.setdefault(call["index"], {}), call)
            elif kind is list:
                self._room -= len(dumps(value))  # first, so that what cannot be encoded is not kept
                if type(current) is not list:
                    current = whole[name] = []
                current.extend(value)
            elif current is None or value not in (None, ""):
                whole[name] = value
                if kind is str and value != current:
                    self._room -= len(value)


def _is_numbered(call: Any) -> bool:
    """The calls in a delta always are. An unknown field may hold anything under the same name."""
    return type(call) is dict and type(call.get("index")) is int


def _joined(value: Any, field: str = "") -> Any:
    if type(value) is _Fragments:
        pieces = list(filter(None, value))
        return pieces[-1] if field not in _TEXTS and _is_label(pieces) else "".join(pieces)
    if type(value) is _ToolCalls:
        return [
            {name: _joined(item, name) for name, item in call.items() if name != "index"} for call in value.values()
        ]
    if type(value) is dict:
        return {name: _joined(item, name) for name, item in value.items()}
    return value


def _is_label(pieces: list[str]) -> bool:
    """A label, such as `"channel": "analysis"`, repeats from delta to delta at least as often as it changes."""
    repeats = sum(earlier == later for earlier, later in pairwise(pieces))
    return repeats > 0 and repeats >= len(pieces) - 1 - repeats
