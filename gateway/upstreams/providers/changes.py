"""What a change that makes an upstream accept a request is, and the changes to a request's own fields."""

from typing import Any

from msgspec import Struct

from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json
from gateway.upstreams.efforts import EFFORTS, nearest_effort

# Without one of these the answer would mean something else, unless it has one of the values beside it.
_MEANINGFUL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("model", "messages", "prompt", "input", "suffix", "echo", "dimensions", "stream"), ()),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "stop", "stop_token_ids", "logit_bias"), ()),
    **dict.fromkeys(("tools", "functions", "web_search_options", "documents", "audio"), ()),
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs", "continue_final_message"), ()),
    **dict.fromkeys(("grammar", "json_schema", "regex", "ebnf", "structured_outputs"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    "output_dimension": (),
    "n": (1,),
    "tool_choice": ("auto",),
    "function_call": ("auto",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}
LIMIT_NAMES = ("max_tokens", "max_completion_tokens")
_NO_THINKING = {"type": "disabled"}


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


class Effort(Change, frozen=True):
    """Asks for the nearest level of reasoning that the model has, or else leaves the model to its default."""

    offered: tuple[str, ...]

    def apply(self, body: Json) -> list[str]:
        wanted = body.get("reasoning_effort")
        if wanted not in EFFORTS or wanted in self.offered:
            return []
        del body["reasoning_effort"]
        if nearest := nearest_effort(wanted, self.offered):
            body["reasoning_effort"] = nearest
        return ["reasoning_effort"]


class NoThinkingBeforeForcedCall(Change, frozen=True):
    def apply(self, body: Json) -> list[str]:
        if body.get("tool_choice") in (None, "auto", "none") or body.get("thinking") == _NO_THINKING:
            return []
        body["thinking"] = _NO_THINKING
        return ["thinking", *Drop("reasoning_effort").apply(body)]


class RequireFormat(Change, frozen=True):
    """Keeps a router from choosing an endpoint that ignores `response_format`, unless the request has a say in it."""

    def apply(self, body: Json) -> list[str]:
        routing = body.get("provider") or {}
        if is_meaningful("response_format", body.get("response_format")) and type(routing) is dict:
            body["provider"] = {"require_parameters": True} | routing
        return []  # this keeps the request as the client sent it


class AudioFormats(Change, frozen=True):
    """The formats of speech that it makes as OpenAI does. The default is spelt out, since a reply may not name it."""

    offered: tuple[str, ...]

    def apply(self, body: Json) -> list[str]:
        body["response_format"] = body.get("response_format") or "mp3"
        if body["response_format"] not in self.offered:
            raise cannot_take("response_format")
        return []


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
