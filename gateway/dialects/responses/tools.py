"""The tools of a Responses request. Chat has only flat functions, so the other kinds travel as functions too."""

from hashlib import sha256
from typing import Any, NamedTuple

from gateway.core.errors import ApiError, invalid
from gateway.core.fields import ARRAY, BOOLEAN, OBJECT, STRING, expect, expect_fields
from gateway.core.jsonio import Json, dumps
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
TOOL_SEARCH = "tool_search"  # the type of the tool, which has no name, and the name of its function


class Tool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    type: str = "function"  # or custom, or tool_search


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
    def __init__(self, request: ChatRequest, max_bytes: int) -> None:
        self._request = request
        self._max_bytes = max_bytes
        self._copied_bytes = 0
        self.by_function_name: dict[str, Tool] = {}

    def add(self, tools: Any, param: str, namespace: Json | None = None) -> list[Json]:
        """Offer `tools` to the model, and return those that were kept, as a response lists them."""
        kept = []
        for position, tool in enumerate(expect(tools, ARRAY, param)):
            where = f"{param}[{position}]"
            kind = required_string(expect(tool, OBJECT, where), "type", where)
            if kind == TOOL_SEARCH and tool.get("execution") == "client":
                kept.append(self._add_search(tool, where))
                continue
            if kind not in ("function", "custom", "namespace"):
                self._request.drop_tool(kind)
                continue
            expect_fields(tool, _TOOL, f"{where}.")
            self._request.drop_others(tool, _TOOL, "tools.")
            listed = {"type": kind, "name": required_string(tool, "name", where)}
            listed["description"] = tool.get("description") or ""
            if kind != "namespace":
                kept.append(listed | self._add_one(tool, where, namespace or {}))
            elif namespace is not None:
                raise invalid(f"{where}.type", "must be 'function' or 'custom' inside a namespace")
            elif members := self._add_namespace(listed, tool.get("tools"), f"{where}.tools"):
                kept.append(listed | {"tools": members})
        return kept

    def add_found(self, tools: Any, param: str) -> str:
        """Offer the tools that a search found, and return what the model is told of them."""
        names = [
            function_name(member, param, tool["name"] if "tools" in tool else "")
            for tool in self.add(tools, param)
            for member in tool.get("tools", [tool])
            if "name" in member
        ]
        return f"These tools can now be called: {', '.join(names)}" if names else "No tools were found."

    def choose(self, choice: str | Json) -> None:
        request = self._request
        if isinstance(choice, str):
            request.choose_tools(_mode(choice, "tool_choice", ("auto", "none", "required")))
        elif (kind := required_string(choice, "type", "tool_choice")) in ("function", "custom"):
            request.require_tool(self._chosen_name(choice))
        elif kind == TOOL_SEARCH and TOOL_SEARCH in request.tools:
            request.require_tool(TOOL_SEARCH)
        elif kind == "allowed_tools":
            self._narrow(expect(choice.get("tools"), ARRAY, "tool_choice.tools"))
            request.choose_tools(_mode(choice.get("mode"), "tool_choice.mode", ("auto", "required")))
        else:
            request.drop("tool_choice")  # it names a tool that only its provider can run

    def _chosen_name(self, choice: Json) -> str:
        """The SDK's choice has no field for a namespace, so a bare name will do where only one tool has it."""
        name = function_name(choice, "tool_choice")
        matches = [joined for joined, tool in self.by_function_name.items() if tool.name == name]
        return matches[0] if len(matches) == 1 and name not in self.by_function_name else name

    def _narrow(self, allowed: list[Any]) -> None:
        names, namespaces = set(), set()
        for position, tool in enumerate(allowed):
            where = f"tool_choice.tools[{position}]"
            if expect(tool, OBJECT, where).get("type") in ("function", "custom"):
                names.add(function_name(tool, where))
            elif tool.get("type") == TOOL_SEARCH:
                names.add(TOOL_SEARCH)
            elif tool.get("type") == "namespace":
                namespaces.add(required_string(tool, "name", where))
        self._request.tools = {
            name: tool
            for name, tool in self._request.tools.items()
            if name in names or self.by_function_name[name].namespace in namespaces
        }

    def _add_namespace(self, namespace: Json, members: Any, param: str) -> list[Json]:
        """Each member gets a copy of the namespace's name and description, so the copies are counted first."""
        bytes_each = len(dumps(namespace["name"])) + len(dumps(namespace["description"]))
        self._copied_bytes += bytes_each * len(expect(members, ARRAY, param))
        if self._copied_bytes > self._max_bytes:
            message = (
                f"Once translated, the request is larger than the limit of {self._max_bytes / 2**20:g} MB: "
                f"each tool in '{param}' gets a copy of its namespace's name and description"
            )
            raise ApiError(413, message, "request_too_large", param=param)
        return self.add(members, param, namespace)

    def _add_search(self, tool: Json, where: str) -> Json:
        expect_fields(tool, _TOOL, f"{where}.")
        self._add_one(tool | {"name": TOOL_SEARCH}, where, {})
        return {name: tool.get(name) for name in ("type", "execution", "description", "parameters")}

    def _add_one(self, tool: Json, where: str, namespace: Json) -> Json:
        known = Tool(tool["name"], namespace.get("name", ""), tool["type"])
        name = function_name(tool, where, known.namespace)
        earlier = self.by_function_name.get(name, known)
        if (earlier.name, earlier.namespace) != (known.name, known.namespace):
            raise invalid(f"{where}.name", "is the same as another tool's, once joined to its namespace")
        self.by_function_name[name] = known  # a later definition replaces an earlier one
        notes = [namespace.get("description"), tool.get("description")]
        if known.type == "custom":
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
