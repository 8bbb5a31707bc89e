"""The tools of a Responses request. Chat has only flat functions, so the other kinds travel as functions too."""

from hashlib import sha256
from typing import Any, NamedTuple

from gateway.core.errors import invalid
from gateway.core.fields import ARRAY, BOOLEAN, OBJECT, STRING, expect, expect_fields
from gateway.core.jsonio import Json
from gateway.dialects.chat_request import ChatRequest, optional_string, required_string

_TOOL = {
    "type": STRING,
    "name": STRING,
    "description": STRING,
    "parameters": OBJECT,
    "strict": BOOLEAN,
    "format": OBJECT,
    "tools": ARRAY,
}
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as raw text."}},
    "required": ["input"],
}
_MAX_FUNCTION_NAME = 64


class Tool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    is_custom: bool = False


def function_name(holder: Json, where: str, namespace: str = "") -> str:
    """The upstream's name for the tool that a definition, a call or a choice names."""
    name = required_string(holder, "name", where)
    namespace = namespace or optional_string(holder, "namespace", where)
    if not namespace:
        return name
    joined = f"{namespace.removesuffix('__')}__{name}"
    if len(joined) <= _MAX_FUNCTION_NAME:
        return joined
    return f"{sha256(joined.encode()).hexdigest()[:8]}_{joined[9 - _MAX_FUNCTION_NAME :]}"


class Toolbox:
    def __init__(self, request: ChatRequest) -> None:
        self._request = request
        self.by_function_name: dict[str, Tool] = {}

    def add(self, tools: Any, param: str, namespace: Json | None = None) -> list[Json]:
        """Offer `tools` to the model, and return those that were kept, as a response lists them."""
        kept = []
        for position, tool in enumerate(expect(tools, ARRAY, param)):
            where = f"{param}[{position}]"
            kind = required_string(expect(tool, OBJECT, where), "type", where)
            if kind not in ("function", "custom", "namespace"):
                self._request.drop(kind, "tools.")
                continue
            expect_fields(tool, _TOOL, f"{where}.")
            self._request.drop_others(tool, _TOOL, "tools.")
            listed = {"type": kind, "name": required_string(tool, "name", where)}
            listed["description"] = tool.get("description") or ""
            if kind != "namespace":
                kept.append(listed | self._add_one(tool, where, namespace or {}))
            elif namespace is not None:
                raise invalid(f"{where}.type", "must be 'function' or 'custom' inside a namespace")
            elif members := self.add(tool.get("tools"), f"{where}.tools", listed):
                kept.append(listed | {"tools": members})
        return kept

    def choose(self, choice: str | Json) -> None:
        request = self._request
        if isinstance(choice, str):
            request.choose_tools(_mode(choice, "tool_choice", ("auto", "none", "required")))
        elif (kind := required_string(choice, "type", "tool_choice")) in ("function", "custom"):
            request.require_tool(function_name(choice, "tool_choice"))
        elif kind == "allowed_tools":
            allowed = set()
            for position, tool in enumerate(expect(choice.get("tools"), ARRAY, "tool_choice.tools")):
                where = f"tool_choice.tools[{position}]"
                if expect(tool, OBJECT, where).get("type") in ("function", "custom"):
                    allowed.add(function_name(tool, where))
            request.tools = {name: tool for name, tool in request.tools.items() if name in allowed}
            request.choose_tools(_mode(choice.get("mode"), "tool_choice.mode", ("auto", "required")))
        else:
            raise invalid("tool_choice", "requires a tool that only its provider can run; use a function tool")

    def _add_one(self, tool: Json, where: str, namespace: Json) -> Json:
        known = Tool(tool["name"], namespace.get("name", ""), tool["type"] == "custom")
        name = function_name(tool, where, known.namespace)
        if self.by_function_name.setdefault(name, known) != known:
            raise invalid(f"{where}.name", "is the same as another tool's, once joined to its namespace")
        notes = [namespace.get("description"), tool.get("description")]
        if known.is_custom:
            parameters, listed = _CUSTOM_PARAMETERS, {}
            if grammar := optional_string(tool.get("format") or {}, "definition", f"{where}.format"):
                notes.append(f"The input must match this grammar:\n{grammar}")
                self._request.drop("tools.format")  # the model is told, but not held to it
        else:
            parameters = tool.get("parameters") or {}
            listed = {"parameters": tool.get("parameters"), "strict": tool.get("strict")}
        self._request.add_tool(name, "\n\n".join(filter(None, notes)), parameters, listed.get("strict"))
        return listed


def _mode(mode: Any, param: str, modes: tuple[str, ...]) -> str:
    if mode not in modes:
        raise invalid(param, f"must be {' or '.join(map(repr, modes))}")
    return str(mode)
