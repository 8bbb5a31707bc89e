"""Limits on what a request holds, each checked before the work that it bounds. docs/reference/limits.md lists them."""

import codecs
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gateway.audit.recorder import label
from gateway.config.schema import Limits
from gateway.core.call import Call
from gateway.core.errors import ApiError
from gateway.core.huge_json import ThreadPacer, dumps_in_slices
from gateway.core.jsonio import UNREADABLE, Json, count_marks, count_values, dumps, is_deeper_than, loads
from gateway.core.pacing import Pacer

MAX_DEPTH = 128
MAX_FIELDS = 1000
# These three grow with `max_messages` or `max_tools`, where the file raises those.
MAX_VALUES = 500_000
MAX_PARTS = 40_000
MAX_DECLARED_TOOLS = 10_000
_VALUES_PER_MESSAGE = 25
_PARTS_PER_MESSAGE = 2

# A smaller body cannot hold too many values, parts or declared tools, so it is spared the counting.
LARGE_BYTES = 2**18
_LAST_HALF_PAIR = re.compile(rb'(?<!\\)\\ud[89ab][0-9a-f]{2}"', re.IGNORECASE)
_LISTS_OF_MESSAGES = ("messages", "input", "prompt")
_LISTS_OF_PARTS = ("system", "content", "output", "summary", "tool_calls")


def _too_deep(param: str | None = None) -> ApiError:
    where = f"'{param}'" if param else "The body"
    return ApiError(400, f"{where} is nested more than {MAX_DEPTH} levels deep", param=param)


def too_large(limits: Limits, what: str = "The body") -> ApiError:
    return ApiError(413, f"{what} is larger than the limit of {limits.max_body_mb:g} MB", "request_too_large")


async def check_values(texts: Sequence[bytes | bytearray], limits: Limits, pacer: Pacer, what: str) -> None:
    """For JSON that has not been parsed yet."""
    limit = max(MAX_VALUES, _VALUES_PER_MESSAGE * limits.max_messages)
    if sum(map(len, texts)) <= limit or sum(map(count_marks, texts)) <= limit:
        await pacer.yield_if_due()
        return
    total = 0
    for text in texts:
        for count in count_values(text):
            total += count
            if total > limit:
                raise ApiError(400, f"There are more than {limit:,} JSON values in {what}", "too_many_values")
            await pacer.yield_if_due()


def parse_json(data: bytes | bytearray, read: Callable[[bytes | bytearray], Any] = loads) -> Any:
    try:
        return read(data[len(codecs.BOM_UTF8) :] if data.startswith(codecs.BOM_UTF8) else data)
    except RecursionError:
        raise _too_deep() from None
    except UNREADABLE as error:
        cause = str(error).removeprefix("JSON is malformed: ") if data else "it is empty"
        if _LAST_HALF_PAIR.search(data[-12:]):  # the parser calls this one a truncated body
            cause = "a string ends with half of a utf-16 surrogate pair"
        raise ApiError(400, f"The body is not valid JSON: {cause}", "invalid_json") from None


def check_outline(sent: Any, limits: Limits, lists: Iterable[str] = _LISTS_OF_MESSAGES) -> None:
    """For any client's JSON, before it is split up for the record or translated."""
    if type(sent) is not dict:
        raise ApiError(400, "The body must be a JSON object")
    if len(sent) > MAX_FIELDS:
        raise ApiError(400, f"The body has more than {MAX_FIELDS:,} fields", "too_many_fields")
    for name in lists:
        items = sent.get(name)
        # A list of token ids is one text.
        if type(items) is list and len(items) > limits.max_messages and type(items[0]) is not int:
            message = f"'{name}' has more than {limits.max_messages:,} items (limits.max_messages)"
            raise ApiError(400, message, "too_many_messages", param=name)
    if is_deeper_than(sent, MAX_DEPTH):
        name = next(name for name, value in sent.items() if is_deeper_than(value, MAX_DEPTH - 1))
        raise _too_deep(label(name))


async def check_contents(sent: Json, limits: Limits, pacer: Pacer) -> None:
    """For a large body, after `check_outline`."""
    await pacer.yield_if_due()
    census = _Census(limits)
    census.add([sent])
    for name in _LISTS_OF_MESSAGES:
        if type(sent.get(name)) is list:
            census.add(sent[name])
    await pacer.yield_if_due()
    # A tool call's arguments are JSON inside a string, which some dialects and adapters parse.
    await check_values(census.arguments, limits, pacer, "the arguments of the tool calls")


def check_call(call: Call, limits: Limits, max_size: float) -> None:
    """For the inner form, which is known to be no larger than `max_size`. A huge one is checked on a thread."""
    body = call.body
    if len(body.get("tools") or ()) + len(body.get("functions") or ()) > limits.max_tools:
        raise _too_many_tools(limits)
    if len(call.dropped) > MAX_FIELDS:
        raise ApiError(400, f"The body has more than {MAX_FIELDS:,} unknown fields", "too_many_fields")
    if call.is_translated and max_size > limits.max_body_bytes:
        encoded = dumps_in_slices(body, ThreadPacer()) if call.is_huge else dumps(body)
        if len(encoded) > limits.max_body_bytes:
            raise too_large(limits, "The request, once translated,")


class _Census:
    """Counts parts and tools at any depth. Every dialect keeps them under the same few names."""

    def __init__(self, limits: Limits) -> None:
        self.arguments: list[bytes] = []
        self._limits = limits
        self._max_parts = max(MAX_PARTS, _PARTS_PER_MESSAGE * limits.max_messages)
        self._parts = self._tools = 0

    def add(self, holders: Iterable[Any]) -> None:
        for holder in holders:
            if type(holder) is dict:
                for name, value in holder.items():
                    if type(value) is list:
                        self._add_list(name, value)
                    elif name == "arguments" and type(value) is str:
                        self.arguments.append(value.encode())
                    elif name in ("function", "function_call", "source", "tool_choice"):
                        self.add([value])

    def _add_list(self, name: str, items: list[Any]) -> None:
        if name in _LISTS_OF_PARTS:
            self._parts += len(items)
            if self._parts > self._max_parts:
                message = f"The messages have more than {self._max_parts:,} parts and tool calls"
                raise ApiError(400, message, "too_many_parts")
            self.add(items)
        elif name in ("tools", "functions"):
            self._tools += len(items)
            if self._tools > max(MAX_DECLARED_TOOLS, 2 * self._limits.max_tools):
                raise _too_many_tools(self._limits)
            self.add(items)


def _too_many_tools(limits: Limits) -> ApiError:
    message = f"The request has more than {limits.max_tools:,} tools (limits.max_tools)"
    return ApiError(400, message, "too_many_tools", param="tools")
