"""Changes to a request's fields that make an upstream accept it."""

from typing import Any

from msgspec import Struct

from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json

# Without one of these the answer would mean something else, unless it has one of the values beside it.
_MEANINGFUL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("model", "messages", "prompt", "input", "suffix", "echo", "dimensions", "stream"), ()),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "stop", "stop_token_ids", "logit_bias"), ()),
    **dict.fromkeys(("tools", "functions", "web_search_options", "documents", "audio"), ()),
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs", "continue_final_message"), ()),
    **dict.fromkeys(("grammar", "json_schema", "regex", "ebnf", "structured_outputs"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    "n": (1,),
    "tool_choice": ("auto",),
    "function_call": ("auto",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}
_MEANINGFUL_IN_MESSAGES = frozenset(
    (
        *("role", "content", "tool_calls", "tool_call_id", "function_call", "audio", "refusal", "prefix"),
        *("type", "id", "function", "custom", "text", "image_url", "input_audio", "video_url", "file"),
    )
)
LIMIT_NAMES = ("max_tokens", "max_completion_tokens")


class Change(Struct, frozen=True):
    @property
    def subject(self) -> str:
        """A later change with the same subject replaces this one."""
        return type(self).__name__

    def apply(self, body: Json) -> list[str]:
        """Change `body`, replacing its values and never editing them, and name what was changed.

        Raises `UpstreamError` where the change would alter the answer's meaning.
        """
        raise NotImplementedError


def is_meaningful(name: str, value: Any) -> bool:
    return name in _MEANINGFUL and bool(value) and value not in _MEANINGFUL[name]


def cannot_take(name: str) -> UpstreamError:
    return UpstreamError(Fault.UNSUPPORTED, f"does not take '{name}'")


class Drop(Change, frozen=True):
    field: str

    @property
    def subject(self) -> str:
        return self.field

    def apply(self, body: Json) -> list[str]:
        if self.field not in body:
            return []
        value = body.pop(self.field)
        if self.field == "parallel_tool_calls":
            is_needed = value is False and bool(body.get("tools"))
        else:
            is_needed = is_meaningful(self.field, value)
        if is_needed:
            raise cannot_take(self.field)
        return [self.field]


class Rename(Change, frozen=True):
    """Where a request has both names, the value under the new one is kept."""

    old: str
    new: str
    only_beside_new: bool = False  # for an upstream that takes either name, but not both

    @property
    def subject(self) -> str:
        return "|".join(sorted((self.old, self.new)))

    def apply(self, body: Json) -> list[str]:
        if self.old not in body or (self.only_beside_new and self.new not in body):
            return []
        value = body.pop(self.old)
        if body.get(self.new) is None and value is not None:
            body[self.new] = value
        return [self.old]


class LowerLimit(Change, frozen=True):
    """Asks for no more tokens than the model can give. An answer that reaches them ends with `length`."""

    highest: int

    def apply(self, body: Json) -> list[str]:
        names = [name for name in LIMIT_NAMES if type(body.get(name)) is int and body[name] > self.highest]
        body.update(dict.fromkeys(names, self.highest))
        return names


class DisablePlugin(Change, frozen=True):
    """Turns off a plugin that is on by default, unless the request has a say in it."""

    plugin: str
    older_field: str

    def apply(self, body: Json) -> list[str]:
        plugins = body.get("plugins") or []
        is_set = type(plugins) is not list or any(type(one) is dict and one.get("id") == self.plugin for one in plugins)
        if not is_set and self.older_field not in body:
            body["plugins"] = [*plugins, {"id": self.plugin, "enabled": False}]
        return []  # this keeps the request as the client sent it


class DropFromMessages(Change, frozen=True):
    """Drops a field from every message, and from the messages' parts and tool calls."""

    field: str

    @property
    def subject(self) -> str:
        return f"messages.{self.field}"

    def apply(self, body: Json) -> list[str]:
        return replace_messages(body, list(map(self._from_message, body.get("messages") or ())), self.subject)

    def _from_message(self, message: Json) -> Json:
        for name in ("content", "tool_calls"):
            if type(message.get(name)) is list:
                message = message | {name: list(map(self._without, message[name]))}
        return self._without(message)

    def _without(self, holder: Json) -> Json:
        if self.field not in holder:
            return holder
        if holder[self.field] and self.field in _MEANINGFUL_IN_MESSAGES:
            raise cannot_take(self.subject)
        return without(holder, self.field)


class AssistantFields(Change, frozen=True):
    """Keeps only these fields of assistant messages. A refusal is what the assistant said, so it becomes content."""

    fields: tuple[str, ...]

    def apply(self, body: Json) -> list[str]:
        names: dict[str, None] = {}
        messages = []
        for message in body["messages"]:
            if message["role"] == "assistant" and (others := [name for name in message if name not in self.fields]):
                for name in others:
                    if message[name] and name in ("audio", "function_call"):
                        raise cannot_take(f"messages.{name}")
                    names[f"messages.{name}"] = None
                if message.get("refusal") and not message.get("content"):
                    message = message | {"content": message["refusal"]}
                message = without(message, *others)
            messages.append(message)
        body["messages"] = messages
        return list(names)


def without(holder: Json, *names: str) -> Json:
    unwanted = set(names)
    return {name: value for name, value in holder.items() if name not in unwanted}


def replace_messages(body: Json, messages: list[Json], name: str) -> list[str]:
    """Put `messages` in the body, and give `name` if they differ from those that it had."""
    if messages == (body.get("messages") or []):
        return []
    body["messages"] = messages
    return [name]
