"""Tools' names, for an upstream that would refuse the client's. Those of MCP tools are often too long, or have dots."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gateway.core.jsonio import Json

CHANGE = "tools.name"
# What every provider takes.
PORTABLE = re.compile(r"[a-zA-Z][a-zA-Z0-9_-]{0,63}")
_KEPT_START, _KEPT_END = 20, 35  # the end usually says what the tool does


def portable(name: str) -> str:
    """A `PORTABLE` name, and always the same one, so that earlier calls still match and prompt caches still hit."""
    plain = re.sub(r"[^a-zA-Z0-9_-]", "_", name)
    if not plain[:1].isalpha():
        plain = f"t{plain}"
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    return f"{plain[:_KEPT_START]}{plain[_KEPT_START:][-_KEPT_END:]}_{digest}"


def fit(body: Json, accepted: re.Pattern[str]) -> list[str]:
    """Replace each name in a chat that the upstream would refuse, and name the change if there is one."""
    fitted = _renamed(body, lambda name: name if accepted.fullmatch(name) else portable(name))
    if fitted.items() <= body.items():
        return []
    body |= fitted
    return [CHANGE]


def originals(body: Json) -> dict[str, str]:
    """The names in a client's chat, by those that `fit` may give them."""
    found: dict[str, str] = {}
    _renamed(body, lambda name: name if PORTABLE.fullmatch(name) else found.setdefault(portable(name), name))
    return found


def restore(messages: Iterable[Json], names: Mapping[str, str]) -> None:
    """Give the calls in an answer's messages or deltas the client's names back."""
    for message in messages:
        if message.get("tool_calls"):
            message["tool_calls"] = _with_names(message["tool_calls"], lambda name: names.get(name, name))


def _renamed(body: Json, rename: Callable[[str], str]) -> Json:
    """The fields of a chat that can hold a tool's name."""
    fields = {name: _with_names(body[name], rename) for name in ("tools", "tool_choice") if body.get(name)}
    fields["messages"] = [_message_with_names(message, rename) for message in body["messages"]]
    return fields


def _message_with_names(message: Json, rename: Callable[[str], str]) -> Json:
    if message.get("tool_calls"):
        return message | {"tool_calls": _with_names(message["tool_calls"], rename)}
    renamed: Json = _with_names(message, rename) if message["role"] == "tool" else message
    return renamed


def _with_names(value: Any, rename: Callable[[str], str]) -> Any:
    """For tools, calls, results and choices of a tool. Those given are not changed."""
    if type(value) is list:
        return [_with_names(each, rename) for each in value]
    if type(value) is not dict:
        return value
    inner = value.keys() & {"function", "custom", "allowed_tools", "tools"}
    changed = {field: _with_names(value[field], rename) for field in inner}
    if value.get("name") and type(value["name"]) is str:
        changed["name"] = rename(value["name"])
    return value | changed
