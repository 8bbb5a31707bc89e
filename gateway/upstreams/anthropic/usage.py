"""Anthropic's `usage` in the inner form, with all that moves the bill."""

from typing import Any

from gateway.core.billing import tier_named
from gateway.core.jsonio import Json
from gateway.core.normalise import is_count

_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")


def usage_of(counts: Json, is_refusal_free: bool = False) -> Json | None:
    """`iterations`, where the result has them, are what is billed in place of its own counts."""
    if (usage := _tokens_of(counts)) is None:
        return None
    usage |= {name: counts[name] for name in ("service_tier", "speed", "inference_geo") if tier_named(counts.get(name))}
    if searches := (counts.get("server_tool_use") or {}).get("web_search_requests"):
        usage["server_tool_use"] = {"web_search_requests": searches}
    billed = [
        tokens | ({"model": each["model"]} if each.get("model") else {})
        for each in counts.get("iterations") or [counts]
        if (tokens := _tokens_of(each)) and (tokens["completion_tokens"] or not is_refusal_free)
    ]
    if billed != [_tokens_of(counts)] and (billed or is_refusal_free):
        usage["iterations"] = billed
    return usage


def is_free_refusal(part: Json) -> bool:
    """Whether a message, its last delta or a block says that a model refused, for a reason that is not billed."""
    details: Any
    if part.get("stop_reason") == "refusal":
        details = part.get("stop_details")
    elif part.get("type") == "fallback":
        details = part.get("trigger")
    else:
        return False
    return (details or {}).get("category") not in _BILLED_REFUSALS


def _tokens_of(counts: Json) -> Json | None:
    """Anthropic counts what it reads from its cache and writes to it apart from the rest of the prompt."""
    if not (is_count(counts.get("input_tokens")) and is_count(counts.get("output_tokens"))):
        return None
    read, written = counts.get("cache_read_input_tokens") or 0, counts.get("cache_creation_input_tokens") or 0
    details: Json = {"cached_tokens": read, "cache_write_tokens": written}
    if for_an_hour := (counts.get("cache_creation") or {}).get("ephemeral_1h_input_tokens"):
        details["cache_write_tokens_details"] = {"ttl_1h_tokens": for_an_hour}
    usage = {
        "prompt_tokens": counts["input_tokens"] + read + written,
        "completion_tokens": counts["output_tokens"],
        "prompt_tokens_details": details,
    }
    if thinking := (counts.get("output_tokens_details") or {}).get("thinking_tokens"):
        usage["completion_tokens_details"] = {"reasoning_tokens": thinking}
    return usage
