"""Levels of reasoning effort, of which each model has only some."""

import re
from collections.abc import Collection

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# OpenAI's, Groq's, Anthropic's and a chat template's words, each followed by the levels that there are.
REFUSED_EFFORT = re.compile(
    r"reasoning[_.]effort\W+ (?:does not support \W+\w+\W+ with this model|must be one of)"
    r"|does not support effort level \W+\w+|unexpected reasoning effort \w+",
    re.IGNORECASE,
)


def nearest_effort(wanted: str, offered: Collection[str]) -> str | None:
    """Of two that are as near, the cheaper. A wish to reason never becomes `none`."""
    usable = [level for level in EFFORTS if level in offered and (level != "none" or wanted == "none")]
    return min(usable, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(wanted)), default=None)


def efforts_offered(refusal: str) -> tuple[str, ...]:
    """The levels that the refusal of an effort lists."""
    complaint = REFUSED_EFFORT.search(refusal)
    words = re.findall(r"\w+", refusal[complaint.end() :][:200]) if complaint else []
    return tuple(level for level in EFFORTS if level in words)
