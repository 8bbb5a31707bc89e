"""Completes what upstreams send to OpenAI's schema, in place. Unknown fields stay.

A value of the wrong type raises one of `MALFORMED`, which callers turn into a `bad_reply`.
"""

import secrets
from typing import Any, TypeGuard

from gateway.core import call_ids
from gateway.core.errors import Fault, UpstreamError
from gateway.core.fields import value_at
from gateway.core.jsonio import Json, dumps
from gateway.core.reasoning import RARER_FIELDS, rarer_reasoning_of, signature_of, thinking_of

MALFORMED = (TypeError, LookupError, AttributeError, ValueError, RecursionError)

_FINISH_REASONS = frozenset(("stop", "length", "tool_calls", "content_filter", "function_call"))
_OTHER_FINISH_REASONS = {
    **{reason: reason for reason in _FINISH_REASONS},
    **dict.fromkeys(("max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("safety", "recitation", "refusal", "content_filtered", "guardrail_intervened"), "content_filter"),
    **dict.fromkeys(("prohibited_content", "blocklist", "spii", "image_safety", "sensitive"), "content_filter"),
    "repetition": "length",  # the server cut off an answer that went round in circles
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
    "malformed_function_call",
    "function_call_filter",
)
_SERVICE_TIERS = (None, "auto", "default", "flex", "scale", "priority", "fast")
_NEVER_NULL_IN_MESSAGE = ("role", "tool_calls", "function_call", "annotations")
_MAX_COUNT = 2**53
_TICKS_PER_DOLLAR = 10**10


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
    changed = "system_fingerprint" in data and drop_nulls(data, ("system_fingerprint",))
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
        word = str(reason).lower().partition(":")[0]  # as in "content_filter: RECITATION"
        if word in _FAILED_FINISH_REASONS:
            raise UpstreamError(Fault.SERVER_ERROR, f"ended its answer with the reason '{word}'")
        choice.setdefault("native_finish_reason", reason)
        choice["finish_reason"] = _OTHER_FINISH_REASONS.get(word, "tool_calls" if called_tools else "stop")
    if called_tools and choice["finish_reason"] == "stop" and type(choice.get("stop_reason")) is not str:
        choice.setdefault("native_finish_reason", reason)  # agents run the tools only for "tool_calls"
        choice["finish_reason"] = "tool_calls"
    return bool(choice["finish_reason"] != reason)


def normalise_message(message: Json) -> bool:
    """Normalise what a whole message and a delta have in common."""
    content = message.get("content")
    if type(content) is str and len(message) == 1 + (type(message.get("role")) is str):
        return False  # as nearly all are
    changed = drop_nulls(message, _NEVER_NULL_IN_MESSAGE)
    if content is not None and type(content) is not str:
        # Some servers answer in parts. The text is joined, and the parts are kept beside it.
        message["content_parts"] = content
        message["content"] = "".join(part["text"] for part in content if part["type"] == "text")
        changed = True
        _add_reasoning(message, thinking_of(content))
    if not RARER_FIELDS.isdisjoint(message):
        changed |= _add_reasoning(message, rarer_reasoning_of(message))
    if message.get("tool_calls") in ("", {}):
        del message["tool_calls"]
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


def _add_reasoning(message: Json, text: str) -> bool:
    if not text or message.get("reasoning_content") or message.get("reasoning"):
        return False
    message["reasoning_content"] = text
    return True


def complete_tool_call(tool_call: Json) -> None:
    tool_call["id"] = tool_call.get("id") or new_tool_call_id()
    if signature := signature_of(tool_call):
        tool_call["id"] = call_ids.pack(call_ids.unpack(tool_call["id"]).original, signature)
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
    total = usage.get("total_tokens")
    if len(usage) == 3 and type(total) is int and total == prompt + completion and has_completion:
        return usage
    if not is_count(total):
        usage["total_tokens"] = usage["prompt_tokens"] + completion
    for name in ("prompt_tokens_details", "completion_tokens_details"):
        if type(usage.get(name)) is dict:
            drop_nulls(usage[name], tuple(usage[name]))
        else:
            usage.pop(name, None)
    if has_completion and (len(usage) > 3 or usage["total_tokens"] != prompt + completion):
        _count_cache_hits(usage)
        _count_reasoning(usage)
        _count_cost(usage)
    return usage


def _count_cache_hits(usage: Json) -> None:
    if is_count(hits := usage.get("prompt_cache_hit_tokens")):
        usage.setdefault("prompt_tokens_details", {}).setdefault("cached_tokens", hits)


def _count_reasoning(usage: Json) -> None:
    """Some providers bill reasoning as output, but leave it out of `completion_tokens`."""
    prompt, completion = usage["prompt_tokens"], usage["completion_tokens"]
    uncounted = usage["total_tokens"] - prompt - completion
    reasoning = usage.get("completion_tokens_details", {}).get("reasoning_tokens")
    if reasoning is None and uncounted > 0 and uncounted != usage.get("prompt_tokens_details", {}).get("cached_tokens"):
        reasoning = usage.setdefault("completion_tokens_details", {})["reasoning_tokens"] = uncounted
    if is_count(reasoning) and (reasoning == uncounted or reasoning > completion):
        usage["completion_tokens"] = completion + reasoning
        usage["total_tokens"] = prompt + completion + reasoning


def _count_cost(usage: Json) -> None:
    """Make `cost` all that the request cost. A usage may be normalised twice, so `native_cost` marks it."""
    if is_count(ticks := usage.get("cost_in_usd_ticks")):
        usage.setdefault("cost", ticks / _TICKS_PER_DOLLAR)
    if usage.get("is_byok") is True and "native_cost" not in usage:
        # With the customer's own key, `cost` is only the router's fee. Without the rest, the model's price applies.
        fee = usage["native_cost"] = usage.pop("cost", 0)
        charge = value_at(usage, "cost_details", "upstream_inference_cost")
        if _is_amount(fee) and _is_amount(charge) and charge:
            usage["cost"] = fee + charge


def expect_text(value: Any) -> str:
    if type(value) is not str:
        raise TypeError("not a text")
    return value


def _is_amount(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and 0 <= value < _MAX_COUNT


def is_count(value: Any) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < _MAX_COUNT
