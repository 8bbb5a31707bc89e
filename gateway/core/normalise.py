"""Completes what upstreams send to OpenAI's schema, in place. Unknown fields stay.

A value of the wrong type raises one of `MALFORMED`, which callers turn into a `bad_reply`.
"""

import secrets
from typing import Any, TypeGuard

from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json, dumps

MALFORMED = (TypeError, LookupError, AttributeError, ValueError)

_FINISH_REASONS = frozenset(("stop", "length", "tool_calls", "content_filter", "function_call"))
_OTHER_FINISH_REASONS = {
    **{reason: reason for reason in _FINISH_REASONS},
    **dict.fromkeys(("max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("safety", "recitation", "refusal", "content_filtered", "guardrail_intervened"), "content_filter"),
    "tool_use": "tool_calls",
}
_FAILED_FINISH_REASONS = (
    "error",
    "abort",
    "aborted",
    "canceled",
    "cancelled",
    "timeout",
    "insufficient_system_resource",
)
_SERVICE_TIERS = (None, "auto", "default", "flex", "scale", "priority", "fast")
_NEVER_NULL_IN_MESSAGE = ("role", "tool_calls", "function_call", "annotations")
_MAX_COUNT = 2**53


def new_tool_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def drop_nulls(data: Json, names: tuple[str, ...]) -> bool:
    """Remove the fields of `names` that are null, and say whether there were any."""
    changed = False
    for name in names:
        if data.get(name, 0) is None:
            del data[name]
            changed = True
    return changed


def normalise_envelope(data: Json, identity: Json) -> bool:
    """Give a reply or chunk its `id`, `object` and `model`, and say whether anything changed."""
    changed = drop_nulls(data, ("system_fingerprint",))
    for name in ("id", "object", "model"):
        if data.get(name) != identity[name]:
            data[name] = identity[name]
            changed = True
    if type(data.get("created")) is not int:
        data["created"] = identity["created"]
        changed = True
    if data.get("service_tier") not in _SERVICE_TIERS:
        data["native_service_tier"] = data.pop("service_tier")
        changed = True
    return changed


def normalise_finish_reason(choice: Json, called_tools: bool) -> bool:
    reason = choice["finish_reason"]
    if reason not in _FINISH_REASONS:
        word = str(reason).lower()
        if word in _FAILED_FINISH_REASONS:
            raise UpstreamError(Fault.SERVER_ERROR, f"ended its answer with the reason '{word}'")
        choice.setdefault("native_finish_reason", reason)
        choice["finish_reason"] = _OTHER_FINISH_REASONS.get(word, "tool_calls" if called_tools else "stop")
    return bool(choice["finish_reason"] != reason)


def normalise_message(message: Json) -> bool:
    """Normalise what a whole message and a delta have in common."""
    changed = drop_nulls(message, _NEVER_NULL_IN_MESSAGE)
    content = message.get("content")
    if content is not None and type(content) is not str:
        # Some servers answer in parts. The text is joined, and the parts are kept beside it.
        message["content_parts"] = content
        message["content"] = "".join(part["text"] for part in content if part["type"] == "text")
        changed = True
    for tool_call in message.get("tool_calls", ()):
        changed |= drop_nulls(tool_call, ("id", "type", "function"))
        function = tool_call.get("function", {})
        changed |= drop_nulls(function, ("name", "arguments"))
        if type(function.get("name", "")) is not str:
            raise TypeError("a tool's name is not a string")
        if type(function.get("arguments", "")) is not str:
            function["arguments"] = dumps(function["arguments"]).decode()
            changed = True
        if type(tool_call.get("id", "")) is not str:
            tool_call["id"] = str(tool_call["id"])
            changed = True
    return changed


def complete_tool_call(tool_call: Json) -> None:
    tool_call["id"] = tool_call.get("id") or new_tool_call_id()
    tool_call["type"] = tool_call.get("type") or "function"
    if tool_call["type"] == "function":
        function = tool_call.setdefault("function", {})
        function.setdefault("name", "")
        function.setdefault("arguments", "")


def normalise_usage(usage: Any, has_completion: bool = True) -> Json | None:
    """The usage with every required count, or None where the upstream gave none worth having."""
    if type(usage) is not dict:
        return None
    prompt = usage.get("prompt_tokens")
    completion = usage.get("completion_tokens") if has_completion else 0
    if not (is_count(prompt) and is_count(completion)) or prompt == completion == 0:
        return None
    if not is_count(usage.get("total_tokens")):
        usage["total_tokens"] = usage["prompt_tokens"] + completion
    for name in ("prompt_tokens_details", "completion_tokens_details"):
        if type(usage.get(name)) is dict:
            drop_nulls(usage[name], tuple(usage[name]))
        else:
            usage.pop(name, None)
    return usage


def is_count(value: Any) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < _MAX_COUNT
