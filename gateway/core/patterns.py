"""Patterns for names, with `*` and `?`. They ignore case."""

import fnmatch
import functools
import re
from collections.abc import Iterable


def first_match(patterns: Iterable[str], *names: str, ending: str = r"\Z") -> str | None:
    return next((pattern for pattern in patterns if any(map(_compiled(pattern, ending).match, names))), None)


@functools.lru_cache(maxsize=16384)
def _compiled(pattern: str, ending: str) -> re.Pattern[str]:
    without_anchor = fnmatch.translate(pattern.replace("[", "[[]"))[:-2]
    return re.compile(without_anchor + ending, re.IGNORECASE)
