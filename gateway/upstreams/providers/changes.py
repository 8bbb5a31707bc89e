"""Changes that make an upstream accept a request: to its fields, and to turns that another provider wrote."""

import re
from typing import Any

from msgspec import Struct

from gateway.core import call_ids, tool_names
from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json
from gateway.core.reasoning import REASONING_FIELDS, signature_of, thinking_of
from gateway.core.signed_reasoning import details_in, restored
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
_MEANINGFUL_IN_MESSAGES = frozenset(
    (
        *("role", "content", "tool_calls", "tool_call_id", "function_call", "audio", "refusal", "prefix"),
        *("type", "id", "function", "custom", "text", "image_url", "input_audio", "video_url", "file"),
    )
)
LIMIT_NAMES = ("max_tokens", "max_completion_tokens")
_ANY_ID = re.compile(".*", re.DOTALL)
_FOREIGN_SIGNATURE = "skip_thought_signature_validator"
_NO_THINKING = {"type": "disabled"}
_NO_RESULT = "This call has no result."
_AFTER_RESULTS = "I have the results."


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


class ToolNames(Change, frozen=True):
    """The exchange gives the calls in the answer their own names back."""

    accepted: re.Pattern[str] = tool_names.PORTABLE

    def apply(self, body: Json) -> list[str]:
        return tool_names.fit(body, self.accepted) if body.get("tools") or _calls(body) else []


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


def is_plain(body: Json) -> bool:
    """Whether its messages have only a role and content, as most do. This needs no loop in Python."""
    return max(map(len, body.get("messages") or ((),))) <= 2


def _calls(body: Json) -> list[Json]:
    if is_plain(body):
        return []
    return [call for message in body["messages"] for call in message.get("tool_calls") or ()]


class Signatures(Change, frozen=True):
    """Takes thought signatures out of call ids, and puts them where their provider reads them."""

    are_read: bool = True
    are_required: bool = False  # on each turn's first call, even if another provider made it

    def apply(self, body: Json) -> list[str]:
        calls = _calls(body)
        if not (self.are_required and calls) and not any(map(_signature, calls)):
            return []
        names = set()
        messages = []
        for message in body["messages"]:
            signed: list[Json] = []
            for call in message.get("tool_calls") or ():
                signature = _signature(call)
                if self.are_required and not signature and not signed:
                    signature = _FOREIGN_SIGNATURE
                    names.add("messages.thought_signature")
                if signature and not self.are_read:
                    call = without(call, "extra_content")
                    names.add("messages.thought_signature")
                elif signature and not signature_of(call):
                    call = call | {"extra_content": {"google": {"thought_signature": signature}}}
                signed.append(call)
            messages.append(message | {"tool_calls": signed} if signed else message)
        body["messages"] = messages
        return list(names)


def _signature(call: Json) -> str | None:
    return signature_of(call) or call_ids.unpack(str(call.get("id"))).signature


class ReasoningDetails(Change, frozen=True):
    """Takes them out of call ids, and puts them back in their message."""

    are_read: bool

    def apply(self, body: Json) -> list[str]:
        if not any(str(call.get("id")).startswith(call_ids.PACKED) for call in _calls(body)):
            return []
        is_whole, messages = True, []
        for message in body["messages"]:
            if (packed := details_in(message)) and not message.get("reasoning_details"):
                details = restored(packed, message) if self.are_read else []
                is_whole &= len(details) == len(packed)
                message = message | {"reasoning_details": details} if details else message
            messages.append(message)
        body["messages"] = messages
        return [] if is_whole else ["messages.reasoning_details"]


class CallIds(Change, frozen=True):
    """Gives each call the id that its upstream made, or another where this upstream would refuse that."""

    accepted: re.Pattern[str] = _ANY_ID

    def apply(self, body: Json) -> list[str]:
        ids = [call["id"] for call in _calls(body) if type(call.get("id")) is str]
        changed = {old: new for old in ids if (new := call_ids.fit(old, self.accepted)) != old}
        if not changed:
            return []
        body["messages"] = call_ids.with_call_ids(body["messages"], lambda old: changed.get(old, old))
        is_restored = all(call_ids.unpack(old).original == new for old, new in changed.items())
        return [] if is_restored else ["messages.tool_call_id"]


class Reasoning(Change, frozen=True):
    """Sends earlier reasoning back in `field`: as thinking parts if that is `content`, and not at all if None."""

    field: str | None
    is_required_with_tools: bool = False

    def apply(self, body: Json) -> list[str]:
        is_required = self.is_required_with_tools and bool(body.get("tools"))
        names: dict[str, None] = {}
        messages = []
        for message in body.get("messages") or ():
            if message["role"] == "assistant" and (moved := self._moved(message, is_required)) != message:
                gone = [name for name in REASONING_FIELDS if name in message and name != self.field]
                names.update(dict.fromkeys(gone or [self.field or "content"]))
                message = moved
            messages.append(message)
        if names:
            body["messages"] = messages
        return [f"messages.{name}" for name in names]

    def _moved(self, message: Json, is_required: bool) -> Json:
        text = next((message[name] for name in REASONING_FIELDS if message.get(name)), "")
        moved, content = without(message, *REASONING_FIELDS), message.get("content")
        if type(content) is list and (thinking := thinking_of(content)):
            if self.field == "content":
                return moved
            text = text or thinking
            moved["content"] = [part for part in content if part["type"] != "thinking"] or ""
        if self.field == "content" and text:
            parts = [{"type": "text", "text": content}] if content and type(content) is str else content or []
            moved["content"] = [{"type": "thinking", "thinking": [{"type": "text", "text": text}]}, *parts]
        elif self.field and (text or is_required):
            moved[self.field] = text
        return moved


class DeveloperAsSystem(Change, frozen=True):
    def apply(self, body: Json) -> list[str]:
        given = body.get("messages") or ()
        messages = [one | {"role": "system"} if one["role"] == "developer" else one for one in given]
        return replace_messages(body, messages, "messages.role")


class FinalAssistantAsUser(Change, frozen=True):
    """Only names a change, which the server makes by itself to a final message that it is not asked to continue."""

    def apply(self, body: Json) -> list[str]:
        last = body["messages"][-1]
        is_kept = body.get("continue_final_message") or last.get("reasoning_content")
        return ["messages.role"] if last["role"] == "assistant" and not is_kept else []


class StrictOrder(Change, frozen=True):
    """Each call is followed by its result, and the results by the assistant. No system message follows either."""

    def apply(self, body: Json) -> list[str]:
        ordered: list[Json] = []
        for message in _with_results_after_calls(body.get("messages") or []):
            role, previous = message["role"], ordered[-1]["role"] if ordered else None
            if role == "assistant" and not (message.get("content") or message.get("tool_calls")):
                continue
            if role in ("system", "developer") and previous in ("assistant", "tool"):
                role = "user"
            if role == "user" and previous == "tool":
                # Adding the words to the result would make the user's words a tool's.
                ordered.append({"role": "assistant", "content": _AFTER_RESULTS})
            ordered.append(message | {"role": role})
        return replace_messages(body, ordered, "messages.order")


def _with_results_after_calls(messages: list[Json]) -> list[Json]:
    turns: list[list[Json]] = []  # each message, followed by the results of its calls
    unanswered: dict[str, tuple[list[Json], int]] = {}
    for message in messages:
        if message["role"] == "tool" and (place := unanswered.pop(str(message.get("tool_call_id")), None)):
            turn, position = place
            turn[position] = message
            continue
        turn = [message]
        for call in message.get("tool_calls") or ():
            unanswered[str(call.get("id"))] = turn, len(turn)
            turn.append({"role": "tool", "tool_call_id": call.get("id"), "content": _NO_RESULT})
        turns.append(turn)
    return [message for turn in turns for message in turn]
