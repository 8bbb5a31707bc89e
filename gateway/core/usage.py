"""Token counts where an upstream gave none, and what a request cost."""

import math

from gateway.core.call import Kind, conversation_of, text_of
from gateway.core.jsonio import Json, dumps

_BYTES_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 4  # the role and the template's markers


def estimate_tokens(text: str) -> int:
    return math.ceil(len(text.encode()) / _BYTES_PER_TOKEN)


def estimate_prompt_tokens(kind: Kind, body: Json) -> int:
    tokens = estimate_tokens(dumps(body["tools"]).decode()) if body.get("tools") else 0
    for message in conversation_of(kind, body):
        tokens += estimate_tokens(message) if isinstance(message, str) else _estimate(message) + _TOKENS_PER_MESSAGE
    return tokens


def estimate_usage(kind: Kind, body: Json, reply: Json) -> Json:
    prompt = estimate_prompt_tokens(kind, body)
    if kind == "embedding":
        return {"prompt_tokens": prompt, "total_tokens": prompt, "estimated": True}
    completion = sum(_estimate(choice.get("message") or {"content": choice.get("text")}) for choice in reply["choices"])
    total = prompt + completion
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total, "estimated": True}


def _estimate(message: Json) -> int:
    texts = [text_of(message), message.get("reasoning_content") or message.get("reasoning") or ""]
    texts += (dumps(call.get("function")).decode() for call in message.get("tool_calls") or ())
    return estimate_tokens("".join(map(str, texts)))


def reported_cost(usage: Json) -> float | None:
    """The cost as the upstream itself states it, as OpenRouter does."""
    cost = usage.get("cost")
    return float(cost) if type(cost) in (int, float) and 0 <= usage["cost"] < 1e12 and cost is not None else None
