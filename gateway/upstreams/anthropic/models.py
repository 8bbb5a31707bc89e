"""What a Claude model's name says of it. Where that is wrong or unknown, a refusal leads to a repair."""

import re

from gateway.core.jsonio import Json

# claude-3-5-haiku-20241022, claude-sonnet-4-20250514, claude-opus-4-5
_NAME = re.compile(r"claude-(?:([a-z]+)-)?(\d)(?:[-.](\d))?(?!\d)")
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_MIN_THINKING_BUDGET = 1024
_THINKING_BUDGETS = {"low": 2048, "medium": 8192, "high": 16_384, "xhigh": 32_768, "max": 32_768}


class Claude:
    def __init__(self, name: str) -> None:
        found = _NAME.search(name)
        self._family = found[1] if found else None
        self._version = (int(found[2]), int(found[3] or 0)) if found else None

    @property
    def is_before_4_6(self) -> bool | None:
        """Those continue a final assistant message and think within a budget. None for a name of another form."""
        return self._version < (4, 6) if self._version else None

    @property
    def efforts(self) -> tuple[str, ...]:
        return tuple(level for level in _EFFORTS if (level, self._version) != ("xhigh", (4, 6)))

    @property
    def adaptive_thinking(self) -> Json:
        """From 4.7 on, the thinking is billed but not shown, unless that is asked for."""
        is_hidden = self._version and self._version >= (4, 7)
        return {"type": "adaptive", "display": "summarized"} if is_hidden else {"type": "adaptive"}

    @property
    def thinks_unasked(self) -> bool:
        return self._version is None or self._version >= (5, 0)

    @property
    def thinking_off(self) -> str | None:
        """The type of `thinking` that turns it off, unless nothing does."""
        is_5_5_or_later = self._version and self._version >= (5, 5)
        if self._family in ("fable", "mythos") or (self._family == "opus" and is_5_5_or_later):
            return None
        return "between_tools" if self._family == "sonnet" and is_5_5_or_later else "disabled"


def may_think(body: Json) -> bool:
    """Anthropic does not think before a forced tool call, or before the rest of a message."""
    is_forced = (body.get("tool_choice") or {}).get("type") in ("any", "tool")
    return not (is_forced or any(last["role"] == "assistant" for last in body["messages"][-1:]))


def budgeted_thinking(effort: object, body: Json) -> Json | None:
    """For Claude 4.5 and earlier, with at most half of the token limit. None where that is too little."""
    budget = _THINKING_BUDGETS.get(str(effort), _THINKING_BUDGETS["high"])
    if body.get("max_tokens") is not None:  # a count of tokens has none
        budget = min(budget, int(body["max_tokens"]) // 2)
    return {"type": "enabled", "budget_tokens": budget} if budget >= _MIN_THINKING_BUDGET else None
