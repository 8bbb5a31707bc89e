"""What a Claude model's name says about it."""

import re

# claude-3-5-haiku-20241022, claude-sonnet-4-20250514, claude-opus-4-5
_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d)(?:[-.](\d))?(?!\d)")


def is_before_4_6(name: str) -> bool | None:
    """Those continue a final assistant message and think within a budget. None for a name of another form."""
    version = _VERSION.search(name)
    return (int(version[1]), int(version[2] or 0)) < (4, 6) if version else None
