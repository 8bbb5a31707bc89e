"""Changes that make an upstream accept a conversation, whose turns another provider may have written."""

import re

from gateway.core import call_ids, tool_names
from gateway.core.fields import without
from gateway.core.jsonio import Json
from gateway.core.reasoning import REASONING_FIELDS, signature_of, thinking_of
from gateway.core.signed_reasoning import details_in, restored
from gateway.upstreams.providers.changes import Change, cannot_take

_MEANINGFUL_IN_MESSAGES = frozenset(
    (
        *("role", "content", "tool_calls", "tool_call_id", "function_call", "audio", "refusal", "prefix"),
        *("type", "id", "function", "custom", "text", "image_url", "input_audio", "video_url", "file"),
    )
)
_ANY_ID = re.compile(".*", re.DOTALL)
_FOREIGN_SIGNATURE = "skip_thought_signature_validator"
_NO_RESULT = "This call has no result."
_AFTER_RESULTS = "I have the results."


class ToolNames(Change, frozen=True):
    """The exchange gives the calls in the answer their own names back."""

    accepted: re.Pattern[str] = tool_names.PORTABLE

    def apply(self, body: Json) -> list[str]:
        return tool_names.fit(body, self.accepted) if body.get("tools") or _calls(body) else []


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
