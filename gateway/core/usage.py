"""Token counts: as a reply gives them, and estimated where an upstream gave none."""

import math

from msgspec import Struct

from gateway.core.call import plain_texts, text_of
from gateway.core.jsonio import Json, dumps
from gateway.core.normalise import is_count

_BYTES_PER_TOKEN = 4
_SAMPLED_LENGTH = 4 * 2**20
_SAMPLE_STEP = 61  # a prime, so that lines of equal length do not mislead it
_MAX_COST = 1e12
_TEXT_PARTS = ("text", "refusal")


class Usage(Struct, frozen=True, gc=False):
    prompt: int
    completion: int = 0
    cached: int | None = None  # read from the cache: a part of `prompt`
    cache_write: int | None = None  # written to it: another part
    reasoning: int | None = None  # a part of `completion`
    is_estimated: bool = True
    reported_cost: float | None = None  # as the upstream itself states it

    @classmethod
    def of(cls, usage: Json) -> "Usage":
        """From a reply's `usage`, once it is normalised."""
        prompt, completion = usage["prompt_tokens"], usage.get("completion_tokens")
        if len(usage) == 3 and "total_tokens" in usage and is_count(completion):
            return cls(prompt, completion, None, None, None, False)
        details = usage.get("prompt_tokens_details", {})
        cached, written = details.get("cached_tokens"), details.get("cache_write_tokens")
        cached = min(cached, prompt) if is_count(cached) else None
        reasoning = usage.get("completion_tokens_details", {}).get("reasoning_tokens")
        cost = usage.get("cost", -1)
        return cls(
            prompt,
            completion if is_count(completion) else 0,
            cached,
            min(written, prompt - (cached or 0)) if is_count(written) else None,
            reasoning if is_count(reasoning) else None,
            usage.get("estimated") is True,
            float(cost) if type(cost) in (int, float) and 0 <= cost < _MAX_COST else None,
        )


def estimate_tokens(text: str) -> int:
    return math.ceil(_bytes_in(text) / _BYTES_PER_TOKEN)


def _bytes_in(text: str) -> int:
    """A huge text is sampled, since encoding it would hold up other requests."""
    if text.isascii():
        return len(text)
    return len(text.encode()) if len(text) < _SAMPLED_LENGTH else len(text[::_SAMPLE_STEP].encode()) * _SAMPLE_STEP


def estimate_message_tokens(message: Json) -> int:
    texts = [text_of(message), message.get("reasoning_content") or message.get("reasoning") or ""]
    texts += (dumps(call.get("function")).decode() for call in message.get("tool_calls") or ())
    return estimate_tokens("".join(map(str, texts)))


def estimate_json_tokens(value: object) -> int:
    return math.ceil(len(dumps(value)) / _BYTES_PER_TOKEN) if value else 0


def estimate_conversation_tokens(messages: list[Json], tokens_per_attachment: int = 0) -> int:
    """Every priced request needs this, and nearly every message is a role and a text."""
    texts, others = plain_texts(messages) or [], 0
    for message in () if texts else messages:
        if len(message) == 2 and type(content := message.get("content")) is str:
            texts.append(content)
        else:
            others += estimate_message_tokens(message)
            if tokens_per_attachment and type(parts := message.get("content")) is list:
                others += tokens_per_attachment * sum(part.get("type") not in _TEXT_PARTS for part in parts)
    size = sum(map(len if all(map(str.isascii, texts)) else _bytes_in, texts))
    return others + math.ceil(size / _BYTES_PER_TOKEN)
