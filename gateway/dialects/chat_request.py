"""Builds an inner chat request, for the dialects whose conversations have another shape."""

import re
from collections import defaultdict
from collections.abc import Collection

from gateway.core.call import Call
from gateway.core.errors import invalid
from gateway.core.fields import BOOLEAN, INTEGER, NUMBER, OBJECT, STRING, expect, expect_fields
from gateway.core.jsonio import Json
from gateway.core.validate import check_request

# Fields with the same name and meaning in the inner form. Those after `top_p` are self-hosted servers' own.
_CARRIED = {
    "model": STRING,
    "stream": BOOLEAN,
    "temperature": NUMBER,
    "top_p": NUMBER,
    "top_k": INTEGER,
    "min_p": NUMBER,
    "seed": INTEGER,
    "frequency_penalty": NUMBER,
    "presence_penalty": NUMBER,
    "repeat_penalty": NUMBER,
    "repetition_penalty": NUMBER,
    "chat_template_kwargs": OBJECT,
}
_IDENTIFIER = re.compile(r"[\w.-]{1,64}", re.ASCII)
_ONLY_ATTACHMENTS = "The result is attached to the next message."


def printable_name(name: str) -> str:
    """A client's name for a field or a type, if it is fit for the header that lists what was dropped."""
    return name if _IDENTIFIER.fullmatch(name) else "unknown"


def required_string(holder: Json, name: str, where: str) -> str:
    value = holder.get(name)
    return value if type(value) is str else expect(value, STRING, f"{where}.{name}")


def optional_string(holder: Json, name: str, where: str) -> str:
    return "" if holder.get(name) is None else required_string(holder, name, where)


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _content(parts: list[Json]) -> str | list[Json]:
    """Text alone becomes a string: every server takes one, and a message reads the same however it was sent."""
    if all(part["type"] == "text" for part in parts):
        return "\n".join([part["text"] for part in parts])
    return parts


class ChatRequest:
    """The same turns always give the same messages, which keeps upstreams' prompt caches and the log small."""

    def __init__(self, sent: Json, translated: Collection[str]) -> None:
        """`translated` names the fields of `sent` that the dialect deals with itself."""
        self.body = {name: sent[name] for name in _CARRIED if sent.get(name) is not None}
        expect_fields(self.body, _CARRIED)
        self.tools: dict[str, Json] = {}
        self._messages: list[Json] = []
        # By a message's position and field: texts to join at the end, since adding to a string each time is quadratic.
        self._texts: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._attachments: list[Json] = []
        self._dropped: dict[str, None] = {}
        self.drop_others(sent, {*translated, *_CARRIED})

    def drop(self, name: str, prefix: str = "") -> None:
        self._dropped[prefix + printable_name(name)] = None

    def drop_others(self, holder: Json, known: Collection[str], prefix: str = "") -> None:
        for name, value in holder.items():
            if name not in known and value is not None:
                self.drop(name, prefix)

    def limit_tokens(self, limit: int, param: str) -> None:
        if limit < 1:
            raise invalid(param, "must be at least 1")
        self.body["max_tokens"] = limit

    def add_system(self, parts: list[Json], param: str) -> None:
        text = _content(parts)
        if not isinstance(text, str):
            raise invalid(param, "must hold only text")
        if not text:
            return
        # Those at the start become one, as many chat templates take no more.
        if len(self._messages) != 1 or self._messages[0]["role"] != "system":
            self._append({"role": "system"})
        self._texts[len(self._messages) - 1, "content"].append(text)

    def add_user(self, parts: list[Json]) -> None:
        parts, self._attachments = self._attachments + parts, []
        self._messages.append({"role": "user", "content": _content(parts)})

    def add_assistant_text(self, text: str, field: str = "content") -> None:
        self._assistant_turn()
        if text:
            self._texts[len(self._messages) - 1, field].append(text)

    def add_tool_call(self, call_id: str, name: str, arguments: str) -> None:
        message = self._assistant_turn()
        message["content"] = None  # unless the turn has text too
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        message.setdefault("tool_calls", []).append(call)

    def add_tool_result(self, call_id: str, parts: list[Json], prefix: str = "") -> None:
        """A tool message holds only text, so images and files go in a user message after the turn's last result."""
        attachments = [part for part in parts if part["type"] != "text"]
        text = "\n".join([part["text"] for part in parts if part["type"] == "text"])
        if attachments:
            self._attachments += [text_part(f"Attached to the result of tool call {call_id}:"), *attachments]
            text = text or _ONLY_ATTACHMENTS
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": prefix + text})

    def add_tool(self, name: str, description: str, parameters: Json | None, strict: bool | None = None) -> None:
        function: Json = {"name": name, "description": description} if description else {"name": name}
        function["parameters"] = parameters or {"type": "object", "properties": {}}
        if strict:
            function["strict"] = True
        self.tools[name] = {"type": "function", "function": function}

    def choose_tools(self, mode: str) -> None:
        """`mode` is auto, none or required. Servers refuse a `tool_choice` that comes without tools."""
        if self.tools:
            self.body["tool_choice"] = mode
        elif mode == "required":
            raise invalid("tool_choice", "requires a tool, but none is given that runs without its provider")

    def require_tool(self, name: str) -> None:
        if name not in self.tools:
            raise invalid("tool_choice", "names a tool that is not in 'tools', or that only its provider can run")
        self.body["tool_choice"] = {"type": "function", "function": {"name": name}}

    def call(self, conversation_param: str) -> Call:
        if self._attachments:
            self.add_user([])
        if not self._messages:
            raise invalid(conversation_param, "must not be empty")
        for (position, field), texts in self._texts.items():
            message = self._messages[position]
            message[field] = ("\n\n" if message["role"] == "system" else "\n").join(texts)
        self.body["messages"] = self._messages
        if self.tools:
            self.body["tools"] = list(self.tools.values())
        else:
            self.body.pop("parallel_tool_calls", None)
        check_request("chat", self.body)
        return Call("chat", self.body, list(self._dropped), is_translated=True)

    def _assistant_turn(self) -> Json:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._append({"role": "assistant", "content": ""})
        return self._messages[-1]

    def _append(self, message: Json) -> None:
        if self._attachments:
            self.add_user([])
        self._messages.append(message)
