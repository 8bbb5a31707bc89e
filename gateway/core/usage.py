"""Token counts: as a reply gives them, and estimated where an upstream gave none."""

import math
from typing import NamedTuple

from gateway.core.call import text_of
from gateway.core.jsonio import Json, dumps
from gateway.core.normalise import is_count

_BYTES_PER_TOKEN = 4
_MAX_COST = 1e12


class Usage(NamedTuple):
    prompt: int
    completion: int
    cached: int | None  # a part of `prompt`
    reasoning: int | None  # a part of `completion`
    is_estimated: bool
    reported_cost: float | None  # as the upstream itself states it

    @classmethod
    def of(cls, usage: Json) -> "Usage":
        """From a reply's `usage`, once it is normalised."""
        completion = usage.get("completion_tokens")
        cached = usage.get("prompt_tokens_details", {}).get("cached_tokens")
        reasoning = usage.get("completion_tokens_details", {}).get("reasoning_tokens")
        cost = usage.get("cost", -1)
        return cls(
            usage["prompt_tokens"],
            completion if is_count(completion) else 0,
            min(cached, usage["prompt_tokens"]) if is_count(cached) else None,
            reasoning if is_count(reasoning) else None,
            usage.get("estimated") is True,
            float(cost) if type(cost) in (int, float) and 0 <= cost < _MAX_COST else None,
        )


def estimate_tokens(text: str) -> int:
    return math.ceil(len(text.encode()) / _BYTES_PER_TOKEN)


def estimate_message_tokens(message: Json) -> int:
    texts = [text_of(message), message.get("reasoning_content") or message.get("reasoning") or ""]
    texts += (dumps(call.get("function")).decode() for call in message.get("tool_calls") or ())
    return estimate_tokens("".join(map(str, texts)))
