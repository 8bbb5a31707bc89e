"""Reads from a reply in the inner form all that its provider bills."""

from typing import Any

from gateway.core.counts import Counts
from gateway.core.fields import value_at
from gateway.core.jsonio import Json
from gateway.core.normalise import is_count
from gateway.core.usage import Usage

_STANDARD = (None, "default", "standard", "auto", "on_demand", "global", "not_available")
_MAX_CALLS = 1000
_MAX_NAME = 256


def counts_of(reply: Json, tokens: Usage) -> list[Counts]:
    """One for each call of a model. `tokens` are those of the reply's `usage`."""
    usage = reply["usage"]
    if len(usage) == 3 and "total_tokens" in usage and "service_tier" not in reply and "tool_usage" not in reply:
        return [Counts(tokens.prompt, tokens.completion)]
    if type(iterations := usage.get("iterations")) is list and all(map(_is_usage, iterations)):
        calls = [_token_counts(each, Usage.of(each)) for each in iterations[:_MAX_CALLS]] or [Counts()]
    else:
        calls = [_token_counts(usage, tokens)]
    tier = tier_named(usage.get("speed")) or tier_named(reply.get("service_tier") or usage.get("service_tier"))
    for call in calls:
        call.tier, call.region = tier, tier_named(usage.get("inference_geo"))
    first, tools = calls[0], reply.get("tool_usage")
    first.web_searches = _count(usage, "server_tool_use", "web_search_requests")
    first.web_searches = first.web_searches or _count(tools, "web_search", "num_requests")
    first.file_searches = _count(tools, "file_search", "num_requests")
    first.reported_cost = tokens.reported_cost
    return calls


def tier_named(value: Any) -> str | None:
    """A tier or a region, unless it is the one that list prices are for."""
    return value[:_MAX_NAME] if type(value) is str and value not in _STANDARD else None


def _is_usage(value: Any) -> bool:
    details = ("prompt_tokens_details", "completion_tokens_details")
    return (
        type(value) is dict
        and is_count(value.get("prompt_tokens"))
        and all(type(value.get(name, {})) is dict for name in details)
    )


def _token_counts(usage: Json, tokens: Usage) -> Counts:
    """No part is larger than its whole, whatever the upstream says, so no cost is negative."""
    read, said = usage.get("prompt_tokens_details"), usage.get("completion_tokens_details")
    counts = Counts(tokens.prompt, tokens.completion, tokens.cached or 0, tokens.cache_write or 0)
    if type(model := usage.get("model")) is str:
        counts.model = model[:_MAX_NAME]
    if written := counts.cache_write:
        counts.cache_write_1h = min(_count(read, "cache_write_tokens_details", "ttl_1h_tokens"), written)
        longest = _count(read, "cache_write_tokens_details", "ttl_12h_tokens")
        counts.cache_write_12h = min(longest, written - counts.cache_write_1h)
    fresh = counts.prompt - counts.cached - written
    counts.audio_input, counts.cached_audio = _medium(read, "audio_tokens", fresh, counts.cached)
    fresh -= counts.audio_input - counts.cached_audio
    counts.image_input, counts.cached_image = _medium(read, "image_tokens", fresh, counts.cached - counts.cached_audio)
    counts.audio_output = min(_count(said, "audio_tokens"), counts.completion)
    counts.image_output = min(_count(said, "image_tokens"), counts.completion - counts.audio_output)
    counts.reasoning = min(tokens.reasoning or 0, counts.completion - counts.audio_output - counts.image_output)
    return counts


def _medium(details: Any, name: str, fresh: int, cached: int) -> tuple[int, int]:
    """A medium's tokens in the prompt, and how many of them were cached: at least those that have no other place."""
    total = min(_count(details, name), fresh + cached)
    return total, total and max(min(_count(details, "cached_tokens_details", name), total, cached), total - fresh)


def _count(value: Any, *path: str) -> int:
    return found if is_count(found := value_at(value, *path)) else 0
