"""The ways in which upstreams mark a model's reasoning."""

from typing import Any

from gateway.core.jsonio import Json

REASONING_FIELDS = ("reasoning_content", "reasoning")
RARER_FIELDS = frozenset(("reasoning_details", "reasoning_text", "thinking"))


def thinking_of(parts: list[Json]) -> str:
    """The text of the parts of a message's content that are reasoning."""
    thoughts = (part for part in parts if part["type"] in ("thinking", "reasoning"))
    return "".join(_text(part.get(part["type"]) or part.get("text")) for part in thoughts)


def rarer_reasoning_of(message: Json) -> str:
    return next(filter(None, (_text(message.get(name)) for name in sorted(RARER_FIELDS))), "")


def signature_of(call: Json) -> str | None:
    """The signature of the thoughts behind a tool call, which its upstream must get back."""
    value: Any = call
    for name in ("extra_content", "google", "thought_signature"):
        value = value.get(name) if type(value) is dict else None
    return value if value and type(value) is str else None


def _text(value: Any) -> str:
    if type(value) is list:
        texts = (part.get("text") or part.get("summary") for part in value if type(part) is dict)
        return "".join(text for text in texts if type(text) is str)
    return value if type(value) is str else ""
