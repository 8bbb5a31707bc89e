"""Builds an inner chat request, for the dialects whose conversations have another shape."""

import re
from collections import defaultdict
from collections.abc import Collection

from gateway.core.call import Call
from gateway.core.call_ids import upstream_call_id
from gateway.core.errors import ApiError, invalid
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
SYSTEM_SEPARATOR = "\n\n"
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


def file_part(**file: object) -> Json:
    """Upstreams that take no files are passed over for this, so it also holds whatever has no part of its own."""
    return {"type": "file", "file": file}


def _split(parts: list[Json]) -> tuple[str, list[Json]]:
    """The text, and the parts that are not text."""
    if len(parts) == 1 and parts[0]["type"] == "text":
        return parts[0]["text"], []
    text = "\n".join([part["text"] for part in parts if part["type"] == "text"])
    return text, [part for part in parts if part["type"] != "text"]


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
        self.untranslatable: ApiError | None = None
        self._messages: list[Json] = []
        self._last = -1  # the latest message's position
        # By a message's position and field: texts to join at the end, since adding to a string each time is quadratic.
        self._texts: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        # By a message's position: the tool results that follow it, and the parts of a user message after those.
        self._results: defaultdict[int, list[Json]] = defaultdict(list)
        self._attachments: defaultdict[int, list[Json]] = defaultdict(list)
        self._position_of_call: dict[str, int] = {}
        self._has_moved_results = False
        self._has_dropped_tools = False
        self._dropped: dict[str, None] = {}
        self.drop_others(sent, {*translated, *_CARRIED})

    def drop(self, name: str, prefix: str = "") -> None:
        self._dropped[prefix + printable_name(name)] = None

    def drop_others(self, holder: Json, known: Collection[str], prefix: str = "") -> None:
        for name in holder:
            if name not in known and holder[name] is not None:
                self.drop(name, prefix)

    def drop_tool(self, kind: str) -> None:
        """For a tool that only its provider can run."""
        self._has_dropped_tools = True
        self.drop(kind, "tools.")

    def limit_tokens(self, limit: int, param: str) -> None:
        if limit < 1:
            raise invalid(param, "must be at least 1")
        self.body["max_tokens"] = limit

    def add_system(self, parts: list[Json]) -> None:
        text, attachments = _split(parts)
        if text:
            # Those at the start become one, as many chat templates take no more.
            if len(self._messages) != 1 or not self._can_extend("system"):
                self._add_message({"role": "system"})
            self._texts[self._last, "content"].append(text)
        self._attach(self._last, "the system message", attachments)

    def add_user(self, parts: list[Json]) -> None:
        parts = self._attachments.pop(self._last, []) + parts
        self._add_message({"role": "user", "content": _content(parts)})

    def add_assistant(self, parts: list[Json]) -> None:
        text, attachments = _split(parts)
        self.add_assistant_text(text)
        self._attach(self._last, "the assistant's message", attachments)

    def add_assistant_text(self, text: str, field: str = "content") -> None:
        self._assistant_turn()
        if text:
            self._texts[self._last, field].append(text)

    def add_tool_call(self, call_id: str, name: str, arguments: str) -> None:
        message = self._assistant_turn()
        message["content"] = None  # unless the turn has text too
        call_id = upstream_call_id(call_id)
        self._position_of_call[call_id] = self._last
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        message.setdefault("tool_calls", []).append(call)

    def has_call(self, call_id: str) -> bool:
        return upstream_call_id(call_id) in self._position_of_call

    def add_tool_result(self, call_id: str, parts: list[Json], prefix: str = "") -> None:
        """Servers want a result straight after the turn that called for it, whatever the client put in between."""
        call_id = upstream_call_id(call_id)
        position = self._position_of_call.get(call_id, self._last)
        self._has_moved_results |= position != self._last
        text, attachments = _split(parts)
        if attachments:
            self._attach(position, f"the result of tool call {call_id}", attachments)
            text = text or _ONLY_ATTACHMENTS
        self._results[position].append({"role": "tool", "tool_call_id": call_id, "content": prefix + text})

    def add_earlier(self, message: Json) -> None:
        """A message that this class built for an earlier request. It stays as it is, so that the log keeps it once."""
        if message["role"] == "system":
            self.add_system([text_part(message["content"])])
        elif message["role"] == "tool":
            self._results[self._last].append(message)
        else:
            self._add_message(message)
        if message["role"] == "assistant":
            self._position_of_call.update((call["id"], self._last) for call in message.get("tool_calls", ()))
            for field in ("content", "reasoning_content"):
                if message.get(field):
                    self._texts[self._last, field].append(message[field])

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
            self.drop("tool_choice")

    def require_tool(self, name: str) -> None:
        if name in self.tools:
            self.body["tool_choice"] = {"type": "function", "function": {"name": name}}
        elif self._has_dropped_tools:
            self.drop("tool_choice")
        else:
            raise invalid("tool_choice", "names a tool that is not in 'tools'")

    def call(self, conversation_param: str) -> Call:
        for (position, field), texts in self._texts.items():
            message = self._messages[position]
            message[field] = (SYSTEM_SEPARATOR if message["role"] == "system" else "\n").join(texts)
        self.body["messages"] = self._conversation()
        if not self.body["messages"]:
            raise invalid(conversation_param, "must not be empty")
        if self._has_moved_results:
            self.drop("order", f"{conversation_param}.")
        if self.tools:
            self.body["tools"] = list(self.tools.values())
        else:
            self.body.pop("parallel_tool_calls", None)
        # The messages and tools were built here, from values that the dialect has checked.
        check_request("chat", self.body | {"messages": self.body["messages"][:1], "tools": None})
        return Call("chat", self.body, list(self._dropped), is_translated=True, untranslatable=self.untranslatable)

    def _add_message(self, message: Json) -> None:
        self._messages.append(message)
        self._last += 1

    def _can_extend(self, role: str) -> bool:
        return bool(self._messages) and self._messages[-1]["role"] == role and self._last not in self._results

    def _assistant_turn(self) -> Json:
        if not self._can_extend("assistant"):
            self._add_message({"role": "assistant", "content": ""})
        return self._messages[-1]

    def _attach(self, position: int, owner: str, attachments: list[Json]) -> None:
        """Only a user message holds images and files, so those of any other go in one that follows it."""
        if attachments:
            self._attachments[position] += [text_part(f"Attached to {owner}:"), *attachments]

    def _conversation(self) -> list[Json]:
        conversation = []
        for position in range(-1, len(self._messages)):
            if position >= 0:
                conversation.append(self._messages[position])
            conversation += self._results.get(position, ())
            if position in self._attachments:
                conversation.append({"role": "user", "content": self._attachments[position]})
        return conversation
