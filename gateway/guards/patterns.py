"""Regular expressions by RE2, whose time is linear in the text whatever the pattern."""

from typing import Any

import re2

# Between them, these have every kind of place that `^`, `$`, `\b` and `\B` tell apart.
_PLACES = (b"", b"aa  a\n\n \na", b" ")


def compiled(pattern: str) -> Any:
    """It searches UTF-8 bytes, with `^` and `$` at every line."""
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    return re2.compile(f"(?m){pattern}".encode(), options)


def problem_with(pattern: str) -> str | None:
    """It never quotes the pattern, which could be a secret itself."""
    if any(character < " " for character in pattern):
        return (
            r"holds a line break or other control character: write it in 'single quotes', where \b and \n stay as typed"
        )
    try:
        expression = compiled(pattern)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace").partition(":")[0]
        advice = "; RE2 has no lookahead, lookbehind or backreferences" if "perl" in cause or "escape" in cause else ""
        return f"is not a valid pattern: {cause}{advice}"
    if any(expression.fullmatch(text, place, place) for text in _PLACES for place in range(len(text) + 1)):
        return "matches the empty string, and so nearly every request"
    return None
