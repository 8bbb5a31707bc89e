"""What a Claude model's name says of it. Where that is wrong or unknown, a refusal leads to a repair."""

import re

from gateway.core.jsonio import Json

# claude-3-5-haiku-20241022, claude-sonnet-4-20250514, claude-opus-4-5
_NAME = re.compile(r"claude-(?:([a-z]+)-)?(\d)(?:[-.](\d))?(?!\d)")
_EFFORTS = ("low", "medium", "high", "xhigh", "max")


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
