"""Finds the calls of tools in a reply as the log keeps it, whichever dialect it was in.

A row holds no arguments, only the path to them. So they are masked, sealed and erased with the content that has them.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal, NamedTuple

from gateway.audit.record import LABEL_LENGTH
from gateway.core.call_ids import unpack
from gateway.core.jsonio import Json, as_text

Source = Literal["model", "provider", "mcp"]

_MAX_CALLS = 10_000  # in one reply, since every request waits for its commit
_FIELDS = frozenset(("tool_calls", "function_call", "provider_blocks", "output_items", "executed_tools"))
_TRANSLATED = ("function_call", "custom_tool_call", "tool_use")  # `tool_calls` has these
_RUN_BY_CLIENT = ("computer_call", "local_shell_call", "shell_call", "apply_patch_call", "mcp_approval_request")
_ARGUMENTS = (
    "arguments",
    "partial_json",
    "input",
    "action",
    "actions",
    "operation",
    "queries",
    "code",
    "revised_prompt",
)


class ToolCall(NamedTuple):
    """A row of `tool_call`, after its `request` and `number`."""

    name: str
    source: Source
    server: str | None
    call_id: str | None
    path: str | None  # of its arguments: in the reply's JSON, or for `mcp` in the request's


_MORE = ToolCall("[more calls]", "model", None, None, None)  # stands for those past `_MAX_CALLS`


def mcp_call(server: str, name: str, call_id: str | None) -> ToolCall:
    return ToolCall(_label(name) or "", "mcp", server, _call_id(call_id), "$.params.arguments")


def calls_in(reply: Json) -> tuple[ToolCall, ...]:
    calls: tuple[ToolCall, ...] = ()
    for position, choice in enumerate(_items(reply, "choices")):
        message = choice.get("message") if type(choice) is dict else None
        # An MCP server's result can have any fields.
        if type(message) is dict and not _FIELDS.isdisjoint(message) and message.get("role") != "tool":
            calls += tuple(islice(_in_message(message, f"$.choices[{position}].message"), _MAX_CALLS + 1))
            if len(calls) > _MAX_CALLS:
                return (*calls[:_MAX_CALLS], _MORE)
    return calls


def arguments_at(path: str | None, content: Any) -> str | None:
    try:
        for step in re.findall(r"\w+", path or ""):
            content = content[int(step) if step.isdigit() else step]
    except (LookupError, TypeError):
        return None
    return None if path is None or content is None else as_text(content)


def _in_message(message: Json, path: str) -> Iterator[ToolCall]:
    namespaces = {}
    for field in ("provider_blocks", "output_items", "executed_tools"):  # Anthropic's, OpenAI's and Groq's
        for position, item in enumerate(_items(message, field)):
            kind = _label(item.get("type")) if type(item) is dict else None
            if kind in _TRANSLATED:
                namespaces[_call_id(item.get("call_id"))] = _label(item.get("namespace"))
            elif kind and (kind.endswith(("_call", "_tool_use", "_approval_request")) or field == "executed_tools"):
                yield _native_call(item, kind, f"{path}.{field}[{position}]")
    for position, call in enumerate(_items(message, "tool_calls")):
        for kind in ("function", "custom") if type(call) is dict else ():
            if type(function := call.get(kind)) is dict:
                id, name = _call_id(call.get("id")), _label(function.get("name")) or ""
                if namespace := namespaces.get(id):  # as the name reads where the request was translated
                    name = f"{namespace.removesuffix('__')}__{name}"
                yield ToolCall(name, "model", None, id, _arguments(function, f"{path}.tool_calls[{position}].{kind}"))
                break
    if type(function := message.get("function_call")) is dict:
        name = _label(function.get("name")) or ""
        yield ToolCall(name, "model", None, None, _arguments(function, f"{path}.function_call"))


def _native_call(item: Json, kind: str, path: str) -> ToolCall:
    match item:
        case {"execution": "client"}:
            source: Source = "model"
        case {"environment": {"type": "container_reference"}}:
            source = "provider"
        case _:
            source = "model" if kind in _RUN_BY_CLIENT else "provider"
    name = _label(item.get("name")) or kind.removesuffix("_call")
    server = _label(item.get("server_label") or item.get("server_name"))
    id = _label(item.get("call_id") or item.get("approval_request_id") or item.get("id"))
    return ToolCall(name, source, server, id, _arguments(item, path))


def _arguments(holder: Json, path: str) -> str | None:
    return next((f"{path}.{field}" for field in _ARGUMENTS if holder.get(field) is not None), None)


def _items(holder: Json, field: str) -> list[Any]:
    items = holder.get(field)
    return items if type(items) is list else []


def _call_id(value: object) -> str | None:
    """The model's own. A client can get it packed, with signed reasoning that must not outlast the content."""
    return _label(unpack(value).original) if type(value) is str else None


def _label(value: object) -> str | None:
    return value[:LABEL_LENGTH].replace("\0", "\u2400") if type(value) is str else None
